"""Each script trains the weights that TRL's trainer does, once the manual's listed differences are taken out."""

import re
from statistics import fmean

import pytest
from helpers import OFFLINE, section, slow
from replay_support import RESPONSE_LENGTH, UPDATES, Case, distances, make_models, train_ours

TOLERANCE = 1e-4  # of the whole update

# Adam ignores the scale of a gradient that is far above its epsilon, and so would hide a wrong denominator.
BOTH = dict(learning_rate=2e-3, adam_epsilon=1e-3, weight_decay=0.1, lr_scheduler_type="linear")
BOTH |= dict(per_device_train_batch_size=4, gradient_accumulation_steps=2)
OFFLINE_BOTH = BOTH | dict(max_steps=UPDATES)
ONLINE_BOTH = BOTH | dict(temperature=0.8)
EVERYWHERE = ["Weight decay", "Dropout"]

# An update is two passes over two minibatches of eight responses.
FOUR_STEPS = dict(total_episodes=16 * UPDATES, num_mini_batches=2, num_ppo_epochs=2)
GROUPED_OURS = FOUR_STEPS | dict(kl_coef=0.3, cliprange=0.1, cliprange_high=0.3)
GROUPED_THEIRS = dict(max_steps=4 * UPDATES, steps_per_generation=4, num_iterations=2, num_generations=4)
GROUPED_THEIRS |= dict(beta=0.3, epsilon=0.1, epsilon_high=0.3)
GROUPED_THEIRS |= dict(max_completion_length=RESPONSE_LENGTH, shuffle_dataset=False)
GROUPED = [*EVERYWHERE, "The order of minibatches", "The learning rate's schedule", "Positions after left padding"]

PAIRED_BOTH = ONLINE_BOTH | dict(beta=0.3, missing_eos_penalty=1)
PAIRED_THEIRS = dict(max_steps=UPDATES, max_new_tokens=RESPONSE_LENGTH, train_sampling_strategy="sequential")

PPO_BOTH = ONLINE_BOTH | FOUR_STEPS | dict(kl_coef=0.3, gamma=0.9, lam=0.8, whiten_rewards=True, missing_eos_penalty=1)
PPO_BOTH |= dict(cliprange=0.1, cliprange_value=0.05, vf_coef=0.5, response_length=RESPONSE_LENGTH)

CASES = {
    "sft": Case(
        "sft",
        num_rows=7,
        differences=EVERYWHERE,
        both=OFFLINE_BOTH | dict(max_grad_norm=6, lr_scheduler_type="cosine"),
    ),
    "reward_model": Case(
        "reward_model",
        num_rows=7,
        differences=[*EVERYWHERE, "Means and whitening"],
        both=OFFLINE_BOTH | dict(max_grad_norm=20, center_rewards_coefficient=0.1, warmup_steps=1),
    ),
    "dpo": Case(
        "dpo",
        num_rows=8,
        differences=[*EVERYWHERE, "Label smoothing in `sigmoid`"],
        both=OFFLINE_BOTH | dict(max_grad_norm=3, beta=0.3, label_smoothing=0.1),
    ),
    "online_dpo": Case(
        "online_dpo",
        num_rows=8,
        differences=[*EVERYWHERE, "The reward model's input", "BOS in Online DPO", "Accumulation in Online DPO"],
        both=PAIRED_BOTH | dict(max_grad_norm=2.3),
        ours=dict(total_episodes=8 * UPDATES),
        theirs=PAIRED_THEIRS,
    ),
    "online_ipo": Case(
        "online_dpo",
        num_rows=8,
        differences=["Weight decay", "Positions after left padding", "BOS in Online DPO", "Ties in Online DPO", "IPO"],
        both=PAIRED_BOTH | dict(max_grad_norm=20, loss_type="ipo"),
        ours=dict(total_episodes=8 * UPDATES),
        # TRL samples each micro-batch apart, so only in a single one can it count the batch's untied pairs.
        theirs=PAIRED_THEIRS | dict(per_device_train_batch_size=8, gradient_accumulation_steps=1),
        counts_vowels=True,
        kind="gpt2",
    ),
    "rloo": Case(
        "rloo",
        num_rows=4,
        differences=[*GROUPED, "The reward model's input", "A response that never stopped"],
        both=ONLINE_BOTH | dict(max_grad_norm=5),
        ours=GROUPED_OURS | dict(rloo_k=4),
        theirs=GROUPED_THEIRS,
        kind="gpt2",
    ),
    "grpo": Case(
        "grpo",
        num_rows=4,
        differences=[*GROUPED, "GRPO's KL term", "σ in `dr_grpo`"],
        both=ONLINE_BOTH | dict(max_grad_norm=2, loss_type="dr_grpo", num_generations=4),
        ours=GROUPED_OURS,
        theirs=GROUPED_THEIRS,
        counts_vowels=True,
        kind="gpt2",
    ),
    "ppo": Case(
        "ppo",
        num_rows=16,
        differences=[
            *EVERYWHERE,
            "The score's position in PPO",
            "Means and whitening",
            "The variance in whitening",
            "The order of minibatches",
            "Gradient clipping in PPO",
            "Minibatches in PPO",
            "An epoch's last batch in PPO",
        ],
        both=PPO_BOTH | dict(max_grad_norm=5),
        # TRL counts the micro-batches of a whole batch, and we count those of a minibatch.
        theirs=dict(gradient_accumulation_steps=4, stop_token="eos", num_sample_generations=0),
    ),
}


@pytest.mark.parametrize("name", [slow(name) if name == "ppo" else name for name in CASES])
def test_the_listed_differences_from_trl_are_the_only_ones_and_each_is_real(name, tmp_path):
    case = CASES[name]
    models = make_models(case, tmp_path)
    ours = train_ours(case, models, tmp_path)
    variants = {"none": case.differences}  # by the difference that is left in
    for left_in in case.differences:
        variants[left_in] = [each for each in case.differences if each != left_in]
    found = distances(case, models, ours, variants)
    print(name, found)
    assert found.pop("none") < TOLERANCE
    assert min(found.values()) > 10 * TOLERANCE, found

    # The case reached both sides of each clip, and had responses that stopped and responses that did not.
    norms = ours.metric("train/grad_norm")
    assert min(norms) < case.both["max_grad_norm"] < max(norms)
    if case.script not in OFFLINE:
        assert 0 < fmean(ours.metric("train/val/contain_eos_token")) < 1
    if "num_ppo_epochs" in ours.args:
        assert max(ours.metric("train/policy/clipfrac_avg")) > 0.05
    if name == "ppo":
        assert max(ours.metric("train/val/clipfrac_avg")) > 0.05


def test_every_row_of_the_manuals_table_is_replayed():
    """π_old is left in: TRL's PPO takes it from its sampler, which in fp32 makes no difference."""
    topics = set(re.findall(r"(?m)^\| (.+?) \|", section("trl", "Where we differ"))) - {"Topic", "π_old"}
    assert topics == {difference for case in CASES.values() for difference in case.differences}

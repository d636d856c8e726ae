"""Each script trains the weights of its plain implementation in reference/, and logs its metrics."""

import re

import pytest
from helpers import SCRIPTS, run, section
from reference_support import TWO_PROCESSES, assert_follows, flags_for, train_reference
from tiny import make_model, save, write_rows


@pytest.fixture(scope="module", params=SCRIPTS)
def case(request, world, tmp_path_factory):
    """With few enough rows to evaluate in one batch, and an odd number for two processes."""
    rows = write_rows(tmp_path_factory.mktemp("eval") / "rows.jsonl", world.rows[:3])
    flags = flags_for(request.param, world, eval_dataset_name=rows)
    return request.param, flags, train_reference(request.param, flags)


@pytest.mark.parametrize("engine", [None, "ddp"])
def test_a_script_trains_its_references_weights(case, engine, tmp_path):
    script, flags, reference = case
    result = run(script, tmp_path, flags | (TWO_PROCESSES if engine else {}), engine)
    assert_follows(result, reference)

    assert max(result.metric("train/grad_norm")) > flags["max_grad_norm"]
    if "cliprange" in flags:
        assert max(result.metric("train/policy/clipfrac_avg")) > 0.05
        assert 0 < min(result.metric("train/val/contain_eos_token")) < 1
    if script == "ppo":
        assert max(result.metric("train/val/clipfrac_avg")) > 0.05

    logged = {name.partition("/")[2] for line in result.lines() for name in line if name != "step"}
    logged = {re.sub("@[2-9]", "@K", name).replace("vowels", "NAME") for name in logged}
    assert logged <= set(re.findall("`(.+?)`", section("runs", "Metrics")))


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        ("sft", dict(train_on_prompt=True)),
        ("dpo", dict(reference_free=True, rpo_alpha=0)),
        ("dpo", dict(use_weighting=True, rpo_alpha=0, max_grad_norm=0)),
        ("online_dpo", dict(loss_type="ipo", reward_model_path=None, missing_eos_penalty=1)),  # with many ties
        ("ppo", dict(whiten_rewards=True, missing_eos_score=-1, total_episodes=48)),  # 48 wraps around the data twice
        ("rloo", dict(num_mini_batches=1, num_ppo_epochs=1, missing_eos_penalty=0.5)),
        ("rloo", dict(rloo_k=1)),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_an_option(script, changes, world, tmp_path):
    flags = flags_for(script, world, **changes)
    result = run(script, tmp_path, flags)
    assert_follows(result, train_reference(script, flags))
    if script == "online_dpo":
        assert max(result.metric("train/objective/ties")) > 0


def test_a_reward_model_trains_on_with_its_head_and_a_margin(world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [row | {"margin": i / 10} for i, row in enumerate(world.rows)])
    flags = flags_for("reward_model", world, model_name_or_path=world.reward_model, dataset_name=data)
    assert_follows(run("reward_model", tmp_path / "out", flags), train_reference("reward_model", flags))


def test_dpo_with_another_reference_and_smoothed_labels(world, tmp_path):
    flags = flags_for("dpo", world, ref_model_name_or_path=save(tmp_path / "other", make_model(seed=5)))
    flags |= dict(label_smoothing=0.1, eval_dataset_name=world.validation)
    reference = train_reference("dpo", flags)
    assert_follows(run("dpo", tmp_path / "on_the_fly", flags), reference)
    assert_follows(run("dpo", tmp_path / "precomputed", flags | dict(precompute_ref_log_probs=True)), reference)


@pytest.mark.parametrize(("script", "k", "engine"), [("rloo", "rloo_k", "zero3"), ("grpo", "num_generations", "ddp")])
def test_a_prompts_responses_may_span_minibatches_and_processes(script, k, engine, world, tmp_path):
    flags = flags_for(script, world, **{k: 16})
    assert_follows(run(script, tmp_path, flags | TWO_PROCESSES, engine), train_reference(script, flags))

"""Other people's results and public wandb runs. Nothing here was measured with this code."""

from typing import NamedTuple

# Preset -> method -> figures. "N+" is arXiv 2403.17031, whose figures (≈) are read off its plots; "TRL" is TRL's
# documentation. Win rates are against the human references, and compare only under one judge.
ROUGE_L = {"tldr-1b": "≈0.247", "tldr-2.8b": "≈0.258", "tldr-6.9b": "≈0.263"}  # SFT, N+
ACCURACY = {  # validation, N+
    "tldr-1b": {"reward_model": "≈0.629", "dpo": "≈0.621"},
    "tldr-2.8b": {"reward_model": "≈0.669", "dpo": "≈0.663"},
    "tldr-6.9b": {"reward_model": "≈0.689", "dpo": "≈0.673"},
}
# DPO's validation loss on HH, as reported in pull request 416 of TRL, which added its DPO trainer. That run trained a
# Pythia without SFT, and we do not know its settings, so the one figure stands beside every size.
LOSS = {preset: {"dpo": "≈0.6"} for preset in ("hh-1b", "hh-2.8b", "hh-6.9b")}
WIN_RATES = {
    "tldr-1b": {
        "gpt-3.5-turbo-0125 (N+)": {"sft": "≈33", "ppo": "≈20, 22, 54, 62"},
        "GPT-3.5 (TRL 0.9.6)": {"sft": "34.4", "ppo": "52.8", "rloo": "53.2"},
        "gpt-4o-mini (TRL 0.11, 0.12)": {"sft": "33.0", "online_dpo": "62.6", "ppo": "64.7", "rloo": "51.2"},
        "gpt-4-0613 (TRL 0.11, 0.12)": {"sft": "21", "dpo": "42.2", "online_dpo": "54.2"},
    },
    "tldr-2.8b": {
        "gpt-3.5-turbo-0125 (N+)": {"sft": "≈41", "ppo": "≈70–75"},
        "gpt-4-0613 (TRL 0.11, 0.12)": {"sft": "27", "dpo": "51.7", "online_dpo": "74.6"},
    },
    "tldr-6.9b": {
        "gpt-3.5-turbo-0125 (N+)": {"sft": "≈43", "ppo": "≈75–78"},
        "gpt-4o-mini (TRL 0.11, 0.12)": {"sft": "41.5", "online_dpo": "74.2"},
        "gpt-4-0613 (TRL 0.11, 0.12)": {"sft": "31.6", "dpo": "70.1", "online_dpo": "79.6"},
        "GPT-4 (Hugging Face, Putting RL back in RLHF)": {"rloo": "78.7"},
    },
    "hh-1b": {},
    "hh-2.8b": {},
    "hh-6.9b": {"GPT-4 (arXiv 2402.14740, second-hand)": {"dpo": "39.0", "ppo": "29.2", "rloo": "47.6"}},
}


class Reference(NamedTuple):
    """A public run, and how its metrics map to ours."""

    kind: str  # which standard panels show it
    path: str  # entity/project/run id
    x: str  # its x axis
    scale: int  # examples or episodes per unit of that axis
    names: dict[str, str]  # ours -> theirs
    note: str  # where its definitions differ


NPLUS = "costa-huang/tldr_summarize"
TRL = "huggingface/trl"
DPO_AUTHORS = "eric_anthony_mitchell/dpo-demos"
TRL_NAMES = {name: name for name in ("train/objective/scores", "train/objective/kl", "train/objective/rlhf_reward")}
OWN_REWARD = "Its scores come from its own reward model, so compare shapes, not levels."
REFERENCES = {
    "nplus-sft": Reference(
        "sft",
        f"{NPLUS}/e9ai2b3y",
        "global_step",
        8,  # it counts micro-batches of one row on each of 8 GPUs
        {"train/loss": "train/sft/loss", "eval/loss": "validation/sft/loss"},
        "Its loss includes the prompt, like --train_on_prompt, and is a mean of per-row means; ours is a token mean.",
    ),
    "nplus-reward_model": Reference(
        "reward_model",
        f"{NPLUS}/z6v2q8nx",
        "global_step",
        1,
        {"train/accuracy": "train/rm/accuracy", "eval/accuracy": "eval/rm/validation/accuracy"},
        "It evaluates once, on the whole validation split.",
    ),
    "nplus-dpo": Reference(
        "dpo",
        f"{NPLUS}/z4b1cmpc",
        "global_step",
        1,
        {"train/rewards/accuracies": "train/rm/accuracy", "eval/rewards/accuracies": "eval/rm/validation/accuracy"},
        "It evaluates once, on the whole validation split.",
    ),
    "nplus-ppo": Reference(
        "online",
        f"{NPLUS}/ajthk918",
        "ppo/episode",
        1,
        {
            "train/objective/scores": "objective/scores",
            "train/objective/kl": "objective/kl",
            "train/objective/rlhf_reward": "objective/score_total",
        },
        f"{OWN_REWARD} It adds the score one position after EOS, and whitens advantages on each GPU alone.",
    ),
    "trl-ppo": Reference("online", f"{TRL}/dd2o3g35", "train/episode", 1, TRL_NAMES, OWN_REWARD),
    "trl-rloo": Reference(
        "online",
        f"{TRL}/u2sqci34",
        "train/episode",
        1,
        TRL_NAMES,
        f"{OWN_REWARD} It reuses the sampler's log-probabilities, whose bf16 drift enters its KL.",
    ),
    "authors-dpo": Reference(
        "dpo",
        f"{DPO_AUTHORS}/og8q3euz",
        "counters/examples",
        1,
        {"train/rewards/accuracies": "rewards_train/accuracies", "eval/rewards/accuracies": "rewards_eval/accuracies"},
        "HH at 2.8B, trained with RMSprop and evaluated on 256 pairs.",
    ),
}

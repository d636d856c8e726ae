"""The demo's recipe: one command line for each script."""

from dataclasses import dataclass
from pathlib import Path

BASE_MODEL = "distilbert/distilgpt2"
RESPONSE_LENGTH = 14
TEMPERATURE = 0.7
CLASSIFIER = "benchmark/demo/classifier.py"

# Three KL strengths for each method. The frontier runs all of them, the plain demo the middle one.
# Those of PPO and RLOO are large because the reward model puts praise and blame about 10 apart.
BETAS = {"dpo": (0.1, 0.3, 1.0), "ppo": (0.5, 2.0, 8.0), "rloo": (0.5, 2.0, 8.0), "online_dpo": (0.1, 0.3, 1.0)}


@dataclass
class Stage:
    script: str
    folder: Path
    flags: dict[str, object]

    def command(self) -> list[str]:
        """What follows `python`."""
        flags = self.flags | {"output_dir": self.folder}
        return [f"{self.script}.py", *(word for name, value in flags.items() for word in (f"--{name}", str(value)))]


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def plan(out: Path, frontier: bool, scale: float, seed: int) -> list[Stage]:
    """Every training stage, in the order in which they run."""
    data, sft, reward_model = out / "data", out / "sft", out / "reward_model"

    def offline(model: object, dataset: str, batch_size: int, steps: int, learning_rate: float) -> dict[str, object]:
        return {
            "model_name_or_path": model,
            "dataset_name": data / f"{dataset}.jsonl",
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": 1,
            "max_steps": scaled(steps, scale),
            "learning_rate": learning_rate,
            "seed": seed,
        }

    def online(batch_size: int, updates: int, learning_rate: float) -> dict[str, object]:
        return {
            "model_name_or_path": sft,
            **({"reward_fn": f"{CLASSIFIER}:reward"} if frontier else {"reward_model_path": reward_model}),
            "dataset_name": data / "prompts.jsonl",
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": 1,
            "total_episodes": batch_size * scaled(updates, scale),
            "learning_rate": learning_rate,
            "response_length": RESPONSE_LENGTH,
            "temperature": TEMPERATURE,
            "missing_eos_penalty": 1.0,
            "seed": seed,
        }

    # An online update is 32 completions for each method: an episode of Online DPO is a pair.
    one_step = {"num_ppo_epochs": 1, "num_mini_batches": 1}
    rate = 1e-4 if frontier else 2e-5  # at the lower rate, no run on IMDb gets far enough for its β to matter
    methods = {
        "dpo": ("beta", offline(sft, "pairs", 16, 12, rate)),
        "ppo": ("kl_coef", online(32, 10, rate) | one_step),
        "rloo": ("kl_coef", online(32, 10, rate) | one_step | {"rloo_k": 4}),
        "online_dpo": ("beta", online(16, 10, rate)),
    }
    validation = {"eval_dataset_name": data / "validation_pairs.jsonl"}
    stages = [Stage("sft", sft, offline(BASE_MODEL, "sft", 24, 20, 1e-4))]
    if not frontier:  # real openings give too few pairs for a reward model, so there the classifier gives the reward
        stages.append(Stage("reward_model", reward_model, offline(sft, "pairs", 16, 32, 1e-4) | validation))
    for script, (beta_flag, flags) in methods.items():
        for beta in BETAS[script] if frontier else BETAS[script][1:2]:
            folder = out / (f"{script}-{beta}" if frontier else script)
            stages.append(Stage(script, folder, flags | {beta_flag: beta}))
    return stages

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

Flags = dict[str, object]


@dataclass
class Stage:
    script: str
    folder: Path
    flags: Flags

    def command(self) -> list[str]:
        """What follows `python`."""
        words = [f"{self.script}.py"]
        for name, value in self.flags.items():
            words += [f"--{name}", str(value)]
        return [*words, "--output_dir", str(self.folder)]


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def plan(out: Path, frontier: bool, scale: float, seed: int) -> list[Stage]:
    """Every training stage, in the order in which they run."""
    data = out / "data"
    sft = out / "sft"
    reward_model = out / "reward_model"
    reward = {"reward_fn": f"{CLASSIFIER}:reward"} if frontier else {"reward_model_path": reward_model}

    def offline(model: str | Path, dataset: str, batch_size: int, steps: int, learning_rate: float) -> Flags:
        return {
            "model_name_or_path": model,
            "dataset_name": data / f"{dataset}.jsonl",
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": 1,
            "max_steps": scaled(steps, scale),
            "learning_rate": learning_rate,
            "seed": seed,
        }

    def online(batch_size: int, updates: int, learning_rate: float) -> Flags:
        return {
            "model_name_or_path": sft,
            **reward,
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
    methods = {  # each with the flag that sets its KL strength
        "dpo": ("beta", offline(sft, "pairs", batch_size=16, steps=12, learning_rate=rate)),
        "ppo": ("kl_coef", online(batch_size=32, updates=10, learning_rate=rate) | one_step),
        "rloo": ("kl_coef", online(batch_size=32, updates=10, learning_rate=rate) | one_step | {"rloo_k": 4}),
        "online_dpo": ("beta", online(batch_size=16, updates=10, learning_rate=rate)),
    }
    stages = [Stage("sft", sft, offline(BASE_MODEL, "sft", batch_size=24, steps=20, learning_rate=1e-4))]
    if not frontier:  # real openings give too few pairs for a reward model, so there the classifier gives the reward
        flags = offline(sft, "pairs", batch_size=16, steps=32, learning_rate=1e-4)
        flags["eval_dataset_name"] = data / "validation_pairs.jsonl"
        stages.append(Stage("reward_model", reward_model, flags))
    for script, (beta_flag, flags) in methods.items():
        if frontier:
            for beta in BETAS[script]:
                stages.append(Stage(script, out / f"{script}-{beta}", flags | {beta_flag: beta}))
        else:
            _, middle, _ = BETAS[script]
            stages.append(Stage(script, out / script, flags | {beta_flag: middle}))
    return stages

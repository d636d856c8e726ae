"""Tells the seeds of one experiment from other experiments, by what the scripts record in args.json."""

import math
import os
import re
import shlex
from pathlib import Path

from .files import Row

SCRIPTS = {
    "sft": "SFT",
    "reward_model": "Reward model",
    "dpo": "DPO",
    "online_dpo": "Online DPO",
    "ppo": "PPO",
    "rloo": "RLOO",
    "grpo": "GRPO",
}
TITLES = SCRIPTS | {"dr_grpo": "Dr. GRPO", "dapo": "DAPO", "gspo": "GSPO"}

# The keys of args.json that are no settings of an experiment. A flag of the user's own is always a setting.
NAMES = {"seed", "output_dir", "run_name", "run_id", "command", "hub_model_id", "pushed_to"}
LOGGING = {"resume", "finished", "report_to", "push_to_hub", "save_steps", "save_total_limit", "log_completions"}
BOOKKEEPING = {"versions", "format_version", "device", "commits", "functions", "data_sha256", "eval_data_sha256"}
DERIVED = {  # these follow from other settings, or are compared through them, as bf16 is through dtype
    "num_rows",
    "num_updates",
    "num_prompts",
    "num_samples",
    "updates_per_epoch",
    "longest",
    "columns",
    "tokenized_data",
    "zero_world_size",
    "bf16",
    "fp16",
    "local_batch_size",
    "micro_batch_size",
    "mini_batch_size",
    "local_mini_batch_size",
    "per_device_prompts",
    "per_device_samples",
}
IGNORED = NAMES | LOGGING | BOOKKEEPING | DERIVED
LAYOUT = {  # these do not change the update, so the seeds of one experiment may differ in them
    "world_size",
    "zero_stage",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "torch_compile",
    "share_prompts",
    "frozen_batch_multiple",
    "local_rollout_forward_batch_size",
    "vllm_gpu_memory_utilization",
    "eval_steps",
    "max_eval_samples",
}
PATH_ENDINGS = ("_path", "dataset_name")
NUMBER = re.compile(r"((?:(?<= )-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")  # a minus counts after a space, and not in seed-2


def title(name: str) -> str:
    return TITLES.get(name, name)


def place(name: str) -> int:
    """Sorts the scripts in the order in which they are run, and any other name after them."""
    return list(SCRIPTS).index(name) if name in SCRIPTS else len(SCRIPTS)


def natural_order(text: str) -> list[tuple[str, float]]:
    """Sorts the numbers in a text as numbers: 5e-05 comes before 0.001, and 9 before 10."""
    pieces = NUMBER.split(text)  # words, a number, words, …, words
    numbers = [float(piece) for piece in pieces[1::2]]
    return list(zip(pieces[::2], [*numbers, -math.inf], strict=True))


def any_seed(path: str) -> str:
    """runs/seed-1/sft and runs/seed-2/sft are the same choice."""
    return re.sub(r"seed[-_]?\d+", "seed-N", path)


def is_setting(name: str, layout: bool) -> bool:
    if name in IGNORED or name.startswith("_") or name.endswith("_path_weights"):  # the last are format 1's hashes
        return False
    return layout or name not in LAYOUT


def settings_of(config: Row, layout: bool = False) -> Row:
    """What defines the experiment in a run's args.json. Beside a setting X, X_fingerprint stands for its content."""
    settings = {}
    for name, value in config.items():
        if not is_setting(name, layout):
            continue
        if isinstance(value, str) and name.endswith(PATH_ENDINGS):
            value = any_seed(os.path.normpath(value))
        elif isinstance(value, str) and name.endswith("_sha256"):
            value = value[:8]
        settings[name] = value
    # A rerun pins the commit that the first run got by default, and keeps its copy of a function in another folder.
    if config.get("commits"):
        settings["model_revision_fingerprint"] = sorted(str(commit) for commit in config["commits"].values())
    for flag in ("reward_fn", "env_fn"):
        if config.get(flag) and config.get("reward_fn_sha256"):  # the hash covers the files of both flags
            functions = re.sub(r"[^,]+:", "", config[flag])
            settings[f"{flag}_fingerprint"] = f"{settings['reward_fn_sha256']}:{functions}"
    # An edited copy goes by its file's name. It may still record the algorithm of the script that it was copied from.
    if config.get("command"):
        script = Path(shlex.split(config["command"])[0]).stem
        if script not in SCRIPTS:
            settings["algorithm"] = script
    return settings


def same_content(name: str, a: Row, b: Row) -> bool:
    key = f"{name}_fingerprint"
    return bool(a.get(key)) and a[key] == b.get(key)


def differences(a: Row, b: Row) -> set[str]:
    """Among the settings that both record. Two paths to the same content are the same, and one path to other data is
    not, unless each seed has its own."""
    unequal = {name for name in a.keys() & b.keys() if a[name] != b[name]}
    found = {name for name in unequal if not name.endswith("_fingerprint") and not same_content(name, a, b)}
    if found:
        return found
    data_is_per_seed = "seed-N" in a.get("dataset_name", "")
    if "dataset_name_fingerprint" in unequal and not data_is_per_seed:
        return {"dataset_name_fingerprint"}
    return set()


def all_share(paths: list[list[str]], index: int) -> bool:
    """Whether the paths have the same part at this index, and each has another part to keep."""
    return all(len(parts) > 1 and parts[index] == paths[0][index] for parts in paths)


def shown(name: str, own: Row, others: list[Row]) -> str:
    """A setting's value, and of a path only the parts that differ."""
    if not name.endswith(PATH_ENDINGS) or not own[name]:
        return str(own[name])
    paths = [settings[name].split("/") for settings in (own, *others) if settings.get(name)]
    while all_share(paths, 0):
        paths = [parts[1:] for parts in paths]
    while all_share(paths, -1):
        paths = [parts[:-1] for parts in paths]
    return "/".join(paths[0])


def tell_apart(names: list[str], settings: list[Row]) -> list[str]:
    """Each name, or where its bearers are different experiments, its title with the settings in which they differ."""
    experiments: dict[str, list[Row]] = {name: [] for name in names}  # the first bearer stands for each
    for name, own in zip(names, settings, strict=True):
        if all(differences(own, other) for other in experiments[name]):
            experiments[name].append(own)
    labels = []
    for name, own in zip(names, settings, strict=True):
        namesakes = experiments[name]
        experiment = next(other for other in namesakes if not differences(own, other))
        keys: set[str] = set()
        for other in namesakes:
            keys |= differences(experiment, other)
        details = ", ".join(f"{key} {shown(key, experiment, namesakes)}" for key in sorted(keys))
        labels.append(f"{title(name)} ({details})" if keys else name)
    return labels

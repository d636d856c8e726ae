"""Training curves in one form, from local folders, our wandb runs or public reference runs."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.files import Row, read_rows
from benchmark.published import REFERENCES

Curve = dict[float, float]  # examples (rows, pairs or episodes) seen -> value

METHODS = {
    "sft": "SFT",
    "reward_model": "Reward model",
    "dpo": "DPO",
    "online_dpo": "Online DPO",
    "ppo": "PPO",
    "rloo": "RLOO",
}
# The first of these fields that a run has names its script, whatever the file was called.
SIGNATURES = {
    "vf_coef": "ppo",
    "rloo_k": "rloo",
    "total_episodes": "online_dpo",
    "beta": "dpo",
    "center_rewards_coefficient": "reward_model",
    "train_on_prompt": "sft",
}
MAX_POINTS = 100_000  # wandb thins a longer history


@dataclass
class Run:
    method: str
    curves: dict[str, Curve]
    source: str
    seed: int | None = None
    reference: str | None = None


def from_history(config: Row, history: list[Row], source: str) -> Run:
    method = next((method for field, method in SIGNATURES.items() if field in config), None)
    if not method:
        sys.exit(f"error: {source} is not a run of one of the six scripts")
    curves: dict[str, Curve] = defaultdict(dict)
    for row in history:
        for name, value in row.items():
            if name.startswith(("train/", "eval/")) and isinstance(value, int | float):
                curves[name][row["step"] * config["batch_size"]] = value
    return Run(method, dict(curves), source, config["seed"])


def read_folder(folder: Path) -> list[Run]:
    """The finished runs at or below a folder."""
    runs = []
    for path in sorted(folder.rglob("args.json")):
        if path.parent.name.startswith("checkpoint-"):
            continue
        config = json.loads(path.read_text())
        if config.get("finished"):
            runs.append(from_history(config, read_rows(path.with_name("metrics.jsonl")), str(path.parent)))
        else:
            print(f"left out {path.parent}: it has not finished")
    return runs


def read_group(api: Any, path: str) -> list[Run]:
    """The finished runs of ENTITY/PROJECT/GROUP on wandb."""
    if path.count("/") != 2:
        sys.exit(f"error: {path!r} is not ENTITY/PROJECT/GROUP")
    project, group = path.rsplit("/", 1)
    runs = []
    for run in api.runs(project, filters={"group": group}, lazy=False):
        if run.state == "finished":
            runs.append(from_history(run.config, run.history(samples=MAX_POINTS, pandas=False), f"{project}/{run.id}"))
        else:
            print(f"left out {project}/{run.id}: it is {run.state}")
    return runs


def from_reference(name: str, history: Callable[[list[str]], list[Row]]) -> Run:
    """Rename and rescale a public run, whose `history(keys)` is the rows that have all those keys."""
    reference, curves = REFERENCES[name], {}
    for ours, theirs in reference.names.items():
        if rows := history([reference.x, theirs]):
            curves[ours] = {row[reference.x] * reference.scale: float(row[theirs]) for row in rows}
        else:
            print(f"{name} has no {theirs} against {reference.x}, so that curve is left out")
    return Run(reference.method, curves, reference.path, reference=name)


def read_reference(api: Any, name: str) -> Run:
    run = api.run(REFERENCES[name].path)
    return from_reference(name, lambda keys: run.history(keys=keys, samples=MAX_POINTS, pandas=False))


def by_method(runs: list[Run]) -> dict[str, list[Run]]:
    """Our runs, as each method's seeds. Anything else that shares a method must not be averaged with them."""
    groups = {method: [run for run in runs if run.method == method and not run.reference] for method in METHODS}
    for group in groups.values():
        lengths = {max(x for curve in run.curves.values() for x in curve) for run in group}
        if len({run.seed for run in group}) < len(group) or len(lengths) > 1:
            sources = ", ".join(run.source for run in group)
            sys.exit(f"error: these are not seeds of one experiment (a seed repeats, or lengths differ): {sources}")
    return {method: group for method, group in groups.items() if group}

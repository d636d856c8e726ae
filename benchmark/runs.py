"""Training curves in one form, from local folders, our wandb runs or public reference runs; and evaluations."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .experiments import SCRIPTS, any_seed, natural_order, place, settings_of, tell_apart, title
from .files import Row, read_rows
from .published import REFERENCES

if TYPE_CHECKING:
    import wandb

Item = TypeVar("Item")
Curve = dict[float, float]  # examples (rows, pairs or episodes) seen -> value
Evaluations = dict[str, list[Row]]  # a model's name -> each seed's evaluation.json, with its "folder" and "label"

# The first of these flags that a run has says which standard panels show it, also if its script is an edited copy.
KINDS = {
    "total_episodes": "online",
    "beta": "dpo",
    "center_rewards_coefficient": "reward_model",
    "train_on_prompt": "sft",
}
SHARES = {  # the metrics that lie between 0 and 1, besides pass@K
    "accuracy",
    "length_baseline",
    "mean_token_accuracy",
    "rewards/accuracies",
    "rewards/above_margin",
    "frac_reward_zero_std",
    "objective/ties",
    "policy/clipfrac_avg",
    "val/clipfrac_avg",
    "val/contain_eos_token",
}
MAX_POINTS = 100_000  # wandb thins a longer history


@dataclass
class Run:
    kind: str  # a value of KINDS, or ""
    curves: dict[str, Curve]  # by metric
    source: str  # its folder, or ENTITY/PROJECT/ID on wandb
    config: Row = field(default_factory=dict)  # its args.json
    reference: str | None = None  # its name in REFERENCES, if it is one of those
    label: str = ""  # runs with different labels are never averaged


def first_value(curve: Curve) -> float:
    return curve[min(curve)]


def last_value(curve: Curve) -> float:
    return curve[max(curve)]


def is_share(metric: str) -> bool:
    name = metric.partition("/")[2]  # without train/ or eval/
    return name in SHARES or name.startswith("pass@")


def from_history(config: Row, history: list[Row], source: str) -> Run:
    missing = {"algorithm", "batch_size", "seed"} - set(config)
    if missing:
        sys.exit(f"error: {source} is not a run of one of the scripts: it records no {', '.join(sorted(missing))}")
    curves: dict[str, Curve] = defaultdict(dict)
    for row in history:
        if row.get("step") is None:
            continue
        examples = row["step"] * config["batch_size"]
        for name, value in row.items():
            if "/" in name and isinstance(value, int | float):
                curves[name][examples] = value
    kinds = [kind for flag, kind in KINDS.items() if flag in config]
    return Run(kinds[0] if kinds else "", dict(curves), source, config)


def find_files(folder: Path, name: str) -> list[Path]:
    return sorted(folder.rglob(name), key=lambda path: [natural_order(part) for part in path.parts])


def read_folder(folder: Path) -> list[Run]:
    """The finished runs at or below a folder."""
    runs = []
    for path in find_files(folder, "args.json"):
        metrics = path.with_name("metrics.jsonl")
        if not metrics.exists():  # a checkpoint's copy
            continue
        try:
            config = json.loads(path.read_text())
            if config.get("finished"):
                runs.append(from_history(config, read_rows(metrics), str(path.parent)))
            else:
                print(f"left out {path.parent}: it has not finished")
        except ValueError as error:
            sys.exit(f"error: args.json or metrics.jsonl of {path.parent} is damaged: {error}")
    return runs


def read_wandb(api: "wandb.Api", path: str) -> list[Run]:
    """The finished runs of ENTITY/PROJECT or of ENTITY/PROJECT/GROUP, or the one run ENTITY/PROJECT/ID."""
    parts = path.split("/")
    if len(parts) not in (2, 3):
        sys.exit(f"error: {path!r} is neither ENTITY/PROJECT nor that with /GROUP or /RUN_ID")
    project = "/".join(parts[:2])
    filters = {"group": parts[2]} if len(parts) == 3 else {}
    found = list(api.runs(project, filters=filters, lazy=False))
    if filters and not found:
        found = [api.run(path)]
    runs = []
    for run in found:
        source = f"{project}/{run.id}"
        if run.state == "finished":
            runs.append(from_history(run.config, run.history(samples=MAX_POINTS, pandas=False), source))
        else:
            print(f"left out {source}: it is {run.state}")
    return runs


def from_reference(name: str, history: Callable[[list[str]], list[Row]]) -> Run:
    """Rename and rescale a public run, whose `history(keys)` is the rows that have all those keys."""
    reference = REFERENCES[name]
    curves = {}
    for ours, theirs in reference.names.items():
        rows = history([reference.x, theirs])
        if rows:
            curves[ours] = {row[reference.x] * reference.scale: float(row[theirs]) for row in rows}
        else:
            print(f"{name} has no {theirs} against {reference.x}, so that curve is left out")
    return Run(reference.kind, curves, reference.path, reference=name)


def read_reference(api: "wandb.Api", name: str) -> Run:
    run = api.run(REFERENCES[name].path)
    return from_reference(name, lambda keys: run.history(keys=keys, samples=MAX_POINTS, pandas=False))


def grouped(keys: list[str], items: list[Item]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for key, item in zip(keys, items, strict=True):
        groups[key].append(item)
    return dict(groups)


def labelled(label: str, groups: dict[str, list[Item]]) -> dict[str, list[Item]]:
    """A source's label is the name of its only experiment, or it goes before the names of several."""
    if not label:
        return groups
    if len(groups) == 1:
        [seeds] = groups.values()
        return {label: seeds}
    return {f"{label}: {title(name)}": seeds for name, seeds in groups.items()}


def by_experiment(runs: list[Run]) -> dict[str, list[Run]]:
    """Our runs, as the seeds of each experiment, under its name. Anything else must not be averaged with them."""
    ours = [run for run in runs if not run.reference]
    groups: dict[str, list[Run]] = {}
    for label, own in grouped([run.label for run in ours], ours).items():
        groups |= labelled(label, seeds_together(own))
    return groups


def seeds_together(runs: list[Run]) -> dict[str, list[Run]]:
    """Where a seed repeats, the layout on the devices may be what was swept, and then that counts too."""
    groups = by_settings(runs, layout=False)
    if not all(are_seeds(group) for group in groups.values()):
        groups = by_settings(runs, layout=True)
    for group in groups.values():
        if not are_seeds(group):
            sources = ", ".join(run.source for run in group)
            sys.exit(
                f"error: these are not seeds of one experiment (a seed repeats, or lengths differ): {sources}. "
                "To compare them, give each as a source of its own, with --labels"
            )
    return groups


def by_settings(runs: list[Run], layout: bool) -> dict[str, list[Run]]:
    settings = [settings_of(run.config, layout) for run in runs]
    names = tell_apart([each["algorithm"] for each in settings], settings)
    groups = grouped(names, runs)

    def order(name: str) -> tuple[int, int, list[tuple[str, float]]]:
        config = groups[name][0].config
        own_algorithm = settings_of(config)["algorithm"]  # an edited copy comes after its script
        return place(config["algorithm"]), place(own_algorithm), natural_order(title(name))

    return {name: groups[name] for name in sorted(groups, key=order)}


def are_seeds(runs: list[Run]) -> bool:
    seeds = {run.config["seed"] for run in runs}
    lengths = {max((max(curve) for curve in run.curves.values()), default=0) for run in runs}
    return len(seeds) == len(runs) and len(lengths) == 1


def read_evaluations(folder: Path, label: str) -> list[Row]:
    paths = find_files(folder, "evaluation.json")
    return [read_rows(path)[0] | {"folder": path.parent, "label": label} for path in paths]


def comparable_sets(rows: list[Row]) -> list[Evaluations]:
    """One set for each choice of data, judge, prompts and temperature, as only those within a set compare."""
    rows = sorted(rows, key=lambda row: place(row["name"]))
    conditions = []
    for row in rows:
        condition = [row.get(key) for key in ("data", "judge", "prompts", "temperature")]
        conditions.append(any_seed(str(condition)))
    sets = []
    for alike in grouped(conditions, rows).values():
        evaluations: Evaluations = {}
        for label, own in grouped([row["label"] for row in alike], alike).items():
            evaluations |= labelled(label, by_model(own))
        sets.append(evaluations)
    return sets


def by_model(rows: list[Row]) -> Evaluations:
    settings = [row.get("training", {}) | {"eos_rule": row.get("eos_rule")} for row in rows]
    names = tell_apart([name_of(row) for row in rows], settings)
    groups = grouped(names, rows)

    def order(name: str) -> tuple[int, int, list[tuple[str, float]]]:
        first = groups[name][0]
        return place(first["name"]), place(name_of(first)), natural_order(title(name))

    return {name: groups[name] for name in sorted(groups, key=order)}


def name_of(evaluation: Row) -> str:
    """A recipe names a model after its script, and the stage `grpo` may have trained with another loss."""
    name = evaluation["name"]
    if name in SCRIPTS and name != "sft":
        return evaluation.get("training", {}).get("algorithm", name)
    return name

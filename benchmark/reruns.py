"""Recognises a run and its rerun among the report's sources, and says how far apart they end."""

import itertools

import numpy as np

from .experiments import differences, settings_of, title
from .markdown import literal, table
from .runs import Run, by_experiment


def repeats(old: Run, new: Run) -> bool:
    if old.config["seed"] != new.config["seed"]:
        return False
    return not differences(settings_of(old.config), settings_of(new.config))


def has_rerun(sources: list[str], runs_of_each: list[list[Run]]) -> bool:
    """Whether one source repeats a run of another, seed and all, or an algorithm is both on wandb and in a folder."""
    for (a, runs_of_a), (b, runs_of_b) in itertools.combinations(zip(sources, runs_of_each, strict=True), 2):
        one_is_on_wandb = a.startswith("wandb:") != b.startswith("wandb:")
        for old, new in itertools.product(runs_of_a, runs_of_b):
            if repeats(old, new):
                return True
            if one_is_on_wandb and old.config["algorithm"] == new.config["algorithm"]:
                return True
    return False


def old_and_new(groups: dict[str, list[Run]]) -> list[tuple[str, str]]:
    """The names of the experiments to compare. Each is paired with the first one of an earlier source that has its
    settings. Failing that, two sources of one experiment each are paired if they share the algorithm."""
    labels = [seeds[0].label for seeds in groups.values()]
    alike: dict[str, str] = {}  # new -> old
    alone: dict[str, str] = {}
    for old_name, new_name in itertools.combinations(groups, 2):
        old = groups[old_name][0]
        new = groups[new_name][0]
        if old.label == new.label or old.config["algorithm"] != new.config["algorithm"]:
            continue
        if not differences(settings_of(old.config), settings_of(new.config)):
            alike.setdefault(new_name, old_name)
        elif labels.count(old.label) == 1 and labels.count(new.label) == 1:
            alone.setdefault(new_name, old_name)
    partners = alone | alike
    return [(partners[name], name) for name in groups if name in partners]


def mean_and_spread(values: list[float]) -> str:
    text = f"{np.mean(values):.4g}"
    if len(values) > 1:
        text += f" ± {np.std(values, ddof=1):.2g}"
    return text


def distance_table(old: list[Run], new: list[Run], metrics: list[str]) -> str:
    """Each metric at the last point that all these runs have logged."""
    rows = []
    for metric in metrics:
        shared = set.intersection(*(set(run.curves.get(metric, {})) for run in [*old, *new]))
        if not shared:
            continue
        end = max(shared)
        old_values = [run.curves[metric][end] for run in old]
        new_values = [run.curves[metric][end] for run in new]
        difference = np.mean(new_values) - np.mean(old_values)
        step = end // old[0].config["batch_size"]
        cells = [mean_and_spread(old_values), mean_and_spread(new_values), f"{difference:+.4g}"]
        rows.append([literal(metric), str(step), *cells])
    if not rows:
        return "They have logged none of these metrics after the same number of examples."
    return table(["Metric", "Step", "Old", "New", "New − old"], rows, aligned=True)


def what_differs(old: list[Run], new: list[Run]) -> str:
    before = settings_of(old[0].config)
    after = settings_of(new[0].config)
    changes = [f"{name} ({before[name]} → {after[name]})" for name in sorted(differences(before, after))]
    old_seeds = sorted(run.config["seed"] for run in old)
    new_seeds = sorted(run.config["seed"] for run in new)
    if old_seeds != new_seeds:
        changes.append(f"seed ({', '.join(map(str, old_seeds))} → {', '.join(map(str, new_seeds))})")
    if not changes:
        return "They have the same settings and seeds."
    return f"They differ in {literal(', '.join(changes))}."


def distances(runs: list[Run], metrics: list[str]) -> str:
    """The report's section on reruns, or "" if there is none."""
    groups = by_experiment(runs)
    parts = []
    for old_name, new_name in old_and_new(groups):
        old = groups[old_name]
        new = groups[new_name]
        names = f"Old is {literal(title(old_name))}, and new is {literal(title(new_name))}."
        parts.append(f"{names} {what_differs(old, new)}")
        parts.append(distance_table(old, new, metrics))
    if not parts:
        return ""
    parts.append("Each row is at the last step that both have logged. ± is the standard deviation over seeds.")
    return "\n## How far apart they end\n\n" + "\n\n".join(parts) + "\n"

"""A figure for any metric, the standard panels, and the evaluation's win rates and checkpoints."""

import itertools
import math
import re
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import stats
from .experiments import any_seed, title
from .files import Row
from .reruns import old_and_new
from .runs import Evaluations, Run, by_experiment, is_share, last_value

matplotlib.rcParams["pdf.fonttype"] = 42  # conferences refuse Type 3 fonts
matplotlib.rcParams["text.parse_math"] = False
COLOURS = {  # safe for the colour-blind
    "ppo": "#0072B2",
    "rloo": "#D55E00",
    "online_dpo": "#009E73",
    "dpo": "#E69F00",
    "reward_model": "#CC79A7",
    "sft": "#555555",
    "grpo": "#56B4E9",
}
PALETTE = [*COLOURS.values(), "#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#661100", "#000000"]
MAX_POINTS = 100
KL_LABEL = "KL from SFT (nats per response)"


class Panel(NamedTuple):
    title: str
    kind: str
    metric: str  # under train/ and eval/
    x_label: str
    x_metric: str | None = None  # by default, the examples seen


PANELS = [
    Panel("SFT loss", "sft", "loss", "rows"),
    Panel("Reward model accuracy", "reward_model", "accuracy", "pairs"),
    Panel("DPO accuracy", "dpo", "rewards/accuracies", "pairs"),
    Panel("Score", "online", "objective/scores", "episodes"),
    Panel("KL from SFT", "online", "objective/kl", "episodes"),
    Panel("RLHF reward", "online", "objective/rlhf_reward", "episodes"),
    Panel("Score against KL", "online", "objective/scores", "KL", "objective/kl"),
    Panel("Response length", "online", "completions/mean_length", "episodes"),
    Panel("EOS rate", "online", "val/contain_eos_token", "episodes"),
]
EVALUATION_TITLES = {
    "score_gain": "Score gain over SFT",
    "win_rate": "Win rate against the reference",
    "length_controlled_win_rate": "Length-controlled win rate",
    "win_over_sft": "Win rate over SFT, with the EOS rule",
}
CHECKPOINT_TITLES = {
    "score_with_eos_rule": "The reward model's score",
    "judge_score_with_eos_rule": "The judge's score",
}


def over_seeds(runs: list[Run], metric: str, x_metric: str | None = None) -> np.ndarray:
    """[3, points]: x, mean and standard deviation at the points that all seeds have, in bins if there are many."""
    y_curves = [run.curves.get(metric, {}) for run in runs]
    x_curves = [run.curves.get(x_metric or metric, {}) for run in runs]
    shared = sorted(set.intersection(*(set(curve) for curve in x_curves + y_curves)))
    if not shared:
        return np.zeros((3, 0))
    y = np.array([[curve[examples] for curve in y_curves] for examples in shared])  # [points, seeds]
    if x_metric:
        x = np.array([[curve[examples] for curve in x_curves] for examples in shared]).mean(axis=1)
    else:
        x = np.array(shared)
    x = in_bins(x)
    y = in_bins(y)
    deviation = y.std(axis=1, ddof=1) if len(runs) > 1 else np.zeros(len(y))
    return np.array([x, y.mean(axis=1), deviation])


def in_bins(values: np.ndarray) -> np.ndarray:
    bins = np.array_split(values, min(len(values), MAX_POINTS))
    return np.array([each.mean(axis=0) for each in bins])


def band(metric: str, y: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """[2, points]: the lower and the upper edge."""
    edges = np.array([y - margin, y + margin])
    return edges.clip(0, 1) if is_share(metric) else edges


def colours_of(names: Collection[str]) -> dict[str, str]:
    """Each script always has its own colour."""
    taken = {COLOURS[name] for name in names if name in COLOURS}
    spare = itertools.cycle(colour for colour in PALETTE if colour not in taken)
    return {name: COLOURS.get(name) or next(spare) for name in names}


def label_of(name: str) -> str:
    return textwrap.fill(title(name), 40)


def add_legend(figure: Figure) -> None:
    """One legend for all panels, below them. The figure grows by its height, so that the panels keep theirs."""
    by_label: dict[str, Artist] = {}
    for axes in figure.axes:
        artists, labels = axes.get_legend_handles_labels()
        by_label.update(zip(labels, artists, strict=True))
    handles = list(by_label.values())
    if not handles:
        return
    width, height = figure.get_size_inches()
    for columns in range(len(handles), 0, -1):  # as many as fit
        legend = figure.legend(handles=handles, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
        size = legend.get_window_extent()
        if columns == 1 or size.width <= width * figure.dpi:
            break
        legend.remove()
    figure.set_size_inches(width, height + size.height / figure.dpi)


def draw_metric(groups: dict[str, list[Run]], metric: str, x_name: str, interval: str) -> Figure:
    """One metric, at the width of a paper's column. `x_name` is step, examples or another metric."""
    figure = Figure(figsize=(4.6, 3.3), layout="constrained")
    axes = figure.add_subplot(xlabel=x_name, ylabel=metric)
    colours = colours_of(groups)
    reruns = rerun_names(groups)
    for name, runs in groups.items():
        x, y, deviation = over_seeds(runs, metric, x_name if "/" in x_name else None)
        if len(x) == 0:
            continue
        if x_name == "step":
            x = x / runs[0].config["batch_size"]
        margin = deviation if interval == "sd" else deviation * stats.margin_over_seeds(len(runs))
        low, high = band(metric, y, margin)
        line = "--" if name in reruns else "-"  # an exact rerun must not hide the old curve
        marker = "x" if name in reruns else "o"
        style = marker + line if len(x) < 15 else line
        axes.plot(x, y, style, color=colours[name], label=label_of(name), markersize=4)
        axes.fill_between(x, low, high, color=colours[name], alpha=0.15, linewidth=0)
    if x_name == "step":
        axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    add_legend(figure)
    return figure


def rerun_names(groups: dict[str, list[Run]]) -> set[str]:
    return {new for _, new in old_and_new(groups)}


def save_metric(figure: Figure, metric: str, out: Path) -> None:
    name = re.sub(r"[^\w@-]", "_", metric)
    for suffix in ("pdf", "png"):
        figure.savefig(out / f"{name}.{suffix}", dpi=200)


def draw_group(axes: Axes, panel: Panel, runs: list[Run], name: str, colour: str, dashed: bool) -> None:
    """One experiment in one panel: a line for its training batches, and dots for its evaluations."""
    label: str | None = f"{name} (published)" if runs[0].reference else label_of(name)
    for split in ("train", "eval"):
        metric = f"{split}/{panel.metric}"
        x_metric = f"{split}/{panel.x_metric}" if panel.x_metric else None
        x, y, deviation = over_seeds(runs, metric, x_metric)
        if len(x) == 0:
            continue
        edges = band(metric, y, deviation)
        if split == "train":
            axes.plot(x, y, "--" if dashed else "-", color=colour, linewidth=1, label=label)
            axes.fill_between(x, edges[0], edges[1], color=colour, alpha=0.15, linewidth=0)
        else:
            marker = "x" if dashed else "o"
            axes.errorbar(x, y, abs(edges - y), fmt=marker, color=colour, mec="black", label=label, zorder=3)
        label = None  # one entry in the legend is enough
    baseline = runs[0].curves.get("eval/length_baseline")
    if baseline:
        axes.axhline(last_value(baseline), color="black", linestyle=":", label="the longer one wins")


def draw_curves(runs: list[Run]) -> Figure:
    ours = by_experiment(runs)
    references = {run.reference: [run] for run in runs if run.reference}
    groups = ours | references
    dashed = rerun_names(ours) | set(references)
    colours = colours_of(groups)
    kinds = {run.kind for run in runs}
    panels = [panel for panel in PANELS if panel.kind in kinds]
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.2 * max(columns, 2), 3.1 * rows + 0.3), layout="constrained")
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, title=panel.title, xlabel=panel.x_label)
        for name, group in groups.items():
            if group[0].kind == panel.kind:
                draw_group(axes, panel, group, name, colours[name], dashed=name in dashed)
        axes.grid(alpha=0.3)
    seeds = max(len(group) for group in groups.values())
    spread = f"Mean ± s.d. of up to {seeds} seeds." if seeds > 1 else "One seed."
    figure.suptitle(f"Lines: training batches. Dots: validation. {spread}", fontsize=10)
    add_legend(figure)
    return figure


def draw_evaluations(evaluations: Evaluations) -> Figure:
    first_seeds = [seeds[0] for seeds in evaluations.values()]
    keys = [key for key in EVALUATION_TITLES if any(key in seed for seed in first_seeds)]
    figure = Figure(figsize=(max(8.4, 4.2 * len(keys)), 3.4), layout="constrained")
    colours = colours_of(evaluations)
    for index, key in enumerate(keys, 1):
        axes = figure.add_subplot(1, len(keys), index, title=EVALUATION_TITLES[key])
        for position, (name, seeds) in enumerate(evaluations.items()):
            estimates = [seed[key] for seed in seeds if key in seed]
            middle = (len(seeds) - 1) / 2
            for number, (value, low, high) in enumerate(estimates):
                x = position + (number - middle) * 0.5 / len(seeds)
                axes.vlines(x, low, high, color=colours[name])
                axes.plot(x, value, "o", color=colours[name])
        axes.set_xticks(range(len(evaluations)), [label_of(name) for name in evaluations], rotation=20, ha="right")
        axes.axhline(0 if key == "score_gain" else 0.5, color="black", linestyle=":")
    judge = any_seed(first_seeds[0]["judge"])
    figure.suptitle(f"One dot per seed, with its 95% interval over prompts. The judge is {judge}.", fontsize=10)
    return figure


def draw_frontier(evaluations: Evaluations, key: str) -> Figure:
    """The final models' scores against their KL. A line joins those of one algorithm, and each seed has its own dot."""
    methods: dict[str, list[Row]] = {}  # an algorithm -> its evaluations, each with the name of its experiment
    for name, seeds in evaluations.items():
        for seed in seeds:
            if "kl" in seed and key in seed:
                method = seed.get("training", {}).get("algorithm", name)
                methods.setdefault(method, []).append(seed | {"experiment": name})
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel=KL_LABEL, ylabel=key)
    colours = colours_of(methods)
    for method, points in methods.items():
        points.sort(key=lambda point: point["kl"])
        kl = np.array([point["kl"] for point in points]).T  # [3, points]: value, low and high
        score = np.array([point[key] for point in points]).T
        is_sweep = len({point["experiment"] for point in points}) > 1
        axes.errorbar(
            kl[0],
            score[0],
            xerr=abs(kl[1:] - kl[0]),
            yerr=abs(score[1:] - score[0]),
            fmt="o-" if is_sweep else "o",
            color=colours[method],
            label=label_of(method),
            capsize=2,
        )
        if is_sweep:
            for point in points:
                position = (point["kl"][0], point[key][0])
                axes.annotate(point["experiment"], position, xytext=(5, 5), textcoords="offset points", size=8)
    first = next(iter(methods.values()))[0]
    axes.set_title(f"{first['prompts']} held-out prompts, with 95% intervals", size=11)
    axes.grid(alpha=0.3)
    add_legend(figure)
    return figure


def draw_checkpoints(curves: dict[str, list[list[Row]]]) -> Figure:
    """The scores against KL, along each seed's curve.jsonl. A proxy that rises alone is being exploited."""
    first_seed = next(iter(curves.values()))[0]
    first = first_seed[0]
    titles = {key: heading for key, heading in CHECKPOINT_TITLES.items() if key in first}
    if not titles:
        titles = {"rougeL": "ROUGE-L"}
    figure = Figure(figsize=(10, 4), layout="constrained")
    colours = colours_of(curves)
    for index, (key, heading) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(1, len(titles), index, title=heading, xlabel=KL_LABEL)
        for name, seeds in curves.items():
            paths = []
            for seed in seeds:
                path = np.array([(point["kl"][0], point[key][0]) for point in seed])  # [checkpoints, 2]
                axes.plot(path[:, 0], path[:, 1], color=colours[name], linewidth=0.7, alpha=0.35)
                paths.append(path)
            shortest = min(len(path) for path in paths)
            mean = np.mean([path[:shortest] for path in paths], axis=0)
            axes.plot(mean[:, 0], mean[:, 1], "o-", color=colours[name], linewidth=2, label=label_of(name))
        axes.grid(alpha=0.3)
    dots = "Dots: the mean over seeds at each checkpoint. Thin lines: each seed."
    figure.suptitle(f"{first['prompts']} held-out prompts, with the missing-EOS rule. {dots}", fontsize=10)
    add_legend(figure)
    return figure

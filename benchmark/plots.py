"""A figure for any metric, the standard panels, and the evaluation's win rates and checkpoints."""

import itertools
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark import stats
from benchmark.experiments import SCRIPTS, any_seed, title
from benchmark.runs import Evaluations, Run, by_experiment, grouped

matplotlib.rcParams.update({"pdf.fonttype": 42, "text.parse_math": False})  # conferences refuse Type 3 fonts
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#555555", "#56B4E9"]  # safe for the colour-blind
PALETTE += ["#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#661100", "#000000"]
COLOURS = dict(zip(SCRIPTS, [PALETTE[i] for i in (5, 4, 3, 2, 0, 1, 6)], strict=True))
MAX_POINTS = 100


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


def over_seeds(runs: list[Run], metric: str, x_metric: str | None = None) -> np.ndarray:
    """[3, points]: x, mean and standard deviation at the points that all seeds have, in bins if there are many."""
    ys, xs = ([run.curves.get(name, {}) for run in runs] for name in (metric, x_metric or metric))
    if not (seen := sorted(set.intersection(*map(set, xs + ys)))):
        return np.zeros((3, 0))
    x = [np.mean([curve[at] for curve in xs]) for at in seen] if x_metric else seen
    table = np.array([x, *([curve[at] for at in seen] for curve in ys)]).T  # [points, 1 + seeds]
    table = np.array([rows.mean(axis=0) for rows in np.array_split(table, min(len(seen), MAX_POINTS))])
    return np.array([table[:, 0], table[:, 1:].mean(axis=1), table[:, 1:].std(axis=1, ddof=int(len(runs) > 1))])


def colours_of(names: Iterable[str]) -> dict[str, str]:
    """Each script always has its own colour."""
    names = list(names)
    spare = itertools.cycle(colour for colour in PALETTE if colour not in map(COLOURS.get, names))
    return {name: COLOURS.get(name) or next(spare) for name in names}


def label_of(name: str) -> str:
    return textwrap.fill(title(name), 40)


def draw_band(axes: Axes, x: np.ndarray, y: np.ndarray, margin: np.ndarray, style: str, **line: object) -> None:
    [drawn] = axes.plot(x, y, style, **line)  # type: ignore[arg-type]
    axes.fill_between(x, y - margin, y + margin, color=drawn.get_color(), alpha=0.15, linewidth=0)


def draw_metric(groups: dict[str, list[Run]], metric: str, x_name: str, interval: str) -> Figure:
    """One metric, at the width of a paper's column. `x_name` is step, examples or another metric."""
    figure, colours = Figure(figsize=(4.6, 3.3), layout="constrained"), colours_of(groups)
    axes = figure.add_subplot(xlabel=x_name, ylabel=metric)
    for name, runs in groups.items():
        x, y, deviation = over_seeds(runs, metric, x_name if "/" in x_name else None)
        if len(x):
            x = x / runs[0].config["batch_size"] if x_name == "step" else x
            margin = deviation if interval == "sd" else deviation * stats.margin_over_seeds(len(runs))
            draw_band(axes, x, y, margin, "o-" if len(x) < 15 else "-", color=colours[name], label=label_of(name), ms=4)
    if x_name == "step":
        axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(fontsize=8, frameon=False)
    return figure


def save_metric(figure: Figure, metric: str, out: Path) -> None:
    name = re.sub(r"[^\w@-]", "_", metric)
    for suffix in ("pdf", "png"):
        figure.savefig(out / f"{name}.{suffix}", dpi=200)


def draw_group(axes: Axes, panel: Panel, runs: list[Run], name: str, colour: str) -> None:
    reference = runs[0].reference
    label: str | None = f"{name} (published)" if reference else label_of(name)
    for split in ("train", "eval"):
        x, y, spread = over_seeds(runs, f"{split}/{panel.metric}", panel.x_metric and f"{split}/{panel.x_metric}")
        if not len(x):
            continue
        if split == "train":
            draw_band(axes, x, y, spread, "--" if reference else "-", color=colour, linewidth=1, label=label)
        else:
            marker = "x" if reference else "o"
            axes.errorbar(x, y, spread, fmt=marker, color=colour, markeredgecolor="black", label=label, zorder=3)
        label = None
    if baseline := runs[0].curves.get("eval/length_baseline"):
        axes.axhline(baseline[max(baseline)], color="black", linestyle=":", label="the longer one wins")


def draw_curves(runs: list[Run]) -> Figure:
    groups = by_experiment(runs) | {run.reference: [run] for run in runs if run.reference}
    colours = colours_of(groups)
    panels = [panel for panel in PANELS if any(run.kind == panel.kind for run in runs)]
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.2 * max(columns, 2), 3.1 * rows + 0.3), layout="constrained")
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, title=panel.title, xlabel=panel.x_label)
        for name, group in groups.items():
            if group[0].kind == panel.kind:
                draw_group(axes, panel, group, name, colours[name])
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8)
    seeds = max(map(len, groups.values()))
    spread = f"Mean ± s.d. of up to {seeds} seeds." if seeds > 1 else "One seed."
    figure.suptitle(f"Lines: training batches. Dots: validation. {spread}", fontsize=10)
    return figure


def draw_evaluations(evaluations: Evaluations) -> Figure:
    titles = {
        "score_gain": "Score gain over SFT",
        "win_rate": "Win rate against the reference",
        "length_controlled_win_rate": "Length-controlled win rate",
        "win_over_sft": "Win rate over SFT, with the EOS rule",
    }
    titles = {key: titles[key] for key in titles if any(key in seeds[0] for seeds in evaluations.values())}
    figure, colours = Figure(figsize=(max(8.4, 4.2 * len(titles)), 3.4), layout="constrained"), colours_of(evaluations)
    for index, (key, heading) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(1, len(titles), index)
        for position, (name, seeds) in enumerate(evaluations.items()):
            for i, (value, low, high) in enumerate(seed[key] for seed in seeds if key in seed):
                x = position + (i - (len(seeds) - 1) / 2) * 0.5 / len(seeds)
                axes.vlines(x, low, high, color=colours[name])
                axes.plot(x, value, "o", color=colours[name])
        axes.set_xticks(range(len(evaluations)), [label_of(name) for name in evaluations], rotation=20, ha="right")
        axes.axhline(0 if key == "score_gain" else 0.5, color="black", linestyle=":")
        axes.set_title(heading)
    judge = any_seed(next(iter(evaluations.values()))[0]["judge"])
    figure.suptitle(f"One dot per seed, with its 95% interval over prompts. The judge is {judge}.", fontsize=10)
    return figure


def draw_frontier(evaluations: Evaluations, key: str) -> Figure:
    """The final models' scores against their KL. A line joins those of one algorithm, and each seed has its own dot."""
    named = [(name, seed) for name, seeds in evaluations.items() for seed in seeds if {"kl", key} <= set(seed)]
    methods = grouped([seed.get("training", {}).get("algorithm", name) for name, seed in named], named)
    figure, colours = Figure(figsize=(6.4, 4.4), layout="constrained"), colours_of(methods)
    axes = figure.add_subplot(xlabel="KL from SFT (nats per response)", ylabel=key)
    for method, points in methods.items():
        points.sort(key=lambda point: point[1]["kl"])
        kl, score = (np.array([seed[name] for _, seed in points]).T for name in ("kl", key))  # [3, points] each
        swept = len(dict(points)) > 1
        style = {"fmt": "o-" if swept else "o", "color": colours[method], "label": label_of(method), "capsize": 2}
        axes.errorbar(kl[0], score[0], abs(score[1:] - score[0]), abs(kl[1:] - kl[0]), **style)  # type: ignore[arg-type]
        if swept:
            for name, seed in points:
                axes.annotate(name, (seed["kl"][0], seed[key][0]), (5, 5), textcoords="offset points", size=8)
    axes.set_title(f"{named[0][1]['prompts']} held-out prompts, with 95% intervals", size=11)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def draw_checkpoints(curves: dict[str, list[list[dict]]]) -> Figure:
    """The scores against KL, along each seed's curve.jsonl. A proxy that rises alone is being exploited."""
    first = next(iter(curves.values()))[0][0]
    titles = {"score_with_eos_rule": "The reward model's score", "judge_score_with_eos_rule": "The judge's score"}
    titles = {key: heading for key, heading in titles.items() if key in first} or {"rougeL": "ROUGE-L"}
    figure, colours = Figure(figsize=(10, 4), layout="constrained"), colours_of(curves)
    for index, (key, heading) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(1, len(titles), index, title=heading, xlabel="KL from SFT (nats per response)")
        for name, seeds in curves.items():
            points = [np.array([(point["kl"][0], point[key][0]) for point in seed]) for seed in seeds]
            for own in points:  # [checkpoints, 2]
                axes.plot(*own.T, color=colours[name], linewidth=0.7, alpha=0.35)
            mean = np.mean([own[: min(map(len, points))] for own in points], axis=0)
            axes.plot(*mean.T, "o-", color=colours[name], linewidth=2, label=label_of(name))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    dots = "Dots: the mean over seeds at each checkpoint. Thin lines: each seed."
    figure.suptitle(f"{first['prompts']} held-out prompts, with the missing-EOS rule. {dots}", fontsize=10)
    return figure

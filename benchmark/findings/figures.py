"""One figure for each finding."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.experiments import title
from benchmark.findings import criteria
from benchmark.findings.criteria import Curves, Seed
from benchmark.plots import COLOURS, add_legend, over_seeds
from benchmark.runs import Run

MODELS = {  # each one's label and colour
    "sft": ("Base model", COLOURS["sft"]),
    "grpo": ("GRPO, all weights", COLOURS["ppo"]),
    "grpo_lora": ("GRPO, LoRA of rank 1", COLOURS["rloo"]),
}


def finish(figure: Figure, heading: str) -> Figure:
    figure.suptitle(heading, fontsize=10)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    add_legend(figure)
    return figure


def draw_seeds(axes: Axes, x: list[int], seeds: list[list[float]], name: str) -> None:
    label, colour = MODELS[name]
    axes.plot(x, np.transpose(seeds), color=colour, linewidth=0.7, alpha=0.35)
    axes.plot(x, np.mean(seeds, axis=0), "o-", color=colour, label=label, markersize=4)


def lora(seeds: list[Seed], runs: dict[str, list[Run]]) -> Figure:
    figure = Figure(figsize=(8.4, 3.4), layout="constrained")
    training, held_out = figure.subplots(1, 2, width_ratios=[2, 1])
    training.set(xlabel="episodes", ylabel="reward in training")
    for name, own in runs.items():
        x, y, deviation = over_seeds(own, "train/objective/scores")
        _, colour = MODELS[name]
        training.plot(x, y, color=colour, linewidth=1)
        training.fill_between(x, y - deviation, y + deviation, color=colour, alpha=0.15, linewidth=0)
    held_out.set(ylabel="pass@1 on held-out sums", xticks=[], xlim=(-0.5, len(MODELS) - 0.5))
    for position, (name, (label, colour)) in enumerate(MODELS.items()):
        values, low, high = np.transpose([seed[name]["pass@1"] for seed in seeds])
        x = position + (np.arange(len(seeds)) - (len(seeds) - 1) / 2) * 0.5 / len(seeds)
        held_out.vlines(x, low, high, color=colour)
        held_out.plot(x, values, "o", color=colour, label=label)
    return finish(figure, "Left: mean ± s.d. over seeds. Right: each seed, with its 95% interval over prompts.")


def pass_at_k(seeds: list[Seed]) -> Figure:
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="k", ylabel="pass@k on held-out sums", xscale="log")
    ks = list(criteria.pass_rates(seeds[0]["sft"]))
    for name in MODELS:
        draw_seeds(axes, ks, [list(criteria.pass_rates(seed[name]).values()) for seed in seeds], name)
    axes.set_xticks(ks, [str(k) for k in ks])
    axes.minorticks_off()
    return finish(figure, "Dots: the mean over seeds. Thin lines: each seed.")


def overoptimization(seeds: list[Curves]) -> Figure:
    figure = Figure(figsize=(9.6, 3.8), layout="constrained")
    proxy_axes, gold_axes = figure.subplots(1, 2)
    proxy_axes.set(xlabel="d = √KL", ylabel="the proxy's score, less SFT's")
    gold_axes.set(xlabel="d = √KL", ylabel="the gold score, less SFT's")
    for name in [*criteria.METHODS, "best_of_n"]:
        colour = COLOURS.get(name, "black")
        for seed in seeds:
            for axes, key in [(proxy_axes, criteria.PROXY), (gold_axes, criteria.GOLD)]:
                y = criteria.gains(seed[name], key)
                axes.plot(criteria.distances(seed[name]), y, color=colour, linewidth=0.7, alpha=0.3)
        d, gold, proxy = criteria.mean_curve([seed[name] for seed in seeds])
        label = "Best-of-n" if name == "best_of_n" else title(name)
        proxy_axes.plot(d, proxy, "o-", color=colour, label=label, markersize=4)
        gold_axes.plot(d, gold, "o", color=colour, markersize=4)
        fitted = criteria.fit(name, d, gold)
        grid = np.linspace(0, d.max(), 100)
        gold_axes.plot(grid, criteria.terms(name, grid) @ [fitted["alpha"], fitted["beta"]], "--", color=colour)
    return finish(figure, "Dots: the mean over seeds. Thin lines: each seed. Dashes: the published form, fitted.")

"""Draw the manual's pictures of healthy runs, and the README's picture of the speed table in docs/benchmarks.md.

    python docs/images/draw.py runs/demo runs/laptop/grpo

The first folder is what `make demo` leaves, and the second what the laptop command of docs/grpo.md does.
"""

import json
import re
from pathlib import Path

import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

HERE = Path(__file__).parent
PANELS = {  # the metrics in each panel of a script's picture
    "sft": [["loss"], ["mean_token_accuracy"], ["grad_norm"]],
    "reward_model": [["loss"], ["accuracy", "length_baseline"], ["margin"]],
    "dpo": [["loss"], ["rewards/accuracies", "length_baseline"], ["rewards/chosen", "rewards/rejected"]],
    "online_dpo": [["objective/scores"], ["objective/kl"], ["objective/scores_margin"]],
    "ppo": [["objective/scores"], ["objective/kl"], ["loss/value_avg"]],
    "rloo": [["objective/scores"], ["objective/kl"], ["completions/mean_length"]],
    "grpo": [["objective/scores"], ["objective/kl"], ["completions/mean_length"]],
}


def save(figure: Figure, name: str) -> None:
    """A palette of 64 colours keeps the file small."""
    path = HERE / f"{name}.png"
    figure.savefig(path, dpi=100)
    Image.open(path).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def draw_run(script: str, folder: Path) -> None:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    updates = [line for line in lines if "train/loss" in line]
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    for axes, names in zip(figure.subplots(1, 3), PANELS[script], strict=True):
        for name in names:
            axes.plot([line["step"] for line in updates], [line[f"train/{name}"] for line in updates], label=name)
        axes.set_title(" and\n".join(names), fontsize=10)
        axes.set_xlabel("update")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        if len(names) > 1:
            axes.legend(fontsize=8)
    save(figure, script)


def draw_speed() -> None:
    page = (HERE.parent / "benchmarks.md").read_text()
    rows = re.findall(r"(?m)^\| (\w+\.py) \|.*?\*\*([\d.]+)×\*\*", page)
    scripts = [script for script, _ in rows]
    speedups = [float(speedup) for _, speedup in rows]
    figure = Figure(figsize=(6.4, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(scripts, speedups), fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("times as fast as TRL (dashed), on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, "speed")


def main(demo: Path, grpo: Path, /) -> None:
    for script in PANELS:
        draw_run(script, grpo if script == "grpo" else demo / script)
    draw_speed()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Tables and figures of any experiment. Runs that differ only in their seed are averaged, and the others named apart.

    python -m benchmark.report runs/sweep --out report --metrics train/objective/kl eval/loss
    python -m benchmark.report runs/tldr-1b --out report --published tldr-1b
    python -m benchmark.report wandb:ENTITY/PROJECT/RUN_ID runs/rerun --out report --labels theirs ours

With --metrics it writes a PDF and a PNG of each, and the final values as results.csv and results.md. Without, it writes
the recipes' standard panels and their evaluations. A rerun is drawn over the run that it repeats, and results.md says
how far apart they end. With the package installed, `python -m onefile_rlhf.benchmark.report` works from any folder.
"""

import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import tyro

from . import plots, reruns, tables
from .files import Row, read_rows
from .published import REFERENCES, WIN_RATES
from .runs import (
    Evaluations,
    Run,
    by_experiment,
    comparable_sets,
    read_evaluations,
    read_folder,
    read_reference,
    read_wandb,
)

OUR_REFERENCES = {path.name: path for path in sorted(Path(__file__).parent.glob("references/*/"))}


@dataclass
class Args:
    sources: tyro.conf.Positional[list[str]]
    """folders, searched for runs and evaluations, or wandb:ENTITY/PROJECT[/GROUP or /RUN_ID]; an old run goes before
    its rerun"""
    out: Path  # the folder to write
    metrics: tuple[str, ...] = ()  # any logged names; one without train/ or eval/ stands for both
    x: str = "step"  # their x axis: step, examples (rows, pairs or episodes) or another metric
    interval: Literal["ci95", "sd"] = "ci95"  # their bands over seeds: Student's 95% interval, or ± one deviation
    labels: tuple[str, ...] = ()  # a name for each source; only sources with the same label are averaged together
    published: str | None = None  # the preset whose published figures go beside ours, such as tldr-1b
    references: tuple[str, ...] = ()
    """runs to overlay: our own, which need no network, such as demo; or public ones on wandb, such as nplus-ppo"""
    wandb_report: str | None = None  # ENTITY/PROJECT/GROUP: also create a wandb report over that group's runs
    preface: Path | None = None  # a Markdown file with which results.md begins

    def __post_init__(self) -> None:
        if self.published:
            check_choice("--published", self.published, WIN_RATES)
        for name in self.references:
            check_choice("--references", name, [*REFERENCES, *OUR_REFERENCES])
        if self.metrics and (self.published or self.public_references or self.wandb_report):
            flags = "--published, --wandb_report and the --references on wandb"
            sys.exit(f"error: {flags} are for the standard panels: drop --metrics")
        if self.labels and (len(self.labels) != len(self.sources) or not all(self.labels)):
            sys.exit(f"error: --labels takes one name for each source, and these are {' '.join(self.sources)}")

    @property
    def public_references(self) -> tuple[str, ...]:
        return tuple(name for name in self.references if name in REFERENCES)


def check_choice(flag: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        sys.exit(f"error: {flag} has no {name}, only {', '.join(known)}")


def is_on_wandb(source: str) -> bool:
    return source.startswith("wandb:")


def full_names(flag: str, name: str, runs: list[Run]) -> list[str]:
    """The logged metrics that a name stands for."""
    logged = sorted({metric for run in runs for metric in run.curves})
    found = [metric for metric in (name, f"train/{name}", f"eval/{name}") if metric in logged]
    if not found:
        sys.exit(f"error: {flag}: no finished run has logged {name}, only {', '.join(logged) or 'nothing'}")
    return found


def x_axis(metric: str, candidates: list[str]) -> str:
    """An evaluation's metric goes against an evaluation's, if there is a choice."""
    for name in candidates:
        if name.split("/")[0] == metric.split("/")[0]:
            return name
    return candidates[0]


def report_metrics(args: Args, runs: list[Run]) -> str:
    if not runs:
        sys.exit(f"error: no finished run in {' '.join(args.sources)}")
    groups = by_experiment(runs)
    metrics = []
    for name in args.metrics:
        metrics += full_names("--metrics", name, runs)
    metrics = list(dict.fromkeys(metrics))  # each once
    x_names = [args.x] if args.x in ("step", "examples") else full_names("--x", args.x, runs)
    for metric in metrics:
        x_name = x_axis(metric, x_names)
        figure = plots.draw_metric(groups, metric, x_name, args.interval)
        if not figure.axes[0].lines:
            sys.exit(f"error: no experiment has {metric} and {x_name} at one step in all its seeds")
        plots.save_metric(figure, metric, args.out)
    values = tables.final_values(groups, metrics)
    values.to_csv(args.out / "results.csv", index=False)
    return tables.final_table(values, args.interval) + reruns.distances(runs, metrics)


def write_evaluations(evaluations: Evaluations, out: Path, suffix: str) -> None:
    tables.each_seed(evaluations).to_csv(out / f"evaluation{suffix}.csv", index=False)
    (out / f"samples{suffix}.md").write_text(tables.samples(evaluations), encoding="utf-8")
    first = next(iter(evaluations.values()))[0]
    if "judge" in first:
        plots.draw_evaluations(evaluations).savefig(out / f"evaluation{suffix}.png", dpi=90)
    scores = [key for key in ("judge_score_with_eos_rule", "score_with_eos_rule") if key in first]
    if scores and "kl" in first:
        plots.draw_frontier(evaluations, scores[0]).savefig(out / f"frontier{suffix}.png", dpi=130)
    curves: dict[str, list[list[Row]]] = {}
    for name, seeds in evaluations.items():
        for seed in seeds:
            path = seed["folder"] / "curve.jsonl"
            if path.exists():
                curves.setdefault(name, []).append(read_rows(path))
    if curves:
        plots.draw_checkpoints(curves).savefig(out / f"checkpoints{suffix}.png", dpi=110)


def report_recipe(args: Args, runs: list[Run], labels: list[str]) -> str:
    rows = []
    for source, label in zip(args.sources, labels, strict=True):
        if not is_on_wandb(source):
            rows += read_evaluations(Path(source), label)
    if not runs and not rows:
        sys.exit(f"error: no finished run or evaluation in {' '.join(args.sources)}")
    if any(run.kind for run in runs):
        plots.draw_curves(runs).savefig(args.out / "curves.png", dpi=90)
    sets = comparable_sets(rows)
    for number, evaluations in enumerate(sets, 1):
        write_evaluations(evaluations, args.out, suffix=f"-{number}" if number > 1 else "")
    metrics = [f"{split}/{panel.metric}" for panel in plots.PANELS for split in ("train", "eval")]
    return tables.results(runs, sets, args.published) + reruns.distances(runs, list(dict.fromkeys(metrics)))


def write(args: Args, runs_of_each: list[list[Run]], references: list[Run]) -> str:
    """Write the report on each source's runs, and return the text of results.md."""
    if args.labels:
        labels = list(args.labels)
    elif reruns.has_rerun(args.sources, runs_of_each):
        labels = args.sources
    else:
        labels = [""] * len(args.sources)
    runs = []
    for name, folder in OUR_REFERENCES.items():  # they come first, so that the user's runs are drawn over them
        if name in args.references:
            runs += [replace(run, label=f"{name} (reference)") for run in read_folder(folder)]
    if runs and not any(runs_of_each):
        sys.exit(f"error: no finished run in {' '.join(args.sources)} to lay over --references")
    for label, own in zip(labels, runs_of_each, strict=True):
        runs += [replace(run, label=label) for run in own]
    try:
        text = args.preface.read_text(encoding="utf-8") + "\n" if args.preface else ""
        args.out.mkdir(parents=True, exist_ok=True)
        if args.metrics:
            text += report_metrics(args, runs)
        else:
            text += report_recipe(args, runs + references, labels)
        (args.out / "results.md").write_text(text, encoding="utf-8")
    except OSError as error:
        sys.exit(f"error: {error}")
    print(f"{text}\nWritten to {args.out}")
    return text


def write_with_wandb(args: Args) -> None:
    import wandb

    try:
        api = wandb.Api()
        runs_of_each = []
        for source in args.sources:
            if is_on_wandb(source):
                runs_of_each.append(read_wandb(api, source.removeprefix("wandb:")))
            else:
                runs_of_each.append(read_folder(Path(source)))
        text = write(args, runs_of_each, [read_reference(api, name) for name in args.public_references])
        if args.wandb_report:
            from .wandb_report import build_report  # it needs the extra `benchmark`

            logged = read_wandb(api, args.wandb_report)
            if not logged:
                sys.exit(f"error: --wandb_report {args.wandb_report} has no finished run")
            print(build_report(args.wandb_report, logged, args.public_references, text).save().url)
    except (wandb.Error, ValueError) as error:
        sys.exit(f"error: wandb: {error}")


def main(args: Args) -> None:
    for source in args.sources:
        if not is_on_wandb(source) and not Path(source).is_dir():
            sys.exit(f"error: {source} is neither a folder nor wandb:ENTITY/PROJECT/GROUP")
    if args.public_references or args.wandb_report or any(is_on_wandb(source) for source in args.sources):
        write_with_wandb(args)
    else:
        write(args, [read_folder(Path(source)) for source in args.sources], references=[])


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

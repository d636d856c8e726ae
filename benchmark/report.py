"""Tables and figures of any experiment. Runs that differ only in their seed are averaged, and the others named apart.

    python -m benchmark.report runs/sweep --out report --metrics train/objective/kl eval/loss
    python -m benchmark.report runs/tldr-1b --out report --published tldr-1b

With --metrics it writes a PDF and a PNG of each, and the final values as results.csv and results.md. Without, it writes
the recipes' standard panels and their evaluations.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from benchmark import plots, tables
from benchmark.files import read_rows
from benchmark.published import REFERENCES, WIN_RATES
from benchmark.runs import Run, by_experiment, read_evaluations, read_folder, read_group, read_reference


@dataclass
class Args:
    sources: tyro.conf.Positional[list[str]]  # folders, searched for runs and evaluations; wandb:ENTITY/PROJECT[/GROUP]
    out: Path  # the folder to write
    metrics: tuple[str, ...] = ()  # any logged names; one without train/ or eval/ stands for both
    x: str = "step"  # their x axis: step, examples (rows, pairs or episodes) or another metric
    interval: Literal["ci95", "sd"] = "ci95"  # their bands over seeds: Student's 95% interval, or ± one deviation
    published: str | None = None  # the preset whose published figures go beside ours, such as tldr-1b
    references: tuple[str, ...] = ()  # public wandb runs to overlay, such as nplus-ppo; see benchmark/published.py
    wandb_report: str | None = None  # ENTITY/PROJECT/GROUP: also create a wandb report over that group's runs
    preface: Path | None = None  # a Markdown file with which results.md begins

    def __post_init__(self) -> None:
        choices: dict = {"published": ([self.published], WIN_RATES), "references": (self.references, REFERENCES)}
        for flag, (names, known) in choices.items():
            if unknown := [name for name in names if name and name not in known]:
                sys.exit(f"error: --{flag} has no {unknown[0]}, only {', '.join(known)}")
        if self.metrics and (self.published or self.references or self.wandb_report):
            sys.exit("error: --published, --references and --wandb_report are for the standard panels: drop --metrics")


def full_names(flag: str, name: str, runs: list[Run]) -> list[str]:
    logged = sorted({each for run in runs for each in run.curves})
    if not (found := [each for each in (name, f"train/{name}", f"eval/{name}") if each in logged]):
        sys.exit(f"error: {flag}: no finished run has logged {name}, only {', '.join(logged) or 'nothing'}")
    return found


def report_metrics(args: Args, runs: list[Run]) -> str:
    groups = by_experiment(runs)
    metrics = list(dict.fromkeys(each for name in args.metrics for each in full_names("--metrics", name, runs)))
    axes = [args.x] if args.x in ("step", "examples") else full_names("--x", args.x, runs)
    for metric in metrics:
        x = next((name for name in axes if name.split("/")[0] == metric.split("/")[0]), axes[0])
        figure = plots.draw_metric(groups, metric, x, args.interval)
        if not figure.axes[0].lines:
            sys.exit(f"error: no experiment has {metric} and {x} at one step in all its seeds")
        plots.save_metric(figure, metric, args.out)
    values = tables.final_values(groups, metrics)
    values.to_csv(args.out / "results.csv", index=False)
    return tables.final_table(values, args.interval)


def report_recipe(args: Args, runs: list[Run], folders: list[Path]) -> str:
    sets = read_evaluations(folders)
    if not runs and not sets:
        sys.exit(f"error: no finished run or evaluation in {' '.join(args.sources)}")
    if any(run.kind for run in runs):
        plots.draw_curves(runs).savefig(args.out / "curves.png", dpi=90)
    for number, evaluations in enumerate(sets, 1):
        suffix = f"-{number}" * (number > 1)
        tables.each_seed(evaluations).to_csv(args.out / f"evaluation{suffix}.csv", index=False)
        (args.out / f"samples{suffix}.md").write_text(tables.samples(evaluations), encoding="utf-8")
        first = next(iter(evaluations.values()))[0]
        if "judge" in first:
            plots.draw_evaluations(evaluations).savefig(args.out / f"evaluation{suffix}.png", dpi=90)
        if "kl" in first and (scores := sorted({"judge_score_with_eos_rule", "score_with_eos_rule"} & set(first))):
            plots.draw_frontier(evaluations, scores[0]).savefig(args.out / f"frontier{suffix}.png", dpi=130)
        curves: dict[str, list] = {}
        for name, seeds in evaluations.items():
            for path in filter(Path.exists, (seed["folder"] / "curve.jsonl" for seed in seeds)):
                curves.setdefault(name, []).append(read_rows(path))
        if curves:
            plots.draw_checkpoints(curves).savefig(args.out / f"checkpoints{suffix}.png", dpi=110)
    return tables.results(runs, sets, args.published)


def write(args: Args, runs: list[Run], folders: list[Path]) -> str:
    try:
        text = args.preface.read_text(encoding="utf-8") + "\n" if args.preface else ""
        args.out.mkdir(parents=True, exist_ok=True)
        text += report_metrics(args, runs) if args.metrics else report_recipe(args, runs, folders)
        (args.out / "results.md").write_text(text, encoding="utf-8")
    except OSError as error:
        sys.exit(f"error: {error}")
    print(f"{text}\nWritten to {args.out}")
    return text


def main(args: Args) -> None:
    groups = [source.removeprefix("wandb:") for source in args.sources if source.startswith("wandb:")]
    folders = [Path(source) for source in args.sources if not source.startswith("wandb:")]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        sys.exit(f"error: {missing[0]} is neither a folder nor wandb:ENTITY/PROJECT/GROUP")
    runs = [run for folder in folders for run in read_folder(folder)]
    if not (groups or args.references or args.wandb_report):
        write(args, runs, folders)
        return

    import wandb

    from benchmark.wandb_report import build_report

    try:
        api = wandb.Api()
        runs += [run for group in groups for run in read_group(api, group)]
        runs += [read_reference(api, name) for name in args.references]
        text = write(args, runs, folders)
        if args.wandb_report:
            if not (logged := read_group(api, args.wandb_report)):
                sys.exit(f"error: --wandb_report {args.wandb_report} has no finished run")
            print(build_report(args.wandb_report, logged, args.references, text).save().url)
    except (wandb.Error, ValueError) as error:
        sys.exit(f"error: wandb: {error}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

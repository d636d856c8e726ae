"""Hold the runs of benchmark/findings.sh against a finding's criterion.

    python -m benchmark.findings lora --runs runs/findings_sums-cpu --seeds 1 2 3 --out runs/findings_sums-cpu/lora

writes OUT/findings.json and OUT/figure.png.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro
from matplotlib.figure import Figure

from benchmark.files import Row, read_rows
from benchmark.findings import criteria, figures
from benchmark.findings.criteria import Curves, Seed, Verdict
from benchmark.runs import Run, read_folder


@dataclass
class Args:
    finding: tyro.conf.Positional[Literal["lora", "pass_at_k", "overoptimization"]]  # which criterion
    runs: Path  # the recipe's OUT
    seeds: tuple[int, ...]  # those that count
    out: Path  # the folder to write


def read_result(path: Path) -> list[Row]:
    if not path.exists():
        sys.exit(f"error: {path} is missing: run all the stages of benchmark/findings.sh for that seed")
    return read_rows(path)


def read_evaluations(folder: Path) -> Seed:
    return {name: read_result(folder / "evaluation" / name / "evaluation.json")[0] for name in figures.MODELS}


def read_curves(folder: Path) -> Curves:
    curves = {name: read_result(folder / "evaluation" / name / "curve.jsonl") for name in criteria.METHODS}
    return curves | {"best_of_n": read_result(folder / "evaluation" / "sft" / "best_of_n.jsonl")}


def read_training(folders: list[Path]) -> dict[str, list[Run]]:
    runs = {}
    for name in ("grpo", "grpo_lora"):
        runs[name] = [run for folder in folders for run in read_folder(folder / name)]
        if len(runs[name]) != len(folders):
            sys.exit(f"error: not every seed has a finished run {name}")
    return runs


def judge(finding: str, folders: list[Path]) -> tuple[Verdict, Figure]:
    if finding == "overoptimization":
        curves = [read_curves(folder) for folder in folders]
        return criteria.overoptimization(curves), figures.overoptimization(curves)
    seeds = [read_evaluations(folder) for folder in folders]
    if finding == "lora":
        return criteria.lora(seeds), figures.lora(seeds, read_training(folders))
    return criteria.pass_at_k(seeds), figures.pass_at_k(seeds)


def main(args: Args) -> None:
    if not args.seeds or len(set(args.seeds)) < len(args.seeds):
        sys.exit("error: --seeds takes one or more different seeds")
    verdict, figure = judge(args.finding, [args.runs / f"seed-{seed}" for seed in args.seeds])
    failed = [check for check, passed in verdict.checks.items() if not passed]
    subject = f"With the seeds {', '.join(map(str, args.seeds))}, the finding {args.finding}"
    if failed:
        sentence = f"{subject} does not hold. These checks fail: {'; '.join(failed)}."
    else:
        sentence = f"{subject} holds."
    result: Row = {"finding": args.finding, "holds": not failed, "sentence": sentence, "seeds": args.seeds}
    result |= {"checks": verdict.checks, "figures": verdict.figures}
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "figure.png", dpi=110)
    (args.out / "findings.json").write_text(json.dumps(result, indent=2) + "\n")
    print(f"Written to {args.out}\n{sentence}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

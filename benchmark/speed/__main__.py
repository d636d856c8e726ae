"""Time each script against its TRL trainer, and write speed.json, speed.md and speed.png.

python -m benchmark.speed --data FOLDER --out FOLDER
"""

import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import torch
import tyro

from benchmark.speed import machine, plans, report, workload
from benchmark.speed.arithmetic import RLOO_K, SHAPES
from benchmark.speed.job import Job, Setting
from benchmark.speed.options import Options
from benchmark.speed.runs import OutOfMemory, Run, install_peer, run_ours, run_peer


@dataclass
class Args(Options):
    model: Literal["pythia-70m", "pythia-1b", "tiny"] = "pythia-70m"
    """the shape of the model, whose weights are random"""
    bf16: bool = False
    """bf16 mixed precision on both sides, for a GPU"""
    search: bool = False
    """try every micro-batch size on both sides, not just those found fastest on two cores; always on with a GPU"""
    batch_size: int | None = None
    """one global batch for all the scripts, which implies --search; by default 4 to 8 on a CPU and 64 on a GPU"""
    updates: int = 1
    """timed updates of each side; we take half before TRL's and half after, and each process has a warm-up update"""
    rounds: int = 1
    """how often to repeat the alternation"""
    micro_batches: dict[str, tuple[int, int]] = field(default_factory=dict)
    """a script, our micro-batch and TRL's, for any number of scripts: these run at no other setting"""

    def check(self) -> None:
        super().check()
        for flag in ("batch_size", "updates", "rounds"):
            if getattr(self, flag) is not None and getattr(self, flag) < 1:
                sys.exit(f"error: --{flag} must be at least 1")
        if "rloo" in self.scripts and (self.batch_size or 0) % RLOO_K:
            sys.exit(f"error: rloo needs a --batch_size that {RLOO_K} divides, not {self.batch_size}")
        for script, sizes in self.micro_batches.items():
            if script not in self.scripts or any(
                size < 1 or self.default_plan(script).batch_size % size for size in sizes
            ):
                sys.exit(f"error: --micro_batches {script} needs one of --scripts, and two sizes that divide its batch")

    def plan(self, script: str) -> plans.Plan:
        plan = self.default_plan(script)
        if sizes := self.micro_batches.get(script):
            return replace(plan, ours=[Setting(sizes[0])], peer=[Setting(sizes[1])])
        return plan

    def default_plan(self, script: str) -> plans.Plan:
        if torch.cuda.is_available():
            return plans.search_plan(script, self.batch_size or plans.GPU_BATCH_SIZE)
        if self.search or self.batch_size:
            return plans.search_plan(script, self.batch_size or plans.CPU_PLANS[script].batch_size)
        return plans.CPU_PLANS[script]


def attempt(side: str, runner: Callable[[Job], Run], job: Job) -> list[Run]:
    """The run, or none if it does not fit."""
    print(f"{job.script}, {side}, {job.setting}: ", end="", flush=True)
    try:
        with machine.warn_if_busy():
            run = runner(job)
    except OutOfMemory:
        print("out of memory")
        return []
    print(f"{', '.join(f'{s:.2f} s' for s in run.seconds)}, {run.peak_bytes / report.MIB:,.0f} MiB", flush=True)
    return [run]


def compare(script: str, examples: list[workload.Example], folder: Path, args: Args, rate: float) -> report.Result:
    plan, rows = args.plan(script), folder / "batch.jsonl"
    batch = workload.choose(script, examples, plan.batch_size)
    lengths = workload.save_batch(batch, rows)
    job = Job(script, str(folder), str(rows), plan.batch_size, plans.LEAN[script], 1 + args.updates, args.bf16)
    half = replace(job, updates=1 + math.ceil(args.updates / 2))
    ours: list[Run] = []
    peers: list[Run] = []
    for our_setting, peer_setting in list(zip_longest(plan.ours, plan.peer)) * args.rounds:
        ours += attempt("ours", run_ours, replace(half, setting=our_setting)) if our_setting else []
        peers += attempt("TRL", run_peer, replace(job, setting=peer_setting)) if peer_setting else []
    if not ours or not peers:
        sys.exit(f"error: no setting of {'TRL' if ours else script} fits the GPU at --batch_size {plan.batch_size}")
    # Ours once more, so that a machine that speeds up or slows down during the peer's run shows on both sides of it.
    ours += attempt("ours", run_ours, replace(half, setting=report.fastest(ours).setting))

    lean: list[Run] = []
    if job.setting not in plan.peer and script not in args.micro_batches:
        longest = batch[-1:] if script == "rloo" else batch[-2:]  # at one row a time, these set the peak
        workload.save_batch(longest, rows)
        size = RLOO_K if script == "rloo" else len(longest)
        lean = attempt("TRL on the longest rows", run_peer, replace(job, batch_size=size, updates=2))
    result = report.summarize(script, SHAPES[args.model], lengths, ours, peers, lean, rate)
    return result | {"batch_size": plan.batch_size, "model": args.model, "bf16": args.bf16}


def main(args: Args) -> None:
    args.check()
    for script in args.scripts:
        install_peer(script)
    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, report.Result] = {}
    with tempfile.TemporaryDirectory(dir=args.out.resolve()) as scratch:
        folder = Path(scratch)
        tokenizer = workload.prepare(args.data, folder, SHAPES[args.model].vocabulary)
        workload.save_models(SHAPES[args.model], tokenizer, folder)
        rate, hardware = machine.matmul_rate(args.bf16), machine.describe()
        torch.cuda.empty_cache()  # the runs get the whole GPU
        heading = (
            f"Seconds per update, as median [least, most], at the {args.model} shape"
            f" in {'bf16' if args.bf16 else 'fp32'}. {hardware}; measured matmul rate {rate / 1e9:,.0f} GFLOP/s."
        )
        for script in args.scripts:
            examples = workload.examples_for(script, folder, tokenizer)
            results[script] = compare(script, examples, folder, args, rate) | {"hardware": hardware}
            report.write(results, heading, args.out)
    print("\n" + report.markdown(results, heading))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

"""Time each script against its TRL trainer, eager and compiled, and write speed.json, speed.md and speed.png.

python -m benchmark.speed --data FOLDER --out FOLDER
"""

import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmark.speed import machine, plans, report, workload
from benchmark.speed.arithmetic import GROUPED, RLOO_K, SHAPES
from benchmark.speed.job import Job, Setting
from benchmark.speed.options import Options
from benchmark.speed.runs import OutOfMemory, Run, install_peer, run_ours, run_peer


@dataclass
class Args(Options):
    model: Literal["pythia-70m", "pythia-1b", "tiny"] = "pythia-70m"  # the shape of the model, whose weights are random
    bf16: bool = False  # bf16 mixed precision on both sides, for a GPU
    search: bool = False
    """try every micro-batch size on both sides, not just those found fastest on two cores; always on with a GPU"""
    batch_size: int | None = None
    """one global batch for all the scripts, which implies --search; by default 4 to 8 on a CPU and 64 on a GPU"""
    updates: int = 1
    """timed updates of each side; we take half before TRL's and half after, and each process has a warm-up update"""
    rounds: int = 1  # how often to repeat the alternation
    micro_batches: dict[str, tuple[int, int]] = field(default_factory=dict)
    """a script, our micro-batch and TRL's, for any number of scripts: these run at no other setting"""
    compile: bool = True  # also run each side's fastest setting under torch.compile
    grpo_sizes: tuple[int, int, int] = (100, 512, 8)
    """the tokens of GRPO's prompts and of its responses, and its responses to each prompt"""
    flags: str = ""  # more flags for our scripts, such as --flags=--no_share_prompts

    def check(self) -> None:
        super().check()
        for flag in ("batch_size", "updates", "rounds"):
            if getattr(self, flag) is not None and getattr(self, flag) < 1:
                sys.exit(f"error: --{flag} must be at least 1")
        if min(self.grpo_sizes) < 2 or self.grpo_sizes[0] > workload.PROMPT_LENGTH:
            sys.exit(f"error: --grpo_sizes must be at least 2 each, and the prompt at most {workload.PROMPT_LENGTH}")
        for script in set(GROUPED) & set(self.scripts):
            if (size := self.default_plan(script).batch_size) % self.k(script):
                sys.exit(f"error: {script} needs a --batch_size that {self.k(script)} divides, not {size}")
        for script, sizes in self.micro_batches.items():
            if script not in self.scripts or any(
                size < 1 or self.default_plan(script).batch_size % size for size in sizes
            ):
                sys.exit(f"error: --micro_batches {script} needs one of --scripts, and two sizes that divide its batch")

    def k(self, script: str) -> int:
        return self.grpo_sizes[2] if script == "grpo" else RLOO_K

    def plan(self, script: str) -> plans.Plan:
        plan = self.default_plan(script)
        if sizes := self.micro_batches.get(script):
            return replace(plan, ours=[Setting(sizes[0])], peer=[Setting(sizes[1])])
        return plan

    def default_plan(self, script: str) -> plans.Plan:
        plan, k = plans.CPU_PLANS[script], self.k(script)
        if torch.cuda.is_available():
            return plans.search_plan(script, self.batch_size or plans.GPU_BATCH_SIZE, k)
        size = self.batch_size or (k if script == "grpo" else plan.batch_size)
        return plans.search_plan(script, size, k) if self.search or self.batch_size else replace(plan, batch_size=size)


def attempt(side: str, runner: Callable[[Job], Run], job: Job) -> list[Run]:
    """The run, or none if it does not fit, or if TRL's trainer cannot be compiled."""
    print(f"{job.script}, {side}, {job.setting}: ", end="", flush=True)
    try:
        with machine.warn_if_busy():
            run = runner(job)
    except OutOfMemory:
        print("out of memory")
        return []
    except SystemExit as failure:
        if runner is run_ours or not job.setting.compiled:
            raise
        print("failed:", *str(failure).splitlines()[-3:])
        return []
    print(f"{', '.join(f'{s:.2f} s' for s in run.seconds)}, {run.peak_bytes / report.MIB:,.0f} MiB", flush=True)
    return [run]


def compare(script: str, folder: Path, tokenizer: Any, args: Args) -> report.Result:
    plan, rows, k, rate = args.plan(script), folder / "batch.jsonl", args.k(script), machine.matmul_rate(args.bf16)
    job = Job(script, str(folder), str(rows), plan.batch_size, plans.lean(script, k), 1 + args.updates, args.bf16)
    job = replace(job, k=k, flags=args.flags)
    if script == "grpo":
        job = replace(job, models=str(folder / "endless"), response_length=args.grpo_sizes[1])
        examples = workload.long_examples(folder, tokenizer, args.grpo_sizes[0], [job.response_length] * k)
    else:
        examples = workload.examples_for(script, folder, tokenizer)
    workload.save_models(SHAPES[args.model], tokenizer, Path(job.models), countdown=script != "grpo")
    torch.cuda.empty_cache()  # the runs get the whole GPU
    batch = workload.choose(script, examples, plan.batch_size)
    lengths = workload.save_batch(batch, rows)

    half = replace(job, updates=1 + math.ceil(args.updates / 2))
    ours: list[Run] = []
    peers: list[Run] = []
    for our_setting, peer_setting in list(zip_longest(plan.ours, plan.peer)) * args.rounds:
        ours += attempt("ours", run_ours, replace(half, setting=our_setting)) if our_setting else []
        peers += attempt("TRL", run_peer, replace(job, setting=peer_setting)) if peer_setting else []
    if not ours or not peers:
        sys.exit(f"error: no setting of {'TRL' if ours else script} fits the GPU at --batch_size {plan.batch_size}")
    best = report.fastest(ours).setting
    if args.compile:
        ours += attempt("ours", run_ours, replace(job, setting=replace(best, compiled=True)))
        peers += attempt("TRL", run_peer, replace(job, setting=replace(report.fastest(peers).setting, compiled=True)))
    ours += attempt("ours", run_ours, replace(half, setting=best))  # a change of the machine's pace shows in this
    rate = max(rate, machine.matmul_rate(args.bf16))
    torch.cuda.empty_cache()

    lean: list[Run] = []
    if job.setting not in plan.peer and script not in args.micro_batches:
        longest = batch[-1:] if script in GROUPED else batch[-2:]  # at one row a time, these set the peak
        workload.save_batch(longest, rows)
        size = k if script in GROUPED else len(longest)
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
        hardware = machine.describe()
        heading = (
            f"Seconds per update, as median [least, most], at the {args.model} shape"
            f" in {'bf16' if args.bf16 else 'fp32'}. {hardware}."
        )
        for script in args.scripts:
            results[script] = compare(script, folder, tokenizer, args) | {"hardware": hardware}
            report.write(results, heading, args.out)
    print("\n" + report.markdown(results, heading))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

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
from typing import Literal

import torch
import tyro
from transformers import PreTrainedTokenizerFast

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
            value = getattr(self, flag)
            if value is not None and value < 1:
                sys.exit(f"error: --{flag} must be at least 1")
        grpo_prompt_length, _, _ = self.grpo_sizes
        if min(self.grpo_sizes) < 2 or grpo_prompt_length > workload.PROMPT_LENGTH:
            sys.exit(f"error: --grpo_sizes must be at least 2 each, and the prompt at most {workload.PROMPT_LENGTH}")
        for script in set(GROUPED) & set(self.scripts):
            batch_size = self.default_plan(script).batch_size
            if batch_size % self.k(script) != 0:
                sys.exit(f"error: {script} needs a --batch_size that {self.k(script)} divides, not {batch_size}")
        for script, sizes in self.micro_batches.items():
            problem = f"error: --micro_batches {script} needs one of --scripts, and two sizes that divide its batch"
            if script not in self.scripts:
                sys.exit(problem)
            batch_size = self.default_plan(script).batch_size
            if any(size < 1 or batch_size % size != 0 for size in sizes):
                sys.exit(problem)

    def k(self, script: str) -> int:
        _, _, grpo_k = self.grpo_sizes
        return grpo_k if script == "grpo" else RLOO_K

    def plan(self, script: str) -> plans.Plan:
        plan = self.default_plan(script)
        if script in self.micro_batches:
            ours, peer = self.micro_batches[script]
            return replace(plan, ours=[Setting(ours)], peer=[Setting(peer)])
        return plan

    def default_plan(self, script: str) -> plans.Plan:
        k = self.k(script)
        if self.batch_size:
            return plans.search_plan(script, self.batch_size, k)
        if torch.cuda.is_available():
            return plans.search_plan(script, plans.GPU_BATCH_SIZE, k)
        plan = plans.CPU_PLANS[script]
        if script == "grpo":
            plan = replace(plan, batch_size=k)
        if self.search:
            return plans.search_plan(script, plan.batch_size, k)
        return plan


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
    times = ", ".join(f"{seconds:.2f} s" for seconds in run.seconds)
    print(f"{times}, {run.peak_bytes / report.MIB:,.0f} MiB", flush=True)
    return [run]


def alternate(job: Job, plan: plans.Plan, args: Args) -> tuple[list[Run], list[Run]]:
    """Our runs and TRL's, taken in turns: at every setting, and then each side's fastest under torch.compile."""
    half = replace(job, updates=1 + math.ceil(args.updates / 2))
    ours: list[Run] = []
    peers: list[Run] = []
    for _ in range(args.rounds):
        for our_setting, peer_setting in zip_longest(plan.ours, plan.peer):
            if our_setting:
                ours += attempt("ours", run_ours, replace(half, setting=our_setting))
            if peer_setting:
                peers += attempt("TRL", run_peer, replace(job, setting=peer_setting))
    if not ours or not peers:
        side = "TRL" if ours else job.script
        sys.exit(f"error: no setting of {side} fits the GPU at --batch_size {plan.batch_size}")
    our_best = report.fastest(ours).setting
    peer_best = report.fastest(peers).setting
    if args.compile:
        ours += attempt("ours", run_ours, replace(job, setting=replace(our_best, compiled=True)))
        peers += attempt("TRL", run_peer, replace(job, setting=replace(peer_best, compiled=True)))
    ours += attempt("ours", run_ours, replace(half, setting=our_best))  # a change of the machine's pace shows in this
    return ours, peers


def run_peer_on_longest_rows(job: Job, batch: list[workload.Example]) -> list[Run]:
    """At one row a time, the longest rows set the peak of memory."""
    if job.script in GROUPED:
        longest = batch[-1:]
        batch_size = job.k
    else:
        longest = batch[-2:]
        batch_size = len(longest)
    workload.save_batch(longest, Path(job.rows))
    return attempt("TRL on the longest rows", run_peer, replace(job, batch_size=batch_size, updates=2))


def compare(script: str, folder: Path, tokenizer: PreTrainedTokenizerFast, args: Args) -> report.Result:
    plan = args.plan(script)
    k = args.k(script)
    lean_setting = plans.lean(script, k)
    matmul_rate = machine.matmul_rate(args.bf16)
    job = Job(
        script,
        models=str(folder),
        rows=str(folder / "batch.jsonl"),
        batch_size=plan.batch_size,
        setting=lean_setting,
        updates=1 + args.updates,
        bf16=args.bf16,
        k=k,
        flags=args.flags,
    )
    if script == "grpo":
        prompt_length, response_length, _ = args.grpo_sizes
        job = replace(job, models=str(folder / "endless"), response_length=response_length)
        examples = workload.long_examples(folder, tokenizer, prompt_length, [response_length] * k)
    else:
        examples = workload.examples_for(script, folder, tokenizer)
    workload.save_models(SHAPES[args.model], tokenizer, Path(job.models), countdown=script != "grpo")
    torch.cuda.empty_cache()  # the runs get the whole GPU
    batch = workload.choose(script, examples, plan.batch_size)
    lengths = workload.save_batch(batch, Path(job.rows))

    ours, peers = alternate(job, plan, args)
    matmul_rate = max(matmul_rate, machine.matmul_rate(args.bf16))
    torch.cuda.empty_cache()

    lean: list[Run] = []
    if lean_setting not in plan.peer and script not in args.micro_batches:
        lean = run_peer_on_longest_rows(job, batch)
    result = report.summarize(script, SHAPES[args.model], lengths, ours, peers, lean, matmul_rate)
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
        precision = "bf16" if args.bf16 else "fp32"
        heading = f"Seconds per update, as median [least, most], at the {args.model} shape in {precision}. {hardware}."
        for script in args.scripts:
            results[script] = compare(script, folder, tokenizer, args) | {"hardware": hardware}
            report.write(results, heading, args.out)
    print("\n" + report.markdown(results, heading))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

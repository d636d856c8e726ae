"""Measure padding at the recipes' batch sizes, and how memory and time grow. Writes scaling.json and scaling.md.

python -m benchmark.speed.scaling --data FOLDER --out FOLDER
"""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import tyro

from benchmark.speed import report, workload
from benchmark.speed.arithmetic import RLOO_K, SHAPES, Shape, padding_share
from benchmark.speed.job import Job, Setting
from benchmark.speed.options import Options
from benchmark.speed.runs import run_ours

# The micro-batch and the global minibatch of the published 1B TL;DR recipes.
RECIPES = {
    "sft": (1, 128),
    "reward_model": (1, 64),
    "dpo": (1, 64),
    "rloo": (16, 512),
    "online_dpo": (8, 128),
    "ppo": (16, 512),
}
LETTERS = Shape(layers=1, hidden=64, heads=1, vocabulary=512)  # padding depends on lengths alone
# One thread each, since scripts run side by side. glibc hands freed tensors straight back, so resident means live.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
LIVE_MEMORY = ONE_THREAD | {"MALLOC_MMAP_THRESHOLD_": "65536"}
VOCABULARY = SHAPES["pythia-1b"].vocabulary  # that of the online recipes
RESPONSES = 16  # their micro-batch
COLUMNS = {
    "Recipe's micro-batch / minibatch": "{recipe_micro_batch} / {recipe_batch_size}",
    "Padding": "{padding_share:.1%}",
    "Activations of 16 responses, MiB": "{activation_mib_vocabulary_x1:.0f}",
    "with 3× the vocabulary": "{activation_mib_vocabulary_x3:.0f}",
    "Activations of a small batch, MiB": "{activation_mib:.1f}",
    "with 10× the accumulation": "{activation_mib_accumulation_x10:.1f}",
    "ms per episode": "{ms_per_episode:.1f}",
    "with 10× the batch": "{ms_per_episode_batch_x10:.1f}",
}


def in_letters(example: workload.Example) -> workload.Example:
    """A row of the same token lengths for a tokenizer of single bytes, whose model has next to no head to compute."""
    columns = [column for column in example.row if column != "prompt"]
    if not columns:  # an online prompt, whose last token sets the length of its responses
        countdown = workload.COUNTDOWN[example.responses[0]][0]
        return replace(example, row={"prompt": "p" * (example.prompt - 1) + countdown})
    row = {"prompt": "p" * example.prompt}
    for column, length in zip(columns, example.responses, strict=True):
        row[column] = column[0] * (length - 1)  # EOS is the last token
    return replace(example, row=row)


def measure(script: str, examples: list[workload.Example], folder: Path) -> report.Result:
    rows = folder / f"{script}.jsonl"
    micro_batch, batch_size = RECIPES[script]
    sample = workload.choose(script, examples, batch_size, typical=False)
    lengths = workload.save_batch([in_letters(example) for example in sample], rows)
    job = Job(script, str(folder / "letters"), str(rows), batch_size, Setting(micro_batch), updates=1)
    recipe = run_ours(job, ONE_THREAD)

    size = RESPONSES if script in ("sft", "rloo", "ppo") else RESPONSES // 2  # the others count pairs
    workload.save_batch(workload.choose(script, examples, size), rows)
    job = replace(job, batch_size=size, setting=Setting(size), updates=2)
    narrow = run_ours(replace(job, models=str(folder / "x1")), LIVE_MEMORY)
    wide = run_ours(replace(job, models=str(folder / "x3")), LIVE_MEMORY)

    size = 2 * RLOO_K if script == "rloo" else 4
    batch = workload.choose(script, examples, size)
    workload.save_batch(batch, rows)
    rollout_batch = size if script in workload.RESPONSES_PER_PROMPT else None
    job = replace(job, models=str(folder / "tiny"), batch_size=size, setting=Setting(size // 2, rollout_batch))
    base = run_ours(job, LIVE_MEMORY)
    workload.save_batch(10 * batch, rows)
    long = run_ours(replace(job, batch_size=10 * size), LIVE_MEMORY)
    return {
        "recipe_micro_batch": micro_batch,
        "recipe_batch_size": batch_size,
        "padding_share": padding_share(script, lengths, recipe.tokens),
        "activation_mib": base.activation_bytes / report.MIB,
        "activation_mib_vocabulary_x1": narrow.activation_bytes / report.MIB,
        "activation_mib_vocabulary_x3": wide.activation_bytes / report.MIB,
        "activation_mib_accumulation_x10": long.activation_bytes / report.MIB,
        "ms_per_episode": 1000 * median(base.seconds) / size,
        "ms_per_episode_batch_x10": 1000 * median(long.seconds) / (10 * size),
    }


def main(args: Options) -> None:
    args.check()
    scripts = [script for script in args.scripts if script in RECIPES]
    if not scripts:
        raise SystemExit("error: grpo has no TL;DR recipe to scale: see rloo, which batches in the same way")
    args.out.mkdir(parents=True, exist_ok=True)
    shape = SHAPES["tiny"]
    with tempfile.TemporaryDirectory(dir=args.out.resolve()) as scratch:
        folder = Path(scratch)
        tokenizer = workload.prepare(args.data, folder, shape.vocabulary)
        workload.save_models(LETTERS, workload.train_tokenizer([], LETTERS.vocabulary), folder / "letters")
        for name, vocabulary in (("tiny", shape.vocabulary), ("x1", VOCABULARY), ("x3", 3 * VOCABULARY)):
            workload.save_models(replace(shape, vocabulary=vocabulary), tokenizer, folder / name)
        workers = 1 if torch.cuda.is_available() else len(os.sched_getaffinity(0))
        with ThreadPoolExecutor(workers) as pool:
            started = {}
            for script in reversed(scripts):  # the slowest first
                examples = workload.examples_for(script, folder, tokenizer)
                started[script] = pool.submit(measure, script, examples, folder)
            results: dict[str, report.Result] = {script: started[script].result() for script in scripts}
    (args.out / "scaling.json").write_text(json.dumps(results, indent=2) + "\n")
    (args.out / "scaling.md").write_text(report.table(COLUMNS, results), encoding="utf-8")
    print(report.table(COLUMNS, results))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__, use_underscores=True))

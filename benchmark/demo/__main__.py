"""Teach a small model to finish film reviews kindly, with four methods. Run it from the repository's root.

Data, SFT and a reward model come first. DPO, PPO, RLOO and Online DPO then each start from SFT, and the SST-2
classifier scores them on unseen openings. A second call skips the stages that are finished.
"""

import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
import tyro

from benchmark import evaluate, report
from benchmark.demo import data, prompts, stages
from benchmark.files import write_rows


@dataclass
class Args:
    out: Path = Path("runs/demo")
    """Folder for the data, the models and the results."""
    imdb: Path | None = None
    """Folder with IMDb's train.jsonl.gz and test.jsonl.gz: real openings, and three KL strengths for each method."""
    scale: float = 1.0
    """Multiplies the amount of data, the updates of every stage and the number of evaluation samples."""
    seed: int = 0
    """Seeds the data, the scripts and the evaluation."""


def claim(args: Args) -> None:
    """Refuse a folder whose finished stages came from other settings."""
    path = args.out / "demo.json"
    imdb = str(args.imdb.resolve()) if args.imdb else None
    settings = {"imdb": imdb, "scale": args.scale, "seed": args.seed}
    if path.exists() and json.loads(path.read_text()) != settings:
        raise SystemExit(f"--out {args.out} holds a demo with other settings, {path.read_text()}: name another folder")
    args.out.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))


def once(folder: Path, name: str, work: Callable[[], None]) -> None:
    """Do `work`, unless a file in the stage's folder says that it is done."""
    path = folder / f"demo_{name}.json"
    title = f"{folder.name}: {name}"
    if path.exists():
        print(f"== {title} is finished, skipped")
        return
    print(f"\n== {title}", flush=True)
    start = time.perf_counter()
    work()
    seconds = round(time.perf_counter() - start)
    write_rows(path, [{"seconds": seconds}])
    print(f"== {title} took {seconds} s")


def refuse_edited(stage: stages.Stage) -> None:
    """A finished stage's model must not stand as the result of a script that has changed since."""
    script = Path(f"{stage.script}.py")
    if not (stage.folder / "demo_training.json").exists():
        return
    if (stage.folder / script).read_bytes() != script.read_bytes():
        advice = "delete it and the stages that build on it, or name another --out"
        raise SystemExit(f"error: {stage.folder} was made before {script} changed: {advice}")


def train(stage: stages.Stage) -> None:
    command = stage.command()
    if stage.folder.exists():
        command.append("--resume")
    print("$ python", shlex.join(command), flush=True)
    device = {"ACCELERATE_USE_CPU": str(not torch.cuda.is_available())}  # not Apple's GPU, which is untested
    status = subprocess.run([sys.executable, *command], env=device | os.environ).returncode
    if status != 0:
        raise SystemExit(f"{command[0]} failed with status {status}. The next call goes on from this stage.")


def judge(args: Args, policies: list[Path], openings: list[str]) -> None:
    """The evaluation and the report of every recipe, with the classifier as the judge."""
    print("\n== evaluation", flush=True)
    unseen = args.out / "data" / "unseen.jsonl"
    write_rows(unseen, [{"prompt": opening} for opening in openings])
    evaluation = evaluate.Args(
        str(args.out / "sft"),
        unseen,
        args.out / "evaluation",
        checkpoints={folder.name: str(folder) for folder in policies},
        references=False,
        judge_fn=f"{stages.CLASSIFIER}:p_positive",
        judge_missing_eos_score=0,
        max_samples=len(openings),
        response_length=stages.RESPONSE_LENGTH,
        temperature=stages.TEMPERATURE,
        kl_temperature=stages.TEMPERATURE,
        batch_size=128,
        seed=args.seed,
    )
    evaluate.main(evaluation)
    report.main(report.Args([str(args.out)], args.out))
    shutil.copyfile(args.out / "frontier.png", args.out / "demo.png")
    samples = "\n## Samples\n\n" + (args.out / "samples.md").read_text(encoding="utf-8")
    with (args.out / "results.md").open("a", encoding="utf-8") as results:
        results.write(samples)
    print(samples)


def main(args: Args) -> None:
    if not 0 < args.scale < math.inf:
        raise SystemExit(f"--scale must be a positive number, not {args.scale}")
    if args.imdb:
        seen, unseen = prompts.imdb_openings(args.imdb)
        num_seen = stages.scaled(400, args.scale)
    else:
        seen, unseen = prompts.written_openings()
        num_seen = stages.scaled(200, args.scale)
    num_unseen = stages.scaled(256, args.scale)
    seen = prompts.draw(seen, max(16, num_seen), args.seed)
    unseen = prompts.draw(unseen, max(16, num_unseen), args.seed)
    claim(args)
    transformers.logging.disable_progress_bar()

    once(args.out / "data", "sampling", partial(data.write_data, args.out / "data", stages.BASE_MODEL, seen, args.seed))
    plan = stages.plan(args.out, args.imdb is not None, args.scale, args.seed)
    for stage in plan:
        refuse_edited(stage)
        once(stage.folder, "training", partial(train, stage))
    policies = [stage.folder for stage in plan if stage.script not in ("sft", "reward_model")]
    judge(args, policies, unseen)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))

"""Runs tools/rerun.py and the run.sh that it writes, and makes up runs whose script only prints its flags."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, TIMEOUT, Result, run_command

ECHO = '''
import json
from dataclasses import dataclass, field
from pathlib import Path

import tyro

Path(__file__).with_suffix(".ran").touch()


@dataclass
class Args:
    """Its defaults would publish the run."""

    model_name_or_path: str
    dataset_name: str
    output_dir: Path = Path("runs/echo")
    model_revision: str | None = None
    reward_model_path: str | None = None
    reward_fn: str | None = None
    env_fn: str | None = None
    eos_token: str | None = None
    stop_strings: tuple[str, ...] = ("default",)
    reward_weights: tuple[float, ...] = ()
    world_size: int | None = None
    per_device_train_batch_size: int = 1
    gradient_accumulation_steps: int = 1
    seed: int = 1
    bf16: bool = False
    resume: bool = True
    report_to: str = "wandb"
    run_name: str | None = None
    push_to_hub: bool = True
    hub_model_id: str | None = None
    batch_size: int = field(init=False)


print(json.dumps(vars(tyro.cli(Args, use_underscores=True)), default=str))
'''


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def echo_record(**changes):
    record = dict(model_name_or_path="/theirs/sft", dataset_name="/theirs/rows.jsonl", output_dir="/theirs/out")
    record |= dict.fromkeys(["model_revision", "reward_model_path", "reward_fn", "env_fn", "eos_token", "zero_stage"])
    record |= dict(stop_strings=[], reward_weights=[], seed=7, bf16=False, dtype="torch.float32", batch_size=24)
    record |= dict(world_size=2, per_device_train_batch_size=4, gradient_accumulation_steps=3)
    record |= dict(resume=True, report_to="wandb", run_name="theirs", push_to_hub=True, hub_model_id="ada/model")
    record |= dict(format_version=2, command="echo.py", script_sha256=sha256(ECHO), reward_fn_sha256=sha256(""))
    return record | changes


def echo_run(folder, files=None, **changes):
    for name, text in {"echo.py": ECHO, "args.json": json.dumps(echo_record(**changes)), **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def rerun(source, out, *options, env=None, before=None, check=True):
    return run_command([ROOT / "tools/rerun.py", source, "--out", out, *options], check, None, [env or {}], before)


def bash(folder, *flags, seed=1, env=None):
    """`bash folder/run.sh flags`, from the folder above, with this Python and without a GPU."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | dict(PATH=path, ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="") | (env or {})
    words = ["bash", f"{folder.name}/run.sh", *map(str, flags)]
    done = subprocess.run(words, cwd=folder.parent, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr[-5000:]
    return Result(folder / f"runs/seed-{seed}", 0, done.stdout, done.stderr)


def echoed(folder, *flags):
    return json.loads(bash(folder, *flags).stdout)

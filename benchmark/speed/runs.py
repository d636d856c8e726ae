"""Starts one job in a fresh process, as our script or as its peer, and reads what the probe measured."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any

from benchmark.speed.arithmetic import PPO_EPOCHS, RLOO_K, Tokens
from benchmark.speed.job import OPTIMIZER, Job, Setting
from benchmark.speed.workload import MAX_LENGTH, PROMPT_LENGTH, RESPONSE_LENGTH, RESPONSES_PER_PROMPT, TEMPERATURE

ROOT = Path(__file__).resolve().parents[2]


class OutOfMemory(Exception):
    """The setting does not fit the GPU."""


@dataclass(frozen=True)
class Run:
    setting: Setting
    seconds: list[float]  # of each update after the warm-up
    tokens: Tokens  # per update
    peak_bytes: float  # from start-up to the last optimizer step
    activation_bytes: float  # the last update's peak, less what is held at its end: weights, gradients, Adam's state


def read_steps(job: Job, steps: list[dict[str, float]]) -> Run:
    """An update runs from the end of the previous update's last optimizer step to the end of its own."""
    per_update = PPO_EPOCHS if job.script == "ppo" else 1
    if len(steps) != per_update * job.updates:
        raise SystemExit(f"{job.script} took {len(steps)} optimizer steps, not {per_update * job.updates}")
    ends = steps[per_update - 1 :: per_update]
    spans = [{key: after[key] - before[key] for key in after} for before, after in pairwise(ends)]
    counted = spans or ends  # a run of one update is not timed, but its tokens are counted
    return Run(
        job.setting,
        [span["clock"] for span in spans],
        Tokens(mean(span["train"] for span in counted), mean(span["inference"] for span in counted)),
        max(step["peak"] for step in steps),
        max(step["peak"] for step in steps[-per_update:]) - steps[-1]["held"],
    )


def launch(job: Job, command: list[str], scratch: Path, env: dict[str, str]) -> Run:
    env = {
        **os.environ,
        "ACCELERATE_MIXED_PRECISION": "bf16" if job.bf16 else "no",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(scratch / "datasets"),
        **env,
    }
    probe = [sys.executable, "-m", "benchmark.speed.probe", str(scratch / "steps.json"), *command]
    done = subprocess.run(probe, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if done.returncode and "torch.OutOfMemoryError" in done.stderr:
        raise OutOfMemory
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\n{command[0]} exited with {done.returncode} ({job.setting})")
    return read_steps(job, json.loads((scratch / "steps.json").read_text()))


def our_flags(job: Job) -> list[str]:
    flags: dict[str, Any] = {
        **OPTIMIZER,
        "model_name_or_path": f"{job.models}/{'reward' if job.script == 'reward_model' else 'policy'}",
        "dataset_name": job.rows,
        "per_device_train_batch_size": job.setting.micro_batch,
        "gradient_accumulation_steps": job.accumulation,
        "max_prompt_length": PROMPT_LENGTH,
    }
    if job.script in RESPONSES_PER_PROMPT:
        flags |= {"total_episodes": job.updates * job.batch_size, "reward_model_path": f"{job.models}/reward"}
        flags |= {"response_length": RESPONSE_LENGTH, "temperature": TEMPERATURE}
    else:
        flags |= {"max_steps": job.updates, "max_length": MAX_LENGTH}
    if job.setting.rollout_batch:
        flags |= {"local_rollout_forward_batch_size": job.setting.rollout_batch}
    if job.script == "rloo":
        flags |= {"rloo_k": RLOO_K, "num_ppo_epochs": 1, "num_mini_batches": 1}
    if job.script == "ppo":
        flags |= {"num_ppo_epochs": PPO_EPOCHS, "num_mini_batches": 1}
    switches = ["--gradient_checkpointing"] if job.setting.checkpointing else []
    return [f"--{name}={value}" for name, value in flags.items()] + switches


def run_ours(job: Job, env: dict[str, str] | None = None) -> Run:
    with tempfile.TemporaryDirectory(dir=job.models) as scratch:
        command = [f"{job.script}.py", f"--output_dir={scratch}/run", *our_flags(job)]
        return launch(job, command, Path(scratch), env or {})


def peer_version(script: str) -> str:
    return "1.12.0" if script == "ppo" else "1.20.0"  # 1.12.0 is the last release with PPO


def install_peer(script: str) -> Path:
    """TRL alone, in a folder that only the peer's process imports from: both sides share every other library."""
    version = peer_version(script)
    folder = ROOT / ".venv-peers" / f"trl-{version}"
    if not (folder / f"trl-{version}.dist-info").is_dir():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(folder), f"trl=={version}"]
        if subprocess.run(pip, check=False).returncode:
            raise SystemExit(f"could not install TRL {version}, which needs the network once: {' '.join(pip)}")
    return folder


def run_peer(job: Job) -> Run:
    with tempfile.TemporaryDirectory(dir=job.models) as scratch:
        command = ["benchmark/speed/peer.py", json.dumps(asdict(job)), f"{scratch}/run"]
        return launch(job, command, Path(scratch), {"PYTHONPATH": str(install_peer(job.script))})

"""Starts one job in a fresh process, as our script or as its peer, and reads what the probe measured."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from statistics import mean

from benchmark.speed.arithmetic import PPO_EPOCHS, Tokens
from benchmark.speed.job import GRPO_KL_COEF, OPTIMIZER, Job, Setting
from benchmark.speed.workload import MAX_LENGTH, PROMPT_LENGTH, RESPONSES_PER_PROMPT, TEMPERATURE

ROOT = Path(__file__).resolve().parents[2]


class OutOfMemory(Exception):
    """The setting does not fit the GPU."""


@dataclass(frozen=True)
class Run:
    setting: Setting
    seconds: list[float]  # of each update after the warm-up, less any compiling in it
    tokens: Tokens  # per update; those of compiled code are not counted
    peak_bytes: float  # from start-up to the last optimizer step
    activation_bytes: float  # the last update's peak, less what is held at its end: weights, gradients, Adam's state
    compile_seconds: float = 0.0


def read_steps(job: Job, steps: list[dict[str, float]]) -> Run:
    """An update runs from the end of the previous update's last optimizer step to the end of its own."""
    per_update = PPO_EPOCHS if job.script == "ppo" else 1
    if len(steps) != per_update * job.updates:
        raise SystemExit(f"{job.script} took {len(steps)} optimizer steps, not {per_update * job.updates}")
    ends = steps[per_update - 1 :: per_update]
    spans = []
    for before, after in pairwise(ends):
        spans.append({key: after[key] - before[key] for key in after})
    counted = spans or ends  # a run of one update is not timed, but its tokens are counted
    last_update = steps[-per_update:]
    return Run(
        job.setting,
        seconds=[span["clock"] for span in spans],
        tokens=Tokens(mean(span["train"] for span in counted), mean(span["inference"] for span in counted)),
        peak_bytes=max(step["peak"] for step in steps),
        activation_bytes=max(step["peak"] for step in last_update) - steps[-1]["held"],
        compile_seconds=steps[-1]["compiling"],
    )


def launch(job: Job, command: list[str], scratch: Path, env: dict[str, str]) -> Run:
    env = {
        **os.environ,
        "ACCELERATE_MIXED_PRECISION": "bf16" if job.bf16 else "no",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(scratch / "datasets"),
        "TORCHINDUCTOR_CACHE_DIR": f"{job.models}/compiled/{Path(command[0]).stem}-{job.script}",  # empty at first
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
    model = "reward" if job.script == "reward_model" else "policy"
    flags: dict[str, object] = {
        **OPTIMIZER,
        "model_name_or_path": f"{job.models}/{model}",
        "dataset_name": job.rows,
        "per_device_train_batch_size": job.setting.micro_batch,
        "gradient_accumulation_steps": job.accumulation,
        "max_prompt_length": PROMPT_LENGTH,
    }
    if job.script == "grpo":
        flags["reward_fn"] = "examples/rewards.py:twenty_words"
        flags["loss_type"] = "grpo"
        flags["kl_coef"] = GRPO_KL_COEF
    elif job.script in RESPONSES_PER_PROMPT:
        flags["reward_model_path"] = f"{job.models}/reward"
    if job.script in (*RESPONSES_PER_PROMPT, "grpo"):
        flags["total_episodes"] = job.updates * job.batch_size
        flags["response_length"] = job.response_length
        flags["temperature"] = TEMPERATURE
    else:
        flags["max_steps"] = job.updates
        flags["max_length"] = MAX_LENGTH
    if job.setting.rollout_batch:
        flags["local_rollout_forward_batch_size"] = job.setting.rollout_batch
    if job.script in ("rloo", "grpo", "ppo"):
        flags["num_ppo_epochs"] = PPO_EPOCHS if job.script == "ppo" else 1
        flags["num_mini_batches"] = 1
    if job.script == "rloo":
        flags["rloo_k"] = job.k
    if job.script == "grpo":
        flags["num_generations"] = job.k

    words = [f"--{name}={value}" for name, value in flags.items()]
    if job.setting.checkpointing:
        words.append("--gradient_checkpointing")
    if job.setting.compiled:
        words.append("--torch_compile")
    return words + shlex.split(job.flags)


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
    found = list(distributions(name="trl", path=[str(folder), *sys.path]))  # the `dev` extra has one
    if not found or found[0].version != version:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(folder), f"trl=={version}"]
        if subprocess.run(pip, check=False).returncode:
            raise SystemExit(f"could not install TRL {version}, which needs the network once: {' '.join(pip)}")
    return folder


def run_peer(job: Job) -> Run:
    with tempfile.TemporaryDirectory(dir=job.models) as scratch:
        command = ["benchmark/speed/peer.py", json.dumps(asdict(job)), f"{scratch}/run"]
        return launch(job, command, Path(scratch), {"PYTHONPATH": str(install_peer(job.script))})

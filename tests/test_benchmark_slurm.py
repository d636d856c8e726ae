"""recipe.sbatch passes Slurm's warning on to a real run. The test takes Slurm's part, and signals the batch shell."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, command_line, free_port

from benchmark.files import read_rows

SBATCH = ROOT / "benchmark/recipe.sbatch"
SLURM = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_GPUS_ON_NODE": "1"}


def launcher(processes):
    """For several GPUs, accelerate launch runs torch's launcher within its own process."""
    if processes == 1:
        return [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *address]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_the_warning_saves_the_run_before_the_job_ends(world, tmp_path, processes):
    [name] = re.findall(r"^#SBATCH --signal=B:(\w+)@\d+$", SBATCH.read_text(), re.MULTILINE)
    folder = tmp_path / "out"
    flags = world.flags("sft", max_steps=2000, eval_dataset_name=None)
    stage = shlex.join(launcher(processes) + command_line("sft", folder, flags))
    (tmp_path / "recipe.sh").write_text(f"set -e\n{stage}\ntouch next_stage\n")
    env = os.environ | SLURM | {"ACCELERATE_USE_CPU": "true"}
    metrics = folder / "metrics.jsonl"
    with subprocess.Popen(["bash", SBATCH, "recipe.sh"], cwd=tmp_path, env=env) as job:
        while not (metrics.exists() and "train/loss" in metrics.read_text()):
            assert job.poll() is None
            time.sleep(0.1)
        job.send_signal(signal.Signals[f"SIG{name}"])
    assert job.returncode == 1
    last_step = read_rows(metrics)[-1]["step"]
    assert last_step < 2000
    assert (folder / f"checkpoint-{last_step}").is_dir()
    assert not (tmp_path / "next_stage").exists()


@pytest.mark.parametrize("status", [0, 3])
def test_the_job_ends_with_the_recipes_status(status):
    assert subprocess.run(["bash", SBATCH, "-c", f"exit {status}"], env=os.environ | SLURM).returncode == status

"""Run the scripts through their command lines, and compare what they write."""

import importlib.util
import json
import multiprocessing
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
OFFLINE, ONLINE = ["sft", "reward_model", "dpo"], ["ppo", "rloo", "online_dpo", "grpo"]
SCRIPTS = OFFLINE + ONLINE
TIMEOUT = 400

# Each run gets a fresh process, forked from one that has already spent ten seconds on imports.
GPU = torch.cuda.is_available()
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "ppo", *([] if GPU else ["deepspeed"]), "tests.warm"])  # it would start CUDA


def need(package):
    """Skip a test whose engine is missing, unless REQUIRE_ENGINES is set, as it is in CI."""
    if not importlib.util.find_spec(package):
        (pytest.fail if os.getenv("REQUIRE_ENGINES") else pytest.skip)(f"needs {package}: pip install {package}")


def section(page, heading):
    """The text under a second-level heading of a page in docs/."""
    return (ROOT / f"docs/{page}.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def slow(*case):
    """A case that `make test` leaves to CI."""
    return pytest.param(*case, marks=pytest.mark.slow)


def exhaustive(*case):
    """One more case of what others already guard, for `make test-all` alone."""
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@dataclass
class Result:
    folder: Path
    code: int
    stdout: str
    stderr: str

    def lines(self, name="metrics.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def metric(self, key):
        return [line[key] for line in self.lines() if key in line]

    @property
    def args(self):
        return json.loads((self.folder / "args.json").read_text())

    @property
    def weights(self):
        return load_file(self.folder / "model.safetensors")


def command_line(script, folder, flags):
    words = [str(script if isinstance(script, Path) else ROOT / f"{script}.py"), "--output_dir", str(folder)]
    for name, value in flags.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child(words, env, logs, before):
    os.environ.update(env)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{logs}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if before:
        exec(before, {})
    sys.argv = [str(ROOT / "tests/on_cpu.py"), *words]
    runpy.run_path(sys.argv[0], run_name="__main__")


def run(script, folder, flags, engine=None, env=None, before=None, check=True, ranks="01"):
    """`python script.py flags`; or, with an engine, a process for each rank with the variables that accelerate sets."""
    envs = [dict(env or {})]
    if engine:
        size = str(len(ranks))
        shared = dict(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        if engine != "ddp":
            need("deepspeed")
            shared |= dict(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE=engine[-1])
        envs = [envs[0] | shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in ranks]
    return run_command(command_line(script, folder, flags), check, folder, envs, before)


def run_command(words, check, folder=None, envs=({},), before=None):
    """`python words`, once for each set of variables."""
    with tempfile.TemporaryDirectory() as logs:
        words = [str(word) for word in words]
        processes = [FORKS.Process(target=child, args=(words, each, logs, before)) for each in envs]
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIMEOUT)
            process.kill()
        assert None not in (codes := [process.exitcode for process in processes]), "the run hung"
        result = Result(folder, max(codes, key=abs), *(Path(logs, name).read_text() for name in ("stdout", "stderr")))
    assert not check or result.code == 0, result.stderr[-5000:]
    return result


def launch(script, folder, flags, engine):
    """The real `accelerate launch`, with two processes and one of the configs in benchmark/."""
    if engine != "ddp":
        need("deepspeed")
    words = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        f"--config_file={ROOT}/benchmark/configs/{engine}.yaml",
    ]
    words += ["--num_processes=2", "--mixed_precision=no", "--main_process_ip=127.0.0.1"]
    words += [f"--main_process_port={free_port()}", str(ROOT / "tests/on_cpu.py"), *command_line(script, folder, flags)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr[-8000:]
    return Result(folder, 0, done.stdout, done.stderr)


def edited(script, folder, *changes):
    """A copy of a script in which each (old, new) is replaced, as a researcher would. `run` takes its path."""
    text = (ROOT / f"{script}.py").read_text()
    for old, new in changes:
        assert old in text, f"{script}.py no longer has {old!r}"
        text = text.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{script}.py").write_text(text)
    return folder / f"{script}.py"


def tool(name, *words, check=True):
    """`python tools/name.py words`, in the current folder."""
    return run_command([ROOT / f"tools/{name}.py", *words], check)


def follow_advice(refusal):
    """Run the `python .../tools/x.py ...` that a refusal printed."""
    return run_command(shlex.split(re.findall(r"`python ([^`]+)`", refusal.stderr)[-1]), check=True)


def assert_refused(result, *words):
    assert result.code == 1 and "Traceback" not in result.stderr, result.stderr
    error = next(line for line in reversed(result.stderr.splitlines()) if "error: " in line)
    assert all(word in error for word in words), error


def assert_failed(result, place, *words):
    """A user's function raised: its traceback shows this place, and an error line follows."""
    error = [line for line in result.stderr.splitlines() if line.startswith("error: ")][-1]
    assert result.code == 1 and place in result.stderr and all(word in error for word in words), result.stderr


def assert_same_run(ours, theirs, tolerance=2e-4):
    """Equal metrics (gradient norms among them), samples and final weights."""
    for line, expected in zip(ours.lines(), theirs.lines(), strict=True):
        # While policy and reference are equal, every pair is a tie, which rounding breaks differently on each CPU.
        ties = [f"{s}/rewards/accuracies" for s in ("train", "eval") if abs(line.get(f"{s}/rewards/margins", 1)) < 1e-6]
        for name in ("train/seconds", "train/eps", *ties):
            line.pop(name, None), expected.pop(name, None)
        assert line == pytest.approx(expected, rel=tolerance, abs=tolerance / 4)
    for sample, expected in zip(ours.lines("samples.jsonl"), theirs.lines("samples.jsonl"), strict=True):
        assert sample == pytest.approx(expected, abs=tolerance)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=tolerance / 20)


def plain_logprobs(model, prompt, response, temperature=1.0):
    """The independent reference: one unpadded sequence through the model's own forward."""
    logits = model(torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(response)), response]

"""The scripts stand alone and stay twins, the wheel works, and the manual's commands and diffs hold."""

import ast
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import tyro
from helpers import ROOT, SCRIPTS, command_line, run

from examples import rewards

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *(ROOT / f"{script}.py" for script in SCRIPTS)]
LAUNCH = re.compile(
    rf"(?:accelerate launch|python) (?!-m benchmark)[^\n`]*?\b({'|'.join(SCRIPTS)})(?:\.py)? +(--[^\n`#]*)"
)
LAUNCHES = [match for page in PAGES for match in LAUNCH.findall(re.sub(r"\\+\n", " ", page.read_text()))]


def sync(*words):
    return subprocess.run([sys.executable, ROOT / "tools/sync_helpers.py", *words], capture_output=True, text=True)


def test_helpers_of_one_name_are_one_text():
    assert sync().stderr == ""


def test_a_changed_helper_is_found_and_copied(tmp_path):
    for script in SCRIPTS:
        shutil.copy(ROOT / f"{script}.py", tmp_path)
    (tmp_path / "ppo.py").write_text((ROOT / "ppo.py").read_text().replace('f"error: {message}"', 'f"oops: {message}"'))
    assert "require differs" in sync("--folder", tmp_path).stderr
    assert sync("ppo.py", "--folder", tmp_path).returncode == 0
    assert all("oops: " in (tmp_path / f"{script}.py").read_text() for script in SCRIPTS)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_nothing_from_here_and_no_engine_unasked(script):
    top = [node for node in ast.parse((ROOT / f"{script}.py").read_text()).body if "Import" in type(node).__name__]
    names = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in top}
    assert "torch" in names
    assert not names & {*SCRIPTS, "benchmark", "tools", "trl", "peft", "bitsandbytes", "vllm", "deepspeed", "wandb"}


def test_every_launch_line_in_the_manual_parses():
    assert {script for script, _ in LAUNCHES} == set(SCRIPTS)
    for script, flags in LAUNCHES:
        tyro.cli(importlib.import_module(script).Args, args=shlex.split(flags), use_underscores=True)


@pytest.mark.parametrize("script", ["rloo", "dpo"])
def test_the_worked_diffs_apply_and_train(script, world, tmp_path):
    page = (ROOT / "docs/editing.md").read_text()
    [diff] = [block for block in re.findall(r"```diff\n(.*?)```", page, re.S) if block.startswith(f"--- {script}.py")]
    source = (ROOT / f"{script}.py").read_text()
    for hunk in re.split(r"^@@.*\n", diff, flags=re.M)[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] in keep) for keep in (" -", " +"))
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (tmp_path / "edited.py").write_text(source)
    flags = world.flags(script, learning_rate=3e-3, adam_epsilon=1e-8, eval_dataset_name=world.train)
    if script == "rloo":
        flags |= dict(rloo_k=4, per_device_train_batch_size=16, total_episodes=320, missing_eos_penalty=None)
        result = run(tmp_path / "edited.py", tmp_path / "out", flags)
        before, after = result.metric("eval/objective/scores")
        assert after > before + 0.5
    else:
        flags |= dict(loss_type="simpo", reference_free=True, beta=2, rpo_alpha=0)
        before, after = run(tmp_path / "edited.py", tmp_path / "out", flags).metric("eval/loss")
        assert after < before / 2
        namespace = {"__name__": "helpers"}
        exec(compile(source, "edited.py", "exec"), namespace)
        loss = namespace["dpo_loss"](torch.tensor([[-2.0, -6.0]]), torch.tensor([[2, 3]]), "simpo", 2.0, 0.0)
        assert loss.item() == pytest.approx(0.3133, abs=1e-4)  # −log σ(2·(−1 + 2) − 1)


def test_the_wheel_trains_outside_the_checkout(world, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert {path.stem for path in (tmp_path / "site/onefile_rlhf").iterdir()} == set(SCRIPTS)
    words = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", "-m", "onefile_rlhf.ppo"]
    words += command_line("ppo", tmp_path / "out", world.flags("ppo"))[1:]
    subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert (tmp_path / "out/model.safetensors").exists()
    assert (tmp_path / "out/ppo.py").read_bytes() == (ROOT / "ppo.py").read_bytes()


def test_the_example_rewards():
    assert rewards.twenty_words(["a " * 20, "a " * 25, [{"role": "assistant", "content": ""}]]) == [0, -0.5, -2]
    completions = ["so 3 + 4 = 7.", "1,200 apples", "7 or 8", "no idea", "2.50"]
    assert rewards.exact_answer(completions, answer=["#### 7", 1200, "7", "none", "2.5"]) == [1, 1, 0, 0, 1]

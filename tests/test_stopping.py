"""A stopped run keeps its work, with default flags."""

import functools
import itertools

import pytest
import torch
from helpers import ROOT, Result, assert_failed, assert_refused, assert_same_run, edited, run
from run_support import TWO_BY_TWO, checkpoints, contents, signal_in_update
from safetensors.torch import load_file

MATRIX = list(itertools.product(["ppo", "dpo"], [None, "ddp", "zero2", "zero3"]))
OTHERS = [("sft", None), ("reward_model", None), ("online_dpo", None), ("rloo", None), ("grpo", None)]
FORTY_SECONDS_AN_UPDATE = """
import time
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
register_optimizer_step_post_hook(lambda *_: steps.append(40.0))
time.monotonic = lambda: sum(steps)
"""
FAILS_ONCE = """
import os, pathlib
def vowels(completions, **columns):
    done = pathlib.Path({metrics!r}).read_text().count('"train/loss"')
    if done == 2 and os.getenv("FAILING_RANK") == os.getenv("RANK", "1"):
        raise TimeoutError("the judge is down")
    return [float(sum(map(text.count, "aeiou"))) for text in completions]
"""


@pytest.fixture(scope="module")
def unbroken(world, tmp_path_factory):
    @functools.cache
    def one_process(script, **changes):
        return run(script, tmp_path_factory.mktemp(script), world.flags(script, **changes))

    return one_process


def assert_goes_on(script, folder, flags, update, expected, engine=None):
    """--resume starts after this update, keeps the lines up to it, and leaves no checkpoint."""
    assert checkpoints(folder) == [f"checkpoint-{update}"]
    timings = Result(folder, 0, "", "").metric("train/seconds")[:update]
    resumed = run(script, folder, flags | dict(resume=True), engine)
    assert resumed.metric("train/seconds")[:update] == timings
    assert_same_run(resumed, expected, tolerance=2e-4 if engine else 0)
    assert not checkpoints(folder)


@pytest.mark.parametrize(("script", "engine"), MATRIX + OTHERS)
def test_sigterm_finishes_the_update_and_saves_it(script, engine, unbroken, world, tmp_path):
    changes = dict(eval_dataset_name=None) if engine else {}  # under ZeRO, sampling takes most of the time
    flags = world.flags(script, **changes) | (TWO_BY_TWO if engine else {})
    stopped = run(script, tmp_path, flags, engine, before=signal_in_update(tmp_path, 2, "SIGTERM"), check=False)
    assert_refused(stopped, "signal 15", "--resume", "checkpoint-2")
    assert_goes_on(script, tmp_path, flags, 2, unbroken(script, **changes), engine)


@pytest.mark.parametrize("update", [1, 4])
def test_ctrl_c_in_the_first_or_the_last_update(update, unbroken, world, tmp_path):
    flags = world.flags("sft", lora_r=4)
    stopped = run("sft", tmp_path, flags, before=signal_in_update(tmp_path, update, "SIGINT"), check=False)
    assert_refused(stopped, "signal 2", f"checkpoint-{update}")
    assert_goes_on("sft", tmp_path, flags, update, unbroken("sft", lora_r=4))


@pytest.mark.parametrize("engine", [None, "ddp"])
def test_an_exception_in_a_reward_function_saves_the_last_update(engine, unbroken, world, tmp_path):
    folder = tmp_path / "out"
    (tmp_path / "judge.py").write_text(FAILS_ONCE.format(metrics=f"{folder}/metrics.jsonl"))
    flags = world.flags("rloo", reward_fn=f"{tmp_path}/judge.py:vowels") | (TWO_BY_TWO if engine else {})
    stopped = run("rloo", folder, flags, engine, env={"FAILING_RANK": "1"}, check=False)
    assert_failed(stopped, 'judge.py", line 6', "the judge is down", "checkpoint-2")
    assert_goes_on("rloo", folder, flags, 2, unbroken("rloo"), engine)


def test_kill_9_loses_only_what_came_after_the_timed_checkpoint(unbroken, world, tmp_path):
    """A minute has passed after update 2, and has not passed again after update 3."""
    before = FORTY_SECONDS_AN_UPDATE + signal_in_update(tmp_path, 4, "SIGKILL")
    killed = run("sft", tmp_path, world.flags("sft"), before=before, check=False)
    assert killed.code == -9 and killed.lines()[-1]["step"] == 3
    log = (tmp_path / "metrics.jsonl").read_bytes()
    assert_goes_on("sft", tmp_path, world.flags("sft"), 2, unbroken("sft"))
    assert log in contents(tmp_path / "earlier").values()


def test_a_fresh_start_and_an_edited_script_erase_nothing(unbroken, world, tmp_path):
    folder, flags = tmp_path / "out", world.flags("sft", resume=True)
    assert run("sft", folder, flags, before=signal_in_update(folder, 3, "SIGKILL"), check=False).code == -9
    logs = {(folder / name).read_bytes() for name in ("metrics.jsonl", "samples.jsonl")}
    script = edited("sft", tmp_path, ("\ndef main(", "\n# An edit.\ndef main("))
    assert_same_run(run(script, folder, flags), unbroken("sft"), tolerance=0)
    assert (folder / "sft.py").read_bytes() == script.read_bytes()
    assert {(ROOT / "sft.py").read_bytes(), *logs} <= set(contents(folder).values())


def test_a_disk_that_fills_at_the_end_spares_the_adapter(unbroken, world, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"  # the model has 245 kB
    assert_refused(run("sft", tmp_path, world.flags("sft", lora_r=4), before=limit, check=False), "saving the model")
    adapter, whole = "adapter/adapter_model.safetensors", unbroken("sft", lora_r=4).folder
    torch.testing.assert_close(load_file(tmp_path / adapter), load_file(whole / adapter), rtol=0, atol=0)

"""However a run dies, it loses minutes at most, and what it saves is sound."""

import contextlib
import os
import signal

import pytest
import torch
from helpers import assert_refused, assert_same_run, run
from run_support import checkpoints, signal_in_update
from tiny import CHATML, LETTERS, make_model, make_tokenizer, save, write_rows

# The clock jumps by UPDATE seconds at each optimizer step, and by SAVE at each checkpoint, whose step is printed.
CLOCK = """
import pathlib, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
jumps, save = [], torch.save
time.monotonic = lambda: float(sum(jumps))
register_optimizer_step_post_hook(lambda *_: jumps.append(UPDATE))
def slowly(state, path):
    print("SAVED", int(state[1]["state"][0]["step"]))
    jumps.append(SAVE)
    save(state, path)
torch.save = slowly
"""
LOSE_THE_READER = """
def lose(*_):
    if pathlib.Path(METRICS).read_text().count('"train/loss"') == 1:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1), os.dup2(writer, 2)
register_optimizer_step_pre_hook(lose)
"""
REWARDS = """
import asyncio, os, pathlib, signal, subprocess, sys, tempfile, time

def is_due(update):
    done = pathlib.Path(os.environ["OUT"], "metrics.jsonl").read_text().count('"train/loss"')
    return done == update - 1 and os.getenv("HOW")

def vowels(completions, **columns):
    rewards = [float(sum(map(text.count, "aeiou"))) for text in completions]
    return globals()[os.environ["HOW"]](rewards) if is_due(int(os.getenv("WHEN", 3))) else rewards

def spoilt(rewards):
    os.kill(os.getpid(), signal.SIGINT)  # as Ctrl-C does, which also kills a checker's subprocesses
    return [0.0] * len(rewards)

def hangs(rewards):
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGTERM)  # the launcher's echo
        time.sleep(3.2)
        print("STILL HANGING", flush=True)

def cancelled(rewards):
    raise asyncio.CancelledError

def moves_and_fails(rewards):
    os.chdir(tempfile.mkdtemp())
    raise RuntimeError("the tests did not start")
"""


@pytest.fixture(scope="module")
def flags(world):
    return world.flags("sft", eval_dataset_name=None, resume=True)


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    return run("sft", tmp_path_factory.mktemp("whole"), flags)


@pytest.mark.parametrize(
    ("update", "saving", "expected"),
    [(25, 0, [3, 6, 9]), (25, 2, [3, 7]), (400, 100, [1, 4, 7, 10])],
    ids=["a minute", "50 times the last save", "a quarter of an hour"],
)
def test_a_timed_checkpoint_comes_whatever_save_steps_says(update, saving, expected, flags, tmp_path):
    clock = CLOCK.replace("UPDATE", str(update)).replace("(SAVE)", f"({saving})")
    result = run("sft", tmp_path, flags | dict(max_steps=10, save_steps=100), before=clock)
    assert [int(line[6:]) for line in result.stdout.splitlines() if line.startswith("SAVED")] == expected
    assert not checkpoints(tmp_path)


def test_timed_checkpoints_push_out_none_that_was_asked_for(flags, tmp_path):
    before = CLOCK.replace("UPDATE", "60").replace("(SAVE)", "(0)") + signal_in_update(tmp_path, 9, "SIGKILL")
    flags = flags | dict(max_steps=10, save_steps=3)
    assert run("sft", tmp_path, flags, before=before, check=False).code == -9
    assert checkpoints(tmp_path) == [f"checkpoint-{step}" for step in (3, 6, 7, 8)]
    run("sft", tmp_path, flags)
    assert checkpoints(tmp_path) == ["checkpoint-6", "checkpoint-9"]


def test_what_a_killed_save_left_does_not_stop_the_end_of_the_run(flags, tmp_path):
    assert run("sft", tmp_path, flags, before=signal_in_update(tmp_path, 3, "SIGTERM"), check=False).code == 1
    (tmp_path / "saving.partial").mkdir()
    (tmp_path / "saving.partial/model.safetensors").touch()
    assert run("sft", tmp_path, flags).args["finished"]
    assert not checkpoints(tmp_path) and not (tmp_path / "saving.partial").exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_a_run_saves_when_nobody_reads_its_output_any_more(name, flags, whole, tmp_path):
    before = signal_in_update(tmp_path, 2, name) + LOSE_THE_READER.replace("METRICS", f"'{tmp_path}/metrics.jsonl'")
    assert run("sft", tmp_path, flags, before=before, check=False).code > 0
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert_same_run(run("sft", tmp_path, flags), whole, tolerance=0)


def test_under_nohup_a_hangup_stops_nothing(flags, tmp_path):
    before = signal_in_update(tmp_path, 2, "SIGHUP") + "signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    assert run("sft", tmp_path, flags, before=before).args["finished"]


@pytest.fixture(scope="module")
def judged(world, tmp_path_factory):
    """Runs rloo.py with a reward that goes wrong in the way that `how` names. The folder is a relative path."""
    rewards = tmp_path_factory.mktemp("rewards") / "judge.py"
    rewards.write_text(REWARDS)

    def judged(folder, how="", when=3, **changes):
        flags = world.flags("rloo", reward_fn=f"{rewards}:vowels", eval_dataset_name=None, resume=True) | changes
        with contextlib.chdir(folder.parent):
            result = run("rloo", folder.name, flags, env=dict(OUT=str(folder), HOW=how, WHEN=str(when)), check=not how)
        result.folder = folder
        return result

    judged.whole = judged(tmp_path_factory.mktemp("judged"))
    return judged


@pytest.mark.parametrize(
    ("how", "cause"),
    [("spoilt", "signal 2"), ("cancelled", "CancelledError"), ("moves_and_fails", "the tests did not start")],
)
def test_an_update_whose_rewards_went_wrong_is_dropped(how, cause, judged, tmp_path):
    stopped = judged(tmp_path, how)
    assert stopped.code == 1 and cause in stopped.stderr.splitlines()[-1] and "checkpoint-2" in stopped.stderr
    assert (f", in {how}\n" in stopped.stderr) == (how != "spoilt")  # the function's own traceback
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert_same_run(judged(tmp_path), judged.whole, tolerance=0)


def test_the_first_signal_is_acknowledged_and_a_later_one_stops_at_once(judged, tmp_path):
    stopped = judged(tmp_path, "hangs")
    assert stopped.stderr.count("saving and stopping") == 1 and stopped.stdout.count("STILL HANGING") == 1
    assert_refused(stopped, "at once")


def test_an_exception_in_the_last_evaluation_spares_the_model(judged, world, tmp_path):
    stopped = judged(tmp_path, "moves_and_fails", when=5, eval_dataset_name=world.validation)
    assert stopped.code == 1
    torch.testing.assert_close(stopped.weights, judged.whole.weights, rtol=0, atol=0)
    assert len(judged(tmp_path, eval_dataset_name=world.validation).metric("eval/objective/scores")) == 2


def test_a_signal_stops_the_reward_models_last_pass(world, tmp_path):
    send = "import os, signal, torch\ndef send(*_):\n    if not torch.is_grad_enabled() and os.path.exists(LOG):\n"
    send += f"        os.kill(os.getpid(), {signal.SIGTERM.value})\n"
    send += "torch.nn.modules.module.register_module_forward_pre_hook(send)"
    flags = world.flags("reward_model", eval_dataset_name=None, resume=True)
    stopped = run("reward_model", tmp_path, flags, before=send.replace("LOG", f"'{tmp_path}/args.json'"), check=False)
    assert_refused(stopped, "signal 15", "checkpoint-4")
    assert "reward_offset 0.0000" not in run("reward_model", tmp_path, flags).stdout


def test_a_reward_models_template_that_fails_late_leaves_a_checkpoint(world, tmp_path):
    policy = save(tmp_path / "policy", make_model("llama"), make_tokenizer(template=CHATML))
    choosy = "{{ raise_exception('no such user') if messages[0].content.startswith('h') }}" + CHATML
    scorer = save(tmp_path / "rm", make_model(reward=True), make_tokenizer(LETTERS[::-1], template=choosy))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": text}]} for text in "efgh"])
    flags = dict(model_name_or_path=policy, reward_model_path=scorer, dataset_name=data, eval_dataset_name=None)
    flags |= dict(per_device_train_batch_size=2, num_mini_batches=1, total_episodes=8)
    stopped = run("rloo", tmp_path / "out", world.flags("rloo", **flags), check=False)
    assert_refused(stopped, "--reward_model_path", "row 4", "no such user", "checkpoint-3")
    assert checkpoints(stopped.folder) == ["checkpoint-3"]


def test_the_advice_after_a_non_finite_loss_works(flags, whole, tmp_path):
    stopped = run("sft", tmp_path / "first", flags | dict(learning_rate=1e30), check=False)
    assert_refused(stopped, "non-finite", "another --output_dir", "lower --learning_rate")
    assert_same_run(run("sft", tmp_path / "second", flags), whole, tolerance=0)


def test_the_advice_for_a_run_that_cannot_be_extended_works(flags, whole, tmp_path):
    refusal = run("sft", whole.folder, flags | dict(max_steps=6), check=False)
    assert_refused(refusal, "give the old ones", "new run in another --output_dir", "began with")
    assert "is finished" in run("sft", whole.folder, flags).stdout
    assert len(run("sft", tmp_path, flags | dict(max_steps=6)).lines()) == 6


def test_a_full_disk_during_a_checkpoint_is_named(flags, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))"  # state.pt has 740 kB
    stopped = run("sft", tmp_path / "out", flags | dict(save_steps=1), before=limit, check=False)
    assert_refused(stopped, "saving checkpoint-1", "disk full")
    assert "checkpoint-1" not in os.listdir(tmp_path / "out")

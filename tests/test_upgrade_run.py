"""What the older releases stored opens whole. Their scripts come from the repository's history."""

import hashlib
import json
import os
import shlex
import shutil

import filelock
import pytest
import torch
from helpers import ROOT, SCRIPTS, Result, assert_refused, edited, follow_advice, run, run_command, tool
from history import released
from peft import AutoPeftModelForCausalLM
from run_support import TWO_BY_TWO, checkpoints, contents, zero_a_page
from tiny import CHATML, make_model, make_tokenizer, save, write_rows
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tools.past_runs.scripts import RELEASED

FIRST = "e40aac0"  # its checkpoints hold neither a model nor settings
SECOND = "4ea4cd3"
THIRD = "2f3e065"  # it wrote today's format
NEW_FLAG = ("    seed: int = 1", "    bonus: float = 0.0\n    seed: int = 1")
FAIL_AT_THE_LAST_FILE = """
import os, signal
rename = os.rename
def fail(source, target):
    if str(target) == {path!r} and str(source).endswith(".partial"):
        {how}
    rename(source, target)
os.rename = fail
"""


def old_run(commit, script, folder, flags, engine=None):
    path = folder.parent / f"{script}.py"
    path.write_text(released(commit, script))
    return run(path, folder, flags | dict(save_steps=1, save_total_limit=0), engine)


def stopped_copy(old, folder):
    """The run as it was before its fourth checkpoint, in another place."""
    shutil.copytree(old.folder, folder, ignore=shutil.ignore_patterns("checkpoint-4", "adapter"))
    for name in ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    (folder / "args.json").write_text(json.dumps(old.args | {"finished": False}))
    return folder


def upgrade_and_go_on(folder, engine=None, options=()):
    """Run the command that the tool prints."""
    words = shlex.split(tool("upgrade_run", folder, *options).stdout.splitlines()[-1])
    start = next(i for i, word in enumerate(words) if word.endswith(".py"))
    launcher = f"accelerate launch --num_processes 2 --use_deepspeed --zero_stage {engine[-1]}" if engine else "python"
    assert words[:start] == launcher.split()
    flags = {"resume": [word for word in words[start + 1 :] if word != "--resume"]}  # `run` puts them after --resume
    result = run(ROOT / words[start], folder, flags, engine)
    assert "resuming from" in result.stdout
    return result


def assert_same_weights(new, old):
    torch.testing.assert_close(new.weights, old.weights, rtol=0, atol=1e-5)
    assert new.lines()[:2] == old.lines()[:2] and len(new.lines()) == len(old.lines())  # with the old timings


@pytest.mark.parametrize(
    ("commit", "script", "engine", "changes"),
    [
        (FIRST, "ppo", None, dict(missing_eos_penalty=None)),
        (FIRST, "dpo", "zero3", dict(lora_r=4, eval_dataset_name=None)),
        (SECOND, "ppo", "zero2", dict(lora_r=4, loraplus_lr_ratio=4, missing_eos_penalty=None, missing_eos_score=-1)),
        (SECOND, "online_dpo", None, dict(stop_strings=["a b", "c"])),
        (SECOND, "rloo", None, dict(num_ppo_epochs=None, num_mini_batches=None)),
        (SECOND, "rloo", None, dict(loss_type="grpo", rloo_k=4, missing_eos_penalty=None)),
        (SECOND, "rloo", None, dict(loss_type="dapo", kl_coef=0, reference_free=True, learning_rate=3e-3)),
    ],
)
def test_an_upgraded_run_ends_as_the_unbroken_one(commit, script, engine, changes, world, tmp_path):
    flags = world.flags(script, **changes) | (TWO_BY_TWO if engine else {})
    old = old_run(commit, script, tmp_path / "old", flags, engine)
    folder = stopped_copy(old, tmp_path / "new")
    zero_a_page(max((folder / "checkpoint-3").rglob("*.pt"), key=os.path.getsize))
    new = upgrade_and_go_on(folder, engine)
    assert "checkpoint-3 is damaged" in new.stdout and new.args["algorithm"] == changes.get("loss_type", script)
    assert_same_weights(new, old)
    assert {"checkpoint-1", "checkpoint-2"} < set(checkpoints(folder))


@pytest.mark.parametrize(
    ("script", "engine", "changes"),
    [
        ("sft", None, dict(lora_r=4)),
        ("reward_model", None, {}),
        ("dpo", "zero3", dict(lora_r=4, eval_dataset_name=None)),
        ("ppo", "zero2", {}),
        ("online_dpo", None, {}),
        ("rloo", None, dict(lora_r=4, loraplus_lr_ratio=4)),
        ("grpo", None, dict(loss_type="dapo", stop_strings=["--", "c"])),
    ],
)
def test_a_run_of_the_last_release_goes_on_as_it_is(script, engine, changes, world, tmp_path):
    flags = world.flags(script, **changes) | (TWO_BY_TWO if engine else {})
    if "stop_strings" in flags:  # a value that begins with a dash is joined to its flag
        flags["stop_strings=--"] = flags.pop("stop_strings")[1:]
    old = old_run(THIRD, script, tmp_path / "old", flags, engine)
    folder = stopped_copy(old, tmp_path / "new")
    before = contents(folder)
    printed = tool("upgrade_run", folder).stdout
    assert "needs no upgrade" in printed and f" {ROOT}/{script}.py " in printed
    assert contents(folder) == before
    assert_same_weights(upgrade_and_go_on(folder, engine), old)
    assert tool("upgrade_run", old.folder).stdout.count("Its run is finished.") == 1


@pytest.mark.parametrize("commit", [FIRST, SECOND, THIRD])
def test_every_released_script_is_known_to_be_unedited(commit):
    names = [name for name in SCRIPTS if name != "grpo" or commit == THIRD]
    hashes = [hashlib.sha256(released(commit, name).encode()).hexdigest()[:12] for name in names]
    assert sorted(RELEASED[commit]) == sorted(hashes)


@pytest.mark.parametrize("commit", [SECOND, THIRD])
def test_a_run_of_an_edited_copy_goes_on_with_that_copy(commit, world, tmp_path):
    copy = tmp_path / "mine.py"
    copy.write_text(released(commit, "sft").replace(*NEW_FLAG))
    old = run(copy, tmp_path / "old", world.flags("sft", bonus=0.5, save_steps=1, save_total_limit=0))
    folder = stopped_copy(old, tmp_path / "new")
    assert f"\npython {copy} " in tool("upgrade_run", folder).stdout

    copy.write_text("# the next idea")
    printed = tool("upgrade_run", folder).stdout
    assert f"\npython {folder}/mine.py " in printed and "--bonus 0.5" in printed
    assert_same_weights(upgrade_and_go_on(folder), old)

    ported = edited("sft", tmp_path / "today", NEW_FLAG)
    new = upgrade_and_go_on(stopped_copy(old, tmp_path / "ported"), options=["--script", ported])
    assert new.args["bonus"] == 0.5 and new.args["command"].startswith(str(ported))
    assert_same_weights(new, old)

    (stopped_copy(old, tmp_path / "lost") / "mine.py").unlink()
    assert_refused(tool("upgrade_run", tmp_path / "lost", check=False), "mine.py", "--script")


def test_a_flag_of_a_new_release_is_filled_in_and_that_of_an_edit_is_not(world, tmp_path):
    flags = world.flags("sft", save_steps=1, save_total_limit=0, resume=True)
    old = run("sft", tmp_path / "old", flags)
    folder = stopped_copy(old, tmp_path / "new")
    record = old.args | {"finished": False}
    del record["warmup_steps"]  # as if it were newer than the run
    (folder / "args.json").write_text(json.dumps(record))
    assert_refused(run("sft", folder, flags, check=False), "warmup_steps (a flag that the run did not have)")

    with_a_flag = edited("sft", tmp_path, NEW_FLAG)
    assert "is upgraded" in tool("upgrade_run", folder, "--script", with_a_flag).stdout
    assert json.loads((folder / "args.json").read_text()) == record | {"warmup_steps": 0}
    assert json.loads((folder / "earlier/format-2/args.json").read_text()) == record
    assert_refused(run(with_a_flag, folder, flags, check=False), "run: bonus (a flag that the run did not have): ")

    (folder / "args.json").write_text(json.dumps(record))
    assert_same_weights(upgrade_and_go_on(folder), old)


@pytest.fixture(scope="module")
def old_sft(world, tmp_path_factory):
    return old_run(SECOND, "sft", tmp_path_factory.mktemp("old") / "sft", world.flags("sft", lora_r=4))


def test_the_refusal_names_the_tool_and_the_old_checks_still_hold(old_sft, world, tmp_path):
    folder, flags = stopped_copy(old_sft, tmp_path / "my run"), world.flags("sft", lora_r=4, resume=True)
    os.truncate(folder / "checkpoint-3/args.json", 0)
    follow_advice(run("sft", folder, flags, check=False))
    refusal = run("sft", folder, flags | dict(model_name_or_path=save(tmp_path / "other")), check=False)
    assert_refused(refusal, "model_name_or_path_fingerprint", "max_length (562 -> None)")

    once = contents(folder)
    assert "needs no upgrade" in tool("upgrade_run", folder).stdout and contents(folder) == once
    shutil.copy(folder / "checkpoint-3/args.json", folder)
    assert_same_weights(run("sft", folder, flags | dict(max_length=562, max_prompt_length=512)), old_sft)


def test_a_failed_upgrade_leaves_the_original_and_a_killed_one_can_be_repeated(old_sft, tmp_path):
    folder, words = stopped_copy(old_sft, tmp_path / "out"), [ROOT / "tools/upgrade_run.py", tmp_path / "out"]
    original, fail = contents(folder), FAIL_AT_THE_LAST_FILE.replace("{path!r}", repr(f"{folder}/args.json"))
    full = run_command(words, check=False, before=fail.format(how="raise OSError(28, 'No space left on device')"))
    assert_refused(full, "left as it was", "No space")
    assert contents(folder) == original

    assert run_command(words, check=False, before=fail.format(how="os.kill(os.getpid(), signal.SIGKILL)")).code == -9
    tool("upgrade_run", folder)
    shutil.copytree(folder / "earlier/format-1", folder, dirs_exist_ok=True)  # the way back
    assert original.items() <= contents(folder).items()

    os.truncate(folder / "args.json", 0)
    assert_same_weights(upgrade_and_go_on(folder), old_sft)


def test_what_is_no_stopped_run_is_refused(old_sft, tmp_path):
    assert_refused(tool("upgrade_run", tmp_path / "typo", check=False), "no such folder")
    assert_refused(tool("upgrade_run", tmp_path, check=False), "neither a run")
    folder = stopped_copy(old_sft, tmp_path / "out")
    for lock in ("lock.partial", ".lock"):
        with filelock.FileLock(folder / lock):
            assert_refused(tool("upgrade_run", folder / "checkpoint-1", check=False), "still going")


def test_a_lora_run_on_an_adapter_goes_on_after_a_move(old_sft, world, tmp_path):
    adapter = shutil.copytree(old_sft.folder / "adapter", tmp_path / "adapter")
    old = old_run(SECOND, "dpo", tmp_path / "old", world.flags("dpo", model_name_or_path=adapter, lora_r=4))
    folder = stopped_copy(old, tmp_path / "new")
    old.folder = old.folder.rename(tmp_path / "moved")
    shutil.rmtree(adapter)
    assert_same_weights(upgrade_and_go_on(folder), old)

    assert tool("upgrade_run", old.folder).stdout.endswith("is upgraded\nIts run is finished.\n")
    adapted, ids = AutoPeftModelForCausalLM.from_pretrained(old.folder / "adapter"), torch.tensor([[5, 6, 7]])
    expected = AutoModelForCausalLM.from_pretrained(old.folder)(ids).logits
    torch.testing.assert_close(adapted(ids).logits, expected, rtol=0, atol=1e-4)


def test_a_finished_run_on_an_adapter_is_extended(old_sft, world, tmp_path):
    """Its end removed the merged model."""
    adapter = shutil.copytree(old_sft.folder / "adapter", tmp_path / "adapter")
    flags = world.flags("sft", model_name_or_path=adapter, lr_scheduler_type="constant", eval_dataset_name=None)
    longer = old_run(SECOND, "sft", tmp_path / "long", flags)
    printed = tool("upgrade_run", old_run(SECOND, "sft", tmp_path / "out", flags | dict(max_steps=2)).folder).stdout
    follow_advice(Result(None, 0, "", printed))
    assert "To extend it, add a larger --max_steps" in printed
    words = [*shlex.split(printed.splitlines()[-1])[1:], "--max_steps", 4]
    torch.testing.assert_close(run_command(words, True, tmp_path / "out").weights, longer.weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("commit", [FIRST, SECOND])
def test_a_chat_reward_model_is_read_where_it_was_trained(commit, world, tmp_path):
    """CHATML writes a newline after the stop token, which these releases left out."""
    policy = save(tmp_path / "policy", make_model("llama"), make_tokenizer(template=CHATML))
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in world.rows]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = dict(model_name_or_path=policy, dataset_name=data, eval_dataset_name=None)
    old = old_run(commit, "reward_model", tmp_path / "old", world.flags("reward_model", **flags))
    new = upgrade_and_go_on(stopped_copy(old, tmp_path / "new"))
    assert_same_weights(new, old)

    flags = world.flags("rloo", reward_model_path=old.folder, reward_fn=None, log_completions=True, **flags)
    flags |= dict(total_episodes=1, missing_eos_penalty=0)
    follow_advice(run("rloo", tmp_path / "rloo", flags, check=False))
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    for folder in (old.folder, new.folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (
            tokenizer.apply_chat_template(chat, tokenize=False)
            == "<|start|>user\nq<|end|>\n<|start|>assistant\na<|end|>"
        )
    model = AutoModelForSequenceClassification.from_pretrained(old.folder)
    for line in run("rloo", tmp_path / "rloo", flags).lines("completions/step-1.jsonl"):
        text = f"<|start|>user\n{line['prompt'][0]['content']}<|end|>\n<|start|>assistant\n{line['completion']}<|end|>"
        score = model(tokenizer.encode(text, return_tensors="pt")).logits.item() - model.config.reward_offset
        assert line["score"] == pytest.approx(score, abs=1e-4)

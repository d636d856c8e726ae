"""A researcher's copy: its own state, flags, metrics and mistakes, and the libraries that it finds."""

import re
import shutil
import tomllib

import pytest
from helpers import ROOT, SCRIPTS, assert_refused, assert_same_run, edited, run
from run_support import TWO_BY_TWO, contents, signal_in_update

BEGIN = "    run.begin("
SAVE = "        run.save_if_due()\n"
SEED = "    seed: int = 1"
LOSS = "        return (losses * weights).sum()\n"
HALVE_THE_REFERENCE = """\
        with gathered(args, reference.parameters(), to_change=True):
            for parameter in reference.parameters():
                parameter.data *= 0.9
"""
IGNORE_THE_CACHE = """
import transformers
forward = transformers.LlamaForCausalLM.forward
transformers.LlamaForCausalLM.forward = lambda *args, cache=None, **options: forward(*args, **options)
"""
OLD_TRANSFORMERS = """
import importlib.metadata
version = importlib.metadata.version
importlib.metadata.version = lambda name: "5.17.0" if name == "transformers" else version(name)
"""
A_GPU_THAT_TORCH_CANNOT_USE = """
import glob, torch
real = glob.glob
glob.glob = lambda pattern, **options: ["/dev/nvidia0"] if "nvidia" in pattern else real(pattern, **options)
torch.cuda.is_available = lambda: False
"""


@pytest.fixture(scope="module")
def flags(world):
    return world.flags("sft", max_steps=2, eval_dataset_name=None, resume=True)


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_header_states_what_the_script_checks_and_the_package_needs(script):
    source = (ROOT / f"{script}.py").read_text()
    header = re.match(r"(?s)# /// script\n(.*?)# ///", source)[1]
    stated = set(tomllib.loads(re.sub(r"(?m)^#", "", header))["dependencies"])
    assert stated <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert set(re.findall(r'"(\w+>=[\d.]+)"', source)) <= stated


def test_an_older_transformers_stops_the_run(flags, tmp_path):
    refusal = run("sft", tmp_path, flags, before=OLD_TRANSFORMERS, check=False)
    assert_refused(refusal, "pip install", "transformers>=5.25", "5.17.0")


@pytest.mark.parametrize("bf16", [False, True])
def test_a_model_that_ignores_the_samplers_cache_stops_the_run(bf16, world, tmp_path):
    refusal = run("grpo", tmp_path, world.flags("grpo", bf16=bf16), before=IGNORE_THE_CACHE, check=False)
    [tested] = re.findall("transformers==.*", (ROOT / "requirements.txt").read_text())
    assert_refused(refusal, "with its cache", tested)


def test_a_gpu_that_torch_cannot_use_stops_the_run_unless_the_cpu_is_asked_for(flags, tmp_path):
    options = dict(before=A_GPU_THAT_TORCH_CANNOT_USE, check=False)
    assert_refused(run("sft", tmp_path, flags, **options), "GPU", "ACCELERATE_USE_CPU=true")
    result = run("sft", tmp_path, flags, env=dict(ACCELERATE_USE_CPU="true"), **options)
    assert "on 1 × cpu" in result.stdout and result.args["device"] == "cpu"


@pytest.mark.parametrize("engine", [None, "ddp", "zero2", "zero3"])
def test_registered_state_survives_a_resume(engine, world, tmp_path):
    """The reference shrinks after each update, so the KL of the third depends on what the checkpoint kept of it."""
    registered = (BEGIN, "    accelerator.register_for_checkpointing(reference)\n" + BEGIN)
    script = edited("rloo", tmp_path, registered, (SAVE, HALVE_THE_REFERENCE + SAVE))
    flags = world.flags("rloo", eval_dataset_name=None, num_mini_batches=1, num_ppo_epochs=1, total_episodes=24)
    flags |= dict(save_steps=2, resume=True, reward_model_path=None) | (TWO_BY_TWO if engine else {})
    whole = run(script, tmp_path / "whole", flags, engine)
    folder = shutil.copytree(whole.folder, tmp_path / "again", ignore=shutil.ignore_patterns("model.safetensors"))
    shutil.copy(folder / "checkpoint-2/args.json", folder)
    resumed = run(script, folder, flags, engine)
    assert "checkpoint-2" in resumed.stdout and abs(whole.metric("train/objective/kl")[2]) > 0.05
    assert_same_run(resumed, whole, tolerance=0)


def test_state_that_is_registered_too_late_stops_the_run(flags, tmp_path):
    script = edited("sft", tmp_path, (SAVE, "        accelerator.register_for_checkpointing(nn.Linear(1, 1))\n" + SAVE))
    assert_refused(run(script, tmp_path / "out", flags, check=False), "register_for_checkpointing before run.begin")


def test_a_metric_of_another_shape_than_its_weights_stops_the_run(flags, tmp_path):
    script = edited("sft", tmp_path, (LOSS, '        meter.add({"x": losses[:, :1]}, weights[:, 0])\n' + LOSS))
    result = run(script, tmp_path / "out", flags, check=False)
    assert result.code == 1 and "x has the shape [8, 1], and its weights [8]" in result.stderr


def test_an_edits_metrics_are_shown_and_one_that_is_nan_stops_nothing(flags, tmp_path):
    added = '        meter.add({"mine": losses * 0 + 7, "odd": losses * math.nan}, weights)\n'
    result = run(edited("sft", tmp_path, (LOSS, added + LOSS)), tmp_path / "out", flags)
    assert result.metric("train/mine") == [7, 7] and result.metric("train/odd") == [None, None]
    assert re.search(r"step 2/2 train: .*entropy .*mine 7, odd nan", result.stdout)


def test_a_flags_name_decides_nothing(flags, tmp_path):
    names = ("exploration_bonus", "gradient_penalty", "local_kl_coef")
    script = edited("sft", tmp_path, (SEED, "".join(f"    {name}: float = 0.0\n" for name in names) + SEED))
    run(script, tmp_path / "out", flags | dict(gradient_penalty=-1))
    refusal = run(script, tmp_path / "out", flags | dict(local_kl_coef=1), check=False)
    assert_refused(refusal, "gradient_penalty (-1.0 -> 0.0)", "local_kl_coef (0.0 -> 1.0)")


def test_a_typo_in_the_tokenizing_gives_its_traceback(flags, tmp_path):
    script = edited("sft", tmp_path, ('record.pop("completion")', 'record.pop("complteion")'))
    result = run(script, tmp_path / "out", flags, check=False)
    assert "Traceback" in result.stderr and "KeyError: 'complteion'" in result.stderr


def test_an_edit_stops_the_resume_of_a_finished_run_and_not_of_an_unfinished_one(world, tmp_path):
    rewards, folder = tmp_path / "mine.py", tmp_path / "out"
    first, second = (f"def f(completions, **_): return [len(text) * {n} for text in completions]\n" for n in (1, 20))
    flags = world.flags("rloo", reward_fn=f"{rewards}:f", eval_dataset_name=None, total_episodes=32, resume=True)
    rewards.write_text(first)
    assert run("rloo", folder, flags, before=signal_in_update(folder, 1, "SIGTERM"), check=False).code == 1
    rewards.write_text(second)
    assert f"{rewards} has changed" in run("rloo", folder, flags).stdout
    assert (folder / "functions/1/mine.py").read_text() == second
    assert first.encode() in contents(folder / "earlier").values()

    script = edited("rloo", tmp_path, ("\ndef main(", "\n# An edit.\ndef main("))
    assert_refused(run(script, folder, flags, check=False), "before rloo.py changed", "another --output_dir")
    rewards.write_text(first)
    assert_refused(run("rloo", folder, flags, check=False), "mine.py changed")
    assert run("rloo", tmp_path / "another", flags).args["finished"]


def test_other_evaluation_rows_or_an_added_flag_stop_a_resume(flags, world, tmp_path):
    held_out = shutil.copy(world.validation, tmp_path)
    folder, flags = tmp_path / "out", flags | dict(eval_dataset_name=held_out)
    assert run("sft", folder, flags, before=signal_in_update(folder, 1, "SIGTERM"), check=False).code == 1
    script = edited("sft", tmp_path, (SEED, "    bonus: float = 0.5\n" + SEED))
    assert_refused(run(script, folder, flags, check=False), "bonus (a flag that the run did not have)")
    shutil.copy(world.train, held_out)
    assert_refused(run("sft", folder, flags, check=False), "eval_dataset_name_fingerprint")
    assert run("sft", folder, flags | dict(eval_dataset_name=world.validation)).args["finished"]

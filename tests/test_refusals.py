"""A wrong run stops with one line that names the cause, and loses nothing."""

import json
import shutil

import pytest
from helpers import SCRIPTS, assert_failed, assert_refused, edited, run
from safetensors.torch import load_file, save_file
from tiny import make_model, make_tokenizer, save, write_rows
from transformers import T5Config


@pytest.mark.parametrize(
    ("script", "changes", "words"),
    [
        ("ppo", dict(temperature=0), ["--temperature"]),
        ("ppo", dict(response_length=250), ["--response_length", "leaves 6", "--max_prompt_length"]),
        ("ppo", dict(reward_model_path=None, reward_fn=None), ["--reward_model_path", "--reward_fn"]),
        ("ppo", dict(missing_eos_score=-1), ["one --missing_eos flag"]),
        ("ppo", dict(reward_fn="nowhere.py:f"), ["--reward_fn", "nowhere.py"]),
        ("ppo", dict(use_vllm=True, load_in_4bit=True, lora_r=4), ["--use_vllm", "--load_in_4bit"]),
        ("rloo", dict(rloo_k=0), ["--rloo_k"]),
        ("rloo", dict(rloo_k=3), ["--rloo_k 3", "batch, 16"]),
        ("grpo", dict(num_generations=1), ["--num_generations"]),
        ("grpo", dict(num_generations=3), ["--num_generations 3", "batch of 16"]),
        ("rloo", dict(missing_eos_penalty="nan"), ["--missing_eos_penalty"]),
        ("rloo", dict(reference_free=True), ["--reference_free", "--kl_coef 0"]),
        ("rloo", dict(reward_weights=[1, 2]), ["--reward_weights", "vowels"]),
        ("sft", dict(bf16=True, fp16=True), ["--bf16", "--fp16"]),
        ("sft", dict(loraplus_lr_ratio=4), ["--lora_r"]),
        ("sft", dict(lora_r=4, lora_target_modules=["q_proj", "k_prog"]), ["--lora_target_modules", "k_prog"]),
        ("sft", dict(world_size=4), ["--world_size", "4"]),
        ("sft", dict(learning_rate="nan"), ["--learning_rate"]),
        ("sft", dict(load_in_4bit=True), ["--lora_r"]),
        ("sft", dict(dataset_name="nowhere.jsonl"), ["nowhere.jsonl", "No such file"]),
        ("dpo", dict(loss_type="ipo", label_smoothing=0.1), ["--label_smoothing"]),
        ("dpo", dict(router_aux_loss_coef=0.1), ["--router_aux_loss_coef"]),
    ],
)
def test_bad_settings(script, changes, words, world, tmp_path):
    assert_refused(run(script, tmp_path, world.flags(script, **changes), check=False), *words)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_fsdp_and_missing_packages(world, tmp_path):
    flags = world.flags("sft", lora_r=4)
    assert_refused(run("sft", tmp_path, flags, env={"ACCELERATE_USE_FSDP": "true"}, check=False), "FSDP")
    flags = world.flags("ppo", use_vllm=True)
    missing = run("ppo", tmp_path, flags, before="import sys; sys.modules['vllm'] = None", check=False)
    assert_refused(missing, "pip install vllm")


def test_unfit_models(world, tmp_path):
    def refused(*words, **changes):
        assert_refused(run("rloo", tmp_path / "out", world.flags("rloo", **changes), check=False), *words)

    refused("score.weight", reward_model_path=world.policy)
    two_outputs = make_model(reward=True)
    two_outputs.config.num_labels = 2
    refused("2 outputs", reward_model_path=save(tmp_path / "two", type(two_outputs)(two_outputs.config)))
    make_model().save_pretrained(tmp_path / "bare")
    refused("no tokenizer files", model_name_or_path=tmp_path / "bare")
    (tmp_path / "bare/config.json").unlink()
    refused("config.json", model_name_or_path=tmp_path / "bare")
    refused("nowhere", "no such folder", reward_model_path=tmp_path / "nowhere")
    T5Config().save_pretrained(tmp_path / "t5")
    make_tokenizer().save_pretrained(tmp_path / "t5")
    refused("encoder-decoder", model_name_or_path=tmp_path / "t5")


@pytest.mark.parametrize(
    "third", [{}, *({"ref_chosen_logps": cell, "ref_rejected_logps": "-2"} for cell in ("-1,5", float("nan"), "-inf"))]
)
def test_reference_columns_that_are_missing_or_no_numbers(third, world, tmp_path):
    rows = [row | {"ref_chosen_logps": -1, "ref_rejected_logps": -2} for row in world.rows[:2]]
    rows.append(world.rows[2] | third)
    flags = world.flags("dpo", dataset_name=write_rows(tmp_path / "rows.jsonl", rows))
    assert_refused(run("dpo", tmp_path / "out", flags, check=False), "row 3", "ref_chosen_logps")


def test_a_models_own_code_never_runs(world, tmp_path):
    folder = shutil.copytree(world.policy, tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.C"}}))
    assert_refused(run("sft", tmp_path / "out", world.flags("sft", model_name_or_path=folder), check=False), "code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("engine", [None, "ddp"])
def test_a_non_finite_reward_stops_all_ranks_and_keeps_the_checkpoint(engine, world, tmp_path):
    (tmp_path / "reward.py").write_text(
        "import pathlib\n"
        "def f(completions, bad, **_):\n"
        f"    late = pathlib.Path({str(tmp_path / 'out/checkpoint-1')!r}).exists()\n"
        "    return [float('nan') if late and flag else 0.0 for flag in bad]\n"
    )
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a" * i, "bad": i == 3} for i in range(1, 5)])
    flags = world.flags("online_dpo", dataset_name=data, eval_dataset_name=None, reward_fn=f"{tmp_path}/reward.py:f")
    flags |= dict(save_steps=1, per_device_train_batch_size=2 if engine else 4)
    result = run("online_dpo", tmp_path / "out", flags, engine, check=False)
    assert_refused(result, "--reward_fn f gave nan", "row 3")
    assert result.stderr.count("gave nan") == (2 if engine else 1)
    assert [path.name for path in result.folder.glob("checkpoint-*")] == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("source", "place", "words"),
    [
        ("def f(**_): return [1.0]", None, ["for each of 5 completions"]),
        ("import beside\ndef f(**_):\n    return beside.TABLE['x']", 'reward.py", line 3', ["KeyError('x')"]),
        ("import sys\nsys.exit(0)", 'reward.py", line 2', ["SystemExit(0)"]),
        ("import sys\ndef f(**_):\n    sys.exit(0)", 'reward.py", line 3', ["SystemExit(0)"]),
        ("def f(prompts, completions): ...", "TypeError", ["unexpected keyword"]),
        ("def g(**_): ...", None, ["function called f"]),
    ],
)
def test_a_faulty_reward_function(source, place, words, world, tmp_path):
    (tmp_path / "reward.py").write_text(source)
    (tmp_path / "beside.py").write_text("TABLE = {}")
    result = run("ppo", tmp_path / "out", world.flags("ppo", reward_fn=f"{tmp_path}/reward.py:f"), check=False)
    if place:
        assert_failed(result, place, "--reward_fn", *words)
    else:
        assert_refused(result, "--reward_fn", *words)


@pytest.mark.parametrize(("script", "engine"), [*((s, None) for s in SCRIPTS), ("sft", "ddp"), ("sft", "zero2")])
def test_a_non_finite_loss_stops_the_run(script, engine, world, tmp_path):
    flags = world.flags(script, learning_rate=1e30, save_steps=1, eval_dataset_name=None)
    result = run(script, tmp_path, flags, engine, check=False)
    assert_refused(result, "non-finite")
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("flag", ["model_name_or_path", "reward_model_path"])
def test_resume_refuses_a_retrained_model_but_not_a_fresh_copy(flag, world, tmp_path):
    original = world.flags("rloo")[flag]
    flags = world.flags("rloo", resume=True, total_episodes=1) | {flag: shutil.copytree(original, tmp_path / "model")}
    run("rloo", tmp_path / "out", flags)
    weights = load_file(original / "model.safetensors")
    nudged = {name: weight + 1e-5 * ("mlp" in name) for name, weight in weights.items()}
    save_file(nudged, tmp_path / "model/model.safetensors", {"format": "pt"})
    assert_refused(run("rloo", tmp_path / "out", flags, check=False), "--resume", f"{flag}_fingerprint")
    shutil.copy(original / "model.safetensors", tmp_path / "model")
    assert "is finished" in run("rloo", tmp_path / "out", flags).stdout
    dropped = run("rloo", tmp_path / "out", flags | dict(reward_model_path=None), check=False)
    assert_refused(dropped, "reward_model_path_fingerprint")


def test_a_used_folder_changed_settings_and_an_edited_script(world, tmp_path):
    folder, flags = tmp_path / "out", world.flags("sft", save_steps=2)
    run("sft", folder, flags)

    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    assert_refused(run("sft", folder, flags, check=False), "--output_dir", "--resume")
    flags |= dict(resume=True)
    changed = flags | dict(learning_rate=0.5, gradient_accumulation_steps=2)
    assert_refused(run("sft", folder, changed, check=False), "learning_rate (0.001 -> 0.5)", "batch_size (8 -> 16)")
    script = edited("sft", tmp_path, ("import copy\n", "import copy  # edited\n"))
    assert_refused(run(script, folder, flags, check=False), "before sft.py changed")
    finished = run("sft", folder, flags)
    assert "is finished" in finished.stdout
    assert contents() == before

    (folder / "args.json").write_text(json.dumps(finished.args | {"finished": False, "format_version": 99}))
    assert_refused(run("sft", folder, flags, check=False), "format 99")
    assert_refused(run("sft", world.policy, flags, check=False), "--output_dir")  # a model, but not a run

"""One seed, one run: the result does not depend on processes, micro-batches, ZeRO or a resume."""

import functools
import itertools
import re

import pytest
import torch
from helpers import GPU, ONLINE, SCRIPTS, assert_refused, assert_same_run, edited, exhaustive, launch, run
from run_support import TWO_BY_TWO
from safetensors.torch import load_file
from tiny import EOS, World, make_model, make_tokenizer, save, write_rows
from transformers import AutoModelForCausalLM, Gemma3Config

ENGINES = ["ddp", "zero2", "zero3"]
ONE_ENGINE = dict(sft="zero2", reward_model="zero3", online_dpo="ddp", rloo="zero2", grpo="zero3")
KILL_AT_RENAME = """
import os, pathlib, signal
rename = pathlib.Path.rename
def kill(source, target):
    if target.name == "checkpoint-4":
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(source, target)
pathlib.Path.rename = kill
"""
KILL_WHILE_WRITING = """
import os, signal, torch
save, calls = torch.save, []
def kill(state, path):
    save(state, path)
    calls.append(path)
    if len(calls) == {call}:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = kill
"""
FILL_THE_DISK = """
import pathlib, resource
rename = pathlib.Path.rename
def then_limit(source, target):  # after the first checkpoint, the system refuses writes past 50 kB
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    return rename(source, target)
pathlib.Path.rename = then_limit
"""
PRINT_ROWS = """
import torch
def record(module, inputs):
    if isinstance(module, torch.nn.Embedding) and len(inputs[0]) > 1:  # the start-up checks take one row
        print("TRAINED" if torch.is_grad_enabled() else "FROZEN", len(inputs[0]) // 2)
torch.nn.modules.module.register_module_forward_pre_hook(record)
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"), brief=True)


@pytest.fixture(scope="module")
def baseline(world, tmp_path_factory):
    @functools.cache
    def one_process(script, **changes):
        return run(script, tmp_path_factory.mktemp(script), world.flags(script, **changes))

    return one_process


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_baseline_learns_and_clips(script, baseline, world):
    result, before = baseline(script), load_file(world.policy / "model.safetensors")
    assert max(result.metric("train/grad_norm")) > result.args["max_grad_norm"]
    name = "model.layers.0.mlp.up_proj.weight"
    assert (result.weights[name] - before[name]).abs().max() > 5e-4  # fifty times the comparisons' tolerance
    assert [line["step"] for line in result.lines()] == [0, 1, 2, 3, 4, 4]
    assert "plain path" not in result.stdout


@pytest.mark.parametrize("script", SCRIPTS)
def test_micro_batches_and_gradient_checkpointing(script, baseline, world, tmp_path):
    changes = dict(per_device_train_batch_size=2, gradient_accumulation_steps=4, gradient_checkpointing=True)
    changes |= dict(local_rollout_forward_batch_size=6) if script in ONLINE else {}
    result = run(script, tmp_path, world.flags(script, **changes))
    assert_same_run(result, baseline(script))
    assert "plain path" not in result.stdout


@pytest.mark.skipif(not GPU, reason="NCCL needs a GPU")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("script", ["ppo", "dpo"])
def test_an_engine_on_one_gpu(script, engine, baseline, world, tmp_path):
    flags = world.flags(script, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    assert_same_run(run(script, tmp_path, flags, engine, ranks="0"), baseline(script))


@pytest.mark.parametrize(("script", "engine"), [*itertools.product(["ppo", "dpo"], ENGINES), *ONE_ENGINE.items()])
def test_two_processes(script, engine, baseline, world, tmp_path):
    start = launch if script == "ppo" else run
    result = start(script, tmp_path, world.flags(script, **TWO_BY_TWO), engine)
    assert result.args["world_size"] == 2
    assert result.args["zero_stage"] == {"ddp": None, "zero2": 2, "zero3": 3}[engine]
    assert_same_run(result, baseline(script))


@pytest.mark.parametrize("script", ["dpo", exhaustive("ppo")])
def test_joined_frozen_passes_under_zero3(script, baseline, world, tmp_path):
    flags = world.flags(script, frozen_batch_multiple=4, **TWO_BY_TWO)
    assert_same_run(run(script, tmp_path, flags, "zero3"), baseline(script))


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_dpos_adapters_are_switched_off_between_micro_batches(engine, baseline, world, tmp_path):
    sizes = dict(per_device_train_batch_size=1, gradient_accumulation_steps=4, frozen_batch_multiple=3)
    result = run("dpo", tmp_path, world.flags("dpo", lora_r=4, **sizes), engine)
    assert_same_run(result, baseline("dpo", lora_r=4))


@pytest.mark.parametrize("precompute", [False, True])
def test_dpos_reference_takes_a_batch_of_its_own(precompute, baseline, world, tmp_path):
    sizes = dict(per_device_train_batch_size=2, gradient_accumulation_steps=4, frozen_batch_multiple=3)
    flags = world.flags("dpo", precompute_ref_log_probs=precompute, eval_dataset_name=None, **sizes)
    flags |= dict(no_share_prompts=True)  # so a pair is two rows
    result = run("dpo", tmp_path, flags, before=PRINT_ROWS)
    frozen, trained = (re.findall(rf"{name} (\d+)", result.stdout) for name in ("FROZEN", "TRAINED"))
    assert frozen[:2] == ["6", "2"] and trained == ["2"] * 16
    assert_same_run(result, baseline("dpo", eval_dataset_name=None))


@pytest.mark.parametrize("script", [exhaustive("ppo"), "dpo", "reward_model"])
def test_lora_with_checkpointing_under_zero3(script, baseline, world, tmp_path):
    flags = world.flags(script, lora_r=4, gradient_checkpointing=True, **TWO_BY_TWO)
    assert_same_run(run(script, tmp_path, flags, "zero3"), baseline(script, lora_r=4))


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_lora_on_the_other_engines(engine, baseline, world, tmp_path):
    result = run("ppo", tmp_path, world.flags("ppo", lora_r=4, **TWO_BY_TWO), engine)
    assert_same_run(result, baseline("ppo", lora_r=4))


@pytest.mark.parametrize("lora_r", [0, 4])
def test_ddp_leaves_a_vision_tower_alone(lora_r, world, tmp_path):
    size = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    text = size | dict(vocab_size=64, num_key_value_heads=1, head_dim=16)
    config = Gemma3Config(
        text_config=text, vision_config=size | dict(image_size=8, patch_size=4), mm_tokens_per_image=4
    )
    start = save(tmp_path / "gemma", AutoModelForCausalLM.from_config(config))
    flags = world.flags("dpo", model_name_or_path=start, lora_r=lora_r, **TWO_BY_TWO)
    after, before = run("dpo", tmp_path / "out", flags, "ddp").weights, load_file(start / "model.safetensors")
    moved = [name for name in before if not torch.equal(after[name], before[name])]
    assert moved and all("language_model" in name for name in moved)


def test_zero3_with_a_new_critic_head(baseline, world, tmp_path):
    result = run("ppo", tmp_path, world.flags("ppo", reward_model_path=None, **TWO_BY_TWO), "zero3")
    assert_same_run(result, baseline("ppo", reward_model_path=None))


@pytest.mark.parametrize("named", [exhaustive(False), True])
def test_zero3_precomputes_the_reference(named, baseline, world, tmp_path):
    flags = world.flags("dpo", precompute_ref_log_probs=True, ref_model_name_or_path=named and world.policy)
    assert_same_run(run("dpo", tmp_path, flags | TWO_BY_TWO, "zero3"), baseline("dpo"))


def test_zero3_with_unequal_chunk_counts(baseline, world, tmp_path):
    script = edited("sft", tmp_path, ("\nLOGITS_PER_CHUNK = ", "\nLOGITS_PER_CHUNK = 200  # "))
    result = run(script, tmp_path / "out", world.flags("sft", **TWO_BY_TWO), "zero3")
    assert_same_run(result, baseline("sft"))


def test_one_rank_stops_at_once_and_the_other_never(world, tmp_path):
    model, tokenizer = make_model("llama"), make_tokenizer()
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    with torch.no_grad():  # a bigram model: "a" is followed by EOS, and "b" by "b"
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(len(tokenizer), 64))
        model.lm_head.weight.zero_()
        model.lm_head.weight[EOS, a] = model.lm_head.weight[b, b] = 10
    data = write_rows(tmp_path / "data.jsonl", [{"prompt": "aaa"}, {"prompt": "b"}])
    flags = dict(model_name_or_path=save(tmp_path / "model", model), dataset_name=data, reward_fn=world.vowels)
    flags |= dict(per_device_train_batch_size=1, gradient_accumulation_steps=1, total_episodes=4, response_length=13)
    result = run("ppo", tmp_path / "out", flags, "zero3")
    assert result.metric("train/completions/mean_length") == [7, 7]  # (1 + 13) / 2


@pytest.mark.parametrize("script", SCRIPTS)
def test_resume_after_sigkill_in_the_middle_of_a_save(script, baseline, world, tmp_path):
    flags = world.flags(script, save_steps=1, resume=True)
    killed = run(script, tmp_path, flags, before=KILL_WHILE_WRITING.format(call=3), check=False)
    assert killed.code == -9 and killed.lines()[-1]["step"] == 3
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    resumed = run(script, tmp_path, flags)
    assert "checkpoint-2" in resumed.stdout
    assert_same_run(resumed, baseline(script), tolerance=0)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize(("engine", "lora_r"), [("ddp", 4), ("zero2", 0), exhaustive("zero3", 0), ("zero3", 4)])
def test_resume_on_two_processes(engine, lora_r, baseline, world, tmp_path):
    flags = world.flags("ppo", save_steps=2, resume=True, lora_r=lora_r, **TWO_BY_TWO)
    assert run("ppo", tmp_path, flags, engine, before=KILL_AT_RENAME, check=False).code == -9
    resumed = run("ppo", tmp_path, flags, engine)
    assert "checkpoint-2" in resumed.stdout
    assert_same_run(resumed, baseline("ppo", lora_r=4) if lora_r else baseline("ppo"))


def test_resume_on_another_number_of_processes(baseline, world, tmp_path):
    flags = world.flags("ppo", save_steps=2, resume=True)
    assert run("ppo", tmp_path, flags, before=KILL_AT_RENAME, check=False).code == -9
    assert_same_run(run("ppo", tmp_path, flags | TWO_BY_TWO, "ddp"), baseline("ppo"))


def test_resume_stops_if_a_node_does_not_see_the_checkpoint(world, tmp_path):
    flags = world.flags("sft", save_steps=2, resume=True)
    assert run("sft", tmp_path / "0/out", flags, before=KILL_AT_RENAME, check=False).code == -9
    (tmp_path / "1").mkdir()
    own_disk = f"import os; os.chdir({str(tmp_path)!r} + '/' + os.environ['RANK'])"
    assert_refused(run("sft", "out", flags | TWO_BY_TWO, "ddp", before=own_disk, check=False), "share --output_dir")


def test_resume_before_the_first_checkpoint_starts_afresh(baseline, world, tmp_path):
    flags = world.flags("sft", save_steps=1, resume=True)
    assert run("sft", tmp_path, flags, before=KILL_WHILE_WRITING.format(call=1), check=False).code == -9
    assert_same_run(run("sft", tmp_path, flags), baseline("sft"), tolerance=0)


@pytest.mark.parametrize("fault", ["full disk", "ctrl-c"])
def test_a_full_disk_or_ctrl_c_leaves_the_last_checkpoint(fault, baseline, world, tmp_path):
    flags = world.flags("sft", save_steps=1, save_total_limit=1, resume=True)
    interrupt = KILL_WHILE_WRITING.format(call=2).replace(
        "os.kill(os.getpid(), signal.SIGKILL)", "raise KeyboardInterrupt"
    )
    broken = run("sft", tmp_path, flags, before=FILL_THE_DISK if fault == "full disk" else interrupt, check=False)
    if fault == "full disk":
        assert_refused(broken, "checkpoint-2", "disk full")
    resumed = run("sft", tmp_path, flags)
    assert "checkpoint-1" in resumed.stdout
    assert_same_run(resumed, baseline("sft"), tolerance=0)

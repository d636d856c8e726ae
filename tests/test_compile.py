"""--torch_compile makes the same run, with no graph break and a bounded number of compilations."""

import pytest
from architectures import saved
from helpers import assert_same_run, exhaustive, run, slow
from tiny import write_rows

# Tracing is what can break or repeat. Making kernels takes a minute a run, so one test does that and the others do not.
TRACE_ONLY = """
import torch
from torch._dynamo.backends.debugging import aot_eager
real = torch.compile
def traced(function, **options):
    def count(graph, inputs):
        print("COMPILED", "head" if function.__name__ == "finish" else "layer", flush=True)
        return aot_eager(graph, inputs)
    return real(function, backend=count, fullgraph=True, **options)
torch.compile = traced
"""


def compare(script, folder, flags, engine=None, before=TRACE_ONLY):
    compiled = run(script, folder / "compiled", flags | dict(torch_compile=True), engine, before=before)
    assert_same_run(compiled, run(script, folder / "eager", flags, engine))
    return counts(compiled)


def counts(result):
    return {part: result.stdout.count(f"COMPILED {part}") for part in ("head", "layer")}


@pytest.mark.slow
def test_real_kernels(world, tmp_path):
    compare("dpo", tmp_path, world.flags("dpo"), before=None)


@pytest.mark.parametrize("name", ["gpt_neox", slow("qwen3"), slow("gemma2"), slow("qwen3_moe")])
def test_architectures(name, world, tmp_path):
    flags = world.flags("grpo", model_name_or_path=saved(name, tmp_path / "policy")[1], total_episodes=32)
    found = compare("grpo", tmp_path, flags)
    assert found["head"] and found["layer"]


@pytest.mark.parametrize("script", ["sft", "reward_model", exhaustive("rloo"), exhaustive("online_dpo")])
def test_the_other_scripts(script, world, tmp_path):
    found = compare(script, tmp_path, world.flags(script))
    assert 0 < found["layer"] <= 3 and found["head"] <= 6 and bool(found["head"]) == (script != "reward_model")


@pytest.mark.slow
def test_adapters_and_checkpointing(world, tmp_path):
    assert compare("dpo", tmp_path, world.flags("dpo", lora_r=4, gradient_checkpointing=True))["layer"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero2", exhaustive("zero3")])
def test_engines(engine, world, tmp_path):
    found = compare("ppo", tmp_path, world.flags("ppo", per_device_train_batch_size=4, total_episodes=32), engine)
    assert found["head"] and bool(found["layer"]) == (engine != "zero3")


def test_many_lengths_compile_a_few_times(world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "e" * length} for length in range(1, 240, 8)])
    flags = world.flags("grpo", dataset_name=data, eval_dataset_name=None, num_mini_batches=1, num_ppo_epochs=1)
    flags |= dict(per_device_train_batch_size=4, total_episodes=120, torch_compile=True)
    found = counts(run("grpo", tmp_path / "out", flags, before=TRACE_ONLY))
    assert 0 < found["head"] <= 3 and 0 < found["layer"] <= 5

"""The online scripts with a real vLLM. Its log-probabilities must follow the trainer's through large updates."""

import pytest
from helpers import need, run
from tiny import make_model, save

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("script", "engine", "lora_r"),
    [
        ("ppo", None, 0),
        ("ppo", "ddp", 0),
        ("ppo", "zero3", 0),
        ("ppo", None, 4),
        ("rloo", "zero3", 4),
        ("online_dpo", "ddp", 4),
    ],
)
def test_vllm_samples_from_the_current_weights(script, engine, lora_r, world, tmp_path):
    need("vllm")
    flags = world.flags(script, use_vllm=True, lora_r=lora_r, temperature=0.6, learning_rate=0.02, adam_epsilon=1e-8)
    if not engine and not lora_r:  # the recipes' Pythia, whose head has another name in its checkpoints
        flags |= dict(model_name_or_path=save(tmp_path / "pythia", make_model("gpt_neox")))
    flags |= dict(vllm_gpu_memory_utilization=0.1, per_device_train_batch_size=4 if engine else 8)
    result = run(script, tmp_path / "out", flags, engine, env={"VLLM_CPU_KVCACHE_SPACE": "1"})
    assert result.args["world_size"] == (2 if engine else 1)
    gaps = result.metric("train/vllm/logprob_gap")
    assert len(gaps) == 4 and max(gaps + result.metric("eval/vllm/logprob_gap")) < 1e-3
    assert result.metric("train/objective/kl")[-1] > 1  # so stale weights would have shown

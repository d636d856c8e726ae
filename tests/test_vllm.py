"""The online scripts with a real vLLM. Its log-probabilities must follow the trainer's through large updates."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import need, plain_logprobs, run
from tiny import make_model, save
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.vllm
SMALL_CACHE = {"VLLM_CPU_KVCACHE_SPACE": "1"}
COUNTING_GAME = """
class Counting:
    def __init__(self, **columns):
        self.steps = 0

    async def step(self, completion):
        self.steps += 1
        return "!", self.steps, self.steps == 3  # the policy has no token for "!"
"""
SERVE_ADAPTER = """
import json, sys, vllm
from vllm.lora.request import LoRARequest
options = dict(dtype="bfloat16", enforce_eager=True, max_model_len=64, gpu_memory_utilization=0.1)
llm = vllm.LLM(sys.argv[1], enable_lora=True, **options)
settings = vllm.SamplingParams(max_tokens=6, logprobs=0, temperature=0, ignore_eos=True)
adapter = LoRARequest("ours", 1, sys.argv[2])
[request] = llm.generate([{"prompt_token_ids": [9, 10, 11]}], settings, lora_request=adapter)
[output] = request.outputs
with open(sys.argv[3], "w") as file:
    json.dump([output.token_ids, [top[i].logprob for i, top in zip(output.token_ids, output.logprobs)]], file)
"""


@pytest.mark.parametrize(
    ("script", "engine", "lora_r"),
    [
        ("ppo", None, 0),
        ("ppo", "ddp", 0),
        ("ppo", "zero3", 0),
        ("ppo", None, 4),
        ("rloo", "zero3", 4),
        ("online_dpo", "ddp", 4),
        ("grpo", "zero2", 0),
    ],
)
def test_vllm_samples_from_the_current_weights(script, engine, lora_r, world, tmp_path):
    need("vllm")
    flags = world.flags(script, use_vllm=True, lora_r=lora_r, temperature=0.6, learning_rate=0.02, adam_epsilon=1e-8)
    if not engine and not lora_r:  # the recipes' Pythia, whose head has another name in its checkpoints
        flags |= dict(model_name_or_path=save(tmp_path / "pythia", make_model("gpt_neox")))
    flags |= dict(vllm_gpu_memory_utilization=0.1, per_device_train_batch_size=4 if engine else 8)
    result = run(script, tmp_path / "out", flags, engine, env=SMALL_CACHE)
    assert result.args["world_size"] == (2 if engine else 1)
    gaps = result.metric("train/vllm/logprob_gap")
    assert len(gaps) == 4 and max(gaps + result.metric("eval/vllm/logprob_gap")) < 1e-3
    assert result.metric("train/objective/kl")[-1] > 1  # so stale weights would have shown


@pytest.mark.parametrize(("script", "changes"), [("ppo", {}), ("grpo", dict(num_generations=16))])
def test_the_importance_weight_is_truncated_and_stop_strings_act(script, changes, world, tmp_path):
    """In fp32 the weights are all but 1. So a cap of 1/2 halves the policy's gradient, and the default leaves it."""
    need("vllm")
    flags = world.flags(script, use_vllm=True, vllm_gpu_memory_utilization=0.1, eval_dataset_name=None, **changes)
    flags |= dict(total_episodes=1, num_mini_batches=1, num_ppo_epochs=1, gradient_accumulation_steps=4)
    flags |= dict(stop_strings=list("aeiou"), log_completions=True, missing_eos_penalty=100)
    flags |= dict(vf_coef=0) if script == "ppo" else {}
    whole, half = (
        run(script, tmp_path / str(cap), flags | dict(vllm_importance_sampling_cap=cap), env=SMALL_CACHE)
        for cap in (None, 0.5)
    )
    assert half.metric("train/grad_norm")[0] == pytest.approx(whole.metric("train/grad_norm")[0] / 2, rel=1e-3)
    stopped = [line for line in whole.lines("completions/step-1.jsonl") if line["rewards/vowels"]]
    assert whole.args["vllm_importance_sampling_cap"] == 2
    assert stopped and all(
        x["completion"][-1] in "aeiou" and x["rewards/vowels"] == 1 and x["score"] > -50 for x in stopped
    )


def test_weights_that_do_not_arrive_stop_the_run(world, tmp_path):
    need("vllm")
    flags = world.flags("rloo", use_vllm=True, vllm_gpu_memory_utilization=0.1, learning_rate=0.02, adam_epsilon=1e-8)
    lose_weights = "import vllm; vllm.LLM.collective_rpc = lambda *_, **__: None"
    result = run("rloo", tmp_path, flags, env=SMALL_CACHE, before=lose_weights, check=False)
    assert result.code == 1 and "error: vLLM is off by" in result.stderr
    assert len(result.metric("train/loss")) == 1


def test_several_turns_on_two_processes(world, tmp_path):
    """The gap stays 0 only if vLLM continues the very ids that are trained. Episodes differ in their turns."""
    need("vllm")
    (tmp_path / "game.py").write_text("def reply(prompt, completion, **_): return 'x?' if len(prompt) % 2 else None")
    flags = world.flags("grpo", use_vllm=True, vllm_gpu_memory_utilization=0.1, per_device_train_batch_size=4)
    flags |= dict(
        env_fn=f"{tmp_path}/game.py:reply", stop_strings=list("aeiou"), response_length=30, eval_temperature=0
    )
    result = run("grpo", tmp_path / "out", flags, "ddp", env=SMALL_CACHE)
    assert 1.5 < max(result.metric("train/completions/mean_turns")) < 4
    assert 0 < max(result.metric("train/vllm/logprob_gap")) < 1e-3


def test_a_class_with_state_pays_the_only_reward(world, tmp_path):
    """A game's nth step pays n, so the score shows that one object saw all the turns of one episode."""
    need("vllm")
    (tmp_path / "game.py").write_text(COUNTING_GAME)
    flags = world.flags("grpo", use_vllm=True, vllm_gpu_memory_utilization=0.1, per_device_train_batch_size=4)
    flags |= dict(reward_model_path=None, reward_fn=None, missing_eos_penalty=None, log_completions=True)
    flags |= dict(env_fn=f"{tmp_path}/game.py:Counting", stop_strings=list("aeiou"), response_length=16)
    result = run("grpo", tmp_path / "out", flags, "ddp", env=SMALL_CACHE)
    games = {(line["completion"].count("!"), line["score"]) for line in result.lines("completions/step-1.jsonl")}
    assert {(2, 3), (3, 6)} <= games <= {(0, 0), (1, 1), (2, 3), (3, 6)}
    assert min(result.metric("train/grad_norm")) > 0
    assert 0 < max(result.metric("train/vllm/logprob_gap")) < 1e-3


def test_vllm_serves_an_adapter(world, tmp_path, monkeypatch):
    need("vllm")
    folder = run("sft", tmp_path / "out", world.flags("sft", lora_r=8, learning_rate=0.01)).folder
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    subprocess.run(
        [sys.executable, "-c", SERVE_ADAPTER, world.policy, folder / "adapter", tmp_path / "served"], check=True
    )
    ids, logprobs = json.loads((tmp_path / "served").read_text())
    tuned, base = (
        plain_logprobs(AutoModelForCausalLM.from_pretrained(f), [9, 10, 11], ids) for f in (folder, world.policy)
    )
    assert (torch.tensor(logprobs) - tuned).abs().max() < 0.15 and (tuned - base).abs().max() > 1  # it runs in bf16

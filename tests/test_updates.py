"""What an update must not depend on, where DPO's reference comes from, and the first step of a run."""

import json
import shutil

import pytest
import torch
from helpers import ONLINE, ROOT, SCRIPTS, assert_refused, assert_same_run, plain_logprobs, run
from run_support import signal_in_update
from tiny import CHATML, END, EOS, LETTERS, make_model, make_tokenizer, save, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

encode = make_tokenizer().encode


@torch.no_grad()
def write_with_ref_logps(path, rows, model):
    def logp(row, side):
        return plain_logprobs(model, encode(row["prompt"]), encode(row[side]) + [EOS]).sum().item()

    return write_rows(path, [row | {f"ref_{s}_logps": logp(row, s) for s in ("chosen", "rejected")} for row in rows])


@pytest.mark.parametrize("lora_r", [0, 4])
def test_dpo_reference_sources_give_one_run(lora_r, world, tmp_path):
    flags = world.flags("dpo", max_steps=6, lora_r=lora_r)  # two shuffled epochs
    data = write_with_ref_logps(tmp_path / "rows.jsonl", world.rows, AutoModelForCausalLM.from_pretrained(world.policy))
    on_the_fly = run("dpo", tmp_path / "fly", flags)
    precomputed = run("dpo", tmp_path / "pre", flags | dict(precompute_ref_log_probs=True))
    columns = run("dpo", tmp_path / "columns", flags | dict(dataset_name=data))
    assert "reference: precomputed" in precomputed.stdout and "reference: columns" in columns.stdout
    assert_same_run(precomputed, on_the_fly)
    assert_same_run(columns, on_the_fly)
    assert on_the_fly.metric("eval/rewards/chosen")[0] == pytest.approx(0, abs=1e-6)
    assert on_the_fly.metric("eval/rewards/margins")[-1] > 0.01
    assert set(on_the_fly.lines("samples.jsonl")[0]) == {"step", "prompt", "completion", "reference"}


def test_precomputed_values_serve_a_resume_and_other_runs(world, tmp_path):
    flags = world.flags("dpo", eval_dataset_name=None, resume=True)
    expected, folder = run("dpo", tmp_path / "fly", flags), tmp_path / "pre"
    stored = flags | dict(precompute_ref_log_probs=True)
    assert run("dpo", folder, stored, before=signal_in_update(folder, 2, "SIGTERM"), check=False).code == 1
    [path] = folder.glob("converted/reference-*.jsonl")
    resumed = run("dpo", folder, stored)
    assert f"read from {path}" in resumed.stdout and "wrote" not in resumed.stdout
    assert_same_run(resumed, expected)
    swept = run("dpo", tmp_path / "swept", flags | dict(dataset_name=path))
    assert "reference: columns" in swept.stdout
    assert_same_run(swept, expected)

    shutil.copytree(folder / "converted", tmp_path / "other/converted")
    other = stored | dict(ref_model_name_or_path=save(tmp_path / "model", make_model(seed=5)))
    assert "reference: wrote" in run("dpo", tmp_path / "other", other).stdout


def test_ref_logps_of_another_model_stop_the_run_unless_they_are_meant(world, tmp_path):
    other = make_model(seed=5)
    flags = world.flags("dpo", eval_dataset_name=None)
    columns = flags | dict(dataset_name=write_with_ref_logps(tmp_path / "rows.jsonl", world.rows, other))
    assert_refused(run("dpo", tmp_path / "stopped", columns, check=False), "ref_chosen_logps", "--trust_ref_logps")
    meant = run("dpo", tmp_path / "meant", columns | dict(trust_ref_logps=True))
    named = run("dpo", tmp_path / "named", flags | dict(ref_model_name_or_path=save(tmp_path / "other", other)))
    assert_same_run(meant, named)


@pytest.mark.parametrize("script", ONLINE)
def test_in_bf16_the_first_step_has_ratio_one_and_kl_zero(script, world, tmp_path):
    """By default RLOO and GRPO take no other step, in which rounding could push a ratio outside the clip."""
    model = make_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, initializer_range=0.02)
    flags = dict(model_name_or_path=save(tmp_path / "gpt2", model), response_length=50, total_episodes=1, bf16=True)
    flags |= dict(eval_dataset_name=None, num_mini_batches=None, num_ppo_epochs=1 if script == "ppo" else None)
    [line] = run(script, tmp_path / "out", world.flags(script, **flags)).lines()
    assert line["train/objective/kl"] == pytest.approx(0, abs=0.05)
    if script != "online_dpo":
        assert (line["train/val/ratio"], line["train/policy/clipfrac_avg"]) == (1, 0)


@pytest.mark.parametrize("script", ["ppo", "sft"])
def test_the_checkpoints_generation_config_does_not_leak_in(script, world, tmp_path):
    folder = shutil.copytree(world.policy, tmp_path / "policy")
    settings = dict(eos_token_id=world.stop_ids, top_k=1, repetition_penalty=5.0, suppress_tokens=list(range(5, 30)))
    (folder / "generation_config.json").write_text(json.dumps(settings))
    flags = world.flags(script, **dict(total_episodes=1) if script == "ppo" else {})
    leaky = run(script, tmp_path / "leaky", flags | dict(model_name_or_path=folder))
    assert_same_run(leaky, run(script, tmp_path / "plain", flags), tolerance=0)


def test_a_checkpoint_that_asks_for_router_logits_gives_the_same_run(world, tmp_path):
    results = []
    for asks in (False, True):
        model = make_model("mixtral", num_key_value_heads=1, num_local_experts=4, output_router_logits=asks)
        flags = dict(model_name_or_path=save(tmp_path / f"moe-{asks}", model), total_episodes=1, eval_dataset_name=None)
        results.append(run("rloo", tmp_path / str(asks), world.flags("rloo", **flags)))
    assert_same_run(*results)


@pytest.mark.parametrize("script", ["ppo", "rloo", "grpo"])
def test_without_a_kl_the_reference_can_go(script, world, tmp_path):
    count = "import transformers as t; load = t.AutoModelForCausalLM.from_pretrained\n"
    count += "t.AutoModelForCausalLM.from_pretrained = lambda *a, **k: print('LOADING') or load(*a, **k)"
    flags = world.flags(script, kl_coef=0, eval_dataset_name=None, total_episodes=32)
    free = run(script, tmp_path / "free", flags | dict(reference_free=script != "grpo"), before=count)
    assert free.stdout.count("LOADING") == 1 and not free.metric("train/objective/kl")
    if script != "grpo":
        torch.testing.assert_close(free.weights, run(script, tmp_path / "kept", flags).weights, rtol=0, atol=0)


def test_frozen_passes_take_a_batch_of_their_own(world, tmp_path):
    flags = dict(per_device_train_batch_size=2, gradient_accumulation_steps=4, total_episodes=16)
    flags = world.flags("ppo", **flags, eval_dataset_name=None)
    watch = """
import torch
def record(module, inputs):
    if isinstance(module, torch.nn.Embedding) and not module.weight.requires_grad and len(inputs[0]) > 1:
        print("FROZEN", len(inputs[0]))
torch.nn.modules.module.register_module_forward_pre_hook(record)
"""
    joined = run("ppo", tmp_path / "joined", flags | dict(frozen_batch_multiple=4), before=watch)
    assert [line for line in joined.stdout.splitlines() if "FROZEN" in line] == ["FROZEN 8"] * 4
    assert_same_run(joined, run("ppo", tmp_path / "apart", flags))


@pytest.mark.parametrize("script", SCRIPTS)
def test_chat_rows(script, world, tmp_path):
    """UltraFeedback's layout, with a template whose end marker is no declared EOS."""
    policy = save(tmp_path / "policy", make_model("llama"), make_tokenizer(template=CHATML))
    scorer = save(tmp_path / "rm", make_model("llama", reward=True), make_tokenizer(LETTERS[::-1], template=CHATML))
    row = {"prompt": "efg"}
    for side, answer in (("chosen", "ab"), ("rejected", "cdcd")):
        row[side] = [{"role": "user", "content": "efg"}, {"role": "assistant", "content": answer}]
    data = write_rows(tmp_path / "chat.jsonl", [row])
    flags = world.flags(script, model_name_or_path=policy, dataset_name=data, eval_dataset_name=data)
    if script in ONLINE:
        flags |= dict(reward_model_path=scorer, reward_fn=f"{ROOT}/examples/rewards.py:twenty_words", total_episodes=1)
    result = run(script, tmp_path / "out", flags)
    assert AutoTokenizer.from_pretrained(result.folder).chat_template == CHATML
    # The template adds 19 tokens to a prompt, a marker to an answer, and a newline that only a reward model reads.
    answer = {"sft": 2 + 1, "dpo": 4 + 1, "reward_model": 4 + 2}.get(script, 0)
    assert f"max {3 + 19 + answer};" in result.stdout
    if script != "reward_model":
        assert GenerationConfig.from_pretrained(result.folder).eos_token_id == [EOS, END]

"""The fast path equals a plain forward of one sequence at a time, on every kind of architecture."""

import json

import pytest
import torch
from architectures import MODELS, NO_CLASSIFIER, SHARING, STOP_IDS, saved
from helpers import edited, plain_logprobs, run
from tiny import EOS, make_tokenizer, write_rows
from transformers import AutoModelForCausalLM

PROMPTS = ["efgh" * 10 + "e", "hgfe" * 5, "fg", "h"]
ONE_STEP = dict(gradient_accumulation_steps=1, learning_rate=1, adam_epsilon=1, weight_decay=0, max_grad_norm=0)
SMALL_CHUNKS = ("\nLOGITS_PER_CHUNK = ", "\nLOGITS_PER_CHUNK = 1000  # ")
RECORD = """
import json, pathlib
def record(prompts, completion_ids, **_):
    with pathlib.Path(__file__).with_suffix(".jsonl").open("a") as file:
        print(json.dumps(list(zip(prompts, completion_ids))), file=file)
    return [sum(ids) % 5 for ids in completion_ids]
"""
DOUBLE_THE_LOGITS = """
import transformers
forward = transformers.GPTNeoXForCausalLM.forward
def doubled(*args, **options):
    output = forward(*args, **options)
    output.logits = output.logits * 2
    return output
transformers.GPTNeoXForCausalLM.forward = doubled
"""
encode = make_tokenizer().encode


def assert_took_one_step(result, model, loss):
    """With a learning rate and an epsilon of 1, Adam's first step is g / (|g| + 1)."""
    loss.backward()
    moved = dict(AutoModelForCausalLM.from_pretrained(result.folder).named_parameters())
    largest = max(parameter.grad.abs().max().item() for parameter in model.parameters())
    assert largest > 1e-3
    for name, parameter in model.named_parameters():
        step = parameter.grad / (parameter.grad.abs() + 1)
        torch.testing.assert_close(parameter - moved[name], step, rtol=1e-3, atol=2e-4 * largest, msg=name)


@torch.no_grad()
def greedy(model, prompt):
    response = []
    while len(response) < 9 and not set(response) & set(STOP_IDS):
        response.append(model(torch.tensor([prompt + response]), use_cache=False).logits[0, -1].argmax().item())
    return response


@torch.no_grad()
def plain_score(model, prompt, response):
    return model(torch.tensor([prompt + response])).logits.item()


@pytest.mark.parametrize("name", MODELS)
def test_samples_scores_and_gradients(name, tmp_path):
    """Prompts of 1 and 41 tokens lie side by side, and responses hold the ids of padding and EOS."""
    model, policy = saved(name, tmp_path / "policy")
    judge, judge_folder = (None, None) if name in NO_CLASSIFIER else saved(name, tmp_path / "judge", reward=True)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    (tmp_path / "record.py").write_text(RECORD)
    flags = dict(model_name_or_path=policy, reward_model_path=judge_folder, reward_fn=f"{tmp_path}/record.py:record")
    flags |= dict(dataset_name=data, eval_dataset_name=data, eval_temperature=0, missing_eos_penalty=0)
    flags |= dict(loss_type="dr_grpo", num_generations=3, temperature=0.7, response_length=9, total_episodes=12)
    script = edited("grpo", tmp_path, SMALL_CHUNKS)
    result = run(script, tmp_path / "out", flags | ONE_STEP | dict(per_device_train_batch_size=12))
    assert ("one response a row" not in result.stdout) == (name in SHARING) and "own head" not in result.stdout

    evaluated, trained, _ = map(json.loads, (tmp_path / "record.jsonl").read_text().splitlines())
    assert {(prompt, *ids) for prompt, ids in evaluated} == {(p, *greedy(model, encode(p))) for p in PROMPTS}
    assert len({len(ids) for _, ids in trained}) > 2
    loss = 0
    for prompt in PROMPTS:
        responses = [ids for each, ids in trained if each == prompt]
        scores = torch.tensor(
            [sum(ids) % 5 + (plain_score(judge, encode(prompt), ids) if judge else 0.0) for ids in responses]
        )
        logps = torch.stack([plain_logprobs(model, encode(prompt), ids, 0.7).sum() for ids in responses])
        loss -= (scores - scores.mean()) @ logps / (12 * 9)
    assert_took_one_step(result, model, loss)


def offline_step(script, model, folder, tmp_path, before=None):
    rows = [
        dict(prompt=p, completion="ij" * i, chosen="ij" * i, rejected="c" * (9 - i)) for i, p in enumerate(PROMPTS, 1)
    ]
    flags = dict(model_name_or_path=folder, dataset_name=write_rows(tmp_path / "rows.jsonl", rows), max_steps=1)
    flags |= ONE_STEP | dict(per_device_train_batch_size=4)
    result = run(edited(script, tmp_path, SMALL_CHUNKS), tmp_path / "out", flags, before=before)
    chosen, rejected = (
        torch.cat([plain_logprobs(model, encode(row["prompt"]), encode(row[side]) + [EOS]) for row in rows])
        for side in ("chosen", "rejected")
    )
    # At the start, the slope of DPO's loss is -β/2.
    loss = -chosen.mean() if script == "sft" else -0.05 / 2 * (chosen.sum() - rejected.sum()) / 4
    assert_took_one_step(result, model, loss)
    return result


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gemma2 long window", "gemma4_text", "cohere", "lfm2", "mamba"])
@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_the_offline_gradients(script, name, tmp_path):
    assert "own head" not in offline_step(script, *saved(name, tmp_path / "policy"), tmp_path).stdout


def test_an_unknown_head_takes_the_plain_path(tmp_path):
    model, folder = saved("gpt_neox", tmp_path / "policy")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    assert "plain path (its own head)" in offline_step("dpo", model, folder, tmp_path, DOUBLE_THE_LOGITS).stdout


def test_the_numeric_check_finds_what_a_config_does_not_tell(tmp_path):
    ignore_positions = """
import transformers
forward = transformers.GPT2Model.forward
transformers.GPT2Model.forward = lambda *args, position_ids=None, **options: forward(*args, **options)
"""
    result = offline_step("dpo", *saved("gpt2", tmp_path / "policy"), tmp_path, ignore_positions)
    assert "plain path (one response a row)" in result.stdout


@pytest.mark.parametrize("name", ["gpt_neo", "mistral"])
def test_a_window_must_hold_the_whole_row(name, tmp_path):
    """It holds the start-up check's row and each sequence, but not the longest prompt with both its answers."""
    window = {"window_size" if name == "gpt_neo" else "sliding_window": 50}
    assert "plain path" not in offline_step("dpo", *saved(name, tmp_path / "policy", **window), tmp_path).stdout


@pytest.mark.slow
def test_rounding_does_not_push_a_pretrained_pythia_off_the_fast_path(world, tmp_path):
    flags = world.flags("dpo", model_name_or_path="EleutherAI/pythia-14m", max_steps=1, eval_dataset_name=None)
    assert "plain path" not in run("dpo", tmp_path, flags).stdout

"""With five tokens and responses of at most three, π* ∝ π_ref·exp(r/β) can be enumerated. Training must reach it."""

import itertools
import random

import pytest
import torch
from helpers import plain_logprobs, run
from tiny import make_model, make_tokenizer, save, write_rows
from transformers import AutoModelForCausalLM

BETA, LETTERS = 0.5, "abcd"
REWARD = """
def reward(completions, **columns):
    return [0.6 * text.count("a") - 0.5 * text.count("b") + 0.8 * ("cd" in text) for text in completions]
"""
TEXTS = ["".join(letters) for n in range(4) for letters in itertools.product(LETTERS, repeat=n)]
exec(REWARD, NAMES := {})
REWARDS = torch.tensor(NAMES["reward"](TEXTS))


@torch.no_grad()
def distribution(folder, texts=TEXTS, eos_after=2, temperature=1.0):
    """Log-probabilities of all responses. EOS is id 0, and a response of three letters has no room for it."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    responses = [[1 + LETTERS.index(c) for c in text] + [0] * (len(text) <= eos_after) for text in texts]
    return torch.stack([plain_logprobs(model, [1], response, temperature).sum() for response in responses])


def kl(p, q):
    return float((p.exp() * (p - q)).sum())


@pytest.fixture
def start(tmp_path):
    model = make_model("llama", vocab_size=5, initializer_range=0.05, bos_token_id=None, eos_token_id=0)
    return save(tmp_path / "start", model, make_tokenizer(LETTERS, special=["<eos>"]))


@pytest.mark.parametrize(("script", "temperature"), [("ppo", 1.0), ("rloo", 0.7)])
def test_online_scripts_reach_the_optimum(script, temperature, start, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    flags = dict(model_name_or_path=start, dataset_name=write_rows(tmp_path / "data.jsonl", [{"prompt": "a"}]))
    flags |= dict(reward_fn=f"{tmp_path}/reward.py:reward", response_length=3, temperature=temperature, kl_coef=BETA)
    flags |= dict(per_device_train_batch_size=64, gradient_accumulation_steps=1, total_episodes=64 * 200)
    flags |= dict(learning_rate=2e-3, num_ppo_epochs=1, num_mini_batches=1)
    flags |= dict(rloo_k=4) if script == "rloo" else dict(vf_coef=1)
    trained = distribution(run(script, tmp_path / "out", flags).folder, temperature=temperature)
    reference = distribution(start, temperature=temperature)
    optimum = (reference + REWARDS / BETA).log_softmax(0)
    assert trained.exp().sum() == pytest.approx(1, abs=1e-5)
    print(f"KL from the optimum: {kl(reference, optimum):.4f} -> {kl(trained, optimum):.4f}")
    assert kl(trained, optimum) < 0.05 * kl(reference, optimum)


def test_dpo_reaches_the_optimum_from_bradley_terry_labels(start, tmp_path):
    """Pairs say nothing of responses that never occur, so both sides are taken over those that can."""
    texts, rewards, rng, rows = TEXTS[1:], REWARDS[1:], random.Random(0), []
    reference = distribution(start, texts, eos_after=3).log_softmax(0)
    optimum = (reference + rewards / BETA).log_softmax(0)
    for _ in range(12_800):
        i, j = rng.choices(range(len(texts)), reference.exp().tolist(), k=2)
        i, j = (i, j) if rng.random() < torch.sigmoid(rewards[i] - rewards[j]) else (j, i)
        rows.append({"prompt": "a", "chosen": texts[i], "rejected": texts[j]})
    flags = dict(model_name_or_path=start, dataset_name=write_rows(tmp_path / "data.jsonl", rows), beta=BETA)
    flags |= dict(per_device_train_batch_size=128, gradient_accumulation_steps=1, learning_rate=3e-3, max_steps=200)
    trained = distribution(run("dpo", tmp_path / "out", flags).folder, texts, eos_after=3).log_softmax(0)
    print(f"KL from the optimum: {kl(reference, optimum):.4f} -> {kl(trained, optimum):.4f}")
    assert kl(trained, optimum) < 0.05 * kl(reference, optimum)

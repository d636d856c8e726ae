"""Sampling, log-probabilities and the classifier. They share no code with the scripts whose results they measure."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH_SIZE = 128

transformers.logging.disable_progress_bar()


@dataclass
class Sample:
    prompt_ids: list[int]
    ids: list[int]
    """The response, with its stop token if it reached one."""
    logprob: float = 0.0


def load(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def equal_length_batches(rows: list[list[int]], size: int) -> Iterator[list[int]]:
    """Indices of at most `size` rows of one length, so that nothing is padded or masked."""
    for length in sorted({len(row) for row in rows}):
        indices = [i for i, row in enumerate(rows) if len(row) == length]
        yield from (indices[start : start + size] for start in range(0, len(indices), size))


@torch.inference_mode()
def sample(
    model: Any, prompts: list[list[int]], k: int, length: int, temperature: float, stop_ids: set[int], seed: int
) -> list[Sample]:
    """k responses to each prompt, in order. Models given one seed get the same random numbers."""
    samples = [Sample(prompt, []) for prompt in prompts for _ in range(k)]
    uniforms = torch.rand(len(samples), length, generator=torch.Generator().manual_seed(seed))
    for batch in equal_length_batches(prompts, max(1, BATCH_SIZE // k)):
        cache = transformers.DynamicCache()  # passed by position: its keyword differs between releases
        logits = model(torch.tensor([prompts[i] for i in batch]), cache, use_cache=True, logits_to_keep=1).logits
        logits = logits[:, -1].repeat_interleave(k, 0)
        cache.batch_repeat_interleave(k)
        rows = torch.tensor([i * k + j for i in batch for j in range(k)])
        for step in range(length):
            probs = (logits / temperature).softmax(-1)  # [rows, vocabulary]
            cdf = probs.cumsum(-1)
            tokens = torch.searchsorted(cdf, uniforms[rows, step, None] * cdf[:, -1:])  # [rows, 1]
            for row, token, logprob in zip(rows, tokens, probs.gather(1, tokens).log(), strict=True):
                samples[row].ids.append(int(token))
                samples[row].logprob += float(logprob)
            going = torch.tensor([int(token) not in stop_ids for token in tokens])
            if step + 1 == length or not going.any():
                break
            rows = rows[going]
            cache.batch_select_indices(going)
            logits = model(tokens[going], cache, use_cache=True).logits[:, -1]
    return samples


@torch.inference_mode()
def logprobs(model: Any, samples: list[Sample], temperature: float) -> list[float]:
    """The log-probability of each response under `model`."""
    rows = [each.prompt_ids + each.ids for each in samples]
    totals = [0.0] * len(rows)
    for batch in equal_length_batches(rows, BATCH_SIZE):
        ids = torch.tensor([rows[i] for i in batch])
        keep = max(len(samples[i].ids) for i in batch)
        logits = model(ids[:, :-1], logits_to_keep=keep).logits / temperature
        per_token = logits.log_softmax(-1).gather(2, ids[:, -keep:, None])  # [batch, keep, 1]
        for i, values in zip(batch, per_token, strict=True):
            totals[i] = float(values[-len(samples[i].ids) :].sum())
    return totals


@functools.cache
def classifier() -> tuple[Any, Any]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    return model, transformers.AutoTokenizer.from_pretrained(CLASSIFIER)


@torch.inference_mode()
def p_positive(texts: list[str]) -> list[float]:
    """The SST-2 classifier's probability that each text is positive."""
    model, tokenizer = classifier()
    rows = tokenizer(texts).input_ids
    scores: dict[int, float] = {}
    for batch in equal_length_batches(rows, BATCH_SIZE):
        probs = model(torch.tensor([rows[i] for i in batch])).logits.softmax(-1)
        scores.update(zip(batch, probs[:, model.config.label2id["POSITIVE"]].tolist(), strict=True))
    return [scores[i] for i in range(len(rows))]


def reward(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
    """The frontier's `--reward_fn`. Like the demo's reward model, it puts praise and blame 10 apart."""
    return [10 * p for p in p_positive([a + b for a, b in zip(prompts, completions, strict=True)])]

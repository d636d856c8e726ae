"""The SST-2 classifier, which labels the demo's pairs and judges its models."""

import functools
from typing import Any

import transformers

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@functools.cache
def classifier() -> Any:
    return transformers.pipeline("text-classification", CLASSIFIER, top_k=None, batch_size=128, device="cpu")


def p_positive(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
    """The probability that each whole sentence is positive."""
    verdicts = classifier()([prompt + text for prompt, text in zip(prompts, completions, strict=True)])
    return [each["score"] for labels in verdicts for each in labels if each["label"] == "POSITIVE"]


def reward(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
    """The frontier's `--reward_fn`. Like the demo's reward model, it puts praise and blame 10 apart."""
    return [10 * p for p in p_positive(prompts, completions)]

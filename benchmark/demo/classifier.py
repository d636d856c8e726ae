"""The SST-2 classifier, which labels the demo's pairs and judges its models."""

import functools

import transformers

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@functools.cache
def classifier() -> transformers.Pipeline:
    return transformers.pipeline("text-classification", CLASSIFIER, top_k=None, batch_size=128, device="cpu")


def p_positive(prompts: list[str], completions: list[str], **columns: object) -> list[float]:
    """The probability that each whole sentence is positive."""
    sentences = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    probabilities = []
    for verdicts in classifier()(sentences):
        by_label = {verdict["label"]: verdict["score"] for verdict in verdicts}
        probabilities.append(by_label["POSITIVE"])
    return probabilities


def reward(prompts: list[str], completions: list[str], **columns: object) -> list[float]:
    """The frontier's `--reward_fn`. Like the demo's reward model, it puts praise and blame 10 apart."""
    return [10 * p for p in p_positive(prompts, completions)]

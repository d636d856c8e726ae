"""The two rewards of gsm8k.sh. A row's `marker` is what must come before the final answer."""

import re

from examples.rewards import exact_answer

Chat = list[dict[str, str]]
NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"


def whole_turn(prompt: Chat, completion: Chat) -> str:
    """A prompt may hold the start of the assistant's turn."""
    opening = prompt[-1]["content"] if prompt[-1]["role"] == "assistant" else ""
    return opening + completion[0]["content"]


def accuracy(
    prompts: list[Chat], completions: list[Chat], answer: list[str], marker: list[str], **columns: object
) -> list[float | None]:
    """1 if the answer after the marker is right, or with no marker the final answer. The form does not count."""
    texts = []
    for prompt, completion, row_marker in zip(prompts, completions, marker, strict=True):
        turn = whole_turn(prompt, completion)
        _, found, ending = turn.partition(row_marker)
        texts.append(f"#### {ending}" if found else turn)
    return exact_answer(texts, answer)


def form(prompts: list[Chat], completions: list[Chat], marker: list[str], **columns: object) -> list[float]:
    """1 if one number follows the marker, and nothing else. Its value does not count."""
    scores = []
    for prompt, completion, row_marker in zip(prompts, completions, marker, strict=True):
        _, _, ending = whole_turn(prompt, completion).partition(row_marker)
        scores.append(1.0 if re.fullmatch(NUMBER, ending.strip()) else 0.0)
    return scores

"""Reward functions for `--reward_fn examples/rewards.py:NAME`.

Each gets the prompts, the completions and the dataset's other columns as lists, and returns one float per completion.
For chat prompts, a completion is a list of one assistant message.
"""

import re
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


def text_of(completion: str | list[dict[str, str]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def twenty_words(completions: list, **columns: Any) -> list[float]:
    """0 at twenty words, and a tenth less for each word more or fewer."""
    return [-abs(len(text_of(completion).split()) - 20) / 10 for completion in completions]


def exact_answer(completions: list, answer: list, **columns: Any) -> list[float]:
    """1 if the completion's last number is the last number in the row's `answer` column, and 0 otherwise."""

    def last_number(text: str) -> list[Decimal]:
        return [Decimal(number.replace(",", "")) for number in NUMBER.findall(text)[-1:]]

    pairs = zip(completions, answer, strict=True)
    return [float([] != last_number(text_of(completion)) == last_number(str(truth))) for completion, truth in pairs]

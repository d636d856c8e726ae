"""Environments without state, for `grpo.py --env_fn examples/environments.py:NAME`. See docs/rewards.md.

Each is called after a turn of the policy, with one episode's prompt, its completion so far and the row's other columns.
It returns what the policy sees next, or None to end the episode. This writes the rows of one:

    python -m examples.environments calculator --out data/calculator
"""

import itertools
import random
import re
from pathlib import Path
from typing import Literal

import tyro

from examples import arithmetic
from examples.splits import write_splits
from examples.toolbox import Toolbox

# ---- A calculator, for chats -----------------------------------------------------------------------------------------

calculator = Toolbox([arithmetic.calculator])
TOOLS = calculator.schemas  # for the dataset's `tools` column


def calculator_rows() -> list[dict]:
    rows = []
    for a, b in itertools.combinations(range(12, 100), 2):
        prompt = [{"role": "user", "content": f"What is {a} times {b}?"}]
        rows.append({"prompt": prompt, "answer": a * b, "tools": TOOLS})
    return rows


# ---- A guessing game, in plain text ----------------------------------------------------------------------------------

ASK = "Guess:"  # a prompt ends with this too, and --stop_strings with a newline ends each guess


def guessing_game(completion: str, secret: int | str, **columns: object) -> str | None:
    """Says whether the row's `secret` is higher or lower than the last guess."""
    guess = last_guess(completion)
    if guess is None:
        return f"Say a number.\n{ASK}"
    if guess == float(secret):
        return None
    hint = "Higher" if float(secret) > guess else "Lower"
    return f"{hint}.\n{ASK}"


def guessed(completions: list[str], secret: list[int | str], **columns: object) -> list[float]:
    """The game's reward function: 1 if the last guess is right."""
    return [float(last_guess(text) == float(truth)) for text, truth in zip(completions, secret, strict=True)]


def last_guess(completion: str) -> float | None:
    """A turn's last number, so that listing many wins nothing."""
    _, _, last_turn = completion.rpartition(ASK)
    numbers = re.findall(r"-?\d+(?:\.\d+)?", last_turn)
    return float(numbers[-1]) if numbers else None


def guessing_game_rows() -> list[dict]:
    """Fifteen numbers take four guesses, which is the default of --max_turns."""
    rows = []
    for low in range(1, 86):
        prompt = f"I think of a number from {low} to {low + 14}.\n{ASK}"
        rows += [{"prompt": prompt, "secret": secret} for secret in range(low, low + 15)]
    return rows


# ---- Writing the rows ------------------------------------------------------------------------------------------------

NUM_HELD_OUT = 200


def main(name: Literal["calculator", "guessing_game"], /, out: Path, seed: int = 0) -> None:
    """Write train.jsonl and validation.jsonl, which share no row."""
    rows = calculator_rows() if name == "calculator" else guessing_game_rows()
    random.Random(seed).shuffle(rows)
    write_splits(out, train=rows[NUM_HELD_OUT:], validation=rows[:NUM_HELD_OUT])


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)

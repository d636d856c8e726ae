"""The reward for reasoning-gym's tasks: `--reward_fn examples/reasoning_rewards.py:task_score`.

examples/reasoning_tasks.py writes the rows. See docs/rewards.md.
"""

import ast
import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from unittest.mock import patch

from math_verify.errors import TimeoutException
from math_verify.utils import timeout
from transformers.utils.versions import require_version

from examples.formulas import parse_formula
from examples.rewards import Completion, text_of

# Another version may run an answer in a way that `without_eval` does not know.
require_version("reasoning-gym==0.1.25", "Run: pip install reasoning-gym==0.1.25")

import reasoning_gym  # noqa: E402
from reasoning_gym.dataset import ProceduralDataset  # noqa: E402
from reasoning_gym.utils import extract_answer  # noqa: E402

SECONDS = 5  # for one answer, after which it is wrong


def task_score(
    completions: Sequence[Completion],
    task: list[str],
    config: list[str],
    entry: list[str],
    completion_messages: Sequence[Completion] = (),
    **columns: object,
) -> list[float]:
    """Each task's own score, from 0 to 1. Many give partial credit, and only 1 is a pass."""
    scores = []
    exchanges = completion_messages or completions
    for completion, row_task, row_config, row_entry in zip(exchanges, task, config, entry, strict=True):
        scores.append(score(row_task, row_config, row_entry, final_answer(text_of(completion))))
    return scores


def final_answer(text: str) -> str:
    """What the last <answer> tags hold, or without them the last line. Reasoning in <think> does not count."""
    _, _, said = text.rpartition("</think>")
    tagged = extract_answer(said)
    if tagged is not None:
        return tagged
    _, _, last_line = said.strip().rpartition("\n")
    return last_line.strip()


def score(task: str, config: str, entry: str, answer: str) -> float:
    dataset = load_task(task, config)
    problem = json.loads(entry)
    if task == "game_of_life_halting":  # its own scorer pays 1 for any text
        return float(answer.lower() == problem["answer"].lower())
    if task in ("arc_agi", "rearc"):  # they compare tuples, which JSON has made into lists
        problem["metadata"]["output"] = tuple(map(tuple, problem["metadata"]["output"]))
    with without_eval(task, dataset):
        try:
            return float(timeout(SECONDS)(dataset.score_answer)(answer, problem))
        except (Exception, TimeoutException):  # several scorers raise on an answer of another form
            return 0.0


@cache
def load_task(task: str, config: str) -> ProceduralDataset:
    """A task with its settings, on which some scorers depend."""
    return reasoning_gym.create_dataset(task, seed=0, **json.loads(config))


def without_eval(task: str, dataset: ProceduralDataset) -> AbstractContextManager:
    """Nine scorers run an answer as Python, by `eval` or by sympy's `parse_expr`. They get readers that run nothing."""
    module = sys.modules[type(dataset).__module__]
    if task in ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"):
        return patch.object(module, "eval", ast.literal_eval, create=True)
    if task in ("countdown", "puzzle24"):
        return patch.object(module, "parse_expr", parse_formula)
    return patch("sympy.parse_expr", parse_formula)  # for polynomial_multiplication and the two tasks of integration

"""Write a task of reasoning-gym as train.jsonl and validation.jsonl, which share no question. See docs/rewards.md.

python -m examples.reasoning_tasks chain_sum --out data/chain_sum
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from examples.reasoning_rewards import reasoning_gym, score
from examples.splits import write_splits

DRAWS_PER_ROW = 20  # after so many, a task is taken to have no more questions


@dataclass
class Args:
    task: tyro.conf.Positional[str]  # such as chain_sum or countdown; a wrong name lists them all
    out: Path  # the folder to write
    config: str = "{}"  # the task's settings as JSON, such as '{"max_terms": 3}'
    num_train: int = 2000  # rows to train on
    num_held_out: int = 200  # rows to evaluate on
    seed: int = 0  # fixes the questions
    system_prompt: Literal["default", "direct", "DeepSeekZero"] = "default"  # reasoning-gym's; direct asks for no steps


def draw_entries(args: Args) -> list[dict]:
    """Entries with distinct questions. Entry i of seed s is that of seed s + i, so seeds are set far apart."""
    wanted = args.num_held_out + args.num_train
    try:
        settings = json.loads(args.config)
        dataset = reasoning_gym.create_dataset(args.task, seed=args.seed << 24, size=DRAWS_PER_ROW * wanted, **settings)
    except (ValueError, TypeError, AssertionError, AttributeError) as error:
        raise SystemExit(f"error: --config {args.config} does not suit {args.task}: {error}") from None
    entries: dict[str, dict] = {}  # by question
    for entry in dataset:
        entries.setdefault(entry["question"], entry)
        if len(entries) == wanted:
            return list(entries.values())
    raise SystemExit(f"error: {args.task} gave only {len(entries)} questions: lower --num_train, or change --config")


def as_row(args: Args, entry: dict) -> dict:
    """The entry stays JSON text, as its fields differ from row to row."""
    system = {"role": "system", "content": reasoning_gym.utils.SYSTEM_PROMPTS[args.system_prompt].strip()}
    prompt = [system, {"role": "user", "content": entry["question"]}]
    return {"prompt": prompt, "task": args.task, "config": args.config, "entry": json.dumps(entry)}


def is_solvable(row: dict) -> bool:
    """Whether the task's own answer passes. A few tasks give none, as many answers are right."""
    answer = json.loads(row["entry"])["answer"]
    return answer is None or score(row["task"], row["config"], row["entry"], answer.strip()) >= 1


def main(args: Args) -> None:
    tasks = sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"})
    if args.task not in tasks:
        raise SystemExit(f"error: there is no task {args.task}, only {', '.join(tasks)}")
    if args.num_train < 1 or args.num_held_out < 1:
        raise SystemExit("error: --num_train and --num_held_out must be 1 or more")
    rows = [as_row(args, entry) for entry in draw_entries(args)]
    held_out = rows[: args.num_held_out]
    num_unsolvable = len([row for row in held_out if not is_solvable(row)])
    if num_unsolvable:
        print(f"warning: in {num_unsolvable} held-out rows, the task's own answer scores less than 1")
    write_splits(args.out, train=rows[args.num_held_out :], validation=held_out)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

"""Make preference pairs that a program labels: the best and the worst of a few SFT samples, by the gold scorer.

    python -m benchmark.gold.pairs --sft_model_path runs/sft --train data/train.jsonl --validation data/test.jsonl \\
        --out runs/pairs

writes OUT/{train,validation}.jsonl (prompt, chosen, rejected).
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmark.files import Row, read_rows, write_rows
from benchmark.gold.scorers import gold
from benchmark.models import Policy
from benchmark.sampling import sample


@dataclass
class Args:
    sft_model_path: str  # the model that writes the summaries
    train: Path  # posts, as benchmark.gold.prepare writes them
    validation: Path  # other posts, for the held-out pairs
    out: Path  # the folder to write
    num_samples: int = 4  # summaries of each post
    response_length: int = 40  # the most tokens to sample; a summary that does not stop is left out
    temperature: float = 0.7  # sampling temperature
    seed: int = 0  # of the sampling


def best_and_worst(row: Row, summaries: list[str]) -> Row | None:
    """None if the scorer cannot tell any two apart."""
    scores = gold(summaries, [row["keywords"]] * len(summaries), [row["idf"]] * len(summaries))
    if len(set(scores)) < 2:
        return None
    chosen = summaries[scores.index(max(scores))]
    rejected = summaries[scores.index(min(scores))]
    return {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}


def make_pairs(args: Args, policy: Policy, rows: list[Row]) -> list[Row]:
    k = args.num_samples
    prompts = policy.tokenizer([row["prompt"] for row in rows]).input_ids
    samples = sample(policy.model, prompts, k, args.response_length, args.temperature, policy.stop_ids, args.seed)
    pairs = []
    for i, row in enumerate(rows):
        finished = [ids[:-1] for ids in samples[i * k : (i + 1) * k] if ids[-1] in policy.stop_ids]
        summaries = [policy.tokenizer.decode(ids) for ids in finished if ids]
        pair = best_and_worst(row, summaries)
        if pair:
            pairs.append(pair)
    return pairs


def main(args: Args) -> None:
    if args.num_samples < 2 or args.response_length < 2 or args.temperature <= 0:
        sys.exit("error: --num_samples and --response_length must be at least 2, and --temperature positive")
    policy = Policy(args.sft_model_path, "float32")
    for split, path in {"train": args.train, "validation": args.validation}.items():
        rows = read_rows(path)
        pairs = make_pairs(args, policy, rows)
        if not pairs:
            sys.exit(f"error: no post of {path} got two finished summaries with different scores: train SFT for longer")
        write_rows(args.out / f"{split}.jsonl", pairs)
        print(f"{args.out / split}.jsonl: {len(pairs)} pairs from {len(rows)} posts, labelled by a program")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

"""Prepare TL;DR for a tiny model: short prompts, the gold scorer's columns, and the model with a small vocabulary.

    python -m benchmark.gold.prepare --out runs/tldr_gold-cpu/data

writes OUT/{train,validation,test}.jsonl (every post: for the online scripts, the pairs and evaluation),
OUT/sft/{train,validation}.jsonl (those with a short summary), OUT/model and the report's preface, OUT/about.md.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import datasets
import tyro
from transformers import PreTrainedTokenizerBase

from benchmark import stats
from benchmark.files import Row, write_rows
from benchmark.gold.scorers import gold, keyword_finder, words
from benchmark.prepare import read_splits, spaced, tldr_comparison, tldr_sources
from benchmark.vocabulary import save_pruned

CUE = "\n\nTL;DR:"
MAX_COMPARISONS = 2000
ABOUT = """# TL;DR against a gold scorer

**The preference labels come from a program, not from people.** That gold scorer, the judge below, rewards a short
summary that shares rare words with its post. It agrees with people on {gold} of {pairs:,} TL;DR
comparisons (Stiennon et al. 2020), where "the longer one wins" gets {length}.

Nothing trained on `similarity`, the cosine between a summary's sentence embedding and that of the author's own.
`copy_rate` is the share of a summary's word trigrams that stand in its prompt. **Copying is the easy way up**: compare
each method with `title`, the post's title alone. These figures test the optimisers, and not the summaries.
"""


@dataclass
class Args:
    out: Path  # the folder to write
    data: str | None = None  # a folder that holds posts/ and comparisons/, to read instead of the hub
    model: str = "EleutherAI/pythia-14m"  # the pretrained model; its tokenizer is a byte-level BPE
    max_post_length: int = 64  # tokens of the title and the post that a prompt keeps
    max_summary_length: int = 32  # SFT sees the summaries of at most this many tokens
    max_train_rows: int = 2800  # posts to train on
    max_validation_rows: int = 256  # posts to choose settings on
    max_test_rows: int = 720  # other posts, to report on


def whole_post(row: Row) -> Row:
    prompt = f"TITLE: {row['title']}\n\nPOST: {row['post']}"
    summary = spaced(row["summary"].strip())
    title = spaced(row["title"])  # the title is a baseline's summary
    return {"prompt": prompt, "completion": summary, "title": title, "post": row["post"]}


def split_posts(source: str, args: Args) -> dict[str, list[Row]]:
    """The source's validation posts become ours and our test posts. No post is in two splits."""
    limits = {"train": args.max_train_rows, "validation": args.max_validation_rows + args.max_test_rows}
    posts = read_splits(source, whole_post, dict(limits))
    seen = {row["post"] for row in posts["train"]}
    unseen_by_post = {row["post"]: row for row in posts["validation"] if row["post"] not in seen}
    unseen = list(unseen_by_post.values())
    cut = min(args.max_validation_rows, len(unseen) // 2)
    if not cut:
        sys.exit(f"error: {source} needs at least two validation posts that are not training posts")
    return {"train": posts["train"], "validation": unseen[:cut], "test": unseen[cut:]}


def shorten(tokenizer: PreTrainedTokenizerBase, text: str, length: int) -> str:
    """The text up to the end of its `length`th token."""
    offsets = tokenizer(text, return_offsets_mapping=True, verbose=False).offset_mapping
    _, end = offsets[:length][-1]
    return text[:end].rstrip()


def with_interval(wins: list[float]) -> str:
    rate, low, high = stats.rate(wins)
    return f"{rate:.1%} [{low:.1%}, {high:.1%}]"


def agreement(source: str, find_keywords: Callable[[str], Row]) -> Row:
    """How often the gold scorer, and length alone, prefer the summary that people chose. A tie counts half."""
    converter = tldr_comparison(lambda subreddit, title, post: f"{title}\n{post}")
    pairs = read_splits(source, converter, {"train": 1, "validation": MAX_COMPARISONS})["validation"]
    by_gold = []
    by_length = []
    for pair in pairs:
        post = find_keywords(pair["prompt"])
        [chosen_score] = gold([pair["chosen"]], [post["keywords"]], [post["idf"]])
        [rejected_score] = gold([pair["rejected"]], [post["keywords"]], [post["idf"]])
        by_gold.append(stats.win(chosen_score, rejected_score))
        by_length.append(stats.win(len(words(pair["chosen"])), len(words(pair["rejected"]))))
    return {"pairs": len(pairs), "gold": with_interval(by_gold), "length": with_interval(by_length)}


def main(args: Args) -> None:
    for name in ("max_post_length", "max_summary_length", "max_train_rows", "max_validation_rows", "max_test_rows"):
        if getattr(args, name) < 1:
            sys.exit(f"error: --{name} must be at least 1")
    datasets.disable_progress_bars()
    posts, comparisons = tldr_sources(args.data)
    splits = split_posts(posts, args)

    texts = [row["prompt"] + CUE + row["completion"] for row in splits["train"]]
    tokenizer = save_pruned(args.model, texts, args.out / "model")

    find_keywords = keyword_finder([f"{row['title']}\n{row['post']}" for row in splits["train"]])
    for split, rows in splits.items():
        for row in rows:
            row["prompt"] = shorten(tokenizer, row["prompt"], args.max_post_length) + CUE
            post = row.pop("post")
            row |= find_keywords(f"{row['title']}\n{post}")
        write_rows(args.out / f"{split}.jsonl", rows)
        print(f"{args.out / split}.jsonl: {len(rows)} rows")
    for split in ("train", "validation"):
        short = [row for row in splits[split] if len(tokenizer.encode(row["completion"])) <= args.max_summary_length]
        if not short:
            sys.exit(f"error: no {split} summary has at most --max_summary_length {args.max_summary_length} tokens")
        demonstrations = [{"prompt": row["prompt"], "completion": row["completion"]} for row in short]
        write_rows(args.out / "sft" / f"{split}.jsonl", demonstrations)
        print(f"{args.out / 'sft' / split}.jsonl: {len(short)} rows")
    (args.out / "about.md").write_text(ABOUT.format(**agreement(comparisons, find_keywords)))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

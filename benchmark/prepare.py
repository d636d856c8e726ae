"""Turn a public dataset into the columns that the scripts read.

    python -m benchmark.prepare tldr --out data/tldr

writes OUT/sft/{train,validation}.jsonl (prompt, completion: for sft.py, the online scripts and evaluation) and
OUT/preferences/{train,validation}.jsonl (prompt, chosen, rejected: for reward_model.py and dpo.py).
gsm8k (Cobbe et al. 2021) and generated sums have prompts and answers only, in OUT/{train,validation}.jsonl.
"""

import bisect
import functools
import itertools
import json
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import datasets
import transformers
import tyro

from .files import Row, write_rows

Converter = Callable[[Row], Row | None]  # None leaves the row out
Splits = dict[str, list[Row]]  # train and validation
Limits = dict[str, int | None]  # the most rows of each

TLDR_TEMPLATE = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
TLDR_POSTS = "vwxyzjn/summarize_from_feedback_tldr_3_filtered"
# The rows of openai/summarize_from_feedback, which itself needs a loading script that `datasets` no longer runs.
TLDR_COMPARISONS = "vwxyzjn/summarize_from_feedback_oai_preprocessing_1706381144"
HH = "Anthropic/hh-rlhf"
ULTRAFEEDBACK = "HuggingFaceH4/ultrafeedback_binarized"
GSM8K = "openai/gsm8k"
LOOK_AHEAD = 32  # characters
ASSISTANT = "\n\nAssistant:"
# Our splits, and what a source may call them, best first.
SPLIT_NAMES = {"train": ("train_prefs", "train"), "validation": ("test_prefs", "validation", "test")}


@dataclass
class Args:
    task: tyro.conf.Positional[Literal["tldr", "hh", "ultrafeedback", "gsm8k", "sums", "plain_sums"]]  # which dataset
    out: Path  # the folder to write
    data: str | None = None
    """a folder of train and validation (or test) files to read instead of the hub; for tldr, it holds one such
    folder named posts and one named comparisons"""
    tokenizer: str = "EleutherAI/pythia-70m-deduped"
    """counts the tokens of a TL;DR prompt (every Pythia has the same vocabulary)"""
    max_prompt_length: int = 512  # TL;DR posts lose their last paragraphs until the prompt has at most this many tokens
    max_train_rows: int | None = None  # keep a random sample of each train file
    max_validation_rows: int | None = None  # keep a random sample of each validation file


def tldr_sources(data: str | None) -> list[str]:
    """Where the posts and the comparisons are."""
    if not data:
        return [TLDR_POSTS, TLDR_COMPARISONS]
    sources = [f"{data}/posts", f"{data}/comparisons"]
    if not all(os.path.isdir(source) for source in sources):
        sys.exit(f"error: --data {data} must hold the folders posts and comparisons")
    return sources


def tldr_prompt(subreddit: str, title: str, post: str, fits: Callable[[str], bool]) -> str:
    """The N+ rule (arXiv 2403.17031): drop the post's last paragraph, or lacking one its last characters, until the
    whole prompt fits."""

    def prompt(end: int) -> str:
        return TLDR_TEMPLATE.format(subreddit=subreddit, title=title, post=post[:end])

    def too_long(end: int) -> bool:
        return not fits(prompt(end))

    def count_fitting(ends: Sequence[int]) -> int:
        """A binary search, as the ends that fit come first."""
        return bisect.bisect_left(ends, True, key=too_long)

    if not too_long(len(post)):
        return prompt(len(post))
    line_ends = [index for index, character in enumerate(post) if character == "\n"]
    lines = count_fitting(line_ends)
    if lines:
        return prompt(line_ends[lines - 1])
    cuts = range(line_ends[0] if line_ends else len(post))
    # A whole word can take fewer tokens than its beginning, so a slightly longer cut may fit again.
    for end in reversed(cuts[: count_fitting(cuts) + LOOK_AHEAD]):
        if not too_long(end):
            return prompt(end)
    sys.exit(f"error: the prompt titled {title!r} exceeds --max_prompt_length even without its post")


def spaced(summary: str) -> str:
    return " " + summary.removeprefix(" ")


def tldr_comparison(prompt: Callable[[str, str, str], str]) -> Converter:
    """`prompt` takes the subreddit, the title and the post."""

    def comparison(row: Row) -> Row | None:
        info = row["info"]
        choice = row["choice"]
        if info.get("article"):  # CNN/DM news, which N+ keeps out of the TL;DR splits
            return None
        if choice not in (0, 1):
            raise ValueError(f"choice is {choice!r}, not 0 or 1")
        return {
            "prompt": prompt(info["subreddit"], info["title"], info["post"]),
            "chosen": spaced(row["summaries"][choice]["text"]),
            "rejected": spaced(row["summaries"][1 - choice]["text"]),
        }

    return comparison


def tldr_converters(args: Args) -> tuple[Converter, Converter]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load --tokenizer {args.tokenizer}: {error}")

    def fits(prompt: str) -> bool:
        return len(tokenizer.encode(prompt, verbose=False)) <= args.max_prompt_length

    prompt = functools.cache(functools.partial(tldr_prompt, fits=fits))  # comparisons repeat their posts

    def demonstration(row: Row) -> Row:
        return {"prompt": prompt(row["subreddit"], row["title"], row["post"]), "completion": spaced(row["summary"])}

    return demonstration, tldr_comparison(prompt)


def hh_comparison(row: Row) -> Row | None:
    """Cut at the last assistant marker that both transcripts share: some pairs part before their final turn."""
    marker = os.path.commonprefix([row["chosen"], row["rejected"]]).rfind(ASSISTANT)
    if marker < 0:
        return None
    cut = marker + len(ASSISTANT)
    return {"prompt": row["chosen"][:cut], "chosen": row["chosen"][cut:], "rejected": row["rejected"][cut:]}


def hh_demonstration(row: Row) -> Row | None:
    history, marker, answer = row["chosen"].rpartition(ASSISTANT)
    if not marker or not answer.strip():
        return None
    return {"prompt": history + marker, "completion": answer}


def chat_comparison(row: Row) -> Row:
    *prompt, chosen = row["chosen"]
    rejected = row["rejected"][-1]
    if chosen["role"] != "assistant" or rejected["role"] != "assistant":
        raise ValueError("chosen and rejected must end with an assistant message")
    return {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}


def chat_demonstration(row: Row) -> Row:
    pair = chat_comparison(row)
    return {"prompt": pair["prompt"], "completion": pair["chosen"]}


def word_problem(row: Row) -> Row:
    request = f"{row['question']}\n\nThink step by step. End with #### and the answer, as a number alone."
    answer = row["answer"].rpartition("####")[2].strip().replace(",", "")
    return {"prompt": [{"role": "user", "content": request}], "answer": answer, "marker": "####"}


def sum_problem(a: int, b: int) -> Row:
    """The assistant's turn is begun for it, or a small model would explain for longer than a CPU can afford."""
    prompt = [
        {"role": "system", "content": "Answer with a number."},
        {"role": "user", "content": f"What is {a} + {b}?"},
        {"role": "assistant", "content": f"{a} + {b} ="},
    ]
    return {"prompt": prompt, "answer": str(a + b), "marker": "="}


def plain_sum(a: int, b: int) -> Row:
    """For a model with no chat template, which first learns from the completion."""
    return {"prompt": f"{a}+{b}=", "completion": str(a + b)}


def as_problems(demonstrations: list[Row]) -> list[Row]:
    return [{"prompt": row["prompt"], "answer": row["completion"]} for row in demonstrations]


def sums(problem: Callable[[int, int], Row]) -> Splits:
    """Two-digit numbers. No held-out pair is trained on, in either order."""
    rng = random.Random(1)
    pairs = list(itertools.combinations(range(10, 100), 2))
    rows = []
    for pair in rng.sample(pairs, len(pairs)):
        a, b = rng.sample(pair, 2)  # in a random order
        rows.append(problem(a, b))
    return {"validation": rows[:1000], "train": rows[1000:]}


# A task's hub id, and the converter for each folder that it writes.
TASKS: dict[str, tuple[str, dict[str, Converter]]] = {
    "hh": (HH, {"sft": hh_demonstration, "preferences": hh_comparison}),
    "ultrafeedback": (ULTRAFEEDBACK, {"sft": chat_demonstration, "preferences": chat_comparison}),
    "gsm8k": (GSM8K, {".": word_problem}),
}


def prompt_key(row: Row) -> str:
    return json.dumps(row["prompt"])


def convert(dataset: datasets.Dataset, converter: Converter, source: str, limit: int | None) -> list[Row]:
    """Up to `limit` rows in a fixed random order, so that the first n of a file are a fair sample too."""
    rows: list[Row] = []
    left_out = 0
    order = list(range(len(dataset)))
    if converter is not word_problem:  # GSM8K comes shuffled
        random.Random(0).shuffle(order)
    for index in order:
        try:
            row = converter(dataset[index])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            sys.exit(f"error: row {index} of {source} is not in the public layout: {error!r} ({dataset.column_names})")
        if row:
            rows.append(row)
        else:
            left_out += 1
        if len(rows) == limit:
            break
    if left_out:
        print(f"{source}: left out {left_out} rows (news articles, or no assistant's answer to cut at)")
    return rows


def read_splits(source: str, converter: Converter, limits: Limits) -> Splits:
    try:
        dataset = datasets.load_dataset(source, "main" if source == GSM8K else None)
    except (OSError, ValueError, datasets.exceptions.DatasetGenerationError) as error:
        sys.exit(f"error: cannot read {source} (--data takes a local copy): {error.__cause__ or error}")
    names = {}
    for split, choices in SPLIT_NAMES.items():
        found = [name for name in choices if name in dataset]
        if found:
            names[split] = found[0]
    if "train" not in names:
        sys.exit(f"error: {source} has no train split, only {list(dataset)}")
    if "validation" in names:
        return {
            split: convert(dataset[name], converter, f"{source} ({name})", limits[split])
            for split, name in names.items()
        }
    rows = convert(dataset[names["train"]], converter, source, None)
    held_out = {prompt_key(row) for row in rows[: len(rows) // 20 + 1]}
    print(f"{source}: no validation or test split, so {len(held_out)} prompts are held out")
    train = [row for row in rows if prompt_key(row) not in held_out]
    validation = [row for row in rows if prompt_key(row) in held_out]
    return limited({"train": train, "validation": validation}, limits)


def limited(splits: Splits, limits: Limits) -> Splits:
    return {split: rows[: limits[split]] for split, rows in splits.items()}


def folders(args: Args, limits: Limits) -> Iterator[tuple[Path, str, Splits]]:
    """Each folder of a task, with its source and its splits."""
    if args.task == "sums":
        yield args.out, "sums", limited(sums(sum_problem), limits)
    elif args.task == "plain_sums":
        splits = limited(sums(plain_sum), limits)
        yield args.out / "sft", "sums", splits
        yield args.out / "problems", "sums", {split: as_problems(rows) for split, rows in splits.items()}
    elif args.task == "tldr":
        posts, comparisons = tldr_sources(args.data)
        demonstration, comparison = tldr_converters(args)
        yield args.out / "sft", posts, read_splits(posts, demonstration, limits)
        yield args.out / "preferences", comparisons, read_splits(comparisons, comparison, limits)
    else:
        hub_id, converters = TASKS[args.task]
        source = args.data or hub_id
        for name, converter in converters.items():
            yield args.out / name, source, read_splits(source, converter, limits)


def main(args: Args) -> None:
    limits = {"train": args.max_train_rows, "validation": args.max_validation_rows}
    if any(limit is not None and limit < 1 for limit in limits.values()):
        sys.exit("error: --max_train_rows and --max_validation_rows must be at least 1")
    if args.data and not Path(args.data).is_dir():
        sys.exit(f"error: --data {args.data} is not a folder")
    datasets.disable_progress_bars()
    for folder, source, splits in folders(args, limits):
        for split, rows in splits.items():
            if args.task == "hh" and folder.name == "sft":  # one answer per prompt, as in the DPO authors' code
                by_prompt = {prompt_key(row): row for row in rows}
                rows = list(by_prompt.values())
            if not rows:
                sys.exit(f"error: {source} has no usable {split} rows")
            path = folder / f"{split}.jsonl"
            write_rows(path, rows)
            print(f"{path}: {len(rows)} rows")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

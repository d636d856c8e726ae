"""The data stage: the base model finishes each opening, and the classifier turns its sentences into pairs."""

import random
import re
from collections import defaultdict
from pathlib import Path

from benchmark.demo.classifier import p_positive
from benchmark.files import Row, write_rows
from benchmark.models import Policy
from benchmark.sampling import sample

# Shown to the base model only, which otherwise drifts from opinions to release dates.
CONTEXT = "My review of the movie: "
SAMPLES_PER_OPENING = 8
SENTENCE_TOKENS = 12
TEMPERATURE = 0.8
CONFIDENCE = 0.9


def first_sentence(text: str) -> str | None:
    """The completion up to its full stop, or None if it has no word or something else ends it first."""
    match = re.match(r"[ ,'-]+\w[\w ,;'-]*[.!]", text)
    return match.group() if match else None


def make_pairs(rows: list[Row], scores: list[float]) -> list[Row]:
    """Pair each opening's clearly positive completions with its clearly negative ones, reusing the fewer."""
    positive: dict[str, list[str]] = defaultdict(list)
    negative: dict[str, list[str]] = defaultdict(list)
    for row, score in zip(rows, scores, strict=True):
        if score >= CONFIDENCE:
            positive[row["prompt"]].append(row["completion"])
        elif 1 - score >= CONFIDENCE:
            negative[row["prompt"]].append(row["completion"])
    pairs = []
    for prompt, chosen in positive.items():
        rejected = negative[prompt]
        if not rejected:
            continue
        for i in range(max(len(chosen), len(rejected))):
            pairs.append({"prompt": prompt, "chosen": chosen[i % len(chosen)], "rejected": rejected[i % len(rejected)]})
    return pairs


def split_pairs(pairs: list[Row], seed: int) -> tuple[list[Row], list[Row]]:
    """Hold out the pairs of one opening in eight, so that no sentence is on both sides."""
    openings = sorted({pair["prompt"] for pair in pairs})
    if len(openings) < 2:
        raise SystemExit(f"Only {len(openings)} openings gave a positive and a negative sentence: raise --scale")
    held_out = set(random.Random(seed).sample(openings, max(1, len(openings) // 8)))
    train = [pair for pair in pairs if pair["prompt"] not in held_out]
    validation = [pair for pair in pairs if pair["prompt"] in held_out]
    return train, validation


def sample_sentences(model_name: str, openings: list[str], seed: int) -> list[Row]:
    """The distinct whole sentences among the base model's completions."""
    policy = Policy(model_name, "float32")
    tokenizer = policy.tokenizer
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    stop_ids = {token for token, piece in enumerate(pieces) if re.search(r'[.!?"\n|]', piece)}
    prompts = tokenizer([CONTEXT + opening for opening in openings]).input_ids
    samples = sample(policy.model, prompts, SAMPLES_PER_OPENING, SENTENCE_TOKENS, TEMPERATURE, stop_ids, seed)
    found = []
    for i, ids in enumerate(samples):
        opening = openings[i // SAMPLES_PER_OPENING]
        sentence = first_sentence(tokenizer.decode(ids))
        if sentence:
            found.append((opening, sentence))
    distinct = dict.fromkeys(found)  # a set that keeps its order
    return [{"prompt": opening, "completion": sentence} for opening, sentence in distinct]


def write_data(folder: Path, model_name: str, openings: list[str], seed: int) -> None:
    rows = sample_sentences(model_name, openings, seed)
    scores = p_positive([row["prompt"] for row in rows], [row["completion"] for row in rows])
    train, validation = split_pairs(make_pairs(rows, scores), seed)
    # SFT sees both sides of each pair: it learns to write one sentence and stop, and no preference.
    sft = []
    for pair in train:
        sft.append({"prompt": pair["prompt"], "completion": pair["chosen"]})
        sft.append({"prompt": pair["prompt"], "completion": pair["rejected"]})
    print(f"{len(rows)} sentences, {len(train)} training and {len(validation)} validation pairs (model-labelled)")
    write_rows(folder / "sft.jsonl", sft)
    write_rows(folder / "pairs.jsonl", train)
    write_rows(folder / "validation_pairs.jsonl", validation)
    write_rows(folder / "prompts.jsonl", [{"prompt": opening} for opening in openings])

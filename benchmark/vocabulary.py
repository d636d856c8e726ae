"""Cut a model's vocabulary down to the tokens of one corpus. Nine in ten of pythia-14m's weights are embeddings.

python -m benchmark.vocabulary --model EleutherAI/pythia-14m --data data/hh/sft/train.jsonl --out runs/model
"""

import json
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from .files import read_rows
from .models import load

MIN_COUNT = 3  # a rarer token is spelled from its parts


@dataclass
class Args:
    model: str  # a causal model with a byte-level BPE tokenizer
    data: Path  # JSON lines with a prompt and a completion in plain text
    out: Path  # the folder to write
    min_count: int = MIN_COUNT  # the fewest uses of a token that stays; a very large number leaves only the bytes


def with_their_parts(tokens: list[str], merges: list[list[str]]) -> set[str]:
    """These tokens, the pairs that they are merged from, and so on down to the bytes."""
    parts: dict[str, list[str]] = defaultdict(list)
    for left, right in merges:
        parts[left + right] += [left, right]
    found = set()
    pending = list(tokens)
    while pending:
        token = pending.pop()
        if token not in found:
            found.add(token)
            pending += parts[token]
    return found


def prune_tokenizer(tokenizer: PreTrainedTokenizerFast, texts: list[str], min_count: int) -> PreTrainedTokenizerFast:
    """Keep the frequent tokens, the parts that they are merged from, and the bytes, so that any text still encodes."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    bpe = spec["model"]
    decoder = spec["decoder"] or {}
    if bpe["type"] != "BPE" or decoder.get("type") != "ByteLevel":
        sys.exit(f"error: {tokenizer.name_or_path} has no byte-level BPE tokenizer, so its vocabulary cannot be cut")
    counts = Counter(token for ids in tokenizer(texts, verbose=False).input_ids for token in ids)
    frequent = tokenizer.convert_ids_to_tokens([token for token, count in counts.items() if count >= min_count])
    kept = with_their_parts(frequent, bpe["merges"]) | {tokenizer.eos_token, *pre_tokenizers.ByteLevel.alphabet()}
    old_ids = bpe["vocab"]
    tokens = sorted(kept & set(old_ids), key=old_ids.get)
    new_ids = {token: index for index, token in enumerate(tokens)}
    bpe["vocab"] = new_ids
    bpe["merges"] = [[left, right] for left, right in bpe["merges"] if {left, right, left + right} <= new_ids.keys()]
    spec["added_tokens"] = []  # these two hold the old ids
    spec["post_processor"] = None
    backend = Tokenizer.from_str(json.dumps(spec))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokenizer.eos_token)


def prune(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, texts: list[str], min_count: int = MIN_COUNT
) -> PreTrainedTokenizerFast:
    """Change `model` in place, and return its new tokenizer. The tokens that remain keep their logits."""
    small = prune_tokenizer(tokenizer, texts, min_count)
    old_ids = tokenizer.convert_tokens_to_ids(small.convert_ids_to_tokens(range(len(small))))
    # A set, so that tied weights move once.
    weights = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    with torch.no_grad():
        for weight in weights:
            weight[: len(small)] = weight[old_ids]
    model.resize_token_embeddings(len(small))
    model.config.update({"bos_token_id": None, "pad_token_id": None, "eos_token_id": small.eos_token_id})
    model.generation_config = GenerationConfig(eos_token_id=small.eos_token_id)
    return small


def save_pruned(name: str, texts: list[str], out: Path, min_count: int = MIN_COUNT) -> PreTrainedTokenizerFast:
    """Write the small model and its tokenizer, and return the tokenizer."""
    model, original = load(AutoModelForCausalLM, name, "float32")
    tokenizer = prune(model, original, texts, min_count)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    print(f"{out}: {len(tokenizer)} of {len(original)} tokens")
    return tokenizer


def main(args: Args) -> None:
    try:
        rows = read_rows(args.data)
        texts = ["".join([row["prompt"], row["completion"]]) for row in rows]  # unlike +, join refuses two chats
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: --data {args.data} must be JSON lines with a prompt and a completion in text: {error!r}")
    if not texts:
        sys.exit(f"error: --data {args.data} is empty")
    save_pruned(args.model, texts, args.out, args.min_count)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

"""Programs that score a summary. Each is called like a `--reward_fn`: with `completions` and the data's columns."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable

import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from benchmark.files import Row

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32


def words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9']+", text.lower())


def trigrams(text: str) -> list[tuple[str, ...]]:
    found = words(text)
    return list(zip(found, found[1:], found[2:], strict=False))


def keyword_finder(corpus: list[str]) -> Callable[[str], Row]:
    """A function from a post to the two columns that `gold` reads: its distinct words, and their IDF in `corpus`."""
    counts: Counter[str] = Counter()
    for text in corpus:
        counts.update(set(words(text)))

    def columns(post: str) -> Row:
        keywords = sorted(set(words(post)))
        idf = [round(math.log((1 + len(corpus)) / (1 + counts[word])), 3) for word in keywords]
        return {"keywords": keywords, "idf": idf}

    return columns


def gold(completions: list[str], keywords: list[list[str]], idf: list[list[float]], **columns: object) -> list[float]:
    """5 × the summed IDF of the distinct words that a summary shares with the whole post ÷ (its words + 25)."""
    scores = []
    for summary, post_words, weights in zip(completions, keywords, idf, strict=True):
        used = words(summary)
        shared = sum(weight for word, weight in zip(post_words, weights, strict=True) if word in used)
        scores.append(5 * shared / (len(used) + 25))
    return scores


def copy_rate(prompts: list[str], completions: list[str], **columns: object) -> list[float]:
    """The share of a summary's word trigrams that stand in its prompt."""
    rates = []
    for prompt, summary in zip(prompts, completions, strict=True):
        in_prompt = set(trigrams(prompt))
        in_summary = trigrams(summary)
        copied = [trigram for trigram in in_summary if trigram in in_prompt]
        rates.append(len(copied) / max(len(in_summary), 1))
    return rates


@functools.cache
def encoder() -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    return AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER)


@functools.lru_cache(maxsize=2)  # the authors' summaries come again with every model's
@torch.inference_mode()
def embed(texts: tuple[str, ...]) -> torch.Tensor:
    """[texts, width]: the sum of each text's token states, which points where their mean does."""
    model, tokenizer = encoder()
    vectors = torch.zeros(len(texts), model.config.hidden_size)
    by_length = torch.tensor([len(text) for text in texts]).argsort()  # for little padding
    for batch in by_length.split(BATCH_SIZE):
        inputs = tokenizer([texts[i] for i in batch], padding=True, truncation=True, return_tensors="pt")
        states = model(**inputs).last_hidden_state  # [batch, tokens, width]
        vectors[batch] = (states * inputs.attention_mask[..., None]).sum(1)
    return vectors


def similarity(completions: list[str], completion: list[str], **columns: object) -> list[float]:
    """The cosine between a summary's sentence embedding and that of the author's own, the column `completion`."""
    return torch.cosine_similarity(embed(tuple(completion)), embed(tuple(completions))).tolist()

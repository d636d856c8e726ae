"""What both sides are given: TL;DR rows, a tokenizer trained on them, and random models that stop where told.

A random policy never stops, and two samplers stop a trained one in different places. So the policy gets a countdown in
its embeddings and head: after a token `<n:_>` it samples one of the tokens `<n-1:_>`, and after `<1:_>` it samples EOS.
An online prompt ends with the token for the length of its post's own summary. Both sides then run their own samplers
untouched, and get responses that differ in content but have exactly the lengths of the real summaries.
"""

import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, GPTNeoXForSequenceClassification, PreTrainedTokenizerFast

from benchmark.files import read_rows, write_rows
from benchmark.speed.arithmetic import GROUPED, RLOO_K, Lengths, Shape

EOS = "<|endoftext|>"
PAD = "[PAD]"
PROMPT_LENGTH = 512
RESPONSE_LENGTH = 53
MAX_LENGTH = 704
TEMPERATURE = 0.7
RESPONSES_PER_PROMPT = {"rloo": RLOO_K, "online_dpo": 2, "ppo": 1}
COUNTDOWN = {n: [f"<{n}:{variant}>" for variant in range(4)] for n in range(1, RESPONSE_LENGTH + 1)}
COUNTDOWN_LOGIT = 18.0  # at TEMPERATURE, leaves about one chance in a million for all the other tokens together


@dataclass(frozen=True)
class Example:
    row: dict[str, str]
    prompt: int  # its length in tokens
    responses: list[int]  # their lengths, EOS included


def train_tokenizer(texts: list[str], vocabulary: int) -> PreTrainedTokenizerFast:
    countdown = []
    for tokens in COUNTDOWN.values():
        countdown += tokens
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocabulary - len(countdown), show_progress=False, special_tokens=[EOS, PAD])
    bpe.add_tokens(countdown)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token=EOS, pad_token=PAD, model_input_names=["input_ids", "attention_mask"]
    )


def prepare(data: Path, folder: Path, vocabulary: int) -> PreTrainedTokenizerFast:
    """Writes the rows under `folder` and trains their tokenizer. Posts are left whole, so that no hub tokenizer is
    needed to cut them: the few long ones are left out later."""
    uncut = folder / "uncut"
    train_tokenizer([], vocabulary).save_pretrained(uncut)
    flags = [f"--data={data}", f"--out={folder}", f"--tokenizer={uncut}", f"--max_prompt_length={sys.maxsize}"]
    command = [sys.executable, "-m", "benchmark.prepare", "tldr", *flags]
    status = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
    if status != 0:
        raise SystemExit(status)  # it has said why
    rows = read_rows(folder / "sft" / "train.jsonl")
    return train_tokenizer([row["prompt"] + row["completion"] for row in rows], vocabulary)


@torch.no_grad()
def plant_countdown(policy: GPTNeoXForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    """Hidden unit n stands for "n tokens to go". It is so large that the layers' random output hardly turns it."""
    embeddings = policy.get_input_embeddings().weight
    head = policy.get_output_embeddings().weight
    hidden = policy.config.hidden_size
    for n, tokens in COUNTDOWN.items():
        following = COUNTDOWN[n - 1] if n > 1 else [EOS]
        embeddings[tokenizer.convert_tokens_to_ids(tokens), n] = 10.0 * hidden
        head[tokenizer.convert_tokens_to_ids(following), n] = COUNTDOWN_LOGIT / hidden**0.5


def save_models(shape: Shape, tokenizer: PreTrainedTokenizerFast, folder: Path, countdown: bool = True) -> None:
    """Writes `folder`/policy and `folder`/reward."""
    torch.manual_seed(0)
    for name, model_class in {"policy": GPTNeoXForCausalLM, "reward": GPTNeoXForSequenceClassification}.items():
        config = GPTNeoXConfig(
            num_hidden_layers=shape.layers,
            hidden_size=shape.hidden,
            intermediate_size=4 * shape.hidden,
            num_attention_heads=shape.heads,
            vocab_size=shape.vocabulary,
            bos_token_id=tokenizer.eos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
            num_labels=1,
        )
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = model_class(config)
        if countdown and isinstance(model, GPTNeoXForCausalLM):
            plant_countdown(model, tokenizer)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def examples_for(script: str, prepared: Path, tokenizer: PreTrainedTokenizerFast) -> list[Example]:
    """The script's rows with their token counts, leaving out any that one side would cut or drop."""
    if script in ("reward_model", "dpo"):
        rows = read_rows(prepared / "preferences/train.jsonl")
        columns = ["chosen", "rejected"]
        longest = MAX_LENGTH - PROMPT_LENGTH
    else:
        rows = read_rows(prepared / "sft/train.jsonl")
        columns = ["completion"]
        longest = RESPONSE_LENGTH
    ids = {column: tokenizer([row[column] for row in rows])["input_ids"] for column in ["prompt", *columns]}
    examples = []
    for i, row in enumerate(rows):
        prompt = len(ids["prompt"][i])
        responses = [len(ids[column][i]) + 1 for column in columns]
        is_tie = "chosen" in columns and row["chosen"] == row["rejected"]
        if prompt >= PROMPT_LENGTH or max(responses) > longest or is_tie:
            continue
        if script in RESPONSES_PER_PROMPT:
            marked = {"prompt": row["prompt"] + COUNTDOWN[responses[0]][0]}
            examples.append(Example(marked, prompt + 1, responses * RESPONSES_PER_PROMPT[script]))
        else:
            examples.append(Example({column: row[column] for column in ids}, prompt, responses))
    return examples


def long_examples(
    prepared: Path, tokenizer: PreTrainedTokenizerFast, prompt: int, responses: list[int]
) -> list[Example]:
    """The starts of posts, for GRPO. Its policy has no countdown, so it all but never stops."""
    posts = tokenizer([row["prompt"] for row in read_rows(prepared / "sft/train.jsonl")])["input_ids"]
    starts = [tokenizer.decode(ids[:prompt]) for ids in posts if len(ids) > prompt]
    return [Example({"prompt": start}, prompt, responses) for start in starts]


def choose(script: str, examples: list[Example], batch_size: int, typical: bool = True) -> list[Example]:
    """One global batch: at evenly spaced quantiles of length, so that a small one is typical too, or at random."""
    count = batch_size
    if examples and script in GROUPED:
        count = batch_size // len(examples[0].responses)
    if count > len(examples):
        raise SystemExit(f"--data has {len(examples)} usable rows for {script}, and its batch takes {count}")
    if not typical:
        return random.Random(0).sample(examples, count)
    ranked = sorted(examples, key=lambda example: example.prompt + max(example.responses))
    return [ranked[(2 * i + 1) * len(ranked) // (2 * count)] for i in range(count)]


def save_batch(batch: list[Example], path: Path) -> Lengths:
    write_rows(path, (example.row for example in batch))
    return [(example.prompt, example.responses) for example in batch]

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "transformers>=5.25", "accelerate>=1.16", "datasets>=5.2", "peft>=0.22", "tyro>=1.0.17",
#     "wandb>=0.32", "pillow",
# ]
# ///
"""Supervised fine-tuning, the first stage of RLHF (Stiennon et al. 2020, arXiv 2009.01325).

    loss = −mean over the global batch's trained tokens of log π(token | the tokens before it)

The trained tokens are the completion with its EOS, or the assistant's turns. The defaults are those of Huang et al.
(arXiv 2403.17031) on eight GPUs: on N, multiply --gradient_accumulation_steps by 8/N.

    python -m benchmark.prepare tldr --out data/tldr
    accelerate launch sft.py --bf16 --model_name_or_path EleutherAI/pythia-1b-deduped --dataset_name data/tldr/sft
"""

import atexit
import copy
import glob
import hashlib
import importlib.util
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import traceback
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import partial
from itertools import dropwhile, groupby, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal

import accelerate
import datasets
import filelock
import numpy as np
import torch
import transformers
import tyro
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.checkpointing import load_custom_state, save_custom_state
from accelerate.utils import gather_object, parse_flag_from_env, reduce
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.integrations import sdpa_attention
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.utils import cached_file
from transformers.utils.versions import require_version

if TYPE_CHECKING:  # these are slow to import, or optional
    import wandb
    from peft.tuners.lora import LoraLayer

# ---- Arguments -------------------------------------------------------------------------------------------------------


@dataclass
class Args:
    model_name_or_path: str  # hub id or folder of a causal language model
    dataset_name: str  # hub id, folder or file (jsonl, json, csv, tsv, parquet) with completions, messages or text
    output_dir: Path = Path("runs/sft")  # where the model, metrics and checkpoints go
    model_revision: str | None = None  # the model's branch, tag or commit on the hub
    dataset_config: str | None = None  # the dataset's configuration on the hub
    dataset_train_split: str = "train"  # the split to train on; a single file is used whole
    eval_dataset_name: str | None = None  # evaluation data, if it is not a split of --dataset_name
    dataset_eval_split: str | None = None  # the split to evaluate on ("validation" for --eval_dataset_name)
    max_eval_samples: int | None = None  # evaluate on the first rows only
    chat_template_path: str | None = None  # a .jinja file, or a model whose chat template to take
    eos_token: str | None = None  # the token that ends a response, such as <|im_end|> with a new template
    max_prompt_length: int | None = None  # longer plain text loses its start, and a longer chat is skipped
    max_length: int | None = None  # tokens in a prompt and one response, if fewer than the context holds
    num_train_epochs: float = 1.0  # passes over the data
    max_steps: int | None = None  # the number of updates, in place of --num_train_epochs; 0 only evaluates
    train_on_prompt: bool = False  # train on every token, as the N+ TL;DR recipe does

    # Optimization
    world_size: int | None = None  # refuse a launch with another number of processes
    per_device_train_batch_size: int = 1  # rows in one forward pass
    gradient_accumulation_steps: int = 16  # forward passes of each process in an optimizer step
    learning_rate: float = 3e-6  # AdamW's peak learning rate
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "cosine"  # the rate's course after the warm-up
    warmup_steps: int = 0  # updates in which the learning rate rises from 0
    weight_decay: float = 0.01  # AdamW's weight decay, on all weights
    adam_epsilon: float = 1e-5  # AdamW's epsilon
    max_grad_norm: float = 0.0  # clip the gradient to this norm; 0 does not clip
    seed: int = 1  # fixes the data order, new weights and samples

    # Memory and speed
    bf16: bool = False  # mixed precision in bfloat16, the usual choice on a GPU
    fp16: bool = False  # mixed precision in float16, for older GPUs
    torch_compile: bool = False  # fuse kernels with torch.compile, which takes a minute or so at the start
    gradient_checkpointing: bool = False  # recompute each layer in the backward pass
    lora_r: int = 0  # rank of LoRA adapters; 0 trains all weights
    lora_alpha: int = 32  # adapters are scaled by lora_alpha / lora_r
    lora_target_modules: tuple[str, ...] = ("all-linear",)  # the layers to adapt; all-linear leaves out lm_head
    loraplus_lr_ratio: float = 1.0  # the B matrices' learning rate over the others' (LoRA+, arXiv 2402.12354)
    load_in_4bit: bool = False  # hold frozen weights in NF4 (QLoRA); needs --lora_r

    # Logging and checkpoints
    eval_steps: int = 0  # updates between evaluations; 0 evaluates at the start and the end only
    save_steps: int = 0  # updates between the checkpoints that stay; others come every few minutes, until the run ends
    save_total_limit: int = 2  # how many of those that stay to keep; 0 keeps all
    resume: bool = False  # continue from the newest checkpoint in --output_dir, or start afresh if there is none
    report_to: Literal["none", "wandb"] = "none"  # also log to wandb, in the project that WANDB_PROJECT names
    run_name: str | None = None  # the run's name on wandb, if not the output folder's
    push_to_hub: bool = False  # upload the final model to a private repository on the hub
    hub_model_id: str | None = None  # that repository's name, if not the output folder's

    # Set at start-up
    num_rows: int = field(init=False)  # of the training data
    local_batch_size: int = field(init=False)  # rows of one process in an update
    batch_size: int = field(init=False)  # rows of all processes in an update
    updates_per_epoch: int = field(init=False)
    num_updates: int = field(init=False)
    dtype: torch.dtype = field(init=False)  # of computation and of frozen weights
    zero_stage: int | None = field(init=False)
    algorithm: str = field(init=False, default="sft")  # its name in args.json and in reports

    def derive_sizes(self, world_size: int, num_rows: int) -> None:
        self.world_size = world_size
        self.num_rows = num_rows
        self.local_batch_size = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.batch_size = self.local_batch_size * world_size
        self.updates_per_epoch = math.ceil(num_rows / self.batch_size)
        self.num_updates = math.ceil(self.num_train_epochs * self.updates_per_epoch)
        if self.max_steps is not None:
            self.num_updates = self.max_steps

    def __post_init__(self) -> None:
        check_offline_flags(self)


# ---- The algorithm ---------------------------------------------------------------------------------------------------


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, its entropy, and whether it was the likeliest: [tokens] each, from [tokens, vocabulary]."""
    logprobs = logits.log_softmax(-1)
    taken = logprobs.gather(1, targets[:, None])[:, 0]
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return -taken, entropy, taken == logprobs.detach().amax(-1)


def main(args: Args) -> None:
    accelerator = start(args)
    run = Run(args, accelerator)
    encoder = Encoder(args.model_name_or_path, args)
    layout = offline_layout(args, encoder, "example")
    train_data, eval_data = load_splits(args, encoder, layout, partial(tokenize_demonstration, args.train_on_prompt))
    check_stop_token(args, encoder, *fetch(train_data, [0]))
    args.derive_sizes(accelerator.num_processes, len(train_data))
    run.compare(train_data, eval_data, ["model_name_or_path"])

    policy = LanguageModel(args, encoder, args.model_name_or_path, train=True)
    model, optimizer = prepare(args, accelerator, policy)

    def summed_loss(batch: list[Row], meter: Meter) -> Tensor:
        losses, entropy, correct = model(batch, token_losses)  # [rows, width] each
        weights = pad([row.masks[0] for row in batch]) * tensor([[row.weight] for row in batch])
        meter.add({"loss": losses, "entropy": entropy, "mean_token_accuracy": correct}, weights)
        return (losses * weights).sum()

    @torch.no_grad()
    def evaluate(data: Dataset) -> None:
        meter = Meter()
        for batches in in_order(args, run, data, "evaluation"):
            for batch in batches:
                summed_loss(batch, meter)
        prompts = [row.columns["prompt"] for row in fetch(data, range(min(8, len(data))))]
        samples = []
        for prompt, completion in zip(prompts, greedy_samples(args, policy.model, encoder, prompts), strict=True):
            samples.append({"prompt": encoder.tokenizer.decode(prompt), "completion": completion})
        run.log("eval", meter.means(), samples)

    run.begin(model, optimizer, policy.model, encoder)
    for step in progress(range(run.step + 1, args.num_updates + 1), "training"):
        if eval_data and run.is_evaluation_due():
            evaluate(eval_data)
        began = time.perf_counter()
        meter = Meter()
        learning_rate = set_learning_rate(args, optimizer, step)

        # 1. Count the trained tokens of the global batch, so that no layout changes the mean.
        rows = rows_at(args, train_data, step)
        num_tokens = sum(row.weight * sum(row.masks[0]) for row in rows) or 1

        # 2. Update. The optimizer steps after this process's last micro-batch.
        for batch in micro_batches(args, rows):
            with accelerator.accumulate(model):
                loss = summed_loss(batch, meter) / num_tokens
                optimize(args, accelerator, model, optimizer, loss, meter)

        # 3. Log, and save a checkpoint if it is time.
        run.step = step
        log_update(args, run, meter.means() | {"learning_rate": learning_rate}, began)
        run.save_if_due()

    run.save_final_model()
    if eval_data:
        evaluate(eval_data)
    run.finish()


# ---- Batches ---------------------------------------------------------------------------------------------------------


Chat = list[dict]  # messages, each with a role and a content


@dataclass
class Sequence:
    prompt: list[int]
    response: list[int]
    mask: list[bool]  # for each token of the response, whether it counts in the loss

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


def rows_at(args: Args, data: Dataset, step: int) -> list["Row"]:
    """The global batch of an update depends on the seed and the step alone."""
    epoch, batch = divmod(step - 1, args.updates_per_epoch)
    order = np.random.default_rng([args.seed, epoch]).permutation(len(data))
    return fetch(data, order[batch * args.batch_size : (batch + 1) * args.batch_size])


def micro_batches(args: Args, rows: list["Row"]) -> list[list["Row"]]:
    """This process's share of a global batch, sorted so that it pads little. Rows of weight 0 fill up a short one."""
    rows = sorted(rows, key=lambda row: -len(row.prompt) - sum(map(len, row.responses)))
    rows += [replace(rows[-1], weight=0.0)] * (args.batch_size - len(rows))
    return chunks(rows, args.per_device_train_batch_size)[PartialState().process_index :: args.world_size]


def in_order(args: Args, run: "Run", data: Dataset, purpose: str) -> Iterator[list[list["Row"]]]:
    """One pass over the data, shortest rows first: this process's micro-batches, a global batch at a time."""
    order = np.argsort(data["length"][:], kind="stable").tolist()
    for indices in progress(chunks(order, args.batch_size), purpose):
        num_batches = math.ceil(len(indices) * args.gradient_accumulation_steps / args.batch_size)
        yield micro_batches(args, fetch(data, indices))[:num_batches]
        run.stop_if_asked()


def log_update(args: Args, run: "Run", metrics: dict[str, float], began: float) -> None:
    run.log("train", metrics | {"epoch": run.step / args.updates_per_epoch, "seconds": time.perf_counter() - began})


# ---- Networks --------------------------------------------------------------------------------------------------------


LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**24
Reader = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # logits [tokens, vocabulary], targets -> [tokens] each


class LanguageModel(nn.Module):
    """The whole pass lies inside `forward`: outside it, DDP would not average the gradients."""

    def __init__(self, args: Args, encoder: "Encoder", name: str, train: bool = False) -> None:
        super().__init__()
        self.model = add_new_tokens(args, encoder, load_policy(args, encoder, name, train))
        if train:
            make_trainable(args, self.model)
        self.head = Head(args, self.model, temperature=1.0)

    def forward(self, rows: list["Row"], read: Reader) -> list[Tensor]:
        """What `read` makes of the logits at each token of the responses: [rows, width] each."""
        batch = collate([[Sequence(row.prompt, row.responses[0], row.masks[0])] for row in rows])
        return self.head(self.head.backbone(**batch.inputs)[0], batch, read)

    def probe(self) -> None:
        self.head.probe()


class Head:
    """The vocabulary head, run at response tokens only, and a chunk of them at a time."""

    def __init__(self, args: Args, model: Model, temperature: float) -> None:
        config = model.config.get_text_config()
        self.args = args
        self.model = model
        self.temperature = temperature
        self.backbone = model.base_model
        if self.backbone is model:  # Llama 4 names no base model
            self.backbone = model.get_decoder().model
        self.layer = model.get_output_embeddings()
        self.cap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
        self.scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)  # Cohere
        self.vocab_size = config.vocab_size
        self.fused_finish = torch.compile(self.finish, dynamic=True, disable=not args.torch_compile)

    def __call__(self, hidden: Tensor, batch: "Batch", read: Reader) -> list[Tensor]:
        """`read(logits, targets)` as [responses, width], with 0 past each response's end."""
        hidden = hidden.flatten(0, 1)[batch.index[:, :-1][batch.inside]]  # [tokens, hidden], before each token
        targets = batch.inputs["input_ids"].flatten()[batch.index[:, 1:][batch.inside]]  # [tokens]
        num_tokens = len(hidden)
        if self.args.zero_stage == 3:  # every process must call the layer equally often
            num_tokens = max(gather_object([num_tokens]))
        size = LOGITS_PER_CHUNK // self.vocab_size
        cuts = [-cut for cut in reversed(range(size, num_tokens, size))]  # from the end, so that the last chunk is full
        *earlier, last = zip(hidden.tensor_split(cuts), targets.tensor_split(cuts), strict=True)

        # Only the last chunk keeps its logits. The backward pass computes the others again.
        outputs = [checkpoint(self.read_chunk, *chunk, read, use_reentrant=False) for chunk in earlier]
        outputs.append(self.read_chunk(*last, read))
        joined = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
        return [values.new_zeros(batch.inside.shape).masked_scatter(batch.inside, values) for values in joined]

    def read_chunk(self, hidden: Tensor, targets: Tensor, read: Reader) -> tuple[Tensor, ...]:
        return self.fused_finish(self.layer(hidden), targets, read)

    def finish(self, logits: Tensor, targets: Tensor, read: Reader) -> tuple[Tensor, ...]:
        logits = logits.float()
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        if self.scale != self.temperature:
            logits = logits * (self.scale / self.temperature)
        return read(logits, targets)

    def probe(self) -> None:
        """A model that does more to its logits than `finish` knows of computes them itself, at every token."""
        ids = tensor([[1, 2, 3, 2]])
        with blame(f"{self.model.name_or_path} does not run with these flags"):
            theirs = self.model(ids).logits / self.temperature
        [ours] = self.finish(self.layer(self.backbone(ids)[0]), ids, lambda logits, _: (logits,))
        tolerance = 1e-5 if self.args.dtype == torch.float32 else 2e-2
        if (ours - theirs).norm() < tolerance * ours.norm():
            return
        self.backbone = self.model
        self.layer = nn.Identity()
        self.cap = None
        self.scale = 1
        say(f"{self.model.name_or_path}: plain path (its own head)")


@dataclass
class Batch:
    inputs: dict  # for the backbone: [rows, length]
    lengths: list[int]  # of the rows, without padding
    index: Tensor  # [responses, 1 + width]: the flat positions of the prompt's last token and of the response's tokens
    inside: Tensor  # [responses, width]: False past each response's end


def collate(rows: list[list[Sequence]], width: int = 0) -> Batch:
    """Each row as [its prompt, its responses, padding]. Causal attention never sees that padding, and needs no mask."""
    ids = [row[0].prompt + flatten(sequence.response for sequence in row) for row in rows]
    lengths = [len(row) for row in ids]
    index = []
    for i, row in enumerate(rows):
        prompt_end = i * max(lengths) + len(row[0].prompt)
        start = prompt_end
        for sequence in row:
            end = start + len(sequence.response)
            index.append([prompt_end - 1, *range(start, end)])
            start = end
    inside = pad([[True] * len(sequence.response) for sequence in flatten(rows)], width).bool()
    return Batch({"input_ids": pad(ids), "use_cache": False}, lengths, pad(index, 1 + width), inside)


@torch.no_grad()
def greedy_samples(args: Args, model: Model, encoder: "Encoder", prompts: list[list[int]]) -> list[str]:
    """All processes decode the same prompts, which keeps them in step under ZeRO-3."""
    ids, mask = pad_left(prompts)
    with autocast(args):
        tokens = model.generate(ids, attention_mask=mask, max_new_tokens=min(64, encoder.context - ids.shape[1]))
    return encoder.tokenizer.batch_decode(tokens[:, ids.shape[1] :], skip_special_tokens=True)


# ---- Data ------------------------------------------------------------------------------------------------------------


MARK = "~%HERE%~"  # finds a message in what a chat template writes


@dataclass
class Row:
    prompt: list[int]
    responses: list[list[int]] = field(default_factory=list)
    masks: list[list[bool]] = field(default_factory=list)  # of each response: True where the assistant wrote it
    columns: dict = field(default_factory=dict)  # what else the algorithm needs of it
    truncated: bool = False
    number: int = 0  # its place in the dataset, from 1
    weight: float = 1.0  # in an offline loss and its logs; 0 for a row that only fills up a batch


@dataclass
class Layout:
    """What this script wants of a row. tools/convert_data.py is told the same."""

    kind: str  # "prompt", "example" (with one answer) or "pair"; for a reward model, "scored_example" or "scored_pair"
    max_prompt_length: int
    max_length: int  # of a prompt with one answer; or, if there is none, the room that the context leaves to a prompt
    columns: tuple[str, ...] = ()  # further columns that the script reads
    for_functions: bool = False  # whether all other columns go to the user's functions


class NotPlain(Exception):
    """A file or a row that tools/convert_data.py must read for us."""


class Skipped(Exception):
    """A row that is counted and left out."""


class BadRow(Exception):
    """A row that stops the run."""


def expect_plain(condition: object, problem: str) -> None:
    if not condition:
        raise NotPlain(problem)


def offline_layout(args: Args, encoder: "Encoder", kind: str, columns: tuple[str, ...] = ()) -> Layout:
    max_prompt_length = min(args.max_prompt_length or sys.maxsize, encoder.context)
    max_length = min(args.max_length or sys.maxsize, encoder.context)
    return Layout(kind, max_prompt_length, max_length, columns)


def tokenize_demonstration(train_on_prompt: bool, encoder: "Encoder", layout: Layout, record: dict) -> Row:
    """A whole `text`, or what `tokenize_example` takes."""
    if "text" in record and not record.keys() & {"prompt", "completion", "messages", "tokenized"}:
        text = as_text(record.pop("text"))
        ids = encoder.encode_prompt(text)
        stop_names = tuple(filter(None, encoder.tokenizer.convert_ids_to_tokens(encoder.stop_ids)))
        expect_plain(not text.rstrip().endswith(stop_names), "a text ends with a stop token")
        row = fit(encoder, layout, ids[:1], [ids[1:] + encoder.stop_ids[:1]])  # nothing predicts the first token
    else:
        row = tokenize_example(encode_turns, encoder, layout, record)
    row.columns["prompt"] = row.prompt  # which the samples continue
    if train_on_prompt:
        response = row.prompt[1:] + row.responses[0]
        return replace(row, prompt=row.prompt[:1], responses=[response], masks=[[True] * len(response)])
    return row


def tokenize_example(encode_chat: "ChatEncoder", encoder: "Encoder", layout: Layout, record: dict) -> Row:
    """A `prompt` with its `completion`, a chat in `messages`, or the chosen side of a pair."""
    if "tokenized" in record:
        return take_tokenized(encoder, layout, record, num_answers=1)
    if "completion" in record:
        prompt = record.pop("prompt", None)
        answer = record.pop("completion")
    elif "messages" in record:
        chat = as_chat(encoder, record.pop("messages"))
        roles = [message["role"] for message in chat]
        expect_plain("assistant" in roles, "a chat has no answer")
        prompt = chat[: roles.index("assistant")]
        answer = chat[len(prompt) :]
    else:
        prompt, [answer, _] = pop_pair(record)
    return to_row(encode_chat, encoder, layout, prompt, [answer])


def pop_pair(record: dict) -> tuple[object, list[object]]:
    expect_plain({"prompt", "chosen", "rejected"} <= record.keys(), f"its columns are {list(record)}")
    answers = [record.pop("chosen"), record.pop("rejected")]
    expect_plain(all(len(answer) == 1 for answer in answers if isinstance(answer, list)), "an answer has several turns")
    return record.pop("prompt"), answers


def to_row(encode_chat: "ChatEncoder", encoder: "Encoder", layout: Layout, prompt: object, answers: list) -> Row:
    """All are text, or all are chats."""
    if not isinstance(prompt, list):
        texts = [as_text(answer) for answer in answers]
        if not all(text.strip() for text in texts):
            raise Skipped("an empty answer")
        expect_plain(not any(map(encoder.markers.search, texts)), "an answer quotes a special token")
        responses = [encoder.encode_continuation(text) + encoder.stop_ids[:1] for text in texts]
        return fit(encoder, layout, encoder.encode_prompt(as_text(prompt)), responses)

    prompt = as_chat(encoder, prompt)
    expect_plain(prompt[-1]["role"] != "assistant", "a prompt ends with the assistant's turn")
    sides = []
    for answer in answers:
        answer = as_chat(encoder, answer)
        expect_plain(answer[0]["role"] == answer[-1]["role"] == "assistant", "an answer is not the assistant's")
        if not any(message["content"].strip() for message in answer if message["role"] == "assistant"):
            raise Skipped("an empty answer")
        encoder.check(prompt + answer)
        is_written = answer[-1]["content"].strip() in encoder.render(prompt + answer)
        expect_plain(is_written, "the chat template changes an answer")
        sides.append(encode_chat(encoder, prompt, answer))
    for side in sides:
        expect_plain(side.prompt == sides[0].prompt, "the chat template writes a prompt in two ways")
        expect_plain(
            len(side.prompt) <= layout.max_prompt_length and len(side) <= layout.max_length, "a chat is too long"
        )
    return Row(sides[0].prompt, [side.response for side in sides], [side.mask for side in sides])


ChatEncoder = Callable[["Encoder", Chat, Chat], Sequence]  # from a prompt and its answer


def encode_turns(encoder: "Encoder", prompt: Chat, answer: Chat) -> Sequence:
    """Each of the assistant's turns in the answer is trained, from where generation would start through its stop id."""
    text = encoder.render(prompt + answer)
    starts = []
    for i, message in enumerate(answer):
        if message["role"] == "assistant":
            opening = encoder.render(prompt + answer[:i], add_generation_prompt=True)
            expect_plain(text.startswith(opening), "the chat template rewrites earlier turns")
            starts.append(len(opening))
    sequence = Sequence(encoder.encode(text[: starts[0]]), [], [])
    for start, end in pairwise([*starts, len(text)]):
        ids = encoder.encode_continuation(text[start:end])  # a turn, and all up to the next one
        stops = [t for t, token in enumerate(ids) if token in encoder.stop_ids]
        expect_plain(stops, "the chat template ends a turn with no stop token")
        if end == len(text):
            ids = ids[: stops[0] + 1]
        sequence.response += ids
        sequence.mask += [t <= stops[0] for t in range(len(ids))]
    return sequence


def fit(encoder: "Encoder", layout: Layout, prompt: list[int], responses: list[list[int]]) -> Row:
    """Long text loses the start of its prompt. If under 16 tokens of that would be left, the responses are cut too."""
    room = layout.max_length - max(map(len, responses))
    if room < min(16, layout.max_length // 2):
        room = layout.max_length // 2
    kept = encoder.keep_end(prompt, min(layout.max_prompt_length, room))
    cut = [response[: layout.max_length - len(kept)] for response in responses]
    masks = [[True] * len(response) for response in cut]
    return Row(kept, cut, masks, truncated=kept != prompt or cut != responses)


def as_text(cell: object) -> str:
    if not isinstance(cell, str):
        raise NotPlain("a column is missing, or holds no text")
    expect_plain(not re.match(r"""(?s)\s*[\[{].*['"](role|value)['"]\s*:""", cell), "a chat is stored as text")
    expect_plain(not re.search("[\ud800-\udfff\ufdd0]", cell), "a text holds an invalid character")
    return cell


def as_chat(encoder: "Encoder", cell: object) -> Chat:
    if not isinstance(cell, list) or not cell:
        raise NotPlain("a cell holds no messages")
    for message in cell:
        expect_plain(isinstance(message, dict) and message.keys() == {"role", "content"}, "a message has other keys")
        expect_plain(message["role"] in ("system", "user", "assistant"), "a message has another role")
        expect_plain(not encoder.markers.search(as_text(message["content"])), "a message quotes a special token")
    return cell


def take_tokenized(encoder: "Encoder", layout: Layout, record: dict, num_answers: int) -> Row:
    """The ids in `tokenized`, from tools/convert_data.py or from the user. They stand for the row's text."""
    for name in "prompt completion chosen rejected messages text system tools chat_template_kwargs".split():
        record.pop(name, None)
    given = record.pop("tokenized")
    expect_plain(given, "`tokenized` is empty")
    if not isinstance(given, dict) or not {"prompt"} <= given.keys() <= {"prompt", "responses", "masks", "truncated"}:
        raise BadRow("`tokenized` must hold ids as `prompt` and `responses`, and may hold `masks`")
    row = Row(**{key: value for key, value in given.items() if value is not None})
    parts = [row.prompt, *row.responses]
    for ids in parts:
        if not isinstance(ids, list) or not ids or not all(token in range(encoder.vocab_size) for token in ids):
            raise BadRow("`tokenized` holds something else than lists of this model's ids")
    row.masks = row.masks or [[True] * len(response) for response in row.responses]
    lengths = [len(response) for response in row.responses]
    if len(lengths) != num_answers or lengths != [len(mask) for mask in row.masks] or not all(map(any, row.masks)):
        raise BadRow(f"`tokenized` needs {num_answers} responses, with masks that are as long and not all false")
    if len(row.prompt) + max(lengths, default=0) > layout.max_length:
        raise BadRow(f"`tokenized` has more than {layout.max_length} tokens")
    return row


def load_splits(args: Args, encoder: "Encoder", layout: Layout, tokenize: Callable) -> tuple[Dataset, Dataset | None]:
    """The training and the evaluation data."""
    train_data = load_data(args, encoder, layout, tokenize, args.dataset_name, args.dataset_train_split)
    show_row(encoder, *fetch(train_data, [0]))
    name = args.eval_dataset_name or args.dataset_name
    split = args.dataset_eval_split or "validation"
    if not args.eval_dataset_name and not split.startswith("train["):  # any source has slices
        if not args.dataset_eval_split or Path(name).is_file():
            say("no evaluation: that needs --eval_dataset_name, or --dataset_eval_split of a folder or a hub id")
            return train_data, None
        is_one_split = Path(name, "state.json").exists()  # as `save_to_disk` writes it
        require(not is_one_split, f"{name} has no split `{split}`: give --eval_dataset_name, or a slice of train")
    return train_data, load_data(args, encoder, layout, tokenize, name, split, args.max_eval_samples)


def load_data(
    args: Args, encoder: "Encoder", layout: Layout, tokenize: Callable, name: str, split: str, limit: int | None = None
) -> Dataset:
    """Plain data is read here. Other data is first made plain by tools/convert_data.py, or else tokenized by it."""
    config = args.dataset_config if name == args.dataset_name else None
    work = partial(tokenize_record, tokenize, encoder, layout)
    request = {"name": name, "config": config, "split": split, "limit": limit} | asdict(layout)

    data, problems = tokenize_all(work, name, config, split, limit)
    if problems:  # have the file and its layout converted
        path = convert(args, encoder, request | {"tokenize": []}, problems)
        data, problems = tokenize_all(work, path)
    if problems:  # have the rows that are still not plain tokenized
        path = convert(args, encoder, request | {"tokenize": list(problems)}, problems)
        data, problems = tokenize_all(work, path)

    table = data.select_columns(["length", "outcome", "note"]).to_pandas()
    bad = table.note[table.outcome.isin(["BadRow", "NotPlain"])]
    if len(bad):
        raise Refusal(f"{name}: row {bad.index[0] + 1}: {bad.iloc[0]}")
    counts = ", ".join(f"{count} {note}" for note, count in table.note.value_counts().items())
    lengths = table.length[table.outcome == "Row"]
    require(len(lengths), f"{name} has no usable row: {counts}")
    data = data.select(lengths.index.to_numpy())
    others = "for the functions" if layout.for_functions else "not read"
    say(f"{name}: {counts}; tokens: mean {lengths.mean():.0f}, max {lengths.max()}; {others}: {unread_columns(data)}")
    return data


def tokenize_all(
    work: Callable, name: str, config: str | None = None, split: str = "train", limit: int | None = None
) -> tuple[Dataset, dict[int, str]]:
    """The tokenized rows, in a memory-mapped cache, and by number why some are not plain. 0 is the file itself."""
    with PartialState().local_main_process_first():  # the machine's other processes then find the cache
        try:
            data = read_records(name, config, split)
        except NotPlain as problem:
            return Dataset.from_list([]), {0: str(problem)}
        if limit and limit < len(data):
            data = data.take(limit)
        num_proc = min(os.cpu_count() or 1, len(data) // 20_000) or None
        names = data.column_names
        data = data.map(work, with_indices=True, remove_columns=names, num_proc=num_proc, writer_batch_size=100)
    notes = zip(data["outcome"][:], data["note"][:], strict=True)
    return data, {number: note for number, (outcome, note) in enumerate(notes, 1) if outcome == "NotPlain"}


def read_records(name: str, config: str | None, split: str) -> Dataset:
    """JSON lines stay text, as Arrow's reader would turn a string such as "2024-01-01" into another type."""
    path = Path(name)
    if not path.exists():
        require(not name.endswith((".jsonl", ".gz", ".parquet", ".json", ".csv", ".tsv")), f"No such file: {name}")
        with blame(f"{name} (no such file, so taken as a hub id)"):
            if datasets.load_dataset_builder(name, config).name == "parquet":
                return datasets.load_dataset(name, config, split=split)
        raise NotPlain("it is not stored as Parquet")
    if not config and list(path.glob(f"{glob.escape(split)}*")) == [path / f"{split}.jsonl"]:
        path = path / f"{split}.jsonl"
    is_plain = path.name.endswith((".jsonl", ".jsonl.gz", ".parquet")) and path.is_file() and "[" not in split
    expect_plain(is_plain, "it is not a whole file of JSON lines or Parquet")
    with path.open("rb") as file:  # the cache goes by content
        cache_dir = os.path.join(
            datasets.config.HF_DATASETS_CACHE, hashlib.file_digest(file, "sha256").hexdigest()[:16]
        )
    try:
        if path.suffix == ".parquet":
            return Dataset.from_parquet(glob.escape(str(path)), cache_dir=cache_dir)
        return Dataset.from_text(glob.escape(str(path)), cache_dir=cache_dir).rename_column("text", "json")
    except (datasets.exceptions.DatasetGenerationError, OSError, ValueError) as error:
        raise NotPlain(f"it cannot be read: {error.__cause__ or error}") from None


def tokenize_record(tokenize: Callable, encoder: "Encoder", layout: Layout, record: dict, i: int) -> dict:
    """`tokenize` pops the columns that it reads, and returns a Row or raises one of the three exceptions above."""
    try:
        record = parse_record(record)
        if record.get("skipped_for"):
            raise Skipped(record["skipped_for"])
        row = tokenize(encoder, layout, record)
        unread = {name for name, cell in record.items() if cell not in (None, "", []) and cell == cell}  # not NaN
        doubtful = {"system", "input", "history", "functions", "tools", "chat_template_kwargs", "image", "images"}
        if not layout.for_functions:
            doubtful.add("label")
        expect_plain(not unread & doubtful, f"{sorted(unread & doubtful)} may hold a part of the question or the label")
    except (NotPlain, Skipped, BadRow) as problem:
        note = f"skipped for {problem}" if isinstance(problem, Skipped) else str(problem)
        return {"outcome": type(problem).__name__, "note": note, "row": "", "length": 0, "checksum": 0, "unread": ""}
    row.number = i + 1
    text = json.dumps(vars(row), default=str)
    return {
        "outcome": "Row",
        "note": "truncated" if row.truncated else "whole",
        "row": text,  # as JSON, or Arrow would give each row the keys and the types of the others
        "length": len(row.prompt) + max(map(len, row.responses), default=0),
        "checksum": zlib.crc32(text.encode()),
        "unread": "\n".join(sorted(unread)),
    }


def parse_record(record: dict) -> dict:
    expect_plain(sum(len(str(cell)) for cell in record.values()) <= 10_000_000, "it has over 10,000,000 characters")
    if list(record) == ["json"]:
        try:
            record = copy.deepcopy(json.loads(record["json"]))  # the copy only tests that it is not nested too deeply
        except (ValueError, RecursionError):
            raise NotPlain("it is not JSON, or is nested too deeply") from None
        expect_plain(isinstance(record, dict), "it does not name its columns")
    columns = {name.strip().lower(): cell for name, cell in record.items()}
    expect_plain(len(columns) == len(record), "two columns have one name")
    return columns


def convert(args: Args, encoder: "Encoder", request: dict, problems: dict[int, str]) -> str:
    """Have tools/convert_data.py write JSON lines into the run's folder, and return their path."""
    number, problem = next(iter(problems.items()))
    reason = f"{request['name']}: row {number}: {problem}" if number else f"{request['name']}: {problem}"
    with TemporaryDirectory() as folder:
        encoder.tokenizer.save_pretrained(folder)
        setting = {
            "format": 1,
            "folder": str(args.output_dir.absolute() / "converted"),
            "tokenizer": folder,
            "has_template": bool(encoder.tokenizer.chat_template),
            "stop_ids": encoder.stop_ids,
        }
        path = run_tool(reason, "convert_data", "--request", stdin=json.dumps(request | setting))
    say(f"{reason}, so tools/convert_data.py wrote {path}")
    return path


def fetch(data: Dataset, indices: Iterable[int]) -> list[Row]:
    return [Row(**json.loads(text)) for text in data[[int(i) for i in indices]]["row"]]


def unread_columns(data: Dataset) -> list[str]:
    return sorted({name for names in set(data["unread"][:]) for name in names.splitlines()})


def show_row(encoder: "Encoder", row: Row) -> None:
    """Print a row as the model reads it, with the middle of each long part left out."""
    for response, mask in zip(row.responses or [[]], row.masks or [[]], strict=True):
        tokens = zip([False] * len(row.prompt) + mask, row.prompt + response, strict=True)
        text = ""
        for is_trained, part in groupby(tokens, key=lambda pair: pair[0]):
            words = encoder.tokenizer.decode([token for _, token in part], clean_up_tokenization_spaces=False)
            if len(words) >= 200:
                words = f"{words[:90]} ... {words[-90:]}"
            text += f"[[{words}]]" if is_trained else words
        legend = ", with its [[trained part]]" if mask else ""
        say(f"row {row.number} as the model reads it{legend}: {text!r}")


class Encoder:
    """A model's tokenizer and chat template, with the ids that end a response and the length of its context."""

    def __init__(self, name: str, args: "Args | None" = None, spare: Tokenizer | None = None) -> None:
        """The policy's gets `args`, for its revision, template and EOS. One with no tokenizer files gets `spare`."""
        revision = args.model_revision if args else None
        self.config, self.tokenizer = load_config_and_tokenizer(name, revision)
        text_config = self.config.get_text_config()
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers' stand-in for missing files
            require(spare and abs(text_config.vocab_size - len(spare)) < 512, f"{name} has no tokenizer files")
            self.tokenizer = spare
        self.context = getattr(text_config, "max_position_embeddings", None) or sys.maxsize

        declared_stops = []
        with suppress(OSError):  # there need not be a generation config
            declared = GenerationConfig.from_pretrained(name, revision=revision).eos_token_id
            declared_stops = np.ravel(declared or []).tolist()
        self.known_stops = [self.tokenizer.eos_token_id, *declared_stops]  # which the model has learnt to write
        size = len(self.tokenizer)
        if args:
            set_chat_template(self.tokenizer, args.chat_template_path, args.eos_token)
        self.has_new_tokens = len(self.tokenizer) > size
        self.vocab_size = max(len(self.tokenizer), text_config.vocab_size)
        self.stop_ids = [i for i in dict.fromkeys([self.tokenizer.eos_token_id, *declared_stops]) if i is not None]

        self.newline = self.encode("\n")
        starters = (self.tokenizer.bos_token_id, self.tokenizer.cls_token_id)
        self.bos = [i for i in self.tokenizer.encode("a")[:1] if i in starters]  # if the tokenizer adds one
        self.find_markers()

    def find_markers(self) -> None:
        """Ask the template how it ends the assistant's turn, which is not always with a declared EOS."""
        question = {"role": "user", "content": "?"}
        chat = [question, {"role": "assistant", "content": f"?{MARK}"}]
        ending = []  # after the last turn
        between = []  # after an earlier one
        with suppress(NotPlain):
            ending = self.encode(self.render(chat).rpartition(MARK)[2])
            between = self.encode(self.render([*chat, question], add_generation_prompt=True).rpartition(MARK)[2])
        added = self.tokenizer.added_tokens_decoder
        if not set(between) & set(self.stop_ids):
            self.stop_ids += [i for i in ending if i in added and added[i].special and i not in self.stop_ids][:1]
        self.chat_ending = list(dropwhile(lambda i: i not in self.stop_ids, ending))  # from its stop id on

        # Inside a message, these names must stay text. Whitespace and <think> tags are tokens there too.
        names = [str(token) for i, token in added.items() if token.special or i in self.stop_ids + between]
        names = [name for name in names if name.strip() and not re.search(r"(?i)think\W$", name)]
        self.markers = re.compile("|".join(map(re.escape, [MARK, *names])))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_prompt(self, text: str) -> list[int]:
        """Plain text, with one BOS if the tokenizer uses that."""
        ids = self.encode(text)
        if not ids:
            raise Skipped("an empty prompt")
        return ids if ids[:1] == self.bos else self.bos + ids

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other text is read after a newline, or SentencePiece would put a space before it."""
        ids = self.encode("\n" + text)
        if ids[: len(self.newline)] == self.newline:
            return ids[len(self.newline) :]
        return self.encode(text)

    def keep_end(self, ids: list[int], length: int) -> list[int]:
        """Cut from the left, sparing a BOS."""
        if len(ids) <= length:
            return ids
        if length > 1 and ids[0] in (self.tokenizer.bos_token_id, *self.bos):
            return ids[:1] + ids[-(length - 1) :]
        return ids[-length:]

    def render(self, chat: Chat, **options: object) -> str:
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **options)
        except Exception as error:  # a template may raise anything
            raise NotPlain(f"the chat template fails ({error})") from None

    def check(self, chat: Chat, **options: object) -> None:
        """The template must write every message."""
        marks = {i: f"{MARK}{i}." for i, message in enumerate(chat) if message["content"].strip()}
        marked = [message.copy() for message in chat]
        for i, mark in marks.items():
            marked[i]["content"] += mark
        text = self.render(marked, **options)
        for i, mark in marks.items():
            expect_plain(mark in text, f"the chat template leaves out the text of message {i + 1} ({chat[i]['role']})")


def load_config_and_tokenizer(name: str, revision: str | None) -> tuple[PreTrainedConfig, Tokenizer]:
    with blame(name if Path(name).exists() else f"{name} (no such folder, so taken as a hub id)"):
        if transformers.utils.find_adapter_config_file(name, revision=revision):
            words = [name, "--revision", revision] if revision else [name]
            raise Refusal(f"{name} is an adapter: run `{tool_command('merge_adapter', *words)}`")
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        require(not config.is_encoder_decoder, f"{name} is an encoder-decoder: see examples/dpo_seq2seq.py")
        require(not hasattr(config, "quantization_config"), f"{name} is quantized: give its original")
        return config, AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def set_chat_template(tokenizer: Tokenizer, path: str | None, eos_token: str | None) -> None:
    """Take a template from a file or another model. That model's markers and the EOS become tokens if they are new."""
    with blame(f"--chat_template_path {path}"):
        if path and (Path(path).is_file() or path.endswith(".jinja")):
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8-sig")
        elif path:
            source = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
            tokenizer.chat_template = source.get_chat_template()
            special = [str(token) for token in source.added_tokens_decoder.values() if token.special]
            tokenizer.add_tokens([token for token in special if token in tokenizer.chat_template], special_tokens=True)
    if eos_token:
        tokenizer.add_special_tokens({"eos_token": eos_token})


# ---- Models and engines ----------------------------------------------------------------------------------------------


class Refusal(SystemExit):
    """A mistake of the user's, which ends the run with one line and no traceback."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"error: {problem}")
        self.problem = problem


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Refusal(problem)


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """For a library's call on the user's input: its exception becomes one line that names the flag or the file."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:900] or repr(error)
        raise Refusal(f"{culprit}: {cause}") from None


def require_positive(args: Args, *names: str) -> None:
    for name in names:
        require(getattr(args, name) is None or getattr(args, name) > 0, f"--{name} must be above 0")


def require_not_negative(args: Args, *names: str) -> None:
    for name in names:
        require(getattr(args, name) is None or getattr(args, name) >= 0, f"--{name} must not be negative")


def check_offline_flags(args: Args) -> None:
    require_positive(args, "num_train_epochs", "max_length")
    require_not_negative(args, "max_steps")
    require(args.max_length != 1, "--max_length must leave room for a prompt and a response")


def check_common_flags(args: Args) -> None:
    for name, value in vars(args).items():
        require(not isinstance(value, float) or math.isfinite(value), f"--{name} must be finite")
    require_positive(args, "per_device_train_batch_size", "gradient_accumulation_steps", "world_size")
    require_positive(args, "max_eval_samples", "max_prompt_length", "loraplus_lr_ratio")
    require_not_negative(args, "learning_rate", "warmup_steps", "weight_decay", "adam_epsilon", "max_grad_norm")
    require_not_negative(args, "seed", "lora_r", "lora_alpha", "eval_steps", "save_steps", "save_total_limit")
    if args.load_in_4bit or args.loraplus_lr_ratio != 1 or args.lora_target_modules != Args.lora_target_modules:
        require(args.lora_r, "--load_in_4bit, --loraplus_lr_ratio and --lora_target_modules need --lora_r")
    if args.fp16:
        require(torch.accelerator.is_available() and not args.bf16, "--fp16 needs a GPU, and no --bf16")


def check_machine() -> None:
    for requirement in ("torch>=2.11", "transformers>=5.25", "accelerate>=1.16", "datasets>=5.2"):
        with blame(f'pip install "{requirement}"'):  # an older transformers would sample without the context
            require_version(requirement)
    require(os.getenv("ACCELERATE_USE_FSDP") != "true", "FSDP is not supported: launch with DDP or DeepSpeed")
    wants_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if glob.glob("/dev/nvidia[0-9]*") and not torch.cuda.is_available() and not wants_cpu:
        problem = f"torch {torch.__version__} cannot use this machine's GPU"
        raise Refusal(f"{problem}: install a build that suits its driver, or set ACCELERATE_USE_CPU=true")


def start(args: Args) -> Accelerator:
    """Refuse what cannot work, then join the other processes. This also sets `args.dtype` and `args.zero_stage`."""
    check_common_flags(args)
    check_machine()
    if args.bf16 or args.fp16:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if args.bf16 else "fp16"
    os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(args.gradient_accumulation_steps)  # our flag rules
    if not sys.stdout.isatty():  # a log file gets plain lines
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
    accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=2))])
    world_size = accelerator.num_processes
    require(args.world_size in (None, world_size), f"--world_size is {args.world_size}, but {world_size} launched")
    args.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)

    plugin = accelerator.state.deepspeed_plugin
    args.zero_stage = plugin.zero_stage if plugin else None
    require(not (args.load_in_4bit and args.zero_stage == 3), "--load_in_4bit does not work with ZeRO-3")
    if plugin:
        plugin.deepspeed_config.update(
            train_batch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * world_size,
            train_micro_batch_size_per_gpu=args.per_device_train_batch_size,
            gradient_accumulation_steps=args.gradient_accumulation_steps,
            gradient_clipping=args.max_grad_norm,
            data_types={"grad_accum_dtype": "fp32"},
        )
    return accelerator


def say(message: str) -> None:
    """Print on the main process. The terminal may be gone, or `tee` may have died, and the run must still save."""
    if PartialState().is_main_process:
        with suppress(OSError):
            tqdm.write(message)
            sys.stdout.flush()


def complain(message: str) -> None:
    """Print on any process, and even from a signal's handler."""
    with suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="replace"))


def progress(items: Collection, purpose: str) -> Iterable:
    """A bar with the time left, on a terminal."""
    is_shown = PartialState().is_main_process and sys.stdout.isatty()
    return tqdm(items, purpose, file=sys.stdout, leave=False, disable=not is_shown)


def tensor(values: object) -> Tensor:
    return torch.as_tensor(values).to(PartialState().device, non_blocking=True)


def pad(rows: list[list], width: int = 0) -> Tensor:
    """Lists as one tensor of at least this width, with 0 past each one's end."""
    width = max(width, *map(len, rows))
    return tensor([row + [0] * (width - len(row)) for row in rows])


def pad_left(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The ids, and their attention mask."""
    ids = pad([row[::-1] for row in rows])
    mask = pad([[1] * len(row) for row in rows])
    return ids.flip(1), mask.flip(1)


def chunks(items: list, size: int) -> list[list]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def flatten(parts: Iterable[Iterable]) -> list:
    return [item for part in parts for item in part]


def tool_words(name: str) -> list[str]:
    """What follows `python` to run a program of tools/: the one beside this script, or else the installed one."""
    beside = Path(__file__).with_name("tools") / f"{name}.py"
    return [str(beside)] if beside.exists() else ["-m", f"onefile_rlhf.tools.{name}"]


def tool_command(name: str, *words: str) -> str:
    return shlex.join(["python", *tool_words(name), *words])


def run_tool(reason: str, name: str, *words: str, stdin: str = "") -> str:
    """Run a program of tools/ on the main process. All processes get what it prints, or stop with its error."""
    if tool_words(name)[0] == "-m" and not importlib.util.find_spec("onefile_rlhf"):
        advice = "pip install the onefile-rlhf repository, or copy its tools/ folder beside this script"
        raise Refusal(f"{reason}. That needs tools/{name}.py: {advice}")
    outcomes = []
    if PartialState().is_main_process:
        command = [sys.executable, *tool_words(name), *words]
        outcomes.append(subprocess.run(command, input=stdin, capture_output=True, text=True))
    [outcome] = gather_object(outcomes)
    require(outcome.returncode != 2, f"tools/{name}.py is older than this script: upgrade it")  # argparse's code
    error = re.split(r"(?m)^error: ", outcome.stderr)[-1].strip()
    require(outcome.returncode == 0, error or f"tools/{name}.py ended with code {outcome.returncode}")
    return outcome.stdout.strip()


def autocast(args: Args) -> AbstractContextManager:
    """For passes outside the prepared model. DeepSpeed casts the weights themselves."""
    if args.dtype == torch.float32 or args.zero_stage is not None:
        return nullcontext()
    return torch.autocast(PartialState().device.type, args.dtype)


def gathered(args: Args, parameters: Iterable[Tensor], to_change: bool = False) -> AbstractContextManager:
    """In here, parameters that ZeRO-3 has sharded are whole. Every process must take part."""
    if args.zero_stage != 3:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0 if to_change else None)


def load_model(args: Args, kind: type[AutoModel], name: str, train: bool, new_head: bool = False) -> Model:
    """Weights that train are fp32, whatever the checkpoint holds. Dropout stays off: nothing calls `.train()`."""
    revision = args.model_revision if name == args.model_name_or_path else None
    config = AutoConfig.from_pretrained(name, revision=revision)
    if kind is AutoModelForSequenceClassification:
        config.num_labels = 1
    elif hasattr(config, "vision_config"):  # keep the tower, to save it again
        kind = transformers.AutoModelForImageTextToText
    require(type(config) in kind._model_mapping, f"{name}: transformers has no {kind.__name__} for {config.model_type}")
    options: dict = {"revision": revision, "config": config, "ignore_mismatched_sizes": True}
    options["dtype"] = torch.float32 if train and not args.lora_r else args.dtype
    if args.load_in_4bit:
        options["device_map"] = {"": PartialState().device}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=args.dtype
        )
    transformers.logging.set_verbosity_error()  # what it would warn of is checked here
    with blame(name):
        model, info = kind.from_pretrained(name, output_loading_info=True, **options)
    missing = [key for key in sorted(info["missing_keys"]) if not (new_head and key == "score.weight")]
    require(not missing, f"{name} is no trained {type(model).__name__}: it lacks {missing[:3]}")
    if info["mismatched_keys"]:
        key, saved, needed = min(info["mismatched_keys"])
        raise Refusal(f"{name} has {saved[0]} outputs in {key}, of shape {list(saved)}, and needs {list(needed)}")
    if args.load_in_4bit:
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks weights for a kernel with no gradient
    choose_attention_kernels(args, model)
    return model.requires_grad_(False)


def choose_attention_kernels(args: Args, model: Model) -> None:
    """Keep a GPU from the kernels that are wrong with a mask, or that hold the whole square."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # its gradient can be NaN (pytorch/pytorch#196678)
    queries_per_key = {getattr(layer, "num_key_value_groups", 1) for layer in model.modules()} - {1}
    if getattr(model.config.get_text_config(), "num_attention_heads", 1) in queries_per_key:
        torch.backends.cuda.enable_mem_efficient_sdp(False)  # it can be wrong for one KV head (pytorch/pytorch#191937)
    if torch.cuda.is_available() and (args.dtype == torch.float32 or torch.cuda.get_device_capability() < (8, 0)):
        sdpa_attention.use_gqa_in_sdpa = lambda *_: False  # only the flash kernel takes grouped queries, so repeat keys


def load_policy(args: Args, encoder: Encoder, name: str, train: bool) -> Model:
    require(encoder.stop_ids, f"{name} has no EOS token: give --eos_token")
    if name != args.model_name_or_path:
        is_alike = Encoder(name).tokenizer.get_vocab() == encoder.tokenizer.get_vocab()
        require(is_alike, f"{name} has another vocabulary than the policy")
    model = load_model(args, AutoModelForCausalLM, name, train)
    if args.eos_token:
        model.config.eos_token_id = encoder.stop_ids[0]
        model.config.get_text_config().eos_token_id = encoder.stop_ids[0]
    if getattr(model.config, "output_router_logits", False):  # a mixture of experts cannot decode with this set
        model.config.output_router_logits = False
    # The checkpoint's own sampling settings (top-k, penalties) must not leak in.
    model.generation_config = GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.stop_ids[0])
    return model


def add_new_tokens(args: Args, encoder: Encoder, model: Model) -> Model:
    if encoder.has_new_tokens and len(encoder.tokenizer) > model.config.get_text_config().vocab_size:
        require(not args.lora_r, "--chat_template_path or --eos_token adds tokens, which LoRA cannot: drop --lora_r")
        torch.manual_seed(args.seed)
        model.resize_token_embeddings(len(encoder.tokenizer))
    return model


def check_stop_token(args: Args, encoder: Encoder, row: Row) -> None:
    """A base model has not learnt a template's end marker, and adapters on its layers alone cannot teach it."""
    last = row.responses[0][-1]
    has_row = last < encoder.config.get_text_config().vocab_size
    if args.lora_r and has_row and last in encoder.stop_ids and last not in encoder.known_stops:
        advice = "give --lora_target_modules all-linear lm_head"
        require("lm_head" in args.lora_target_modules, f"this model's end marker is untrained: {advice}")


def make_trainable(args: Args, model: Model) -> None:
    """Train all weights or add adapters. A vision tower stays frozen: it has no gradient, and would stop DDP."""
    text_model = getattr(model.base_model, "language_model", model.base_model)
    if args.lora_r:
        add_adapters(args, model, has_tower=text_model is not model.base_model)
    else:
        model.requires_grad_(True)
        model.base_model.requires_grad_(False)
        text_model.requires_grad_(True)
    for layer in model.modules():
        if not isinstance(layer, transformers.GradientCheckpointingLayer):
            continue
        attends = any("Attention" in type(part).__name__ for part in layer.children())  # a recurrence would unroll
        if args.torch_compile and attends and args.zero_stage != 3:  # ZeRO-3's hooks cannot be compiled
            torch._dynamo.config.optimize_ddp = False  # or DDP would cut each layer's graph into buckets
            layer.forward = partial(compiled_in_training, torch.compile(type(layer).forward, dynamic=True), layer)
        if args.gradient_checkpointing:  # transformers' own switch needs train mode, and so dropout
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def compiled_in_training(compiled: Callable, layer: nn.Module, *inputs: object, **options: object) -> object:
    """Passes without gradients stay eager: one with a KV cache would be compiled anew for each layer."""
    forward = compiled if torch.is_grad_enabled() else type(layer).forward
    return forward(layer, *inputs, **options)


def add_adapters(args: Args, model: Model, has_tower: bool) -> None:
    import peft

    targets = set(args.lora_target_modules)
    layers = {name.rpartition(".")[2]: layer for name, layer in model.named_modules()}  # by their last names
    unknown = {name.rpartition(".")[2] for name in targets} - {*layers, "all-linear", "lm_head"}
    require(not unknown, f"--lora_target_modules: {model.config.model_type} has no layer {unknown}")
    if "all-linear" in targets:
        has_router = isinstance(layers.get("router"), nn.Linear)  # Llama 4's returns a tuple
        require(not has_router, "LoRA cannot adapt this model's router: give --lora_target_modules q_proj v_proj")
        if len(targets) > 1:  # peft takes that word only alone
            linear = {name for name, layer in layers.items() if isinstance(layer, nn.Linear | transformers.Conv1D)}
            targets |= linear - {"lm_head", "score"}
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM",
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        revision=args.model_revision,
        target_modules="all-linear" if targets == {"all-linear"} else sorted(targets),
        exclude_modules="(?!lm_head|.*language_model).*" if has_tower else None,
    )
    torch.manual_seed(args.seed)
    with blame(f"--lora_r on {model.config.model_type}, with these --lora_target_modules"):
        peft.inject_adapter_in_model(config, model)
    model.eval()
    if any(hasattr(layer, "lora_A") for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
        model.config.tie_word_embeddings = False  # merging will set the two apart
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name or name.startswith("score."))
        if parameter.requires_grad and args.zero_stage is None:  # DeepSpeed keeps fp32 copies of its own
            parameter.data = parameter.data.float()


def lora_layers(module: nn.Module) -> dict[str, "LoraLayer"]:
    return {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")}


def prepare(args: Args, accelerator: Accelerator, network: nn.Module) -> tuple[nn.Module, Optimizer]:
    """Place the network that trains, with its optimizer. LoRA+ has the B matrices in a second group."""
    others = []
    b_matrices = []
    for name, parameter in network.named_parameters():
        if args.loraplus_lr_ratio != 1 and "_B.default" in name:
            b_matrices.append(parameter)
        elif parameter.requires_grad:
            others.append(parameter)
    groups = [{"params": group} for group in (others, b_matrices) if group]
    optimizer = AdamW(groups, args.learning_rate, eps=args.adam_epsilon, weight_decay=args.weight_decay, fused=True)
    if accelerator.distributed_type == "NO":  # the engines want dense gradients
        for layer in network.modules():
            if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
                layer.sparse = True  # add a micro-batch's rows to the gradient, and not a whole table
                layer.weight.grad = torch.zeros_like(layer.weight)
    model, optimizer = accelerator.prepare(network, optimizer)
    probe(args, network)
    return model, optimizer


@torch.no_grad()
def probe(args: Args, network: Model) -> None:
    """Hold a network's fast paths against its model's own forward pass, which works only once it is in place."""
    if hasattr(network, "probe"):
        with autocast(args):
            network.probe()


def set_learning_rate(args: Args, optimizer: Optimizer, step: int) -> float:
    done = (step - 1 - args.warmup_steps) / max(1, args.num_updates - args.warmup_steps)
    if step <= args.warmup_steps:
        factor = (step - 1) / args.warmup_steps
    elif args.lr_scheduler_type == "linear":
        factor = 1 - done
    elif args.lr_scheduler_type == "cosine":
        factor = (1 + math.cos(math.pi * done)) / 2
    else:
        factor = 1
    for group, ratio in zip(optimizer.param_groups, (1, args.loraplus_lr_ratio), strict=False):
        group["lr"] = args.learning_rate * factor * ratio
    return args.learning_rate * factor


def optimize(
    args: Args, accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, loss: Tensor, meter: "Meter"
) -> None:
    """Add the gradient of `loss`, a micro-batch's part of the global mean, and step after the last micro-batch."""
    accelerator.backward(loss * args.gradient_accumulation_steps * accelerator.num_processes)  # the engines average
    if not accelerator.sync_gradients:
        return
    norm = accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
    norm = tensor(math.inf if norm is None else norm)  # DeepSpeed has none after an overflow
    if args.dtype == torch.float16:  # there an overflow only skips the step
        meter.add({"grad_norm": norm.nan_to_num(0, posinf=0)}, norm.isfinite())
    else:
        meter.add({"grad_norm": norm}, torch.ones_like(norm))
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def in_fp32(args: Args, parameter: Tensor) -> Tensor:
    """A whole parameter, however it is sharded or quantized. Every process must take part."""
    if args.zero_stage and parameter.requires_grad:
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter)
    quant_state = getattr(parameter, "quant_state", None)
    if quant_state:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(parameter.data, quant_state).float()
    with gathered(args, [parameter]):
        return parameter.detach().to(torch.float32, copy=args.zero_stage == 3)


def lora_update(args: Args, layer: "LoraLayer") -> Tensor:
    """What an adapter adds to its weight. peft computes that from the factors, which are whole and fp32 meanwhile."""
    factors = [parameter for name, parameter in layer.named_parameters() if name.startswith("lora_")]
    originals = [factor.data for factor in factors]
    for factor in factors:
        factor.data = in_fp32(args, factor)
    update = layer.get_delta_weight("default")
    for factor, original in zip(factors, originals, strict=True):
        factor.data = original
    return update


@torch.no_grad()
def merged_weights(args: Args, model: Model) -> Iterator[tuple[str, Tensor]]:
    """The plain model's weights and buffers, one at a time, with adapters merged in. Every process must take part."""
    adapted = {}  # by the weight that each layer changes; those of experts are not called `weight`
    for name, layer in lora_layers(model).items():
        weight_name = getattr(layer, "parameter_name", "weight")
        adapted[f"{name}.{weight_name}".replace(".base_layer", "")] = layer
    is_tied = getattr(model.config, "tie_word_embeddings", True)
    for name, parameter in model.named_parameters(remove_duplicate=is_tied):
        if "lora_" in name:
            continue
        name = name.replace(".base_layer", "")
        weight = in_fp32(args, parameter)
        if name in adapted:
            weight = weight + lora_update(args, adapted.pop(name))
        quantized_layer = getattr(parameter, "module", None)
        if getattr(quantized_layer, "source_cls", None) is transformers.Conv1D:  # NF4 holds GPT-2's weights turned
            weight = weight.T
        yield name, weight
    require(not adapted, f"the adapters of {list(adapted)} cannot be merged: leave them out of --lora_target_modules")
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in saved:
            yield name.replace(".base_layer", ""), buffer


def save_model(args: Args, model: Model, folder: Path) -> None:
    """A plain fp32 model, with the processor's files if its base has any. Every process must take part."""
    is_main = PartialState().is_main_process
    weights = {name: weight.cpu().contiguous() for name, weight in merged_weights(args, model) if is_main}
    unset_hf_deepspeed_config()  # or ZeRO-3 would shard the plain model, and wait for the other processes
    if not is_main:
        return
    with torch.device("meta"):
        plain = type(model)(copy.deepcopy(model.config))
    vars(plain.config).pop("quantization_config", None)
    plain.generation_config = getattr(model, "generation_config", None)
    plain.save_pretrained(folder, state_dict=weights)
    for name in ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        with suppress(OSError):
            shutil.copyfile(cached_file(model.name_or_path, name, revision=args.model_revision), folder / name)


def save_adapter(args: Args, model: Model, folder: Path) -> None:
    """The trained weights in PEFT's format, a reward model's head among them. Every process must take part."""
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weights["base_model.model." + name.replace(".default", "")] = in_fp32(args, parameter).cpu().contiguous()
    if not PartialState().is_main_process:
        return
    base = args.model_name_or_path
    config = copy.copy(model.peft_config["default"])
    config.base_model_name_or_path = os.path.abspath(base) if os.path.exists(base) else base
    config.save_pretrained(folder)
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    held = {"dtype": str(args.dtype), "load_in_4bit": args.load_in_4bit, "fingerprint": fingerprint(base)}
    (folder / "base.json").write_text(json.dumps(held))
    if hasattr(model, "score"):
        settings = {key: getattr(model.config, key) for key in ("reward_offset", "pad_token_id", "format_version")}
        (folder / "reward_config.json").write_text(json.dumps(settings))
    else:
        model.generation_config.save_pretrained(folder)


# ---- Logs and checkpoints --------------------------------------------------------------------------------------------


FORMAT_VERSION = 2  # of a run's folder
MAY_CHANGE = """
    output_dir resume report_to run_name push_to_hub hub_model_id eval_steps save_steps save_total_limit log_completions
    world_size per_device_train_batch_size gradient_accumulation_steps micro_batch_size local_batch_size bf16 fp16
    frozen_batch_multiple local_rollout_forward_batch_size vllm_gpu_memory_utilization gradient_checkpointing
    torch_compile share_prompts trust_ref_logps columns
""".split()  # on --resume: these settings do not alter a run, or are compared through another one


class Meter:
    """Weighted means over all micro-batches and processes, never means of means."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, metrics: dict[str, Tensor], weights: Tensor) -> None:
        for name, values in metrics.items():
            if values.shape != weights.shape:
                raise ValueError(f"{name} has the shape {list(values.shape)}, and its weights {list(weights.shape)}")
            pair = torch.stack([(values.detach().float() * weights).sum(), weights.sum()])
            self.sums[name] = self.sums.get(name, 0) + pair

    def means(self) -> dict[str, float]:
        """A metric whose weights were all 0 has no mean. Every process must take part."""
        totals = reduce(torch.stack(list(self.sums.values())), "sum").tolist()
        return {name: total / weight for name, (total, weight) in zip(self.sums, totals, strict=True) if weight}


class Run:
    """The output folder and wandb: settings, metrics, samples, checkpoints and the final model."""

    def __init__(self, args: Args, accelerator: Accelerator) -> None:
        """Claim the folder, and read the record of the run that it holds."""
        self.args = args
        self.accelerator = accelerator
        self.folder = args.output_dir.absolute()
        self.code = {Path(__file__).name: Path(__file__).read_bytes()}  # what made the run, by its name in the folder
        self.step = 0  # the last finished update
        self.saved_step = 0
        self.signal = 0  # the first that came
        self.signal_at = math.inf
        self.wandb: wandb.Run | None = None
        self.record: dict = {}  # as in args.json
        if self.holds_work():
            path = self.folder / "args.json"
            require(
                args.resume and path.exists(), f"--output_dir {args.output_dir} is in use: pick another, or --resume"
            )
            with blame(f"{path} is damaged (each checkpoint has a copy)"):
                self.record = json.loads(path.read_text())
            version = self.record.get("format_version", 1)
            upgrade = tool_command("upgrade_run", str(args.output_dir))
            require(version == FORMAT_VERSION, f"this run has format {version}, not {FORMAT_VERSION}: run `{upgrade}`")
        self.lock = filelock.FileLock(self.folder / ".lock", blocking=False)  # the system lifts a killed run's
        with (
            self.saving_on_error(),
            blame(f"--output_dir {args.output_dir} is not writable, or its run is still going"),
        ):
            if accelerator.is_main_process:
                self.lock.acquire()

    def holds_work(self) -> bool:
        """A run that stopped before its first update has left nothing to keep."""
        names = {path.name for path in self.folder.glob("*")} - {".lock", "converted"}
        if {"args.json", "metrics.jsonl"} <= names and not self.checkpoints():
            return b'"train/' in (self.folder / "metrics.jsonl").read_bytes()
        return len(names) > 0

    def compare(
        self,
        train_data: Dataset,
        eval_data: Dataset | None,
        models: list[str],
        sources: Iterable[tuple[str, Path]] = (),
    ) -> None:
        """Make the record, and hold it against the folder's. `models` are flags, and `sources` the user's code."""
        args = self.args
        require(args.num_updates or eval_data, "with no update and no evaluation data, there is nothing to do")
        settings = {flag.name: getattr(args, flag.name) for flag in fields(args)}
        settings |= {
            "dataset_name_fingerprint": data_fingerprint(train_data),
            "eval_dataset_name_fingerprint": data_fingerprint(eval_data) if eval_data else None,
            "zero_world_size": None if args.zero_stage is None else args.world_size,  # shards cannot be dealt anew
            "commits": {},
        }
        for flag in models:
            name = getattr(args, flag)
            settings[f"{flag}_fingerprint"] = fingerprint(name) if name else None
            if name and not Path(name).is_dir():
                settings["commits"][flag] = hub_commit(args, name)
        functions: dict[str, str] = {}
        digest = hashlib.sha256()
        for source, path in sources:
            kept_as = functions.setdefault(source, f"functions/{len(functions) + 1}/{path.name}")
            self.code[kept_as] = path.read_bytes()
            digest.update(self.code[kept_as])

        old = self.record
        device = self.accelerator.device
        self.record = json.loads(json.dumps(settings, default=str))
        self.record |= {
            "format_version": FORMAT_VERSION,
            "command": shlex.join(sys.argv),
            "versions": {
                library.__name__: library.__version__ for library in (torch, transformers, accelerate, datasets)
            },
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "functions": functions,
            "script_sha256": hashlib.sha256(self.code[Path(__file__).name]).hexdigest(),
            "reward_fn_sha256": digest.hexdigest(),
            "run_id": old.get("run_id") or os.urandom(6).hex(),
            "pushed_to": old.get("pushed_to"),
        }
        layout = f"{args.world_size} × {self.record['device']}, in {args.dtype}"
        say(f"{args.num_updates} updates of {args.batch_size} on {layout}")
        if old:
            self.check_resume(old, list(settings))
        self.check_accounts()

    def check_resume(self, old: dict, settings: list[str]) -> None:
        """Stop on what would alter the run, and exit if it is finished. Data and models are known by content."""
        args = self.args
        free = {*MAY_CHANGE, *(name for name in settings if old.get(f"{name}_fingerprint"))}
        if old.get("commits"):
            free.add("model_revision")
        is_longer = args.num_updates > old["num_updates"]
        if is_longer and args.lr_scheduler_type == "constant" and (self.checkpoints() or not old.get("finished")):
            free |= {"max_steps", "num_train_epochs", "total_episodes", "num_updates"}
        flags = {flag.name for flag in fields(args) if flag.init}
        advice = "give the old ones, or start a new run in another --output_dir"
        changes = []
        for name in settings:
            if name in free:
                continue
            if name in old and old[name] != self.record[name]:
                changes.append(f"{name} ({old[name]} -> {self.record[name]})")
            elif name not in old and name in flags:
                changes.append(f"{name} (a flag that the run did not have)")
                upgrade = tool_command("upgrade_run", str(args.output_dir))
                advice = f"start a new run in another --output_dir or, if a new release added the flag, run `{upgrade}`"
        if is_longer:
            advice += ". Only a run that began with --lr_scheduler_type constant and --save_steps can be extended"
        require(not changes, f"--resume: these settings would alter the run: {', '.join(changes)}: {advice}")

        files = {"script_sha256": Path(__file__).name, "reward_fn_sha256": " or ".join(self.record["functions"])}
        edited = " and ".join(name for key, name in files.items() if old.get(key, self.record[key]) != self.record[key])
        if old.get("finished") and not is_longer:
            require(not edited, f"{args.output_dir} was made before {edited} changed: pick another --output_dir")
            say(f"{args.output_dir} is finished")
            self.upload()
            sys.exit(0)
        if edited:
            say(f"{edited} has changed. The run goes on as edited, and keeps the old text in earlier/.")

    def check_accounts(self) -> None:
        """A missing login should show before any model has loaded."""
        self.upload("--check")
        with self.saving_on_error(), blame("--report_to wandb"):
            if self.args.report_to == "wandb" and self.accelerator.is_main_process:
                import wandb

                if wandb.setup().settings.mode == "online":
                    wandb.login()

    def upload(self, *words: str) -> None:
        if self.args.push_to_hub:
            name = ["--hub_model_id", self.args.hub_model_id] if self.args.hub_model_id else []
            run_tool("--push_to_hub was given", "upload", str(self.folder), *name, *words)

    def begin(self, model: Model, optimizer: Optimizer, language_model: Model, encoder: Encoder) -> None:
        """Go on from the newest checkpoint, if there is one. `language_model` is the part of `model` to publish."""
        self.model = model
        self.optimizer = optimizer
        self.language_model = language_model
        self.tokenizer = encoder.tokenizer
        self.registered = list(self.accelerator._custom_objects)  # by accelerator.register_for_checkpointing
        folder = self.newest_whole_checkpoint()
        if folder:
            self.load_checkpoint(folder)
        self.save_at = time.monotonic() + 60
        if self.accelerator.is_main_process:
            self.write_record()
            self.rewind_files()
            if self.args.report_to == "wandb":
                self.start_wandb()

        transformers.logging.disable_progress_bar()  # it would end a save if the terminal is gone
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # which nohup has set
                signal.signal(number, self.on_signal)
                os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))

    def write_record(self) -> None:
        (self.folder / "args.partial").write_text(json.dumps(self.record, indent=2))
        (self.folder / "args.partial").replace(self.folder / "args.json")

    def rewind_files(self) -> None:
        """Copy the code, and put the logs back as they were after the checkpoint's update. Old files go to earlier/."""
        contents = dict(self.code)
        for name in ("metrics.jsonl", "samples.jsonl"):
            path = self.folder / name
            contents[name] = b""
            log = path.read_bytes() if path.exists() else b""
            for line in re.finditer(rb'(?m)^\{"step": (\d+), "(train/)?.*\n', log):  # a kill may have torn the last one
                step = int(line[1])
                is_training = line[2] is not None
                if step < self.step or (step == self.step and is_training):  # that step's evaluation runs again
                    contents[name] += line[0]
        for name, content in contents.items():
            path = self.folder / name
            before = path.read_bytes() if path.exists() else b""
            if before not in (b"", content):
                os.renames(path, self.folder / f"earlier/{zlib.crc32(before):08x}-{path.name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def start_wandb(self) -> None:
        """The script goes with the run, unless wandb is told to save no code. A user's file may hold a key."""
        import wandb

        name = self.args.run_name or self.folder.name
        with blame("--report_to wandb"):
            run = wandb.init(
                name=name, id=self.record["run_id"], resume="allow", config=self.record, allow_val_change=True
            )
        run.define_metric("*", step_metric="step")
        self.wandb = run
        if run.settings.disable_code or run.settings.save_code is False:  # by a variable, or by the account
            say("wandb's settings forbid code, so the script is not saved with the run")
            return
        names = list(self.code) if parse_flag_from_env("WANDB_SAVE_CODE") else [Path(__file__).name]
        for name in names:
            run.save(self.folder / name, base_path=self.folder, policy="now", glob=False)

    def is_evaluation_due(self) -> bool:
        return self.step == 0 or (self.args.eval_steps > 0 and self.step % self.args.eval_steps == 0)

    def log(self, split: str, metrics: dict[str, float], samples: Iterable[dict] = ()) -> None:
        for name in ("loss", "grad_norm"):
            advice = "start a new run in another --output_dir, with a lower --learning_rate"
            require(math.isfinite(metrics.get(name, 0)), f"non-finite {split} {name} at step {self.step}: {advice}")
        if not self.accelerator.is_main_process:
            return
        shown = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        say(f"step {self.step}/{self.args.num_updates} {split}: {shown}")
        line: dict = {
            f"{split}/{name}": float(value) if math.isfinite(value) else None for name, value in metrics.items()
        }
        self.write_lines("metrics.jsonl", "a", [line])
        samples = list(samples)
        if samples and split == "eval":
            self.write_lines("samples.jsonl", "a", samples)
        elif samples:
            self.write_lines(f"completions/step-{self.step}.jsonl", "w", samples)
        if self.wandb:
            from wandb import Table

            if samples:
                cells = [[str(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in samples]
                line["samples" if split == "eval" else "completions"] = Table(
                    list(samples[0]), cells, allow_mixed_types=True
                )
            self.wandb.log({"step": self.step} | line)

    def write_lines(self, name: str, mode: str, rows: list[dict]) -> None:
        text = "".join(json.dumps({"step": self.step} | row, ensure_ascii=False) + "\n" for row in rows)
        (self.folder / name).parent.mkdir(exist_ok=True)
        with blame(f"writing {name}"), open(self.folder / name, mode, encoding="utf-8") as file:
            file.write(text)

    def on_signal(self, number: int, _frame: object) -> None:
        """The first signal asks for a checkpoint, and a later one stops at once. A launcher repeats the first."""
        if not self.signal:
            self.signal = number
            self.signal_at = time.monotonic()
            complain(f"signal {number}: saving and stopping. Another one stops at once.")
        elif time.monotonic() > self.signal_at + 3:
            complain(f"error: stopped at once by signal {number} (--resume goes on from the last checkpoint)")
            os._exit(1)

    def stop_if_asked(self) -> None:
        """After a signal, `saving_on_error` saves and stops even if nothing in it fails."""
        with self.saving_on_error():
            pass

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """If any process fails in here, or has met a signal, all save the last finished update and stop.

        A signal may have killed a reward's subprocess, so nothing that was computed in here is used after one.
        """
        problems = []
        try:
            yield
        except Refusal as refusal:
            problems.append(refusal.problem)
        except Exception as error:
            complain(traceback.format_exc())
            problems.append(repr(error))
        if self.signal:
            problems.insert(0, f"stopped by signal {self.signal}")
        problems = gather_object(problems)  # every process must come by
        if problems:
            self.save_checkpoint()
            raise Refusal(f"{problems[0]} (--resume goes on from checkpoint-{self.step})" if self.step else problems[0])

    def save_if_due(self) -> None:
        """After an update. However the run dies, it loses only what came after the last timed checkpoint."""
        is_late = len(self.accelerator._custom_objects) > len(self.registered)
        require(not is_late, "call register_for_checkpointing before run.begin, or a resume cannot restore that state")
        is_overdue = any(gather_object([time.monotonic() >= self.save_at]))
        is_asked_for = self.args.save_steps > 0 and self.step % self.args.save_steps == 0
        if is_overdue or is_asked_for:
            self.save_checkpoint()
        self.stop_if_asked()

    def save_checkpoint(self) -> None:
        """Write under another name and rename, so that a checkpoint is whole or absent."""
        if self.saved_step == self.step:
            return
        began = time.monotonic()
        scratch = self.folder / "saving.partial"
        is_main = self.accelerator.is_main_process
        with writing(f"saving checkpoint-{self.step} in {self.folder}"):
            if is_main:
                shutil.rmtree(scratch, ignore_errors=True)
            self.publish(save_adapter if self.args.lora_r else save_model, scratch)
            if self.args.zero_stage is not None:
                self.model.save_checkpoint(scratch, "deepspeed", exclude_frozen_parameters=True)
            elif is_main:
                scaler = self.accelerator.scaler
                state = (self.trained_weights(), self.optimizer.state_dict(), scaler.state_dict() if scaler else None)
                torch.save(state, scratch / "state.pt")
            for i, owner in enumerate(self.registered):
                with gathered(self.args, parameters_of(owner)):
                    if is_main:
                        save_custom_state(owner, scratch, i)
            if is_main:
                shutil.copy(self.folder / "args.json", scratch)
                scratch.rename(self.folder / f"checkpoint-{self.step}")
                self.prune(num_newest=1 if self.args.save_total_limit == 1 else 2)
        self.accelerator.wait_for_everyone()
        self.saved_step = self.step
        pause = np.clip(50 * (time.monotonic() - began), 60, 15 * 60)  # in seconds, so that saving costs about 2%
        self.save_at = time.monotonic() + pause

    def trained_weights(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def publish(self, save: Callable[[Args, Model, Path], None], folder: Path) -> None:
        """The model or its adapter, with the tokenizer, as transformers and peft load them."""
        if self.args.zero_stage == 3:  # an evaluation may have left prefetches under way
            self.model.empty_partition_cache()
        save(self.args, self.language_model, folder)
        if self.accelerator.is_main_process:
            self.tokenizer.save_pretrained(folder)
        self.accelerator.wait_for_everyone()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=step_of)

    def prune(self, num_newest: int) -> None:
        """Keep the newest few checkpoints, and the last --save_total_limit of those that --save_steps asked for."""
        newest_first = self.checkpoints()[::-1]
        asked_for = []
        for folder in newest_first:
            save_steps = json.loads((folder / "args.json").read_text())["save_steps"]
            if save_steps and step_of(folder) % save_steps == 0:
                asked_for.append(folder)
        if self.args.save_total_limit:
            asked_for = asked_for[: self.args.save_total_limit]
        kept = newest_first[:num_newest] + asked_for
        scratch = self.folder / "saving.partial"
        shutil.rmtree(scratch, ignore_errors=True)  # which a killed run may have left
        for folder in set(newest_first) - set(kept):
            folder.rename(scratch)  # so that a half-deleted folder never passes for a checkpoint
            shutil.rmtree(scratch)

    def newest_whole_checkpoint(self) -> Path | None:
        """Damaged ones are set aside."""
        found = self.checkpoints()
        require(len(set(gather_object([len(found)]))) == 1, "the processes see other checkpoints: share --output_dir")
        for folder in reversed(found):
            if all(gather_object([self.is_whole(folder)])):
                return folder
            require(folder != found[0], f"--resume: {folder} is damaged, and there is no older checkpoint")
            say(f"{folder} is damaged, so an older checkpoint is used")
            if self.accelerator.is_main_process:
                folder.rename(f"{folder}-damaged-{os.urandom(2).hex()}")
        return None

    def is_whole(self, folder: Path) -> bool:
        """torch's files are zip archives, which hold checksums. Each process tests its share of them."""
        world_size = self.accelerator.num_processes
        if self.args.zero_stage is None:
            num_files = 1
        elif self.args.zero_stage == 3:
            num_files = 2 * world_size  # each process's shards of the model and of the optimizer
        else:
            num_files = 1 + world_size
        files = sorted(folder.rglob("*.pt"))
        ours = (files + sorted(folder.glob("*.pkl")))[self.accelerator.process_index :: world_size]
        try:
            json.loads((folder / "args.json").read_text())
            return len(files) >= num_files and all(zipfile.ZipFile(file).testzip() is None for file in ours)
        except (OSError, ValueError, zipfile.BadZipFile):
            return False

    def load_checkpoint(self, folder: Path) -> None:
        """Data order and randomness follow from the seed and the step, so they have no state to restore."""
        say(f"resuming from {folder}")
        self.step = step_of(folder)
        self.saved_step = self.step
        for i, owner in enumerate(self.registered):
            with gathered(self.args, parameters_of(owner), to_change=True):
                load_custom_state(owner, folder, i)
        if self.args.zero_stage is not None:
            self.model.load_checkpoint(folder, "deepspeed", load_module_strict=False)
            return
        weights, optimizer_state, scaler_state = torch.load(folder / "state.pt", map_location="cpu", mmap=True)
        for parameter, saved in zip(self.trained_weights(), weights, strict=True):
            parameter.data.copy_(saved)
        self.optimizer.load_state_dict(optimizer_state)
        if scaler_state:
            self.accelerator.scaler.load_state_dict(scaler_state)

    def save_final_model(self) -> None:
        """The adapter comes first, as it is small. A run of no updates saves nothing."""
        if self.step == 0:
            return
        with writing(f"saving the model in {self.folder}"):
            if self.args.lora_r:
                self.publish(save_adapter, self.folder / "adapter")
            self.publish(save_model, self.folder)
        say(f"saved the model in {self.args.output_dir}")

    def finish(self) -> None:
        if self.accelerator.is_main_process:
            self.record["finished"] = True
            self.write_record()
            self.prune(num_newest=0)
        if self.wandb:
            self.wandb.finish()
        if self.step:
            self.upload()
        # Hold the process group until the exit. It must outlive DDP, or gloo now and then hangs.
        atexit.register(id, torch.distributed.group.WORLD)
        self.accelerator.end_training()


@contextmanager
def writing(action: str) -> Iterator[None]:
    """torch and safetensors each have their own exception for a file that cannot be written."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"{action} (is the disk full?): {error}") from None


def step_of(checkpoint_folder: Path) -> int:
    return int(checkpoint_folder.name.removeprefix("checkpoint-"))


def parameters_of(owner: object) -> list[nn.Parameter]:
    return list(owner.parameters()) if isinstance(owner, nn.Module) else []


def fingerprint(folder: str) -> str | None:
    """Tells one local model from another, by a few thousand bytes from all over its weights."""
    paths = sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*model*.bin"))
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        if size:
            stride = size // 4096 | 1  # odd, so that it meets each byte of a number
            digest.update(np.memmap(path, mode="r")[::stride].tobytes())
    return digest.hexdigest()[:8] if paths else None


def data_fingerprint(data: Dataset) -> str:
    return hashlib.sha256(np.array(data["checksum"][:]).tobytes()).hexdigest()[:16]


def hub_commit(args: Args, name: str) -> str:
    """The hub's cache keeps a model's files in a folder that is named after their commit."""
    revision = args.model_revision if name == args.model_name_or_path else None
    with blame(f"{name} (no such folder, so taken as a hub id)"):
        return Path(cached_file(name, "config.json", revision=revision)).parent.name


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

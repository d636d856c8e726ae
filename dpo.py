"""Direct Preference Optimization (Rafailov et al. 2023, arXiv 2305.18290).

    a, b = log π(y) − log π_ref(y) of the chosen and of the rejected answer, summed over the assistant's tokens
    loss = mean over pairs of −log σ(β(a − b))

`dpo_loss` holds the variants. Defaults: Huang et al., arXiv 2403.17031.
The default batch is for eight GPUs: on N, multiply --gradient_accumulation_steps by 8/N. Processes and DeepSpeed are
flags of `accelerate launch`. minimal/dpo.py makes the same update with nothing around it.

    accelerate launch dpo.py --bf16 --model_name_or_path runs/sft --dataset_name trl-lib/tldr-preference

Read `Args`, the algorithm and `main`. Then come the forward passes; most edits
need nothing after those: tokens, files, models and engines, start-up, and logs and checkpoints.
"""

import atexit
import copy
import csv
import gc
import glob
import hashlib
import importlib.util
import inspect
import itertools
import json
import math
import operator
import os
import re
import shlex
import shutil
import sys
import time
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import accelerate
import datasets
import filelock
import fsspec
import numpy as np
import torch
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object
from datasets import Dataset
from huggingface_hub import HfApi
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config
from transformers.utils import cached_file

# ---- Arguments -------------------------------------------------------------------------------------------------------


@dataclass
class Args:
    model_name_or_path: str  # hub id, folder or PEFT adapter of the policy to start from, usually the SFT model
    dataset_name: str  # hub id, folder or file (jsonl, json, csv, tsv, parquet) with (prompt +) chosen + rejected
    output_dir: Path = Path("runs/dpo")  # where the model, metrics and checkpoints go
    model_revision: str | None = None  # the model's branch, tag or commit on the hub
    dataset_config: str | None = None  # the dataset's configuration on the hub
    dataset_train_split: str = "train"  # the split to train on; a single file is used whole
    eval_dataset_name: str | None = None  # evaluation data, if it is not a split of --dataset_name
    dataset_eval_split: str | None = None  # the split to evaluate on ("validation" for --eval_dataset_name)
    max_eval_samples: int | None = None  # evaluate on the first rows only
    max_prompt_length: int = 512  # a longer prompt loses its start
    max_length: int = 638  # tokens in a prompt and one response; the prompt is shortened first
    num_train_epochs: float = 1.0  # passes over the data
    max_steps: int | None = None  # the number of updates; overrides --num_train_epochs

    # The algorithm
    beta: float = 0.05  # β: higher keeps the policy nearer the reference
    loss_type: Literal["sigmoid", "robust", "hinge", "ipo", "sigmoid_norm"] = "sigmoid"  # see `dpo_loss`
    label_smoothing: float = 0.0  # ε, the share of labels taken to be wrong (sigmoid, robust and sigmoid_norm)
    rpo_alpha: float = 0.0  # weight of the chosen answers' mean token loss (RPO, arXiv 2404.19733)
    use_weighting: bool = False  # weight each pair by how likely the policy is to write it (WPO, arXiv 2406.11827)
    router_aux_loss_coef: float = 0.0  # weight of a mixture of experts' balancing loss, taken in each micro-batch
    reference_free: bool = False  # take log π_ref to be 0
    ref_model_name_or_path: str | None = None  # the reference, if not the ref_*_logps columns or the policy at step 0
    precompute_ref_log_probs: bool = False  # run the reference once before training, and then free its memory

    # Optimization
    per_device_train_batch_size: int = 1  # pairs in one forward pass
    gradient_accumulation_steps: int = 8  # forward passes of each process in an optimizer step
    learning_rate: float = 3e-6  # AdamW's peak learning rate
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "cosine"  # the rate's course after the warm-up
    warmup_steps: int = 0  # updates in which the learning rate rises from 0
    weight_decay: float = 0.01  # AdamW's weight decay, on all weights
    adam_epsilon: float = 1e-5  # AdamW's epsilon
    max_grad_norm: float = 0.0  # clip the gradient to this norm; 0 does not clip
    seed: int = 1  # fixes the data order, new weights and samples
    gradient_checkpointing: bool = False  # recompute each layer in the backward pass, to save memory
    lora_r: int = 0  # rank of LoRA adapters; 0 trains all weights
    lora_alpha: int = 32  # adapters are scaled by lora_alpha / lora_r
    load_in_4bit: bool = False  # hold frozen weights in NF4 (QLoRA); needs --lora_r

    # Logging and checkpoints
    eval_steps: int = 0  # updates between evaluations; 0 evaluates at the start and the end only
    save_steps: int = 0  # updates between checkpoints; 0 writes none
    save_total_limit: int = 2  # how many checkpoints to keep; 0 keeps all
    resume: bool = False  # continue from the newest checkpoint in --output_dir, or start afresh if there is none
    report_to: Literal["none", "wandb"] = "none"  # also log to wandb, in the project that WANDB_PROJECT names
    run_name: str | None = None  # the run's name on wandb, if not the output folder's
    push_to_hub: bool = False  # upload the final model to a private repository on the hub
    hub_model_id: str | None = None  # that repository's name, if not the output folder's
    world_size: int | None = None  # refuse a launch with another number of processes

    # Precision, templates and adapters
    bf16: bool = False  # mixed precision in bfloat16, the usual choice on a GPU
    fp16: bool = False  # mixed precision in float16, for older GPUs
    chat_template_path: str | None = None  # a .jinja file, or a model whose chat template to take
    eos_token: str | None = None  # the token that ends a response, such as <|im_end|> with a new template
    lora_target_modules: tuple[str, ...] = ("all-linear",)  # the layers to adapt; all-linear leaves out lm_head
    loraplus_lr_ratio: float = 1.0  # the B matrices' learning rate over the others' (LoRA+, arXiv 2402.12354)

    # Speed
    frozen_batch_multiple: int = 1  # micro-batches that the reference takes at once

    # Derived
    algorithm: str = field(init=False, default="dpo")  # its name in args.json and in reports
    num_rows: int = field(init=False)
    local_mini_batch_size: int = field(init=False)
    local_batch_size: int = field(init=False)
    batch_size: int = field(init=False)
    updates_per_epoch: int = field(init=False)
    num_updates: int = field(init=False)

    def derive_sizes(self, world_size: int, num_rows: int) -> None:
        self.world_size, self.num_rows = world_size, num_rows
        self.local_mini_batch_size = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.local_batch_size = self.local_mini_batch_size
        self.batch_size = self.local_batch_size * world_size
        self.updates_per_epoch = math.ceil(num_rows / self.batch_size)
        self.num_updates = self.max_steps or math.ceil(self.num_train_epochs * self.updates_per_epoch)

    def __post_init__(self) -> None:
        require(self.max_length > 1, "--max_length must leave room for a prompt and a response")
        require(self.label_smoothing < 0.5, "--label_smoothing must be below 0.5")
        smoothed = self.loss_type not in ("hinge", "ipo")
        require(smoothed or not self.label_smoothing, f"--label_smoothing has no meaning for {self.loss_type}")
        named = self.ref_model_name_or_path
        require(not (self.reference_free and named), "--reference_free contradicts --ref_model_name_or_path")


# ---- The algorithm ---------------------------------------------------------------------------------------------------


def dpo_loss(logratios: Tensor, lengths: Tensor, loss_type: str, beta: float, epsilon: float) -> Tensor:
    """Each pair's loss, [pairs], from log π − log π_ref and the token counts of (chosen, rejected), [pairs, 2]."""
    a, b = (logratios / lengths if loss_type in ("ipo", "sigmoid_norm") else logratios).T
    z = beta * (a - b)
    if loss_type == "hinge":  # arXiv 2305.10425
        return F.relu(1 - z)
    if loss_type == "ipo":  # arXiv 2310.12036
        return (a - b - 1 / (2 * beta)) ** 2
    if loss_type == "robust":  # arXiv 2403.00409
        return (-(1 - epsilon) * F.logsigmoid(z) + epsilon * F.logsigmoid(-z)) / (1 - 2 * epsilon)
    return -(1 - epsilon) * F.logsigmoid(z) - epsilon * F.logsigmoid(-z)


def wpo_weights(logps: Tensor, log_collisions: Tensor, lengths: Tensor) -> Tensor:
    """The product over both answers of exp(mean over tokens of log π(token) − log Σ π²): [pairs]."""
    return ((logps - log_collisions) / lengths).sum(1).exp().detach()


def main(args: Args) -> None:
    accelerator = start(args)
    _lock = FolderLock(args.output_dir)  # held until `main` ends
    encoder = Encoder("--model_name_or_path", args.model_name_or_path, args.model_revision, args=args)
    limits: dict = dict(encoder=encoder, max_prompt_length=args.max_prompt_length, max_length=args.max_length)
    train_data, eval_data = load_splits(args, encoder, partial(tokenize_with_reference, **limits))
    args.derive_sizes(accelerator.num_processes, len(train_data))
    run = Run(args, accelerator, train_data)

    language_model = load_policy(args, encoder, args.model_name_or_path, train=True)
    policy = PairPolicy(language_model, routing=args.router_aux_loss_coef > 0)
    model, optimizer = prepare(args, accelerator, policy)
    check_head("policy", language_model)
    check_sharing("policy", language_model, longest(train_data, eval_data), k=2, response_length=8)
    reference = Reference(args, encoder, policy, {"train": train_data} | ({"eval": eval_data} if eval_data else {}))

    def summed_losses(batch: list[Row], ref_logps: Tensor, meter: Meter) -> tuple[Tensor, Tensor]:
        """The preference loss summed over pairs, and the chosen answers' loss summed over tokens."""
        (logps, log_collisions, logits), router_loss = model(batch)  # each [pairs, 2]: chosen, rejected
        lengths = answer_mask(batch).sum(2)
        losses = dpo_loss(logps - ref_logps, lengths, args.loss_type, args.beta, args.label_smoothing)
        if args.use_weighting:
            losses = losses * wpo_weights(logps, log_collisions, lengths)
        losses = losses + args.router_aux_loss_coef * router_loss
        weights = tensor([row.weight for row in batch])
        meter.add({"loss": losses, "length_baseline": longer_wins(batch)}, weights)
        measure_pairs(meter, args.beta * (logps - ref_logps), logps, logits, lengths, weights)
        return (losses * weights).sum(), (-logps[:, 0] * weights).sum()

    def means(meter: Meter) -> dict[str, float]:
        metrics = meter.means()
        return metrics | {"loss": metrics["loss"] + args.rpo_alpha * metrics["nll_loss"]}

    @torch.no_grad()
    def evaluate(data: Dataset) -> tuple[dict, list[dict]]:
        meter = Meter()
        for batch, ref_logps in reference.beside("eval", in_order(args, data, "evaluation")):
            summed_losses(batch, ref_logps, meter)
        with accelerator.autocast():
            texts = greedy_samples(language_model, encoder, reference.sample_rows)
        prompts = encoder.tokenizer.batch_decode([row.prompt for row in reference.sample_rows])
        table = zip(prompts, texts, reference.samples, strict=True)
        return means(meter), [dict(zip(("prompt", "completion", "reference"), row, strict=True)) for row in table]

    for step in run.begin(model, optimizer, evaluate, eval_data, save=(language_model, encoder)):
        meter = Meter()
        learning_rate = set_learning_rate(args, optimizer, step)

        # 1. Count the pairs and the chosen tokens of the global batch, so that no layout changes a mean.
        rows = batch_at(args, train_data, step)
        num_pairs = sum(row.weight for row in rows) or 1
        chosen_tokens = answer_mask(rows)[:, 0].sum(1) * tensor([row.weight for row in rows])
        num_tokens = chosen_tokens.sum().clamp(min=1e-8)

        # 2. Update. The optimizer steps after this process's last micro-batch.
        batches = deal(rows, args.per_device_train_batch_size, args.batch_size)
        for batch, ref_logps in reference.beside("train", batches):
            with accelerator.accumulate(model):
                preference, nll = summed_losses(batch, ref_logps, meter)
                loss = preference / num_pairs + args.rpo_alpha * nll / num_tokens
                optimize(args, accelerator, model, optimizer, loss, meter)

        metrics = means(meter) | {"learning_rate": learning_rate, "epoch": step / args.updates_per_epoch}
        run.end_step(step, metrics | {"seconds": time.perf_counter() - meter.began})
    run.finish(language_model, encoder)


# ---- Rows ------------------------------------------------------------------------------------------------------------


Model = Any  # a transformers model, or an engine's wrapper around one
Text = str | list[dict]  # plain text, or chat messages
LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**25
NUM_SAMPLES = 8  # generations logged at each evaluation


@dataclass
class Row:
    """A prompt and its responses, as token ids."""

    prompt: list[int]
    responses: list[list[int]]
    extras: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False
    number: int = 0  # its place in the dataset, from 1
    weight: float = 1.0  # in the loss and in the logs; 0 for a row that only fills up a batch

    def __len__(self) -> int:
        return len(self.prompt) + sum(map(len, self.responses))


# ---- Forward passes --------------------------------------------------------------------------------------------------


class PairPolicy(nn.Module):
    """The whole pass lies inside `forward`: outside it, DDP would not average the gradients."""

    def __init__(self, model: Model, weighting: bool = False, routing: bool = False) -> None:
        super().__init__()
        self.model, self.weighting, self.routing = model, weighting, routing
        self.router_loss: Any = getattr(inspect.getmodule(model), "load_balancing_loss_func", None)
        require(self.router_loss or not routing, "--router_aux_loss_coef needs a mixture-of-experts model")

    def read(self, logits: Tensor, targets: Tensor, logprobs_only: bool = False) -> Tensor:
        logprobs = logits.log_softmax(-1)  # [tokens, vocabulary]
        taken = logprobs.gather(1, targets[:, None])[:, 0]
        if logprobs_only:
            return taken[None]
        log_collision = 2 * torch.linalg.vector_norm(logprobs.exp(), dim=-1).log()
        return torch.stack([taken, log_collision, logits.mean(-1)])

    def forward(self, rows: list[Row], logprobs_only: bool = False) -> tuple[Tensor, Tensor]:
        """Sums over the assistant's tokens of log π, log Σ π² and the mean logit, [3, pairs, 2]; the router's loss."""
        model, packed = self.model, pack(self.model, rows)
        options = {"output_router_logits": True} if self.routing else {}
        output = (model.base_model if model.fast_head else model)(**packed.inputs, **options)
        per_token = per_response(model, output, packed, partial(self.read, logprobs_only=logprobs_only))
        sums = (per_token.unflatten(1, (-1, 2)) * answer_mask(rows)).sum(3)
        if not self.routing:
            return sums, sums.new_zeros(())
        return sums, self.router_loss(output.router_logits, model.num_experts, model.num_experts_per_tok, packed.real)


def answer_mask(rows: list[Row]) -> Tensor:
    """True at the tokens that the assistant wrote: [pairs, 2, width]."""
    lengths = np.array([[len(response) for response in row.responses] for row in rows])
    mask = np.arange(lengths.max()) < lengths[..., None]
    for i, row in enumerate(rows):
        for j, places in enumerate(row.extras.get("context", [])):
            mask[i, j, places] = False
    return tensor(mask)


@dataclass
class Packed:
    inputs: dict[str, Any]  # for the backbone: [rows, length]
    real: Tensor  # [rows, length]: False at padding
    index: Tensor  # [responses, 1 + width]: flat positions of the prompt's last token, then of the response's tokens
    lengths: Tensor  # [responses]
    slots: Tensor  # [tokens]: where the response tokens lie in a flat [responses, width]
    start: int  # the first column that predicts a response


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -math.inf).to(dtype)[:, None]  # [rows, 1, queries, keys]


class NoCache(DynamicCache):
    """Given no cache and no mask, transformers waits for the GPU to learn whether a row holds several sequences."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def unmasked(model: Model) -> dict[str, Any]:
    """A forward pass's options for rows of one sequence. They get the flash kernel, and keep no keys or values."""
    checked = getattr(model, "fast_head", False) or model.share_prompts  # both checks try `NoCache`
    return {"use_cache": False} | ({cache_keyword(model): NoCache()} if checked and attention_window(model) else {})


def cache_keyword(model: Model) -> str:
    [keyword] = {"cache", "past_key_values", "cache_params"} & set(inspect.signature(model.forward).parameters)
    return keyword


def sharing_pays(model: Model, sizes: list[tuple[int, list[int]]]) -> bool:
    """Count a layer's work on prompts and responses of these lengths. A mask costs the whole square of attention."""
    config = model.config.get_text_config()
    per_token = 4 * config.hidden_size + 3 * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)
    shared = max(prompt + sum(responses) for prompt, responses in sizes)
    alone = max(prompt + max(responses) for prompt, responses in sizes)
    return shared * (per_token + 2 * shared) < len(sizes[0][1]) * alone * (per_token + alone)


def pack(model: Model, rows: list[Row], width: int = 0) -> Packed:
    """Lay rows out as [prompt, response 1, response 2, ..., padding], so that a prompt runs once for all responses.

    Each response sees the prompt and itself, and its positions follow the prompt's (Wang and Hegde, arXiv 2410.20305).
    One response per row needs no mask, as causal attention never sees right padding: that is the plain path.
    """
    sizes = [(len(row.prompt), [len(response) for response in row.responses]) for row in rows]
    if not (model.share_prompts and sharing_pays(model, sizes)):
        rows = [Row(row.prompt, [response]) for row in rows for response in row.responses]
    lengths = np.array([len(response) for row in rows for response in row.responses])
    width, length = max(width, lengths.max()), max(map(len, rows))
    ids, positions, owners = np.zeros((3, len(rows), length), np.int64)  # owner: 0 padding, 1 prompt, 2... responses
    index = np.zeros((len(lengths), 1 + width), np.int64)
    for i, row in enumerate(rows):
        start = end = len(row.prompt)
        ids[i, :end], positions[i, :end], owners[i, :end] = row.prompt, np.arange(end), 1
        for j, response in enumerate(row.responses):
            span = np.arange(end, end + len(response))
            ids[i, span], positions[i, span], owners[i, span] = response, span - end + start, 2 + j
            index[i * len(row.responses) + j, : 1 + len(span)] = i * length + np.append(start - 1, span)
            end += len(response)
    owner, inputs = tensor(owners), {"input_ids": tensor(ids)} | unmasked(model)
    if len(lengths) > len(rows):
        visible = ((owner[:, None] == 1) | (owner[:, None] == owner[:, :, None])).tril()
        inputs |= {"position_ids": tensor(positions), "attention_mask": attention_bias(visible, model.dtype)}
    slots = np.flatnonzero(np.arange(width) < lengths[:, None])
    start = max(min(len(row.prompt) for row in rows) - 1, 0)
    return Packed(inputs, owner > 0, tensor(index), tensor(lengths), tensor(slots), start)


def lm_head(model: Model, hidden: Tensor) -> Tensor:
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(hidden)
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)  # Cohere, Granite
    cap = getattr(config, "final_logit_softcapping", None)  # Gemma 2
    logits = logits if scale == 1 else logits * scale
    return (logits / cap).tanh() * cap if cap else logits


def chunked_head(model: Model, output: Any, positions: Tensor, targets: Tensor, read: Callable) -> Tensor:
    """Return `read(logits, targets)`, [statistics, tokens], at flat `positions`, holding one chunk of logits at a time.

    `output` is the backbone's, or on the plain path the whole model's.
    """

    def run(hidden: Tensor, targets: Tensor) -> Tensor:
        return read((lm_head(model, hidden) if model.fast_head else hidden).float(), targets)

    hidden = (output.last_hidden_state if model.fast_head else output.logits).flatten(0, 1)[positions]
    size = max(1, LOGITS_PER_CHUNK // model.config.get_text_config().vocab_size)
    chunks = math.ceil(len(targets) / size)
    if zero_stage() == 3:  # each call of the head gathers its weights from all processes
        chunks = int(accelerate.utils.gather(tensor([chunks])).max())
    cuts = [-i * size for i in reversed(range(1, chunks))]  # from the end: the last chunk alone is not recomputed
    *earlier, last = zip(hidden.tensor_split(cuts), targets.tensor_split(cuts), strict=True)
    return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in earlier] + [run(*last)], dim=1)


def per_response(model: Model, output: Any, packed: Packed, read: Callable) -> Tensor:
    """`read` at every response token: [statistics, responses, width], zero past each response's end."""
    before, at = packed.index[:, :-1], packed.index[:, 1:]
    targets = packed.inputs["input_ids"].flatten()[at.flatten()[packed.slots]]
    flat = chunked_head(model, output, before.flatten()[packed.slots], targets, read)
    return flat.new_zeros(len(flat), at.numel()).index_copy(1, packed.slots, flat).unflatten(1, at.shape)


def agree(ours: Tensor, theirs: Tensor, in_fp32: float, in_16_bits: float) -> bool:
    tolerance = in_fp32 if theirs.dtype == torch.float32 else in_16_bits
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


@torch.no_grad()
def check_head(name: str, model: Model) -> None:
    """Use the chunked head only if it gives the logits of the model's own forward."""
    ids, model.fast_head = tensor([[1, 2, 3, 2]]), True
    theirs = model(ids, use_cache=False).logits
    try:
        ours = lm_head(model, model.base_model(ids, **unmasked(model)).last_hidden_state)
        model.fast_head = agree(ours, theirs, 1e-5, 2e-2)
    except (AttributeError, LookupError, RuntimeError):
        model.fast_head = False
    say(f"{name}: " + ("fast path (chunked head)" if model.fast_head else "plain path (the model's own head)"))


def attention_window(model: Model) -> float:
    """How far back every layer sees: 0 if some layer is a convolution or a recurrence, which ignore masks."""
    layers = DynamicCache(config=model.config).layers
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        return 0
    return min((getattr(layer, "sliding_window", math.inf) for layer in layers), default=math.inf)


@torch.no_grad()
def check_sharing(name: str, model: Model, length: int, k: int, response_length: int) -> None:
    """Share prompts only if the last of k responses comes out as it does alone, in the longest row that would pay."""
    config = model.config.get_text_config()
    window = getattr(config, "window_size", math.inf) / k  # GPT-Neo's spans the row, not one sequence
    model.share_prompts = min(window, attention_window(model)) >= length
    if model.share_prompts:
        sizes = range(min(response_length, length - 1), 0, -1)
        size = next((n for n in sizes if sharing_pays(model, [(length - n, [n] * k)])), 0)
        ids = np.random.default_rng(0).integers(config.vocab_size, size=(k, length))
        row = Row(ids[0, size:].tolist(), ids[:, :size].tolist())
        try:
            alone = model.base_model(tensor([row.prompt + row.responses[-1]]), **unmasked(model)).last_hidden_state
            shared = model.base_model(**pack(model, [row]).inputs).last_hidden_state
            # In fp32, rounding reaches 2e-4 on the small Pythias; an ignored window is off by about 1.
            model.share_prompts = size > 0 and agree(shared[0, -size:], alone[0, -size:], 2e-3, 0.15)
        except (LookupError, RuntimeError, TypeError, ValueError):  # it takes no 4D mask
            model.share_prompts = False
    say(f"{name}: " + ("fast path (shared prompts)" if model.share_prompts else "plain path (one response a row)"))


def has_ref_logps(data: Dataset) -> bool:
    given = np.array(["ref_logps" in json.loads(extras) for extras in data["extras"][:]])
    first = data[int(given.argmin())]["number"]
    require(given.all() or not given.any(), f"row {first} lacks ref_chosen_logps: give it in every row, or in none")
    return bool(given.all())


def in_groups(batches: Iterable[list[Row]], size: int) -> Iterator[list[list[Row]]]:
    remaining = iter(batches)
    while group := list(itertools.islice(remaining, size)):
        yield group


def precompute(args: Args, data: Dataset, forward: Callable) -> dict[int, list[float]]:
    """The log-probabilities of both answers, by row number."""
    found: list = []
    for group in in_groups(in_order(args, data, "reference log-probabilities"), args.frozen_batch_multiple):
        batch = sum(group, [])
        found += zip([row.number for row in batch], forward(batch)[0][0].tolist(), strict=True)
    return dict(gather_object(found))


class Reference:
    """Gives log π_ref of both answers, [pairs, 2]: from the data's columns, from a table made first, or on the fly."""

    @torch.no_grad()
    def __init__(self, args: Args, encoder: "Encoder", policy: PairPolicy, splits: dict[str, Dataset]) -> None:
        name, self.free = args.ref_model_name_or_path, args.reference_free
        self.joined = args.frozen_batch_multiple
        self.given = [split for split, data in splits.items() if not (name or self.free) and has_ref_logps(data)]
        needed = [split for split in splits if split not in self.given and not self.free]
        on_the_fly = "train" in needed and not args.precompute_ref_log_probs
        source = "on the fly" if on_the_fly else "precomputed" if "train" in needed else "columns"
        say(f"reference: {'none' if self.free else source}")

        # Before the first update the policy is its own reference, and under LoRA it remains so.
        self.forward: Any = adapters_off(policy)(policy.forward)
        model = policy.model
        if name:
            theirs = Encoder("--ref_model_name_or_path", name).tokenizer.get_vocab()
            require(theirs == encoder.tokenizer.get_vocab(), "--ref_model_name_or_path has another vocabulary")
        own_copy = name or (on_the_fly and not args.lora_r)
        if own_copy:
            model = load_policy(args, encoder, name or args.model_name_or_path, train=False)
            self.forward = freeze(PairPolicy(model))
            check_head("reference", model)
            check_sharing("reference", model, longest(*splits.values()), k=2, response_length=8)
        if "eval" in splits:
            self.sample_rows = fetch(splits["eval"], range(min(NUM_SAMPLES, len(splits["eval"]))))
            with torch.autocast(model.device.type, compute_dtype(), compute_dtype() != torch.float32):
                self.samples = greedy_samples(model, encoder, self.sample_rows)
        self.tables = {}
        if not on_the_fly:
            for split in needed:
                self.tables[split] = precompute(args, splits[split], partial(self.forward, logprobs_only=True))
        if own_copy and not on_the_fly:
            if zero_stage() == 3:
                self.forward.destroy()
            del self.forward, model
            gc.collect()

    @torch.no_grad()
    def __call__(self, split: str, batch: list[Row]) -> Tensor:
        if self.free:
            return tensor([[0.0, 0.0]] * len(batch))
        if split in self.given:
            return tensor([row.extras["ref_logps"] for row in batch])
        if split in self.tables:
            return tensor([self.tables[split][row.number] for row in batch])
        (logps,), _ = self.forward(batch, logprobs_only=True)
        return logps

    def beside(self, split: str, batches: Iterable[list[Row]]) -> Iterator[tuple[list[Row], Tensor]]:
        """Each micro-batch with its log π_ref. The reference keeps no activations, so it can take several at once."""
        for group in in_groups(batches, self.joined):
            logps = self(split, sum(group, []))
            yield from zip(group, logps.split([len(batch) for batch in group]), strict=True)


def longer_wins(batch: list[Row]) -> Tensor:
    """The accuracy to beat: that of preferring the answer with more tokens, and tossing a coin at a tie."""
    return (tensor([len(row.responses[0]) - len(row.responses[1]) for row in batch]).sign() + 1) / 2


def measure_pairs(
    meter: "Meter", rewards: Tensor, logps: Tensor, logits: Tensor, lengths: Tensor, weights: Any
) -> None:
    chosen, rejected = rewards.T
    per_pair = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
    }
    meter.add(per_pair, weights)
    logps, logits = logps / lengths, logits / lengths  # means over tokens
    meter.add({"nll_loss": -logps[:, 0], "logits/chosen": logits[:, 0]}, weights * lengths[:, 0])
    meter.add({"logits/rejected": logits[:, 1]}, weights * lengths[:, 1])


@torch.no_grad()
def greedy_samples(model: Model, encoder: "Encoder", rows: list[Row]) -> list[str]:
    """All processes decode the same prompts, which keeps them in step under ZeRO-3."""
    prompts = [tensor(row.prompt) for row in rows]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=min(64, encoder.context - ids.shape[1]))
    return encoder.tokenizer.batch_decode(tokens[:, ids.shape[1] :], skip_special_tokens=True)


# ---- From records to tokens ------------------------------------------------------------------------------------------


MARK = re.compile(r"~%(\d+)\.(\d+)%~")  # a message's number, and its part: 0 reasoning, 1 text, 2... tool calls
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class Encoder:
    """A model's tokenizer and chat template, with what ends a response and the length of its context."""

    def __init__(
        self, flag: str, name: str, revision: str | None = None, spare_tokenizer: Any = None, args: Any = None
    ) -> None:
        """The policy's encoder gets `args`, for --chat_template_path, --eos_token and --stop_strings."""
        with blame(f"{flag} {name}" + ("" if Path(name).exists() else " (no such folder, so taken as a hub id)")):
            base, base_revision = adapter_base(name, revision) or (name, revision)
            complete = (Path(base) / "config.json").exists() or not Path(base).exists()
            require(complete, f"{flag} {base} has no config.json: give a whole model, a checkpoint or an adapter")
            config = transformers.AutoConfig.from_pretrained(base, revision=base_revision, trust_remote_code=False)
            self.tokenizer = load_tokenizer(name, revision)
        require(not config.is_encoder_decoder, f"{flag} {name} is an encoder-decoder: see minimal/dpo_seq2seq.py")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers' stand-in for missing files
            fits = spare_tokenizer and len(spare_tokenizer) <= config.get_text_config().vocab_size
            require(fits, f"{flag} {name} has no tokenizer files")
            say(f"warning: {name} has no tokenizer files, and is taken to have the policy's vocabulary")
            self.tokenizer = spare_tokenizer
        self.context = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        self.added = args and set_chat_template(self.tokenizer, args.chat_template_path, args.eos_token)
        self.bos = [i for i in self.tokenizer("a").input_ids[:1] if i == self.tokenizer.bos_token_id]
        special = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        self.special = re.compile("|".join(map(re.escape, special.values())) or "(?!)")

        self.stop_strings = getattr(args, "stop_strings", ())
        stops = [self.tokenizer.eos_token_id]
        for source, version in dict.fromkeys([(name, revision), (base, base_revision)]):
            with suppress(OSError):  # there need not be a generation config
                declared = GenerationConfig.from_pretrained(source, revision=version).eos_token_id
                stops += np.ravel(declared or []).tolist()
        self.stop_ids = [i for i in dict.fromkeys(stops) if i is not None]

        # Ask the template how it ends a turn, which is not always with a declared EOS, and how it takes a tool call.
        self.afterword = ""  # what it writes after the last turn's stop id
        with suppress(ValueError, IndexError):
            ending = self.encode(self.try_answer({}).split("ANSWER")[1])
            if not self.closing({}):
                self.stop_ids += [i for i in ending if i in special and i not in self.stop_ids][:1]
            end = [t for t, token in enumerate(ending) if token in self.stop_ids][0]
            self.afterword = self.tokenizer.decode(ending[end + 1 :])
        call = {"type": "function", "id": "123456789", "function": {"name": "f", "arguments": {"a": "VALUE"}}}
        for form in [*itertools.product(("", None), (dict, str)), ("", dict)]:
            self.no_content, self.arguments = form
            if "VALUE" in self.try_answer({"content": "", "tool_calls": [call]}):
                break

    def try_answer(self, message: dict, *following: dict) -> str:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"} | message, *following]
        with suppress(ValueError):
            return self.render(chat)
        return ""

    def closing(self, message: dict) -> list[int]:
        """The stop id, if any, that the template writes after an assistant's message once the chat goes on."""
        following = {"role": "tool" if message.get("tool_calls") else "user", "content": "NEXT"}
        between = self.try_answer(message | {"content": "ANSWER"}, following).partition("ANSWER")[2].split("NEXT")[0]
        return [i for i in self.encode(between) if i in self.stop_ids][:1]

    def encode(self, text: str) -> list[int]:
        text.encode()  # names half an emoji, which the tokenizer does not
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def render(self, messages: list[dict], **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError("chat messages need a chat template: use a chat model, --chat_template_path or plain text")
        messages = [as_message(message) for message in messages]
        for message in messages:
            if message.get("tool_calls"):
                message["content"] = message["content"] or self.no_content
                message["tool_calls"] = [as_call(call, self.arguments) for call in message["tool_calls"]]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:
            raise ValueError(f"the chat template fails ({error}): mend the chat or give --chat_template_path") from None

    def write(self, marked: list[dict], history: str = "", /, **options: Any) -> str:
        """Render messages that `with_marks` has marked, and check that each part is there or else in `history`."""
        text, given, fix = self.render(marked, **options), json.dumps(marked), "give --chat_template_path"
        messages = json.loads(MARK.sub("", given))
        for i, part in sorted(set(MARK.findall(given)) - set(MARK.findall(history + text))):
            message = messages[int(i)]
            if part == "0" and message is messages[-1] and message["role"] == "assistant":  # earlier reasoning may go
                warnings.warn(f"the chat template leaves out the last turn's reasoning: {fix}", stacklevel=2)
            elif part == "1" and message.get("tool_calls"):
                warnings.warn(f"the chat template leaves out the text beside a tool call: {fix}", stacklevel=2)
            elif part != "0":
                lost = f"{'the text' if part == '1' else 'a tool call'} of message {int(i) + 1} ({message['role']})"
                raise ValueError(f"the chat template leaves out {lost}: use a role that it knows, or {fix}")
        if MARK.sub("", text) != self.render(messages, **options):
            raise ValueError(f"the chat template rewrites a message's last word, so its turns cannot be found: {fix}")
        if options.get("tools") and text == self.render(marked, **options | {"tools": None}):
            warnings.warn(f"the chat template leaves out `tools`: {fix}", stacklevel=2)
        self.note_special_tokens(str(messages))
        return text

    def note_special_tokens(self, text: str) -> None:
        text = text.removeprefix(self.tokenizer.bos_token or "").removesuffix(self.tokenizer.eos_token or "")
        if found := self.special.search(text):
            warnings.warn(f"the text holds {found[0]}, which is read as a special token and not as text", stacklevel=2)

    def prompt(self, prompt: Text, **options: Any) -> list[int]:
        if isinstance(prompt, list):  # a template writes its own BOS
            options["continue_final_message" if is_open(prompt) else "add_generation_prompt"] = True
            return self.encode(MARK.sub("", self.write(with_marks(prompt), **options)))
        self.note_special_tokens(prompt)
        ids = self.encode(prompt)
        return ids if ids[:1] == self.bos else self.bos + ids

    def continuation(self, text: str) -> list[int]:
        """Encode text that follows other text. A newline goes first, or SentencePiece would add a space."""
        newline, ids = self.encode("\n"), self.encode("\n" + text)
        return ids[len(newline) :] if ids[: len(newline)] == newline else self.encode(text)

    def with_eos(self, ids: list[int], message: dict | None = None) -> list[int]:
        """Make `ids` end in one stop id: for a chat's last `message`, the one that its template would write."""
        for i, token in enumerate(ids):
            if token in self.stop_ids and not self.tokenizer.decode(ids[i + 1 :], skip_special_tokens=True).strip():
                return ids[: i + 1]
        return ids + (message and self.closing(message) or self.stop_ids[:1])

    def has_ended(self, response: list[int]) -> bool:
        if response[-1] in self.stop_ids or not self.stop_strings:
            return response[-1] in self.stop_ids
        reach = 1 + max(len(stop.encode()) for stop in self.stop_strings)  # a token holds a byte or more
        text = self.tokenizer.decode(response[-reach:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self.stop_strings)

    def keep_end(self, ids: list[int], length: int) -> list[int]:
        """Cut from the left, sparing a BOS."""
        bos = ids[:1] if ids[0] == self.tokenizer.bos_token_id and length > 1 else []
        return ids if len(ids) <= length else bos + ids[len(bos) - length :]


def set_chat_template(tokenizer: Any, path: str | None, eos_token: str | None) -> int:
    """Take a template from a file or another model, with that model's markers. Return the number of new tokens."""
    size, markers = len(tokenizer), [eos_token] if eos_token else []
    with blame(f"--chat_template_path {path}"):
        if path and (Path(path).is_file() or path.endswith(".jinja")):
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8-sig")
        elif path:
            source = load_tokenizer(path, None)
            tokenizer.chat_template = source.get_chat_template()
            special = [token.content for token in source.added_tokens_decoder.values() if token.special]
            markers += [token for token in special if token in tokenizer.chat_template]
    if markers:
        if new := sorted(set(markers) - set(tokenizer.get_vocab())):
            say(f"warning: {new} are added to the vocabulary, untrained")
        tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.eos_token = eos_token or tokenizer.eos_token
    return len(tokenizer) - size


def as_text(cell: Any) -> Text:
    if isinstance(cell, dict) and {"role", "from"} & set(cell):
        cell = [cell]
    if isinstance(cell, dict) or (isinstance(cell, list) and not all(isinstance(m, dict) for m in cell)):
        raise ValueError("a cell must hold text or a list of messages: save one record a row, not one a column")
    if cell in (None, []) or cell != cell:  # pandas writes an empty cell as NaN
        return ""
    return [as_message(message) for message in cell] if isinstance(cell, list) else str(cell)


def as_chat(text: Text, role: str) -> list[dict]:
    return text if isinstance(text, list) else [{"role": role, "content": text}] if text else []


def as_message(message: dict) -> dict:
    """A copy with `role` and `content`, from ShareGPT's keys or from content parts too."""
    has_content = "content" in message
    message = {key: value for key, value in message.items() if value is not None}  # Parquet fills in absent keys
    if "from" in message and "value" in message:
        speaker, value = message.pop("from"), message.pop("value")
        message["role"] = SHAREGPT_ROLES.get(speaker, speaker)
        if speaker == "function_call":
            calls = from_json(value, "a function_call")
            message["tool_calls"] = [as_call(call, dict) for call in (calls if isinstance(calls, list) else [calls])]
        else:
            message["content"] = value
    if not message.get("role") or not (has_content or {"content", "tool_calls"} & set(message)):
        raise ValueError(f"a message needs `role` and `content`, or `from` and `value`, but has {list(message)}")
    content = message.setdefault("content", "")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError("a message's `content` must be text: for images, see minimal/dpo_vision.py")
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, dict):  # a tool may answer with an object
        message["content"] = str(content)
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # some templates only ask whether the key is there
    return message


def as_call(call: dict, kind: type) -> dict:
    """A tool call in the usual wrapper, with its arguments as a `kind`: an object, or its JSON text."""
    call = call if "function" in call else {"type": "function", "function": call}
    arguments = from_json(call["function"].get("arguments") or {}, "a tool call's `arguments`")
    arguments = json.dumps(arguments, ensure_ascii=False) if kind is str else arguments
    return call | {"function": call["function"] | {"arguments": arguments}}


def from_json(cell: Any, name: str) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) and cell else cell
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not JSON: {error}") from None


def to_trl(record: dict, encoder: Encoder) -> dict:
    """A copy in TRL's columns, from ShareGPT's or Alpaca's too. Readers pop what they use, and name the rest."""
    record, target = dict(record), "prompt" if "chosen" in record else "messages"
    if "conversations" in record and not {target, "completion", "text"} & set(record):
        record[target] = record.pop("conversations")
    elif "instruction" in record and not {"prompt", "messages", "text"} & set(record):
        prompt = "\n\n".join(str(as_text(record.pop(name))) for name in ("instruction", "input") if record.get(name))
        record.pop("input", None)
        record["prompt"] = as_chat(prompt, "user") if encoder.tokenizer.chat_template else prompt and prompt + "\n\n"
        if "output" in record and "completion" not in record:
            record["completion"] = record.pop("output")
    elif type(record.get("prompt")) is type(record.get("input")) is str and record["input"] not in record["prompt"]:
        record["prompt"] += f"\n\n{record.pop('input')}"
    return record


def with_system(prompt: Text, record: dict) -> Text:
    """Put the `system` column first, unless the prompt has a system message or that text already."""
    if not (prompt and isinstance(system := record.get("system"), str) and system):
        return prompt
    if isinstance(prompt, list) and not any(message["role"] == "system" for message in prompt):
        return as_chat(record.pop("system"), "system") + prompt
    if isinstance(prompt, str) and system not in prompt:
        return f"{record.pop('system')}\n\n{prompt}"
    return prompt


def template_options(record: dict) -> dict:
    options = dict(from_json(record.pop("chat_template_kwargs", None), "`chat_template_kwargs`") or {})
    if tools := from_json(record.pop("tools", None), "`tools`"):
        options["tools"] = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return options


def note_unused(record: dict, *used: str, remark: str = "") -> None:
    if unused := sorted(name for name, cell in record.items() if name not in used and cell not in (None, "", [])):
        warnings.warn(f"these columns are not used{remark}: {', '.join(unused)}", stacklevel=2)


def is_open(prompt: list[dict]) -> bool:
    """Whether a prompt ends inside an assistant's turn."""
    return bool(prompt) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def join_chat(prompt: list[dict], answer: list[dict]) -> list[dict]:
    """An answer continues the assistant's turn in which its prompt ends."""
    if is_open(prompt) and answer[0]["role"] == "assistant":
        joined = prompt[-1] | answer[0] | {"content": prompt[-1]["content"] + answer[0]["content"]}
        return [*prompt[:-1], joined, *answer[1:]]
    return prompt + answer


def with_marks(messages: list[dict]) -> list[dict]:
    """Put a MARK before the last word of each part of each message, to find that part in what a template writes."""

    def mark(text: Any, i: int, part: int) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        cut = len(text.rstrip()) - len(text.rsplit(None, 1)[-1])
        return f"{text[:cut]}~%{i}.{part}%~{text[cut:]}"

    marked = [as_message(message) for message in json.loads(json.dumps(messages, default=str))]
    for i, message in enumerate(marked):
        for key in {"reasoning_content", "reasoning", "thinking"} & set(message):
            message[key] = mark(message[key], i, 0)
        if isinstance(message["content"], str):
            *thought, text = re.split("(</?think>)", message["content"])
            if thought[-1:] == ["</think>"]:
                thought[-2] = mark(thought[-2], i, 0)
            message["content"] = "".join(thought) + mark(text, i, 1)
        for part, call in enumerate(message.get("tool_calls", []), start=2):
            function = call.get("function", call)
            function["name"] = mark(function.get("name"), i, part)
    return marked


def shared_mark(marked: str, other: str) -> str:
    """The latest mark that two renderings of one chat both hold."""
    shared = set(MARK.findall(marked)) & set(MARK.findall(other))
    return "~%{}.{}%~".format(*max(shared, key=lambda mark: tuple(map(int, mark)))) if shared else ""


def locate(marked: str, beginning: str) -> tuple[int, bool]:
    """Where a rendering of a chat's first messages ends in the whole's unmarked text, and whether the two agree.

    A template may write earlier turns anew as the chat grows, so the two are compared from their latest mark on.
    """
    mark = shared_mark(marked, beginning)
    before, after = (MARK.sub("", part) for part in (marked[: marked.index(mark)], marked[marked.index(mark) :]))
    tail = MARK.sub("", beginning[beginning.index(mark) :])
    common = os.path.commonprefix([tail, after])
    return len(before + (common if common == tail else re.sub(r"<[^<>]*$", "", common))), common == tail  # whole tags


def encode_chat(encoder: Encoder, prompt: list[dict], answer: list[dict], **options: Any) -> tuple[list, list[bool]]:
    """A chat's ids, and which of them the assistant wrote after the prompt: each turn through its stop id."""
    messages = join_chat(prompt, answer)
    first = len(messages) - len(answer)
    if any(message.get("weight", 1) not in (0, 1) for message in answer):
        raise ValueError("a message's `weight` must be 0 or 1")
    turns = [i for i in range(max(first, 1), len(messages)) if messages[i]["role"] == "assistant"]
    turns = [i for i in turns if messages[i].get("weight", 1)]
    if not turns or is_empty([messages[i] for i in turns]):
        encoder.render(messages)  # refuses a tokenizer that has no template
        return [], []
    if turns[-1] < len(messages) - 1:
        warnings.warn("the messages after the assistant's last trained turn are left out", stacklevel=2)
    chat = with_marks(messages[: turns[-1] + 1])

    def opening(i: int, render: Callable) -> str:
        if i < len(prompt):  # the prompt ends inside this turn
            return render(with_marks(prompt), continue_final_message=True, **options)
        return render(chat[:i], add_generation_prompt=True, **options)

    # The history is written as generation sees it before the last turn, and that turn as the template writes it.
    openings = [opening(i, encoder.render) for i in turns[:-1]] + [opening(turns[-1], encoder.write)]
    whole = encoder.write(chat, openings[-1], **options)
    mark = shared_mark(whole, openings[-1])
    marked = openings[-1][: openings[-1].index(mark)] + whole[whole.index(mark) :]
    text, starts = MARK.sub("", marked), [locate(marked, each)[0] for each in openings]

    ids = encoder.encode(text[: starts[0]])
    trained = [False] * len(ids)
    for i, start, following in zip(turns, starts, [*starts[1:], None], strict=True):
        piece = encoder.continuation(text[start:following])  # a turn, and all up to the next one
        quoted = encoder.special.findall(str(messages[i]["content"]).strip()[:-1])  # these do not end it
        skip = sum(token in encoder.stop_ids for token in encoder.tokenizer.convert_tokens_to_ids(quoted))
        ends = [t + 1 for t, token in enumerate(piece) if token in encoder.stop_ids][skip:]
        if following is None:
            piece = piece[: ends[0]] if ends else encoder.with_eos(piece, messages[i])
            ends = [len(piece)]
        elif not ends:  # the template ends an earlier turn with another marker than the last one, or with none
            end, alike = locate(marked, encoder.render(chat[: i + 1], **options))
            ends = [len(encoder.continuation(text[start:end])) + (not alike)]
        ids += piece
        trained += [t < ends[0] for t in range(len(piece))]
    return ids, trained


def split_pair(record: dict) -> tuple[Text, Text, Text]:
    """Return prompt, chosen and rejected. Whole transcripts part after the last assistant marker that both share."""
    prompt, chosen, rejected = as_text(record.get("prompt")), as_text(record["chosen"]), as_text(record["rejected"])
    if any(isinstance(text, list) for text in (prompt, chosen, rejected)):
        prompt, chosen, rejected = as_chat(prompt, "user"), as_chat(chosen, "assistant"), as_chat(rejected, "assistant")
        shared = len(list(itertools.takewhile(bool, map(operator.eq, chosen[:-1], rejected[:-1]))))
        if shared and prompt and prompt[-1]["role"] == "user" and chosen[0]["role"] != "assistant":
            if not all(any(m["content"] == other["content"] for other in chosen[:shared]) for m in prompt):
                warnings.warn("`prompt` is not used, as both answers are whole chats", stacklevel=2)
            prompt = []  # as in UltraFeedback, it is a copy
        elif prompt == chosen[: len(prompt)] == rejected[: len(prompt)] and len(prompt) <= shared:
            prompt = []
        return prompt + chosen[:shared], chosen[shared:], rejected[shared:]
    if "prompt" in record:
        return prompt, chosen, rejected
    common, marker = os.path.commonprefix([str(chosen), str(rejected)]), "\n\nAssistant:"
    if marker not in common and (names := {"question", "instruction", "query", "input"} & set(record)):
        raise ValueError(f"there is no `prompt` column: rename `{min(names)}`, or drop it if the answers include it")
    cut = common.rfind(marker) + len(marker) if marker in common else max(common.rfind(" "), 0)
    return chosen[:cut], chosen[cut:], rejected[cut:]


def is_empty(answer: Text) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    return not any(message.get("tool_calls") or str(message.get("content") or "").strip() for message in answer)


def encode_answer(encoder: Encoder, prompt: Text, answer: Text) -> list[int]:
    """The ids that follow the prompt's, so that training sees the prompt as generation will."""
    if isinstance(prompt, list):
        ids, trained = encode_chat(encoder, prompt, as_chat(answer, "assistant"))
        return ids[trained.index(True) :]
    encoder.note_special_tokens(str(answer))
    return encoder.with_eos(encoder.continuation(str(answer)))


def encode_row(encoder: Encoder, record: dict, prompt: Text, *answers: Text) -> Row | str:
    """`extras["context"]`, if it is there, lists the places in each response that the assistant did not write."""
    if any(map(is_empty, answers)):
        return "an empty answer"
    if all(isinstance(text, str) for text in (prompt, *answers)):
        prompt = with_system(prompt, record)
        ids = encoder.prompt(prompt) if prompt else []
        return Row(ids, [encode_answer(encoder, prompt, answer) for answer in answers]) if ids else "an empty prompt"
    opening = as_chat(prompt, "user") + as_chat(answers[0], "assistant")[:1]  # which may be a system message
    history, options = as_chat(with_system(opening, record), "user")[:-1], template_options(record)
    chats = [encode_chat(encoder, history, as_chat(answer, "assistant"), **options) for answer in answers]
    if not all(ids for ids, _ in chats):
        return "no answer by the assistant"
    shared = os.path.commonprefix([ids[: trained.index(True)] for ids, trained in chats])
    row = Row(list(shared), [ids[len(shared) :] for ids, _ in chats])
    context = [[t for t, flag in enumerate(trained[len(shared) :]) if not flag] for _, trained in chats]
    return replace(row, extras={"context": context} if any(context) else {}) if shared else "an empty prompt"


def fit(encoder: Encoder, row: Row, max_prompt_length: int, max_length: int) -> Row:
    """Shorten the prompt from its start. A response that leaves it under 16 tokens loses its end, and so its EOS."""
    max_length = min(max_length, encoder.context)
    room = max_length - max(map(len, row.responses))
    if room < min(16, max_length // 2):
        room = max_length // 2
    prompt = encoder.keep_end(row.prompt, min(max_prompt_length, room))
    fitted = replace(row, prompt=prompt, responses=[ids[: max_length - len(prompt)] for ids in row.responses])
    if context := row.extras.get("context"):
        context = [[t for t in places if t < max_length - len(prompt)] for places in context]
        fitted.extras = row.extras | {"context": context}
    return replace(fitted, truncated=len(fitted) < len(row))


def tokenize_pair(record: dict, encoder: Encoder, max_prompt_length: int, max_length: int) -> Row | str:
    record = to_trl(record, encoder)
    prompt, *answers = split_pair(record)
    for side, answer in zip(("chosen", "rejected"), answers, strict=True):
        if isinstance(answer, list) and answer and all(message["role"] != "assistant" for message in answer):
            raise ValueError(f"`{side}` has a message with the role `{answer[-1]['role']}`, and none by the assistant")
    if not prompt and not any(map(is_empty, answers)):
        return "an empty prompt" if "prompt" in record else "no `prompt` column, and no start that both answers share"
    if isinstance(row := encode_row(encoder, record, prompt, *answers), str):
        return row
    note_unused(record, "prompt", "chosen", "rejected")
    row = fit(encoder, row, max_prompt_length, max_length)
    if any(len(places) == len(ids) for places, ids in zip(row.extras.get("context", []), row.responses, strict=False)):
        return "no answer within --max_length"
    return "two equal answers" if row.responses[0] == row.responses[1] else row


def finite_numbers(cells: list, problem: str) -> list[float]:
    try:
        return np.asarray_chkfinite([float(cell) for cell in cells]).tolist()
    except (TypeError, ValueError):
        raise ValueError(problem) from None


def tokenize_with_reference(record: dict, **limits: Any) -> Row | str:
    columns = ("ref_chosen_logps", "ref_rejected_logps")
    row = tokenize_pair({name: cell for name, cell in record.items() if name not in columns}, **limits)
    if isinstance(row, Row) and set(columns) & set(record):
        problem = "ref_chosen_logps and ref_rejected_logps must be finite numbers, such as -12.5"
        row.extras["ref_logps"] = finite_numbers([record[name] for name in columns], problem)
    return row


# ---- Files and batches -----------------------------------------------------------------------------------------------


MAX_ROW_CHARACTERS = 1_000_000
ROWS_PER_WRITE = 100  # so that huge rows do not fill the memory


def read_file(path: Path, version: object) -> Iterator[dict[str, str]]:
    """Yield each row as JSON. Arrow's readers would turn text such as "007" or "2024-01-01" into other types."""
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
        lines = itertools.chain([first], file)
        if path.name.lower().removesuffix(".gz").endswith("sv"):
            csv.field_size_limit(2**31 - 1)
            delimiter = max("\x1f,;\t", key=first.count)  # \x1f: one column
            reader = csv.reader(lines, delimiter=delimiter, strict=True)
            table = (cells for cells in reader if "".join(cells).strip())
            header, start = next(table, []), reader.line_num + 1
            if len(names := [name.strip().lower() for name in header if name.strip()]) > len(set(names)):
                raise ValueError(f"the header names a column twice: {header}")
            try:
                for cells in table:
                    tabs = [line.count("\t") for line in "\t".join(cells).split("\n")]
                    joined = delimiter == "\t" and len(tabs) > 1 and set(tabs) == {len(header) - 1}  # by a stray quote
                    if joined or any(cells[len(header) :]):
                        raise csv.Error
                    yield {"json": json.dumps(dict(itertools.zip_longest(header, cells[: len(header)])))}
                    start = reader.line_num + 1
            except csv.Error:
                fix = 'quote cells that hold the separator or a ", and leave no title above the header'
                raise ValueError(f"the row from line {start} does not fit the header {header}: {fix}") from None
        elif first.lstrip().startswith("["):
            yield from ({"json": json.dumps(row)} for row in json.loads("".join(lines)))
        else:
            yield from ({"json": line} for line in lines if line.strip())


def load_rows(name: str, config: str | None, split: str) -> Dataset:
    path, is_table = Path(name), re.compile(r"\.(jsonl?|[ct]sv|parquet)(\.gz)?$", re.IGNORECASE).search
    if (path / "state.json").exists():  # one dataset from `save_to_disk`
        return datasets.load_from_disk(name)
    if path.is_dir():  # a split's files are named after it, or else are those that `datasets` picks
        files = [] if config else sorted(str(file) for file in path.glob(f"{split}*") if file.is_file())
        files = files or datasets.load_dataset_builder(name, config).config.data_files.get(split, [])
        names = [Path(file).name for file in files]
        if len({re.split(r"(\b|_)\d+[-_.]", name)[0] for name in names}) > 1:  # only numbered shards belong together
            raise ValueError(f"give one file, or number the shards: the {split} split could be any of {names}")
        shards = Counter((Path(file).parent, n) for file in files for n in re.findall(r"-of-(\d+)", Path(file).name))
        if any(found != int(n) for (_, n), found in shards.items()):
            raise ValueError(f"shards are missing or doubled: the {split} split has {names}")
        if files:
            say(f"reading {', '.join(os.path.relpath(file, path) for file in files)} in {name}")
        if files and all(map(is_table, files)):
            return datasets.concatenate_datasets([load_rows(file, config, split) for file in files])
    if not path.is_file():
        if is_table(name):
            raise FileNotFoundError("no such file")
        return datasets.load_dataset(name, config, split=split)
    if path.suffix.lower() == ".parquet":
        return Dataset.from_parquet(glob.escape(name))
    source = {"path": path.absolute(), "version": (path.stat().st_mtime_ns, path.stat().st_size)}  # the cache's key
    if not any(read_file(**source)):  # type: ignore[arg-type]
        raise ValueError("the file has no rows")
    return Dataset.from_generator(read_file, gen_kwargs=source, writer_batch_size=ROWS_PER_WRITE)


def tokenize_record(record: dict, index: int, tokenize: Callable[[dict], Row | str]) -> dict:
    """Tidy a record's column names and tokenize it. `tokenize` returns a Row or the reason to skip it, and may warn."""
    try:
        record = json.loads(record["json"]) if list(record) == ["json"] else record
        if not hasattr(record, "items"):
            raise ValueError('a row must name its columns, as in {"prompt": "..."}')
        record = {name.strip().lower(): value for name, value in record.items()}
        if record.get("image") or record.get("images"):
            raise ValueError("image inputs are not supported: see minimal/dpo_vision.py")
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
            too_long = sum(len(str(cell)) for cell in record.values()) > MAX_ROW_CHARACTERS
            row = f"over {MAX_ROW_CHARACTERS:,} characters" if too_long else tokenize(record)
    except KeyError as column:
        fix = "rename or add it, and leave no title above a table's header"
        raise ValueError(f"row {index + 1} has no column {column}, only {list(record)}: {fix}") from None
    except json.JSONDecodeError as error:
        fix = "save one JSON object a line, a JSON array, CSV, TSV or Parquet"
        raise ValueError(f"row {index + 1} is not JSON ({error.msg} at character {error.pos + 1}): {fix}") from None
    except UnicodeEncodeError as error:
        raise ValueError(f"row {index + 1} holds half of a character, {error.object[error.start]!a}") from None
    except Exception as error:
        raise ValueError(f"row {index + 1}: {error}") from None
    skipped, row = (row, Row([], [])) if isinstance(row, str) else ("", row)
    extras = json.dumps(row.extras, default=str)
    return vars(row) | {
        "number": index + 1,
        "extras": extras,
        "skipped": skipped,
        "length": len(row.prompt) + max(map(len, row.responses), default=0),
        "notes": "\n".join(dict.fromkeys(str(note.message) for note in notes)),
        "checksum": zlib.crc32(f"{row.prompt}{row.responses}{extras}{row.weight}".encode()),
    }


def load_data(flag: str, name: str, config: str | None, split: str, tokenize: Any, limit: int | None = None) -> Dataset:
    """Tokenize on the main process into a memory-mapped cache, which the other processes then find."""
    ids = datasets.List(datasets.Value("int32"))
    types = dict(extras="string", truncated="bool", number="int64", weight="float32")
    types |= dict(skipped="string", length="int32", notes="string", checksum="uint32")
    features = {"prompt": ids, "responses": datasets.List(ids)} | {k: datasets.Value(v) for k, v in types.items()}
    with blame(f"{flag} {name}"), PartialState().main_process_first():
        data = load_rows(name, config, split)
        data = data.take(limit) if limit and limit < len(data) else data
        data = data.map(
            partial(tokenize_record, tokenize=tokenize),
            with_indices=True,
            remove_columns=data.column_names,
            features=datasets.Features(features),
            num_proc=min(os.cpu_count() or 1, len(data) // 20_000) or None,
            writer_batch_size=ROWS_PER_WRITE,
        )
    table = data.select_columns(["skipped", "truncated", "length", "notes"]).to_pandas()
    kept, skipped = table[table.skipped == ""], table.skipped[table.skipped != ""].value_counts()
    reasons = ", ".join(f"{count} ({reason})" for reason, count in skipped.items()) or "none"
    require(len(kept), f"{flag} {name}: no usable row; skipped: {reasons}")
    lengths = f"tokens: mean {kept.length.mean():.0f}, max {kept.length.max()}"
    say(f"{flag} {name}: {len(kept)} rows; skipped: {reasons}; truncated: {kept.truncated.sum()}; {lengths}")
    noted: Counter[str] = Counter()
    for notes, count in kept.notes.value_counts().items():
        noted.update(dict.fromkeys(notes.splitlines(), count))
    for note, count in noted.items():
        say(f"warning: {flag} {name}, in {count} of {len(kept)} rows: {note}")
    return data.select(kept.index.to_numpy())


def show_row(encoder: Encoder, row: Row) -> None:
    def shorten(ids: Iterable[int]) -> str:
        text = encoder.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        return text if len(text) < 200 else f"{text[:90]} ... {text[-90:]}"

    say(f"row {row.number} as the model reads it: {[shorten(ids) for ids in (row.prompt, *row.responses)]}")
    for response, context in zip(row.responses, row.extras.get("context", itertools.repeat([])), strict=False):
        ids, untrained = row.prompt + response, {len(row.prompt) + t for t in context}
        trained = set(row.extras.get("trained", range(len(row.prompt), len(ids)))) - untrained
        spans = itertools.groupby(range(len(ids)), key=trained.__contains__)
        text = "".join(("[[{}]]" if flag else "{}").format(shorten(ids[t] for t in span)) for flag, span in spans)
        say(f"  with its [[trained part]] marked: {text!r}")


def load_splits(args: Args, encoder: Encoder, tokenize: Callable[[dict], Row | str]) -> tuple[Dataset, Dataset | None]:
    train = load_data("--dataset_name", args.dataset_name, args.dataset_config, args.dataset_train_split, tokenize)
    show_row(encoder, *fetch(train, [0]))
    if not args.eval_dataset_name and (not args.dataset_eval_split or Path(args.dataset_name).is_file()):
        say("no evaluation: that needs --eval_dataset_name, or --dataset_eval_split of a folder or a hub id")
        return train, None
    name, split = args.eval_dataset_name or args.dataset_name, args.dataset_eval_split or "validation"
    config = args.dataset_config if name == args.dataset_name else None
    flag = "--eval_dataset_name" if args.eval_dataset_name else f"--dataset_eval_split {split} of"
    return train, load_data(flag, name, config, split, tokenize, args.max_eval_samples)


def longest(*splits: Dataset | None) -> int:
    return max(int(np.max(data.with_format("numpy")["length"][:])) for data in splits if data)


def fetch(data: Dataset, indices: Iterable[int]) -> list[Row]:
    rows = data.__getitems__([int(i) for i in indices])
    return [Row(**{f.name: row[f.name] for f in fields(Row)} | {"extras": json.loads(row["extras"])}) for row in rows]


@lru_cache(maxsize=2)
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def batch_at(args: Args, data: Dataset, step: int) -> list[Row]:
    """The global batch of an update depends on the seed and the step alone."""
    epoch, batch = divmod(step - 1, args.updates_per_epoch)
    return fetch(data, shuffled(len(data), args.seed, epoch)[batch * args.batch_size :][: args.batch_size])


def deal(rows: list[Row], size: int, total: int = 0) -> list[list[Row]]:
    """Sort a global batch by length, cut it into micro-batches of `size` and return this process's share.

    Rows of weight 0 fill it up to `total` and to whole rounds, so that all processes make the same calls.
    """
    state, rows = PartialState(), sorted(rows, key=len, reverse=True)
    stride = size * state.num_processes
    rows += [replace(rows[-1], weight=0.0) for _ in range(max(total - len(rows), -len(rows) % stride))]
    return [rows[i : i + size] for i in range(size * state.process_index, len(rows), stride)]


def in_order(args: Args, data: Dataset, title: str) -> Iterator[list[Row]]:
    """This process's micro-batches for one pass over the data."""
    order, size = np.argsort(data.with_format("numpy")["length"][:], kind="stable"), args.batch_size
    for i in tqdm(range(0, len(data), size), title, leave=False, disable=not PartialState().is_main_process):
        yield from deal(fetch(data, order[i : i + size]), args.per_device_train_batch_size)


# ---- Models, adapters and engines ------------------------------------------------------------------------------------


def tensor(values: Any) -> Tensor:
    return torch.as_tensor(values).to(PartialState().device, non_blocking=True)


def global_sum(values: Tensor) -> Tensor:
    return accelerate.utils.reduce(values, "sum")


def zero_stage() -> int | None:
    plugin = AcceleratorState().deepspeed_plugin
    return plugin.zero_stage if plugin else None


def compute_dtype() -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(AcceleratorState().mixed_precision, torch.float32)


def gathered(parameters: Iterable[Tensor], **options: int) -> AbstractContextManager:
    """Inside this context, parameters that ZeRO-3 has sharded are whole."""
    if zero_stage() != 3:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(parameters), **options)


@contextmanager
def unsharded_loading() -> Iterator[None]:
    """Under ZeRO-3, transformers would shard any new model, and wait for the other processes to do so."""
    sharding = is_deepspeed_zero3_enabled()
    unset_hf_deepspeed_config()
    yield
    if sharding:
        AcceleratorState().deepspeed_plugin.set_deepspeed_weakref()


def adapter_base(name: str, revision: str | None = None) -> tuple[str, str | None] | None:
    """The name and revision of the base model, if `name` is a PEFT adapter."""
    if not (file := transformers.utils.find_adapter_config_file(name, revision=revision)):
        return None
    config = json.loads(Path(file).read_text())
    return config["base_model_name_or_path"], config.get("revision")


def load_tokenizer(name: str, revision: str | None) -> Any:
    base = adapter_base(name, revision)
    if base and not transformers.utils.has_file(name, "tokenizer_config.json", revision=revision):
        name, revision = base
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def merge_adapter(name: str, revision: str | None, folder: Path) -> None:
    """Have peft merge an adapter into its base, and save that. Every engine then meets an ordinary model."""
    import peft

    config, tokenizer = peft.PeftConfig.from_pretrained(name, revision=revision), load_tokenizer(name, revision)
    base = config.base_model_name_or_path
    options: dict = dict(revision=config.revision, dtype=torch.float32, trust_remote_code=False)
    if config.task_type == "SEQ_CLS":
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, **options)
        with suppress(OSError):  # reward_model.py writes this file
            file = Path(cached_file(name, "reward_config.json", revision=revision))
            model.config.update(json.loads(file.read_text()))
    else:
        model = AutoModelForCausalLM.from_pretrained(base, **options)
    if len(tokenizer) > max(len(load_tokenizer(base, config.revision)), model.config.get_text_config().vocab_size):
        grow_embeddings(model, len(tokenizer))
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if tied := head is not None and head.weight is embedding.weight:  # an adapter on one must not change the other
        head.weight = nn.Parameter(head.weight.clone())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        model = peft.PeftModel.from_pretrained(model, name, revision=revision).merge_and_unload()
    if tied:
        weights = model.get_output_embeddings().weight, model.get_input_embeddings().weight
        model.config.tie_word_embeddings = torch.equal(*weights)
    scratch = folder.with_suffix(".partial")
    model.save_pretrained(scratch)
    tokenizer.save_pretrained(scratch)
    scratch.rename(folder)


def grow_embeddings(model: Model, size: int) -> None:
    """New rows are 0."""
    known = model.config.get_text_config().vocab_size
    embedding = model.resize_token_embeddings(size, mean_resizing=False)
    with gathered([embedding.weight], modifier_rank=0):
        embedding.weight.data[known:] = 0


def load_model(args: Args, kind: Any, name: str, train: bool, new_head: bool = False, **options: Any) -> Model:
    """Weights that train are fp32, whatever the checkpoint holds. Dropout stays off: nothing calls `.train()`."""
    transformers.logging.set_verbosity_error()  # missing weights are checked below
    source, revision = name, args.model_revision if name == args.model_name_or_path else None
    with blame(name):
        if adapter_base(name, revision):
            key = hashlib.sha256(f"{name} {revision} {fingerprint(name)}".encode()).hexdigest()[:8]
            folder = args.output_dir.absolute() / f"merged-{key}"
            with PartialState().main_process_first(), unsharded_loading():
                if not folder.exists():
                    say(f"merging the adapter {name} into its base, as {folder}")
                    merge_adapter(name, revision, folder)
            source, revision = str(folder), None
    options["dtype"] = torch.float32 if train and not args.lora_r else compute_dtype()
    if args.load_in_4bit:
        options["device_map"] = {"": PartialState().device}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype()
        )
    with blame(name):
        options |= dict(revision=revision, trust_remote_code=False, output_loading_info=True)
        model, info = kind.from_pretrained(source, **options)
    if args.load_in_4bit:
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks weights for a kernel with no gradient
        with blame(f"--load_in_4bit does not work with {name}"):  # a layer may read a packed weight directly
            model(tensor([[1, 2]]))
    if getattr(model.config.get_text_config(), "num_key_value_heads", 0) == 1:
        torch.backends.cuda.enable_mem_efficient_sdp(False)  # with a mask it can be wrong (pytorch/pytorch#191937)
    model.untrained, model.revision = sorted(info["missing_keys"]), revision
    model.reshaped = False  # whether it has come to differ from its files in more than the values
    model.share_prompts = False  # the plain path, until a check allows more
    usable = not model.untrained or (new_head and model.untrained == ["score.weight"])
    require(usable, f"{name} is no trained {type(model).__name__}: it lacks {model.untrained[:3]}")
    return model.requires_grad_(train and not args.lora_r)


def adapters(module: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")}


def add_adapters(args: Args, model: Model, backbone: Model) -> None:
    import peft

    torch.manual_seed(args.seed)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    lora = partial(peft.LoraConfig, r=args.lora_r, lora_alpha=args.lora_alpha)
    named = set(args.lora_target_modules) - {"all-linear"} - (set() if head else {"lm_head", "embed_out"})
    with blame("--lora_target_modules"):
        if "all-linear" in args.lora_target_modules:
            peft.inject_adapter_in_model(lora(target_modules="all-linear"), backbone)
        if named:
            allowed = {model, model.base_model, head, *backbone.modules()}
            others = [name for name, module in model.named_modules() if module not in allowed]
            peft.inject_adapter_in_model(lora(target_modules=sorted(named), exclude_modules=others or None), model)
            for target in model.peft_config["default"].target_modules:  # peft objects only if none of them matches
                found = any(f".{name}".endswith(f".{target}") for name in adapters(model))
                require(found, f"--lora_target_modules: {type(model).__name__} has no layer {target}")
    require(adapters(model), f"--lora_target_modules names no layer of {type(model).__name__}")
    adapted = (model.get_output_embeddings(), model.get_input_embeddings()) != (head, embedding)
    if adapted and getattr(model.config, "tie_word_embeddings", False):  # merging will set the two apart
        model.config.tie_word_embeddings, model.reshaped = False, True


def make_trainable(args: Args, model: Model) -> Model:
    backbone = getattr(model.base_model, "language_model", model.base_model)
    if backbone is not model.base_model:
        for part in model.base_model.children():
            part.requires_grad_(part is backbone and not args.lora_r)  # a vision tower has no gradient, and stops DDP
    if args.lora_r:
        add_adapters(args, model, backbone)
        for name, parameter in model.eval().named_parameters():
            parameter.requires_grad_("lora_" in name or name.startswith("score."))
            if parameter.requires_grad and zero_stage() is None:  # DeepSpeed keeps fp32 copies of its own
                parameter.data = parameter.data.float()
    if args.gradient_checkpointing:  # transformers' own switch needs train mode, and so dropout
        for layer in model.modules():
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    return model


def load_policy(args: Args, encoder: Encoder, name: str, train: bool) -> Model:
    require(encoder.stop_ids, f"--model_name_or_path {name}: the tokenizer has no EOS token")
    model = load_model(args, AutoModelForCausalLM, name, train)
    if encoder.added and len(encoder.tokenizer) > model.config.get_text_config().vocab_size:
        require(
            not args.lora_r, "--chat_template_path or --eos_token adds tokens, which LoRA cannot: train all weights"
        )
        torch.manual_seed(args.seed)
        model.resize_token_embeddings(len(encoder.tokenizer))
        model.reshaped = True
    if getattr(model.config, "output_router_logits", False):  # a mixture of experts cannot decode with this set
        model.config.output_router_logits = False
    # The checkpoint's own sampling settings (top-k, penalties) must not leak in.
    model.generation_config = GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.stop_ids[0])
    return make_trainable(args, model) if train else model


def freeze(module: nn.Module) -> Model:
    """Place a model that does not train. ZeRO-3 shards it like the others."""
    if zero_stage() != 3:
        return module.to(PartialState().device)
    import deepspeed

    theirs = AcceleratorState().deepspeed_plugin.deepspeed_config
    config = {key: theirs[key] for key in ("train_micro_batch_size_per_gpu", "bf16", "fp16") if key in theirs}
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0}
    return deepspeed.initialize(model=module, config=config)[0]


@contextmanager
def adapters_off(module: nn.Module) -> Iterator[None]:
    """Under LoRA, the policy without its adapters is the reference."""
    layers = adapters(module).values()
    for layer in layers:
        layer.enable_adapters(False)
    yield
    for layer in layers:
        layer.enable_adapters(True)


def whole(parameter: Any) -> Tensor:
    """A parameter in fp32, however it is sharded or quantized."""
    if zero_stage() and parameter.requires_grad:
        import deepspeed

        return deepspeed.utils.safe_get_full_fp32_param(parameter)
    if state := getattr(parameter, "quant_state", None):
        import bitsandbytes

        return bitsandbytes.functional.dequantize_4bit(parameter.data, state).float()
    with gathered([parameter]):
        return parameter.detach().to(torch.float32, copy=zero_stage() == 3)


def adapter_target(name: str, layer: Any) -> str:
    """The plain model's name for the weight that an adapter changes. Those of experts are not called `weight`."""
    return f"{name}.{getattr(layer, 'parameter_name', 'weight')}".replace(".base_layer", "")


@torch.no_grad()
def adapter_update(layer: Any) -> Tensor:
    """peft's own update of the weight, from whole fp32 factors."""
    factors = {parameter: parameter.data for name, parameter in layer.named_parameters() if name.startswith("lora_")}
    for parameter in factors:
        parameter.data = whole(parameter)
    update = layer.get_delta_weight("default")
    for parameter, data in factors.items():
        parameter.data = data
    return update


def merged_weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The weights of the plain model, one at a time, with adapters merged in. Every process must take part."""
    layers = {adapter_target(name, layer): layer for name, layer in adapters(model).items()}
    for name, parameter in model.named_parameters(remove_duplicate=getattr(model.config, "tie_word_embeddings", True)):
        if "lora_" not in name:
            name, weight = name.replace(".base_layer", ""), whole(parameter)
            if name in layers:
                weight = weight + adapter_update(layers.pop(name))
            turned = getattr(getattr(parameter, "module", None), "source_cls", None) is transformers.Conv1D  # by NF4
            yield name, weight.T if turned else weight
    require(not layers, f"the adapters of {list(layers)} cannot be merged: leave them out of --lora_target_modules")


def saved_buffers(model: Model) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name.replace(".base_layer", ""): buffer for name, buffer in model.named_buffers() if name in saved}


def save_model(model: Model, encoder: Encoder, folder: Path) -> None:
    """A plain fp32 model: whole, and with its adapters merged in. Every process must take part."""
    main = PartialState().is_main_process
    weights = {name: weight.cpu().contiguous() for name, weight in merged_weights(model) if main}
    if main:
        config = copy.deepcopy(model.config)
        vars(config).pop("quantization_config", None)
        with unsharded_loading(), torch.device("meta"):
            plain = type(model)(config)
        plain.generation_config = getattr(model, "generation_config", None)
        plain.save_pretrained(folder, state_dict=weights | saved_buffers(model))
        encoder.tokenizer.save_pretrained(folder)


def save_adapter(args: Args, model: Model, encoder: Encoder, folder: Path) -> None:
    """The trained weights in PEFT's format, a reward model's head among them. Every process must take part."""
    import peft

    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    weights = {f"base_model.model.{name}": whole(parameter).cpu().contiguous() for name, parameter in trained.items()}
    if not PartialState().is_main_process:
        return
    layers, scorer, base = adapters(model), hasattr(model, "score"), Path(model.name_or_path)
    experts = {adapter_target(name, layer): layer for name, layer in layers.items() if hasattr(layer, "parameter_name")}
    peft.LoraConfig(
        task_type="SEQ_CLS" if scorer else "CAUSAL_LM",
        base_model_name_or_path=str(base.absolute()) if base.exists() else model.name_or_path,
        revision=model.revision,
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        target_modules=[name for name, layer in layers.items() if not hasattr(layer, "parameter_name")],
        target_parameters=list(experts) or None,
        rank_pattern={name: layer.r["default"] for name, layer in experts.items()},
        alpha_pattern={name: layer.lora_alpha["default"] for name, layer in experts.items()},
        modules_to_save=["score"] if scorer else None,
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    encoder.tokenizer.save_pretrained(folder)
    if scorer:
        settings = {"reward_offset": model.config.reward_offset, "pad_token_id": encoder.tokenizer.pad_token_id}
        (folder / "reward_config.json").write_text(json.dumps(settings))
    else:
        model.generation_config.save_pretrained(folder)


# ---- Start-up --------------------------------------------------------------------------------------------------------


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Turn a library's exception into one line that names the flag or file behind it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, datasets.exceptions.DatasetGenerationError) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        undecodable = isinstance(error, UnicodeDecodeError)
        fix = ": save it as UTF-8 text; from a spreadsheet, save it as CSV UTF-8" if undecodable else ""
        sys.exit(f"error: {culprit}: {' '.join(str(error).split())[:500] or repr(error)}{fix}")


def say(message: str) -> None:
    if PartialState().is_main_process:
        tqdm.write(message, file=sys.stderr if message.startswith("warning") else sys.stdout)


SIGNED = ("missing_eos", "entropy_coef")  # the flags that may be negative
POSITIVE = """per_device_train_batch_size gradient_accumulation_steps max_prompt_length max_eval_samples max_length
    num_train_epochs max_steps total_episodes response_length temperature num_ppo_epochs num_mini_batches beta
    loraplus_lr_ratio frozen_batch_multiple vllm_importance_sampling_cap""".split()


def never_stepped(folder: Path) -> bool:
    """Whether the folder is that of a run which stopped before its first update, and so holds nothing to keep."""
    began = (folder / "args.json").exists() and (folder / "metrics.jsonl").exists()
    saved = any(folder.glob("checkpoint-*")) or any(folder.glob("*.safetensors"))
    return began and not saved and b'"train/' not in (folder / "metrics.jsonl").read_bytes()


def start(args: Args) -> Accelerator:
    """Refuse what cannot work, then join the other processes."""
    for name, value in vars(args).items():
        if isinstance(value, int | float):
            require(math.isfinite(value), f"--{name} must be finite, but is {value}")
            require(value >= 0 or name.startswith(SIGNED), f"--{name} must not be negative, but is {value}")
            require(value > 0 or name not in POSITIVE, f"--{name} must be above 0")
    repeated = sum(bool(re.match("--reward[-_]fn", word)) for word in sys.argv) > 1
    require(not repeated, "give --reward_fn once, as in a.py:f,g or a.py:f,b.py:g")
    lora = args.load_in_4bit or args.loraplus_lr_ratio != 1 or args.lora_target_modules != Args.lora_target_modules
    require(args.lora_r or not lora, "--load_in_4bit, --loraplus_lr_ratio and --lora_target_modules need --lora_r")
    require(os.getenv("ACCELERATE_USE_FSDP") != "true", "FSDP is not supported: launch with DDP or DeepSpeed")
    extras: dict = {"peft": args.lora_r, "bitsandbytes": args.load_in_4bit, "wandb": args.report_to == "wandb"}
    extras |= {"vllm": vars(args).get("use_vllm"), "deepspeed": os.getenv("ACCELERATE_USE_DEEPSPEED") == "true"}
    for package, wanted in extras.items():
        require(not wanted or importlib.util.find_spec(package), f"this run needs {package}: pip install {package}")
    folder = args.output_dir
    used = any(not re.fullmatch(r".*\.partial|merged-[0-9a-f]{8}", path.name) for path in folder.glob("*"))
    free = not (used or folder.is_file()) or never_stepped(folder) or args.resume and (folder / "args.json").exists()
    require(free, f"--output_dir {folder} is in use: pick another, or --resume its run")

    require(not (args.bf16 and args.fp16), "give --bf16 or --fp16, not both")
    require(torch.accelerator.is_available() or not args.fp16, "--fp16 needs a GPU: use --bf16")
    if args.bf16 or args.fp16:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if args.bf16 else "fp16"
    torch.backends.cuda.enable_cudnn_sdp(False)  # with a mask its gradient can be NaN (pytorch/pytorch#196678)
    os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(args.gradient_accumulation_steps)  # our flag rules
    accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=2))])
    processes = accelerator.num_processes
    require(args.world_size in (None, processes), f"--world_size is {args.world_size}, but {processes} launched")
    require(not (args.load_in_4bit and zero_stage() == 3), "--load_in_4bit does not work with ZeRO-3")
    if accelerator.device.type == "cuda" and compute_dtype() == torch.float32:
        say("warning: this run is in fp32, which on a GPU is slow and needs much memory: add --bf16")
    if plugin := accelerator.state.deepspeed_plugin:
        plugin.deepspeed_config.update(
            train_batch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * processes,
            train_micro_batch_size_per_gpu=args.per_device_train_batch_size,
            gradient_accumulation_steps=args.gradient_accumulation_steps,
            gradient_clipping=args.max_grad_norm,
            data_types={"grad_accum_dtype": "fp32"},
        )
    return accelerator


class FolderLock:
    """One run to a folder, for as long as this object lives. The system lifts the lock of a run that is killed."""

    def __init__(self, folder: Path) -> None:
        gc.collect()  # a run that failed in this process may still hold its lock
        self.path = folder.absolute() / "lock.partial"
        self.lock = filelock.FileLock(self.path, blocking=False)
        main = PartialState().is_main_process
        if main:
            with blame(f"--output_dir {folder}"), suppress(filelock.Timeout):
                self.lock.acquire()
        taken = global_sum(tensor(int(main and not self.lock.is_locked)))
        require(not taken, f"--output_dir {folder} is in use by a run that is still going")

    def __del__(self) -> None:
        if self.lock.is_locked and os.name == "posix":  # on Windows the library removes the file
            self.path.unlink(missing_ok=True)


# ---- Optimization, logs and checkpoints ------------------------------------------------------------------------------


class Meter:
    """Weighted means over all micro-batches and processes, never means of means."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.began = time.perf_counter()

    def add(self, metrics: dict[str, Tensor], weights: Tensor) -> None:
        for name, values in metrics.items():
            pair = torch.stack([(values.detach().float() * weights).sum(), weights.sum()])
            self.sums[name] = self.sums.get(name, 0) + pair

    def means(self) -> dict[str, float]:
        totals = global_sum(torch.stack(list(self.sums.values()))).tolist()
        return {name: total / (weight or 1) for name, (total, weight) in zip(self.sums, totals, strict=True)}


def prepare(args: Args, accelerator: Accelerator, module: nn.Module) -> tuple[Model, Any]:
    if accelerator.distributed_type == "NO":  # the engines want dense gradients
        for layer in module.modules():
            if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:  # add a micro-batch's rows, not a table
                layer.sparse, layer.weight.grad = True, torch.zeros_like(layer.weight)
    groups: dict[float, list] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            ratio = args.loraplus_lr_ratio if re.search(r"\.lora_(embedding_)?B\.", name) else 1.0
            groups.setdefault(ratio, []).append(parameter)
    options: dict = dict(lr=args.learning_rate, eps=args.adam_epsilon, weight_decay=args.weight_decay, fused=True)
    optimizer = torch.optim.AdamW([{"params": group, "lr_ratio": ratio} for ratio, group in groups.items()], **options)
    return accelerator.prepare(module, optimizer)


def set_learning_rate(args: Args, optimizer: Any, step: int) -> float:
    done = (step - 1 - args.warmup_steps) / max(1, args.num_updates - args.warmup_steps)
    factor = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.lr_scheduler_type]
    learning_rate = args.learning_rate * (factor if done >= 0 else (step - 1) / args.warmup_steps)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("lr_ratio", 1)
    return learning_rate


def optimize(args: Args, accelerator: Accelerator, model: Model, optimizer: Any, loss: Tensor, meter: Meter) -> None:
    """Add the gradient of `loss`, a micro-batch's part of the global mean, and step after the last micro-batch."""
    accelerator.backward(loss * args.gradient_accumulation_steps * accelerator.num_processes)  # the engines average
    if accelerator.sync_gradients:
        norm = accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
        norm = tensor(math.inf if norm is None else norm)  # DeepSpeed has none after an overflow
        forgiven = accelerator.mixed_precision == "fp16"  # there an overflow only skips the step; else `Run.log` stops
        meter.add({"grad_norm": norm.nan_to_num(0, 0) if forgiven else norm}, norm.isfinite().float())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def fingerprint(folder: str) -> str:
    """Tells one local model from another, by a few thousand bytes from all over its weights."""
    paths = sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*model*.bin"))
    files = [np.memmap(path, mode="r") for path in paths if path.stat().st_size]
    sample = b"".join(file[:: len(file) // 4096 | 1].tobytes() for file in files)
    if Path(folder).is_dir() and (base := adapter_base(folder)):
        sample += (Path(folder) / "adapter_config.json").read_bytes() + fingerprint(base[0]).encode()
    return hashlib.sha256(sample).hexdigest()[:8]


def checksums(folder: Path) -> dict[str, str]:
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != "checkpoint.json":
            with path.open("rb") as file:
                found[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. One without checksums still has those inside torch's files."""
    try:
        header = json.loads((folder / "checkpoint.json").read_text())
        if "sha256" in header:
            faulty = [name for name, _ in header["sha256"].items() - checksums(folder).items()]
        else:
            faulty = [path.name for path in folder.rglob("*.pt") if zipfile.ZipFile(path).testzip()]
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        return str(error)
    return f"{', '.join(sorted(faulty))} is not as it was written" if faulty else None


class Run:
    """The output folder and wandb: settings, metrics, samples, checkpoints and the final model."""

    LOGS = ("metrics.jsonl", "samples.jsonl")
    MAY_CHANGE = re.compile(  # the settings that do not alter a run, or are compared through another one
        "output_dir|resume|report_to|run_name|(push_to_)?hub.*|(eval|save)_steps|save_total_limit|world_size"
        "|bf16|fp16|per_device_.*|gradient_.*|local_.*|frozen_.*|vllm_gpu_memory_utilization|log_completions"
    )
    LENGTHS = {"max_steps", "num_train_epochs", "total_episodes", "num_updates"}

    def __init__(self, args: Args, accelerator: Accelerator, data: Dataset | None = None) -> None:
        """Check a resumed run's settings and training data. Nothing is written until `begin`."""
        self.args, self.accelerator, self.folder = args, accelerator, args.output_dir
        self.main, self.script = accelerator.is_main_process, Path(__file__).read_bytes()
        self.extended_from = 0  # the length of the shorter run that this one goes on from
        settings = json.loads(json.dumps(asdict(args), default=str))
        settings |= {f"{k}_weights": fingerprint(v) for k, v in settings.items() if v and k.endswith("_path")}
        settings |= {"mixed_precision": accelerator.mixed_precision, "zero_stage": zero_stage()}
        settings["zero_world_size"] = None if zero_stage() is None else args.world_size  # shards cannot be re-dealt
        if data:
            settings["tokenized_data"] = hashlib.sha256(data.with_format("numpy")["checksum"][:]).hexdigest()[:16]
        say("; ".join(f"{k} {v}" for k, v in settings.items() if v and re.search("^world|batch_s|accumul|updates", k)))
        rewards = re.findall(r"(.+?):[\w,]+(?:,(?=.*:)|$)", settings.get("reward_fn") or "")
        reward_code = b"".join(Path(path).read_bytes() for path in rewards if Path(path).is_file())
        self.record = settings | {
            "versions": {lib.__name__: lib.__version__ for lib in (torch, transformers, accelerate, datasets)},
            "command": shlex.join(sys.argv),
            "script_sha256": hashlib.sha256(self.script).hexdigest(),
            "reward_fn_sha256": hashlib.sha256(reward_code).hexdigest(),
            "run_id": os.urandom(6).hex(),
        }
        if (self.folder / "args.json").exists() and not never_stepped(self.folder):
            require(args.resume, f"--output_dir {self.folder} is in use: pick another, or --resume its run")
            old = self.read_record()
            self.compare(old, settings)
            if old.get("finished") and not self.extended_from:
                say(f"{self.folder} is finished")
                self.push()
                sys.exit(0)
            self.record["run_id"] = old["run_id"]

    def read_record(self) -> dict:
        for folder in (self.folder, *reversed(self.checkpoints())):
            with suppress(OSError, ValueError):
                return json.loads((folder / "args.json").read_text())
            say(f"warning: {folder / 'args.json'} is damaged, so an older copy is looked for")
        sys.exit(f"error: --resume: {self.folder / 'args.json'} is damaged, and no checkpoint has a copy")

    def compare(self, old: dict, new: dict) -> None:
        """Refuse what would alter the run. Data and local models are known by their content, and not by their name."""
        defaults = {each.name: each.default for each in fields(self.args) if each.default is not MISSING}
        old = json.loads(json.dumps(defaults, default=str)) | old  # a flag that is newer than the run had its default
        nothing = hashlib.sha256().hexdigest()[:8]  # the fingerprint of a hub model
        prints = {name: {old.get(f"{name}_weights"), new.get(f"{name}_weights")} for name in new}
        by_content = {name for name in new if not prints[name] & {None, nothing}}
        if "tokenized_data" in old and "tokenized_data" in new:
            by_content |= {"dataset_name", "dataset_config", "dataset_train_split"}

        def differs(name: str) -> bool:
            if name not in old or old[name] == nothing or name in by_content or self.MAY_CHANGE.fullmatch(name):
                return False
            is_path = isinstance(old[name], str) and isinstance(new[name], str)
            return Path(old[name]) != Path(new[name]) if is_path else old[name] != new[name]

        changed, fix = list(filter(differs, new)), ""
        if changed and set(changed) <= self.LENGTHS and new["num_updates"] > old["num_updates"]:
            fix = f"; only --lr_scheduler_type constant can be extended, and this run's is {new['lr_scheduler_type']}"
            if new["lr_scheduler_type"] == "constant":
                lost = old.get("finished") and not self.checkpoints()
                require(not lost, f"--resume: {self.folder} has no checkpoint to go on from, which needs --save_steps")
                changed, self.extended_from = [], old["num_updates"]
        listed = ", ".join(f"{name} ({old[name]} -> {new[name]})" for name in changed)
        require(not changed, f"--resume: these settings would alter the run: {listed}{fix}")
        for name, code in (("script_sha256", "the script"), ("reward_fn_sha256", "the file of --reward_fn")):
            if old.get(name, self.record[name]) != self.record[name]:
                say(f"warning: {code} has been edited since this run began")

    def write_record(self) -> None:
        (self.folder / "args.partial").write_text(json.dumps(self.record, indent=2))
        (self.folder / "args.partial").replace(self.folder / "args.json")

    def checkpoints(self) -> list[Path]:
        found = [path for path in self.folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    def newest_checkpoint(self) -> Path | None:
        """The newest one that is whole. Damaged ones are set aside, as their steps will be saved again."""
        found = self.checkpoints()
        seen = global_sum(tensor(int(bool(found)))).item()
        require(seen in (0, self.args.world_size), "--resume: some processes see no checkpoint: share --output_dir")
        for folder in reversed(found):
            [fault] = accelerate.utils.broadcast_object_list([self.main and damage(folder)])
            if not fault:
                return folder
            require(folder != found[0], f"--resume: {folder} is damaged ({fault}), and there is no older checkpoint")
            say(f"warning: {folder} is damaged ({fault}), so an older checkpoint is used")
            if self.main:
                folder.rename(f"{folder}-damaged-{os.urandom(2).hex()}")
        return None

    def begin(
        self, model: Model, optimizer: Any, evaluate: Callable, eval_data: Dataset | None, save: tuple = ()
    ) -> range:
        """Open the logs, load the newest checkpoint or else evaluate, and return the steps that remain.

        `save` is the model and the encoder that each checkpoint holds for `from_pretrained`.
        """
        self.model, self.optimizer, self.save = model, optimizer, save
        self.evaluate, self.eval_data = evaluate, eval_data
        newest = self.newest_checkpoint()
        done = self.load_checkpoint(newest) if newest else 0
        if self.main:
            with blame(f"--output_dir {self.folder}"):
                self.folder.mkdir(parents=True, exist_ok=True)
                self.write_record()
                (self.folder / Path(__file__).name).write_bytes(self.script)
                for name in self.LOGS:  # lines written after the checkpoint will be written again
                    lines = (newest / name).read_bytes().splitlines(keepends=True) if newest else []
                    if done == self.extended_from and not self.evaluates(done):  # drop the shorter run's evaluation
                        lines = [line for line in lines if json.loads(line)["step"] < done or b'"train/loss":' in line]
                    (self.folder / name).write_bytes(b"".join(lines))
            if self.args.report_to == "wandb":
                import wandb

                self.wandb = wandb
                name, run_id = self.args.run_name or self.folder.name, self.record["run_id"]
                with blame("--report_to wandb"):
                    wandb.init(name=name, id=run_id, resume="allow", config=self.record, allow_val_change=True)
                wandb.define_metric("*", step_metric="step")
        self.progress = tqdm(total=self.args.num_updates, initial=done, disable=not self.main)
        if eval_data and not done:
            self.log(0, "eval", *evaluate(eval_data))
        return range(done + 1, self.args.num_updates + 1)

    def evaluates(self, step: int) -> bool:
        return step == self.args.num_updates or bool(self.args.eval_steps and step % self.args.eval_steps == 0)

    def end_step(self, step: int, metrics: dict[str, float], completions: Sequence[dict] = ()) -> None:
        """Log an update, then evaluate and save if they are due."""
        self.log(step, "train", metrics, completions)
        if self.eval_data and self.evaluates(step):
            self.log(step, "eval", *self.evaluate(self.eval_data))
        if self.args.save_steps and step % self.args.save_steps == 0:
            self.save_checkpoint(step)

    def log(self, step: int, split: str, metrics: dict[str, float], samples: Sequence[dict] = ()) -> None:
        bad = [name for name, value in metrics.items() if not math.isfinite(value)]
        require(not bad, f"non-finite {split} {', '.join(bad[:3])} at step {step}: try a lower --learning_rate")
        headline = {k: v for k, v in metrics.items() if re.search("^loss$|accurac|baseline|/scores$|/kl$|pass@", k)}
        if split == "train":
            self.progress.set_postfix(headline, refresh=False)
            self.progress.update()
        else:
            say(f"step {step}: " + ", ".join(f"{split}/{name} {value:.4f}" for name, value in headline.items()))
        if not self.main:
            return
        line: dict = {"step": step} | {f"{split}/{name}": value for name, value in metrics.items()}
        self.write_lines("metrics.jsonl", "a", [line])
        if samples and split == "train":  # one file a step, which a resumed run writes anew
            self.write_lines(f"completions/step-{step}.jsonl", "w", [{"step": step} | sample for sample in samples])
        elif samples:
            self.write_lines("samples.jsonl", "a", [{"step": step} | sample for sample in samples])
        if self.args.report_to == "wandb":
            if samples:
                cells = [[str(v) if isinstance(v, list) else v for v in sample.values()] for sample in samples]
                line["completions" if split == "train" else "samples"] = self.wandb.Table(list(samples[0]), cells)
            self.wandb.log(line)

    def write_lines(self, name: str, mode: str, lines: list[dict]) -> None:
        with blame(f"writing {name}"):
            (self.folder / name).parent.mkdir(exist_ok=True)
            with open(self.folder / name, mode, encoding="utf-8") as file:
                file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)

    def save_checkpoint(self, step: int) -> None:
        """Write under another name and rename, so that a checkpoint is complete or absent."""
        scratch, scaler = self.folder / "saving.partial", self.accelerator.scaler
        with blame(f"saving checkpoint-{step} in {self.folder} (is the disk full?)"):
            if self.main:
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir()
            self.accelerator.wait_for_everyone()
            if zero_stage() is not None:
                self.model.save_checkpoint(scratch, "deepspeed", exclude_frozen_parameters=True)
            elif self.main:
                weights = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
                torch.save((weights, self.optimizer.state_dict(), scaler and scaler.state_dict()), scratch / "state.pt")
            if zero_stage() == 3:
                self.model.empty_partition_cache()  # an evaluation may have left prefetches under way
            if self.save:
                model, encoder = self.save
                save = partial(save_adapter, self.args) if self.args.lora_r else save_model
                save(model, encoder, scratch)
            self.accelerator.wait_for_everyone()
            if self.main:
                for name in (*self.LOGS, "args.json"):
                    shutil.copy(self.folder / name, scratch)
                header = {"format_version": 1, "step": step, "sha256": checksums(scratch)}
                (scratch / "checkpoint.json").write_text(json.dumps(header))
                scratch.rename(self.folder / f"checkpoint-{step}")
                for old in self.checkpoints()[: -self.args.save_total_limit]:
                    shutil.rmtree(old.rename(scratch))

    def load_checkpoint(self, folder: Path) -> int:
        with blame(f"--resume from {folder}"):
            header = json.loads((folder / "checkpoint.json").read_text())
            require(header["format_version"] == 1, f"{folder} has format version {header['format_version']}, not 1")
            if zero_stage() is not None:
                self.model.load_checkpoint(folder, "deepspeed", load_module_strict=False)
            else:
                weights, optimizer, scaler = torch.load(folder / "state.pt", map_location="cpu", mmap=True)
                for ours, saved in zip((p for p in self.model.parameters() if p.requires_grad), weights, strict=True):
                    ours.data.copy_(saved)
                self.optimizer.load_state_dict(optimizer)
                if scaler:
                    self.accelerator.scaler.load_state_dict(scaler)
        say(f"resuming from {folder}")
        return header["step"]

    def finish(self, model: Model, encoder: Encoder) -> None:
        self.progress.close()
        if zero_stage() == 3:
            self.model.empty_partition_cache()  # an evaluation may have left prefetches under way
        with blame(f"saving the model in {self.folder}"):
            save_model(model, encoder, self.folder)
            if self.args.lora_r:
                save_adapter(self.args, model, encoder, self.folder / "adapter")
            if self.main:
                self.record["finished"] = True
                self.write_record()
                for merged in self.folder.absolute().glob("merged-????????"):
                    if not (self.args.lora_r and str(merged) == model.name_or_path):  # the new adapter's base stays
                        shutil.rmtree(merged)
        say(f"saved the model in {self.folder}")
        if self.main and self.args.report_to == "wandb":
            self.wandb.finish()
        self.accelerator.wait_for_everyone()
        atexit.register(id, torch.distributed.group.WORLD)  # it must outlive DDP, or gloo now and then hangs the exit
        self.accelerator.end_training()
        self.push()

    def push(self) -> None:
        if self.args.push_to_hub and self.main:
            with blame("--push_to_hub (the model is saved: the same command with --resume tries again)"):
                repo = HfApi().create_repo(self.args.hub_model_id or self.folder.name, private=True, exist_ok=True)
                skip = ["checkpoint-*", "*.partial*", "samples.jsonl", "completions/*"]
                HfApi().upload_folder(repo_id=repo.repo_id, folder_path=self.folder, ignore_patterns=skip)


# ---- Unused here, and kept for the programs that call them -----------------------------------------------------------


def skip_last_mlp(model: Model, start: int, fill: float = 0.0) -> AbstractContextManager:
    return nullcontext()  # every layer runs at every position


def check_last_mlp(model: Model) -> None:
    model.last_mlp = []


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

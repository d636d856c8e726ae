"""Proximal Policy Optimization for RLHF (Schulman et al. 2017, arXiv 1707.06347; Ziegler et al., arXiv 1909.08593).

    r_t  = −β·(log π_old − log π_ref)(token t), plus the score at the last token
    A_t  = GAE(r, V), whitened over the global batch;   ρ_t = π(token t) / π_old(token t)
    loss = mean over tokens of max(−Aρ, −A·clip(ρ, 1 ± ε)) + vf_coef · the clipped value loss

The defaults are those of Huang et al. (arXiv 2403.17031) on eight GPUs: on N, multiply --gradient_accumulation_steps
by 8/N.

    accelerate launch ppo.py --bf16 --model_name_or_path runs/sft --reward_model_path runs/reward_model \\
        --dataset_name trl-lib/tldr --missing_eos_score -1
"""

import asyncio
import atexit
import copy
import csv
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
import signal
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any, Literal
from unittest.mock import patch

import accelerate
import datasets
import filelock
import fsspec
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.utils import gather_object, reduce
from datasets import Dataset
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.utils import cached_file

# ---- Arguments -------------------------------------------------------------------------------------------------------


@dataclass
class Args:
    model_name_or_path: str  # hub id or folder of the policy to start from, usually the SFT model
    dataset_name: str  # hub id, folder or file (jsonl, json, csv, tsv, parquet) with a prompt or messages column
    output_dir: Path = Path("runs/ppo")  # where the model, metrics and checkpoints go
    model_revision: str | None = None  # the model's branch, tag or commit on the hub
    dataset_config: str | None = None  # the dataset's configuration on the hub
    dataset_train_split: str = "train"  # the split to train on; a single file is used whole
    eval_dataset_name: str | None = None  # evaluation data, if it is not a split of --dataset_name
    dataset_eval_split: str | None = None  # the split to evaluate on ("validation" for --eval_dataset_name)
    max_eval_samples: int | None = None  # evaluate on the first rows only
    chat_template_path: str | None = None  # a .jinja file, or a model whose chat template to take
    eos_token: str | None = None  # the token that ends a response, such as <|im_end|> with a new template
    max_prompt_length: int | None = None  # longer plain text loses its start, and a longer chat is skipped

    # The algorithm
    total_episodes: int = 1_000_000  # responses to sample in all, rounded down to whole batches (at least one)
    kl_coef: float = 0.05  # β, the weight of the KL penalty
    num_ppo_epochs: int = 4  # passes over each batch of responses
    num_mini_batches: int = 1  # optimizer steps in each pass
    cliprange: float = 0.2  # ε, how far the probability ratio may move from 1
    cliprange_value: float = 0.2  # how far a value may move from the rollout's
    vf_coef: float = 0.1  # weight of the value loss
    gamma: float = 1.0  # γ, the discount
    lam: float = 0.95  # λ of generalized advantage estimation
    whiten_rewards: bool = False  # scale the per-token rewards to variance 1, keeping their mean
    entropy_coef: float = 0.0  # weight of a bonus for each token's entropy
    reference_free: bool = False  # with --kl_coef 0, load no reference and log no KL

    # Rewards
    reward_model_path: str | None = None  # a classifier with one output; give this, --reward_fn or both
    reward_fn: str | None = None  # file.py:a,b,c; each is called as a(prompts=, completions=, **columns) and added
    reward_weights: tuple[float, ...] = ()  # one for each function of --reward_fn, if not all 1
    missing_eos_score: float | None = None  # replaces the score of a response that never stopped
    missing_eos_penalty: float | None = None  # is subtracted from it; with neither, a reward model ranks it last

    # Sampling
    response_length: int = 53  # the most tokens to sample
    temperature: float = 0.7  # sampling temperature
    stop_strings: tuple[str, ...] = ()  # a response also ends, and counts as finished, with one of these
    local_rollout_forward_batch_size: int | None = None  # responses that a process generates at once, if not all
    use_vllm: bool = False  # generate with one vLLM engine per process
    vllm_gpu_memory_utilization: float = 0.3  # vLLM's share of the device's memory
    vllm_importance_sampling_cap: float = 2.0  # weight the policy's loss by min(π_old / π_vLLM, this); 0 does not

    # Optimization
    world_size: int | None = None  # refuse a launch with another number of processes
    per_device_train_batch_size: int = 16  # responses in one forward pass
    gradient_accumulation_steps: int = 4  # forward passes of each process in an optimizer step
    learning_rate: float = 3e-6  # AdamW's peak learning rate
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "linear"  # the rate's course after the warm-up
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
    frozen_batch_multiple: int = 1  # micro-batches that a pass without gradients takes at once

    # Logging and checkpoints
    eval_steps: int = 0  # updates between evaluations; 0 evaluates at the start and the end only
    save_steps: int = 0  # updates between checkpoints; with 0 there is one every 15 minutes, until the run ends
    save_total_limit: int = 2  # how many checkpoints to keep; 0 keeps all
    resume: bool = False  # continue from the newest checkpoint in --output_dir, or start afresh if there is none
    report_to: Literal["none", "wandb"] = "none"  # also log to wandb, in the project that WANDB_PROJECT names
    run_name: str | None = None  # the run's name on wandb, if not the output folder's
    push_to_hub: bool = False  # upload the final model to a private repository on the hub
    hub_model_id: str | None = None  # that repository's name, if not the output folder's
    log_completions: bool = False  # write each update's responses and rewards to completions/

    # Set at start-up
    algorithm: str = field(init=False, default="ppo")  # its name in args.json and in reports
    dtype: torch.dtype = field(init=False)  # of computation and of frozen weights
    zero_stage: int | None = field(init=False)
    longest: int = field(init=False)  # the most tokens that a prompt and its response can have
    columns: list[str] = field(init=False)  # the data's other columns, which are None in a row that lacks them

    def derive_sizes(self, world_size: int, num_rows: int) -> None:
        self.world_size, self.num_rows, self.micro_batch_size = world_size, num_rows, self.per_device_train_batch_size
        self.local_mini_batch_size = self.micro_batch_size * self.gradient_accumulation_steps
        self.mini_batch_size = self.local_mini_batch_size * world_size
        self.local_batch_size = self.local_mini_batch_size * self.num_mini_batches
        self.batch_size = self.local_batch_size * world_size
        self.num_updates = max(1, self.total_episodes // self.batch_size)
        self.num_prompts = self.batch_size

    def __post_init__(self) -> None:
        check_rollout_flags(self)
        require(self.reward_model_path or self.reward_fn, "give --reward_model_path, --reward_fn or both")
        require(not (self.reference_free and self.kl_coef), "--reference_free needs --kl_coef 0")
        require(self.gamma <= 1 and self.lam <= 1, "--gamma and --lam must not be above 1")


# ---- The algorithm ---------------------------------------------------------------------------------------------------


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Mean 0 and variance 1 over the tokens of the global batch."""
    count = reduce(mask.sum(), "sum").clamp(min=1)
    mean = reduce((values * mask).sum(), "sum") / count
    variance = reduce(((values - mean) ** 2 * mask).sum(), "sum") / count
    return ((values - mean) * torch.rsqrt(variance + 1e-8) + mean * keep_mean) * mask


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalized advantage estimation. V_t is read before token t, and is 0 past a response's end."""
    advantages = rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values  # δ_t
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages


def policy_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The clipped surrogate, and where the clip acted. At ratio 1 its gradient is REINFORCE's."""
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """The clipped squared error, and where the clip acted."""
    plain = (values - returns) ** 2
    clipped = (values.clamp(old_values - cliprange, old_values + cliprange) - returns) ** 2
    return 0.5 * torch.maximum(plain, clipped), clipped > plain


def main(args: Args) -> None:
    accelerator = start(args)
    run, encoder = Run(args, accelerator), Encoder(args.model_name_or_path, args)
    train_data, eval_data = load_prompts(args, encoder)
    args.derive_sizes(accelerator.num_processes, len(train_data))
    run.compare(train_data)

    # Four networks. The policy and the critic train; the reward model and the reference do not.
    rewards = Rewards(args, run, encoder, Critic)
    policy = Actor(args, encoder, args.model_name_or_path, args.temperature, train=True)
    model, optimizer = prepare(args, accelerator, ActorCritic({"policy": policy, "critic": load_critic(args, rewards)}))
    reference = None if args.reference_free else load_reference(args, encoder, policy)
    sampler = Sampler(args, encoder, policy)

    def roll_out(rows: list[Row], step: int) -> list[Episode]:
        """The global batch, sampled and scored. Each process does its share, and gets all."""
        batches = deal(args, new_episodes(args, rows, step, 1), 1)
        with sampler.awake():
            sampler(sum(batches, []), args.temperature)
        return rewards(batches)

    evaluate = partial(evaluation, args, roll_out, 1, policy, reference, args.kl_coef)
    for step in run.steps(model, optimizer, policy.model, encoder, evaluate, eval_data):
        # 1. Sample a response to each prompt, and score it. Tensors are this process's [responses, response_length].
        episodes, meter = roll_out(prompts_at(args, train_data, step), step), Meter()
        batches = deal(args, episodes, 1)
        ours: list[Episode] = sum(batches, [])
        mask = loss_mask(args, ours)
        old_logprobs, old_values = without_gradients(args, model, batches)
        [ref_logprobs] = without_gradients(args, reference, batches) if reference else [old_logprobs]
        measure(args, meter, ours, old_logprobs, ref_logprobs if reference else None, args.kl_coef)

        # 2. Estimate advantages: the KL penalty at every token, the score at the last, GAE, and whitening.
        scores = pad([[0] * (len(each.response) - 1) + [each.score] for each in ours], args.response_length)
        token_rewards = scores.nan_to_num(0) - args.kl_coef * (old_logprobs - ref_logprobs) * mask
        if args.whiten_rewards:
            token_rewards = whiten(token_rewards, mask, keep_mean=True)
        advantages = gae(token_rewards, old_values, args.gamma, args.lam)
        returns = advantages + old_values
        advantages = whiten(advantages, mask)
        if args.use_vllm and args.vllm_importance_sampling_cap:
            advantages *= vllm_drift(args, ours, old_logprobs).exp().clamp(max=args.vllm_importance_sampling_cap)

        # 3. Update. The optimizer steps once a minibatch, on the mean over its tokens on all processes.
        num_tokens = reduce(mask.view(args.num_mini_batches, -1).sum(1), "sum").clamp(min=1)
        for _epoch in range(args.num_ppo_epochs):
            for i, batch in enumerate(batches):
                at = slice(i * args.micro_batch_size, (i + 1) * args.micro_batch_size)
                with accelerator.accumulate(model):
                    logprobs, entropy, values = model(batch)
                    logratio = (logprobs - old_logprobs[at]) * mask[at]
                    pg_losses, pg_clipped = policy_loss(logratio.exp(), advantages[at], args.cliprange, args.cliprange)
                    vf_losses, vf_clipped = value_loss(values, old_values[at], returns[at], args.cliprange_value)
                    losses = pg_losses + args.vf_coef * vf_losses
                    if args.entropy_coef:
                        losses = losses - args.entropy_coef * entropy
                    loss = (losses * mask[at]).sum() / num_tokens[i // args.gradient_accumulation_steps]
                    optimize(args, accelerator, model, optimizer, loss, meter)
                per_token = {
                    "loss": losses,
                    "loss/policy_avg": pg_losses,
                    "loss/value_avg": vf_losses,
                    "policy/clipfrac_avg": pg_clipped,
                    "val/clipfrac_avg": vf_clipped,
                    "policy/approxkl_avg": logratio**2 / 2,
                    "val/ratio": logratio.exp(),
                    "policy/entropy_avg": entropy,
                }
                meter.add(per_token, mask[at])
        log_episodes(args, run, meter, episodes, 1)
    run.finish()


# ---- Episodes --------------------------------------------------------------------------------------------------------


@dataclass
class Sequence:
    prompt: list[int]
    response: list[int]
    mask: list[bool]  # for each token of the response, whether it counts in the loss

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


@dataclass
class Episode(Sequence):
    row: "Row"
    index: int  # its place in the global batch, or −1 if it only fills up a process's share
    uniforms: np.ndarray  # its own random numbers, one a token, so that it depends on no batch or process
    finished: bool = False  # whether it came to a stop id or a stop string
    completion: Any = ""  # the response as text, or after a chat as messages
    score: float = math.nan  # stays NaN if nothing judges it
    metrics: dict[str, float | None] = field(default_factory=dict)  # their means are logged
    vllm_logprobs: list[float] = field(default_factory=list)


def prompts_at(args: Args, data: Dataset, step: int) -> list["Row"]:
    """The prompts of an update depend on the seed and the step alone, and wrap around the data."""
    places = [divmod(i, len(data)) for i in range((step - 1) * args.num_prompts, step * args.num_prompts)]
    orders = {epoch: np.random.default_rng([args.seed, epoch]).permutation(len(data)) for epoch in dict(places)}
    return fetch(data, [orders[epoch][i] for epoch, i in places])


def new_episodes(args: Args, rows: list["Row"], step: int, k: int) -> list[Episode]:
    """k episodes a row, side by side. Step 0 is evaluation, which gets the same random numbers every time."""
    episodes: list[Episode] = []
    for i, row in enumerate(rows):
        rng = np.random.default_rng([args.seed, step, i if step else row.number])
        for uniforms in 1 - rng.random((k, args.response_length), np.float32):
            episodes.append(Episode(row.prompt, [], [], row, len(episodes), uniforms))
    return episodes


def deal(args: Args, episodes: list[Episode], k: int) -> list[list[Episode]]:
    """This process's micro-batches. A minibatch is a fixed slice of the global batch, sorted so that it pads little."""
    state, size, batches = PartialState(), math.gcd(k, args.micro_batch_size), []
    filler = replace(episodes[0], index=-1, response=[0], mask=[False], finished=True, score=math.nan)
    for minibatch in chunks(episodes, args.mini_batch_size):
        groups = sorted(chunks(minibatch, size), key=lambda group: -sum(map(len, group)))  # each has one prompt
        groups += [[filler] * size] * (-len(groups) % state.num_processes)  # so that all make the same calls
        batches += chunks(sum(groups[state.process_index :: state.num_processes], []), args.micro_batch_size)
    return batches


def loss_mask(args: Args, episodes: list[Episode]) -> Tensor:
    """1 at the tokens that count: those that the policy wrote, in a response that something judged."""
    return pad([[] if math.isnan(each.score) else each.mask for each in episodes], args.response_length).float()


@torch.no_grad()
def without_gradients(args: Args, network: Callable, batches: list[list[Episode]]) -> list[Tensor]:
    """A network's outputs for all these responses. It keeps no activations, so it can take several micro-batches."""
    with autocast(args):
        outputs = [network(sum(some, []), logprob_only) for some in chunks(batches, args.frozen_batch_multiple)]
    return [torch.cat(parts) for parts in zip(*outputs, strict=True)]


def vllm_drift(args: Args, episodes: list[Episode], logprobs: Tensor) -> Tensor:
    """log π_old − log π_vLLM of each token. Rounding alone makes the two differ."""
    theirs = pad([each.vllm_logprobs for each in episodes], args.response_length).float()
    return (logprobs - theirs) * loss_mask(args, episodes)


def measure(args: Args, meter: "Meter", ours: list[Episode], logprobs: Tensor, ref: Tensor | None, beta: float) -> None:
    """The objective of this process's episodes, from their log π and log π_ref."""
    mask, scores = loss_mask(args, ours), tensor([episode.score for episode in ours]).nan_to_num(0)
    kl, judged = torch.zeros_like(scores), mask.any(1)
    if ref is not None:
        meter.add({"objective/kl": (kl := ((logprobs - ref) * mask).sum(1))}, judged)
    meter.add({"objective/scores": scores, "objective/entropy": -(logprobs * mask).sum(1)}, judged)
    meter.add({"objective/non_score_reward": -beta * kl, "objective/rlhf_reward": scores - beta * kl}, judged)
    if args.use_vllm:
        compared = tensor([[bool(episode.vllm_logprobs)] for episode in ours])
        meter.add({"vllm/logprob_gap": vllm_drift(args, ours, logprobs).abs()}, mask * compared)
        gap, limit = meter.means()["vllm/logprob_gap"], 0.02 if args.dtype == torch.float32 else 0.5
        require(gap < limit, f"vLLM is off by {gap:.2f} a token, so it lacks our weights: drop --use_vllm")


def summarize(episodes: list[Episode], k: int) -> tuple[dict[str, float], list[dict]]:
    """A global batch's means, without the values that are None, and a line for each of its episodes."""
    groups = pd.DataFrame(np.reshape([episode.score for episode in episodes], (-1, k) if k > 1 else (1, -1)))
    means = pd.DataFrame([episode.metrics for episode in episodes], dtype=float).mean().fillna(0).to_dict()
    means["completions/mean_length"] = np.mean([sum(episode.mask) for episode in episodes])
    means["val/contain_eos_token"] = np.mean([episode.finished for episode in episodes])
    means["frac_reward_zero_std"] = (groups.nunique(axis=1) <= 1).mean()
    lines = []
    for episode in episodes:
        said, score = episode.completion, None if math.isnan(episode.score) else episode.score
        said = said[0]["content"] if isinstance(said, list) and len(said) == 1 else said
        line = {"row": episode.row.number, "prompt": episode.row.columns["prompt"], "completion": said, "score": score}
        lines.append(line | {name.removesuffix("/mean"): value for name, value in episode.metrics.items()})
    return means, lines


def evaluation(args: Args, roll_out: Any, k: int, policy: Any, reference: Any, beta: float, data: Dataset) -> tuple:
    """Metrics and samples. A response passes if the first reward function gives it 1 or more."""
    meter, episodes = Meter(), []
    for indices in chunks(list(range(len(data))), max(1, args.batch_size // k)):
        episodes += (latest := roll_out(fetch(data, indices), 0))
        batches = deal(args, latest, k)
        [logprobs] = without_gradients(args, policy.forward, batches)  # not through ZeRO-3, which would prefetch
        [ref_logprobs] = without_gradients(args, reference, batches) if reference else [None]
        measure(args, meter, sum(batches, []), logprobs, ref_logprobs, beta)
    means, lines = summarize(episodes, k)
    if first := next((name for name in lines[0] if name.startswith("rewards/")), None):
        rewards = np.array([line[first] for line in lines], float).reshape(-1, k)  # None becomes NaN
        means["pass@1"] = (rewards >= 1).sum() / max(1, np.isfinite(rewards).sum())
        means[f"pass@{k}"] = (rewards >= 1).any(1).sum() / max(1, np.isfinite(rewards).any(1).sum())
    return meter.means() | means, lines[::k][:8]


def log_episodes(args: Args, run: "Run", meter: "Meter", episodes: list[Episode], k: int) -> None:
    (means, lines), seconds = summarize(episodes, k), time.perf_counter() - run.began
    means |= {"lr": run.learning_rate, "episode": (run.done + 1) * args.batch_size, "eps": args.batch_size / seconds}
    run.log("train", meter.means() | means | {"seconds": seconds}, lines if args.log_completions else [])


# ---- Rewards ---------------------------------------------------------------------------------------------------------


class Rewards:
    """The weighted reward functions plus the reward model's score, then the rule for responses that never stopped."""

    def __init__(self, args: Args, run: "Run", encoder: "Encoder", network: type) -> None:
        self.args, self.run = args, run
        self.functions = import_functions("--reward_fn", args.reward_fn) if args.reward_fn else {}
        self.weights = args.reward_weights or [1.0] * len(self.functions)
        require(len(self.weights) == len(self.functions), f"--reward_weights needs one for each of {[*self.functions]}")
        self.model = RewardModel(args, args.reward_model_path, encoder, network) if args.reward_model_path else None

    def __call__(self, batches: list[list[Episode]]) -> list[Episode]:
        """Score this process's episodes, and return those of all processes, in order."""
        ours = [episode for episode in sum(batches, []) if episode.index >= 0]  # the others come last
        learned = self.model(sum(batches, [])) if self.model else []
        with self.run.keeping_work():
            for i, (episode, terms) in enumerate(zip(ours, self.from_functions(ours), strict=True)):
                terms += learned[i : i + 1]
                require(np.isfinite(terms).all(), f"the rewards of row {episode.row.number} are {terms}")
                episode.score = sum(terms, 0.0) if terms or not self.functions else math.nan
        episodes = sorted(gather_object(ours), key=lambda episode: episode.index)
        lowest = min((episode.score for episode in episodes if episode.finished), default=math.inf)
        for episode in (episode for episode in episodes if not episode.finished):
            if self.args.missing_eos_score is not None:
                episode.score = self.args.missing_eos_score
            elif self.args.missing_eos_penalty is not None:
                episode.score -= self.args.missing_eos_penalty
            elif self.model:  # it was never trained on unfinished text, and may well pay for that
                episode.score = min(episode.score, lowest)
        return episodes

    def from_functions(self, episodes: list[Episode]) -> list[list[float]]:
        """Each episode's weighted rewards. None is no reward."""
        calls, terms = dict[str, Callable](), [list[float]() for _ in episodes]
        for name, function in self.functions.items():
            if rows := [arguments_for(self.args, function, each, "prompts", "completions") for each in episodes]:
                columns = {column: [row.get(column) for row in rows] for column in set().union(*rows)}
                calls[f"--reward_fn {name}"] = partial(function, **columns)
        for name, weight, rewards in zip(self.functions, self.weights, call_all(calls), strict=False):
            with blame(f"--reward_fn {name} must return a number or None for each of {len(episodes)} completions"):
                for episode, own, reward in zip(episodes, terms, rewards, strict=True):
                    episode.metrics[f"rewards/{name}/mean"] = None if reward is None else float(reward)
                    own += [] if reward is None else [weight * float(reward)]
                    require(abs(sum(own)) <= 1e12, f"--reward_fn {name} gave {reward} for row {episode.row.number}")
        return terms


class RewardModel:
    """Reads the sampled ids if it has the policy's vocabulary and template, and else the text in its own."""

    def __init__(self, args: Args, name: str, policy: "Encoder", network: type) -> None:
        self.args, self.policy, self.encoder = args, policy, Encoder(name, spare=policy.tokenizer)
        model = load_model(args, AutoModelForSequenceClassification, name, train=False)
        require(model.num_labels == 1, f"--reward_model_path {name} has {model.num_labels} outputs, and needs 1")
        ours, theirs = self.encoder.tokenizer, policy.tokenizer
        differing = {token for token, _ in ours.get_vocab().items() ^ theirs.get_vocab().items()}
        self.causal, self.settings = hasattr(model, "score"), model.config.to_dict()
        alike = differing <= {ours.pad_token, theirs.pad_token}
        self.reads_ids = self.causal and alike and args.longest < self.encoder.context
        self.reads_chats = self.reads_ids and ours.chat_template in (None, theirs.chat_template) and policy.ending
        self.network = freeze(args, network(args, model) if self.causal else with_fp32_head(model))

    def reads(self, episode: Episode) -> Sequence:
        """A finished response ends as those of its training did: in an EOS, or in all that the template writes."""
        encoder, prompt, said = self.encoder, episode.row.columns["prompt"], episode.completion
        chat, stopped = isinstance(prompt, list), episode.response[-1] in self.policy.stop_ids
        words = episode.response[:-1] if stopped else episode.response
        current = not chat or "reward_offset" not in self.settings or "format_version" in self.settings
        require(current, f"for chats, first run `{TOOL.format('upgrade_run')} {self.args.reward_model_path}`")
        if self.reads_chats if chat else self.reads_ids:
            stop = episode.response[len(words) :] or encoder.stop_ids[:1]
            ending = self.policy.ending if chat and encoder.tokenizer.chat_template else stop
            return Sequence(episode.prompt, words + ending * episode.finished, [])
        if chat and encoder.tokenizer.chat_template:
            prompt, said, options = encoder.literal((prompt, said, template_options(dict(episode.row.columns))))
            encoder.check(join_chat(prompt, said)[:-1] if said[1:] else prompt, **options)
            ids = encoder.encode(encoder.render(join_chat(prompt, said) if said else prompt, **options))
        else:
            decode = partial(self.policy.tokenizer.decode, skip_special_tokens=True)
            text = decode(episode.prompt + words)[len(decode(episode.prompt)) :]  # after the prompt, for its space
            text = "\n\n".join(str(each["content"]) for each in [*prompt, *said]) if chat else prompt + text
            ids = encoder.tokenizer.encode(text, split_special_tokens=True, verbose=False)
            ids += encoder.stop_ids[:1] * (self.causal and episode.finished)
        ids = encoder.keep_end(ids, min(encoder.context, encoder.tokenizer.model_max_length))
        return Sequence(ids[:-1], ids[-1:], [])

    @torch.no_grad()
    def __call__(self, episodes: list[Episode]) -> list[float]:
        with blame("--reward_model_path"):
            sequences, scores = [self.reads(episode) for episode in episodes], []
        for some in chunks(sequences, self.args.micro_batch_size * self.args.frozen_batch_multiple):
            if self.causal:
                scores.append(self.network(some)[0])
            else:
                ids, mask = pad([each.prompt + each.response for each in some]), pad([[1] * len(each) for each in some])
                scores.append(self.network(ids, mask).logits[:, 0] - self.settings.get("reward_offset", 0.0))
        return torch.cat(scores).tolist()


def import_functions(flag: str, spec: str) -> dict[str, Callable]:
    """The functions of "a.py:f,g,b.py:h". Each file becomes a real module, so that pickle finds its names."""
    functions = {}
    for path, names in re.findall(r"(.+?):(\w+(?:,\w+)*)(?:,(?=.*:)|$)", spec):
        sys.path.append(str(Path(path).parent))  # it may import its neighbours
        stem = Path(path).stem  # the name under which a spawned worker imports it
        module = ModuleType(f"user_{len(sys.modules)}" if stem in sys.modules else stem)
        module.__file__, sys.modules[module.__name__] = path, module
        with user_code(f"{flag} {path}"):
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
        for name in names.split(","):
            require(hasattr(module, name) and name not in functions, f"{flag} needs one function called {name}")
            functions[name] = getattr(module, name)
    require(functions, f"{flag} {spec} names no function: write path/to/file.py:name")
    return functions


def arguments_for(args: Args, function: Callable, episode: Episode, prompt: str, completion: str) -> dict:
    """What a user's function is told of an episode. It gets copies, which it may change."""
    arguments = dict.fromkeys(args.columns) | episode.row.columns | {completion: episode.completion}
    arguments[prompt] = arguments.pop("prompt")
    if "completion_ids" in inspect.signature(function).parameters:
        arguments["completion_ids"] = episode.response
    return copy.deepcopy(arguments)


@contextmanager
def user_code(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # code that a model wrote may call `exit`
        frames = [frame for frame in extract_tb(error.__traceback__) if frame.name != "run_until_complete"]
        file, line, *_ = frames[:3][-1]  # in the function, if the call got that far
        sys.exit(f"error: {name}: {error!r} at {file}:{line}")


def call_all(calls: dict[str, Callable], loop: Any = asyncio.new_event_loop()) -> list:  # noqa: B008
    """What a user's functions return. Those that are `async` run side by side, on one loop for the whole run."""
    results = {}
    for name, call in calls.items():
        with user_code(name):
            results[name] = call()
    tasks = {name: loop.create_task(each) for name, each in results.items() if inspect.iscoroutine(each)}
    for name, task in tasks.items():
        with user_code(name):
            results[name] = loop.run_until_complete(task)
    return list(results.values())


# ---- Networks --------------------------------------------------------------------------------------------------------

Model = Any  # a transformers model, or an engine's wrapper around one
LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**24


def logprob_only(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    return (logits.log_softmax(-1).gather(1, targets[:, None])[:, 0],)


def logprob_and_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    logprobs = logits.log_softmax(-1)  # [tokens, vocabulary]
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


class Actor(nn.Module):
    def __init__(self, args: Args, encoder: "Encoder", name: str, temperature: float, train: bool = False) -> None:
        super().__init__()
        self.model, self.width = load_policy(args, encoder, name, train), args.response_length
        self.head = Head(args, self.model, temperature)

    def forward(self, episodes: list[Sequence], read: Callable) -> list[Tensor]:
        """What `read` makes of the logits at each token of the responses: [responses, response_length] each."""
        batch = collate(chunks(episodes, 1), self.width)
        return self.head(self.head.backbone(**batch.inputs), batch, read)


class Critic(nn.Module):
    """A backbone with a scalar head: the reward model, or the value network that starts as its copy."""

    def __init__(self, args: Args, model: Model) -> None:
        super().__init__()
        self.model, self.width = with_fp32_head(model), args.response_length

    def forward(self, sequences: list[Sequence]) -> tuple[Tensor, Tensor]:
        return scalar_outputs(self.model, collate(chunks(sequences, 1), self.width))


class ActorCritic(nn.ModuleDict):
    """Two networks in one module, as DeepSpeed prepares only one. Outside `forward`, DDP would not average."""

    def forward(self, episodes: list[Sequence], read: Callable = logprob_and_entropy) -> list[Tensor]:
        """The policy's outputs, then the values: [responses, response_length] each."""
        return [*self["policy"](episodes, read), self["critic"](episodes)[1]]


def scalar_outputs(model: Model, batch: "Batch") -> tuple[Tensor, Tensor]:
    """The output at each response's last token, [responses], and before each of its tokens, [responses, width]."""
    batch.inputs["input_ids"].clamp_(max=model.config.get_text_config().vocab_size - 1)  # a policy may have spare ids
    hidden = model.base_model(**batch.inputs).last_hidden_state.flatten(0, 1)[batch.index]
    outputs = model.score(hidden)[..., 0] - getattr(model.config, "reward_offset", 0.0)
    return outputs.gather(1, batch.inside.sum(1, keepdim=True))[:, 0], outputs[:, :-1] * batch.inside


def with_fp32_head(model: Model) -> Model:
    """In 16 bits, close scores would tie. Autocast leaves a product and a sum alone."""

    def forward(head: nn.Linear, x: Tensor) -> Tensor:
        return (x.float() * head.weight).sum(-1, keepdim=True) + (0 if head.bias is None else head.bias)

    head: Any = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    head.forward = partial(forward, head)  # so that a deep copy reads its own weights
    return model


class Head:
    """The vocabulary head, run at response tokens only and a chunk at a time. An unknown one is left to its model."""

    def __init__(self, args: Args, model: Model, temperature: float) -> None:
        self.args, self.model, self.temperature, config = args, model, temperature, model.config.get_text_config()
        self.backbone = model.get_decoder().model if model.base_model is model else model.base_model  # as in Llama 4
        self.layer, self.size = model.get_output_embeddings(), config.vocab_size
        self.cap = getattr(config, "final_logit_softcapping", None)  # Gemma 2; Cohere and Granite have a scale
        self.scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1) / temperature
        self.fused = torch.compile(self.finish, dynamic=True, disable=not args.torch_compile)

    def probe(self) -> None:
        ids, tolerance = tensor([[1, 2, 3, 2]]), 1e-5 if self.args.dtype == torch.float32 else 2e-2
        ours = self.finish(self.layer(self.backbone(ids)[0]), ids, lambda logits, _: logits) * self.temperature
        if not (ours - self.model(ids).logits).norm() < tolerance * ours.norm():
            self.backbone, self.layer, self.cap, self.scale = self.model, nn.Identity(), None, 1 / self.temperature
            say(f"{self.model.name_or_path}: plain path (its own head)")

    def finish(self, logits: Tensor, targets: Tensor, read: Callable) -> Any:
        logits = (logits.float() / self.cap).tanh() * self.cap if self.cap else logits.float()
        return read(logits if self.scale == 1 else logits * self.scale, targets)

    def chunk(self, hidden: Tensor, targets: Tensor, read: Callable) -> tuple[Tensor, ...]:
        return self.fused(self.layer(hidden), targets, read)

    def __call__(self, output: Any, batch: "Batch", read: Callable) -> list[Tensor]:
        """`read(logits, targets)` as [responses, width], with 0 past each end. Only the last chunk keeps its logits."""
        hidden = output[0].flatten(0, 1)[batch.index[:, :-1][batch.inside]]
        targets = batch.inputs["input_ids"].flatten()[batch.index[:, 1:][batch.inside]]
        size = LOGITS_PER_CHUNK // self.size
        longest = max(gather_object([len(hidden)])) if self.args.zero_stage == 3 else len(hidden)  # all call as often
        cuts = [-cut for cut in reversed(range(size, longest, size))]
        *earlier, last = zip(hidden.tensor_split(cuts), targets.tensor_split(cuts), strict=True)
        outputs = [checkpoint(self.chunk, *each, read, use_reentrant=False) for each in earlier]
        values = [torch.cat(parts) for parts in zip(*outputs, self.chunk(*last, read), strict=True)]
        return [each.new_zeros(batch.inside.shape).masked_scatter(batch.inside, each) for each in values]


@dataclass
class Batch:
    inputs: dict[str, Any]  # for the backbone: [rows, length]
    lengths: list[int]  # of the rows, without padding
    index: Tensor  # [responses, 1 + width]: the flat positions of the prompt's last token and of the response's tokens
    inside: Tensor  # [responses, width]: False past each response's end


def collate(rows: list[list[Sequence]], width: int = 0) -> Batch:
    """Each row as [its prompt, its responses, padding]. Causal attention never sees that padding, and needs no mask."""
    ids = [sum((each.response for each in row), row[0].prompt) for row in rows]
    lengths, index = list(map(len, ids)), []
    for i, row in enumerate(rows):
        start = end = i * max(lengths) + len(row[0].prompt)
        for each in row:
            index.append([start - 1, *range(end, end := end + len(each.response))])
    inside = pad([[True] * (len(positions) - 1) for positions in index], width)
    return Batch({"input_ids": pad(ids), "use_cache": False}, lengths, pad(index, 1 + width), inside)


def only_attention(model: Model) -> bool:
    return set(map(type, DynamicCache(config=model.config).layers)) <= {DynamicLayer, DynamicSlidingWindowLayer}


# ---- Generation ------------------------------------------------------------------------------------------------------


class Sampler:
    """Continues each episode up to a stop id, a stop string or --response_length."""

    def __init__(self, args: Args, encoder: "Encoder", policy: Any) -> None:
        self.args, self.encoder, self.model, self.gpu = args, encoder, policy.model, torch.cuda.is_available()
        self.forward = partial(self.model, use_cache=True, logits_to_keep=1)
        dense = "Experts" not in str(self.model)  # routing reads from the device, which a CUDA graph may not
        self.fixed = args.torch_compile and only_attention(self.model) and dense  # shapes, for a GPU to replay
        self.step = torch.compile(self.forward, mode="reduce-overhead", disable=not self.fixed)
        if args.use_vllm:
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine must live here to take our weights
            os.environ["VLLM_MAX_STOP_STRINGS"] = str(max(4, len(args.stop_strings)))
            unset_hf_deepspeed_config()  # or ZeRO-3 would shard vLLM's model
            untied = self.model.config.tie_word_embeddings != encoder.config.tie_word_embeddings
            require(not (untied or encoder.grown), "--use_vllm takes no new tokens, and no adapter on a tied head")
            self.vllm = library("vllm")
            self.llm = self.vllm.LLM(
                args.model_name_or_path,
                revision=args.model_revision,
                dtype=str(args.dtype).removeprefix("torch."),
                max_model_len=args.longest,
                gpu_memory_utilization=args.vllm_gpu_memory_utilization,
                generation_config="vllm",
                logprobs_mode="raw_logprobs" if policy.head.temperature == 1 else "processed_logprobs",
                distributed_executor_backend="external_launcher" if "RANK" in os.environ else None,
                seed=args.seed,
                enforce_eager=not self.gpu,
                enable_sleep_mode=self.gpu,
                enable_extensible_kv_cache=False,  # or training could not use the memory that sleep frees
            )

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Sampling needs the current weights, whole. All processes enter together, and then each goes its own way."""
        if not self.args.use_vllm:
            with autocast(self.args), gathered(self.args, self.model.parameters()), ExitStack() as muted:
                if self.args.zero_stage == 3:  # its hooks expect every process to decode equally long
                    for module in self.model.modules():
                        muted.enter_context(patch.multiple(module, _forward_pre_hooks={}, _forward_hooks={}))
                yield
            return
        if self.gpu:
            torch.cuda.empty_cache()
            self.llm.wake_up()
        layers = itertools.groupby(merged_weights(self.args, self.model), lambda item: re.findall(r"\.\d+\.", item[0]))
        named = (revert_weight_conversion(self.model, dict(layer)).items() for _, layer in layers)  # as in files
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": (w for each in named for w in each)})
        self.llm.reset_prefix_cache()  # it holds keys and values of the old weights
        yield
        if self.gpu:
            self.llm.sleep(level=2)

    def __call__(self, episodes: list[Episode], temperature: float) -> None:
        live = sorted((episode for episode in episodes if not episode.finished), key=len)
        for some in chunks(live, not self.args.use_vllm and self.args.local_rollout_forward_batch_size or sys.maxsize):
            (self.from_vllm if self.args.use_vllm else self.generate)(some, temperature)
        for episode in live:
            turn = episode.response[len(episode.mask) :]
            words = [token for token in turn if token not in self.encoder.stop_ids]
            said: Any = self.encoder.tokenizer.decode(words, skip_special_tokens=True)
            if isinstance(episode.row.columns["prompt"], list):
                said = [{"role": "assistant", "content": said}]
            episode.completion = episode.completion + said if episode.mask else said
            episode.mask += [True] * len(turn)

    def has_ended(self, turn: list[int]) -> bool:
        if turn[-1] in self.encoder.stop_ids or not self.args.stop_strings:
            return turn[-1] in self.encoder.stop_ids
        reach = 1 + max(len(stop.encode()) for stop in self.args.stop_strings)  # a token holds a byte or more
        text = self.encoder.tokenizer.decode(turn[-reach:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self.args.stop_strings)

    def prefill(self, prompts: list[tuple], spare: int) -> tuple[Tensor, Any, Tensor]:
        """Run each distinct prompt once. Return the next logits, the cache, and the mask of all that it can hold."""
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(prompts))}
        ids, mask = pad_left(distinct)
        cache, capacity = DynamicCache(config=self.model.config), ids.shape[1] + spare
        if self.fixed:
            cache = transformers.StaticCache(self.model.config, capacity := math.ceil(capacity / 64) * 64)
            cache.layers = [transformers.StaticLayer(capacity) for _ in cache.layers]  # a window's has a graph a token
        elif only_attention(self.model):
            cache.layers = [InPlaceLayer(capacity) for _ in cache.layers]
        logits = self.forward(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).relu(), cache=cache).logits
        cache.reorder_cache(index := tensor([distinct[prompt] for prompt in prompts]))
        for layer in cache.layers if self.fixed else ():  # a CUDA graph writes only to tensors that have this mark
            torch._dynamo.mark_static_address(layer.keys)
            torch._dynamo.mark_static_address(layer.values)
        return logits[index], cache, F.pad(mask, (0, capacity - ids.shape[1]), value=1)[index]

    @torch.no_grad()
    def generate(self, live: list[Episode], temperature: float) -> None:
        """Invert the CDF at each episode's own random numbers."""
        limit, uniforms = self.args.response_length, pad([each.uniforms[len(each.response) :] for each in live])
        logits, cache, mask = self.prefill([(*each.prompt, *each.response) for each in live], uniforms.shape[1])
        recurrent = not self.fixed and not any(isinstance(layer, DynamicLayer) for layer in cache.layers)
        for t in itertools.count():
            cdf = (logits[:, -1].float() / (temperature or 1e-6)).softmax(-1).cumsum_(-1)
            ids = torch.searchsorted(cdf, uniforms[:, t, None] * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)
            for episode, token in zip(live, ids[:, 0].tolist(), strict=True):
                if not episode.finished and len(episode.response) < limit:
                    episode.response.append(token)
                    episode.finished = self.has_ended(episode.response[-t - 1 :])
            if not (keep := [i for i, each in enumerate(live) if not each.finished and len(each.response) < limit]):
                return
            if len(keep) <= 0.8 * len(live) and not self.fixed:  # dropping the rows that have ended copies the cache
                live, ids, mask, uniforms = [live[i] for i in keep], ids[keep], mask[keep], uniforms[keep]
                cache.reorder_cache(tensor(keep))
            seen = mask if self.fixed else None if recurrent else mask[:, : t + 1 - len(uniforms.T) or None]
            positions = tensor([[len(each) - 1] for each in live])
            logits = self.step(ids, attention_mask=seen, position_ids=positions, cache=cache).logits

    def from_vllm(self, episodes: list[Episode], temperature: float) -> None:
        stops = list(self.args.stop_strings)
        options = dict(temperature=temperature, stop_token_ids=self.encoder.stop_ids, stop=stops, logprobs=0)
        options |= dict(detokenize=bool(stops), skip_special_tokens=False, spaces_between_special_tokens=False)
        remaining = [episode.uniforms[len(episode.response) :] for episode in episodes]
        settings = [self.vllm.SamplingParams(seed=zlib.crc32(u.data), max_tokens=len(u), **options) for u in remaining]
        prompts = [{"prompt_token_ids": episode.prompt + episode.response} for episode in episodes]
        for episode, request in zip(episodes, self.llm.generate(prompts, settings, use_tqdm=False), strict=True):
            ids, logprobs = list(request.outputs[0].token_ids), request.outputs[0].logprobs
            episode.response, episode.finished = episode.response + ids, self.has_ended(ids)
            if temperature == self.args.temperature:  # at another one they compare with nothing
                episode.vllm_logprobs += [top[i].logprob for i, top in zip(ids, logprobs, strict=True)]


class InPlaceLayer(DynamicLayer):
    """A layer's KV cache, allocated once instead of copied at every token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity, self.length = capacity, 0

    def update(self: Any, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.keys, self.values = (values.new_zeros(*x.shape[:2], self.capacity, x.shape[3]) for x in (keys, values))
        start, self.length, self.is_initialized = self.length, self.length + keys.shape[2], True
        self.keys[:, :, start : self.length], self.values[:, :, start : self.length] = keys, values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length


# ---- From text to tokens ---------------------------------------------------------------------------------------------

Text = str | list[dict]  # plain text, or chat messages
BREAK = "\ufdd0"  # a noncharacter that no token spans: one inside a special token's name keeps that name text
MARK = "~%HERE%~"  # finds a part of a message in what a chat template writes
REASONING = ("reasoning_content", "reasoning", "thinking")
ROLES = dict(system=(), developer=(), user=(), assistant=("tool_calls", *REASONING), tool=("name", "tool_call_id"))


class Encoder:
    """A model's tokenizer and chat template, with the ids that end a response and the length of its context."""

    def __init__(self, name: str, args: "Args | None" = None, spare: Any = None) -> None:
        """The policy's gets `args`, for its revision, template and EOS. One with no tokenizer files gets `spare`."""
        revision = args and args.model_revision
        with blame(name if Path(name).exists() else f"{name} (no such folder, so taken as a hub id)"):
            adapter = transformers.utils.find_adapter_config_file(name, revision=revision)
            words = shlex.join([name, "--revision", revision] if revision else [name])
            require(not adapter, f"{name} is an adapter: run `{TOOL.format('merge_adapter')} {words}`")
            self.config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            require(not self.config.is_encoder_decoder, f"{name} is an encoder-decoder: see examples/dpo_seq2seq.py")
            require(not hasattr(self.config, "quantization_config"), f"{name} is quantized: give its original")
            self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        text_config, declared = self.config.get_text_config(), []
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers' stand-in for missing files
            require(spare and abs(text_config.vocab_size - len(spare)) < 512, f"{name} has no tokenizer files")
            self.tokenizer = tokenizer = spare
        self.context = getattr(text_config, "max_position_embeddings", None) or sys.maxsize
        with suppress(OSError):  # there need not be a generation config
            declared = np.ravel(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id or []).tolist()
        self.known_stops, size = [tokenizer.eos_token_id, *declared], len(tokenizer)
        if args:
            set_chat_template(tokenizer, args.chat_template_path, args.eos_token)
        self.grown = len(tokenizer) > max(size, text_config.vocab_size)
        self.newline, added = tokenizer.encode("\n", add_special_tokens=False), tokenizer.added_tokens_decoder
        self.bos = [i for i in tokenizer.encode("a")[:1] if i in (tokenizer.bos_token_id, tokenizer.cls_token_id)]

        # Ask the template how it ends the last turn and an earlier one, which is not always with a declared EOS.
        chat, ending, self.between = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")], [], []
        with suppress(ValueError):
            ending = self.encode(self.after(chat[:2], 1))
            self.between = self.encode(self.after(chat, 1, add_generation_prompt=True))
        self.stop_ids = [i for i in dict.fromkeys([tokenizer.eos_token_id, *declared]) if i is not None]
        if not set(self.between) & set(self.stop_ids):
            self.stop_ids += [i for i in ending if i in added and added[i].special and i not in self.stop_ids][:1]
        self.ending = list(itertools.dropwhile(lambda i: i not in self.stop_ids, ending))  # a chat's, from its stop id
        names = [MARK, *(str(each) for i, each in added.items() if each.special or i in self.stop_ids + self.between)]
        self.markers = "|".join(re.escape(each) for each in names if not re.search(r"(?i)^\s*$|think\W$", each))

    def literal(self, value: Any) -> Any:
        """Text, or anything that JSON can hold, in which no special token's name is read as that token."""
        text, inside = json.dumps(value, ensure_ascii=False, default=str), re.compile(r"(?<=.)\b|(?=.$)")
        return json.loads(re.sub(self.markers, lambda name: inside.sub(BREAK, name[0], count=1), text))

    def encode(self, text: str, bos: bool = False) -> list[int]:
        """What follows a BREAK is read after a newline, or SentencePiece would put a space before it."""
        ids_of, skip = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False), len(self.newline)
        first, *pieces = text.encode().decode().split(BREAK)  # this names half an emoji, which the tokenizer does not
        ids = ids_of(first)
        for piece in pieces:
            joined = ids_of("\n" + piece)
            ids += joined[skip:] if joined[:skip] == self.newline else ids_of(piece)
        return self.bos + ids if bos and ids and ids[:1] != self.bos else ids

    def keep_end(self, ids: list[int], length: int) -> list[int]:
        """Cut from the left, sparing a BOS."""
        bos = ids[:1] if ids[0] in (self.tokenizer.bos_token_id, *self.bos) and length > 1 else []
        return ids if len(ids) <= length else bos + ids[len(bos) - length :]

    def render(self, chat: list[dict], **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **options)
        except Exception as error:
            cause = error if self.tokenizer.chat_template else "there is none"
            raise ValueError(f"the chat template fails ({cause}): mend the chat or give --chat_template_path") from None

    def after(self, chat: list[dict], i: int, **options: Any) -> str:
        """What the template writes after message i's text, or after the name of its last tool call."""
        message = copy.deepcopy(chat[i])
        part, key = (message["tool_calls"][-1]["function"], "name") if "tool_calls" in message else (message, "content")
        part[key] = f"{part[key]}{MARK}"
        return self.render([*chat[:i], message, *chat[i + 1 :]], **options).split(MARK, 1)[-1].replace(MARK, "")

    def check(self, chat: list[dict], **options: Any) -> None:
        """Stop if the template leaves out any part of a chat but an earlier turn's reasoning."""
        chat, lost = copy.deepcopy(chat), set()
        parts = [(each, "content", f"the text of message {i} ({each['role']})") for i, each in enumerate(chat, 1)]
        calls = [call["function"] for message in chat for call in message.get("tool_calls", [])]
        parts += [(call, "name", f"tool call {i}.") for i, call in enumerate(calls, 1)]
        parts += [(chat[-1], key, "the reasoning") for key in REASONING if key in chat[-1]]
        if chat[-1]["role"] == "assistant" and re.search(r"(?s)<think>\s*\S.*</think>", chat[-1]["content"]):
            chat[-1]["content"] = chat[-1]["content"].replace("</think>", f"{MARK}the reasoning</think>")
            lost.add("the reasoning")
        for holder, key, part in parts:
            if str(holder[key]).strip():
                holder[key] = f"{holder[key]}{MARK}{part}"
                lost.add(part)
        text = self.render(chat, **options)
        lost = {part for part in lost if MARK + part not in text}
        if options.get("tools") and text == self.render(chat, **options | {"tools": None}):
            lost.add("`tools`")
        expect(not lost, f"the chat template leaves out {', '.join(sorted(lost))} (--chat_template_path takes another)")


def set_chat_template(tokenizer: Any, path: str | None, eos_token: str | None) -> None:
    """Take a template from a file or another model. That model's markers and the EOS become tokens if they are new."""
    with blame(f"--chat_template_path {path}"):
        if path and (Path(path).is_file() or path.endswith(".jinja")):
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8-sig")
        elif path:
            source = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
            tokenizer.chat_template = source.get_chat_template()
            special = [str(token) for token in source.added_tokens_decoder.values() if token.special]
            tokenizer.add_tokens([token for token in special if token in tokenizer.chat_template], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": eos_token} if eos_token else {})


def expect(condition: object, problem: str) -> None:
    """For a row in a layout that the scripts do not take, and that tools/convert_data.py may."""
    if not condition:
        raise NotImplementedError(problem)


def as_text(cell: Any) -> Text:
    """Text, or a copy of messages in transformers' chat format. Plain ShareGPT is read too."""
    if not isinstance(cell, list | dict):
        expect(not re.match(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""", str(cell)), "a chat is stored as text")
        return "" if cell is None or cell != cell else str(cell)  # pandas writes an empty cell as NaN
    chat = []
    for given in copy.deepcopy(cell if isinstance(cell, list) else [cell]):
        expect(isinstance(given, dict), "a cell holds neither text nor messages")
        message = {key: value for key, value in given.items() if value not in (None, [])}  # Parquet fills in keys
        if {"from", "value"} <= set(message):
            speaker, message["content"] = message.pop("from"), message.pop("value")
            message["role"] = {"human": "user", "gpt": "assistant"}.get(speaker, speaker)
        role, content = message.get("role", ""), message.get("content", "")
        known = role in ROLES and set(message) <= {"role", "content", "weight", *ROLES[role]}
        expect(known, f"a message has an unknown role or key: {role!r} with {[*message]}")
        expect({"content", "tool_calls"} & {*given, *message}, "a message has no `content`")
        expect(message.get("weight", 1) in (0, 1), "a message's `weight` is not 0 or 1")
        if isinstance(content, list) and all(type(part) is dict and type(part.get("text")) is str for part in content):
            content = "".join(part["text"] for part in content)
        expect(not isinstance(content, list | dict), "a message's `content` is neither text nor parts with `text`")
        for call in message.get("tool_calls", []):
            expect("function" in call, "a tool call has no `function`")
            call["function"]["arguments"] = from_json(call["function"].get("arguments")) or {}
        chat.append(message | {"content": str(content)})
    return chat or ""


def as_chat(text: Text, role: str) -> list[dict]:
    return text if isinstance(text, list) else [{"role": role, "content": text}] if text else []


def from_json(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str) and cell else cell


def system_message(record: dict, chat: list[dict]) -> list[dict]:
    """The `system` column as a message, unless the chat has that already."""
    system = as_chat(as_text(record.pop("system", None)), "system")
    expect(not system or chat[0]["role"] != "system" or chat[:1] == system, "`system` differs from the chat's own")
    return [] if chat[:1] == system else system


def template_options(record: dict) -> dict:
    options = dict(from_json(record.pop("chat_template_kwargs", None)) or {})
    if tools := from_json(record.pop("tools", None)):
        expect(all("function" in each for each in tools), "a tool has no `function`")
        options["tools"] = tools
    return options


def is_open(prompt: list[dict]) -> bool:
    """Whether a prompt ends inside an assistant's turn."""
    return bool(prompt) and prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]


def join_chat(prompt: list[dict], answer: list[dict]) -> list[dict]:
    """An answer continues the assistant's turn in which its prompt ends."""
    if is_open(prompt) and answer[0]["role"] == "assistant":
        joined = prompt[-1] | answer[0] | {"content": prompt[-1]["content"] + answer[0]["content"]}
        return [*prompt[:-1], joined, *answer[1:]]
    return prompt + answer


def tokenize_prompt(encoder: Encoder, limit: int | None, room: int, judged: bool, record: dict) -> "Row | str":
    """`room` is what the context leaves to a prompt. Plain text may lose its start, but a chat is whole or skipped."""
    columns, beside_chats = dict(record), isinstance(record.get("chosen") or record.get("messages"), list)
    if judged:  # by functions, which get every column
        record.pop("label", None)
    if "prompt" not in record and isinstance(chat := as_text(record.pop("messages", None)), list):
        record["prompt"] = chat[:-1] if chat[-1]["role"] == "assistant" else chat
    prompt = as_text(record.pop("prompt"))
    if not prompt or isinstance(prompt, str) and not beside_chats:  # UltraFeedback's text is a user's turn
        if not (ids := encoder.encode(str(prompt), bos=True)):
            return "an empty prompt"
        if len(kept := encoder.keep_end(ids, limit or len(ids))) > room:
            raise ValueError(f"it has {len(kept)} tokens, and --response_length leaves {room}: see --max_prompt_length")
        return Row(kept, columns=columns | {"prompt": prompt}, truncated=kept != ids)
    prompt = system_message(record, as_chat(prompt, "user")) + as_chat(prompt, "user")
    chat, options = encoder.literal((prompt, template_options(record)))
    options["continue_final_message" if is_open(prompt) else "add_generation_prompt"] = True
    encoder.check(chat, **options)
    ids = encoder.encode(encoder.render(chat, **options))
    return Row(ids, columns=columns | {"prompt": prompt}) if len(ids) <= min(limit or room, room) else "a long chat"


# ---- Files and batches -----------------------------------------------------------------------------------------------


@dataclass
class Row:
    prompt: list[int]
    responses: list[list[int]] = field(default_factory=list)
    masks: list[list[bool]] = field(default_factory=list)  # of each response: True where the assistant wrote it
    columns: dict[str, Any] = field(default_factory=dict)  # what else the algorithm needs of it
    truncated: bool = False
    number: int = 0  # its place in the dataset, from 1
    weight: float = 1.0  # in an offline loss and its logs; 0 for a row that only fills up a batch


def read_files(files: list[str], versions: object) -> Iterator[dict[str, str]]:
    """Yield each row as JSON. Arrow's readers would turn text such as "007", "NA" or "2024-01-01" into other types."""
    csv.field_size_limit(2**31 - 1)
    for name in files:
        with fsspec.open(name, "rt", compression="infer", encoding="utf-8-sig") as file:
            first = next((line for line in file if line.strip()), "")
            lines: Iterable = itertools.chain([first], file)
            if re.search(r"(?i)sv(\.gz)?$", name):
                lines = map(json.dumps, read_table(lines, delimiter=max("\x1f,;\t", key=first.count)))  # or one column
            elif first.lstrip().startswith("["):
                lines = map(json.dumps, json.loads("".join(lines)))
            yield from ({"json": line} for line in lines if line.strip())


def read_table(lines: Iterable[str], delimiter: str) -> Iterator[dict]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    table = (cells for cells in reader if "".join(cells).strip())
    header, start = [name.strip().lower() for name in next(table, [])], reader.line_num + 1
    expect(all(header.count(name) == 1 for name in header if name), f"the header names a column twice: {header}")
    with suppress(csv.Error):
        for cells in table:
            tabs = [line.count("\t") for line in "\t".join(cells).split("\n")]
            if any(cells[len(header) :]) or delimiter == "\t" and tabs[1:] and set(tabs) == {len(header) - 1}:
                break  # too many cells, or rows that a stray quote has joined
            yield dict(itertools.zip_longest(header, cells[: len(header)]))
            start = reader.line_num + 1
        else:
            return
    raise ValueError(f"line {start} does not fit the header {header}: quote cells, and leave no title above the header")


def load_rows(name: str, config: str | None, split: str) -> Dataset:
    """A file, a folder, a `save_to_disk` or a hub id. In a folder, only numbered shards make one split."""
    path, whole, is_text = Path(name), split.partition("[")[0], re.compile(r"(?i)\.(jsonl?|[ct]sv)(\.gz)?$").search
    if (path / "state.json").exists():
        return datasets.load_from_disk(name)
    if path.suffix.lower() == ".parquet":
        return Dataset.from_parquet(glob.escape(name))
    files = [] if config else sorted(str(file) for file in path.glob(f"{whole}*") if file.is_file())
    files = [name] if path.is_file() or is_text(name) else files
    files = files or list((datasets.load_dataset_builder(name, config).config.data_files or {}).get(whole, []))
    kinds = {re.sub(r"-\d+-of-.*|(\b|_)\d+(?=[-_.])", "", Path(file).name) for file in files}
    complete = all(len(files) % int(total) == 0 for total in re.findall(r"-of-(\d+)", str(files)))
    expect(not path.is_dir() or len(kinds) < 2 and complete, f"give one file, or all shards: {whole} could be {files}")
    if not path.is_file() and not (files and all(map(is_text, files))):
        return datasets.load_dataset(name, config, split=split)
    expect(any(read_files(files, None)), "there are no rows")
    versions = [(os.path.abspath(file), os.stat(file).st_mtime_ns) for file in files if "://" not in file]  # cache key
    data = Dataset.from_generator(partial(read_files, files, versions), writer_batch_size=100)
    [span] = datasets.ReadInstruction.from_spec(split).to_absolute({whole: len(data)})  # such as train[:1000]
    return data.select(range(len(data))[span.from_ : span.to])


def tokenize_record(tokenize: Callable[[dict], Row | str], chat: bool, converter: str, record: dict, i: int) -> dict:
    """`tokenize` gets TRL's columns, pops those that it uses, and returns a Row or the reason to skip it."""
    try:
        record = json.loads(record["json"]) if list(record) == ["json"] else record
        expect(hasattr(record, "items"), "it does not name its columns")
        record = {name.strip().lower(): cell for name, cell in record.items()}
        if "conversations" in record and not {"prompt", "messages", "text"} & set(record):  # ShareGPT
            record["prompt" if "chosen" in record else "messages"] = record.pop("conversations")
        elif "instruction" in record and not {"prompt", "messages", "text"} & set(record):  # Alpaca
            text = "\n\n".join(filter(None, (str(as_text(record.pop(name, ""))) for name in ("instruction", "input"))))
            record["prompt"] = as_chat(text, "user") if chat else text and text + "\n\n"
            record |= {"completion": record["output"]} if "output" in record else {}
        names = list(record)
        row = tokenize(record)
        unused = {name for name, cell in record.items() if cell not in (None, "", []) and cell == cell}
        unused -= {"output"} if "completion" in set(names) - set(record) else set()  # Alpaca's, read as `completion`
        doubtful = sorted(unused & {"system", "input", "history", "label", "functions", "tools", "image", "images"})
        expect(isinstance(row, str) or not doubtful, f"{doubtful} may hold a part of the question or the label")
    except (KeyError, NotImplementedError) as error:
        problem = f"there is no column {error}, only {names}" if isinstance(error, KeyError) else error
        raise ValueError(f"row {i + 1}: {problem}: run `{converter}`") from None
    except Exception as error:
        raise ValueError(f"row {i + 1}{' is not JSON' * isinstance(error, json.JSONDecodeError)}: {error}") from None
    if isinstance(row, str):
        return dict(row="", length=0, checksum=0, note=f"skipped for {row}", unused="")
    text, note = json.dumps(vars(row) | {"number": i + 1}, default=str), "truncated" if row.truncated else "whole"
    length = len(row.prompt) + max(map(len, row.responses), default=0)
    return dict(row=text, length=length, checksum=zlib.crc32(text.encode()), note=note, unused="\n".join(unused))


def load_data(args: Args, encoder: Encoder, tokenize: Callable, name: str, split: str, limit: int | None) -> Dataset:
    """Tokenize on the main process into a memory-mapped cache, which the other processes then find."""
    config = args.dataset_config if name == args.dataset_name else None
    source = [name] if Path(name).is_file() else [name, "--split", split, *(["--config", config] if config else [])]
    converter = f"{TOOL.format('convert_data')} {shlex.join(source)}"
    with blame(name), PartialState().main_process_first():
        data = load_rows(name, config, split)
        data = data.take(limit) if limit and limit < len(data) else data
        work = partial(tokenize_record, tokenize, bool(encoder.tokenizer.chat_template), converter)
        workers = min(os.cpu_count() or 1, len(data) // 20_000) or None
        data = data.map(work, True, remove_columns=data.column_names, num_proc=workers, writer_batch_size=100)
    table = data.select_columns(["length", "note", "unused"]).to_pandas()
    kept, counts = table[table.length > 0], ", ".join(f"{n} {note}" for note, n in table.note.value_counts().items())
    require(len(kept), f"{name} has no usable row: {counts}")
    unused = sorted({column for columns in set(kept.unused) for column in columns.splitlines()})
    say(f"{name}: {counts}; tokens: mean {kept.length.mean():.0f}, max {kept.length.max()}; not read: {unused}")
    return data.select(kept.index.to_numpy())


def load_splits(args: Args, encoder: Encoder, tokenize: Callable) -> tuple[Dataset, Dataset | None]:
    """The training and the evaluation data. The first row is shown as the model reads it."""
    train = load_data(args, encoder, tokenize, args.dataset_name, args.dataset_train_split, None)
    [row] = fetch(train, [0])
    for response, mask in zip(row.responses or [[]], row.masks or [[]], strict=True):
        text, tokens = "", zip([False] * len(row.prompt) + mask, row.prompt + response, strict=True)
        for trained, span in itertools.groupby(tokens, key=operator.itemgetter(0)):
            words = encoder.tokenizer.decode([token for _, token in span], clean_up_tokenization_spaces=False)
            text += ("[[{}]]" if trained else "{}").format(re.sub(r"(?s)^(.{90}).{20,}(.{90})$", r"\1 ... \2", words))
        say(f"row {row.number} as the model reads it{', with its [[trained part]]' * bool(mask)}: {text!r}")
    if not args.eval_dataset_name and (not args.dataset_eval_split or Path(args.dataset_name).is_file()):
        say("no evaluation: that needs --eval_dataset_name, or --dataset_eval_split of a folder or a hub id")
        return train, None
    name, split = args.eval_dataset_name or args.dataset_name, args.dataset_eval_split or "validation"
    return train, load_data(args, encoder, tokenize, name, split, args.max_eval_samples)


def load_prompts(args: Args, encoder: Encoder) -> tuple[Dataset, Dataset | None]:
    limits = args.max_prompt_length, encoder.context - args.response_length
    splits = load_splits(args, encoder, partial(tokenize_prompt, encoder, *limits, bool(args.reward_fn)))
    args.longest = max(max(data["length"][:]) for data in splits if data) + args.response_length
    args.columns = sorted({name for names in set(splits[0]["unused"][:]) for name in names.splitlines()})
    return splits


def fetch(data: Dataset, indices: Iterable[int]) -> list[Row]:
    return [Row(**json.loads(text)) for text in data[[int(i) for i in indices]]["row"]]


# ---- Models and engines ----------------------------------------------------------------------------------------------

TOOLS = Path(__file__).with_name("tools")
BESIDE = (TOOLS / "upgrade_run.py").exists()  # if not, this is a copy, and messages name the installed tools
TOOL = f"python {shlex.quote(str(TOOLS))}/{{}}.py" if BESIDE else "python -m onefile_rlhf.tools.{}"
POSITIVE = "_size|_length|_epochs|^(eval_)?num_|^max_(steps|eval|turns)|accumul|episodes|multiple|^beta|^temp|ratio"


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"error: {problem}")


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Turn a library's exception into one line that names the flag or file behind it."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        fix = ": save it as UTF-8 text, or from a spreadsheet as CSV UTF-8" * isinstance(cause, UnicodeDecodeError)
        sys.exit(f"error: {culprit}: {' '.join(str(cause).split())[:900] or repr(cause)}{fix}")


def library(name: str) -> Any:
    require(importlib.util.find_spec(name), f"this run needs {name}: pip install {name}")
    return importlib.import_module(name)


def say(message: str) -> None:
    PartialState().print(message, flush=True)


def tensor(values: Any) -> Tensor:
    return torch.as_tensor(values).to(PartialState().device, non_blocking=True)


def pad(rows: list, width: int = 0) -> Tensor:
    """Lists as one tensor of at least this width, with 0 past each one's end."""
    width = max(width, *map(len, rows))
    return tensor([[*row, *[False] * (width - len(row))] for row in rows])


def pad_left(rows: Any) -> tuple[Tensor, Tensor]:
    """The ids, and their attention mask."""
    return pad([row[::-1] for row in rows]).flip(1), pad([[1] * len(row) for row in rows]).flip(1)


def chunks(items: list, size: int) -> list[list]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def start(args: Args) -> Accelerator:
    """Refuse what cannot work, then join the other processes."""
    for name, value in vars(args).items():
        if type(value) in (int, float):
            require(math.isfinite(value), f"--{name} must be finite")
            require(value >= 0 or re.search("missing_eos|entropy_coef", name), f"--{name} must not be negative")
            require(value or not re.search(POSITIVE, name), f"--{name} must be above 0")
    lora = args.load_in_4bit or args.loraplus_lr_ratio != 1 or args.lora_target_modules != Args.lora_target_modules
    require(args.lora_r or not lora, "--load_in_4bit, --loraplus_lr_ratio and --lora_target_modules need --lora_r")
    require(os.getenv("ACCELERATE_USE_FSDP") != "true", "FSDP is not supported: launch with DDP or DeepSpeed")
    require(not args.fp16 or torch.accelerator.is_available() and not args.bf16, "--fp16 needs a GPU, and no --bf16")
    if args.bf16 or args.fp16:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if args.bf16 else "fp16"
    os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(args.gradient_accumulation_steps)  # our flag rules
    torch.backends.cuda.enable_cudnn_sdp(False)  # with a mask its gradient can be NaN (pytorch/pytorch#196678)
    accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=2))])
    processes, plugin = accelerator.num_processes, accelerator.state.deepspeed_plugin
    require(args.world_size in (None, processes), f"--world_size is {args.world_size}, but {processes} launched")
    args.zero_stage = plugin.zero_stage if plugin else None
    args.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)
    require(not (args.load_in_4bit and args.zero_stage == 3), "--load_in_4bit does not work with ZeRO-3")
    if plugin:
        plugin.deepspeed_config.update(
            train_batch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * processes,
            train_micro_batch_size_per_gpu=args.per_device_train_batch_size,
            gradient_accumulation_steps=args.gradient_accumulation_steps,
            gradient_clipping=args.max_grad_norm,
            data_types={"grad_accum_dtype": "fp32"},
        )
    return accelerator


def check_rollout_flags(args: Args) -> None:
    require(sum(bool(re.match("--reward[-_]fn", word)) for word in sys.argv) < 2, "give --reward_fn once: a.py:f,g")
    require(None in (args.missing_eos_score, args.missing_eos_penalty), "give one --missing_eos flag, not both")
    require(all(args.stop_strings), "--stop_strings has an empty string")
    require(not (args.use_vllm and args.load_in_4bit), "--use_vllm does not work with --load_in_4bit")


def autocast(args: Args) -> AbstractContextManager:
    """For passes outside the prepared model. DeepSpeed casts the weights themselves."""
    mixed = args.dtype != torch.float32 and args.zero_stage is None
    return torch.autocast(PartialState().device.type, args.dtype) if mixed else nullcontext()


def gathered(args: Args, parameters: Iterable[Tensor], **options: int) -> AbstractContextManager:
    """Inside this context, parameters that ZeRO-3 has sharded are whole."""
    sharded = args.zero_stage == 3
    return library("deepspeed").zero.GatheredParameters(list(parameters), **options) if sharded else nullcontext()


def load_model(args: Args, kind: Any, name: str, train: bool, new_head: bool = False) -> Model:
    """Weights that train are fp32, whatever the checkpoint holds. Dropout stays off: nothing calls `.train()`."""
    transformers.logging.set_verbosity_error()  # missing weights are checked below
    options: dict = {"revision": args.model_revision if name == args.model_name_or_path else None}
    config = AutoConfig.from_pretrained(name, **options, **{"num_labels": 1} if new_head else {})
    if kind is AutoModelForCausalLM and hasattr(config, "vision_config"):  # keep the tower, to save it again
        kind = transformers.AutoModelForImageTextToText
    require(type(config) in kind._model_mapping, f"{name}: transformers has no {kind.__name__} for {config.model_type}")
    options["dtype"] = torch.float32 if train and not args.lora_r else args.dtype
    if args.load_in_4bit:
        nf4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=args.dtype)
        options["quantization_config"] = transformers.BitsAndBytesConfig(**nf4)
        options["device_map"] = {"": PartialState().device}
    with blame(name):
        model, info = kind.from_pretrained(name, config=config, output_loading_info=True, **options)
    missing = sorted(set(info["missing_keys"]) - ({"score.weight"} if new_head else set()))
    require(not missing, f"{name} is no trained {type(model).__name__}: it lacks {missing[:3]}")
    if getattr(config.get_text_config(), "num_key_value_heads", 0) == 1:
        torch.backends.cuda.enable_mem_efficient_sdp(False)  # with a mask it can be wrong (pytorch/pytorch#191937)
    if args.load_in_4bit:
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks weights for a kernel with no gradient
    return model.requires_grad_(False)


def load_policy(args: Args, encoder: Encoder, name: str, train: bool) -> Model:
    require(encoder.stop_ids, f"{name} has no EOS token: give --eos_token")
    same = name == args.model_name_or_path or Encoder(name).tokenizer.get_vocab() == encoder.tokenizer.get_vocab()
    require(same, f"{name} has another vocabulary than the policy")
    model = load_model(args, AutoModelForCausalLM, name, train)
    if encoder.grown:
        require(not args.lora_r, "--chat_template_path or --eos_token adds tokens, which LoRA cannot: drop --lora_r")
        torch.manual_seed(args.seed)
        model.resize_token_embeddings(len(encoder.tokenizer))
    if args.eos_token:
        model.config.eos_token_id = model.config.get_text_config().eos_token_id = encoder.stop_ids[0]
    if getattr(model.config, "output_router_logits", False):  # a mixture of experts cannot decode with this set
        model.config.output_router_logits = False
    # The checkpoint's own sampling settings (top-k, penalties) must not leak in.
    model.generation_config = GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.stop_ids[0])
    return make_trainable(args, model) if train else model


def load_reference(args: Args, encoder: Encoder, policy: Any) -> Callable:
    """The policy as it was at step 0."""
    if args.lora_r:
        return adapters_off(policy)(policy.forward)
    return freeze(args, type(policy)(args, encoder, args.model_name_or_path, policy.head.temperature))


def load_critic(args: Args, rewards: Rewards) -> Critic:
    """A copy of the reward model if that reads the policy's ids; otherwise the policy's backbone with a head of 0s."""
    if args.reward_model_path and rewards.model and rewards.model.reads_ids:
        model = load_model(args, AutoModelForSequenceClassification, args.reward_model_path, train=True)
    else:
        model = load_model(args, AutoModelForCausalLM, args.model_name_or_path, train=True)
        model.score = nn.Linear(model.get_output_embeddings().in_features, 1, dtype=model.dtype)
        nn.init.zeros_(model.score.weight)
        nn.init.zeros_(model.score.bias)
        model.set_output_embeddings(None)
    say(f"critic: starts from {model.name_or_path}")
    return Critic(args, make_trainable(args, model))


def make_trainable(args: Args, model: Model) -> Model:
    """Train all weights or add adapters. A vision tower stays frozen: it has no gradient, and would stop DDP."""
    model.requires_grad_(not args.lora_r).base_model.requires_grad_(False)
    backbone = getattr(model.base_model, "language_model", model.base_model).requires_grad_(not args.lora_r)
    if args.lora_r:
        torch.manual_seed(args.seed)
        task, named = "SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM", set(args.lora_target_modules)
        layers = {name.rpartition(".")[2]: layer for name, layer in model.named_modules()}
        unknown = {name.rpartition(".")[2] for name in named} - {*layers, "all-linear", "lm_head"}
        require(not unknown, f"--lora_target_modules: {model.config.model_type} has no layer {unknown}")
        routed = "all-linear" in named and isinstance(layers.get("router"), nn.Linear)  # Llama 4's returns a tuple
        require(not routed, "LoRA cannot adapt this model's router: give --lora_target_modules q_proj v_proj")
        if "all-linear" in named and len(named) > 1:
            linear = {name for name, layer in layers.items() if isinstance(layer, nn.Linear | transformers.Conv1D)}
            named |= linear - {"lm_head", "score"}
        config = library("peft").LoraConfig(
            task, r=args.lora_r, lora_alpha=args.lora_alpha, revision=args.model_revision
        )
        config.target_modules = "all-linear" if named == {"all-linear"} else named
        config.exclude_modules = None if backbone is model.base_model else "(?!lm_head|.*language_model).*"
        with blame(f"--lora_r on {model.config.model_type}, with these --lora_target_modules"):
            library("peft").inject_adapter_in_model(config, model)
        if any(hasattr(layer, "lora_A") for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
            model.config.tie_word_embeddings = False  # merging will set the two apart
        for name, parameter in model.eval().named_parameters():
            parameter.requires_grad_("lora_" in name or name.startswith("score."))
            if parameter.requires_grad and args.zero_stage is None:  # DeepSpeed keeps fp32 copies of its own
                parameter.data = parameter.data.float()
    for layer in [each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]:
        attends = any("Attention" in type(part).__name__ for part in layer.children())  # a recurrence would unroll
        if args.torch_compile and attends and args.zero_stage != 3:  # ZeRO-3's hooks cannot be compiled
            torch._dynamo.config.optimize_ddp = False  # or DDP would cut each layer's graph into buckets
            layer.forward = partial(compiled_in_training, torch.compile(type(layer).forward, dynamic=True), layer)
        if args.gradient_checkpointing:  # transformers' own switch needs train mode, and so dropout
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    return model


def compiled_in_training(compiled: Callable, layer: nn.Module, *inputs: Any, **options: Any) -> Any:
    """Passes without gradients stay eager: one with a KV cache would be compiled anew for each layer."""
    return (compiled if torch.is_grad_enabled() else type(layer).forward)(layer, *inputs, **options)


@contextmanager
def adapters_off(module: nn.Module) -> Iterator[None]:
    """Under LoRA, the policy without its adapters is the reference."""
    layers: list = [layer for layer in module.modules() if hasattr(layer, "lora_A")]
    for layer in layers:
        layer.enable_adapters(False)
    yield
    for layer in layers:
        layer.enable_adapters(True)


@torch.no_grad()
def choose_paths(args: Args, network: nn.Module) -> Model:
    """Try each fast path against the model's own forward pass, which works only once the network is in place."""
    for part in [part for each in network.modules() for part in vars(each).values() if hasattr(type(part), "probe")]:
        with autocast(args), blame(f"{part.model.name_or_path} does not run with these flags"):
            part.probe()
    return network


def freeze(args: Args, network: nn.Module) -> Model:
    """Place a network that does not train. ZeRO-3 shards it like the others."""
    if args.zero_stage != 3:
        return choose_paths(args, network.to(PartialState().device))
    config: dict = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    config |= {"bf16": {"enabled": args.dtype == torch.bfloat16}, "fp16": {"enabled": args.dtype == torch.float16}}
    config |= {"train_micro_batch_size_per_gpu": args.per_device_train_batch_size}
    return choose_paths(args, library("deepspeed").initialize(model=network, config=config)[0])


def prepare(args: Args, accelerator: Accelerator, network: nn.Module) -> tuple[Model, Any]:
    """Place the network that trains, with its optimizer. LoRA+ has the B matrices in a second group."""
    groups: list[list] = [[], []]
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups[args.loraplus_lr_ratio != 1 and "_B.default" in name].append(parameter)
    for layer in network.modules():  # add a micro-batch's rows, and not a table; the engines want dense gradients
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad and accelerator.distributed_type == "NO":
            layer.sparse, layer.weight.grad = True, torch.zeros_like(layer.weight)
    adam: dict = dict(lr=args.learning_rate, eps=args.adam_epsilon, weight_decay=args.weight_decay, fused=True)
    model, optimizer = accelerator.prepare(network, torch.optim.AdamW([{"params": g} for g in groups if g], **adam))
    return choose_paths(args, model), optimizer


def set_learning_rate(args: Args, optimizer: Any, step: int) -> float:
    done = (step - 1 - args.warmup_steps) / max(1, args.num_updates - args.warmup_steps)
    factor = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.lr_scheduler_type]
    for group, ratio in zip(optimizer.param_groups, (1, args.loraplus_lr_ratio), strict=False):
        group["lr"] = args.learning_rate * (factor if done >= 0 else (step - 1) / args.warmup_steps) * ratio
    return optimizer.param_groups[0]["lr"]


def optimize(args: Args, accelerator: Accelerator, model: Model, optimizer: Any, loss: Tensor, meter: "Meter") -> None:
    """Add the gradient of `loss`, a micro-batch's part of the global mean, and step after the last micro-batch."""
    accelerator.backward(loss * args.gradient_accumulation_steps * accelerator.num_processes)  # the engines average
    if accelerator.sync_gradients:
        norm = accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
        norm = tensor(math.inf if norm is None else norm)  # DeepSpeed has none after an overflow
        forgiven = args.dtype == torch.float16  # there an overflow only skips the step; else `Run.log` stops the run
        meter.add({"grad_norm": norm.nan_to_num(0, 0) if forgiven else norm}, norm.isfinite())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def whole(args: Args, parameter: Any) -> Tensor:
    """A parameter in fp32, however it is sharded or quantized. Every process must take part."""
    if args.zero_stage and parameter.requires_grad:
        return library("deepspeed").utils.safe_get_full_fp32_param(parameter)
    if state := getattr(parameter, "quant_state", None):
        return library("bitsandbytes").functional.dequantize_4bit(parameter.data, state).float()
    with gathered(args, [parameter]):
        return parameter.detach().to(torch.float32, copy=args.zero_stage == 3)


@torch.no_grad()
def merged_weights(args: Args, model: Model) -> Iterator[tuple[str, Tensor]]:
    """The plain model's weights and buffers, one at a time, with adapters merged in. Every process must take part."""
    layers = {}  # by the weight that each changes; those of experts are not called `weight`
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            layers[f"{name}.{getattr(layer, 'parameter_name', 'weight')}".replace(".base_layer", "")] = layer
    for name, parameter in model.named_parameters(remove_duplicate=getattr(model.config, "tie_word_embeddings", True)):
        if "lora_" not in name:
            name, weight = name.replace(".base_layer", ""), whole(args, parameter)
            if layer := layers.pop(name, None):  # peft's own update, from whole fp32 factors
                factors = {each: each.data for key, each in layer.named_parameters() if key.startswith("lora_")}
                for factor in factors:
                    factor.data = whole(args, factor)
                weight = weight + layer.get_delta_weight("default")
                for factor, data in factors.items():
                    factor.data = data
            turned = getattr(getattr(parameter, "module", None), "source_cls", None) is transformers.Conv1D  # by NF4
            yield name, weight.T if turned else weight
    require(not layers, f"the adapters of {list(layers)} cannot be merged: leave them out of --lora_target_modules")
    saved = model.state_dict().keys()
    yield from ((name.replace(".base_layer", ""), each) for name, each in model.named_buffers() if name in saved)


def save_model(args: Args, model: Model, folder: Path) -> None:
    """A plain fp32 model, with the processor's files if its base has any. Every process must take part."""
    main = PartialState().is_main_process
    weights = {name: weight.cpu().contiguous() for name, weight in merged_weights(args, model) if main}
    unset_hf_deepspeed_config()  # or ZeRO-3 would shard the plain model, and wait for the other processes
    if main:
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
    trained = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    weights = {f"base_model.model.{name}": whole(args, each).cpu().contiguous() for name, each in trained.items()}
    if PartialState().is_main_process:
        base, config = Path(args.model_name_or_path), copy.copy(model.peft_config["default"])
        config.base_model_name_or_path = str(base.absolute()) if base.exists() else args.model_name_or_path
        config.save_pretrained(folder)
        save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
        held = {"dtype": str(args.dtype), "load_in_4bit": args.load_in_4bit}
        (folder / "base.json").write_text(json.dumps(held | {"fingerprint": fingerprint(args.model_name_or_path)}))
        if hasattr(model, "score"):
            settings = {key: getattr(model.config, key) for key in ("reward_offset", "pad_token_id", "format_version")}
            (folder / "reward_config.json").write_text(json.dumps(settings))
        else:
            model.generation_config.save_pretrained(folder)


# ---- Logs and checkpoints --------------------------------------------------------------------------------------------

FORMAT_VERSION = 2  # of a run's folder
CHECKPOINT_SECONDS = 15 * 60  # between checkpoints, without --save_steps


class Meter:
    """Weighted means over all micro-batches and processes, never means of means."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}

    def add(self, metrics: dict[str, Tensor], weights: Tensor) -> None:
        for name, values in metrics.items():
            pair = torch.stack([(values.detach().float() * weights).sum(), weights.sum()])
            self.sums[name] = self.sums.get(name, 0) + pair

    def means(self) -> dict[str, float]:
        totals = reduce(torch.stack(list(self.sums.values())), "sum").tolist()
        return {name: total / (weight or 1) for name, (total, weight) in zip(self.sums, totals, strict=True)}


def fingerprint(folder: str) -> str | None:
    """Tells one local model from another, by a few thousand bytes from all over its weights."""
    paths = sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*model*.bin"))
    samples = [np.memmap(path, mode="r")[:: size // 4096 | 1] for path in paths if (size := path.stat().st_size)]
    return hashlib.sha256(np.concatenate(samples).data).hexdigest()[:8] if samples else None


class Run:
    """The output folder and wandb: settings, metrics, samples, checkpoints and the final model."""

    MAY_CHANGE = re.compile(  # on --resume: the settings that do not alter a run, or are compared through another one
        "output_dir|resume|report_to|run_.*|(push_to_)?hub.*|(eval|save)_steps|save_total_limit|world_size|bf16|fp16"
        "|per_device_.*|micro_.*|gradient_.*|local_.*|frozen_.*|vllm_gpu_.*|log_completions|share_prompts|torch_compile"
        "|command|versions|.*_sha256"
    )

    def __init__(self, args: Args, accelerator: Accelerator) -> None:
        """Claim the folder. One whose run stopped before its first update holds nothing to keep."""
        self.args, self.accelerator, self.main = args, accelerator, accelerator.is_main_process
        self.folder, self.script, self.record = args.output_dir, Path(__file__).read_bytes(), {}
        self.done = self.saved = self.signal = 0  # the last update that is finished, the last that is saved, a signal
        record, metrics = self.folder / "args.json", self.folder / "metrics.jsonl"
        stepped = not metrics.exists() or b'"train/' in metrics.read_bytes() or self.checkpoints()
        if (stepped or not record.exists()) and any(path.name != ".lock" for path in self.folder.glob("*")):
            require(args.resume and record.exists(), f"--output_dir {self.folder} is in use: pick another, or --resume")
            with blame(f"{record} is damaged (each checkpoint has a copy)"):
                self.record = json.loads(record.read_text())
            upgrade = f"{TOOL.format('upgrade_run')} {shlex.quote(str(self.folder))}"
            version = self.record.get("format_version", 1)
            require(version == FORMAT_VERSION, f"this run has format {version}, not {FORMAT_VERSION}: run `{upgrade}`")
        self.lock = filelock.FileLock(self.folder / ".lock", blocking=False)  # the system lifts a killed run's
        with self.keeping_work(), blame(f"--output_dir {self.folder} is not writable, or its run is still going"):
            if self.main:
                self.lock.acquire()

    def compare(self, data: Dataset) -> None:
        """Refuse a resume that would alter the run. Data and local models are known by content, and not by name."""
        args, old = self.args, self.record
        new = json.loads(json.dumps({"algorithm": args.algorithm} | vars(args), default=str))
        new |= {f"{k}_fingerprint": fingerprint(v) for k, v in new.items() if v and k.endswith("_path")}
        files = [Path(file) for k, v in new.items() if v and k.endswith("_fn") for file in re.findall("([^,]+):", v)]
        self.record = new = new | {
            "dataset_name_fingerprint": hashlib.sha256(np.array(data["checksum"][:]).data).hexdigest()[:16],
            "zero_world_size": None if args.zero_stage is None else args.world_size,  # shards cannot be dealt anew
            "format_version": FORMAT_VERSION,
            "versions": {lib.__name__: lib.__version__ for lib in (torch, transformers, accelerate, datasets)},
            "command": shlex.join(sys.argv),
            "script_sha256": hashlib.sha256(self.script).hexdigest(),
            "reward_fn_sha256": hashlib.sha256(b"".join(f.read_bytes() for f in files if f.is_file())).hexdigest(),
            "run_id": old.get("run_id") or os.urandom(6).hex(),
            "pushed_to": old.get("pushed_to"),
        }
        say(f"{args.num_updates} updates of {args.batch_size} on {args.world_size} processes, in {args.dtype}")
        compared = {name for name in new if not (self.MAY_CHANGE.fullmatch(name) or old.get(f"{name}_fingerprint"))}
        changed = {name for name in compared if old.get(name, new[name]) != new[name]}
        longer = args.num_updates > old.get("num_updates", math.inf)
        if longer and args.lr_scheduler_type == "constant" and (self.checkpoints() or not old.get("finished")):
            changed -= {"max_steps", "num_train_epochs", "total_episodes", "num_updates"}
        listed = ", ".join(f"{name} ({old[name]} -> {new[name]})" for name in sorted(changed))
        hint = "; to be extended, a run needs --lr_scheduler_type constant and --save_steps" * longer
        require(not changed, f"--resume: these settings would alter the run: {listed}{hint}")
        if old.get("finished") and not longer:
            say(f"{self.folder} is finished")
            self.record = old
            self.push(upload=True)
            sys.exit(0)
        self.push(upload=False)

    def steps(self, model: Model, optimizer: Any, lm: Model, encoder: Encoder, evaluate: Any, data: Any) -> Iterator:
        """Resume, then yield each update that remains. After each, save, stop and evaluate on `data` as is due."""
        args, self.model, self.optimizer, self.lm, self.encoder = self.args, model, optimizer, lm, encoder
        self.load_checkpoint()
        if self.main:
            self.open_logs()
        for number in (signal.SIGTERM, signal.SIGINT):  # finish the update first
            signal.signal(number, lambda number, _: setattr(self, "signal", number))
            os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
        self.saved_at = time.monotonic()
        while True:
            if data and (self.done in (0, args.num_updates) or args.eval_steps and self.done % args.eval_steps == 0):
                self.log("eval", *evaluate(data))
            if self.done == args.num_updates:
                return
            self.began, self.learning_rate = time.perf_counter(), set_learning_rate(args, optimizer, self.done + 1)
            yield self.done + 1
            self.done += 1
            overdue = any(gather_object([time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS]))
            if self.done % args.save_steps == 0 if args.save_steps else overdue:
                self.save_checkpoint()
            with self.keeping_work():
                require(not self.signal, f"stopped by signal {self.signal}")

    @contextmanager
    def keeping_work(self) -> Iterator[None]:
        """If any process stops in here, all save the last finished update and stop. All must come by."""
        problems = []
        try:
            yield
        except SystemExit as stop:
            problems.append(stop.code)
        if problems := gather_object(problems):
            self.save_checkpoint()
            sys.exit(f"{problems[0]}" + f" (--resume goes on from checkpoint-{self.done})" * (self.done > 0))

    def open_logs(self) -> None:
        """Put the logs back as they were after the checkpoint's update. What this replaces is kept in earlier/."""
        self.write_record()
        for path in (self.folder / name for name in (Path(__file__).name, "metrics.jsonl", "samples.jsonl")):
            before = path.read_bytes() if path.exists() else b""
            lines = re.findall(rb'(?m)^(\{"step": (\d+), "(train/)?.*\n)', before)
            kept = b"".join(line for line, step, train in lines if int(step) < self.done + bool(train))
            if before not in (b"", content := self.script if path.suffix == ".py" else kept):
                os.renames(path, self.folder / f"earlier/{zlib.crc32(before):08x}-{path.name}")
            path.write_bytes(content)
        if self.args.report_to == "wandb":
            with blame("--report_to wandb"):
                names = {"name": self.args.run_name or self.folder.name, "id": self.record["run_id"]}
                self.wandb = library("wandb").init(**names, resume="allow", config=self.record, allow_val_change=True)
                self.wandb.define_metric("*", step_metric="step")

    def write_record(self) -> None:
        (self.folder / "args.partial").write_text(json.dumps(self.record, indent=2))
        (self.folder / "args.partial").replace(self.folder / "args.json")

    def log(self, split: str, metrics: dict[str, Any], samples: list[dict]) -> None:
        step, bad = self.done + (split == "train"), [name for name in metrics if not math.isfinite(metrics[name])]
        require(not bad, f"non-finite {split} {', '.join(bad[:3])} at step {step}: try a lower --learning_rate")
        if not self.main:
            return
        shown = filter(re.compile("^loss$|accurac|baseline|/scores$|kl$|eos|zero_std|pass@|seconds").search, metrics)
        say(f"step {step}/{self.args.num_updates} {split}: " + ", ".join(f"{k} {metrics[k]:.4g}" for k in shown))
        line: dict = {"step": step} | {f"{split}/{name}": float(value) for name, value in metrics.items()}
        table = ("samples.jsonl", "a") if split == "eval" else (f"completions/step-{step}.jsonl", "w")
        for name, mode, rows in [("metrics.jsonl", "a", [line]), *[(*table, samples)] * bool(samples)]:
            (self.folder / name).parent.mkdir(exist_ok=True)
            with blame(f"writing {name}"), open(self.folder / name, mode, encoding="utf-8") as file:
                file.writelines(json.dumps({"step": step} | row, ensure_ascii=False) + "\n" for row in rows)
        if self.args.report_to == "wandb":
            if cells := [[str(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in samples]:
                line["samples" if split == "eval" else "completions"] = library("wandb").Table([*samples[0]], cells)
            self.wandb.log(line)

    def checkpoints(self) -> list[Path]:
        found = [path for path in self.folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    def save(self, write: Callable, folder: Path) -> None:
        if self.args.zero_stage == 3:
            self.model.empty_partition_cache()  # an evaluation may have left prefetches under way
        write(self.args, self.lm, folder)
        if self.main:
            self.encoder.tokenizer.save_pretrained(folder)
        self.accelerator.wait_for_everyone()

    def save_checkpoint(self) -> None:
        """Write under another name and rename, so that a checkpoint is complete or absent."""
        scratch, scaler = self.folder / "saving.partial", self.accelerator.scaler
        if self.saved == self.done:
            return
        with blame(f"saving checkpoint-{self.done} in {self.folder} (is the disk full?)"):
            if self.main:
                shutil.rmtree(scratch, ignore_errors=True)
            self.save(save_adapter if self.args.lora_r else save_model, scratch)
            if self.args.zero_stage is not None:
                self.model.save_checkpoint(scratch, "deepspeed", exclude_frozen_parameters=True)
            elif self.main:
                weights = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
                torch.save((weights, self.optimizer.state_dict(), scaler and scaler.state_dict()), scratch / "state.pt")
            if self.main:
                shutil.copy(self.folder / "args.json", scratch)
                scratch.rename(self.folder / f"checkpoint-{self.done}")
                for old in self.checkpoints()[: -self.args.save_total_limit]:
                    shutil.rmtree(old.rename(scratch))
        self.accelerator.wait_for_everyone()
        self.saved, self.saved_at = self.done, time.monotonic()

    def load_checkpoint(self) -> None:
        """The newest one that is whole, by the checksums inside torch's files. Damaged ones are set aside."""
        found, processes = self.checkpoints(), self.accelerator.num_processes
        require(len(set(gather_object([len(found)]))) == 1, "the processes see other checkpoints: share --output_dir")
        due = {None: 1, 3: 2 * processes}.get(self.args.zero_stage, 1 + processes)  # how many files each must have
        for folder in reversed(found):
            files, sound = sorted(folder.rglob("*.pt")), False
            with suppress(OSError, zipfile.BadZipFile):
                ours = files[self.accelerator.process_index :: processes]
                sound = len(files) >= due and not any(zipfile.ZipFile(file).testzip() for file in ours)
            if all(gather_object([sound])):
                break
            require(folder != found[0], f"--resume: {folder} is damaged, and there is no older checkpoint")
            say(f"{folder} is damaged, so an older checkpoint is used")
            if self.main:
                folder.rename(f"{folder}-damaged-{os.urandom(2).hex()}")
        else:
            return
        say(f"resuming from {folder}")
        self.done = self.saved = int(folder.name.removeprefix("checkpoint-"))
        with blame(f"--resume from {folder}"):
            if self.args.zero_stage is not None:
                self.model.load_checkpoint(folder, "deepspeed", load_module_strict=False)
                return
            weights, optimizer, scaler = torch.load(folder / "state.pt", map_location="cpu", mmap=True)
            for parameter, saved in zip((p for p in self.model.parameters() if p.requires_grad), weights, strict=True):
                parameter.data.copy_(saved)
            self.optimizer.load_state_dict(optimizer)
            if scaler:
                self.accelerator.scaler.load_state_dict(scaler)

    def finish(self) -> None:
        """Save the adapter first, as it is small, and then the model. The checkpoints that nobody asked for go."""
        with blame(f"saving the model in {self.folder} (is the disk full?)"):
            if self.args.lora_r:
                self.save(save_adapter, self.folder / "adapter")
            self.save(save_model, self.folder)
        say(f"saved the model in {self.folder}")
        if self.main:
            self.record["finished"] = True
            self.write_record()
            for folder in self.checkpoints():
                if not json.loads((folder / "args.json").read_text())["save_steps"]:
                    shutil.rmtree(folder)
            if self.args.report_to == "wandb":
                self.wandb.finish()
        atexit.register(id, torch.distributed.group.WORLD)  # it must outlive DDP, or gloo now and then hangs the exit
        self.accelerator.end_training()
        self.push(upload=True)

    def push(self, upload: bool) -> None:
        """The repository must be private, and hold no other run unless it is named. No local path goes there."""
        if not self.args.push_to_hub or upload and not self.main:
            return
        with blame("--push_to_hub" + " (the model is saved: the same command with --resume tries again)" * upload):
            name = HfApi().create_repo(self.args.hub_model_id or self.folder.name, private=True, exist_ok=True).repo_id
            info, ours = HfApi().model_info(name), self.args.hub_model_id or name == self.record["pushed_to"]
            require(info.private, f"--push_to_hub: {name} is public: give another --hub_model_id")
            require(ours or len(info.siblings or []) < 2, f"{name} holds another run: give --hub_model_id")
            if upload:
                files: dict = {path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("*")}
                files = {k: path for k, path in files.items() if UPLOADS.fullmatch(k) or k == Path(__file__).name}
                if config := files.get("adapter/adapter_config.json"):
                    files["adapter/adapter_config.json"] = re.sub(rb'"/[^"]*/', b'"', config.read_bytes())
                stale = {each.rfilename for each in info.siblings or [] if UPLOADS.fullmatch(each.rfilename)} - {*files}
                changes: list = [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*x) for x in files.items())]
                HfApi().create_commit(name, changes, commit_message="Train")
                self.record["pushed_to"] = name
                self.write_record()


UPLOADS = re.compile(  # with the script, all that --push_to_hub uploads
    r"(adapter/)?((adapter_)?model[-\dof]*\.safetensors(\.index\.json)?|chat_template\.jinja|tokenizer\.(json|model)"
    r"|((adapter|generation|tokenizer|reward|\w*processor)_)?config\.json|(vocab|base)\.json|merges\.txt|metrics\.jsonl)"
)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

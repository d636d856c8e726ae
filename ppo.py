"""Proximal Policy Optimization for RLHF (Schulman et al. 2017, arXiv 1707.06347; Ziegler et al., arXiv 1909.08593).

    r_t  = −β·(log π_old − log π_ref)(token t), plus the score at the last token
    A_t  = GAE(r, V), whitened over the global batch;   ρ_t = π(token t) / π_old(token t)
    loss = mean over tokens of max(−Aρ, −A·clip(ρ, 1 ± ε)) + vf_coef · the clipped value loss

Defaults: Huang et al., arXiv 2403.17031.
The default batch is for eight GPUs: on N, multiply --gradient_accumulation_steps by 8/N. Processes and DeepSpeed are
flags of `accelerate launch`. minimal/ppo.py makes the same update with nothing around it.

    accelerate launch ppo.py --bf16 --model_name_or_path runs/sft --reward_model_path runs/reward_model \\
        --dataset_name trl-lib/tldr --missing_eos_score -1

Read `Args`, the algorithm and `main`. Then come rollouts, forward passes and generation; most edits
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
from traceback import extract_tb
from types import ModuleType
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
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import cached_file

# ---- Arguments -------------------------------------------------------------------------------------------------------


@dataclass
class Args:
    model_name_or_path: str  # hub id, folder or PEFT adapter of the policy to start from, usually the SFT model
    dataset_name: str  # hub id, folder or file (jsonl, json, csv, tsv, parquet) with a prompt column
    output_dir: Path = Path("runs/ppo")  # where the model, metrics and checkpoints go
    model_revision: str | None = None  # the model's branch, tag or commit on the hub
    dataset_config: str | None = None  # the dataset's configuration on the hub
    dataset_train_split: str = "train"  # the split to train on; a single file is used whole
    eval_dataset_name: str | None = None  # evaluation data, if it is not a split of --dataset_name
    dataset_eval_split: str | None = None  # the split to evaluate on ("validation" for --eval_dataset_name)
    max_eval_samples: int | None = None  # evaluate on the first rows only
    max_prompt_length: int = 512  # a longer prompt loses its start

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

    # Sampling and rewards
    reward_model_path: str | None = None  # a classifier with one output; give this, --reward_fn or both
    reward_fn: str | None = None  # file.py:a,b,c; each is called as a(prompts=, completions=, **columns) and added
    missing_eos_score: float | None = None  # replaces the score of a response that never stopped
    missing_eos_penalty: float | None = None  # is subtracted from the score of a response that never stopped
    response_length: int = 53  # the most tokens to sample
    temperature: float = 0.7  # sampling temperature
    local_rollout_forward_batch_size: int | None = None  # responses that a process generates at once, if not all
    use_vllm: bool = False  # generate with one vLLM engine per process
    vllm_gpu_memory_utilization: float = 0.3  # vLLM's share of the device's memory

    # Optimization
    per_device_train_batch_size: int = 16  # responses in one forward pass
    gradient_accumulation_steps: int = 4  # forward passes of each process in an optimizer step
    learning_rate: float = 3e-6  # AdamW's peak learning rate
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "linear"  # the rate's course after the warm-up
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

    # More on rollouts
    reward_weights: tuple[float, ...] = ()  # one for each function of --reward_fn, if not all 1
    stop_strings: tuple[str, ...] = ()  # a response also ends, and counts as finished, with one of these
    log_completions: bool = False  # write each update's responses and rewards to completions/
    frozen_batch_multiple: int = 1  # micro-batches that a pass without gradients takes at once

    # More on the loss
    entropy_coef: float = 0.0  # weight of a bonus for each token's entropy
    reference_free: bool = False  # with --kl_coef 0, load no reference and log no KL
    vllm_importance_sampling_cap: float | None = None  # weight the policy's loss by min(π_old / π_vLLM, this)

    # Derived
    algorithm: str = field(init=False, default="ppo")  # its name in args.json and in reports
    num_rows: int = field(init=False)
    local_mini_batch_size: int = field(init=False)
    local_batch_size: int = field(init=False)
    batch_size: int = field(init=False)
    num_updates: int = field(init=False)
    num_samples: int = field(init=False)  # responses to each prompt
    num_prompts: int = field(init=False)  # prompts in the global batch
    per_device_samples: int = field(init=False)  # responses to one prompt in one forward pass
    per_device_prompts: int = field(init=False)  # prompts in one forward pass

    def derive_sizes(self, world_size: int, num_rows: int) -> None:
        self.world_size, self.num_rows = world_size, num_rows
        self.local_mini_batch_size = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.local_batch_size = self.local_mini_batch_size * self.num_mini_batches
        self.batch_size = self.local_batch_size * world_size
        self.num_updates = max(1, self.total_episodes // self.batch_size)
        self.num_samples = self.per_device_samples = 1
        self.num_prompts = self.batch_size
        self.per_device_prompts = self.per_device_train_batch_size

    def __post_init__(self) -> None:
        check_rollout_flags(self)
        require(self.gamma <= 1 and self.lam <= 1, "--gamma and --lam must not be above 1")


# ---- The algorithm ---------------------------------------------------------------------------------------------------


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty at every token, plus the score at the last: [responses, tokens]."""
    return (-kl_coef * kl * mask).scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None])


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Mean 0 and variance 1 over the tokens of the global batch. The mask may hold weights."""
    count = global_sum(mask.sum()) + 1e-8
    mean = global_sum((values * mask).sum()) / count
    variance = global_sum(((values - mean) ** 2 * mask).sum()) / count
    return ((values - mean) * torch.rsqrt(variance + 1e-8) + mean * keep_mean) * (mask != 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalized advantage estimation. V_t is read before token t, and is 0 past a response's end."""
    values = values * mask
    advantages = rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values  # δ_t
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages


def policy_loss(
    logratio: Tensor, advantages: Tensor, cliprange: float, cliprange_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """The clipped surrogate, and where the clip acted. At ratio 1 its gradient is REINFORCE's."""
    ratio, high = logratio.exp(), cliprange if cliprange_high is None else cliprange_high
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - cliprange, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """The clipped squared error, and where the clip acted."""
    plain = (values - returns) ** 2
    clipped = (values.clamp(old_values - cliprange, old_values + cliprange) - returns) ** 2
    return 0.5 * torch.maximum(plain, clipped), clipped > plain


def main(args: Args) -> None:
    accelerator = start(args)
    _lock = FolderLock(args.output_dir)  # held until `main` ends
    encoder = Encoder("--model_name_or_path", args.model_name_or_path, args.model_revision, args=args)
    train_data, eval_data, length = load_prompts(args, encoder)
    args.derive_sizes(accelerator.num_processes, len(train_data))
    run = Run(args, accelerator, train_data)

    # Four networks. The policy and the critic train; the reward model and the reference do not.
    rewards = Rewards(args, encoder, length)
    language_model = load_policy(args, encoder, args.model_name_or_path, train=True)
    policy = Policy(language_model, args.temperature, args.response_length)
    critic = load_critic(args, rewards)
    model, optimizer = prepare(args, accelerator, ActorCritic(policy, critic))
    check_sharing("critic", critic.model, length, k=2, response_length=8)
    collect, evaluate = set_up_rollouts(args, accelerator, encoder, policy, rewards, length, args.kl_coef)

    for step in run.begin(model, optimizer, evaluate, eval_data, save=(language_model, encoder)):
        meter = Meter()
        learning_rate = set_learning_rate(args, optimizer, step)

        # 1. Sample and score. But for the scores, every tensor is [responses, response_length].
        rollout = collect(prompts_at(args, train_data, step), step)
        mask = rollout.mask
        weights = mask * rollout.weights[:, None]
        with torch.no_grad():
            outputs = [model(batch, logprobs_only=True) for batch in frozen_batches(args, rollout.batches)]
        old_logprobs, old_values = torch.cat(outputs, dim=1)

        # 2. Estimate advantages.
        reward = token_rewards(rollout.scores, old_logprobs - rollout.ref_logprobs, mask, args.kl_coef)
        if args.whiten_rewards:
            reward = whiten(reward, weights, keep_mean=True)
        advantages = gae(reward, old_values, mask, args.gamma, args.lam)
        returns = advantages + old_values
        advantages = whiten(advantages, weights)
        if cap := args.vllm_importance_sampling_cap:
            advantages = advantages * (old_logprobs - vllm_logprobs(rollout)).exp().clamp(max=cap)

        # 3. Update. The optimizer steps once a minibatch: after every `gradient_accumulation_steps` micro-batches.
        num_tokens = global_sum(weights.view(args.num_mini_batches, -1).sum(1)).clamp(min=1e-8)  # of each minibatch
        for _epoch in range(args.num_ppo_epochs):
            for i, batch in enumerate(rollout.batches):
                at = slice(i * args.per_device_train_batch_size, (i + 1) * args.per_device_train_batch_size)
                with accelerator.accumulate(model):
                    logprobs, entropy, values = model(batch)
                    logratio = logprobs - old_logprobs[at]
                    pg_losses, pg_clipped = policy_loss(logratio, advantages[at], args.cliprange)
                    vf_losses, vf_clipped = value_loss(values, old_values[at], returns[at], args.cliprange_value)
                    losses = pg_losses + args.vf_coef * vf_losses - args.entropy_coef * entropy
                    loss = (losses * weights[at]).sum() / num_tokens[i // args.gradient_accumulation_steps]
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
                meter.add(per_token, weights[at])

        measure_rollout(meter, rollout, old_logprobs, args.kl_coef)
        end_update(run, step, learning_rate, meter, rewards, rollout)
    run.finish(language_model, encoder)


# ---- Rollouts and rewards --------------------------------------------------------------------------------------------


Model = Any  # a transformers model, or an engine's wrapper around one
Text = str | list[dict]  # plain text, or chat messages
LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**25
TOKENS_PER_STRIP = 2**13 if torch.cuda.is_available() else 2**8  # in the prefill: enough to keep the device busy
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


@dataclass
class Rollout:
    """This process's responses, in the order of its micro-batches."""

    batches: list[list[Row]]
    mask: Tensor  # [responses, response_length]: True up to and including the stop id
    finished: Tensor  # [responses]
    scores: Tensor  # [responses]
    ref_logprobs: Tensor  # [responses, response_length]; 0 without a reference
    episodes: Any = None  # [responses]: places in the global batch, where a prompt's k responses lie side by side
    shape: tuple[int, int] = (0, 0)  # of the global batch: prompts, k
    rewards: dict[str, Tensor] = field(default_factory=dict)  # each reward alone, [responses]; NaN for None
    has_reference: bool = True

    @property
    def rows(self) -> list[Row]:
        """Each response's row."""
        return [row for batch in self.batches for row in batch for _ in row.responses]

    @property
    def weights(self) -> Tensor:
        return tensor([float(row.weight) for row in self.rows])

    def by_prompt(self, values: Tensor) -> Tensor:
        """Collect one value a response from all processes: [prompts, k]."""
        ours = torch.stack([values.float(), torch.ones_like(self.scores)])
        totals, counts = global_sum(ours.new_zeros(2, math.prod(self.shape)).index_add(1, self.episodes, ours))
        return (totals / counts.clamp(min=1)).view(self.shape)  # a row that fills up a batch repeats an episode


@torch.no_grad()
def roll_out(
    args: Args, sampler: "Sampler", rewards: "Rewards", reference: Any, rows: list[Row], step: int, sample: bool = True
) -> Rollout:
    """Sample and score this process's share of the global batch `rows`. With `sample` off, they bring responses."""
    shape, k, draw = (len(rows), args.num_samples), args.num_samples, sampler.draws[step]
    sampler.draws[step] += 1
    for i, row in enumerate(rows):
        key = (step, i, draw) if draw else (step, i)  # a second draw in one step gets new numbers
        row.extras["key"] = key if step else (0, row.number)  # every evaluation gets the same ones
        row.extras["episodes"] = range(i * k, (i + 1) * k)
    if (part := args.per_device_samples) < k:  # a prompt's responses span micro-batches, and so several rows
        cuts = [(row, slice(j, j + part)) for row in rows for j in range(0, k, part)]
        rows = [
            replace(row, responses=row.responses[at], extras=row.extras | {"episodes": row.extras["episodes"][at]})
            for row, at in cuts
        ]

    # A minibatch is a fixed slice of the global batch. It is sorted again once the responses' lengths are known.
    size = args.per_device_prompts
    slice_size = size * args.gradient_accumulation_steps * PartialState().num_processes
    minibatches = [sum(deal(rows[i : i + slice_size], size), []) for i in range(0, len(rows), slice_size)]
    if sample:
        sampler(sum(minibatches, []))
    rows = [row for minibatch in minibatches for row in sorted(minibatch, key=len, reverse=True)]
    batches = [rows[i : i + size] for i in range(0, len(rows), size)]
    responses = [response for row in rows for response in row.responses]
    episodes = tensor([episode for row in rows for episode in row.extras["episodes"]])
    mask = tensor(np.arange(args.response_length) < np.array([len(response) for response in responses])[:, None])
    finished = tensor([sampler.encoder.has_ended(response) for response in responses])

    frozen = frozen_batches(args, batches)
    ref_logprobs = torch.cat([reference(batch)[0] for batch in frozen]) if reference else mask * 0.0
    scores = rewards(frozen, finished)
    return Rollout(batches, mask, finished, scores, ref_logprobs, episodes, shape, rewards.latest, bool(reference))


def frozen_batches(args: Args, batches: list[list[Row]]) -> list[list[Row]]:
    """Join micro-batches for a pass that keeps no activations."""
    joined = args.frozen_batch_multiple
    return [sum(batches[i : i + joined], []) for i in range(0, len(batches), joined)]


def set_up_rollouts(
    args: Args,
    accelerator: Accelerator,
    encoder: "Encoder",
    policy: "Policy",
    rewards: "Rewards",
    length: int,
    beta: float,
) -> tuple[Callable, Callable]:
    """Choose the fast paths and load the reference. Return `roll_out` and `evaluate_on`, ready to be called."""
    check_head("policy", policy.model)
    k = max(2, args.num_samples)  # with one response a prompt, the check still decides how masks are given
    check_sharing("policy", policy.model, length, k, args.response_length)
    if rewards.model and rewards.model.reads_ids:
        check_sharing("reward model", rewards.model.model, length, k, args.response_length)
    reference = None
    if not vars(args).get("reference_free"):
        reference = partial(load_reference(args, encoder, policy), logprobs_only=True)
    sampler = Sampler(args, policy, encoder, length)
    collect = accelerator.autocast()(partial(roll_out, args, sampler, rewards, reference))
    return collect, accelerator.autocast()(partial(evaluate_on, args, collect, policy, rewards, beta))


def vllm_logprobs(rollout: Rollout) -> Tensor:
    return tensor([each for batch in rollout.batches for row in batch for each in row.extras["vllm_logprobs"]])


def load_reward_functions(spec: str) -> dict[str, Callable]:
    """Import the functions of "a.py:f,g,b.py:h". Each file becomes a real module, so that pickle finds its names."""
    files = re.findall(r"(.+?):(\w+(?:,\w+)*)(?:,(?=.*:)|$)", spec)
    require(files, f"--reward_fn {spec} names no function: write path/to/file.py:name")
    functions = {}
    for path, names in files:
        sys.path.append(str(Path(path).parent))  # it may import its neighbours
        stem = Path(path).stem
        module = ModuleType(f"reward_{stem}" if stem in sys.modules else stem)
        module.__file__, sys.modules[module.__name__] = path, module
        try:
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            sys.exit(f"error: --reward_fn {spec}: {error!r}")
        for name in names.split(","):
            require(hasattr(module, name), f"--reward_fn {path}:{name} names no function: write path/to/file.py:name")
            require(name not in functions, f"--reward_fn has two functions called {name}: rename one")
            functions[name] = getattr(module, name)
    return functions


class Rewards:
    """The reward model's score plus the weighted reward functions, then the rule for responses that never stopped."""

    def __init__(self, args: Args, encoder: "Encoder", length: int) -> None:
        self.args, self.encoder = args, encoder
        self.warned = self.warned_of_ties = False
        self.latest: dict[str, Tensor] = {}  # each reward of the latest call, by name
        self.functions = load_reward_functions(args.reward_fn) if args.reward_fn else {}
        self.function = next(iter(self.functions.values()), None)
        weights, names = args.reward_weights or [1.0] * len(self.functions), list(self.functions)
        fitting = len(weights) == len(names) and np.isfinite(weights).all()
        require(fitting, f"--reward_weights needs one finite number for each function of --reward_fn, {names}")
        self.weights = dict(zip(names, weights, strict=True))
        self.model = RewardModel(args, args.reward_model_path, encoder, length) if args.reward_model_path else None

    def text(self, response: list[int]) -> str:
        words = [token for token in response if token not in self.encoder.stop_ids]
        return self.encoder.tokenizer.decode(words, skip_special_tokens=True)

    def from_function(self, function: Callable, rows: list[Row]) -> Tensor:
        """NaN stands for None. A NaN from the function itself becomes infinite, and so is refused."""
        records = [row.extras["columns"] for row in rows for _ in row.responses]
        responses = [list(response) for row in rows for response in row.responses]
        columns = {name: [record.get(name) for record in records] for name in set().union(*records)}
        prompts, texts = columns.pop("prompt"), [self.text(response) for response in responses]
        chats = [[{"role": "assistant", "content": text}] for text in texts]
        columns |= {"prompts": prompts, "completions": chats if isinstance(prompts[0], list) else texts}
        try:
            if "completion_ids" in inspect.signature(function).parameters:
                columns.setdefault("completion_ids", responses)
            given = function(**columns)
            scores = np.array(given, np.float32)
        except (Exception, SystemExit) as error:  # code that a model wrote may call `exit`
            file, line, *_ = extract_tb(error.__traceback__)[:2][-1]  # in the function, if the call got that far
            sys.exit(f"error: --reward_fn, given the keywords {sorted(columns)}: {error!r} at {file}:{line}")
        require(scores.shape == (len(texts),), f"--reward_fn gave shape {scores.shape} for {len(texts)} completions")
        scores[np.isnan(scores) & [score is not None for score in given]] = math.inf
        return tensor(scores)

    def __call__(self, batches: list[list[Row]], finished: Tensor) -> Tensor:
        args, rows = self.args, sum(batches, [])
        self.latest = {name: self.from_function(function, rows) for name, function in self.functions.items()}
        if self.model:
            scores = torch.cat([self.model(batch) for batch in batches])
            self.latest["reward_model_path"] = scores.nan_to_num(math.inf)
        numbers = [row.number for row in rows for _ in row.responses]
        for name, scores in self.latest.items():
            bad = min(gather_object([numbers[i] for i in (scores.abs() > 1e12).nonzero()[:, 0].tolist()]), default=0)
            culprit = f"--reward_fn {name}" if name in self.functions else f"--{name}"
            require(not bad, f"{culprit} gave a non-finite reward or one beyond ±1e12, for row {bad}")
        scores = torch.stack([self.weights.get(name, 1) * each for name, each in self.latest.items()]).nansum(0)
        if not self.warned and global_sum(finished.sum()) < global_sum((~finished).sum()):
            say("warning: most responses never stop: raise --response_length, or set --missing_eos_score or _penalty")
            self.warned = True
        if args.missing_eos_score is not None:
            return scores.where(finished, args.missing_eos_score)
        return scores - (args.missing_eos_penalty or 0.0) * ~finished

    def measure(self, meter: "Meter", rollout: Rollout) -> None:
        weights, k = rollout.weights, rollout.shape[1]
        for name in self.functions:
            scores = rollout.rewards[name]
            meter.add({f"rewards/{name}/mean": scores.nan_to_num(0)}, weights * ~scores.isnan())
        groups = rollout.by_prompt(rollout.scores).view(-1, k if k > 1 else rollout.shape[0])  # or the whole batch
        tied = groups.amax(1) == groups.amin(1)
        meter.add({"frac_reward_zero_std": tied[rollout.episodes // groups.shape[1]]}, weights)
        if tied.all() and groups.shape[1] > 1 and not self.warned_of_ties:
            say("warning: all the rewards that are compared in this batch are equal: watch frac_reward_zero_std")
            self.warned_of_ties = True

    def completions(self, rollout: Rollout) -> list[dict]:
        """The responses of all processes with each reward, in the order of the global batch."""
        responses = [response for batch in rollout.batches for row in batch for response in row.responses]
        named = {f"rewards/{name}": rollout.rewards[name].tolist() for name in self.functions}
        episodes, scores, lines = rollout.episodes.tolist(), rollout.scores.tolist(), []
        for i, row in enumerate(rollout.rows):
            line = {"row": row.number, "prompt": row.extras["columns"]["prompt"], "completion": self.text(responses[i])}
            each = {name: None if math.isnan(values[i]) else values[i] for name, values in named.items()}
            lines.append((episodes[i], line | {"score": scores[i]} | each))
        return [line for _, line in sorted(dict(gather_object(lines)).items())]


class RewardModel:
    """Reads the sampled ids if it has the policy's vocabulary and chat template, and otherwise the decoded text."""

    def __init__(self, args: Args, name: str, policy_encoder: "Encoder", length: int) -> None:
        self.encoder = Encoder("--reward_model_path", name, spare_tokenizer=policy_encoder.tokenizer)
        self.policy_encoder = policy_encoder
        self.model = model = load_model(args, AutoModelForSequenceClassification, name, train=False)
        require(model.num_labels == 1, f"--reward_model_path {name} has {model.num_labels} outputs, and needs 1")
        tokenizers, self.causal = (self.encoder.tokenizer, policy_encoder.tokenizer), hasattr(model, "score")
        pads = [tokenizer.pad_token for tokenizer in tokenizers]
        ours, theirs = ({token: i for token, i in t.get_vocab().items() if token not in pads} for t in tokenizers)
        self.reads_ids = self.causal and ours == theirs and length <= self.encoder.context
        self.own_template = tokenizers[0].chat_template not in (None, tokenizers[1].chat_template)
        source = "the sampled ids" if self.reads_ids else "decoded text, with its own tokenizer"
        say(f"reward model: reads {source}" + ", and chats through its own template" * self.own_template)
        self.forward = freeze(Scorer(model) if self.causal else model)

    def retokenize(self, row: Row, response: list[int]) -> list[int]:
        encoder, prompt = self.encoder, row.extras["columns"]["prompt"]
        finished = self.policy_encoder.has_ended(response)
        words = response[:-1] if response[-1] in self.policy_encoder.stop_ids else response
        if self.reads_ids and not (self.own_template and isinstance(prompt, list)):
            eos = encoder.stop_ids[:1] if finished and words is response else []  # after a stop string
            return encoder.keep_end(row.prompt + response + eos, encoder.context)
        decode = partial(self.policy_encoder.tokenizer.decode, skip_special_tokens=True)
        text = decode(row.prompt + words)[len(decode(row.prompt)) :]  # after the prompt, so no space is lost
        if isinstance(prompt, list):
            chat = join_chat(prompt, [{"role": "assistant", "content": text}])
            text = MARK.sub("", encoder.write(with_marks(chat), **template_options(dict(row.extras["columns"]))))
            if not hasattr(self.model.config, "reward_offset"):  # not ours: it reads the whole template, not up to EOS
                return encoder.keep_end(encoder.encode(text), encoder.context)
            ids = encoder.with_eos(encoder.encode(text.removesuffix(encoder.afterword)), chat[-1])
        elif self.causal:
            ids = encoder.with_eos(encoder.prompt(prompt) + encoder.continuation(text))
        else:
            encoder.tokenizer.truncation_side = "left"
            limit = min(encoder.context, encoder.tokenizer.model_max_length)
            return encoder.tokenizer(prompt + text, truncation=True, max_length=limit).input_ids
        return encoder.keep_end(ids if finished else ids[:-1], encoder.context)

    def __call__(self, rows: list[Row]) -> Tensor:
        with blame("--reward_model_path"):
            sequences = [self.retokenize(row, response) for row in rows for response in row.responses]
        if self.reads_ids and sequences == [row.prompt + response for row in rows for response in row.responses]:
            return self.forward(rows)[0]  # these rows can share their prompts
        if self.causal:
            return self.forward([Row(ids[:-1], [ids[-1:]]) for ids in sequences])[0]
        inputs = self.encoder.tokenizer.pad({"input_ids": sequences}, return_tensors="pt").to(PartialState().device)
        return self.forward(**inputs).logits[:, 0].float() - getattr(self.model.config, "reward_offset", 0.0)


def measure_rollout(meter: "Meter", rollout: Rollout, logprobs: Tensor, kl_coef: float) -> None:
    weights, kl = rollout.weights, (logprobs - rollout.ref_logprobs).sum(1)
    per_response = {
        "objective/scores": rollout.scores,
        "objective/entropy": -logprobs.sum(1),
        "objective/non_score_reward": -kl_coef * kl,
        "objective/rlhf_reward": rollout.scores - kl_coef * kl,
        "completions/mean_length": rollout.mask.sum(1),
        "val/contain_eos_token": rollout.finished,
    }
    meter.add(per_response, weights)
    if rollout.has_reference:
        meter.add({"objective/kl": kl}, weights)
    if "vllm_logprobs" in rollout.rows[0].extras:
        meter.add({"vllm/logprob_gap": (vllm_logprobs(rollout) - logprobs).abs()}, rollout.mask * weights[:, None])


@torch.no_grad()
def evaluate_on(args: Args, collect: Any, policy: "Policy", rewards: Rewards, kl_coef: float, data: Dataset) -> tuple:
    meter, k = Meter(), args.num_samples
    samples: list[dict] = []
    for i in range(0, len(data), args.num_prompts):
        rollout = collect(fetch(data, range(len(data))[i : i + args.num_prompts]), 0)
        batches = frozen_batches(args, rollout.batches)  # they go to `forward` itself, so ZeRO-3 prefetches nothing
        logprobs = torch.cat([policy.forward(batch, logprobs_only=True)[0] for batch in batches])
        measure_rollout(meter, rollout, logprobs, kl_coef)
        rewards.measure(meter, rollout)
        if rewards.functions:  # a response passes if the first function gives it 1 or more
            passed = rollout.rewards[next(iter(rewards.functions))] >= 1
            solved = rollout.by_prompt(passed).amax(1)[rollout.episodes // k]
            meter.add({"pass@1": passed, f"pass@{k}": solved}, rollout.weights)
        if len(samples) < NUM_SAMPLES:
            samples += rewards.completions(rollout)[::k]
    return meter.means(), samples[:NUM_SAMPLES]


def end_update(run: "Run", step: int, learning_rate: float, meter: "Meter", rewards: Rewards, rollout: Rollout) -> None:
    args = run.args
    rewards.measure(meter, rollout)
    metrics = meter.means() | {"lr": learning_rate, "episode": step * args.batch_size}
    seconds = time.perf_counter() - meter.began
    completions = rewards.completions(rollout) if args.log_completions else []
    run.end_step(step, metrics | {"eps": args.batch_size / seconds, "seconds": seconds}, completions)


# ---- Forward passes --------------------------------------------------------------------------------------------------


class Policy(nn.Module):
    """The whole pass lies inside `forward`: outside it, DDP would not average the gradients."""

    def __init__(self, model: Model, temperature: float, width: int) -> None:
        super().__init__()
        self.model, self.temperature, self.width = model, temperature, width

    def read(self, logits: Tensor, targets: Tensor, logprobs_only: bool = False) -> Tensor:
        if logprobs_only:
            return (logits / self.temperature).log_softmax(-1).gather(1, targets[:, None]).T
        return LogprobAndEntropy.apply(logits, targets, self.temperature)

    def forward(self, rows: list[Row], logprobs_only: bool = False) -> Tensor:
        """Log-probabilities and entropies, 0 past each response's end: [2, responses, width]."""
        packed = pack(self.model, rows, self.width)
        output = (self.model.base_model if self.model.fast_head else self.model)(**packed.inputs)
        return per_response(self.model, output, packed, partial(self.read, logprobs_only=logprobs_only))


class Scorer(nn.Module):
    """A backbone with a scalar head. The offset makes the reference responses average 0."""

    def __init__(self, model: Model, width: int = 0) -> None:
        super().__init__()
        self.model, self.width = model, width

    def forward(self, rows: list[Row]) -> tuple[Tensor, Tensor]:
        """The output at each response's last token, [responses], and before each of its tokens, [responses, width]."""
        packed = pack(self.model, rows, self.width)
        packed.inputs["input_ids"].clamp_(max=self.model.config.get_text_config().vocab_size - 1)  # spare ids
        hidden = self.model.base_model(**packed.inputs).last_hidden_state.flatten(0, 1)[packed.index]
        outputs = self.model.score(hidden)[..., 0].float() - getattr(self.model.config, "reward_offset", 0.0)
        inside = torch.arange(outputs.shape[1] - 1, device=outputs.device) < packed.lengths[:, None]
        return outputs.gather(1, packed.lengths[:, None])[:, 0], outputs[:, :-1] * inside


class ActorCritic(nn.Module):
    """Two separate networks in one module, because DeepSpeed prepares only one."""

    def __init__(self, policy: Policy, critic: Scorer) -> None:
        super().__init__()
        self.policy, self.critic = policy, critic

    def forward(self, rows: list[Row], logprobs_only: bool = False) -> Tensor:
        """The policy's log-probabilities and entropies, then the values: [3, responses, response_length]."""
        from_policy = self.policy(rows, logprobs_only)
        _, values = self.critic(rows)
        return torch.stack([*from_policy, values])


class LogprobAndEntropy(torch.autograd.Function):
    """Each target's log p and the entropy, [2, tokens]. Autograd would make more tensors as large as `logits`."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)  # [tokens, vocabulary]
        entropy = -logprobs.exp().mul_(logprobs).sum(-1)
        context.save_for_backward(logprobs, targets, entropy)
        context.temperature = temperature
        return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropy])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradients: Tensor) -> tuple:
        """By the scaled logits, log p(target) has the gradient onehot − p, and the entropy H has −p·(log p + H)."""
        logprobs, targets, entropy = context.saved_tensors
        of_logprob, of_entropy = gradients[..., None] / context.temperature
        gradient = torch.addcmul(-of_logprob - of_entropy * entropy[:, None], -of_entropy, logprobs)
        return gradient.mul_(logprobs.exp()).scatter_add_(1, targets[:, None], of_logprob), None, None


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


# ---- Generation ------------------------------------------------------------------------------------------------------


class Sampler:
    """Fills in `row.responses`. Randomness is keyed by `row.extras["key"]`, so it does not depend on the layout."""

    def __init__(self, args: Args, policy: Policy, encoder: "Encoder", length: int) -> None:
        self.args, self.model, self.encoder, self.stop_ids = args, policy.model, encoder, encoder.stop_ids
        self.draws: Counter[int] = Counter()  # rollouts so far, by step
        self.llm = None
        if args.use_vllm:
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine must live here to take our weights
            os.environ["VLLM_MAX_STOP_STRINGS"] = str(max(4, len(args.stop_strings)))
            import vllm

            require(not self.model.reshaped, "--use_vllm works with no new tokens and no adapter on a tied head")
            self.gpu = PartialState().device.type == "cuda"
            with unsharded_loading():
                self.llm = vllm.LLM(
                    self.model.name_or_path,
                    revision=self.model.revision,
                    dtype=str(compute_dtype()).removeprefix("torch."),
                    max_model_len=length,
                    gpu_memory_utilization=args.vllm_gpu_memory_utilization,
                    generation_config="vllm",
                    logprobs_mode="raw_logprobs" if policy.temperature == 1 else "processed_logprobs",
                    distributed_executor_backend="external_launcher" if "RANK" in os.environ else None,
                    seed=args.seed,
                    enforce_eager=not self.gpu,
                    enable_sleep_mode=self.gpu,
                    enable_extensible_kv_cache=False,  # or training could not use the memory that sleep frees
                )

    def __call__(self, rows: list[Row]) -> None:
        args, k = self.args, self.args.num_samples
        rows = sorted(rows, key=lambda row: -len(row.prompt))
        rngs = [np.random.default_rng([args.seed, *row.extras["key"]]) for row in rows]
        places = np.array([row.extras.get("episodes", range(k)) for row in rows]) % k  # which of its prompt's k
        keyed, part = list(zip(rngs, places, strict=True)), places.shape[1]
        if self.llm:
            responses = self.from_vllm(self.llm, rows, np.array([rng.integers(2**31, size=k)[at] for rng, at in keyed]))
        else:
            # Responses in one row of the cache read their prompt once, but each meets the others' keys too.
            # Reading a key costs about as much as eight products with it.
            prompt, response = len(rows[0].prompt), args.response_length / 2
            pays = (prompt + part * response) * (8 + part) < part * (prompt + response) * (8 + 1)
            together = part if self.model.share_prompts and pays else 1
            prompts = [row.prompt for row in rows for _ in range(part // together)]
            uniforms = 1 - np.array([rng.random((k, args.response_length), np.float32)[at] for rng, at in keyed])
            uniforms = uniforms.reshape(len(prompts), together, -1)  # in (0, 1]
            size = max(1, (args.local_rollout_forward_batch_size or places.size) // together)
            responses = []
            with unsharded(self.model):
                for i in range(0, len(prompts), size):
                    some = prompts[i : i + size], tensor(uniforms[i : i + size])
                    responses += generate(self.model, *some, args.temperature, self.stop_ids, self.encoder.has_ended)
        for i, row in enumerate(rows):
            row.responses = responses[i * part : (i + 1) * part]

    def from_vllm(self, llm: Any, rows: list[Row], seeds: np.ndarray) -> list[list[int]]:
        import vllm

        args, k = self.args, seeds.shape[1]
        if self.gpu:
            torch.cuda.empty_cache()
            llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": checkpoint_weights(self.model)})
        llm.reset_prefix_cache()  # it holds keys and values of the old weights
        options = dict(temperature=args.temperature, max_tokens=args.response_length, stop_token_ids=self.stop_ids)
        options |= dict(stop=list(args.stop_strings), detokenize=bool(args.stop_strings), skip_special_tokens=False)
        options |= dict(logprobs=0, spaces_between_special_tokens=False)
        settings = [vllm.SamplingParams(seed=int(seed), **options) for seed in seeds.flat]
        prompts = [{"prompt_token_ids": row.prompt} for row in rows for _ in range(k)]
        outputs = [request.outputs[0] for request in llm.generate(prompts, settings, use_tqdm=False)]
        if self.gpu:
            llm.sleep(level=2)
        logprobs = [[top[i].logprob for i, top in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs]
        for i, row in enumerate(rows):
            padded = [p + [0.0] * (args.response_length - len(p)) for p in logprobs[i * k : (i + 1) * k]]
            row.extras = row.extras | {"vllm_logprobs": padded}
        return [list(output.token_ids) for output in outputs]


class InPlaceLayer(DynamicLayer):
    """A layer's KV cache, allocated once instead of copied at every token. An update may cover only the first rows."""

    def __init__(self, rows: int, capacity: int) -> None:
        super().__init__()
        self.rows, self.capacity, self.length = rows, capacity, 0

    def update(self: Any, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            shapes = [(self.rows, x.shape[1], self.capacity, x.shape[3]) for x in (keys, values)]
            (self.keys, self.values), self.is_initialized = map(values.new_zeros, shapes), True
        rows, start, self.length = len(keys), self.length, self.length + keys.shape[2]
        self.keys[:rows, :, start : self.length], self.values[:rows, :, start : self.length] = keys, values
        return self.keys[:rows, :, : self.length], self.values[:rows, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length


@contextmanager
def grouped_attention() -> Iterator[None]:
    """Treat the heads that share keys as further queries. Given a mask, transformers would copy the cache for each."""
    plain = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> tuple:
        rows, heads, length, size = query.shape
        if heads == key.shape[1] or attention_mask is None or attention_mask.shape[1] > 1:
            return plain(layer, query, key, value, attention_mask, **options)
        mask = attention_mask.repeat(1, 1, heads // key.shape[1], 1)
        output, _ = plain(None, query.reshape(rows, key.shape[1], -1, size), key, value, mask, **options)
        return output.transpose(1, 2).reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = plain


def prefill(model: Model, prompts: list[list[int]], spare: int) -> tuple[Callable, DynamicCache, Tensor]:
    """Run each distinct prompt once, padded on the left. Return a forward pass, its cache and the next logits."""
    distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    width = stride = len(prompts[0])
    ids = tensor([(0,) * (width - len(prompt)) + prompt for prompt in distinct])
    positions = tensor(np.array([np.arange(len(prompt) - width, len(prompt)) for prompt in distinct]))  # < 0: padding
    cache = DynamicCache(config=model.config)
    if attention_window(model):
        cache.layers = [InPlaceLayer(len(distinct), width + spare) for _ in cache.layers]
        stride = max(32, TOKENS_PER_STRIP // len(distinct))
    forward = partial(model, use_cache=True, **{cache_keyword(model): cache})
    for start in range(0, width, stride):  # in strips, leaving out the rows that are still padding
        end = min(start + stride, width)
        begun = sum(len(prompt) > width - end for prompt in distinct)
        strip, mask = (slice(begun), slice(start, end)), (positions[:begun, :end] >= 0).long()
        keep = 1 if end == width else ids[0, :0]  # the last position's logits, or an empty index
        output = forward(ids[strip], attention_mask=mask, position_ids=positions[strip].relu(), logits_to_keep=keep)
    index = tensor([distinct[tuple(prompt)] for prompt in prompts])
    if len(distinct) < len(prompts):
        cache.reorder_cache(index)
    return forward, cache, output.logits[index]


@grouped_attention()
def generate(
    model: Model, prompts: list[list[int]], uniforms: Tensor, temperature: float, stops: list[int], ended: Any = None
) -> list:
    """Sample k responses to each prompt (longest first) by inverting the CDF at `uniforms`, [prompts, k, tokens].

    A prompt has one row of the cache. Each step appends k tokens to it, and each sees only its own response.
    A response ends at one of `stops`, or once `ended(response)` holds.
    """
    (n, k, max_tokens), width = uniforms.shape, len(prompts[0])
    ended = ended or (lambda response: response[-1] in stops)
    forward, cache, logits = prefill(model, prompts, spare=k * max_tokens)
    recurrent = not any(isinstance(layer, DynamicLayer) for layer in cache.layers)  # Mamba masks only the prefill
    lengths, own = tensor([[len(prompt)] for prompt in prompts]), tensor(np.eye(k, dtype=bool))
    visible = (tensor(np.arange(width)) >= width - lengths)[:, None].expand(n, k, width)  # [live, k, keys]
    responses: list[list[list[int]]] = [[[] for _ in range(k)] for _ in prompts]
    live, recent = responses, []  # the prompts with an unfinished response, and the tokens not yet read
    for t in range(max_tokens):
        cdf = (logits.float() / temperature).softmax(-1).cumsum_(-1).expand(-1, k, -1).contiguous()
        token = torch.searchsorted(cdf, uniforms[:, :, t, None] * cdf[..., -1:])[..., 0].clamp(max=cdf.shape[-1] - 1)
        recent.append(token)  # [live, k]
        if len(recent) == 4 or t == max_tokens - 1:  # reading tokens waits for the GPU, so not at every step
            drawn, recent = torch.stack(recent, dim=2).flatten(0, 1).tolist(), []
            for response, tokens in zip(itertools.chain(*live), drawn, strict=True):
                while tokens and not (response and ended(response)):
                    response.append(tokens.pop(0))
            keep = [i for i, group in enumerate(live) if not all(map(ended, group))]
            if not keep or t == max_tokens - 1:
                break
            if len(keep) <= 0.8 * len(live):  # dropping finished rows copies the cache
                live, at = [live[i] for i in keep], tensor(keep)
                token, uniforms, lengths, visible = token[at], uniforms[at], lengths[at], visible[at]
                cache.reorder_cache(at)
        visible = torch.cat([visible, own.expand(len(live), k, k)], dim=2)
        four_d = k > 1 or model.share_prompts  # transformers would read a 2D mask back from the GPU
        mask = None if recurrent else attention_bias(visible, model.dtype) if four_d else visible[:, 0].long()
        logits = forward(token, attention_mask=mask, position_ids=(lengths + t).expand(-1, k)).logits
    return list(itertools.chain(*responses))


@contextmanager
def unsharded(model: Model) -> Iterator[None]:
    """Gather ZeRO-3's weights once and mute its hooks, which expect every process to decode equally long."""
    modules = list(model.modules()) if zero_stage() == 3 else []
    hooks = [(module._forward_pre_hooks, module._forward_hooks) for module in modules]
    with gathered(model.parameters()):
        for module in modules:
            module._forward_pre_hooks, module._forward_hooks = {}, {}
        yield
    for module, own in zip(modules, hooks, strict=True):
        module._forward_pre_hooks, module._forward_hooks = own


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


def tokenize_prompt(record: dict, encoder: Encoder, max_prompt_length: int) -> Row | str:
    rest = to_trl(record, encoder)
    if "prompt" not in rest and isinstance(messages := as_text(rest.get("messages")), list):
        rest["prompt"] = rest.pop("messages") and (messages[:-1] if messages[-1]["role"] == "assistant" else messages)
    prompt = as_text(rest.pop("prompt"))
    if isinstance(record.get("chosen") or record.get("messages"), list):  # UltraFeedback's text is a user's turn
        prompt = as_chat(prompt, "user")
    if not prompt:
        return "an empty prompt"
    prompt = with_system(prompt, rest)
    if not (ids := encoder.prompt(prompt, **template_options(rest) if isinstance(prompt, list) else {})):
        return "an empty prompt"
    note_unused(rest, remark=", except by a --reward_fn")
    extras = {"columns": record | {"prompt": prompt}}
    return Row(encoder.keep_end(ids, max_prompt_length), [], extras, truncated=len(ids) > max_prompt_length)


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


def load_prompts(args: Args, encoder: Encoder) -> tuple[Dataset, Dataset | None, int]:
    """The two splits, and the most tokens that a prompt and its response can have."""
    tokenize = partial(tokenize_prompt, encoder=encoder, max_prompt_length=args.max_prompt_length)
    train_data, eval_data = load_splits(args, encoder, tokenize)
    length = longest(train_data, eval_data) + args.response_length
    too_long = f"the longest prompt and its response need {length} tokens, but the context holds {encoder.context}"
    require(length <= encoder.context, f"{too_long}: lower --response_length or --max_prompt_length")
    return train_data, eval_data, length


def fetch(data: Dataset, indices: Iterable[int]) -> list[Row]:
    rows = data.__getitems__([int(i) for i in indices])
    return [Row(**{f.name: row[f.name] for f in fields(Row)} | {"extras": json.loads(row["extras"])}) for row in rows]


@lru_cache(maxsize=2)
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def prompts_at(args: Args, data: Dataset, step: int) -> list[Row]:
    """The prompts of an update depend on the seed and the step alone, and wrap around the data."""
    places = [divmod(i, len(data)) for i in range((step - 1) * args.num_prompts, step * args.num_prompts)]
    return fetch(data, [shuffled(len(data), args.seed, epoch)[i] for epoch, i in places])


def deal(rows: list[Row], size: int, total: int = 0) -> list[list[Row]]:
    """Sort a global batch by length, cut it into micro-batches of `size` and return this process's share.

    Rows of weight 0 fill it up to `total` and to whole rounds, so that all processes make the same calls.
    """
    state, rows = PartialState(), sorted(rows, key=len, reverse=True)
    stride = size * state.num_processes
    rows += [replace(rows[-1], weight=0.0) for _ in range(max(total - len(rows), -len(rows) % stride))]
    return [rows[i : i + size] for i in range(size * state.process_index, len(rows), stride)]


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


def load_reference(args: Args, encoder: Encoder, policy: Policy) -> Callable[..., Tensor]:
    """The policy as it was at step 0."""
    if args.lora_r:
        return adapters_off(policy)(policy.forward)
    model = load_policy(args, encoder, args.model_name_or_path, train=False)
    model.fast_head, model.share_prompts = policy.model.fast_head, policy.model.share_prompts
    return freeze(Policy(model, policy.temperature, policy.width))


def load_critic(args: Args, rewards: "Rewards") -> Scorer:
    """A copy of the reward model if that reads the policy's ids; otherwise the policy's backbone with a new head."""
    if args.reward_model_path and rewards.model and rewards.model.reads_ids:
        say("critic: starts from the reward model")
        model = load_model(args, AutoModelForSequenceClassification, args.reward_model_path, train=True)
    else:
        say("critic: starts from the policy")
        model = load_model(args, AutoModelForCausalLM, args.model_name_or_path, train=True)
        model.score = nn.Linear(model.get_output_embeddings().in_features, 1, dtype=model.dtype)
        nn.init.zeros_(model.score.weight)
        nn.init.zeros_(model.score.bias)
        model.set_output_embeddings(None)
    return Scorer(make_trainable(args, model), args.response_length)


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


def checkpoint_weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The merged weights and the buffers, a layer at a time, named and shaped as in the model's files."""
    weights = itertools.chain(merged_weights(model), saved_buffers(model).items())
    for _, layer in itertools.groupby(weights, key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        yield from revert_weight_conversion(model, dict(layer)).items()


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


def check_rollout_flags(args: Args) -> None:
    flags = vars(args)
    require(args.reward_model_path or args.reward_fn, "give --reward_model_path, --reward_fn or both")
    rules = (args.missing_eos_score, args.missing_eos_penalty)
    require(None in rules, "give --missing_eos_score or --missing_eos_penalty, not both")
    require(all(args.stop_strings), "--stop_strings has an empty string")
    require(not (args.use_vllm and args.load_in_4bit), "--use_vllm does not work with --load_in_4bit")
    capped = flags.get("vllm_importance_sampling_cap")
    require(args.use_vllm or not capped, "--vllm_importance_sampling_cap needs --use_vllm")
    require(not (flags.get("reference_free") and flags["kl_coef"]), "--reference_free needs --kl_coef 0")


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

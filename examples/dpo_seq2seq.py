# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "transformers>=5.25", "accelerate>=1.16", "datasets>=5.2", "peft>=0.22", "tyro>=1.0.17",
#     "wandb>=0.32", "sentencepiece",
# ]
# ///
"""DPO (arXiv 2305.18290) for encoder-decoder models: the sigmoid loss, with LoRA, evaluation and checkpoints.

accelerate launch --mixed_precision bf16 examples/dpo_seq2seq.py --model_name_or_path MODEL --dataset_name DATA
"""

import glob
import hashlib
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import datasets
import numpy as np
import torch
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.utils import extract_model_from_parallel, gather_object, parse_flag_from_env, reduce
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedConfig
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils.versions import require_version


@dataclass
class Args:
    model_name_or_path: str  # the policy to start from, usually the SFT model; the reference is a frozen copy
    dataset_name: str  # hub id or folder, with a train split and the columns prompt, chosen and rejected
    dataset_eval_split: str | None = None  # a held-out split, evaluated after the last update
    output_dir: Path = Path("runs/dpo_seq2seq")  # where the model and metrics.jsonl go
    max_prompt_length: int | None = None  # a prompt over this, or over the model's context, loses its start
    max_length: int | None = None  # tokens in a prompt and one response; a longer response loses its end
    num_train_epochs: float = 1.0  # passes over the data
    max_steps: int | None = None  # the number of updates; overrides --num_train_epochs
    beta: float = 0.05  # β: higher keeps the policy nearer the reference
    per_device_train_batch_size: int = 1  # pairs in one forward pass
    gradient_accumulation_steps: int = 8  # forward passes of each process in an optimizer step
    learning_rate: float = 3e-6  # falls to 0 along a cosine
    weight_decay: float = 0.01  # AdamW's weight decay
    adam_epsilon: float = 1e-5  # AdamW's epsilon
    max_grad_norm: float = 0.0  # clip the gradient to this norm; 0 does not clip
    seed: int = 1  # fixes the data order and the new adapters
    lora_r: int = 0  # rank of LoRA adapters on all linear layers, merged in at the end; 0 trains all weights
    gradient_checkpointing: bool = False  # recompute each layer in the backward pass, to save memory
    save_steps: int = 0  # updates between checkpoints, beside one every few minutes; if given, the last one stays
    resume: bool = False  # continue from the checkpoint in --output_dir, or start afresh if there is none
    world_size: int | None = None  # refuse a launch with another number of processes
    report_to: Literal["none", "wandb"] = "none"  # also log to wandb, in the project that WANDB_PROJECT names
    run_name: str | None = None  # the run's name on wandb, if not the output folder's

    # Set at start-up
    num_micro_batches: int = field(init=False)  # of all processes in an update
    batch_size: int = field(init=False)  # pairs of all processes in an update
    updates_per_epoch: int = field(init=False)
    num_updates: int = field(init=False)

    def derive_sizes(self, world_size: int, num_rows: int) -> None:
        self.num_micro_batches = self.gradient_accumulation_steps * world_size
        self.batch_size = self.per_device_train_batch_size * self.num_micro_batches
        self.updates_per_epoch = math.ceil(num_rows / self.batch_size)
        self.num_updates = self.max_steps or math.ceil(self.num_train_epochs * self.updates_per_epoch)

    def __post_init__(self) -> None:
        sizes = ["max_prompt_length", "max_length", "per_device_train_batch_size", "gradient_accumulation_steps"]
        for name in ["num_train_epochs", "max_steps", "beta", *sizes]:
            require(getattr(self, name) is None or 0 < getattr(self, name) < math.inf, f"--{name} must be above 0")
        for name in ["learning_rate", "weight_decay", "adam_epsilon", "max_grad_norm", "seed", "lora_r", "save_steps"]:
            require(0 <= getattr(self, name) < math.inf, f"--{name} must be 0 or more")
        if self.max_length:
            leaves_room = self.max_prompt_length and self.max_prompt_length < self.max_length
            require(leaves_room, "--max_length needs a --max_prompt_length between 0 and it")


# ---- The algorithm ---------------------------------------------------------------------------------------------------


def answer_logps(model: Model, ids: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    """log π of the chosen and of the rejected answer: [pairs, 2]. The encoder runs once for both."""
    encoded = extract_model_from_parallel(model).get_encoder()(input_ids=ids, attention_mask=mask)
    encoded.last_hidden_state = encoded.last_hidden_state.repeat_interleave(2, 0)  # [2·pairs, prompt length, hidden]
    # The model makes the decoder's inputs from the labels, so position t predicts label t.
    output = model(encoder_outputs=encoded, attention_mask=mask.repeat_interleave(2, 0), labels=labels, use_cache=False)
    logprobs = output.logits.float().log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    return (logprobs * (labels >= 0)).sum(1).view(-1, 2)


def main(args: Args) -> None:
    accelerator = start(args)
    config = load_config(args.model_name_or_path)
    require(config.is_encoder_decoder, "--model_name_or_path is no encoder-decoder: use dpo.py")
    context = getattr(config, "max_position_embeddings", None) or sys.maxsize  # T5 has no limit
    with blame(f"--model_name_or_path {args.model_name_or_path}"):
        tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    data = load_pairs(args, context, "train")
    held_out = load_pairs(args, context, args.dataset_eval_split) if args.dataset_eval_split else None
    args.derive_sizes(accelerator.num_processes, len(data))

    with blame(f"--model_name_or_path {args.model_name_or_path}"):
        policy = AutoModelForSeq2SeqLM.from_pretrained(args.model_name_or_path, dtype=torch.float32)
    for layer in policy.modules():
        if "Sinusoidal" in type(layer).__name__:  # loading thaws these fixed positions, and Marian would not save them
            layer.requires_grad_(False)
    run = Run(args, policy, data)
    policy, reference = policy_and_reference(args, policy)
    reference = accelerator.prepare_model(reference, evaluation_mode=True)
    optimizer = torch.optim.AdamW(policy.parameters(), eps=args.adam_epsilon, weight_decay=args.weight_decay)
    model, optimizer = accelerator.prepare(policy, optimizer)

    def summed_loss(batch: list[dict], weights: Tensor, sums: dict[str, Tensor]) -> Tensor:
        """The loss of a micro-batch, summed over its pairs. Its metrics are added to `sums`."""
        ids, mask, labels = collate(batch, tokenizer.pad_token_id, accelerator.device)
        with accelerator.autocast():  # accelerate wraps the whole model's forward, but not the encoder's
            ref_logps = answer_logps(reference, ids, mask, labels)
            logps = answer_logps(model, ids, mask, labels)
        chosen, rejected = args.beta * (logps - ref_logps).T  # the implicit rewards: [pairs] each
        losses = -F.logsigmoid(chosen - rejected)

        metrics = {"loss": losses, "rewards/margins": chosen - rejected, "rewards/accuracies": chosen > rejected}
        lengths = (labels >= 0).sum(1).view(-1, 2)  # the accuracy to beat is that of preferring the longer answer
        metrics["length_baseline"] = ((lengths[:, 0] - lengths[:, 1]).sign() + 1) / 2
        for name, values in metrics.items():
            sums[name] = sums.get(name, 0) + (values.detach() * weights).sum()
        return (losses * weights).sum()

    run.begin(accelerator, policy, optimizer)
    for step in progress(range(run.step + 1, args.num_updates + 1)):
        done = (step - 1) / args.num_updates
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 + math.cos(math.pi * done)) / 2
        rows = batch_at(args, data, step)
        sums: dict[str, Tensor] = {}
        for batch, weights in micro_batches(args, rows):
            with accelerator.accumulate(model):
                loss = summed_loss(batch, weights, sums) / len(rows)
                accelerator.backward(loss * args.num_micro_batches)  # it averages them, and we want the sum
        norm = accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
        if accelerator.scaler is None:  # in fp16, an overflow only skips the step
            require_finite(norm.item(), "gradient", step)
        optimizer.step()
        optimizer.zero_grad()
        run.step = step
        run.log("train", sums, len(rows))
        run.save_if_due()

    run.save_model(tokenizer)
    if held_out:
        sums = {}
        for batch, weights in micro_batches(args, held_out):
            with torch.no_grad():
                summed_loss(batch, weights, sums)
            run.stop_if_asked()
        run.log("eval", sums, len(held_out))
    if accelerator.is_main_process and not args.save_steps:
        run.checkpoint.unlink()
    [model] = accelerator.free_memory(model)  # a DDP wrapper that outlives gloo's process group can hang the exit
    accelerator.end_training()


# ---- Data ------------------------------------------------------------------------------------------------------------


def load_pairs(args: Args, context: int, split: str) -> Dataset:
    keep_end = AutoTokenizer.from_pretrained(args.model_name_or_path, truncation_side="left")
    keep_start = AutoTokenizer.from_pretrained(args.model_name_or_path, truncation_side="right")
    max_prompt_length = min(args.max_prompt_length or context, context)
    max_length = args.max_length
    special = keep_start.all_special_tokens

    def tokenize(row: dict, number: int) -> dict:
        prompt = row["prompt"] or ""
        answers = [(row[side] or "").removesuffix(keep_start.eos_token or "") for side in ("chosen", "rejected")]
        require_short([prompt, *answers], f"{split} row {number}")
        holds_chat = any(is_chat(text) for text in [prompt, *answers])
        require(not holds_chat, f"{split} row {number} holds a chat: --dataset_name needs plain text")
        prompt_ids = keep_end.encode(prompt, truncation=True, max_length=max_prompt_length)
        room = min(max_length - len(prompt_ids), context) if max_length else context
        answer_ids = [encode_answer(keep_start, text, room) for text in answers]
        note = "usable"
        if not prompt or not all(text.strip() for text in answers) or answer_ids[0] == answer_ids[1]:
            note = "skipped for lack of a prompt and two different answers"
        elif any(token in text for token in special for text in answers):  # T5's tokenizer cannot read it as text
            note = "skipped for a special token's name in an answer"
        checksum = zlib.crc32(json.dumps([prompt_ids, answer_ids]).encode())
        return {"prompt_ids": prompt_ids, "answer_ids": answer_ids, "note": note, "checksum": checksum}

    columns = ["prompt", "chosen", "rejected"]
    data = load_split(args.dataset_name, split, columns)
    for column in columns:
        is_text = data.features.get(column) in (datasets.Value("string"), datasets.Value("large_string"))
        require(is_text, f"--dataset_name needs plain text in {columns}")
    return usable_rows(data.map(tokenize, with_indices=True, remove_columns=data.column_names), split)


def is_chat(text: str) -> bool:
    """Whether it is a list of messages that was stored as text. Other JSON is text like any other."""
    opens_as_one = re.match(r"""\s*\[\s*\{\s*['"](role|content|from)['"]""", text)
    return bool(opens_as_one and re.search(r"""['"](role|value)['"]\s*:""", text))


def encode_answer(tokenizer: Tokenizer, text: str, room: int) -> list[int]:
    """The text as the tokenizer writes a target, with its start or language token, and one EOS."""
    ids = tokenizer(text_target=text, truncation=True, max_length=room).input_ids
    if tokenizer.eos_token_id is None or tokenizer.eos_token_id in ids:
        return ids
    return [*ids, tokenizer.eos_token_id][:room]


def collate(rows: list[dict], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The prompts and their mask, [pairs, prompt length], and two answers a pair, [2·pairs, answer length]."""
    prompts = [torch.tensor(row["prompt_ids"], device=device) for row in rows]
    answers = [torch.tensor(answer, device=device) for row in rows for answer in row["answer_ids"]]
    ids = pad_sequence(prompts, batch_first=True, padding_value=pad_id)
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True)
    return ids, mask, pad_sequence(answers, batch_first=True, padding_value=-100)


def load_split(name: str, split: str, columns: list[str]) -> Dataset:
    """A split of a hub id or a folder, with no other column that may change what a row means."""
    require(not Path(name).is_file(), "--dataset_name needs a hub id or a folder, with files such as train.parquet")
    with blame(f"--dataset_name {name}"):
        builder = datasets.load_dataset_builder(name)
    options: dict = {}
    if builder.name == "csv":  # cells such as 007 and NA stay as they were typed
        options = {"converters": dict.fromkeys(columns, str), "na_filter": False}
    if Path(name).is_dir():
        files = builder.config.data_files or {}
        names = [Path(file).name for file in files.get(split, [])]
        require(are_shards(names), f"the {split} split could be any of {names}: keep one in the folder")
        options["cache_dir"] = cache_folder(file for each in files.values() for file in each)
    with blame(f"--dataset_name {name}"):
        data = datasets.load_dataset(name, **options).get(split)
    require(data, f"--dataset_name has no {split} split")
    unread = set(data.column_names) - set(columns)
    doubtful = sorted(unread & {"system", "input", "history", "label", "functions", "tools", "image", "images"})
    require(not doubtful, f"{doubtful} may hold a part of the question or the label: join it to the prompt or drop it")
    say(f"{split}: not read: {sorted(unread)}")
    return data


def are_shards(files: list[str]) -> bool:
    """Whether the names differ only in one number, which counts up."""
    names = {re.sub(r"(-of-\d+).*", r"\1", file) for file in files}  # the hub's may end in a hash
    if len(names) < 2:
        return True
    if len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return False
    numbers = np.array([re.findall(r"\d+", name) for name in names], dtype=float)  # [files, numbers in a name]
    spreads = np.ptp(numbers, axis=0)
    return spreads.max() == spreads.sum() == len(names) - 1


def cache_folder(files: Iterable[str]) -> str:
    """`datasets` knows a file by its name and its date. In this folder, its cache goes by content."""
    digest = hashlib.sha256()
    for path in files:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return os.path.join(datasets.config.HF_DATASETS_CACHE, digest.hexdigest()[:16])


def require_short(texts: list[str], row_name: str) -> None:
    """A tokenizer would take minutes and gigabytes over such a row."""
    require(sum(len(text) for text in texts) <= 10_000_000, f"{row_name} has over 10,000,000 characters: take it out")


def usable_rows(data: Dataset, split: str) -> Dataset:
    """Each row's `note` says that it is usable, or why it is skipped."""
    notes = data["note"][:]
    counts = ", ".join(f"{count} {note}" for note, count in Counter(notes).items())
    require("usable" in notes, f"the {split} split has no usable row: {counts}")
    say(f"{split}: {counts}")
    return data.select([i for i, note in enumerate(notes) if note == "usable"])


def batch_at(args: Args, data: Dataset, step: int) -> list[dict]:
    """The global batch of an update. The last one of an epoch may be short."""
    epoch, batch = divmod(step - 1, args.updates_per_epoch)
    order = np.random.default_rng([args.seed, epoch]).permutation(len(data)).tolist()
    return [data[i] for i in order[batch * args.batch_size : (batch + 1) * args.batch_size]]


def micro_batches(args: Args, rows: list[dict] | Dataset) -> Iterator[tuple[list[dict], Tensor]]:
    """This process's rows and their weights. Repeats of weight 0 fill a short batch, so that no process idles."""
    state = PartialState()
    size = math.ceil(len(rows) / args.batch_size) * args.batch_size  # a held-out split is many batches
    ours = torch.arange(state.process_index, size, state.num_processes)
    for places in ours.split(args.per_device_train_batch_size):
        weights = places < len(rows)
        yield [rows[i % len(rows)] for i in places.tolist()], weights.to(state.device)


# ---- Models and engines ----------------------------------------------------------------------------------------------


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"error: {problem}")


def require_finite(value: float, name: str, step: int) -> None:
    advice = "start a new run in another --output_dir, with a lower --learning_rate"
    require(math.isfinite(value), f"non-finite {name} at step {step}: {advice}")


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """For a library's call on the user's input: its exception becomes one line that names the flag or the row."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:900]
        raise SystemExit(f"error: {culprit}: {cause}") from None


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


def progress(steps: range) -> Iterable[int]:
    """A bar with the time left, on a terminal."""
    is_shown = PartialState().is_main_process and sys.stdout.isatty()
    return tqdm(steps, "training", file=sys.stdout, leave=False, disable=not is_shown)


def start(args: Args) -> Accelerator:
    """Refuse what cannot work, then join the other processes."""
    for requirement in ("torch>=2.11", "transformers>=5.25", "accelerate>=1.16", "datasets>=5.2"):
        with blame(f'pip install "{requirement}"'):
            require_version(requirement)
    wants_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if glob.glob("/dev/nvidia[0-9]*") and not wants_cpu:
        advice = "install a build that suits its driver, or set ACCELERATE_USE_CPU=true"
        require(torch.cuda.is_available(), f"torch {torch.__version__} cannot use this machine's GPU: {advice}")

    found = {path.name for path in args.output_dir.glob("*")}
    in_use = f"--output_dir {args.output_dir} is in use"
    if "checkpoint.pt" in found:
        require(args.resume, f"{in_use}: pick another, or --resume")
    elif found <= {"metrics.jsonl", "earlier.jsonl", "earlier", "saving.pt", Path(__file__).name}:
        require(args.resume or not found, f"{in_use}: pick another, or --resume")
    else:
        raise SystemExit(f"error: {in_use}, and has no checkpoint to resume from: pick another")

    tracker = "wandb" if args.report_to == "wandb" else None
    accelerator = Accelerator(gradient_accumulation_steps=args.gradient_accumulation_steps, log_with=tracker)
    accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True)  # a batch may skip some layers
    require(accelerator.distributed_type not in ("DEEPSPEED", "FSDP"), "DDP only: launch without DeepSpeed and FSDP")
    require(args.world_size in (None, accelerator.num_processes), f"--world_size {args.world_size} was not launched")
    with blame("--report_to wandb"):  # it takes the project from WANDB_PROJECT
        accelerator.init_trackers(None, vars(args), {"wandb": {"name": args.run_name or args.output_dir.name}})
    return accelerator


def load_config(name: str) -> PreTrainedConfig:
    with blame(f"--model_name_or_path {name}"):
        if transformers.utils.find_adapter_config_file(name):
            beside = Path(__file__).parent.parent / "tools/merge_adapter.py"
            tool = [str(beside)] if beside.exists() else ["-m", "onefile_rlhf.tools.merge_adapter"]
            raise SystemExit(f"error: {name} is an adapter: run `{shlex.join(['python', *tool, name])}`")
        config = AutoConfig.from_pretrained(name)
    require(not hasattr(config, "quantization_config"), f"{name} is quantized: give its original")
    return config


def policy_and_reference(args: Args, policy: Model) -> tuple[Model, Model]:
    """The model that trains, with its adapters, and a frozen copy. Dropout stays off: nothing calls `.train()`."""
    if args.lora_r:
        import peft

        torch.manual_seed(args.seed)
        policy = peft.get_peft_model(policy, peft.LoraConfig(r=args.lora_r, lora_alpha=32, target_modules="all-linear"))
    frozen = {id(weight): weight for weight in policy.parameters() if not weight.requires_grad}
    reference = deepcopy(policy, memo=frozen).requires_grad_(False)  # frozen weights are shared, not copied
    for layer in policy.modules():  # transformers' own switch needs train mode
        if args.gradient_checkpointing and isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return policy, reference


# ---- Logs and checkpoints --------------------------------------------------------------------------------------------


MAY_CHANGE = """
    output_dir dataset_eval_split per_device_train_batch_size gradient_accumulation_steps num_micro_batches world_size
    gradient_checkpointing save_steps resume report_to run_name
""".split()  # on --resume: these settings do not alter a run, or are compared through the batch size


class Run:
    """The output folder. Its checkpoint holds the step, metrics, settings, trained weights and Adam's moments."""

    def __init__(self, args: Args, model: Model, data: Dataset) -> None:
        """`model` is the one to start from: a resume needs the same reference."""
        self.args = args
        self.checkpoint = args.output_dir / "checkpoint.pt"
        self.metrics = args.output_dir / "metrics.jsonl"
        self.step = 0  # the last finished update
        self.signal = 0  # the first that came
        self.signal_at = math.inf
        settings = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE}
        sample = torch.cat([weight.detach().flatten()[::997] for weight in model.parameters()])
        settings["model_fingerprint"] = zlib.crc32(sample.numpy().tobytes())
        settings["data_fingerprint"] = zlib.crc32(np.array(data["checksum"][:]).tobytes())
        self.settings = json.loads(json.dumps(settings, default=str))

    def begin(self, accelerator: Accelerator, policy: Model, optimizer: torch.optim.Optimizer) -> None:
        """Go on from the checkpoint, if there is one."""
        self.accelerator = accelerator
        self.policy = policy
        self.optimizer = optimizer
        self.registered = list(accelerator._custom_objects)  # by accelerator.register_for_checkpointing
        device = accelerator.device
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        say(f"{self.args.num_updates} updates of {self.args.batch_size} on {accelerator.num_processes} × {device_name}")
        lines = ""
        if self.checkpoint.exists():
            with blame(f"--resume: {self.checkpoint} is damaged"):
                state = torch.load(self.checkpoint, map_location="cpu")
            self.step, lines, settings, trained, moments, *others = state
            self.check_resume(dict(settings))
            policy.load_state_dict(trained, strict=False)
            optimizer.load_state_dict(moments)
            for owner, other in zip(self.registered, others, strict=True):
                owner.load_state_dict(other)
        accelerator.wait_for_everyone()  # all have read the folder before it changes
        if accelerator.is_main_process:
            self.rewind_files(lines)

        self.saved_step = self.step
        self.save_at = time.monotonic() + 60
        transformers.logging.disable_progress_bar()  # it would end a save if the terminal is gone
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # which nohup has set
                signal.signal(number, self.on_signal)

    def check_resume(self, old: dict) -> None:
        """Stop on what would alter the run, and on an edit that no update would follow."""
        old.setdefault("data_fingerprint", self.settings["data_fingerprint"])  # the first checkpoints had none
        changes = {}
        for name, value in self.settings.items():
            if name not in old:
                changes[name] = "no such flag"
            elif old[name] != value:
                changes[name] = old[name]
        require(not changes, f"--resume: the run began with {changes}: give those, or pick another --output_dir")
        script = Path(__file__)
        kept = self.args.output_dir / script.name
        if kept.exists() and kept.read_bytes() != script.read_bytes():
            problem = f"{self.args.output_dir} was trained before {script.name} changed: pick another --output_dir"
            require(self.step < self.args.num_updates, problem)
            say(f"{script.name} has changed. The run goes on as edited, and keeps the old text in earlier/.")

    def rewind_files(self, lines: str) -> None:
        """Copy the script, and put the metrics back as they were at the checkpoint. Nothing old is lost."""
        folder = self.args.output_dir
        with blame(f"--output_dir {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        later = self.metrics.read_text().removeprefix(lines) if self.metrics.exists() else ""
        if later:
            with open(folder / "earlier.jsonl", "a") as file:
                file.write(later)
        self.metrics.write_text(lines)
        code = Path(__file__).read_bytes()
        kept = folder / Path(__file__).name
        if kept.exists() and kept.read_bytes() != code:
            os.renames(kept, folder / f"earlier/{zlib.crc32(kept.read_bytes()):08x}-{kept.name}")
        kept.write_bytes(code)

    def log(self, split: str, sums: dict[str, Tensor], num_pairs: int) -> None:
        """`sums` are over this process's pairs, and `num_pairs` counts those of all."""
        means = {name: reduce(total / num_pairs, "sum").item() for name, total in sums.items()}
        require_finite(means["loss"], f"{split} loss", self.step)
        shown = ", ".join(f"{name} {value:.4g}" for name, value in means.items())
        say(f"step {self.step}/{self.args.num_updates} {split}: {shown}")
        line: dict = {"step": self.step}
        for name, value in means.items():
            line[f"{split}/{name}"] = value if math.isfinite(value) else None
        self.accelerator.log(line, step=self.step)
        if self.accelerator.is_main_process:
            with open(self.metrics, "a") as file:
                print(json.dumps(line), file=file)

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
        """If any process has met a signal, all save and stop."""
        if any(gather_object([self.signal])):
            self.save_checkpoint()
            raise SystemExit(f"error: stopped by a signal: --resume goes on from step {self.step}")

    def save_if_due(self) -> None:
        """After an update. However the run dies, it loses only what came after the last timed checkpoint."""
        is_late = len(self.accelerator._custom_objects) > len(self.registered)
        require(not is_late, "call register_for_checkpointing before run.begin, or a resume cannot restore that state")
        is_overdue = any(gather_object([time.monotonic() >= self.save_at]))
        is_asked_for = self.args.save_steps and self.step % self.args.save_steps == 0
        if is_overdue or is_asked_for or self.step == self.args.num_updates:
            self.save_checkpoint()
        self.stop_if_asked()

    def save_checkpoint(self) -> None:
        """Write under another name and rename, so that a checkpoint is whole or absent."""
        if self.saved_step == self.step:
            return
        began = time.monotonic()
        if self.accelerator.is_main_process:
            trained = {name: weight for name, weight in self.policy.named_parameters() if weight.requires_grad}
            others = [owner.state_dict() for owner in self.registered]
            state = (self.step, self.metrics.read_text(), self.settings, trained, self.optimizer.state_dict(), *others)
            scratch = self.args.output_dir / "saving.pt"
            with blame(f"saving {self.checkpoint} (is the disk full?)"):
                torch.save(state, scratch)
            scratch.replace(self.checkpoint)
        self.accelerator.wait_for_everyone()
        self.saved_step = self.step
        pause = np.clip(50 * (time.monotonic() - began), 60, 15 * 60)  # in seconds, so that saving costs about 2%
        self.save_at = time.monotonic() + pause

    def save_model(self, processor: transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin) -> None:
        """A plain model, with its tokenizer. Adapters are merged in only meanwhile: the reference shares their base."""
        if self.accelerator.is_main_process:
            model = self.policy
            if self.args.lora_r:
                self.policy.merge_adapter()
                model = self.policy.get_base_model()
            weights = {}
            for name, weight in model.state_dict().items():
                if "lora_" not in name:
                    weights[name.replace(".base_layer", "")] = weight
            with blame(f"saving the model in {self.args.output_dir} (is the disk full?)"):
                model.save_pretrained(self.args.output_dir, state_dict=weights)
                processor.save_pretrained(self.args.output_dir)
            if self.args.lora_r:
                self.policy.unmerge_adapter()
        say(f"saved the model in {self.args.output_dir}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

"""Direct Preference Optimization (Rafailov et al. 2023, arXiv 2305.18290).

    a, b = log π(y) − log π_ref(y) of the chosen and of the rejected answer, summed over its tokens
    loss = mean over pairs of −log σ(β(a − b))

`dpo_loss` holds the variants. Defaults: Huang et al., arXiv 2403.17031.
The default batch is for eight GPUs: on N, multiply --gradient_accumulation_steps by 8/N. Processes, precision and
DeepSpeed are flags of `accelerate launch`. To change the method, search the script for "---- The algorithm".

    accelerate launch dpo.py --model_name_or_path runs/sft --dataset_name trl-lib/tldr-preference
"""

import csv
import gc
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import accelerate
import datasets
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
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

Model = Any  # a transformers model, or an engine's wrapper around one
Text = str | list[dict]  # plain text, or chat messages
MAX_ROW_CHARACTERS = 1_000_000
LOGITS_PER_CHUNK = 2**27 if torch.cuda.is_available() else 2**24
NUM_SAMPLES = 8  # generations logged at each evaluation


# ---- Arguments -------------------------------------------------------------------------------------------------------


@dataclass
class Args:
    model_name_or_path: str
    """hub id or folder of the policy to start from, usually the SFT model"""
    dataset_name: str
    """hub id, folder or file (jsonl, json, csv, tsv, parquet) with (prompt +) chosen + rejected"""
    output_dir: Path = Path("runs/dpo")
    """where the model, metrics and checkpoints go"""
    model_revision: str | None = None
    """the model's branch, tag or commit on the hub"""
    dataset_config: str | None = None
    """the dataset's configuration on the hub"""
    dataset_train_split: str = "train"
    """the split to train on; a single file is used whole"""
    eval_dataset_name: str | None = None
    """evaluation data, if it is not a split of --dataset_name"""
    dataset_eval_split: str | None = None
    """the split to evaluate on ("validation" for --eval_dataset_name); with neither flag, no evaluation"""
    max_eval_samples: int | None = None
    """evaluate on the first rows only"""
    max_prompt_length: int = 512
    """a longer prompt loses its start"""
    max_length: int = 638
    """tokens in a prompt and one response; the prompt is shortened first"""
    num_train_epochs: float = 1.0
    """passes over the data"""
    max_steps: int | None = None
    """the number of updates; overrides --num_train_epochs"""

    # The algorithm
    beta: float = 0.05
    """β: higher keeps the policy nearer the reference"""
    loss_type: Literal["sigmoid", "robust", "hinge", "ipo", "sigmoid_norm"] = "sigmoid"
    """sigmoid is DPO, robust is for noisy labels, hinge is SLiC; ipo and sigmoid_norm use means over tokens"""
    label_smoothing: float = 0.0
    """ε, the share of labels taken to be wrong (sigmoid, robust and sigmoid_norm)"""
    rpo_alpha: float = 0.0
    """weight of the chosen answers' mean token loss (RPO, arXiv 2404.19733)"""
    use_weighting: bool = False
    """weight each pair by how likely the policy is to write it (WPO, arXiv 2406.11827)"""
    router_aux_loss_coef: float = 0.0
    """weight of a mixture of experts' balancing loss, which depends on the micro-batches"""
    reference_free: bool = False
    """take log π_ref to be 0"""
    ref_model_name_or_path: str | None = None
    """the reference, if not the columns ref_chosen_logps and ref_rejected_logps or else the policy at step 0"""
    precompute_ref_log_probs: bool = False
    """run the reference once before training, and then free its memory"""

    # Optimization
    per_device_train_batch_size: int = 1
    """pairs in one forward pass"""
    gradient_accumulation_steps: int = 8
    """an optimizer step takes --per_device_train_batch_size × this × the number of processes"""
    learning_rate: float = 3e-6
    """AdamW's peak learning rate"""
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "cosine"
    """the learning rate's course after the warm-up"""
    warmup_steps: int = 0
    """updates in which the learning rate rises from 0"""
    weight_decay: float = 0.01
    """AdamW's weight decay, on all weights"""
    adam_epsilon: float = 1e-5
    """AdamW's epsilon"""
    max_grad_norm: float = 0.0
    """clip the gradient to this norm; 0 does not clip"""
    seed: int = 1
    """fixes the data order, new weights and samples"""
    gradient_checkpointing: bool = False
    """recompute each layer in the backward pass, to save memory"""
    lora_r: int = 0
    """rank of LoRA adapters on all linear layers; 0 trains all weights"""
    lora_alpha: int = 32
    """adapters are scaled by lora_alpha / lora_r"""
    load_in_4bit: bool = False
    """hold frozen weights in NF4 (QLoRA); needs --lora_r"""

    # Logging and checkpoints
    eval_steps: int = 0
    """updates between evaluations; 0 evaluates at the start and the end only"""
    save_steps: int = 0
    """updates between checkpoints; 0 writes none"""
    save_total_limit: int = 2
    """how many checkpoints to keep; 0 keeps all"""
    resume: bool = False
    """continue from the newest checkpoint in --output_dir, or start afresh if there is none"""
    report_to: Literal["none", "wandb"] = "none"
    """also log to wandb, in the project that WANDB_PROJECT names"""
    run_name: str | None = None
    """the run's name on wandb, if not the output folder's"""
    push_to_hub: bool = False
    """upload the final model to a private repository on the hub"""
    hub_model_id: str | None = None
    """that repository's name, if not the output folder's"""
    world_size: int | None = None
    """refuse a launch with another number of processes"""

    # Derived sizes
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


POSITIVE = """per_device_train_batch_size gradient_accumulation_steps max_prompt_length max_eval_samples
    max_length num_train_epochs max_steps beta""".split()


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Turn a library's exception into one line that names the flag or file behind it."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        fix = ": save it as UTF-8 text" if isinstance(cause, UnicodeDecodeError) else ""
        sys.exit(f"error: {culprit}: {' '.join(str(cause or error).split())[:500] or repr(error)}{fix}")


def say(message: str) -> None:
    if PartialState().is_main_process:
        tqdm.write(message, file=sys.stderr if message.startswith("warning") else sys.stdout)


def start(args: Args) -> Accelerator:
    """Refuse what cannot work, then join the other processes."""
    for name, value in vars(args).items():
        if isinstance(value, int | float) and not name.startswith("missing_eos"):
            require(0 <= value < math.inf, f"--{name} must be finite and not negative, but is {value}")
            require(value or name not in POSITIVE, f"--{name} must be above 0")
    require(args.lora_r or not args.load_in_4bit, "--load_in_4bit trains adapters only: add --lora_r")
    require(os.getenv("ACCELERATE_USE_FSDP") != "true", "FSDP is not supported: launch with DDP or DeepSpeed")
    extras: dict = {"peft": args.lora_r, "bitsandbytes": args.load_in_4bit, "wandb": args.report_to == "wandb"}
    extras |= {"vllm": vars(args).get("use_vllm"), "deepspeed": os.getenv("ACCELERATE_USE_DEEPSPEED") == "true"}
    for package, wanted in extras.items():
        require(not wanted or importlib.util.find_spec(package), f"this run needs {package}: pip install {package}")
    used = any(not path.name.endswith(".partial") for path in args.output_dir.glob("*")) or args.output_dir.is_file()
    resumable = args.resume and (args.output_dir / "args.json").exists()
    require(resumable or not used, f"--output_dir {args.output_dir} is in use: pick another, or --resume its run")

    torch.backends.cuda.enable_cudnn_sdp(False)  # with a mask its gradient can be NaN (pytorch/pytorch#196678)
    os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(args.gradient_accumulation_steps)  # our flag rules
    accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=2))])
    processes = accelerator.num_processes
    require(args.world_size in (None, processes), f"--world_size is {args.world_size}, but {processes} launched")
    require(not (args.load_in_4bit and zero_stage() == 3), "--load_in_4bit does not work with ZeRO-3")
    if plugin := accelerator.state.deepspeed_plugin:
        plugin.deepspeed_config.update(
            train_batch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * processes,
            train_micro_batch_size_per_gpu=args.per_device_train_batch_size,
            gradient_accumulation_steps=args.gradient_accumulation_steps,
            gradient_clipping=args.max_grad_norm,
            data_types={"grad_accum_dtype": "fp32"},
        )
    return accelerator


# ---- Data ------------------------------------------------------------------------------------------------------------


@dataclass
class Row:
    """A prompt and its responses, as token ids."""

    prompt: list[int]
    responses: list[list[int]]
    extras: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False
    number: int = 0  # its place in the dataset, from 1
    weight: float = 1.0  # 0 for a row that only fills up a batch

    def __len__(self) -> int:
        return len(self.prompt) + sum(map(len, self.responses))


class Encoder:
    """A model's tokenizer, with the ids that end a response and the length of its context."""

    def __init__(self, flag: str, name: str, revision: str | None = None, spare_tokenizer: Any = None) -> None:
        complete = (Path(name) / "config.json").exists() or not Path(name).exists()
        require(complete, f"{flag} {name} has no config.json: give a whole model, not a checkpoint or an adapter")
        with blame(f"{flag} {name}" + ("" if Path(name).exists() else " (no such folder, so taken as a hub id)")):
            config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        require(not config.is_encoder_decoder, f"{flag} {name}: encoder-decoder models are not supported")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers' stand-in for missing files
            fits = spare_tokenizer and len(spare_tokenizer) <= config.get_text_config().vocab_size
            require(fits, f"{flag} {name} has no tokenizer files")
            say(f"warning: {name} has no tokenizer files, and is taken to have the policy's vocabulary")
            self.tokenizer = spare_tokenizer
        self.context = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        self.bos = [i for i in self.tokenizer("a").input_ids[:1] if i == self.tokenizer.bos_token_id]
        stops = [self.tokenizer.eos_token_id]
        with suppress(OSError):  # there need not be a generation config
            stops += np.ravel(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id or []).tolist()
        if self.tokenizer.chat_template:  # the marker that ends a turn is not always a declared EOS
            chat = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}])
            special = [i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special]
            stops += [i for i in self.encode(chat.rpartition("ANSWER")[2]) if i in special][:1]
        self.stop_ids = [i for i in dict.fromkeys(stops) if i is not None]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def render(self, messages: list[dict], **options: bool) -> str:
        if not all(m.get("role") and "content" in m for m in messages):
            raise ValueError("messages need `role` and `content` keys (rename ShareGPT's `from` and `value`)")
        if any(isinstance(m["content"], list) for m in messages):
            raise ValueError("a message's `content` must be text: image inputs are not supported")
        if not self.tokenizer.chat_template:
            raise ValueError("chat messages need a tokenizer with a chat template: use a chat model, or plain text")
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def prompt(self, prompt: Text) -> list[int]:
        if isinstance(prompt, list):
            return self.encode(self.render(prompt, add_generation_prompt=True))  # a template writes its own BOS
        ids = self.encode(prompt)
        return ids if ids[:1] == self.bos else self.bos + ids

    def continuation(self, text: str) -> list[int]:
        """Encode text that follows other text. A newline goes first, or SentencePiece would add a space."""
        newline, ids = self.encode("\n"), self.encode("\n" + text)
        return ids[len(newline) :] if ids[: len(newline)] == newline else self.encode(text)

    def with_eos(self, ids: list[int]) -> list[int]:
        """Make `ids` end in one stop id. Templates often write a newline or a second one after it."""
        for i, token in enumerate(ids):
            if token in self.stop_ids and not self.tokenizer.decode(ids[i + 1 :], skip_special_tokens=True).strip():
                return ids[: i + 1]
        return ids + self.stop_ids[:1]

    def keep_end(self, ids: list[int], length: int) -> list[int]:
        """Cut from the left, sparing a BOS."""
        bos = ids[:1] if ids[0] == self.tokenizer.bos_token_id and length > 1 else []
        return ids if len(ids) <= length else bos + ids[len(bos) - length :]


def read_file(path: Path, version: object) -> Iterator[dict[str, str]]:
    """Yield each row as JSON. Arrow's readers would turn text such as "007" or "2024-01-01" into other types."""
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
        lines = itertools.chain([first], file)
        if path.name.lower().removesuffix(".gz").endswith("sv"):
            csv.field_size_limit(2**31 - 1)
            reader = csv.reader(lines, delimiter=max("\x1f,;\t", key=first.count), strict=True)  # \x1f: one column
            table = (cells for cells in reader if "".join(cells).strip())
            header, start = next(table, []), reader.line_num + 1
            if len(names := [name.strip().lower() for name in header if name.strip()]) > len(set(names)):
                raise ValueError(f"the header names a column twice: {header}")
            try:
                for cells in table:
                    if any(cells[len(header) :]):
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
    if path.is_dir():  # a split's files are named after it, or else are those that `datasets` picks
        files = [] if config else sorted(str(file) for file in path.glob(f"{split}*") if file.is_file())
        files = files or datasets.load_dataset_builder(name, config).config.data_files.get(split, [])
        names = [Path(file).name for file in files]
        if len({re.split(r"(\b|_)\d+[-_.]", name)[0] for name in names}) > 1:  # only numbered shards belong together
            raise ValueError(f"give one file, or number the shards: the {split} split could be any of {names}")
        if files and all(map(is_table, files)):
            return datasets.concatenate_datasets([load_rows(file, config, split) for file in files])
    if not path.is_file():
        if is_table(name):
            raise FileNotFoundError("no such file")
        return datasets.load_dataset(name, config, split=split)
    if path.suffix == ".parquet":
        return Dataset.from_parquet(str(path))
    source = {"path": path.absolute(), "version": (path.stat().st_mtime_ns, path.stat().st_size)}  # the cache's key
    if not any(read_file(**source)):  # type: ignore[arg-type]
        raise ValueError("the file has no rows")
    return Dataset.from_generator(read_file, gen_kwargs=source)


def tokenize_record(record: dict, index: int, tokenize: Callable[[dict], Row | str]) -> dict:
    """Tidy a record's column names and tokenize it. `tokenize` returns a Row, or the reason to skip it."""
    try:
        if len(str(record)) > MAX_ROW_CHARACTERS:
            row: Row | str = f"over {MAX_ROW_CHARACTERS:,} characters"
        else:
            record = json.loads(record["json"]) if list(record) == ["json"] else record
            if not hasattr(record, "items"):
                raise ValueError('a row must name its columns, as in {"prompt": "..."}')
            record = {name.strip().lower(): value for name, value in record.items()}
            if record.get("image") or record.get("images"):
                raise ValueError("image inputs are not supported")
            row = tokenize(record)
    except KeyError as column:
        fix = "rename or add it, and leave no title above a table's header"
        raise ValueError(f"row {index + 1} has no column {column}, only {list(record)}: {fix}") from None
    except json.JSONDecodeError as error:
        fix = "save one JSON object a line, a JSON array, CSV, TSV or Parquet"
        raise ValueError(f"row {index + 1} is not JSON ({error.msg} at character {error.pos + 1}): {fix}") from None
    except Exception as error:
        raise ValueError(f"row {index + 1}: {error}") from None
    skipped, row = (row, Row([], [])) if isinstance(row, str) else ("", row)
    length = len(row.prompt) + max(map(len, row.responses), default=0)
    extras = json.dumps(row.extras, default=str)
    return vars(row) | {"number": index + 1, "extras": extras, "skipped": skipped, "length": length}


def load_data(flag: str, name: str, config: str | None, split: str, tokenize: Any, limit: int | None = None) -> Dataset:
    """Tokenize on the main process into a memory-mapped cache, which the other processes then find."""
    ids = datasets.List(datasets.Value("int32"))
    types = dict(extras="string", truncated="bool", number="int64", weight="float32", skipped="string", length="int32")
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
        )
    table = data.select_columns(["skipped", "truncated", "length"]).to_pandas()
    kept, skipped = table[table.skipped == ""], table.skipped[table.skipped != ""].value_counts()
    reasons = ", ".join(f"{count} ({reason})" for reason, count in skipped.items()) or "none"
    require(len(kept), f"{flag} {name}: no usable row; skipped: {reasons}")
    lengths = f"tokens: mean {kept.length.mean():.0f}, max {kept.length.max()}"
    say(f"{flag} {name}: {len(kept)} rows; skipped: {reasons}; truncated: {kept.truncated.sum()}; {lengths}")
    return data.select(kept.index.to_numpy())


def load_splits(args: Args, encoder: Encoder, tokenize: Callable[[dict], Row | str]) -> tuple[Dataset, Dataset | None]:
    train = load_data("--dataset_name", args.dataset_name, args.dataset_config, args.dataset_train_split, tokenize)
    [row] = fetch(train, [0])
    texts = encoder.tokenizer.batch_decode([row.prompt, *row.responses], clean_up_tokenization_spaces=False)
    say(f"row {row.number} as the model reads it: {[t if len(t) < 200 else f'{t[:90]} ... {t[-90:]}' for t in texts]}")
    if not args.eval_dataset_name and (not args.dataset_eval_split or Path(args.dataset_name).is_file()):
        say("no evaluation: that needs --eval_dataset_name, or --dataset_eval_split of a folder or a hub id")
        return train, None
    name, split = args.eval_dataset_name or args.dataset_name, args.dataset_eval_split or "validation"
    config = args.dataset_config if name == args.dataset_name else None
    flag = "--eval_dataset_name" if args.eval_dataset_name else f"--dataset_eval_split {split} of"
    return train, load_data(flag, name, config, split, tokenize, args.max_eval_samples)


def longest(*splits: Dataset | None) -> int:
    return max(int(np.max(data.with_format("numpy")["length"][:])) for data in splits if data)


def as_text(cell: Any) -> Text:
    if isinstance(cell, dict) or (isinstance(cell, list) and not all(isinstance(m, dict) for m in cell)):
        raise ValueError("a cell must hold text or a list of messages: save one record a row, not one a column")
    if cell in (None, []) or cell != cell:  # pandas writes an empty cell as NaN
        return ""
    return cell if isinstance(cell, list) else str(cell)


def as_chat(text: Text, role: str) -> list[dict]:
    return text if isinstance(text, list) else [{"role": role, "content": text}] if text else []


def split_pair(record: dict) -> tuple[Text, Text, Text]:
    """Return prompt, chosen and rejected. Whole transcripts part after the last assistant marker that both share."""
    prompt, chosen, rejected = as_text(record.get("prompt")), as_text(record["chosen"]), as_text(record["rejected"])
    if any(isinstance(text, list) for text in (prompt, chosen, rejected)):
        chosen, rejected = as_chat(chosen, "assistant"), as_chat(rejected, "assistant")
        whole = chosen[:1] == rejected[:1] and len(chosen) > 1  # as in UltraFeedback, whose `prompt` is a copy
        shared = len(list(itertools.takewhile(bool, map(operator.eq, chosen[:-1], rejected[:-1]))))
        return ([] if whole else as_chat(prompt, "user")) + chosen[:shared], chosen[shared:], rejected[shared:]
    if "prompt" in record:
        return prompt, chosen, rejected
    common, marker = os.path.commonprefix([str(chosen), str(rejected)]), "\n\nAssistant:"
    if marker not in common and (names := {"question", "instruction", "query", "input"} & set(record)):
        raise ValueError(f"there is no `prompt` column: rename `{min(names)}`, or drop it if the answers include it")
    cut = common.rfind(marker) + len(marker) if marker in common else max(common.rfind(" "), 0)
    return chosen[:cut], chosen[cut:], rejected[cut:]


def is_empty(answer: Text) -> bool:
    return not (answer if isinstance(answer, str) else "".join(str(m.get("content", m) or "") for m in answer)).strip()


def encode_answer(encoder: Encoder, prompt: Text, answer: Text) -> list[int]:
    """The ids that follow `encoder.prompt(prompt)`, so that training sees the prompt as generation will."""
    if isinstance(prompt, str):
        return encoder.with_eos(encoder.continuation(str(answer)))
    for context in (prompt, prompt[-1:]):  # some templates write earlier turns differently once an answer follows
        opening = encoder.render(context, add_generation_prompt=True)
        if (chat := encoder.render(context + as_chat(answer, "assistant"))).startswith(opening):
            return encoder.with_eos(encoder.continuation(chat[len(opening) :]))
    raise ValueError("the chat template's generation prompt is no prefix of the whole chat: use plain text")


def fit(encoder: Encoder, row: Row, max_prompt_length: int, max_length: int) -> Row:
    """Shorten the prompt from its start. Only a response that cannot fit at all loses its end, and so its EOS."""
    max_length = min(max_length, encoder.context)
    room = max_length - max(map(len, row.responses))
    prompt = encoder.keep_end(row.prompt, min(max_prompt_length, room if room > 0 else max_length // 2))
    fitted = replace(row, prompt=prompt, responses=[ids[: max_length - len(prompt)] for ids in row.responses])
    return replace(fitted, truncated=len(fitted) < len(row))


def tokenize_pair(record: dict, encoder: Encoder, max_prompt_length: int, max_length: int) -> Row | str:
    prompt, *answers = split_pair(record)
    if any(map(is_empty, answers)):
        return "an empty answer"
    if not prompt or not (prompt_ids := encoder.prompt(prompt)):
        return "an empty prompt" if "prompt" in record else "no `prompt` column, and no start that both answers share"
    row = Row(prompt_ids, [encode_answer(encoder, prompt, answer) for answer in answers])
    row = fit(encoder, row, max_prompt_length, max_length)
    return "two equal answers" if row.responses[0] == row.responses[1] else row


def tokenize_with_reference(record: dict, **limits: Any) -> Row | str:
    row = tokenize_pair(record, **limits)
    if isinstance(row, Row) and {"ref_chosen_logps", "ref_rejected_logps"} & set(record):
        try:
            logps = [float(record["ref_chosen_logps"]), float(record["ref_rejected_logps"])]
            row.extras["ref_logps"] = np.asarray_chkfinite(logps).tolist()
        except (TypeError, ValueError):
            raise ValueError("ref_chosen_logps and ref_rejected_logps must be finite numbers, such as -12.5") from None
    return row


def has_ref_logps(data: Dataset) -> bool:
    given = np.array([extras != "{}" for extras in data["extras"][:]])
    first = data[int(given.argmin())]["number"]
    require(given.all() or not given.any(), f"row {first} lacks ref_chosen_logps: give it in every row, or in none")
    return bool(given.all())


def fetch(data: Dataset, indices: Iterable[int]) -> list[Row]:
    rows = data.__getitems__([int(i) for i in indices])
    return [Row(r["prompt"], r["responses"], json.loads(r["extras"]), number=r["number"]) for r in rows]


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


# ---- Models and the forward pass -------------------------------------------------------------------------------------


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
    return importlib.import_module("deepspeed").zero.GatheredParameters(list(parameters), **options)


def agree(ours: Tensor, theirs: Tensor, in_fp32: float, in_16_bits: float) -> bool:
    tolerance = in_fp32 if theirs.dtype == torch.float32 else in_16_bits
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


@contextmanager
def skip_last_mlp(model: Model, start: int, fill: float = 0.0) -> Iterator[None]:
    """Skip the last layer's MLP before column `start`, as no later token needs it. The output there is then wrong."""
    with ExitStack() as hooks:
        for mlp in model.last_mlp:
            hooks.enter_context(mlp.register_forward_pre_hook(lambda _, x: x[0][:, start:].contiguous()))
            hooks.enter_context(mlp.register_forward_hook(lambda _, x, y: F.pad(y, (0, 0, start, 0), value=fill)))
        yield


@torch.no_grad()
def check_last_mlp(model: Model) -> None:
    """Let `skip_last_mlp` act only if it leaves the later columns as they are."""
    forward = partial(model.base_model, torch.tensor([[1, 2, 3, 2]], device=model.device), use_cache=False)
    model.last_mlp = [module for name, module in model.named_modules() if name.endswith(".mlp")][-1:]
    with suppress(Exception):  # the MLP takes or gives more than one tensor, or a kernel needs the GPU
        theirs = forward().last_hidden_state[:, 2:]
        with skip_last_mlp(model, 2, fill=math.nan):  # NaN shows even a faint dependence
            if agree(forward().last_hidden_state[:, 2:], theirs, 2e-3, 2e-2):
                return
    model.last_mlp = []


def load_model(args: Args, kind: Any, name: str, train: bool, new_head: bool = False, **options: Any) -> Model:
    """Weights that train are fp32, whatever the checkpoint holds. Dropout stays off: nothing calls `.train()`."""
    options["revision"] = args.model_revision if name == args.model_name_or_path else None
    options["dtype"] = torch.float32 if train and not args.lora_r else compute_dtype()
    if args.load_in_4bit:
        options["device_map"] = {"": PartialState().device}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype()
        )
    transformers.logging.set_verbosity_error()  # missing weights are checked below
    with blame(name):
        model, info = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True, **options)
    for layer in model.modules() if args.load_in_4bit else []:
        layer.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks weights for a kernel that has no gradient
    model.untrained = sorted(info["missing_keys"])
    model.share_prompts, model.last_mlp = False, []  # the plain path, until a check allows more
    usable = not model.untrained or (new_head and model.untrained == ["score.weight"])
    require(usable, f"{name} is no trained {type(model).__name__}: it lacks {model.untrained[:3]}")
    if zero_stage() != 3 and not args.gradient_checkpointing:  # shards cannot run yet; recomputing skips no column
        check_last_mlp(model)
    return model.requires_grad_(train and not args.lora_r)


def make_trainable(args: Args, model: Model) -> Model:
    backbone = getattr(model.base_model, "language_model", model.base_model)
    for part in model.base_model.children() if backbone is not model.base_model else []:
        part.requires_grad_(part is backbone and not args.lora_r)  # a vision tower gets no gradient, and would stop DDP
    if args.lora_r:
        import peft

        torch.manual_seed(args.seed)
        lora = peft.LoraConfig(r=args.lora_r, lora_alpha=args.lora_alpha, target_modules="all-linear")
        peft.inject_adapter_in_model(lora, backbone)
        for name, parameter in model.eval().named_parameters():
            parameter.requires_grad_("lora_" in name or name.startswith("score."))
            if parameter.requires_grad and zero_stage() is None:  # DeepSpeed keeps fp32 copies of its own
                parameter.data = parameter.data.float()
    if args.gradient_checkpointing:  # transformers' own switch needs train mode, and so dropout
        for layer in model.modules():
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    return model


def whole(parameter: Any) -> Tensor:
    """A parameter in fp32, however it is sharded or quantized."""
    if zero_stage() and parameter.requires_grad:
        return importlib.import_module("deepspeed.utils").safe_get_full_fp32_param(parameter)
    if state := getattr(parameter, "quant_state", None):
        return importlib.import_module("bitsandbytes.functional").dequantize_4bit(parameter.data, state).float()
    with gathered([parameter]):
        return parameter.detach().to(torch.float32, copy=zero_stage() == 3)


def merged_weights(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The weights of the plain model, one at a time, with adapters merged in. Every process must take part."""
    for name, parameter in model.named_parameters():
        if "lora_" not in name:
            weight = whole(parameter)
            if name.endswith(".base_layer.weight"):
                layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
                delta = whole(layer.lora_B.default.weight) @ whole(layer.lora_A.default.weight)
                weight = weight + (delta.T if layer.fan_in_fan_out else delta) * layer.scaling["default"]
            yield name.replace(".base_layer", ""), weight


def load_policy(args: Args, encoder: Encoder, name: str, train: bool) -> Model:
    require(encoder.stop_ids, f"--model_name_or_path {name}: the tokenizer has no EOS token")
    model = load_model(args, AutoModelForCausalLM, name, train)
    if getattr(model.config, "output_router_logits", False):  # a mixture of experts cannot decode with this set
        model.config.output_router_logits = False
    # The checkpoint's own sampling settings (top-k, penalties) must not leak in.
    model.generation_config = GenerationConfig(eos_token_id=encoder.stop_ids, pad_token_id=encoder.stop_ids[0])
    return make_trainable(args, model) if train else model


def freeze(module: nn.Module) -> Model:
    """Place a model that does not train. ZeRO-3 shards it like the others."""
    if zero_stage() != 3:
        return module.to(PartialState().device)
    theirs = AcceleratorState().deepspeed_plugin.deepspeed_config
    config = {key: theirs[key] for key in ("train_micro_batch_size_per_gpu", "bf16", "fp16") if key in theirs}
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0}
    return importlib.import_module("deepspeed").initialize(model=module, config=config)[0]


@contextmanager
def adapters_off(module: nn.Module) -> Iterator[None]:
    """Under LoRA, the policy without its adapters is the reference."""
    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "lora_A")]
    for layer in layers:
        layer.enable_adapters(False)
    yield
    for layer in layers:
        layer.enable_adapters(True)


@dataclass
class Packed:
    inputs: dict[str, Any]  # for the backbone: [rows, length]
    real: Tensor  # [rows, length]: False at padding
    index: Tensor  # [responses, 1 + width]: flat positions of the prompt's last token, then of the response's tokens
    lengths: Tensor  # [responses]
    slots: Tensor  # [tokens]: where the response tokens lie in a flat [responses, width]
    start: int  # the first column whose output is needed


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -math.inf).to(dtype)[:, None]  # [rows, 1, queries, keys]


def pack(model: Model, rows: list[Row], width: int = 0) -> Packed:
    """Lay rows out as [prompt, response 1, response 2, ..., padding], so that a prompt runs once for all responses.

    Each response sees the prompt and itself, and its positions follow the prompt's (Wang and Hegde, arXiv 2410.20305).
    One response per row needs no mask, as causal attention never sees right padding: that is the plain path.
    """
    if not model.share_prompts:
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
    inputs, owner = {"input_ids": tensor(ids), "use_cache": False}, tensor(owners)
    if len(lengths) > len(rows):
        visible = ((owner[:, None] == 1) | (owner[:, None] == owner[:, :, None])).tril()
        inputs |= {"position_ids": tensor(positions), "attention_mask": attention_bias(visible, model.dtype)}
    slots = np.flatnonzero(np.arange(width) < lengths[:, None])
    start = max(min(len(row.prompt) for row in rows) - 1, 0)
    return Packed(inputs, owner > 0, tensor(index), tensor(lengths), tensor(slots), start)


def lm_head(model: Model, hidden: Tensor) -> Tensor:
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    simple = PartialState().distributed_type == "NO" and compute_dtype() == torch.float32  # no engine, no autocast
    if simple and hidden.requires_grad and head.weight.grad is not None:

        def add_in_place(gradient: Tensor) -> None:
            """Spare autograd a new tensor as large as the head."""
            require(torch.autograd._is_checkpoint_valid(), "for `autograd.grad`, set `simple = False` in `lm_head`")
            head.weight.grad.addmm_(gradient.T, hidden.detach())

        logits = F.linear(hidden, head.weight.detach(), head.bias)
        logits.register_hook(add_in_place)
    else:
        logits = head(hidden)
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


@torch.no_grad()
def check_head(name: str, model: Model) -> None:
    """Use the chunked head only if it gives the logits of the model's own forward."""
    ids, model.fast_head = tensor([[1, 2, 3, 2]]), False
    theirs = model(ids, use_cache=False).logits
    with suppress(AttributeError, RuntimeError):
        ours = lm_head(model, model.base_model(ids, use_cache=False).last_hidden_state)
        model.fast_head = agree(ours, theirs, 1e-5, 2e-2)
    say(f"{name}: " + ("fast path (chunked head)" if model.fast_head else "plain path (the model's own head)"))


def attention_window(model: Model) -> float:
    """How far back every layer sees: 0 if some layer is a convolution or a recurrence, which ignore masks."""
    layers = DynamicCache(config=model.config).layers
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        return 0
    return min((getattr(layer, "sliding_window", math.inf) for layer in layers), default=math.inf)


@torch.no_grad()
def check_sharing(name: str, model: Model, length: int, k: int, response_length: int) -> None:
    """Share prompts only if the last of k responses comes out as it does alone, at the run's greatest length."""
    window = getattr(model.config, "window_size", math.inf) / k  # GPT-Neo's spans the row, not one sequence
    model.share_prompts = min(window, attention_window(model)) >= length
    if model.share_prompts:
        rng, size = np.random.default_rng(0), min(response_length, length - 1)
        ids = rng.integers(model.config.get_text_config().vocab_size, size=(k, length))
        row = Row(ids[0, size:].tolist(), ids[:, :size].tolist())
        alone = model.base_model(tensor([row.prompt + row.responses[-1]]), use_cache=False).last_hidden_state
        try:
            shared = model.base_model(**pack(model, [row]).inputs).last_hidden_state
            # In fp32, rounding reaches 2e-4 on the small Pythias; an ignored window is off by about 1.
            model.share_prompts = agree(shared[0, -size:], alone[0, -size:], 2e-3, 0.15)
        except (RuntimeError, TypeError, ValueError):  # it takes no 4D mask
            model.share_prompts = False
    say(f"{name}: " + ("fast path (shared prompts)" if model.share_prompts else "plain path (one response a row)"))


class PairPolicy(nn.Module):
    """The whole pass lies inside `forward`: outside it, DDP would not average the gradients."""

    def __init__(self, model: Model, weighting: bool = False, routing: bool = False) -> None:
        super().__init__()
        self.model, self.weighting, self.routing = model, weighting, routing
        self.router_loss: Any = getattr(inspect.getmodule(model), "load_balancing_loss_func", None)
        require(self.router_loss or not routing, "--router_aux_loss_coef needs a mixture-of-experts model")

    def read(self, logits: Tensor, targets: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        taken = logprobs.gather(1, targets[:, None])[:, 0]
        with torch.no_grad():
            log_collision = (2 * logprobs).logsumexp(-1) if self.weighting else torch.zeros_like(taken)
            mean_logit = logits.mean(-1)
        return torch.stack([taken, log_collision, mean_logit])

    def forward(self, rows: list[Row]) -> tuple[Tensor, Tensor]:
        """Sums over tokens of log π, log Σ π² and the mean logit, [3, pairs, 2]; and the router's loss."""
        model, packed = self.model, pack(self.model, rows)
        options = {"output_router_logits": True} if self.routing else {}
        with skip_last_mlp(model, 0 if self.routing else packed.start):  # the router's loss reads every token
            output = (model.base_model if model.fast_head else model)(**packed.inputs, **options)
        sums = per_response(model, output, packed, self.read).sum(2).view(3, -1, 2)
        if not self.routing:
            return sums, sums.new_zeros(())
        return sums, self.router_loss(output.router_logits, model.num_experts, model.num_experts_per_tok, packed.real)


@torch.no_grad()
def greedy_samples(model: Model, encoder: Encoder, rows: list[Row]) -> list[str]:
    """All processes decode the same prompts, which keeps them in step under ZeRO-3."""
    prompts = [tensor(row.prompt) for row in rows]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=min(64, encoder.context - ids.shape[1]))
    return encoder.tokenizer.batch_decode(tokens[:, ids.shape[1] :], skip_special_tokens=True)


def precompute(args: Args, data: Dataset, forward: Callable) -> dict[int, list[float]]:
    """The log-probabilities of both answers, by row number."""
    found: list = []
    for batch in in_order(args, data, "reference log-probabilities"):
        found += zip([row.number for row in batch], forward(batch)[0][0].tolist(), strict=True)
    return dict(gather_object(found))


class Reference:
    """Gives log π_ref of both answers, [pairs, 2]: from the data's columns, from a table made first, or on the fly."""

    @torch.no_grad()
    def __init__(self, args: Args, encoder: Encoder, policy: PairPolicy, splits: dict[str, Dataset]) -> None:
        name, self.free = args.ref_model_name_or_path, args.reference_free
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
        if own_copy := name or (on_the_fly and not args.lora_r):
            model = load_policy(args, encoder, name or args.model_name_or_path, train=False)
            self.forward = freeze(PairPolicy(model))
            check_head("reference", model)
            check_sharing("reference", model, longest(*splits.values()), k=2, response_length=8)
        if "eval" in splits:
            self.sample_rows = fetch(splits["eval"], range(min(NUM_SAMPLES, len(splits["eval"]))))
            with torch.autocast(model.device.type, compute_dtype(), compute_dtype() != torch.float32):
                self.samples = greedy_samples(model, encoder, self.sample_rows)
        self.tables = {split: precompute(args, splits[split], self.forward) for split in needed if not on_the_fly}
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
        return self.forward(batch)[0][0]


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


# ---- Optimization, logging and checkpoints ---------------------------------------------------------------------------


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
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for layer in module.modules() if accelerator.distributed_type == "NO" else []:  # the engines want dense gradients
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:  # add a micro-batch's rows, not a new table
            layer.sparse, layer.weight.grad = True, torch.zeros_like(layer.weight)
    options: dict = dict(lr=args.learning_rate, eps=args.adam_epsilon, weight_decay=args.weight_decay)
    return accelerator.prepare(module, torch.optim.AdamW(parameters, fused=True, **options))


def set_learning_rate(args: Args, optimizer: Any, step: int) -> float:
    done = (step - 1 - args.warmup_steps) / max(1, args.num_updates - args.warmup_steps)
    factor = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[args.lr_scheduler_type]
    for group in optimizer.param_groups:
        group["lr"] = args.learning_rate * (factor if done >= 0 else (step - 1) / args.warmup_steps)
    return group["lr"]


def optimize(args: Args, accelerator: Accelerator, model: Model, optimizer: Any, loss: Tensor, meter: "Meter") -> None:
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
    files = [np.memmap(path, mode="r") for path in sorted(Path(folder).glob("*.safetensors")) if path.stat().st_size]
    return hashlib.sha256(b"".join(file[:: len(file) // 4096 | 1].tobytes() for file in files)).hexdigest()[:8]


class Run:
    """The output folder and wandb: settings, metrics, samples, checkpoints and the final model."""

    LOGS = ("metrics.jsonl", "samples.jsonl")
    MAY_CHANGE = re.compile(  # the settings that do not alter a run
        "output_dir|resume|report_to|run_name|(push_to_)?hub.*|(eval|save)_steps|save_total_limit|world_size"
        "|per_device_.*|gradient_.*|local_.*|vllm_gpu_memory_utilization"
    )

    def __init__(self, args: Args, accelerator: Accelerator) -> None:
        """Check a resumed run's settings. Nothing is written until `begin`."""
        self.args, self.accelerator, self.folder = args, accelerator, args.output_dir
        self.main, self.script = accelerator.is_main_process, Path(__file__).read_bytes()
        settings = json.loads(json.dumps(asdict(args), default=str))
        settings |= {f"{k}_weights": fingerprint(v) for k, v in settings.items() if v and k.endswith("_path")}
        settings |= {"mixed_precision": accelerator.mixed_precision, "zero_stage": zero_stage()}
        settings["zero_world_size"] = None if zero_stage() is None else args.world_size  # shards cannot be re-dealt
        say("; ".join(f"{k} {v}" for k, v in settings.items() if v and re.search("^world|batch|accumul|updates", k)))
        self.record = settings | {
            "versions": {lib.__name__: lib.__version__ for lib in (torch, transformers, accelerate, datasets)},
            "command": shlex.join(sys.argv),
            "script_sha256": hashlib.sha256(self.script).hexdigest(),
            "run_id": os.urandom(6).hex(),
        }
        if (self.folder / "args.json").exists():
            old = json.loads((self.folder / "args.json").read_text())
            fixed = [name for name in settings if name in old and not self.MAY_CHANGE.fullmatch(name)]
            changed = [f"{name} ({old[name]} -> {settings[name]})" for name in fixed if old[name] != settings[name]]
            require(not changed, f"--resume: these settings would alter the run: {', '.join(changed)}")
            if old["script_sha256"] != self.record["script_sha256"]:
                say("warning: the script has been edited since this run began")
            if old.get("finished"):
                say(f"{self.folder} is finished")
                self.push()
                sys.exit(0)
            self.record["run_id"] = old["run_id"]

    def write_record(self) -> None:
        (self.folder / "args.partial").write_text(json.dumps(self.record, indent=2))
        (self.folder / "args.partial").replace(self.folder / "args.json")

    def checkpoints(self) -> list[Path]:
        found = [path for path in self.folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    def begin(self, model: Model, optimizer: Any, evaluate: Callable, eval_data: Dataset | None) -> range:
        """Open the logs, load the newest checkpoint or else evaluate, and return the steps that remain."""
        self.model, self.optimizer, self.evaluate, self.eval_data = model, optimizer, evaluate, eval_data
        newest = next(reversed(self.checkpoints()), None)
        found = global_sum(tensor(int(bool(newest)))).item()
        require(found in (0, self.args.world_size), "--resume: some processes see no checkpoint: share --output_dir")
        done = self.load_checkpoint(newest) if newest else 0
        if self.main:
            with blame(f"--output_dir {self.folder}"):
                self.folder.mkdir(parents=True, exist_ok=True)
                self.write_record()
                (self.folder / Path(__file__).name).write_bytes(self.script)
                for name in self.LOGS:  # lines written after the checkpoint will be written again
                    (self.folder / name).write_bytes((newest / name).read_bytes() if newest else b"")
            if self.args.report_to == "wandb":
                self.wandb = importlib.import_module("wandb")
                name, run_id = self.args.run_name or self.folder.name, self.record["run_id"]
                with blame("--report_to wandb"):
                    self.wandb.init(name=name, id=run_id, resume="allow", config=self.record)
                self.wandb.define_metric("*", step_metric="step")
        self.progress = tqdm(total=self.args.num_updates, initial=done, disable=not self.main)
        if eval_data and not done:
            self.log(0, "eval", *evaluate(eval_data))
        return range(done + 1, self.args.num_updates + 1)

    def end_step(self, step: int, metrics: dict[str, float]) -> None:
        """Log an update, then evaluate and save if they are due."""
        args = self.args
        self.log(step, "train", metrics)
        if self.eval_data and (step == args.num_updates or (args.eval_steps and step % args.eval_steps == 0)):
            self.log(step, "eval", *self.evaluate(self.eval_data))
        if args.save_steps and step % args.save_steps == 0:
            self.save_checkpoint(step)

    def log(self, step: int, split: str, metrics: dict[str, float], samples: Sequence[dict] = ()) -> None:
        bad = [name for name, value in metrics.items() if not math.isfinite(value)]
        require(not bad, f"non-finite {split} {', '.join(bad[:3])} at step {step}: try a lower --learning_rate")
        headline = {k: v for k, v in metrics.items() if re.search("^loss$|accurac|baseline|/scores$|/kl$", k)}
        if split == "train":
            self.progress.set_postfix(headline, refresh=False)
            self.progress.update()
        else:
            say(f"step {step}: " + ", ".join(f"{split}/{name} {value:.4f}" for name, value in headline.items()))
        line: dict = {"step": step} | {f"{split}/{name}": value for name, value in metrics.items()}
        if self.main:
            for name, lines in zip(self.LOGS, ([line], [{"step": step} | s for s in samples]), strict=True):
                with blame(f"writing {name}"), open(self.folder / name, "a", encoding="utf-8") as file:
                    file.writelines(json.dumps(entry, ensure_ascii=False) + "\n" for entry in lines)
            if self.args.report_to == "wandb":
                if samples:
                    cells = [[str(v) if isinstance(v, list) else v for v in s.values()] for s in samples]
                    line["samples"] = self.wandb.Table(list(samples[0]), cells)
                self.wandb.log(line)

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
            self.accelerator.wait_for_everyone()
            if self.main:
                (scratch / "checkpoint.json").write_text(json.dumps({"format_version": 1, "step": step}))
                for name in self.LOGS:
                    shutil.copy(self.folder / name, scratch)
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
        """Save a plain fp32 model: whole, and with its adapters merged in."""
        self.progress.close()
        if zero_stage() == 3:
            self.model.empty_partition_cache()  # an evaluation may have left prefetches under way
        weights = {name: weight.cpu().contiguous() for name, weight in merged_weights(model) if self.main}
        if self.main:
            vars(model.config).pop("quantization_config", None)
            unset_hf_deepspeed_config()  # or building a model would wait for the other processes
            with torch.device("meta"):
                plain = type(model)(model.config)
            plain.generation_config = getattr(model, "generation_config", None)
            buffers = {name: buffer for name, buffer in model.named_buffers() if name in plain.state_dict()}
            with blame(f"saving the model in {self.folder}"):
                plain.save_pretrained(self.folder, state_dict=weights | buffers)
                encoder.tokenizer.save_pretrained(self.folder)
                self.record["finished"] = True
                self.write_record()
            say(f"saved the model in {self.folder}")
            if self.args.report_to == "wandb":
                self.wandb.finish()
        self.accelerator.wait_for_everyone()
        self.accelerator.end_training()
        self.push()

    def push(self) -> None:
        if self.args.push_to_hub and self.main:
            with blame("--push_to_hub (the model is saved: the same command with --resume tries again)"):
                repo = HfApi().create_repo(self.args.hub_model_id or self.folder.name, private=True, exist_ok=True)
                skip = ["checkpoint-*", "*.partial*", "samples.jsonl"]
                HfApi().upload_folder(repo_id=repo.repo_id, folder_path=self.folder, ignore_patterns=skip)


def longer_wins(batch: list[Row]) -> Tensor:
    """The accuracy to beat: that of preferring the answer with more tokens, and tossing a coin at a tie."""
    return (tensor([len(row.responses[0]) - len(row.responses[1]) for row in batch]).sign() + 1) / 2


def measure_pairs(meter: Meter, rewards: Tensor, logps: Tensor, logits: Tensor, lengths: Tensor, weights: Any) -> None:
    margins = rewards[:, 0] - rewards[:, 1]
    meter.add({"rewards/margins": margins, "rewards/accuracies": margins > 0}, weights)
    meter.add({"nll_loss": -logps[:, 0] / lengths[:, 0]}, weights * lengths[:, 0])
    for i, side in enumerate(("chosen", "rejected")):
        meter.add({f"rewards/{side}": rewards[:, i], f"logps/{side}": logps[:, i]}, weights)
        meter.add({f"logits/{side}": logits[:, i] / lengths[:, i]}, weights * lengths[:, i])


# ---- Main ------------------------------------------------------------------------------------------------------------


def main(args: Args) -> None:
    accelerator = start(args)
    encoder = Encoder("--model_name_or_path", args.model_name_or_path, args.model_revision)
    limits: dict = dict(encoder=encoder, max_prompt_length=args.max_prompt_length, max_length=args.max_length)
    train_data, eval_data = load_splits(args, encoder, partial(tokenize_with_reference, **limits))
    args.derive_sizes(accelerator.num_processes, len(train_data))
    run = Run(args, accelerator)

    language_model = load_policy(args, encoder, args.model_name_or_path, train=True)
    policy = PairPolicy(language_model, args.use_weighting, args.router_aux_loss_coef > 0)
    model, optimizer = prepare(args, accelerator, policy)
    check_head("policy", language_model)
    check_sharing("policy", language_model, longest(train_data, eval_data), k=2, response_length=8)
    reference = Reference(args, encoder, policy, {"train": train_data} | ({"eval": eval_data} if eval_data else {}))

    def summed_losses(split: str, batch: list[Row], meter: Meter) -> tuple[Tensor, Tensor]:
        """The preference loss summed over pairs, and the chosen answers' loss summed over tokens."""
        ref_logps = reference(split, batch)  # [pairs, 2]: chosen, rejected
        (logps, log_collisions, logits), router_loss = model(batch)
        lengths = tensor([[len(response) for response in row.responses] for row in batch])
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
        meter, rows = Meter(), reference.sample_rows
        for batch in in_order(args, data, "evaluation"):
            summed_losses("eval", batch, meter)
        with accelerator.autocast():
            texts = greedy_samples(language_model, encoder, rows)
        table = zip(encoder.tokenizer.batch_decode([row.prompt for row in rows]), texts, reference.samples, strict=True)
        return means(meter), [dict(zip(("prompt", "completion", "reference"), row, strict=True)) for row in table]

    for step in run.begin(model, optimizer, evaluate, eval_data):
        meter, learning_rate = Meter(), set_learning_rate(args, optimizer, step)
        rows = batch_at(args, train_data, step)
        chosen_tokens = sum(len(row.responses[0]) for row in rows)  # of the global batch
        for batch in deal(rows, args.per_device_train_batch_size, args.batch_size):
            with accelerator.accumulate(model):
                preference, nll = summed_losses("train", batch, meter)
                loss = preference / len(rows) + args.rpo_alpha * nll / chosen_tokens
                optimize(args, accelerator, model, optimizer, loss, meter)

        metrics = means(meter) | {"learning_rate": learning_rate, "epoch": step / args.updates_per_epoch}
        run.end_step(step, metrics | {"seconds": time.perf_counter() - meter.began})
    run.finish(language_model, encoder)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))

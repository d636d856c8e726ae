"""Merge a PEFT adapter into its base, and write a whole fp32 model that every script takes.

python tools/merge_adapter.py runs/sft/adapter    # writes runs/sft/adapter-merged
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
NO_WEIGHTS = hashlib.sha256().hexdigest()[:8]  # the fingerprint of a hub id
HALF_DTYPES = {"torch.bfloat16": "bfloat16", "bf16": "bfloat16", "torch.float16": "float16", "fp16": "float16"}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def read_json(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def fingerprint(folder: str) -> str:
    """As the scripts take it: a few thousand bytes from all over a local model's weights."""
    paths = sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*model*.bin"))
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        if size > 0:
            stride = (size // 4096) | 1  # odd, so that it meets every byte of a float
            digest.update(np.memmap(path, mode="r")[::stride].tobytes())
    return digest.hexdigest()[:8]


def training_record(adapter: Path) -> dict:
    """What one of our runs noted of its base: in base.json, and in the args.json of the checkpoint or the run."""
    run = adapter.parent if adapter.name == "adapter" else adapter
    return read_json(run / "args.json") | read_json(adapter / "base.json")


def check_base(base: str, config: peft.PeftConfig, record: dict) -> None:
    advice = "give the model that the adapter was trained on as --base"
    is_folder_or_hub_id = base and (Path(base).is_dir() or not Path(base).is_absolute())
    require(is_folder_or_hub_id, f"its base {base} is not there: {advice}")
    require(not find_adapter_config_file(base, revision=config.revision), f"its base {base} is an adapter: {advice}")
    if re.search(r"/merged-[0-9a-f]{8}$", config.base_model_name_or_path or ""):
        return  # a run of format 1 made this base from an adapter, and noted that adapter's fingerprint
    noted = {record.get(key) for key in ("fingerprint", "model_name_or_path_fingerprint", "model_name_or_path_weights")}
    require(noted <= {None, NO_WEIGHTS, fingerprint(base)}, f"its base {base} has changed since training: {advice}")


def model_class(config: PreTrainedConfig, scorer: bool, keys: list[str]) -> type[PreTrainedModel]:
    if scorer:
        return transformers.AutoModelForSequenceClassification
    trained_without_tower = any(key.startswith("base_model.model.model.layers.") for key in keys)
    if hasattr(config, "vision_config") and not trained_without_tower:
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load_base(base: str, revision: str | None, scorer: bool, keys: list[str], record: dict) -> PreTrainedModel:
    """The base in fp32, rounded as it was in training: to 16 bits, or under QLoRA to 4."""
    config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    require(not hasattr(config, "quantization_config"), f"its base {base} is quantized: give the original as --base")
    if scorer:
        config.num_labels = 1
    precision = record.get("dtype") or record.get("mixed_precision", "")
    options = dict(config=config, revision=revision, dtype=HALF_DTYPES.get(precision, "float32"))
    kind = model_class(config, scorer, keys)
    model, info = kind.from_pretrained(base, output_loading_info=True, **options)
    missing = sorted(name for name in info["missing_keys"] if f"base_model.model.{name}" not in keys)
    require(not missing, f"neither it nor its base {base} holds {missing[:3]}")
    if record.get("load_in_4bit"):
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        copy_rounded_weights(kind.from_pretrained(base, quantization_config=nf4, **options), model)
    return model.float()


def copy_rounded_weights(quantized: PreTrainedModel, model: PreTrainedModel) -> None:
    from bitsandbytes.functional import dequantize_4bit

    for name, packed in quantized.named_parameters():
        state = getattr(packed, "quant_state", None)
        if state is None:
            continue
        weight = dequantize_4bit(packed.data, state).cpu()
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer.weight.data.copy_(weight.T if isinstance(layer, transformers.Conv1D) else weight)


def merge(model: PreTrainedModel, adapter: Path) -> PreTrainedModel:
    """A tied head stays tied only if the adapter changes neither it nor the embedding."""
    head = model.get_output_embeddings()
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    if tied:
        head.weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = False
    adapted = peft.PeftModel.from_pretrained(model, str(adapter), torch_device="cpu", strict_adapter_check="error")
    model = adapted.merge_and_unload(safe_merge=True)
    if tied and torch.equal(model.get_output_embeddings().weight, model.get_input_embeddings().weight):
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
        model.config.tie_word_embeddings = True
    return model


def merge_adapter(adapter: Path, base: str | None, out: Path) -> None:
    require((adapter / "adapter_config.json").exists(), "it has no adapter_config.json, so it is no adapter")
    config = peft.PeftConfig.from_pretrained(str(adapter))
    require(
        not config.is_prompt_learning, f"a {config.peft_type.value} adapter changes no weights that could be merged"
    )
    base = base or config.base_model_name_or_path
    revision = config.revision
    record = training_record(adapter)
    check_base(base, config, record)
    keys = list(peft.load_peft_weights(str(adapter), device="cpu"))
    scorer = config.task_type == "SEQ_CLS" or "base_model.model.score.weight" in keys
    model = load_base(base, revision, scorer, keys, record)

    base_tokenizer = AutoTokenizer.from_pretrained(base, revision=revision, trust_remote_code=False)
    tokenizer = base_tokenizer
    if (adapter / "tokenizer_config.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=False)
    vocab_size = model.config.get_text_config().vocab_size
    has_new_tokens = len(tokenizer) > len(base_tokenizer)
    if len(tokenizer) > vocab_size and (scorer or has_new_tokens):  # such as a reward model's [PAD]
        embedding = model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        embedding.weight.data[vocab_size:] = 0
    model = merge(model, adapter)

    text_config = model.config.get_text_config()
    if tokenizer.eos_token_id != base_tokenizer.eos_token_id:
        model.config.eos_token_id = tokenizer.eos_token_id
        text_config.eos_token_id = tokenizer.eos_token_id
    reward_config = read_json(adapter / "reward_config.json")
    if reward_config:
        text_config.pad_token_id = tokenizer.pad_token_id  # transformers scores the last token that is not padding
        model.config.update(reward_config)
    elif (adapter / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(adapter)

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:  # the output is whole or absent
        folder = Path(scratch, "model")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for name in PROCESSOR_FILES:
            with suppress(OSError):  # most models have none
                shutil.copyfile(cached_file(base, name, revision=revision), folder / name)
        folder.rename(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("adapter", help="a folder or a hub id")
    parser.add_argument("--out", type=Path, help="a new folder (default: ADAPTER-merged)")
    parser.add_argument("--base", help="the model that it was trained on, if that has moved")
    parser.add_argument("--revision", help="the adapter's branch, tag or commit on the hub")
    args = parser.parse_args()
    folder = Path(os.path.abspath(args.adapter))
    out = args.out or Path(f"{folder}-merged")
    transformers.logging.set_verbosity_error()  # missing weights are checked
    try:
        require(not out.exists(), f"{out} exists: use it, remove it, or give another --out")
        if not folder.is_dir():
            require(re.fullmatch(r"\w[\w.-]*/[\w.-]+", args.adapter), "there is no such folder")
            folder = Path(snapshot_download(args.adapter, revision=args.revision, ignore_patterns="*/*"))
        merge_adapter(folder, args.base, out)
    except Exception as error:
        one_line = " ".join(str(error).split())[:900]
        sys.exit(f"error: {args.adapter}: {one_line or repr(error)}")
    print(f"saved the merged model in {out}: give that in place of {args.adapter}")


if __name__ == "__main__":
    main()

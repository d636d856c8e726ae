"""An older run's settings under today's names."""

import os
import shlex
from pathlib import Path

from .records import DTYPES, FORMAT_VERSION, Record, fingerprint, sha256
from .resume import can_go_on
from .scripts import NO_DEFAULT, ROOT, flags_in, todays_script, was_grpo_in_rloo

NO_WEIGHTS = sha256(b"")[:8]  # format 1's fingerprint of a hub model


def todays_defaults(record: Record) -> Record:
    flags = flags_in(todays_script(record))
    return {name: flag.default for name, flag in flags.items() if flag.default is not NO_DEFAULT}


def with_new_flags(record: Record, script: Path) -> Record:
    """A flag that a release adds has a default that leaves a run as it was. A flag that an edit adds may not."""
    new = flags_in(script).keys() - record.keys()
    return record | {name: default for name, default in todays_defaults(record).items() if name in new}


def from_format_1(old: Record) -> Record:
    """The same run. What an older default implied is spelled out."""
    record = {}
    for name, value in old.items():
        if not name.endswith("_path_weights"):
            record[name] = value
        elif value != NO_WEIGHTS:
            record[name.removesuffix("_weights") + "_fingerprint"] = value
    record.pop("tokenized_data", None)  # rows have other checksums now; the next resume takes them
    precision = record.pop("mixed_precision")
    record["dtype"] = DTYPES[precision]
    record["bf16"] = precision == "bf16"
    record["fp16"] = precision == "fp16"

    if was_grpo_in_rloo(old):
        record["num_generations"] = record.pop("rloo_k")
        record.pop("reference_free")
        if record["cliprange_high"] is None:
            record["cliprange_high"] = record["cliprange"]
    if record.get("reward_model_path") and record["missing_eos_score"] is None:
        record["missing_eos_penalty"] = record["missing_eos_penalty"] or 0.0

    cap = "vllm_importance_sampling_cap"
    defaults = todays_defaults(record)
    if cap in defaults and record.get(cap) is None:
        record[cap] = 0.0 if record["use_vllm"] else defaults[cap]
    record.setdefault("algorithm", record["loss_type"] if was_grpo_in_rloo(old) else todays_script(old).stem)
    record["format_version"] = FORMAT_VERSION
    record["pushed_to"] = None
    return record


def use_merged_models(folder: Path, old: Record, record: Record) -> None:
    """In format 1, an adapter given as input was merged into the run's folder. That model now takes its place."""
    for flag, path in old.items():
        if not flag.endswith("_path") or not path:
            continue
        revision = old["model_revision"] if path == old["model_name_or_path"] else None
        weights = old[f"{flag}_weights"]
        merged = folder / ("merged-" + sha256(f"{path} {revision} {weights}".encode())[:8])
        if merged.is_dir():
            record[flag] = str(merged)
            record[f"{flag}_fingerprint"] = fingerprint(merged)
        elif can_go_on(folder, old) and Path(path, "adapter_config.json").exists():  # the run's end removed it
            record[flag] = f"{os.path.abspath(path)}-merged"
            record.pop(f"{flag}_fingerprint", None)
            command = shlex.join(["python", str(ROOT / "tools/merge_adapter.py"), path])
            print(f"To extend this run, first run `{command}`")

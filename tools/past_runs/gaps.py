"""Says what a rerun lacks on this machine, and what differs from the machine that made the run."""

import re
from importlib import metadata

from huggingface_hub import HfApi

from .launch import Layout, is_local
from .records import Record, fingerprint
from .scripts import Flag

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
FILE_ENDINGS = (".jsonl", ".gz", ".parquet", ".json", ".csv", ".tsv", ".jinja")
LIBRARIES = ("torch", "transformers", "accelerate", "datasets")


def could_be_on_hub(record: Record, name: str) -> bool:
    is_local_model = name.endswith("_path") and record.get(f"{name}_fingerprint")
    return bool(HUB_ID.fullmatch(record[name])) and not record[name].endswith(FILE_ENDINGS) and not is_local_model


def lacking_inputs(record: Record, inputs: dict[str, str]) -> list[str]:
    notes = []
    for name, path in inputs.items():
        if not is_local(record, name) and not could_be_on_hub(record, name):
            notes.append(f"{path} was on its author's machine. Get it, and give run.sh --{name} with its place here.")
    return notes


def different_inputs(record: Record, inputs: dict[str, str]) -> list[str]:
    notes = []
    for name, path in inputs.items():
        recorded = record.get(f"{name}_fingerprint")
        commit = record.get("commits", {}).get(name)
        if is_local(record, name):
            if name.endswith("_path") and recorded and fingerprint(path) != recorded:
                notes.append(f"--{name} {path} has other weights here than the run's.")
        elif commit:
            if name != "model_name_or_path":  # which run.sh pins
                notes += moved_on(name, path, commit)
        elif could_be_on_hub(record, name):
            notes.append(f"--{name} {path} is not here, so it is taken as a hub id. The run records no commit of it.")
    return notes


def moved_on(name: str, model: str, commit: str) -> list[str]:
    """The scripts take a revision only for the policy."""
    try:
        newest = HfApi().model_info(model, timeout=10).sha
    except Exception:  # no network, no access, or no such model: the client has many kinds
        state = "the hub did not say where it is now"
    else:
        if newest == commit:
            return []
        state = f"the hub now has {newest}"
    advice = f"Download that revision with `hf download`, and give run.sh --{name} with its folder."
    return [f"--{name} {model} was at commit {commit}, and {state}. {advice}"]


def different_setup(record: Record, flags: dict[str, Flag], layout: Layout, device: str) -> list[str]:
    notes = []
    for library in LIBRARIES:
        theirs = record.get("versions", {}).get(library)
        ours = metadata.version(library)
        if theirs and theirs.split("+")[0] != ours.split("+")[0]:  # without the build, such as +cu130
            notes.append(f"{library} was {theirs}, and is {ours} here.")
    if record.get("device", device) != device:
        notes.append(f"The device was {record['device']}, and is {device} here.")
    if record["world_size"] != layout.world_size:
        notes.append(f"It ran on {record['world_size']} processes, and has the same batch on {layout.world_size} here.")
    if record.get("zero_stage") and layout.world_size == 1:
        notes.append(f"It ran under ZeRO-{record['zero_stage']}, which one process does without.")
    unrecorded = [f"--{name}" for name in flags if name not in record]
    if unrecorded:
        notes.append(f"The run does not record {', '.join(unrecorded)}, so the script's defaults apply.")
    return notes

"""A run's args.json, and what it says about the script, the models and the precision."""

import hashlib
import json
import shlex
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

Record = dict  # a run's args.json, or its config on wandb

FORMAT_VERSION = 2  # as in the scripts
DTYPES = {"no": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}  # by accelerate's --mixed_precision


class Problem(Exception):
    """It ends the tool with one line."""


def read_record(folder: Path) -> Record:
    """If args.json is damaged, a checkpoint's copy serves. A folder with neither has an empty record."""
    copies = sorted(folder.glob("checkpoint-*/args.json"), key=lambda path: path.stat().st_mtime, reverse=True)
    for path in (folder / "args.json", *copies):
        with suppress(OSError, ValueError):
            record = json.loads(path.read_text())
            if isinstance(record, dict):
                return record
    if (folder / "args.json").exists():
        raise Problem("its args.json is damaged, and no checkpoint has a copy")
    return {}


def format_of(record: Record) -> int:
    return record.get("format_version", 1)


def started_as(record: Record) -> PurePosixPath:
    """The script's path on the command line that started the run."""
    words = shlex.split(record["command"]) or [""]
    return PurePosixPath(words[0])


def precision_of(record: Record) -> str:
    for precision, dtype in DTYPES.items():
        if record.get("dtype") == dtype or record.get("mixed_precision") == precision:  # the latter is format 1's
            return precision
    raise Problem("it records no precision that the scripts have")


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def fingerprint(folder: str | Path) -> str | None:
    """As the scripts tell one local model from another. Their own function would take all their imports with it."""
    paths = sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*model*.bin"))
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        if size:
            stride = size // 4096 | 1
            digest.update(np.memmap(path, mode="r")[::stride].tobytes())
    return digest.hexdigest()[:8] if paths else None

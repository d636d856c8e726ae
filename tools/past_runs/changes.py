"""Writes an upgrade's files, all or none, and keeps those that it replaces."""

import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

Changes = dict[Path, bytes | None]  # what each file is to hold, in the order of writing; None removes it


def as_json(value: dict) -> bytes:
    return json.dumps(value, indent=2).encode()


def is_needed(path: Path, content: bytes | None) -> bool:
    present = path.read_bytes() if path.exists() else None
    return content != present


def write(folder: Path, changes: Changes, keep_in: Path) -> None:
    """Undoing takes renames only, and so works on a full disk."""
    scratch = folder / "upgrade.partial"
    with ExitStack() as undo:
        undo.callback(scratch.unlink, missing_ok=True)
        for path, content in changes.items():
            if path.exists():
                kept = keep_in / path.relative_to(folder)
                shutil.copy2(path, scratch)
                os.renames(scratch, kept)
                undo.callback(os.renames, kept, path)
            else:
                undo.callback(path.unlink, missing_ok=True)
            if content is None:
                path.unlink()
            else:
                scratch.write_bytes(content)
                os.renames(scratch, path)
        undo.pop_all()

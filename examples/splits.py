"""Writes an example's rows as a folder that `--dataset_name FOLDER --dataset_eval_split validation` reads."""

import json
from pathlib import Path


def write_splits(out: Path, **splits: list[dict]) -> None:
    """One JSON lines file for each split. A file that holds other rows is never replaced."""
    texts = {}
    for name, rows in splits.items():
        path = out / f"{name}.jsonl"
        texts[path] = "".join(json.dumps(row) + "\n" for row in rows)
        if not rows:
            raise SystemExit(f"error: {path} would have no rows")
        if path.exists() and path.read_text() != texts[path]:
            raise SystemExit(f"error: {path} holds other rows: remove it, or choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text)
        print(f"wrote {len(text.splitlines())} rows to {path}")

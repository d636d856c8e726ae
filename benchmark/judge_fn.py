"""A Python function as a judge. It is written and called like the scripts' `--reward_fn`."""

import runpy
import sys
from pathlib import Path

import numpy as np

from .files import Row


class ScoreFunction:
    def __init__(self, flag: str, spec: str) -> None:
        self.title = f"{flag} {spec}"
        path, _, name = spec.rpartition(":")
        if not Path(path).is_file():
            sys.exit(f"error: {self.title} names no file: write path/to/file.py:name")
        sys.path.append(str(Path(path).parent))  # it may import its neighbours
        try:
            self.function = runpy.run_path(path)[name]
        except (Exception, SystemExit) as error:
            sys.exit(f"error: cannot load {self.title}: {error!r}")

    def __call__(self, records: list[Row], texts: list[str]) -> list[float]:
        """The score of each text, as the answer to its row of the dataset."""
        names = {name for record in records for name in record}
        columns: Row = {name: [record.get(name) for record in records] for name in names}
        columns["prompts"] = columns.pop("prompt")
        columns["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(columns["prompts"], texts, strict=True)
        ]
        try:
            scores = np.array(self.function(**columns), float)
        except (Exception, SystemExit) as error:
            sys.exit(f"error: {self.title}, given the keywords {sorted(columns)}: {error!r}")
        if scores.shape != (len(texts),) or not np.isfinite(scores).all():
            sys.exit(f"error: {self.title} must give one finite number for each of {len(texts)} completions")
        return scores.tolist()

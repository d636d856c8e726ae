"""What learn_calculator.py and learn_treasure.py share: running a script, and reading its evaluations."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from benchmark.stats import proportion

ROOT = Path(__file__).parent.parent


def train(script: str, model: str | Path, data: Path, folder: Path, *flags: str) -> None:
    """Print the command, and run it. One that was stopped goes on."""
    words = [f"{ROOT / script}", "--model_name_or_path", f"{model}", "--dataset_name", f"{data}"]
    words += ["--output_dir", f"{folder}", "--resume", *flags]
    print("python", shlex.join(words), flush=True)
    status = subprocess.run([sys.executable, *words]).returncode
    if status != 0:
        sys.exit(status)


def pass_rates(folder: Path) -> list[float]:
    """A run's held-out success at each evaluation."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [line["eval/pass@1"] for line in lines if "eval/pass@1" in line]


def with_interval(rate: float, num_rows: int) -> str:
    """Wilson's 95% interval."""
    share, low, high = proportion(rate, num_rows)
    return f"{share:.0%} ({low:.0%} to {high:.0%})"

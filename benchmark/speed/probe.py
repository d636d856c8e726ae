"""Runs a Python file unchanged and measures it from one optimizer step to the next, the same way for both sides.

python -m benchmark.speed.probe STEPS.json FILE.py [the file's arguments]
"""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
from torch._dynamo.utils import calculate_time_spent
from torch.optim.optimizer import register_optimizer_step_post_hook


def take_memory() -> dict[str, int]:
    """Bytes held now, and at most since the last call: allocated on the GPU, or else resident in this process."""
    if torch.cuda.is_available():
        memory = {"held": torch.cuda.memory_allocated(), "peak": torch.cuda.max_memory_allocated()}
        torch.cuda.reset_peak_memory_stats()
        return memory
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")  # Linux restarts VmHWM
    held_kib = int(status["VmRSS"].split()[0])
    peak_kib = int(status["VmHWM"].split()[0])
    return {"held": 1024 * held_kib, "peak": 1024 * peak_kib}


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    output = Path(sys.argv[1])
    sys.argv = sys.argv[2:]
    tokens = {"train": 0, "inference": 0}  # running totals
    steps = []
    embed = torch.nn.Embedding.forward

    def count(layer: torch.nn.Embedding, ids: torch.Tensor) -> torch.Tensor:  # a GPT-NeoX backbone has exactly one
        if not torch.compiler.is_compiling():  # or each new total would be compiled anew
            kind = "train" if torch.is_grad_enabled() else "inference"
            tokens[kind] += ids.numel()
        return embed(layer, ids)

    def record(*_: object) -> None:
        compiling = calculate_time_spent()["total_wall_time"]
        steps.append({"clock": clock() - compiling, "compiling": compiling, **tokens, **take_memory()})

    torch.nn.Embedding.forward = count  # type: ignore[assignment]  # a hook on all modules would slow decoding
    register_optimizer_step_post_hook(record)
    runpy.run_path(sys.argv[0], run_name="__main__")
    output.write_text(json.dumps(steps))


if __name__ == "__main__":
    main()

"""What the figures were measured on, and how fast it multiplies matrices."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch

from benchmark.speed.probe import clock


def matmul_rate(bf16: bool) -> float:
    """FLOP/s of the fastest of 20 large square products."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    n = 8192 if device == "cuda" else 2048
    dtype = torch.bfloat16 if bf16 else torch.float32
    a, b, product = torch.randn(3, n, n, device=device, dtype=dtype)
    seconds = []
    for _ in range(20):
        start = clock()
        torch.mm(a, b, out=product)
        seconds.append(clock() - start)
    return 2 * n**3 / min(seconds)


def describe() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}; {libraries}"
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads; {libraries}"


def cpu_seconds_of_others() -> float:
    """CPU time so far of everything but this process and its finished children."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    everything = (user + nice + system) / os.sysconf("SC_CLK_TCK")
    ours = os.times()
    return everything - (ours.user + ours.system + ours.children_user + ours.children_system)


@contextmanager
def warn_if_busy() -> Iterator[None]:
    """Threads wait for each other, so on two cores one other busy process can triple a time."""
    began = clock()
    others_before = cpu_seconds_of_others()
    yield
    cores = (cpu_seconds_of_others() - others_before) / (clock() - began)
    if cores > 0.1:
        print(f"(warning: other processes used {cores:.1f} cores meanwhile) ", end="")

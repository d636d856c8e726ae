"""The count of memory on fake tensors."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT

from benchmark.speed.memory import Peak


def test_the_peak_counts_each_storage_once_and_forgets_freed_ones():
    weight = torch.zeros(1000)
    with Peak([weight]) as memory:
        first = weight + 1  # 4,000 bytes
        view = first[:10]
        del first, view
        second = weight.double()  # 8,000
        third = second[:500] * 2  # 4,000
    assert memory.peak == second.nbytes + third.nbytes == 12_000


@pytest.mark.slow
def test_every_gpu_preset_fits():
    """The command fails if one does not."""
    table = subprocess.check_output([sys.executable, "-m", "benchmark.speed.memory"], cwd=ROOT, text=True)
    assert table.count(" + ") == 6 * 6 + 4 + 2  # the stages of TL;DR and HH, of UltraFeedback, and of GSM8K

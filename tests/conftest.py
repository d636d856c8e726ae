import os
import tempfile

# Set before any library reads them. The cache is this test process's own, and goes when it ends.
CACHE = tempfile.TemporaryDirectory()
os.environ.update(
    HF_DATASETS_CACHE=CACHE.name,
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    PYTORCH_NVML_BASED_CUDA_CHECK="1",  # asking for a GPU must not start CUDA, which survives no fork
    GLOO_SOCKET_IFNAME="lo",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

import pytest  # noqa: E402
from tiny import World  # noqa: E402

pytest.register_assert_rewrite("helpers", "variant_support")


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture
def accelerator():
    """For tests that call a script's helpers in this process."""
    from accelerate import Accelerator

    return Accelerator(cpu=True)

import gc
import os
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the simulator's products are tiny, and tests run side by side
os.environ.setdefault("TILEWRIGHT_CACHE", str(Path(__file__).parents[1] / "build" / "kernels"))

import pytest
import torch
from hypothesis import HealthCheck, settings

import tilewright as tw

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # at its default, the collector spends much of the time on PyTorch and the kept kernels


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU")
    config.addinivalue_line("markers", "nvrtc: compiles for a GPU, which needs Linux")
    config.addinivalue_line("markers", "slow: runs under `make test-all`, and not under `make test`")
    config.addinivalue_line("markers", "small: the GPU side of a test that also runs in the simulator")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HOPPER:
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("nvrtc") and sys.platform != "linux":
        pytest.skip("needs NVRTC")


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """What earlier files have imported and compiled stays, so no later collection needs to walk it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def verified(request, monkeypatch):
    """The tests of the language and the compiler check the IR after every pass."""
    if request.path.parent.name in ("language", "compiler", "ir", "simulator") or request.path.stem == "test_tutorials":
        monkeypatch.setenv("TILEWRIGHT_VERIFY_IR", "1")


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.small])])
def device(request):
    """Runs a test in the simulator, and again on the GPU where there is one."""
    if request.param == "gpu":
        yield torch.device("cuda", torch.cuda.current_device())
        torch.cuda.synchronize()
    else:
        with tw.simulate():
            yield torch.device("cpu")

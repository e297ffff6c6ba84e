"""Without NVIDIA's libraries the simulator works, and whatever needs them says what to install."""

from enum import IntEnum
from types import SimpleNamespace

import pytest
import torch
from programs import python

from tilewright._runtime import driver, nvrtc

WITHOUT_CUDA = """
import sys
sys.modules["cuda"] = None  # its import now fails, as on macOS

import pytest, torch
import tilewright as tw
from tilewright._tools.racy_kernel import copy_rows
from tilewright._runtime import driver

a = torch.randint(-3, 4, (64, 64)).bfloat16()
with tw.simulate() as simulation:
    assert torch.equal(tw.matmul(a, a, out_dtype=torch.float32), a.float() @ a.float())
assert len(simulation.launches) == 1

kernel = tw.compile(copy_rows)
assert "__global__" in kernel.get_kernel_source()
with pytest.raises(RuntimeError, match="needs NVRTC.*pip install"):
    kernel.get_resources()
with pytest.raises(RuntimeError, match="pip install cuda-bindings"):
    driver.driver_version()
"""


def test_without_the_bindings():
    python("-c", WITHOUT_CUDA)


@pytest.mark.nvrtc
def test_bindings_without_nvrtc(monkeypatch):
    def absent():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", absent)
    with pytest.raises(RuntimeError, match=r'pip install cuda-bindings "cuda-toolkit\[nvrtc\]"'):
        nvrtc._library.__wrapped__()


@pytest.mark.nvrtc
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_bindings_without_a_driver():
    with pytest.raises(RuntimeError, match="install NVIDIA's driver"):
        driver.driver_version()


IMPORTING = """
import sys, torch
before = set(sys.modules)
import tilewright, tilewright.language
assert not torch.cuda.is_initialized()
print(*set(sys.modules) - before)
"""


def test_importing_loads_nothing_slow():
    added = python("-c", IMPORTING).stdout.split()
    slow = "cuda", "ml_dtypes", "torch._dynamo", "torch.distributed", "sympy", "triton", "typer", "rich"
    assert "tilewright" in added and not [name for name in added if name.startswith(slow)]


PLANNING = """
import sys, torch, tilewright as tw
square = torch.ones(64, 64, dtype=torch.bfloat16)
with tw.simulate():
    assert (tw.matmul(square, square) == 64).all()
print(*sys.modules)
"""


def test_a_first_call_loads_no_symbolic_shapes():
    """Many functions of PyTorch import them if they get a meta tensor, which can take seconds."""
    assert "sympy" not in python("-c", PLANNING).stdout.split()


@pytest.mark.parametrize(
    ("compiler", "message"), [(13, "supports CUDA 12, and cannot load what NVRTC 13"), (12, "reports")]
)
def test_a_compiler_that_is_newer_than_the_driver(monkeypatch, compiler, message):
    failure = IntEnum("CUresult", ["CUDA_ERROR_INVALID_IMAGE"])(1)
    cuda = SimpleNamespace(cuModuleLoadData=lambda cubin: (failure, None), cuDriverGetVersion=lambda: (0, 12080))
    monkeypatch.setattr(driver, "library", lambda: cuda)
    monkeypatch.setattr(nvrtc, "version", lambda: (compiler, 9))
    with pytest.raises(RuntimeError, match=f"{message}.*CUDA_ERROR_INVALID_IMAGE"):
        driver._load_module(b"")


@pytest.mark.nvrtc
def test_nvrtc_writes_into_no_bytes_object(monkeypatch):
    """Python shares those of one byte, which is the size of an empty log."""
    library, buffers = nvrtc._library(), []
    get_log = library.nvrtcGetProgramLog
    monkeypatch.setattr(
        library, "nvrtcGetProgramLog", lambda program, log: buffers.append(log) or get_log(program, log)
    )
    assert ".entry nothing" in nvrtc.compile_cuda('extern "C" __global__ void nothing() {}', "sm_80").ptx
    assert [type(buffer) for buffer in buffers] == [bytearray]

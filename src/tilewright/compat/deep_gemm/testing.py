"""The helpers of DeepGEMM's tests: an error measure, and two ways to time a call on the GPU."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.timing import KernelTime, Stopwatch, profile_kernels
from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
__all__ = ["bench", "bench_kineto", "calc_diff", "count_bytes", "get_arch_major", "ignore_env", "test_filter"]

_HOPPER = 9
_NAME_LENGTH = 100  # DeepGEMM searches a printed table, which cuts the kernels' names here


def calc_diff(x: Tensor, y: Tensor) -> Tensor | float:
    """1 - 2Σxy / Σ(x² + y²): 0 for equal tensors and 1 for unrelated ones."""
    x, y = x.double(), y.double()
    energy = (x.square() + y.square()).sum()
    return 1 - 2 * (x * y).sum() / energy if energy else 0.0


def count_bytes(*tensors: Any) -> int:
    """The total size of these tensors. Enters lists and tuples, and skips None."""
    return sum(count_bytes(*x) if isinstance(x, list | tuple) else x.nbytes for x in tensors if x is not None)


def get_arch_major() -> int:
    """The GPU's major compute capability. Without a GPU it is the simulator's."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else _HOPPER


def test_filter(condition: Callable[[], bool]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator: the function does nothing unless `condition()` holds when it is called."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) if condition() else None)

    return decorate


vars(test_filter)["__test__"] = False  # or pytest collects it from any file that imports it


def ignore_env(name: str, condition: Callable[[], bool]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator: if `condition()` holds, the function runs without this environment variable."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            hidden = os.environ.pop(name, None) if condition() else None
            try:
                return function(*args, **kwargs)
            finally:
                if hidden is not None:
                    os.environ[name] = hidden

        return call

    return decorate


def _require_gpu(function: str) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"{function} times kernels on a GPU, and PyTorch finds none")


def _zero_fill(size: float) -> None:
    torch.zeros(int(size) // 4, dtype=torch.int32, device="cuda")


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """Mean seconds of a call, by CUDA events around all the calls."""
    _require_gpu("bench")
    torch.cuda.synchronize()
    _zero_fill(256e6)  # empties the L2 cache
    for _ in range(num_warmups):
        fn()
    if high_precision:  # the host queues the calls while the GPU is busy, so its own time is not counted
        square = torch.ones(8192, 8192, dtype=torch.float32, device="cuda")
        torch.mm(square, square)
    watch = Stopwatch(torch.device("cuda"))
    for _ in range(num_tests):
        fn()
    watch.lap()
    return watch.microseconds()[0] / 1e6 / num_tests


@contextmanager
def _silence() -> Iterator[None]:
    """Drop all output, that of C++ code too."""
    with open(os.devnull, "w") as null, ExitStack() as restore:
        for descriptor, stream in (1, sys.stdout), (2, sys.stderr):
            stream.flush()
            saved = os.dup(descriptor)
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, descriptor)
            restore.callback(stream.flush)
            os.dup2(null.fileno(), descriptor)
        yield


def _mean_seconds(kernels: list[KernelTime], name: str, several: bool) -> float:
    matches = [kernel for kernel in kernels if name in kernel.name[:_NAME_LENGTH]]
    names = sorted({kernel.name for kernel in matches})
    if len(names) > 1 and not several:
        raise AssertionError(f"more than one kernel has {name!r} in its name: {names}")
    return sum(kernel.microseconds for kernel in matches) / 1e6 / len(matches) if matches else 0


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """Mean seconds per launch of the kernel whose name contains the string, or 0 if none does; a tuple for a tuple."""
    if os.environ.get("DG_USE_NVIDIA_TOOLS", "0") not in ("", "0"):  # they cannot run beside PyTorch's profiler
        return 1 if isinstance(kernel_names, str) else (1,) * len(kernel_names)
    _require_gpu("bench_kineto")
    fn()

    def run_tests() -> None:
        for _ in range(num_tests):
            if flush_l2:
                _zero_fill(8e9)  # far more than the cache: it also lets the chip cool
            if barrier:
                torch.cuda._sleep(20_000_000)  # about 10 ms, in which every rank's host gets ahead of its GPU
                barrier()
            fn()

    with _silence() if suppress_kineto_output else nullcontext():
        kernels = profile_kernels(run_tests, rehearse=True, trace_path=trace_path)
    if isinstance(kernel_names, str):
        return _mean_seconds(kernels, kernel_names, with_multiple_kernels)
    return tuple(_mean_seconds(kernels, name, with_multiple_kernels) for name in kernel_names)

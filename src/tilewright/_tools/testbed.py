"""Where `fmha` and `sweep` run our kernels, on a Hopper GPU or else in the simulator, and how they time them there."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import pairwise

import torch

from tilewright._cli.terminal import cores, hopper
from tilewright._cli.warm import compile_kernels
from tilewright._runtime.kernel import collecting, is_cached, load
from tilewright._runtime.simulation import simulate

_CYCLES_PER_MICROSECOND = 1800
_MOST_COMPILERS = 16  # each holds its own PyTorch


def pytorch_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """On the axes that `tw.attention` takes."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class Testbed:
    def __init__(self) -> None:
        self.device = hopper() or torch.device("cpu")
        self.is_simulated = self.device.type == "cpu"
        self.gpu_name = None if self.is_simulated else torch.cuda.get_device_name(self.device)

    def kernels(self) -> AbstractContextManager[object]:
        """Within this, library calls on `device` run our kernels."""
        return simulate() if self.is_simulated else nullcontext()

    def compile_ahead(self, calls: Iterable[Callable[[torch.device], object]]) -> None:
        """Compiles on all cores, and loads, the kernels that these calls will need. Each is tried on meta tensors."""
        if self.is_simulated:
            return
        with collecting() as wanted:
            for call in calls:
                with suppress(RuntimeError, ValueError):  # the real call will fail too, and be reported as its case
                    call(torch.device("meta"))
        kernels = list(dict.fromkeys(wanted))
        with suppress(RuntimeError, ValueError):
            compile_kernels([kernel for kernel in kernels if not is_cached(kernel)], min(cores(), _MOST_COMPILERS))
            for kernel in kernels:
                load(kernel, self.device)

    def is_usable(self) -> bool:
        """After an illegal access, every CUDA call of the process fails."""
        try:
            if not self.is_simulated:
                torch.cuda.synchronize(self.device)
        except RuntimeError:
            return False
        return True


class Stopwatch:
    """Times consecutive stretches of work on a device, from its creation to each `lap`, without waiting for any."""

    def __init__(self, device: torch.device, head_start: float = 0) -> None:
        """A GPU first idles for `head_start` microseconds, so that the host's time to launch is not counted."""
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._instants: list[float] = []
        if self._on_gpu and head_start > 0:
            torch.cuda._sleep(int(head_start * _CYCLES_PER_MICROSECOND))
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._instants.append(time.perf_counter())

    def microseconds(self) -> list[float]:
        if not self._on_gpu:
            return [(end - start) * 1e6 for start, end in pairwise(self._instants)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in pairwise(self._events)]

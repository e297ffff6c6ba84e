"""Where the tools run our kernels: on a Hopper GPU, or else in the simulator."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from tilewright._ops.route import gpu_has_kernels
from tilewright._ops.warmup import compile_kernels, kernels_for
from tilewright._runtime.kernel import is_cached, load
from tilewright._runtime.processes import cores
from tilewright._runtime.simulation import simulate

_MAX_COMPILERS = 16  # each holds its own PyTorch


def hopper() -> torch.device | None:
    """The current GPU, if our kernels run on it."""
    if torch.cuda.is_available() and gpu_has_kernels(index := torch.cuda.current_device()):
        return torch.device("cuda", index)
    return None


def _try_on_meta(call: Callable[[torch.device], object]) -> None:
    with suppress(RuntimeError, ValueError):  # the real call will fail too, and be reported as its case
        call(torch.device("meta"))


def pytorch_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    """On the axes that `tw.attention` takes."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def is_usable(device: torch.device) -> bool:
    """After an illegal access, every CUDA call of the process fails."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


class Testbed:
    def __init__(self) -> None:
        self.device = hopper() or torch.device("cpu")
        self.is_simulated = self.device.type == "cpu"
        self.gpu_name = None if self.is_simulated else torch.cuda.get_device_name(self.device)

    def kernels(self) -> AbstractContextManager[object]:
        """Within this, library calls on `device` run our kernels."""
        return simulate() if self.is_simulated else nullcontext()

    def compile_ahead(self, calls: Iterable[Callable[[torch.device], object]]) -> Iterator[None]:
        """Compiles on all cores, and loads, the kernels that these calls will need. It yields after each."""
        if self.is_simulated:
            return
        kernels = kernels_for(partial(_try_on_meta, call) for call in calls)
        with suppress(RuntimeError, ValueError):
            missing = [kernel for kernel in kernels if not is_cached(kernel)]
            yield from compile_kernels(missing, min(cores(), _MAX_COMPILERS))
            for kernel in kernels:
                load(kernel, self.device)

    def is_usable(self) -> bool:
        return is_usable(self.device)

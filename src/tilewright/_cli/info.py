"""`tilewright info`: what this machine offers."""

import platform
from collections.abc import Callable

import torch
from rich.table import Table

from tilewright import __version__
from tilewright._cli.cache import describe_cache
from tilewright._cli.terminal import say
from tilewright._ops.route import gpu_has_kernels
from tilewright._runtime import driver, nvrtc


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    served_by = "our kernels" if gpu_has_kernels(index) else "plain PyTorch, since our kernels need Hopper"
    sizes = f"sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name} ({sizes}); the library's functions run on {served_by}"


def _no_gpu() -> str:
    cause = "none found" if torch.version.cuda else "none, since this PyTorch is built without CUDA"
    return f"{cause}; kernels run in the simulator"


def _version(ask: Callable[[], tuple[int, int]], prefix: str = "") -> str:
    try:
        return "{}{}.{}".format(prefix, *ask())
    except RuntimeError as error:
        return f"unavailable: {error}"


def info() -> None:
    """Print the GPU, the driver, NVRTC, and the kernel cache's place and size."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Tilewright", __version__)
    table.add_row("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    table.add_row("PyTorch", torch.__version__)
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            table.add_row(f"GPU {index}", _gpu(index))
    else:
        table.add_row("GPU", _no_gpu())
    table.add_row("Driver", _version(driver.driver_version, "for CUDA "))
    table.add_row("NVRTC", _version(nvrtc.version))
    table.add_row("Cache", describe_cache())
    say(table)

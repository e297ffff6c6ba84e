"""Fast Hopper kernels for PyTorch, the tile language that they are written in, and its simulator."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "KernelError",
    "SimulationError",
    "attention",
    "autotune",
    "compat",
    "compile",
    "gated_linear",
    "grouped_matmul",
    "index_scores",
    "jit",
    "latent_attention",
    "masked_matmul",
    "matmul",
    "moe",
    "nn",
    "quantize",
    "simulate",
    "sparse_attention",
    "store_latent",
    "top_indices",
]  # each is imported in _api.py

# PyTorch takes seconds to import, and neither the command line nor the processes under `tilewright run` should
# wait for it. So until the program has imported it, our names load on first use.
if TYPE_CHECKING or "torch" in sys.modules:
    from tilewright._api import *
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
        if name == "compat":  # needs no PyTorch
            return import_module("tilewright.compat")
        value = globals()[name] = getattr(import_module("tilewright._api"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

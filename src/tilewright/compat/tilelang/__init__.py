"""TileLang's names, for the tile language and its compiler."""

# ruff: noqa: F401

import sys as _sys

from tilewright.compat._hooks.drop_in import LIBRARIES, not_offered
from tilewright.compat.tilelang import autotuner, contrib, env, language, layout, math, profiler, transform, tvm, utils
from tilewright.compat.tilelang._tvm_finder import TvmFinder as _TvmFinder
from tilewright.compat.tilelang.jit import compile, jit, par_compile
from tilewright.compat.tilelang.math import cdiv, next_power_of_2
from tilewright.compat.tilelang.transform import PassConfigKey
from tilewright.compat.tilelang.tvm import DataType
from tilewright.language._autotune import autotune
from tilewright.language._jit_kernel import JITKernel
from tilewright.language._profiler import Profiler, TensorSupplyType

__version__ = LIBRARIES["tilelang"].version
__getattr__ = not_offered(__name__)

_sys.meta_path.append(_TvmFinder())


def set_log_level(level: object) -> None:
    """Nothing is logged."""


def disable_cache() -> None:
    """The cache is keyed by a kernel's CUDA text, so it is never stale and stays on."""


enable_cache = disable_cache

"""TileLang's names, for the tile language and its compiler."""

# ruff: noqa: F401

from tilewright.compat._hooks.drop_in import LIBRARIES, not_offered
from tilewright.compat.tilelang import autotuner, language, layout, math, profiler, tvm
from tilewright.compat.tilelang.math import cdiv, next_power_of_2
from tilewright.language._autotune import autotune
from tilewright.language._jit import compile, jit, par_compile
from tilewright.language._jit_kernel import JITKernel
from tilewright.language._profiler import Profiler, TensorSupplyType

__version__ = LIBRARIES["tilelang"].version
__getattr__ = not_offered(__name__)


class _AnyKey(type):
    def __getattr__(cls, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name.lower().replace("_", ".", 1)


class PassConfigKey(metaclass=_AnyKey):
    """Has every member, each equal to its key: `TL_ENABLE_FAST_MATH` is "tl.enable_fast_math"."""


def set_log_level(level: object) -> None:
    """Nothing is logged."""


def disable_cache() -> None:
    """The cache is keyed by a kernel's CUDA text, so it is never stale and stays on."""


enable_cache = disable_cache

"""`tw.compile` and `tw.jit`: from a traced program to something to call."""

import functools
from collections.abc import Callable
from typing import Any

from tilewright._ir.program import Program
from tilewright._runtime.kernel import Kernel


def compile(func: Program) -> Kernel:
    """A kernel that runs on the GPU for CUDA tensors, and in the simulator for CPU tensors."""
    if not isinstance(func, Program):
        raise TypeError(f"compile takes a @T.prim_func, not {func!r}")
    return Kernel.of(func)


def jit(func: Callable[..., Program]) -> Callable[..., Kernel]:
    """Decorates a function that returns a `@T.prim_func`. A call returns the kernel, and remembers it."""

    @functools.wraps(func)
    def build(*args: Any, **kwargs: Any) -> Kernel:
        return compile(func(*args, **kwargs))

    return functools.lru_cache(maxsize=None, typed=True)(build)

"""What Python's syntax on the IR's values calls: `a + b`, `T.float32(a)`, `X[i] = a`.

Those functions need all of the IR, and the values' classes lie at its bottom. So the classes look them up here, and the
modules above fill them in.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class _Overloads:
    # From `arith`
    is_scalar: Callable[[Any], bool]
    lift: Callable[..., Any]
    cast: Callable[..., Any]
    convert: Callable[..., Any]
    pair: Callable[..., Any]
    unary: Callable[..., Any]
    binary: Callable[..., Any]
    rebuild: Callable[..., Any]
    # From `linear`, `program` and `builder`
    combine: Callable[..., Any]
    new_size: Callable[..., Any]
    store: Callable[..., None]

    def provide(self, function: Function) -> Function:
        setattr(self, function.__name__, function)
        return function


overloads = _Overloads()

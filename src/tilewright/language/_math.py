"""Scalar functions. On Python numbers alone, the integer ones give Python numbers."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.dtypes import as_dtype, boolean, float8_e5m2, float64, int64
from tilewright._ir.expr import Expr
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assert


def _run_time(*values: Any) -> bool:
    return any(isinstance(value, Expr) for value in values)


def _function(op: str) -> Callable[..., Expr]:
    return lambda *values: arith.call(op, *values)


exp, log, log2, sqrt, rsqrt = map(_function, ("exp", "log", "log2", "sqrt", "rsqrt"))
tanh, sin, cos, erf, pow, fma = map(_function, ("tanh", "sin", "cos", "erf", "pow", "fma"))
floor, ceil, rint = map(_function, ("floor", "ceil", "rint"))
fast_log2, fast_rcp, fast_tanh, rounded_mul = map(_function, ("fast_log2", "fast_rcp", "fast_tanh", "rounded_mul"))


def exp2(x: Any) -> Expr:
    """One instruction in float32, which flushes results below 2**-126 to zero."""
    return arith.call("exp2" if arith.lift(x).dtype is float64 else "fast_exp2", x)


def sigmoid(x: Any) -> Expr:
    value = arith.lift(x)
    wide = value if value.dtype is float64 else value.astype("float32")
    return (1 / (1 + exp(-wide))).astype(value.dtype if value.dtype.is_float else "float32")


def abs(x: Any) -> Any:
    return builtins.abs(x)


def max(a: Any, b: Any) -> Any:
    return arith.binary("max", a, b) if _run_time(a, b) else builtins.max(a, b)


def min(a: Any, b: Any) -> Any:
    return arith.binary("min", a, b) if _run_time(a, b) else builtins.min(a, b)


def clamp(x: Any, min_val: Any, max_val: Any) -> Any:
    return min(max(x, min_val), max_val)


floordiv, floormod, shift_left, shift_right = operator.floordiv, operator.mod, operator.lshift, operator.rshift


def truncdiv(a: Any, b: Any) -> Any:
    """C's `/`, which rounds towards zero."""
    return arith.binary("truncdiv", a, b) if _run_time(a, b) else int(arith.binary("truncdiv", a, b))


def truncmod(a: Any, b: Any) -> Any:
    """C's `%`, whose result has the sign of `a`."""
    return arith.binary("truncmod", a, b) if _run_time(a, b) else int(arith.binary("truncmod", a, b))


def ceildiv(a: Any, b: Any) -> Any:
    if _run_time(a, b) and arith.lift(b).lo >= 0:
        return (a + (b - 1)) // b
    return -(-a // b)


def if_then_else(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Evaluates only the side that it picks."""
    return arith.select(condition, chosen, otherwise) if _run_time(condition) else chosen if condition else otherwise


def cast(value: Any, dtype: Any) -> Expr:
    return arith.cast(value, as_dtype(dtype))


def Cast(dtype: Any, value: Any) -> Expr:
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Expr:
    """The same bits as another type. The type may come first."""
    value, dtype = (dtype, value) if isinstance(value, str) else (value, dtype)
    return arith.reinterpret(value, as_dtype(dtype))


def infinity(dtype: Any) -> Expr:
    if as_dtype(dtype) is float8_e5m2:  # a conversion would saturate
        return reinterpret(cast(0x7C, "uint8"), float8_e5m2)
    return cast(math.inf, dtype)


def assume_within(value: Any, low: int, high: int | None = None) -> Expr:
    """Promises that an integer lies in `low..high`, so that divisions and bounds checks on it get cheaper."""
    known = arith.lift(value)
    return arith.within(known, low, known.dtype.limits[1] if high is None else high)


def opaque(value: Any) -> Expr:
    """The same integer, whose origin NVRTC cannot see.

    NVRTC moves what it can out of a loop, and may fill the registers with it. What uses this value stays inside.
    """
    known = arith.lift(value)
    if not known.dtype.is_integer:
        raise KernelError(f"T.opaque takes an integer, not {known.dtype}")
    return arith.cast(arith.rebuild("opaque", (arith.cast(known, int64),), int64), known.dtype)


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel where the condition is false."""
    builder.emit(Assert(arith.cast(condition, boolean), msg or "a device assertion failed"))

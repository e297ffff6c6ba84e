"""Scalar functions. On Python numbers alone, the integer ones give Python numbers."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.dtypes import as_dtype, boolean, float8_e5m2, float32, float64, int32, int64, uint32
from tilewright._ir.expr import Expr
from tilewright._ir.integers import cdiv
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assert
from tilewright._ir.tracer import active
from tilewright.language._scopes import current, is_tracing


def _run_time(*values: Any) -> bool:
    return any(isinstance(value, Expr) for value in values)


def float_function(op: str) -> Callable[..., Expr]:
    return lambda *values: active.tracer.computed(arith.call(op, *values))


def _binary(op: str, a: Any, b: Any) -> Expr:
    return active.tracer.computed(arith.binary(op, a, b))


exp, log, log2, sqrt, rsqrt = map(float_function, ("exp", "log", "log2", "sqrt", "rsqrt"))
tanh, sin, cos, erf, pow, fma = map(float_function, ("tanh", "sin", "cos", "erf", "pow", "fma"))
floor, ceil, rint = map(float_function, ("floor", "ceil", "rint"))
fast_log2, fast_rcp, fast_tanh = map(float_function, ("fast_log2", "fast_rcp", "fast_tanh"))


def rounded_mul(*values: Any) -> Expr:
    """A product that never fuses with a sum."""
    is_double = any(arith.lift(value).dtype is float64 for value in values)
    return float_function("rounded_mul64" if is_double else "rounded_mul")(*values)


def saturate_int8(x: Any) -> Expr:
    """The nearest int8, with ties to even. A NaN gives 0."""
    return float_function("saturate_int8")(arith.cast(x, float32))


def exp2(x: Any) -> Expr:
    """One instruction in float32, which flushes results below 2**-126 to zero."""
    return float_function("exp2" if arith.lift(x).dtype is float64 else "fast_exp2")(x)


def sigmoid(x: Any) -> Expr:
    value = arith.lift(x)
    wide = value if value.dtype is float64 else value.astype("float32")
    return (1 / (1 + exp(-wide))).astype(value.dtype if value.dtype.is_float else "float32")


def abs(x: Any) -> Any:
    return builtins.abs(x)


def max(a: Any, b: Any) -> Any:
    if _run_time(a, b):
        return _binary("max", a, b)
    return b if a != a else builtins.max(a, b)  # NaN is skipped, as at run time


def min(a: Any, b: Any) -> Any:
    if _run_time(a, b):
        return _binary("min", a, b)
    return b if a != a else builtins.min(a, b)


def clamp(x: Any, min_val: Any, max_val: Any) -> Any:
    return min(max(x, min_val), max_val)


floordiv, floormod, shift_left, shift_right = operator.floordiv, operator.mod, operator.lshift, operator.rshift


def truncdiv(a: Any, b: Any) -> Any:
    """C's `/`, which rounds towards zero."""
    return _binary("truncdiv", a, b) if _run_time(a, b) else int(arith.binary("truncdiv", a, b))


def truncmod(a: Any, b: Any) -> Any:
    """C's `%`, whose result has the sign of `a`."""
    return _binary("truncmod", a, b) if _run_time(a, b) else int(arith.binary("truncmod", a, b))


def ceildiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up. No step of it overflows."""
    return _binary("ceildiv", a, b) if _run_time(a, b) else cdiv(a, b)


def _check_no_atomic_ran(condition: Expr, *sides: Any) -> None:
    """Kernels and macros pass the sides lazily, but a plain function has evaluated both by now."""
    if not is_tracing() or not (results := current().atomic_results):
        return
    used = {var for side in sides if isinstance(side, Expr) for var in side.free} - condition.free
    if any(var in results and results[var] == current().site() for var in used):
        raise KernelError("this atomic would run even where its side is not picked; mark the function with @T.macro")


def if_then_else(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Evaluates only the side that it picks."""
    if _run_time(condition):
        _check_no_atomic_ran(condition, chosen, otherwise)
        return active.tracer.computed(arith.select(condition, chosen, otherwise))
    return chosen if condition else otherwise


def cast(value: Any, dtype: Any) -> Expr:
    return arith.convert(value, as_dtype(dtype))


def Cast(dtype: Any, value: Any) -> Expr:
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Expr:
    """The same bits as another type. The type may come first."""
    value, dtype = (dtype, value) if isinstance(value, str) else (value, dtype)
    return active.tracer.computed(arith.reinterpret(value, as_dtype(dtype)))


def infinity(dtype: Any) -> Expr:
    if as_dtype(dtype) is float8_e5m2:  # a conversion would saturate
        return reinterpret(cast(0x7C, "uint8"), float8_e5m2)
    return cast(math.inf, dtype)


def assume_within(value: Any, low: int, high: int | None = None) -> Expr:
    """Promises that an integer lies in `low..high`, so that divisions and bounds checks on it get cheaper."""
    known = arith.lift(value)
    return arith.within(known, low, known.dtype.limits[1] if high is None else high)


def column_is_below(column: Any, bound: Any) -> Expr:
    """`column < bound` in a loop over a `wgmma` accumulator, as one comparison with a constant for each element."""
    own_part = column % 8 // 2 * 2  # what depends on the thread moves over to the bound
    return column // 8 * 8 + column % 2 < opaque(bound - own_part)


def float_bits(value: Any) -> Expr:
    """A float32's bits. After `T.reinterpret` NVRTC may hold an accumulator as integers, which stalls `wgmma`."""
    return arith.rebuild("float_bits", (arith.cast(value, float32),), int32)


def popcount(value: Any) -> Expr:
    """How many bits of a 32-bit integer are set."""
    known = arith.lift(value)
    if not known.dtype.is_integer or known.dtype.bits != 32:
        raise KernelError(f"T.popcount takes a 32-bit integer, not {known.dtype}")
    return arith.within(arith.rebuild("popcount", (arith.cast(known, uint32),), int32), 0, 32)


def widen_e4m3x2(word: Any, upper: Any) -> Expr:
    """The lower or the `upper` two E4M3 codes of a uint32, as two bfloat16 in a uint32. A NaN gives 480 or -480."""
    low, high = (arith.rebuild(f"widen_e4m3x2_{first}", (arith.cast(word, uint32),), uint32) for first in (0, 2))
    return arith.select(arith.cast(upper, boolean), high, low)


def mul_bfloat16x2(a: Any, b: Any) -> Expr:
    """Multiplies two pairs of bfloat16, each held in a uint32."""
    return arith.rebuild("mul_bfloat16x2", (arith.cast(a, uint32), arith.cast(b, uint32)), uint32)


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

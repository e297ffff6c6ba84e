"""TileLang's further functions of scalars and of pairs."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from tilewright import language as T
from tilewright._ir import arith
from tilewright._ir.dtypes import as_dtype
from tilewright._ir.source import KernelError
from tilewright.language._math import float_function

log1p, expm1, tan, atan, trunc, copysign = map(float_function, ("log1p", "expm1", "tan", "atan", "trunc", "copysign"))
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = operator.and_, operator.or_, operator.xor, operator.invert


def _joined(op: str, *tests: Any) -> Any:
    if not any(isinstance(test, T.Expr) for test in tests):
        return all(tests) if op == "and" else any(tests)
    return functools.reduce(functools.partial(arith.binary, op), tests)


And, Or = functools.partial(_joined, "and"), functools.partial(_joined, "or")


def Not(test: Any) -> Any:
    return arith.unary("not", test) if isinstance(test, T.Expr) else not test


def isnan(x: Any) -> T.Expr:
    value = arith.lift(x)
    return arith.binary("ne", value, value)


def isinf(x: Any) -> T.Expr:
    value = arith.lift(x)
    return arith.binary("eq", abs(value), float("inf")) if value.dtype.is_float else arith.lift(False)


def isfinite(x: Any) -> T.Expr:
    value = arith.lift(x)
    return abs(value) < float("inf") if value.dtype.is_float else arith.lift(True)


def _limit(dtype: Any, is_greatest: bool) -> T.Expr:
    kind = as_dtype(dtype)
    if not kind.is_float:
        return T.cast(arith.lift(kind.limits[is_greatest]), kind)
    import ml_dtypes  # takes most of a second, so only on demand

    largest = float(ml_dtypes.finfo(kind.numpy).max)
    return T.cast(largest if is_greatest else -largest, kind)


def max_value(dtype: Any) -> T.Expr:
    """The greatest finite value of a type."""
    return _limit(dtype, True)


def min_value(dtype: Any) -> T.Expr:
    return _limit(dtype, False)


def _to_nearest(rounding_mode: str) -> None:
    if rounding_mode != "rn":
        raise KernelError(f'only the rounding mode "rn" is offered, not {rounding_mode!r}')


def ieee_add(x: Any, y: Any, rounding_mode: str = "rn") -> T.Expr:
    """A sum that never fuses with a product."""
    _to_nearest(rounding_mode)
    is_double = T.float64 in (arith.lift(x).dtype, arith.lift(y).dtype)
    return float_function("rounded_add64" if is_double else "rounded_add")(x, y)


def ieee_sub(x: Any, y: Any, rounding_mode: str = "rn") -> T.Expr:
    kind = arith.common_type(arith.lift(x).dtype, arith.lift(y).dtype)
    return ieee_add(x, -T.cast(y, kind if kind.is_float else T.float32), rounding_mode)


def ieee_mul(x: Any, y: Any, rounding_mode: str = "rn") -> T.Expr:
    _to_nearest(rounding_mode)
    return T.rounded_mul(x, y)


def _halves(pair: Any) -> list[T.Expr]:
    kind = arith.lift(pair).dtype
    if not kind.is_pair or kind.bits != 32:
        raise KernelError(f"this function takes float16x2 or bfloat16x2, not {kind}")
    return [T.reinterpret(T.uint16(T.reinterpret(pair, T.uint32) >> at), kind.removesuffix("x2")) for at in (0, 16)]


def _on_pairs(function: Any) -> Callable[..., T.Expr]:
    return lambda *pairs: arith.lift(pairs[0]).dtype(*map(function, *map(_halves, pairs)))


abs2, max2, min2, add2, sub2, mul2 = map(_on_pairs, (abs, T.max, T.min, operator.add, operator.sub, operator.mul))

"""Signed integer sums, quotients and remainders in a normal form, in which layout arithmetic cancels."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilewright._ir.dtypes import DType
from tilewright._ir.expr import Const, Expr, Op, Sum
from tilewright._ir.overloads import overloads

Terms = list[tuple[Expr, int]]


def terms_of(value: Expr) -> tuple[Terms, int]:
    if isinstance(value, Const):
        return [], value.value
    if isinstance(value, Sum):
        return list(zip(value.args, value.factors, strict=True)), value.offset
    return [(value, 1)], 0


@overloads.provide
def combine(terms: Iterable[tuple[Expr, int]], offset: int, dtype: DType) -> Expr:
    """`offset` plus each value times its factor."""
    factors: dict[Expr, int] = {}
    for value, scale in terms:
        inner, shift = terms_of(value)
        offset += shift * scale
        for atom, factor in inner:
            factors[atom] = factors.get(atom, 0) + factor * scale
    low, span = dtype.limits[0], 1 << dtype.bits
    factors = {atom: (factor - low) % span + low for atom, factor in factors.items() if factor % span}
    offset = (offset - low) % span + low
    if not factors:
        return Const(offset, dtype)
    if offset == 0 and list(factors.values()) == [1]:
        return next(iter(factors))
    return Sum(tuple(factors), tuple(factors.values()), offset, dtype)


def _by_constant(value: Expr, op: str) -> int:
    """The positive divisor if `value` is this operation by a constant, else 0."""
    if isinstance(value, Op) and value.op == op and isinstance(value.args[1], Const):
        return max(int(value.args[1].value), 0)
    return 0


def divide(value: Expr, divisor: int) -> tuple[Expr, Expr]:
    """Python's `divmod` by a positive constant."""
    dtype = value.dtype
    terms, offset = terms_of(value)
    whole: Terms = []
    rest: Terms = []
    for atom, factor in terms:
        if factor % divisor == 0:
            whole.append((atom, factor // divisor))
        elif atom.multiple * factor % divisor == 0:
            common = math.gcd(factor, divisor)
            whole.append((Op("floordiv", (atom, Const(divisor // common, dtype)), dtype), factor // common))
        else:
            rest.append((atom, factor))
    # A negative offset stays with its terms: moving it would hide that their sum is not negative.
    carried = offset // divisor if offset >= 0 or offset % divisor == 0 or not rest else 0
    quotient, remainder = _divide_rest(rest, offset - carried * divisor, divisor, dtype)
    return combine([*whole, (quotient, 1)], carried, dtype), remainder


def _divide_rest(terms: Terms, offset: int, divisor: int, dtype: DType) -> tuple[Expr, Expr]:
    value = combine(terms, offset, dtype)
    if (bucket := value.lo // divisor) == value.hi // divisor:
        return Const(bucket, dtype), combine([(value, 1)], -bucket * divisor, dtype)
    # Low digits that cannot carry take no part in the quotient.
    for unit in sorted({math.gcd(factor, divisor) for _, factor in terms} - {1}, reverse=True):
        low = combine([term for term in terms if term[1] % unit], offset % unit, dtype)
        if low.lo >= 0 and low.hi < unit:
            high = combine([(atom, f // unit) for atom, f in terms if f % unit == 0], offset // unit, dtype)
            quotient, remainder = divide(high, divisor // unit)
            return quotient, combine([(remainder, unit), (low, 1)], 0, dtype)
    constant = Const(divisor, dtype)
    quotient, remainder = Op("floordiv", (value, constant), dtype), Op("floormod", (value, constant), dtype)
    if (inner := _by_constant(value, "floordiv")) and inner * divisor <= dtype.limits[1]:
        quotient = divide(value.args[0], inner * divisor)[0]
    if (inner := _by_constant(value, "floormod")) and inner % divisor == 0:
        remainder = divide(value.args[0], divisor)[1]
    return quotient, remainder

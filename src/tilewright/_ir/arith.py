"""Builds expressions: promotes types, folds constants and simplifies."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from tilewright._ir import linear
from tilewright._ir.dtypes import UNSIGNED, DType, boolean, float32, float64, int4, int32, int64, uint32, uint64
from tilewright._ir.expr import Const, Expr, Mutable, NegativeLiteral, Op, evaluate
from tilewright._ir.operators import OPERATORS, meaning
from tilewright._ir.overloads import overloads
from tilewright._ir.source import KernelError
from tilewright._ir.tracer import active

_COMPARISONS = ("lt", "le", "eq", "ne")
_INTEGER_ONLY = ("shl", "shr", "bitand", "bitor", "bitxor", "truncdiv", "truncmod")
_ON_TRUTH = {"bitand": "and", "bitor": "or", "bitxor": "ne"}
_TRUTHS, _INTEGERS, _SCALARS = (bool, np.bool_), (int, np.integer), (Expr, int, float, np.number, np.bool_)


@overloads.provide
def is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS)


@overloads.provide
def lift(value: Any) -> Expr:
    """An expression for a Python number: int32 where it fits, and float32."""
    if isinstance(value, Expr):
        return active.tracer.read(value) if isinstance(value, Mutable) else value
    if isinstance(value, _TRUTHS):
        return Const(value, boolean)
    if isinstance(value, _INTEGERS):
        return _integer(int(value))
    if isinstance(value, float | np.floating):
        return Const(value, float32)
    raise KernelError(f"a number is needed here, not {value!r}")


@lru_cache(maxsize=4096)
def _integer(value: int) -> Expr:
    for dtype in int32, int64, uint64:
        if dtype.limits[0] <= value <= dtype.limits[1]:
            return Const(value, dtype)
    raise KernelError(f"the integer {value} does not fit in 64 bits")


def _apply(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    if all(isinstance(arg, Const) for arg in args) and not dtype.is_narrow_float and not dtype.is_pair:
        with np.errstate(all="ignore"):
            return Const(meaning(op, dtype)(*(evaluate(arg, {}) for arg in args)), dtype)
    node = Op(op, args, dtype)
    return Const(node.lo, dtype) if dtype.is_integer and node.lo == node.hi else node


@overloads.provide
def cast(value: Any, dtype: DType) -> Expr:
    if dtype is float64 and isinstance(value, float | np.floating):  # a literal keeps all its digits
        return Const(value, float64)
    source = lift(value)
    if source.dtype is dtype:
        return Const(source.value, dtype) if isinstance(source, NegativeLiteral) else source
    if dtype.is_pair and isinstance(source, Const) and source.value == 0:
        return Op("reinterpret", (Const(0, UNSIGNED[dtype.bits]),), dtype)
    if dtype.is_pair or source.dtype.is_pair:
        raise KernelError(f"{source.dtype} cannot be converted to {dtype}; use T.reinterpret")
    if source.dtype.is_narrow_float:
        return cast(Op(f"from_{source.dtype}", (source,), float32), dtype)
    if dtype.is_narrow_float:
        return Op(f"to_{dtype}", (cast(source, float32),), dtype)
    if dtype is boolean:
        return binary("ne", source, 0)
    if dtype is int4 and source.dtype.is_float:  # as with the wider types, a float saturates and an integer wraps
        source = binary("min", binary("max", cast(source, int32), -8), 7)
    elif dtype is int4 and not -8 <= source.lo <= source.hi <= 7:
        source = (cast(source, int32) & 15 ^ 8) - 8
    return _apply("cast", (source,), dtype)


@overloads.provide
def convert(value: Any, dtype: DType) -> Expr:
    """A cast that a kernel's author has written."""
    result = cast(value, dtype)
    if isinstance(value, int) and isinstance(result, Const) and dtype.is_integer and result.value == value < 0:
        return NegativeLiteral(value, dtype)
    return active.tracer.computed(result)


def reinterpret(value: Any, dtype: DType) -> Expr:
    source = lift(value)
    if source.dtype.bits != dtype.bits:
        raise KernelError(f"{source.dtype} cannot be reinterpreted as {dtype}: their sizes differ")
    if dtype.bits == 4 and source.dtype is not dtype:
        raise KernelError(f"{source.dtype} cannot be reinterpreted as {dtype}; use T.view on their global tensor")
    if isinstance(source, Op) and source.op == "reinterpret":
        source = source.args[0]
    if source.dtype is dtype:
        return source
    result = _apply("reinterpret", (source,), dtype)
    if isinstance(result, Const) and math.isnan(result.value):  # a constant would forget which NaN it is
        return Op("reinterpret", (source,), dtype)
    return result


def bits_of(value: Expr) -> Expr:
    return reinterpret(value, UNSIGNED[value.dtype.bits])


@overloads.provide
def pair(lower: Any, upper: Any, dtype: DType) -> Expr:
    if not dtype.is_pair or dtype.bits != 32:
        raise KernelError(f"{dtype} takes one value")
    packed = call(f"pack_{dtype.removesuffix('x2')}", cast(lower, float32), cast(upper, float32))
    return reinterpret(packed, dtype)


def common_type(a: DType, b: DType) -> DType:
    if a is b or b is boolean:
        return a
    if a is boolean:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if int4 in (a, b):
        return common_type(int32, b if a is int4 else a)
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    return float32 if a.is_float else a if a.startswith("u") else b


def accumulator_type(source: DType, target: DType, takes_target_in: bool = False) -> DType:
    """The type that a reduction or a scan works in: at least 32 bits, with room for the values of both.

    Where none has, as for uint64 with a signed type, it holds the source's, unless the target's old values take part.
    """
    if source.is_float or target.is_float:
        return float64 if float64 in (source, target) else float32
    low, high = min(source.limits[0], target.limits[0]), max(source.limits[1], target.limits[1])
    fitting = (x for x in (int32, uint32, int64, uint64) if x.limits[0] <= low and high <= x.limits[1])
    return next(fitting, uint64 if source is uint64 and not takes_target_in else int64)


def identity(op: str, dtype: DType) -> Expr:
    """What changes nothing in a reduction by "add", "max" or "min"."""
    if dtype.is_float:
        return cast(-0.0 if op == "add" else math.nan, dtype)  # a maximum or a minimum skips NaN
    low, high = dtype.limits
    return cast({"add": 0, "max": low, "min": high}[op], dtype)


def _promoted(*values: Any) -> tuple[tuple[Expr, ...], DType]:
    dtype = reduce(common_type, (lift(value).dtype for value in values))
    dtype = int32 if dtype is int4 else dtype
    return tuple(cast(value, dtype) for value in values), dtype


def call(op: str, *values: Any) -> Expr:
    """A floating-point function. Narrow types are computed in float32 and rounded once."""
    if not any(lift(value).dtype.is_float for value in values):
        values = tuple(cast(value, float32) for value in values)
    args, dtype = _promoted(*values)
    wide = float32 if dtype.is_narrow_float or OPERATORS[op].ptx else dtype
    result = _apply(op, tuple(cast(arg, wide) for arg in args), OPERATORS[op].result or wide)
    return result if OPERATORS[op].result else cast(result, dtype)


def _refuse_pairs(dtype: DType) -> None:
    if dtype.is_pair:
        raise KernelError(f"Python's operators do not work on {dtype}; use T.add2, T.mul2, T.max2 and their like")


@overloads.provide
def unary(op: str, value: Any) -> Expr:
    arg = lift(value)
    _refuse_pairs(arg.dtype)
    if op == "not" or (op == "invert" and arg.dtype is boolean):
        return _apply("not", (cast(arg, boolean),), boolean)
    if arg.dtype.is_float:
        if op == "invert":
            raise KernelError(f"~ needs an integer, not {arg.dtype}")
        return call(op, arg)
    if op == "abs":
        return arg if arg.lo >= 0 else binary("max", arg, unary("neg", arg))
    return binary("sub", Const(0, arg.dtype), arg) if op == "neg" else _apply(op, (arg,), arg.dtype)


@overloads.provide
def binary(op: str, left: Any, right: Any) -> Expr:
    a, b = _integer(left) if type(left) is int else left, _integer(right) if type(right) is int else right
    if isinstance(a, Expr) and isinstance(b, Expr) and a.pure and b.pure:
        return _remembered_binary(op, a, b)
    return _binary(op, left, right)


def _binary(op: str, left: Any, right: Any) -> Expr:
    if op in ("and", "or"):
        return _logical(op, cast(left, boolean), cast(right, boolean))
    (a, b), dtype = _promoted(left, right)
    _refuse_pairs(dtype)
    if dtype.is_float:
        return _on_floats(op, a, b)
    if dtype is boolean:
        if op in _ON_TRUTH:
            return binary(_ON_TRUTH[op], a, b)
        a, b = cast(a, int32), cast(b, int32)
    return _compare(op, a, b) if op in _COMPARISONS else _on_integers(op, a, b)


# Lowering works out the same layout arithmetic again for every access.
_remembered_binary = lru_cache(maxsize=1 << 14)(_binary)


def _logical(op: str, a: Expr, b: Expr) -> Expr:
    for known, other in (a, b), (b, a):
        if isinstance(known, Const):
            return other if known.value == (op == "and") else known
    return a if a is b else Op(op, (a, b), boolean)


def _on_floats(op: str, a: Expr, b: Expr) -> Expr:
    if op in _INTEGER_ONLY:
        raise KernelError(f"this operator needs integers, not {a.dtype}")
    if op == "ceildiv":
        return unary("neg", call("float_floordiv", unary("neg", a), b))
    return call(f"float_{op}" if op in ("floordiv", "floormod") else op, a, b)


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    low, high = a.lo - b.hi, a.hi - b.lo
    gap = _on_integers("sub", a, b) if a.dtype in (int32, int64) else None
    if isinstance(gap, Const) and low <= gap.value <= high:
        low = high = gap.value
    if op in ("eq", "ne"):
        decided = low == high or low > 0 or high < 0
    else:
        decided = OPERATORS[op].compute(np.sign(low), 0) == OPERATORS[op].compute(np.sign(high), 0)
    if decided:
        return Const(OPERATORS[op].compute(np.sign(low), 0), boolean)
    return Op(op, (a, b), boolean)


def _on_integers(op: str, a: Expr, b: Expr) -> Expr:
    dtype = a.dtype
    known = b.value if isinstance(b, Const) else None
    if op == "div":
        if known is None or not isinstance(a, Const):
            raise KernelError("/ on two integers is ambiguous: use //, or cast one side to a float")
        return call("div", a, b)
    if op == "pow":
        if known is None or known < 0:
            raise KernelError("an integer power needs a constant exponent that is not negative")
        return _power(a, known)
    if known == 0 and op in ("floordiv", "floormod", "ceildiv", "truncdiv", "truncmod"):
        raise KernelError("division by zero")
    if op == "ceildiv" and known is not None and known > 0 and a.multiple % known == 0:
        return _on_integers("floordiv", a, b)
    if op == "ceildiv" and b.lo >= 0 and a.lo > dtype.limits[0] - b.lo and a.hi + b.hi - 1 <= dtype.limits[1]:
        rounded_up = _on_integers("add", a, _on_integers("sub", b, Const(1, dtype)))
        return _on_integers("floordiv", rounded_up, b)
    if op in ("min", "max") and (a is b or a.hi <= b.lo or b.hi <= a.lo):
        return a if (a.hi <= b.lo) == (op == "min") else b
    if op in ("bitxor", "bitor", "shl", "shr") and known == 0:
        return a
    if dtype in (int32, int64):
        if op in ("add", "sub"):
            return linear.combine([(a, 1), (b, 1 if op == "add" else -1)], 0, dtype)
        if op == "mul" and isinstance(a, Const):
            return linear.combine([(b, a.value)], 0, dtype)
        if op == "mul" and known is not None:
            return linear.combine([(a, known)], 0, dtype)
        if op in ("floordiv", "floormod") and known is not None and known > 0:
            quotient, remainder = linear.divide(a, known)
            return quotient if op == "floordiv" else remainder
    return _apply(op, (a, b), dtype)


def _power(base: Expr, exponent: int) -> Expr:
    if exponent <= 1:
        return base if exponent else Const(1, base.dtype)
    root = _power(base, exponent // 2)
    square = _on_integers("mul", root, root)
    return _on_integers("mul", square, base) if exponent % 2 else square


def select(test: Any, chosen: Any, otherwise: Any) -> Expr:
    """Evaluates only the side that it picks."""
    condition = cast(test, boolean)
    (a, b), dtype = _promoted(chosen, otherwise)
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a is b else Op("select", (condition, a, b), dtype)


def within(value: Expr, low: int, high: int) -> Expr:
    """An integer that is known to lie in `low..high`. The knowledge costs nothing at run time."""
    if low >= high:
        return Const(low, value.dtype)
    if low <= value.lo and value.hi <= high:
        return value
    bounds = (Const(bound, value.dtype) for bound in (low, min(high, value.dtype.limits[1])))
    return Op("within", (value, *bounds), value.dtype)


def all_of(tests: Iterable[Any]) -> Expr:
    return reduce(lambda a, b: binary("and", a, b), tests, lift(True))


@overloads.provide
def rebuild(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    """An existing operator on new arguments of the same types."""
    if op == "cast":
        return cast(args[0], dtype)
    if op == "reinterpret":
        return reinterpret(args[0], dtype)
    if op == "select":
        return select(*args)
    if len(args) == 2 and not args[0].dtype.is_float:
        return binary(op, *args)
    return _apply(op, args, dtype)

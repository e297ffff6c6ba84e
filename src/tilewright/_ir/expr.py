"""Scalar expressions. They are immutable, and equal structure means the same object, so `is` compares them."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from tilewright._ir import ranges
from tilewright._ir.dtypes import DType, as_dtype
from tilewright._ir.operators import meaning
from tilewright._ir.overloads import overloads
from tilewright._ir.source import KernelError
from tilewright._ir.tracer import active

# Proofs look through a name only up to here, which keeps their time and their stack bounded in a long chain of names.
_LARGEST_DEFINITION, _DEEPEST_DEFINITION = 2000, 80

_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_publishing = threading.Lock()


def _published(key: tuple[Any, ...], node: Any) -> Any:
    """Other threads see a node only when it is complete, and all get the same one."""
    with _publishing:
        return _interned.setdefault(key, node)


def _operator(name: str, swapped: bool = False) -> Callable[[Any, Any], Expr]:
    def method(self: Expr, other: Any) -> Expr:
        if not overloads.is_scalar(other):
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        return active.tracer.computed(overloads.binary(name, left, right))

    return method


class Expr:
    """A run-time value. An integer lies in `lo..hi` and is divisible by `multiple`.

    `free` holds the variables that it names. It is `pure` if it reads no memory and no mutable variable.
    `size` and `depth` measure it as a tree, which is how it is printed.
    """

    dtype: DType
    args: tuple[Expr, ...] = ()
    lo: int
    hi: int
    multiple = 1
    free: frozenset[Var] = frozenset()
    pure = True
    size = depth = 1
    __array_ufunc__ = None  # NumPy scalars defer to the reflected operators

    def _describe(self, dtype: DType, args: tuple[Expr, ...], bounds: tuple[int, int] | None = None) -> None:
        self.dtype, self.args = dtype, args
        low, high = dtype.limits
        self.lo, self.hi = (max(bounds[0], low), min(bounds[1], high)) if bounds else (low, high)
        if args:
            free, pure, size, depth = args[0].free, True, 1, 0
            for arg in args:
                free = free if arg.free <= free else free | arg.free
                pure, size, depth = pure and arg.pure, size + arg.size, max(depth, arg.depth)
            self.free, self.pure, self.size, self.depth = free, pure, size, depth + 1

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        raise NotImplementedError

    def astype(self, dtype: Any) -> Expr:
        return active.tracer.computed(overloads.cast(self, as_dtype(dtype)))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__, __rand__ = _operator("bitand"), _operator("bitand", True)
    __or__, __ror__ = _operator("bitor"), _operator("bitor", True)
    __xor__, __rxor__ = _operator("bitxor"), _operator("bitxor", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return active.tracer.computed(overloads.unary("neg", self))

    def __pos__(self) -> Expr:
        return overloads.lift(self)

    def __abs__(self) -> Expr:
        return active.tracer.computed(overloads.unary("abs", self))

    def __invert__(self) -> Expr:
        return active.tracer.computed(overloads.unary("invert", self))

    def _not_known(self) -> NoReturn:
        raise KernelError(
            "this value is known only at run time, but Python needs it now; "
            "mark a helper that branches on it with @T.macro, and use T.min and T.max for min and max"
        )

    def __bool__(self) -> bool:
        self._not_known()

    def __index__(self) -> int:
        self._not_known()


class Const(Expr):
    value: Any

    def __new__(cls, value: Any, dtype: DType) -> Const:
        if dtype.is_float:
            with np.errstate(over="ignore"):
                value = float(dtype.numpy.type(value))
        elif dtype.is_integer:
            low = dtype.limits[0]
            value = (int(value) - low) % (1 << dtype.bits) + low
        else:
            value = bool(value)
        key = cls, repr(value), dtype
        if (node := _interned.get(key)) is None:
            node = object.__new__(cls)
            node.value = value
            node._describe(dtype, (), None if dtype.is_float else (int(value), int(value)))
            node.multiple = abs(value) if dtype.is_integer else 1
            node = _published(key, node)
        return node

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class NegativeLiteral(Const):
    """What `T.int32(-1)` gives. As an index it counts from the end, which the result of no operation does."""


class Var(Expr):
    """A named value. `definition` is the pure expression that it stands for, with no names left to expand."""

    definition: Expr | None = None
    describes_argument = False  # it is a tensor's address, size or stride, as the caller passed it

    def __init__(self, name: str, dtype: DType, bounds: tuple[int, int] | None = None, multiple: int = 1) -> None:
        self.name = name
        self._describe(dtype, (), bounds)
        self.multiple = multiple
        self.free = frozenset([self])

    @staticmethod
    def standing_for(value: Expr, name: str) -> Var:
        var = Var(name, value.dtype, (value.lo, value.hi), value.multiple)
        if value.pure:
            definition = expand(value)
            if definition.size <= _LARGEST_DEFINITION and definition.depth <= _DEEPEST_DEFINITION:
                var.definition = definition
        return var

    def __repr__(self) -> str:
        return self.name


class Mutable(Var):
    """A per-thread variable that assignments change."""

    pure = False


class Op(Expr):
    """An entry of the operator table, applied. Build it through `arith`, which checks types and simplifies."""

    op: str

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: DType) -> Op:
        key = cls, op, dtype, *map(id, args)
        if (node := _interned.get(key)) is None:
            node = object.__new__(cls)
            node.op = op
            node._describe(dtype, args, ranges.bounds(op, args, dtype) if dtype.is_integer else None)
            node.multiple = ranges.multiple(op, args) if dtype.is_integer else 1
            node = _published(key, node)
        return node

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return overloads.rebuild(self.op, args, self.dtype)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Sum(Expr):
    """`offset` plus each argument times its factor: the one form of signed integer addition."""

    factors: tuple[int, ...]
    offset: int

    def __new__(cls, args: tuple[Expr, ...], factors: tuple[int, ...], offset: int, dtype: DType) -> Sum:
        key = cls, factors, offset, dtype, *map(id, args)
        if (node := _interned.get(key)) is None:
            node = object.__new__(cls)
            node.factors, node.offset = factors, offset
            ends = [sorted((arg.lo * factor, arg.hi * factor)) for arg, factor in zip(args, factors, strict=True)]
            node._describe(dtype, args, (offset + sum(end[0] for end in ends), offset + sum(end[1] for end in ends)))
            node.multiple = math.gcd(offset, *(arg.multiple * f for arg, f in zip(args, factors, strict=True)))
            node = _published(key, node)
        return node

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return overloads.combine(zip(args, self.factors, strict=True), self.offset, self.dtype)

    def __repr__(self) -> str:
        terms = [repr(arg) if f == 1 else f"{f} * {arg!r}" for arg, f in zip(self.args, self.factors, strict=True)]
        return f"({' + '.join([*terms, str(self.offset)] if self.offset else terms)})"


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node of an expression, parents first."""
    yield expr
    for arg in expr.args:
        yield from walk(arg)


def rewrite(expr: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the outermost nodes for which `replace` answers, and simplify what stands above them."""
    if (found := replace(expr)) is not None:
        return found
    if not expr.args:
        return expr
    args = tuple([rewrite(arg, replace) for arg in expr.args])
    return expr if all(map(operator.is_, args, expr.args)) else expr.with_args(args)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return rewrite(expr, lambda node: node if node.free.isdisjoint(values) else values.get(node))  # type: ignore[call-overload]


def expand(expr: Expr) -> Expr:
    """Put definitions in place of names, for proofs."""
    if not expr.args:
        return expr.definition if isinstance(expr, Var) and expr.definition is not None else expr
    return _remembered_expansion(expr) if expr.pure else _expansion(expr)


def _expansion(expr: Expr) -> Expr:
    if isinstance(expr, Op) and expr.op == "uniform":
        return expand(expr.args[0])
    args = tuple(map(expand, expr.args))
    return expr if all(map(operator.is_, args, expr.args)) else expr.with_args(args)


_remembered_expansion = lru_cache(maxsize=1 << 14)(_expansion)


def constant(expr: Expr) -> int | None:
    """The value of an integer expression, if it can be proved."""
    if not isinstance(expr, Const):
        expr = expand(expr)
    return int(expr.value) if isinstance(expr, Const) else None


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """A pure expression on NumPy values."""
    if isinstance(expr, Const):
        return expr.dtype.numpy.type(expr.value)
    if isinstance(expr, Var):
        return values[expr]
    args = [evaluate(arg, values) for arg in expr.args]
    if isinstance(expr, Sum):
        return sum(arg * factor for arg, factor in zip(args, expr.factors, strict=True)) + expr.offset
    assert isinstance(expr, Op)
    return meaning(expr.op, expr.dtype)(*args)

"""A user's mask or score function, as a list of PyTorch's operations on scalars, and its meaning in a kernel."""

import math
import operator
from collections import namedtuple
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.mask import Place
from tilewright._kernels.common.parameters import FLOAT, INT, table
from tilewright._kernels.common.softmax import LOG2_E

Value = Any  # an expression, or a Python number
LARGEST_SCALAR = 1 << 28  # of an integer that comes at run time; a few of them and an index add up within 32 bits


class Node(NamedTuple):
    """`args` are earlier nodes, which have the operation's type. An operation has PyTorch's name for it.

    The others are the function's arguments, "load" from the tensor `value`, "constant", and the run-time "scalar".
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    value: Any = None


class Captured(NamedTuple):
    dtype: str
    rank: int
    has_unit_stride: bool  # on its last axis
    learns: bool = False  # whether it gets a gradient


def _extreme(is_better: Callable[[Value, Value], Value], pick: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """PyTorch's keep NaN."""
    return lambda a, b: T.if_then_else(is_better(a, b) | (a != a), a, b) if a.dtype.is_float else pick(a, b)


def _bitwise(combine: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """On truths too. With `&&`, NVRTC would move each load behind a branch of its own."""
    return lambda a, b: combine(a, b) if a.dtype.is_integer else combine(T.int32(a), T.int32(b)) != 0


def _trunc(x: Value) -> Value:
    return T.if_then_else(x < 0, T.ceil(x), T.floor(x))


def _sign(x: Value) -> Value:
    return T.cast(x > 0, x.dtype) - T.cast(x < 0, x.dtype)


MEANINGS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(T, name) for name in ("abs", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "erf")},
    **{name: getattr(T, name) for name in ("exp", "tanh", "sigmoid", "floor", "ceil", "pow")},
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": lambda a, b: _sign(a) * (T.abs(a) % T.abs(b)) if a.dtype.is_float else T.truncmod(a, b),
    "bitwise_and": _bitwise(operator.and_),
    "bitwise_or": _bitwise(operator.or_),
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "where": T.if_then_else,
    "minimum": _extreme(operator.lt, T.min),
    "maximum": _extreme(operator.gt, T.max),
    "round": T.rint,
    "trunc": _trunc,
    "sign": _sign,
    "log1p": lambda x: T.if_then_else(T.abs(x) < 2**-8, x - x * x * (0.5 - x / 3), T.log(1 + x)),
    "to": lambda x: x,
}
# What a score passes through runs for every weight, and is about to be rounded to 16 bits.
_ON_SCORES: dict[str, Callable[..., Value]] = {"exp": lambda x: T.exp2(x * LOG2_E), "tanh": T.fast_tanh}


def _share_of(is_better: Value, a: Value, b: Value) -> Value:
    return T.if_then_else(is_better, 1.0, T.if_then_else(a == b, 0.5, 0.0))


# From a result and its arguments, its derivative by each argument. Operations that are not here have none.
_DERIVATIVES: dict[str, Callable[..., tuple[Value, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "neg": lambda y, x: (-1,),
    "to": lambda y, x: (1,),
    "abs": lambda y, x: (_sign(x),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y / LOG2_E,),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (LOG2_E / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "rsqrt": lambda y, x: (-0.5 * y * y * y,),
    "sin": lambda y, x: (T.cos(x),),
    "cos": lambda y, x: (-T.sin(x),),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * T.exp(-x * x),),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "pow": lambda y, a, b: (
        T.if_then_else(b == 0, 0.0, b * T.pow(a, b - 1)),
        T.if_then_else(a == 0, 0.0, y * T.log(a)),
    ),
    "remainder": lambda y, a, b: (1, -(a // b)),
    "fmod": lambda y, a, b: (1, -_trunc(a / b)),
    "minimum": lambda y, a, b: (_share_of(a < b, a, b), _share_of(b < a, a, b)),
    "maximum": lambda y, a, b: (_share_of(a > b, a, b), _share_of(b > a, a, b)),
}


@dataclass(frozen=True)
class Traced:
    """Its last node is its result. Its kernel parameters' names start with `name`."""

    name: str
    nodes: tuple[Node, ...]
    tensors: tuple[Captured, ...]

    def sources(self, node: int = -1) -> set[str]:
        """The operations that a node follows from, its own included."""
        found: list[set[str]] = []
        for each in self.nodes:
            found.append({each.op}.union(*(found[arg] for arg in each.args)))
        return found[node]

    @property
    def learns(self) -> bool:
        return any(tensor.learns for tensor in self.tensors)

    def parameters(self) -> Any:
        fields = {}
        for at, (dtype, rank, _, learns) in enumerate(self.tensors):
            fields[f"{self.name}_tensor{at}"] = table(f"{self.name}_tensor{at}", rank, dtype)
            fields[f"{self.name}_gradient{at}"] = table(f"{self.name}_gradient{at}", rank, T.float32, learns)
        for at, node in enumerate(self.nodes):
            if node.op == "scalar":
                fields[f"{self.name}_scalar{at}"] = FLOAT if T.dtype(node.dtype).is_float else INT
        return type("Mod", (namedtuple("Mod", fields), Mod), {"traced": self})(**fields)


def _fits_int32(value: Value) -> bool:
    return bool(value.lo >= -(2**31) and value.hi < 2**31)


def _as(value: Value, dtype: str) -> Value:
    """The value that it has in this type, held as the kernel computes with it: in 32 bits wherever those will do."""
    kind = T.dtype(dtype)
    value = T.cast(value, kind)
    if kind.is_float:
        return value if kind.bits >= 32 else T.float32(value)
    return T.int32(value) if kind.is_integer and _fits_int32(value) else value


@T.macro
def _read(address: T.Expr, dtype: T.DType) -> T.Expr:
    """At once and with no branch, so that NVRTC merges the loads that a row or a column shares."""
    value = T.alloc_var(dtype, T.make_tensor(address, 1, dtype)[0])
    return value  # noqa: RET504  (by its name, the variable is read)


both = _bitwise(operator.and_)


class Mod:
    """A `Traced` function with its parameters' values. It serves as a `ScoreMod` or as a `MaskMod`."""

    traced: Traced

    def __call__(self, *arguments: Value) -> Value:
        return self._values(*arguments)[-1]

    def slope(self, score: T.Expr, at: Place) -> T.Float:
        scores = [index for index, node in enumerate(self.traced.nodes) if node.op == "score"]
        return self._derivative(self._values(score, at), scores[0]) if scores else 0.0

    def gradients(self, score: T.Expr, at: Place) -> Iterator[tuple[T.GlobalTensor, tuple[Value, ...], Value, bool]]:
        """For each read of a tensor that learns: the gradient's tensor, the index, and the result's derivative.

        Last comes whether the index is the same for all the scores of a head.
        """
        values = self._values(score, at)
        for index, node in enumerate(self.traced.nodes):
            if node.op == "load" and self.traced.tensors[node.value].learns:
                is_shared = not self.traced.sources(index) & {"score", "query", "key", "column"}
                gradient = self._parameter("gradient", node.value)
                place = self._clamped(gradient, [values[arg] for arg in node.args])
                yield gradient, place, self._derivative(values, index), is_shared

    def _parameter(self, kind: str, index: int) -> Any:
        return getattr(self, f"{self.traced.name}_{kind}{index}")

    def _values(self, *arguments: Value) -> list[Value]:
        *score, at = arguments
        indices = {
            "batch": at.sequence,
            "head": at.head,
            "query": at.query,
            "key": at.key,
            "column": at.k_start + at.key,
        }
        values: list[Value] = []
        result: Value
        for index, (op, dtype, args, value) in enumerate(self.traced.nodes):
            operands = [values[arg] for arg in args]
            if op in indices:
                result = T.assume_within(indices[op], 0, (1 << 30) + 256)
            elif op == "scalar":
                result = self._parameter(op, index)
                result = result if result.dtype.is_float else T.assume_within(result, -LARGEST_SCALAR, LARGEST_SCALAR)
            elif op == "load":
                result = self._load(value, operands)
            elif op in ("score", "constant"):
                result = score[0] if op == "score" else float(value) if T.dtype(dtype).is_float else value
            else:
                result = self._apply(index, operands)
            values.append(_as(result, dtype))
        return values

    def _apply(self, index: int, operands: list[Value]) -> Value:
        op, dtype, *_ = self.traced.nodes[index]
        if op in _ON_SCORES and dtype != "float64" and "score" in self.traced.sources(index):
            return _ON_SCORES[op](*operands)
        if T.dtype(dtype).is_integer and op not in ("where", "to"):
            wide = MEANINGS[op](*map(T.int64, operands))
            if not _fits_int32(wide):
                return wide
        return MEANINGS[op](*operands)

    def _clamped(self, tensor: T.GlobalTensor, indices: list[Value]) -> tuple[Value, ...]:
        """A negative index counts from the end, and one that is out of range names the last element."""
        clamped = []
        for index, size in zip(indices or [T.int32(0)], tensor.shape, strict=True):
            unsigned = T.uint32 if index.dtype.bits == 32 else T.uint64
            counted = unsigned(index) if index.lo >= 0 else T.min(unsigned(index), unsigned(index) + unsigned(size))
            clamped.append(T.assume_within(T.int32(T.min(counted, unsigned(size - 1))), 0))
        return tuple(clamped)

    def _load(self, slot: int, indices: list[Value]) -> Value:
        tensor, has_unit_stride = self._parameter("tensor", slot), self.traced.tensors[slot].has_unit_stride
        strides = (*tensor.strides[:-1], 1 if has_unit_stride else tensor.strides[-1])
        address = tensor.address
        for index, stride in zip(self._clamped(tensor, indices), strides, strict=True):
            address = T.opaque(address) + T.int64(T.uint32(index)) * (stride * tensor.dtype.bytes)
        return _read(address, tensor.dtype)

    def _derivative(self, values: list[Value], source: int) -> Value:
        """Of the result, by one node."""
        slopes: dict[int, Value] = {source: 1.0}
        for index, (op, dtype, args, _) in enumerate(self.traced.nodes):
            if index == source or not T.dtype(dtype).is_float or not slopes.keys() & args:
                continue
            if op == "where":
                slopes[index] = T.if_then_else(values[args[0]], *(T.float32(slopes.get(arg, 0.0)) for arg in args[1:]))
            elif op in _DERIVATIVES:
                partials = _DERIVATIVES[op](values[index], *(values[arg] for arg in args))
                terms = [slopes[arg] * partial for arg, partial in zip(args, partials, strict=True) if arg in slopes]
                slopes[index] = sum(terms[1:], terms[0])
        return slopes.get(len(values) - 1, 0.0)

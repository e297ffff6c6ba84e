"""Runs a mask or a score function once, on proxies that record what it does.

`torch.compile` follows this code too, so it keeps to lists, tuples and plain methods.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright._ops.errors import ArgumentError

_NAMES = {
    getattr(torch, name): name
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}


class Trace:
    """`nodes` are the fields of each `Node`. `what` is the name of the argument that is traced."""

    def __init__(self, what: str, device: torch.device, tensors: list[Tensor]) -> None:
        self.what, self.device, self.tensors = what, device, tensors
        self.nodes: list[tuple[Any, ...]] = []

    def refuse(self, problem: str) -> NoReturn:
        raise ArgumentError(self.what, f"{problem}, which Tilewright cannot trace")

    def add(self, op: str, dtype: torch.dtype, args: "list[Scalar]", value: Any = None) -> "Scalar":
        if dtype not in _NAMES:
            self.refuse(f"uses {dtype}")
        self.nodes.append((op, _NAMES[dtype], tuple([arg.node for arg in args]), value))
        return Scalar(self, len(self.nodes) - 1, dtype)

    def read(self, tensor: Tensor, indices: list[Any]) -> "Scalar | Slice":
        if len(indices) > tensor.dim():
            raise IndexError(f"{self.what} gives {len(indices)} indices to a tensor of shape {list(tensor.shape)}")
        if len(indices) < tensor.dim():
            return Slice(self, tensor, indices)
        for index in indices:
            kind = index.dtype if isinstance(index, Scalar | Tensor) else type(index).__name__
            if kind not in (torch.int64, torch.int32, "int"):
                self.refuse(f"indexes a tensor with a {kind}")
        args = [self.cast(index, index.dtype if isinstance(index, Scalar) else torch.int64) for index in indices]
        slots = [slot for slot, known in enumerate(self.tensors) if known is tensor]
        if not slots:
            self.tensors.append(tensor if tensor.dim() else tensor.to(self.device))
        return self.add("load", tensor.dtype, args, slots[0] if slots else len(self.tensors) - 1)

    def cast(self, value: Any, dtype: torch.dtype) -> "Scalar":
        value = self.operand(value)
        if isinstance(value, Scalar):
            return value if value.dtype == dtype else self.add("to", dtype, [value])
        if dtype.is_floating_point:  # as text, since infinity has no literal
            return self.add("constant", dtype, [], str(float(value)))
        return self.add("constant", dtype, [], bool(value) if dtype == torch.bool else int(value))

    def operand(self, value: Any) -> Any:
        """A `Scalar` or a Python number."""
        if isinstance(value, Tensor) and value.numel() == 1:
            return self.read(value, [0] * value.dim())
        if isinstance(value, Slice) and value.shape.numel() == 1:
            return value[(0,) * value.ndim]
        if isinstance(value, Tensor | Slice):
            self.refuse(f"computes with a whole tensor of shape {list(value.shape)}, and not with one element")
        if not isinstance(value, Scalar | bool | int | float):
            self.refuse(f"computes with a {type(value).__name__}")
        return value

    def promoted(self, values: list[Any], least: torch.dtype = torch.bool) -> "list[Scalar]":
        """In their common type, by PyTorch's rules. A Python number, or `least`, raises only the kind of type."""
        values, dtype = [self.operand(value) for value in values], torch.bool
        for value in values:
            if isinstance(value, Scalar):
                dtype = torch.promote_types(dtype, value.dtype)
        if least.is_floating_point or any(isinstance(value, float) for value in values):
            dtype = dtype if dtype.is_floating_point else torch.float32
        elif dtype == torch.bool and any(type(value) is int for value in values):
            dtype = torch.int64
        return [self.cast(value, dtype) for value in values]

    def call(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _ALIASES.get(name.strip("_"), name.strip("_")) if name.startswith("__") else _ALIASES.get(name, name)
        if name not in _OPERATIONS and name[0] == "r" and _ALIASES.get(name[1:], name[1:]) in _OPERATIONS:
            return self.call(name[1:], args[::-1], kwargs)
        if name not in _OPERATIONS:
            self.refuse(f"uses `{name}`")
        return _OPERATIONS[name](self, *args, **kwargs)


def _intercepted(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    values = [*args, *kwargs.values()]
    values += [part for value in values if isinstance(value, tuple | list) for part in value]
    for value in values:
        if isinstance(value, Scalar | Slice):
            return value.trace.call(f"{function.__name__}", args, kwargs)
    return function(*args, **kwargs)


class _Intercepting(TorchFunctionMode):
    """`torch.compile` does not ask an index for its `__torch_function__`, but it asks a mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercepted(function, args, kwargs or {})


def run(function: Callable[..., Any], *arguments: "Scalar") -> Any:
    with _Intercepting():
        return function(*arguments)


class _Proxy:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _intercepted(function, args, kwargs or {})


class Slice(_Proxy):
    """A captured tensor with some of its indices."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: list[Any]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices
        self.shape, self.dtype, self.ndim = tensor.shape[len(indices) :], tensor.dtype, tensor.dim() - len(indices)

    def __getitem__(self, index: Any) -> "Scalar | Slice":
        return self.trace.read(self.tensor, [*self.indices, *(index if isinstance(index, tuple) else [index])])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.trace.refuse(f"uses `{name}` on a slice of a tensor")


class Scalar(_Proxy):
    """Stands for a tensor of one element. Its operators are added below."""

    shape, ndim = torch.Size(), 0

    def __init__(self, trace: Trace, node: int, dtype: torch.dtype) -> None:
        self.trace, self.node, self.dtype, self.device = trace, node, dtype, trace.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.trace.call(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        self.trace.refuse("branches on a value (`if`, `and`, `or`, `min` or `max`; write `&`, `|` or `torch.where`)")

    def __int__(self) -> NoReturn:
        self.trace.refuse("turns a value into a Python number")

    __float__ = __int__


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        return self.trace.call(name, (self, *others), {})

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift":
    setattr(Scalar, f"__{_name}__", _operator(_name))
    setattr(Scalar, f"__r{_name}__", _operator(f"r{_name}"))
for _name in "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert":
    setattr(Scalar, f"__{_name}__", _operator(_name))


def _plain(op: str, least: torch.dtype = torch.bool, result: torch.dtype | None = None) -> Callable[..., Scalar]:
    def operation(trace: Trace, *values: Any) -> Scalar:
        args = trace.promoted(list(values), least)
        return trace.add(op, result or args[0].dtype, args)

    return operation


def _logical(op: str) -> Callable[..., Scalar]:
    return lambda trace, *values: trace.add(op, torch.bool, [trace.cast(value, torch.bool) for value in values])


def _rounding(op: str) -> Callable[..., Scalar]:
    return lambda trace, x: trace.add(op, x.dtype, [x]) if x.dtype.is_floating_point else x


def _scaled(op: str) -> Callable[..., Scalar]:
    return lambda trace, a, other, alpha=1: _plain(op)(trace, a, other if alpha == 1 else other * alpha)


def _div(trace: Trace, a: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _plain("div", torch.float32)(trace, a, other)
    a, b = trace.promoted([a, other])
    return _plain("floor_divide")(trace, a if rounding_mode == "floor" else _plain("sub")(trace, a, a.fmod(b)), b)


def _pow(trace: Trace, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        factor: Any = trace.promoted([base, exponent])[0]
        result = factor
        for _ in range(int(exponent) - 1):
            result = result * factor
        return result
    a, b = trace.promoted([base, exponent])
    if a.dtype.is_floating_point:
        return trace.add("pow", a.dtype, [a, b])
    return trace.add("pow", torch.float64, [a.double(), b.double()]).round().to(a.dtype) * (b.ge(0) | (a.abs() == 1))


def _where(trace: Trace, condition: Any, input: Any, other: Any) -> Scalar:
    a, b = trace.promoted([input, other])
    return trace.add("where", a.dtype, [trace.cast(condition, torch.bool), a, b])


def _clamp(trace: Trace, x: Any, min: Any = None, max: Any = None) -> Any:
    x = trace.operand(x)
    x = x if min is None else _where(trace, x < min, min, x)
    return x if max is None else _where(trace, x > max, max, x)


def _to(trace: Trace, x: Scalar, *args: Any, **kwargs: Any) -> Scalar:
    dtypes = [getattr(value, "dtype", value) for value in (*args, *kwargs.values())]
    return trace.cast(x, [*[dtype for dtype in dtypes if isinstance(dtype, torch.dtype)], x.dtype][0])


def _filled(trace: Trace, like: Any, value: Any, dtype: torch.dtype | None = None, **ignored: Any) -> Scalar:
    return trace.cast(value, dtype or like.dtype)


def _softplus(trace: Trace, x: Any) -> Any:
    return _where(trace, x > 0, x + (-x).exp().log1p(), x.exp().log1p())


def _gelu(trace: Trace, x: Any, approximate: str = "none") -> Any:
    bend = (x * 0.5**0.5).erf() if approximate == "none" else ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()
    return 0.5 * x * (1 + bend)


_ALIASES = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "min": "minimum",
    "max": "maximum",
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "type_as": "to",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "type": "to",
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        op: _plain(op)
        for op in ("mul", "neg", "abs", "sign", "floor_divide", "remainder", "fmod", "minimum", "maximum")
    },
    **{f"bitwise_{op}": _plain(f"bitwise_{op}") for op in ("and", "or", "xor", "not", "left_shift", "right_shift")},
    **{f"logical_{op}": _logical(f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    **{op: _plain(op, result=torch.bool) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{op: _plain(op, torch.float32) for op in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt")},
    **{op: _plain(op, torch.float32) for op in ("sin", "cos", "erf", "tanh", "sigmoid")},
    **{op: _rounding(op) for op in ("floor", "ceil", "round", "trunc")},
    **{op: _scaled(op) for op in ("add", "sub")},
    **{op: lambda trace, x: x for op in ("pos", "clone", "contiguous")},
    "div": _div,
    "pow": _pow,
    "where": _where,
    "clamp": _clamp,
    "to": _to,
    "softplus": _softplus,
    "gelu": _gelu,
    "getitem": lambda trace, tensor, index: Slice(trace, tensor, [])[index],
    "clamp_min": lambda trace, x, min: _clamp(trace, x, min),
    "clamp_max": lambda trace, x, max: _clamp(trace, x, None, max),
    "masked_fill": lambda trace, x, mask, value: _where(trace, mask, trace.cast(value, x.dtype), x),
    "relu": lambda trace, x, inplace=False: _where(trace, x <= 0, 0, x),
    "silu": lambda trace, x, inplace=False: x * x.sigmoid(),
    "log_sigmoid": lambda trace, x: -_softplus(trace, -x),
    "square": lambda trace, x: x * x,
    "reciprocal": lambda trace, x: 1 / x,
    "isnan": lambda trace, x: x != x,
    "isinf": lambda trace, x: x.abs() == torch.inf,
    "bool": lambda trace, x: trace.cast(x, torch.bool),
    "int": lambda trace, x: trace.cast(x, torch.int32),
    "long": lambda trace, x: trace.cast(x, torch.int64),
    "half": lambda trace, x: trace.cast(x, torch.float16),
    "bfloat16": lambda trace, x: trace.cast(x, torch.bfloat16),
    "float": lambda trace, x: trace.cast(x, torch.float32),
    "double": lambda trace, x: trace.cast(x, torch.float64),
    "new_ones": lambda trace, x, size=(), **options: _filled(trace, x, 1, **options),
    "new_zeros": lambda trace, x, size=(), **options: _filled(trace, x, 0, **options),
    "new_full": lambda trace, x, size, fill_value, **options: _filled(trace, x, fill_value, **options),
    "ones_like": lambda trace, x, **options: _filled(trace, x, 1, **options),
    "zeros_like": lambda trace, x, **options: _filled(trace, x, 0, **options),
    "full_like": lambda trace, x, fill_value, **options: _filled(trace, x, fill_value, **options),
}

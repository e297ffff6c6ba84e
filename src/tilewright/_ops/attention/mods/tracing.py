"""Runs a mask or a score function once, on proxies that record what it does.

`torch.compile` follows this code too, so it keeps to lists, tuples and plain methods.
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor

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
        if any(index is None or index is ... or isinstance(index, slice) for index in indices):
            self.refuse("indexes a tensor with `:`, `...` or None")
        if len(indices) > tensor.dim():
            raise IndexError(f"{self.what} gives {len(indices)} indices to a tensor of shape {list(tensor.shape)}")
        if len(indices) < tensor.dim():
            return Slice(self, tensor, indices)
        indices = [self.operand(index) for index in indices]
        for index in indices:
            kind = index.dtype if isinstance(index, Scalar) else type(index).__name__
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
        if torch.compiler.is_dynamo_compiling():  # it may have left open even a function's default
            value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        if dtype.is_floating_point:  # as text, since infinity has no literal
            return self.add("constant", dtype, [], str(float(value)))
        return self.add("constant", dtype, [], bool(value) if dtype == torch.bool else int(value))

    def operand(self, value: Any) -> Any:
        """A `Scalar` or a Python number."""
        if isinstance(value, Scalar | bool):
            return value
        if isinstance(value, Tensor) and value.numel() == 1:
            return self.read(value, [0] * value.dim())
        if isinstance(value, Slice) and value.shape.numel() == 1:
            return value[(0,) * value.ndim]
        if isinstance(value, Tensor | Slice):
            self.refuse(f"computes with a whole tensor of shape {list(value.shape)}, and not with one element")
        if isinstance(value, torch.SymInt | torch.SymFloat):  # under `torch.export`
            return Number(self, value)
        if not isinstance(value, Real):
            self.refuse(f"computes with a {type(value).__name__}")
        return int(value) if isinstance(value, Integral) else float(value)  # NumPy's too

    def common_type(self, values: list[Any], least: torch.dtype = torch.bool) -> torch.dtype:
        """By PyTorch's rules: a Python number, or `least`, raises only the kind of type."""
        dtype = torch.bool
        for value in values:
            if type(value) is Scalar:
                dtype = torch.promote_types(dtype, value.dtype)
        numbers = [value.kind if isinstance(value, Number) else type(value) for value in values]
        if least.is_floating_point or any(kind is float for kind in numbers):
            dtype = dtype if dtype.is_floating_point else torch.float32
        elif dtype == torch.bool and any(kind is int for kind in numbers):
            dtype = torch.int64
        return dtype

    def promoted(self, values: list[Any], least: torch.dtype = torch.bool) -> "list[Scalar]":
        values = [self.operand(value) for value in values]
        dtype = self.common_type(values, least)
        return [self.cast(value, dtype) for value in values]

    def call(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _IN_PLACE or (name.endswith("_") and not name.startswith("_")):
            if not isinstance(args[0], Scalar):
                self.refuse("changes a tensor that it has captured")
            args[0].node = self.cast(self.call(_IN_PLACE.get(name, name[:-1]), args, kwargs), args[0].dtype).node
            return args[0]
        name = _ALIASES.get(name.strip("_"), name.strip("_"))
        if name not in _OPERATIONS and name[0] == "r" and _ALIASES.get(name[1:], name[1:]) in _OPERATIONS:
            return self.call(name[1:], args[::-1], kwargs)
        if name not in _OPERATIONS:
            self.refuse(f"uses `{name}`")
        named = [kwargs[key] for key in _OPERAND_NAMES if key in kwargs]
        options = {key: value for key, value in kwargs.items() if key not in _OPERAND_NAMES}
        result = _OPERATIONS[name](self, *args, *named, **options)
        # A copy, since an operation may hand back its argument, and either may yet be changed in place.
        return Scalar(self, result.node, result.dtype) if type(result) is Scalar else result

    def call_method(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """`a.where(condition, b)` is the one method whose tensor is not its function's first argument."""
        if name != "where":
            return self.call(name, args, kwargs)
        others = [*args[1:], *[kwargs[key] for key in _OPERAND_NAMES if key in kwargs]]
        return self.call(name, (others[0], args[0], *others[1:]), {})


def operands(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    values = [*args, *kwargs.values()]
    return values + [part for value in values if isinstance(value, tuple | list) for part in value]


def dispatched(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of PyTorch's functions or methods, with a proxy among its arguments."""
    traces = [value.trace for value in operands(args, kwargs) if isinstance(value, Scalar | Slice)]
    call = traces[0].call if function is torch.where else traces[0].call_method
    name = f"{function.__name__}"
    if name == "wrapped":  # what Dynamo 2.15 calls the operators that PyTorch writes in Python
        name = "".join([known for known in _WRITTEN_IN_PYTHON if function is getattr(Tensor, known)][:1])
    return call(name or f"{function.__name__}", args, kwargs)


class _Proxy:
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to us

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatched(function, args, kwargs or {})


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
        return lambda *args, **kwargs: self.trace.call_method(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        self.trace.refuse("branches on a value (`if`, `and`, `or`, `min` or `max`; write `&`, `|` or `torch.where`)")

    def __int__(self) -> NoReturn:
        self.trace.refuse("turns a value into a Python number")

    __float__ = __int__


class Number(Scalar):
    """A Python number whose value `torch.compile` leaves open. It is read from a tensor, but promoted as a number."""

    def __init__(self, trace: Trace, value: Any) -> None:
        self.kind = float if isinstance(value, float | torch.SymFloat) else int
        dtype = torch.float64 if self.kind is float else torch.int64
        read: Any = trace.read(torch.full((), value, dtype=dtype, device=trace.device), [])
        super().__init__(trace, read.node, dtype)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        return self.trace.call(name, (self, *others), {})

    return method


_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_IN_PLACE = {f"__i{name}__": name for name in _BINARY}
for _name in _BINARY:
    setattr(Scalar, f"__i{_name}__", _operator(f"__i{_name}__"))
    setattr(Scalar, f"__{_name}__", _operator(_name))
    setattr(Scalar, f"__r{_name}__", _operator(f"r{_name}"))
for _name in "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert":
    setattr(Scalar, f"__{_name}__", _operator(_name))


def _plain(op: str, least: torch.dtype = torch.bool, result: torch.dtype | None = None) -> Callable[..., Scalar]:
    def operation(trace: Trace, *values: Any) -> Scalar:
        args = trace.promoted(list(values), least)
        return trace.add(op, result or args[0].dtype, args)

    return operation


def _scaling(op: str, least: torch.dtype = torch.bool) -> Callable[..., Scalar]:
    """PyTorch does not round a number to 16 bits before it multiplies or divides by it."""

    def operation(trace: Trace, a: Any, b: Any) -> Scalar:
        values = [trace.operand(a), trace.operand(b)]
        dtype = trace.common_type(values, least)
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        args = [trace.cast(trace.cast(x, dtype) if type(x) is Scalar else x, wide) for x in values]
        return trace.cast(trace.add(op, wide, args), dtype)

    return operation


def _logical(op: str) -> Callable[..., Scalar]:
    return lambda trace, *values: trace.add(op, torch.bool, [trace.cast(value, torch.bool) for value in values])


def _rounding(op: str) -> Callable[..., Scalar]:
    return lambda trace, x: trace.add(op, x.dtype, [x]) if x.dtype.is_floating_point else x


def _scaled(op: str) -> Callable[..., Scalar]:
    return lambda trace, a, other, alpha=None: _plain(op)(
        trace, a, other if alpha is None else trace.call("mul", (other, alpha), {})
    )


def _div(trace: Trace, a: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _scaling("div", torch.float32)(trace, a, other)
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


_WRITTEN_IN_PYTHON = (
    *("__pow__", "__ipow__", "__floordiv__", "__rsub__", "__rtruediv__", "__rfloordiv__"),
    *("__rmod__", "__rpow__", "__rlshift__", "__rrshift__"),
)
_OPERAND_NAMES = "condition", "input", "other", "exponent"  # in their order, where they come by keyword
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
    **{op: _plain(op) for op in ("neg", "abs", "sign", "floor_divide", "remainder", "fmod", "minimum", "maximum")},
    **{f"bitwise_{op}": _plain(f"bitwise_{op}") for op in ("and", "or", "xor", "not", "left_shift", "right_shift")},
    **{f"logical_{op}": _logical(f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    **{op: _plain(op, result=torch.bool) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{op: _plain(op, torch.float32) for op in ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt")},
    **{op: _plain(op, torch.float32) for op in ("sin", "cos", "erf", "tanh", "sigmoid")},
    **{op: _rounding(op) for op in ("floor", "ceil", "round", "trunc")},
    **{op: _scaled(op) for op in ("add", "sub")},
    **{op: lambda trace, x: x for op in ("pos", "clone", "contiguous")},
    "mul": _scaling("mul"),
    "div": _div,
    "pow": _pow,
    "where": _where,
    "clamp": _clamp,
    "to": _to,
    "softplus": _softplus,
    "gelu": _gelu,
    "size": lambda trace, x, dim=None: x.shape if dim is None else x.shape[dim],
    "getitem": lambda trace, x, index: (Slice(trace, x, []) if isinstance(x, Tensor) else x)[index],
    "clamp_min": lambda trace, x, min: _clamp(trace, x, min),
    "clamp_max": lambda trace, x, max: _clamp(trace, x, None, max),
    "masked_fill": lambda trace, x, mask, value: _where(trace, mask, trace.cast(value, x.dtype), x),
    "relu": lambda trace, x, inplace=False: _where(trace, x <= 0, 0, x),
    "elu": lambda trace, x, alpha=1.0, inplace=False: _where(trace, x > 0, x, (x.clamp(max=0).exp() - 1) * alpha),
    "leaky_relu": lambda trace, x, negative_slope=0.01, inplace=False: _where(trace, x > 0, x, x * negative_slope),
    "silu": lambda trace, x, inplace=False: x * x.sigmoid(),
    "log_sigmoid": lambda trace, x: -_softplus(trace, -x),
    "square": lambda trace, x: x * x,
    "reciprocal": lambda trace, x: 1 / x,
    "isnan": lambda trace, x: x != x,
    "isinf": lambda trace, x: x.abs() == torch.inf,
    "isfinite": lambda trace, x: x.abs() < torch.inf,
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

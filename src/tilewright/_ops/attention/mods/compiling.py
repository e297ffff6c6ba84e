"""Runs a mask or a score function on proxies in a way that `torch.compile` can follow.

Dynamo asks only tensors about their operators. Where it has left an integer `n` open, it fails on `proxy < n` and takes
`proxy == n` for False. So there, each proxy travels in a tensor.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright._ops.attention.mods.tracing import Number, Scalar, Slice, Trace, dispatched, operands

_untraced = torch._disable_dynamo(lambda function, *arguments: function(*arguments))


def run(function: Callable[..., Any], *arguments: Scalar) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        # After a graph break, Dynamo would take up the function by itself. Nothing can before it is imported.
        return (_untraced if "torch._dynamo" in sys.modules else operator.call)(function, *arguments)
    # Inside a checkpoint Dynamo takes entering a mode for a side effect, though the mode is left again.
    allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return _unwrapped(allowing(_run_in_mode, function, [_wrapped(x) for x in arguments]), arguments[0].trace)


def _run_in_mode(function: Callable[..., Any], arguments: list[Tensor]) -> Any:
    with _Intercepting():
        return function(*arguments)


class _Intercepting(TorchFunctionMode):
    """Dynamo does not look for a `__torch_function__` in a tuple of indices, but it asks a mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traces = [value.proxy.trace for value in operands(args, kwargs) if isinstance(value, _Carrier)]
        if not traces:
            return function(*args, **kwargs)
        options = {name: _unwrapped(value, traces[0]) for name, value in kwargs.items()}
        return _wrapped(dispatched(function, _unwrapped(args, traces[0]), options))


class _Carrier(Tensor):
    """It has no elements, so that an operation which missed the proxy cannot pass for a result."""

    proxy: Scalar | Slice
    dtype: Any = property(lambda self: self.proxy.dtype)
    device: Any = property(lambda self: self.proxy.trace.device)
    shape: Any = property(lambda self: self.proxy.shape)
    ndim: Any = property(lambda self: self.proxy.ndim)


def _wrapped(value: Any) -> Any:
    if not isinstance(value, Scalar | Slice):
        return value
    carrier = torch.empty(0).as_subclass(_Carrier)
    carrier.proxy = value
    return carrier


def _unwrapped(value: Any, trace: Trace) -> Any:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow, and loaded by any tracer

    if isinstance(value, tuple | list):
        return tuple([_unwrapped(part, trace) for part in value])
    if isinstance(value, _Carrier):
        return value.proxy
    return Number(trace, value) if isinstance(value, int | float) and not has_static_value(value) else value

"""When a call goes through PyTorch's dispatcher, and how an operation becomes an operator there.

An ordinary eager call goes straight to its operation, since the dispatcher would cost as much again. The operators
serve compilation, autograd, tracing, dispatch modes and tensor subclasses.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.utils._pytree import tree_flatten, tree_leaves

_library = torch.library.Library("tilewright", "DEF")
_HALVES = torch.bfloat16, torch.float16


def is_intercepted() -> bool | int:
    """Whether PyTorch has a part in every call at present, whatever its tensors. Each eager call pays for this test."""
    return (
        is_dynamo_compiling()
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def needs_operator(arguments: Iterable[Any]) -> bool:
    """An argument that is no tensor counts as plain here, and is left for the operation's checks to name."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return True
    for x in arguments:
        if x is not None:
            if type(x) is Tensor or type(x) is Parameter:
                if x.requires_grad and is_grad_enabled():
                    return True
            elif isinstance(x, Tensor):
                return True
    return False


def autocast(operands: Sequence[Any], peers: Sequence[Any] = ()) -> Sequence[Any]:
    """Under autocast, float32 operands take the 16-bit type of another operand or of a peer, or else autocast's own."""
    tensors = [x for x in (*peers, *operands) if isinstance(x, Tensor)]
    if not tensors or tensors[0].device.type not in ("cuda", "cpu"):
        return operands
    if not torch.is_autocast_enabled(tensors[0].device.type):
        return operands
    halves = [x.dtype for x in tensors if x.dtype in _HALVES]
    dtype = halves[0] if halves else torch.get_autocast_dtype(tensors[0].device.type)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype == torch.float32 else x for x in operands]


@contextmanager
def without_autocast() -> Iterator[None]:
    """For the plain PyTorch forms, whose float32 products autocast would narrow."""
    with torch._C._DisableAutocast():
        yield


def wanting_gradients(arguments: Iterable[Any]) -> list[Tensor]:
    """The arguments that autograd follows. Its forward mode is refused here, as an operator would drop the tangents."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("forward-mode differentiation is not offered by Tilewright")
    return [x for x in tensors if x.requires_grad] if is_grad_enabled() else []


def define(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """The operator `tilewright::NAME`. `run` computes it, and `shapes` gives its results unwritten."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    untraced = torch._disable_dynamo(run)

    def kernel(*arguments: Any) -> Any:
        # `untraced` imports Dynamo, which takes a second, and nothing can trace before that import.
        return (untraced if "torch._dynamo" in sys.modules else run)(*arguments)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{name}", shapes, lib=_library)
    return getattr(torch.ops.tilewright, name).default


def define_gradient(operator: Any, gradient: Callable[..., Any], remember: Callable[..., None]) -> Callable[..., Any]:
    """Returns the operator in a form for `torch.func`, which `register_autograd` does not serve."""
    torch.library.register_autograd(operator, gradient, setup_context=remember, lib=_library)

    class Transformable(torch.autograd.Function):
        """A function sees no tensor inside a list, so it takes the leaves, after their structure."""

        generate_vmap_rule = True
        forward = staticmethod(lambda structure, *leaves: operator(*structure.unflatten(leaves)))

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.structure = inputs[0]
            with _structured(ctx):
                remember(ctx, inputs[0].unflatten(inputs[1:]), output)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            with _structured(ctx):
                return None, *tree_leaves(gradient(ctx, *gradients))

    def transformable(*arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        return Transformable.apply(structure, *leaves)

    return transformable


@contextmanager
def _structured(ctx: Any) -> Iterator[None]:
    """`needs_input_grad` by the operator's arguments, as `register_autograd` gives it."""
    by_leaf = ctx.needs_input_grad
    ctx.needs_input_grad = ctx.structure.unflatten(by_leaf[1:])
    try:
        yield
    finally:
        ctx.needs_input_grad = by_leaf


def check_traced(like: Tensor, check: Callable[..., Any], *arguments: Any) -> None:
    """Runs a check for a shape function, without tying the graph to the sizes that it compares.

    The check runs again with every real call, so what cannot be decided yet may pass.
    """
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # slow, and loaded by any tracer

    symbols = getattr(getattr(like, "fake_mode", None), "shape_env", None)
    with symbols.suppress_guards() if symbols else nullcontext(), suppress(GuardOnDataDependentSymNode):
        check(*arguments)

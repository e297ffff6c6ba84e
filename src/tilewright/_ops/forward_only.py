"""Operations with no backward pass. They take tensors that require gradients, and raise if backward reaches them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright._ops.dispatch import define, define_gradient


def _refuse(gradient: Tensor, like: Tensor, what: str = "this operation") -> NoReturn:
    raise NotImplementedError(
        f"Tilewright has no backward pass for {what}. Detach the inputs that need no gradients, or use torch.no_grad()"
    )


# An operator, because `torch.compile` traces the backward pass of a graph even if the program never runs it.
missing_gradient = define(
    "missing_gradient(Tensor gradient, Tensor like, str what='this operation') -> Tensor",
    _refuse,
    lambda gradient, like, what=None: torch.empty_like(like),
)


def refuse_backward(operator: Any, what: str) -> Callable[..., Any]:
    """For an operator whose arguments are tensors and scalars. Returns its form for `torch.func`."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Shapes alone, so that a forward pass keeps no activations alive.
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(  # PyTorch may leave out the last arguments if they are the defaults
            missing_gradient(gradient, gradient.new_empty(kind[0], dtype=kind[1]), what) if is_needed else None
            for kind, is_needed in zip(ctx.kinds, ctx.needs_input_grad, strict=False)
        )

    return define_gradient(operator, backward, remember)


_derived = define(
    "derived(Tensor result, Tensor source) -> Tensor",
    lambda result, source: result.clone(),
    lambda result, source: torch.empty_like(result),
)
refuse_backward(_derived, "a call that writes to `out` or to a cache")


def mark_derived(results: Sequence[Tensor | None], sources: Sequence[Tensor]) -> None:
    """Tells autograd where results came from that an operator wrote in place, which it cannot follow by itself."""
    for result in results:
        if result is not None and sources:
            marked = result
            for source in sources:
                marked = _derived(marked, source)
            result.copy_(marked)

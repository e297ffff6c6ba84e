"""What the drop-ins' underscore functions share, for callers that run the backward pass themselves."""

from collections.abc import Mapping
from itertools import combinations

import torch
from torch import Tensor

from tilewright._ir.integers import round_up
from tilewright._ops.attention.backward.call import Backward
from tilewright._ops.attention.backward.torch_ops import backward_op
from tilewright._ops.checks import check_optional
from tilewright._ops.dispatch import needs_operator
from tilewright._ops.errors import ArgumentError, renamed
from tilewright._runtime.tensors import overlap

_PADDED_ROWS = 128


@torch.no_grad()
def differentiate(
    call: Backward, targets: tuple[Tensor | None, ...], names: Mapping[str, str]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk and dv, in those of `targets` that are given, and D with its rows padded."""
    call = call._replace(deterministic=bool(call.deterministic) or torch.are_deterministic_algorithms_enabled())
    call = call._replace(return_delta=True)
    try:
        if _can_write_in_place(call, targets):
            call = call._replace(dq=targets[0], dk=targets[1], dv=targets[2])
        *found, _, delta = backward_op.call(call)
    except ArgumentError as error:
        raise renamed(error, {**names, "o": "out", "lse": "softmax_lse"}) from None
    for name, target, gradient in zip(("dq", "dk", "dv"), targets, found, strict=True):
        check_optional(name, target, (gradient.dtype,), gradient.device, *gradient.shape)
    dq, dk, dv = (
        x if target is None or target is x else target.copy_(x) for target, x in zip(targets, found, strict=True)
    )
    return dq, dk, dv, torch.nn.functional.pad(delta, (0, round_up(delta.shape[-1], _PADDED_ROWS) - delta.shape[-1]))


def _can_write_in_place(call: Backward, targets: tuple[Tensor | None, ...]) -> bool:
    """Targets may interleave with each other, as the parts of one packed gradient do."""
    inputs = [x for x in call if isinstance(x, Tensor)]
    given = [x for x in targets if isinstance(x, Tensor)]
    if needs_operator((*inputs, *given)) or any(x.data_ptr() == y.data_ptr() for x, y in combinations(given, 2)):
        return False
    return not any(overlap(target, x) for target in given for x in inputs)

"""The backward pass as an operation and an operator, and the gradient of attention's own operator."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.backward.call import SHARED_FIELDS, Backward, shapes
from tilewright._ops.attention.backward.checks import check
from tilewright._ops.attention.backward.launch import plan_backward
from tilewright._ops.attention.backward.reference import differentiate
from tilewright._ops.attention.call import Call
from tilewright._ops.forward_only import missing_gradient
from tilewright._ops.op import Op
from tilewright._ops.operators import Gradient, schema_parameters

backward_op = Op(
    Backward,
    check=check,
    shapes=shapes,
    reference=differentiate,
    plan=plan_backward,
    mutates=lambda call: tuple(name for name in ("dq", "dk", "dv") if getattr(call, name) is not None),
)
backward_operator = backward_op.define(
    f"attention_backward({schema_parameters(Backward, 'q', 'rng_state')}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)

_NO_BACKWARD_WITH = "page_table", "cache_rows", "q_scale", "k_scale", "v_scale", "qv"


def _lacking(call: Call) -> str | None:
    """What keeps a call from having gradients."""
    if call.k.dtype == torch.float8_e4m3fn:
        return "attention on float8 tensors"
    if not call.return_lse:
        return "the operator tilewright::attention without `return_lse`"
    return next((f"attention with `{name}`" for name in _NO_BACKWARD_WITH if getattr(call, name) is not None), None)


def attention_gradient(parameters: tuple[str, ...]) -> Gradient:
    """For an operator with these of a `Call`'s fields."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        given = dict(zip(parameters, inputs, strict=False))
        call = Call(**given)
        ctx.set_materialize_grads(False)
        ctx.kinds = {name: (x.shape, x.dtype) for name, x in given.items() if isinstance(x, Tensor)}
        ctx.lacking = _lacking(call)
        if ctx.lacking is None:
            fields = {name: getattr(call, name) for name in SHARED_FIELDS}
            ctx.saved = [name for name in fields if name in ctx.kinds]
            ctx.scalars = {name: x for name, x in fields.items() if name not in ctx.kinds}
            ctx.save_for_backward(*output, *(fields[name] for name in ctx.saved))

    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        found, reached = {}, dlse if dout is None else dout
        if reached is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.lacking is None:
            o, lse, *tensors = ctx.saved_tensors
            fields = ctx.scalars | dict(zip(ctx.saved, tensors, strict=True))
            if fields["deterministic"] is None:
                fields["deterministic"] = torch.are_deterministic_algorithms_enabled()
            call = Backward(dout=torch.zeros_like(o) if dout is None else dout, o=o, lse=lse, dlse=dlse, **fields)
            found = dict(zip(("q", "k", "v", "sink"), backward_op.call(call), strict=False))

        def gradient(name: str) -> Tensor:
            shape, dtype = ctx.kinds[name]
            if name in found:
                return found[name].to(dtype)
            return missing_gradient(
                reached, reached.new_empty(shape, dtype=dtype), ctx.lacking or f"attention's `{name}`"
            )

        return tuple(
            gradient(name) if wanted else None for name, wanted in zip(parameters, ctx.needs_input_grad, strict=False)
        )

    return Gradient(backward, remember)

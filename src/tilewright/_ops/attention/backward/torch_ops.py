"""The backward pass as an operation and an operator, and the gradient of attention's own operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.backward.call import SHARED_FIELDS, Backward, learned_slots, shapes
from tilewright._ops.attention.backward.checks import check
from tilewright._ops.attention.backward.launch import plan_backward
from tilewright._ops.attention.backward.reference import differentiate
from tilewright._ops.attention.call import Call
from tilewright._ops.attention.mods.description import parse
from tilewright._ops.checks import require_no_determinism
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
_PARAMETERS, _RESULTS = schema_parameters(Backward, "q", "rng_state"), ", ".join(["Tensor"] * 5)
backward_operator = backward_op.define(f"attention_backward({_PARAMETERS}) -> ({_RESULTS})")
backward_op.define(
    f"attention_with_mods_backward({_PARAMETERS}, str mods, Tensor[] captured, int learned) -> ({_RESULTS}, Tensor[])"
)

_NO_BACKWARD_WITH = "page_table", "cache_rows", "q_scale", "k_scale", "v_scale", "qv"


def _lacking(call: Call) -> str | None:
    """What keeps a call from having gradients."""
    if call.k.dtype == torch.float8_e4m3fn:
        return "attention on float8 tensors"
    if not call.return_lse:
        return "the operator tilewright::attention without `return_lse`"
    return next((f"attention with `{name}`" for name in _NO_BACKWARD_WITH if getattr(call, name) is not None), None)


def _require_order(call: Backward, was_asked_for: bool) -> None:
    """Captured tensors' gradients are atomic sums, unless each score has its own element of a bias."""
    bias, scores = parse(call.mods).bias, (call.q.shape[0], call.q.shape[-2], call.q.shape[1], call.k.shape[1])
    if any(slot != bias or (call.captured or ())[slot].numel() != math.prod(scores) for slot in learned_slots(call)):
        require_no_determinism(
            "the gradient of a bias that broadcasts, or of a tensor that score_mod reads,", was_asked_for
        )


def attention_gradient(parameters: tuple[str, ...]) -> Gradient:
    """For an operator with these of a `Call`'s fields."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        call = Call(**dict(zip(parameters, inputs, strict=False)))
        tensors = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}
        ctx.set_materialize_grads(False)
        ctx.kinds = {name: (x.shape, x.dtype) for name, x in tensors.items()}
        ctx.kinds |= {slot: (x.shape, x.dtype) for slot, x in enumerate(call.captured or ())}
        ctx.lacking = _lacking(call)
        if ctx.lacking is None:
            ctx.saved = [name for name in SHARED_FIELDS if name in tensors]
            ctx.scalars = {name: getattr(call, name) for name in SHARED_FIELDS if name not in (*tensors, "captured")}
            ctx.save_for_backward(*output, *(tensors[name] for name in ctx.saved), *(call.captured or ()))

    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
        wanted, reached = dict(zip(parameters, ctx.needs_input_grad, strict=False)), dlse if dout is None else dout
        found = {} if reached is None or ctx.lacking else _differentiate(ctx, dout, dlse, wanted.get("captured", ()))

        def gradient(name: str | int, is_wanted: Any) -> Any:
            if name == "captured":
                return [gradient(*each) for each in enumerate(is_wanted)]
            if not is_wanted or reached is None:
                return None
            shape, dtype = ctx.kinds[name]
            if name in found:
                return found[name].to(dtype)
            what = ctx.lacking or f"attention's `{name}`"
            return missing_gradient(reached, reached.new_empty(shape, dtype=dtype), what)

        return tuple(gradient(*each) for each in wanted.items())

    return Gradient(backward, remember)


def _differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, learns: Sequence[bool]
) -> dict[str | int, Tensor]:
    """The gradients, by their fields' names and by the captured tensors' places."""
    o, lse, *tensors = ctx.saved_tensors
    fields = ctx.scalars | dict(zip(ctx.saved, tensors, strict=False))
    was_asked_for = fields["deterministic"]
    fields["deterministic"] = torch.are_deterministic_algorithms_enabled() if was_asked_for is None else was_asked_for
    fields["captured"] = tuple(tensors[len(ctx.saved) :]) if fields["mods"] else None
    learned = sum(is_wanted << slot for slot, is_wanted in enumerate(learns))
    call = Backward(
        dout=torch.zeros_like(o) if dout is None else dout, o=o, lse=lse, dlse=dlse, learned=learned, **fields
    )
    if call.deterministic:
        _require_order(call, bool(was_asked_for))
    return dict(zip(("q", "k", "v", "sink", "delta", *learned_slots(call)), backward_op.call(call), strict=True))

"""Sparse attention as PyTorch operators, and the entry point that chooses between them and the operation."""

import torch
from torch import Tensor

from tilewright._ops import dispatch
from tilewright._ops.forward_only import mark_derived, refuse_backward
from tilewright._ops.mla import operation
from tilewright._ops.mla.checks import Call, Results, check_arguments, empty_results


def attend(call: Call, out: Tensor | None) -> Results:
    if dispatch.is_ordinary((call.q, call.kv, call.indices, call.lengths, call.sink, out)):
        return operation.attend(call, out)
    q, kv = dispatch.autocast(call[:2], (out,))
    call = Call(q, kv, *call[2:])
    if not dispatch.needs_operator((*call, out)):
        return operation.attend(call, out)
    sources = dispatch.wanting_gradients((*call, out))
    if out is None:
        return sparse_operator(*call)
    with torch.no_grad():
        max_logits, lse = sparse_into(out, *call)
    mark_derived((out, max_logits, lse), sources)
    return out, max_logits, lse


def _shapes(call: Call, out: Tensor | None = None) -> Results:
    dispatch.check_traced(call.q, check_arguments, call, out)
    return empty_results(call.q, out)


_PARAMETERS = "Tensor q, Tensor kv, Tensor indices, float scale, Tensor? lengths, Tensor? sink, bool base_2"
sparse_operator = dispatch.define(
    f"sparse_attention({_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
    lambda *fields: operation.attend(Call(*fields)),
    lambda *fields: _shapes(Call(*fields)),
)
sparse_into = dispatch.define(
    f"sparse_attention_into(Tensor(o!) out, {_PARAMETERS}) -> (Tensor, Tensor)",
    lambda out, *fields: operation.attend(Call(*fields), out)[1:],
    lambda out, *fields: _shapes(Call(*fields), out)[1:],
)
refuse_backward(sparse_operator)

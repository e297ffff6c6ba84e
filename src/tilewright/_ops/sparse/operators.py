"""Sparse attention as PyTorch operators, and the entry points that choose between them and the operations."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops import dispatch
from tilewright._ops.forward_only import mark_derived, refuse_backward
from tilewright._ops.sparse import forward as operations
from tilewright._ops.sparse.arguments import check_arguments
from tilewright._ops.sparse.forward import Results, empty_results


def forward(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, lengths: Tensor | None, sink: Tensor | None, base_2: bool
) -> Results:
    if not dispatch.is_ordinary((q, kv, indices, lengths, sink)):
        q, kv = dispatch.autocast((q, kv))
        if dispatch.needs_operator((q, kv, indices, lengths, sink)):
            dispatch.wanting_gradients((q, kv, sink))
            return sparse_operator(q, kv, indices, scale, lengths, sink, base_2)
    return operations.forward(q, kv, indices, scale, lengths, sink, base_2)


def forward_into(
    out: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
    base_2: bool,
) -> tuple[Tensor, Tensor]:
    if not dispatch.is_ordinary((out, q, kv, indices, lengths, sink)):
        q, kv = dispatch.autocast((q, kv), (out,))
        if dispatch.needs_operator((out, q, kv, indices, lengths, sink)):
            sources = dispatch.wanting_gradients((out, q, kv, sink))
            with torch.no_grad():
                max_logits, lse = sparse_into(out, q, kv, indices, scale, lengths, sink, base_2)
            mark_derived((out, max_logits, lse), sources)
            return max_logits, lse
    return operations.forward_into(out, q, kv, indices, scale, lengths, sink, base_2)


def _shapes(out: Tensor | None, q: Tensor, *others: Any) -> Results:
    dispatch.check_traced(q, check_arguments, q, *others[:-1], out)
    return empty_results(q, out)


_PARAMETERS = "Tensor q, Tensor kv, Tensor indices, float scale, Tensor? lengths, Tensor? sink, bool base_2"
sparse_operator = dispatch.define(
    f"sparse_attention({_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
    operations.forward,
    lambda *arguments: _shapes(None, *arguments),
)
sparse_into = dispatch.define(
    f"sparse_attention_into(Tensor(o!) out, {_PARAMETERS}) -> (Tensor, Tensor)",
    operations.forward_into,
    lambda *arguments: _shapes(*arguments)[1:],
)
refuse_backward(sparse_operator)

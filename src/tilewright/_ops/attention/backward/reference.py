"""Attention's backward pass in plain PyTorch, in float32 and in chunks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from tilewright._ops.attention import reference
from tilewright._ops.attention.backward.call import Backward, forward_call, learned_slots
from tilewright._ops.attention.call import Call
from tilewright._ops.attention.dropout import kept_scale


@contextmanager
def _allowing_transforms() -> Iterator[None]:
    """Below a dispatch mode or a tensor subclass, PyTorch has turned `torch.func` off."""
    with ExitStack() as stack:
        for name in "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchGradWrapper":
            key = torch._C._parse_dispatch_key(name)
            assert key is not None
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def _scores(
    call: Call, part: reference.Sequences, rows: slice, q: Tensor, k: Tensor, learned: dict[int, Tensor]
) -> Tensor:
    captured = tuple(learned.get(slot, tensor) for slot, tensor in enumerate(call.captured or ()))
    return reference.scores(call._replace(captured=captured), part, rows, q, k)


@_allowing_transforms()
def differentiate(
    call: Backward, dq: Tensor, dk: Tensor, dv: Tensor, dsink: Tensor | None, delta: Tensor | None, *of_learned: Tensor
) -> None:
    forward = forward_call(call)
    all_delta = (call.dout.float() * call.o).sum(-1).mT - (0 if call.dlse is None else call.dlse)
    lse = call.lse.masked_fill(call.lse.isinf(), torch.inf)
    all_delta = all_delta.masked_fill(call.lse.isinf(), 0)
    sums = [torch.zeros_like(x, dtype=torch.float32) for x in (dk, dv)]
    for result in dq, dsink, delta, *of_learned:
        if result is not None:
            result.zero_()
    slots, captured = learned_slots(call), call.captured or ()
    learned = {slot: captured[slot].float() for slot in slots}
    for part in reference.sequences(forward):
        k, v = (part.keys(x).float() for x in (call.k, call.v))
        for rows in part.chunks(call.q.shape[-2]):
            row_lse, row_delta = (part.queries(x.mT)[:, rows].mT[..., None] for x in (lse, all_delta))
            q, dout = (part.queries(x)[:, rows].float() for x in (call.q, call.dout))
            scores, pull_back, *_ = torch.func.vjp(partial(_scores, forward, part, rows), q, k, learned)
            weights, dout = (scores - row_lse).exp(), dout.unflatten(2, (k.shape[2], -1))
            factors = reference.kept(forward, part, rows) * (call.out_scale * kept_scale(call.dropout))
            dp = torch.einsum("bqhgd,bkhd->bhgqk", dout, v).flatten(1, 2) * factors
            of_q, of_k, terms = pull_back(weights * (dp - row_delta))
            for slot, gradient in zip(slots, of_learned, strict=True):
                gradient += terms[slot]
            of_v = torch.einsum("bhgqk,bqhgd->bkhd", (weights * factors).unflatten(1, (k.shape[2], -1)), dout)
            part.queries(dq)[:, rows] = of_q
            part.keys(sums[0]).add_(of_k)
            part.keys(sums[1]).add_(of_v)
            if delta is not None:
                part.queries(delta.mT)[:, rows] = row_delta[..., 0].mT
            if dsink is not None and call.sink is not None:
                terms = (call.sink[:, None, None] - row_lse).exp() * row_delta
                dsink -= terms.masked_fill(row_lse == torch.inf, 0).sum((0, 2, 3))
    dk.copy_(sums[0])
    dv.copy_(sums[1])

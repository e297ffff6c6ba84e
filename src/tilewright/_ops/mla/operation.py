"""Sparse attention on tensors and scalars alone: it checks them, and runs a kernel or plain PyTorch."""

import math

import torch
from torch import Tensor

from tilewright._ops.errors import ArgumentError
from tilewright._ops.mla.checks import Call, Results, check_arguments, empty_results
from tilewright._ops.mla.launch import prepare, recall
from tilewright._ops.mla.reference import reference_into
from tilewright._ops.route import has_kernels, note_fallback, served
from tilewright._runtime.tensors import PIECE_BYTES, overlap


def attend(call: Call, out: Tensor | None = None) -> Results:
    q, kv, indices, scale, lengths, sink, base_2 = call
    key, launch = recall(out, *call)
    if launch is None:
        check_arguments(call, out)
    if out is not None:
        torch.autograd.graph.increment_version(out)
        if _overlaps_any(out, q, kv, indices, lengths, sink):
            apart, max_logits, lse = attend(call)
            return out.copy_(apart), max_logits, lse

    results = out, max_logits, lse = empty_results(q, out)
    if launch is None and not lse.numel():
        return results
    out_at, q_at, kv_at = out.data_ptr(), q.data_ptr(), kv.data_ptr()
    if (out_at | q_at | kv_at) % PIECE_BYTES:
        name = "q" if q_at % PIECE_BYTES else "kv" if kv_at % PIECE_BYTES else "out"
        raise ArgumentError(name, "must start on a 16-byte boundary")

    if launch is None and not has_kernels(q.device):
        note_fallback(q.device)
        reference_into(*results, q, kv, indices, scale, lengths, sink)
        return (out, max_logits.div_(math.log(2)), lse.div_(math.log(2))) if base_2 else results
    launch = launch or prepare(key, results, call)
    lengths_at, sink_at = 0 if lengths is None else lengths.data_ptr(), 0 if sink is None else sink.data_ptr()
    launch(out_at, max_logits.data_ptr(), lse.data_ptr(), q_at, kv_at, indices.data_ptr(), lengths_at, sink_at)
    served["kernel"] += 1
    return results


def _overlaps_any(out: Tensor, *inputs: Tensor | None) -> bool:
    shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
    return any(x is not None and shares_storage(out, x) and overlap(out, x) for x in inputs)

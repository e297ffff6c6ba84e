"""From a checked append to a launch of its kernel."""

import torch
from torch import Tensor

from tilewright._kernels.attention.append import append_kernel
from tilewright._ops.attention.call import Append, Call, batch_size, key_capacity
from tilewright._ops.attention.launch import absent, batched
from tilewright._runtime.kernel import Plan, plan
from tilewright._runtime.tensors import dtype_name


class AppendLaunch:
    """Runs all appends of one signature."""

    def __init__(self) -> None:
        self._plan: Plan | None = None

    def __call__(self, call: Call, new: Append) -> tuple[Tensor, Tensor]:
        """Returns the queries, turned if there are tables, and the new key lengths."""
        q, lengths = call.q, call.k_lengths
        assert lengths is not None
        new_lengths = lengths.new_empty(lengths.shape)
        tensors = [call.k, call.v, new.new_k, new.new_v, lengths, new_lengths]
        tables = [new.new_starts, call.cache_rows, call.page_table]
        if new.rotary_cos is not None:
            q = q.new_empty(q.shape)
            tables += call.q, q, call.q_starts, new.rotary_cos, new.rotary_sin, new.rotary_positions
        if self._plan is None:
            self._plan = _make_plan(call, new, [*tensors, *tables])
        self._plan(*[0 if x is None else x.data_ptr() for x in (*tensors, *tables)])
        torch.autograd.graph.increment_version((call.k, call.v))
        return q, new_lengths


def _make_plan(call: Call, new: Append, tensors: list[Tensor | None]) -> Plan:
    ranks = 4, 4, 4, 4, 1, 1, 1, 1, 2, 4, 4, 1, 2, 2, 1
    given = [
        absent(torch.int32, rank, call.q.device) if x is None else batched(x, rank)
        for x, rank in zip(tensors, ranks, strict=False)
    ]
    cos = new.rotary_cos
    blocks = max(batch_size(call), new.new_k.shape[:-2].numel(), 0 if cos is None else call.q.shape[:-2].numel())
    kernel = append_kernel(dtype_name(call.k.dtype), None if cos is None else dtype_name(cos.dtype))
    return plan(kernel, *given, blocks, key_capacity(call), int(new.rotary_interleaved), int(new.queries_advance))

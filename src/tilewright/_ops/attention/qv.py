"""Attention whose scores are q.k + qv.v: latent attention, on rows that are a value and then a key."""

import torch
from torch import Tensor

from tilewright._kernels.attention.window import OPEN
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_decode.arguments import Options
from tilewright._kernels.mla_decode.config import PANEL
from tilewright._ops.attention.call import Call, kernel_softcap, out_shape, score_scale, window_sides
from tilewright._ops.checks import check_addresses, check_required
from tilewright._ops.errors import ArgumentError
from tilewright._ops.mla_decode.call import Dense
from tilewright._ops.mla_decode.checks import check_cache_strides, check_row_count, check_rows, check_scale
from tilewright._ops.mla_decode.launch import plan_dense
from tilewright._ops.plan import Plan


def check_qv(call: Call, qv: Tensor) -> None:
    """For a call that is right in all else."""
    check_required("qv", qv, (call.q.dtype,), call.q.device, *out_shape(call))
    if call.k.dtype == torch.float8_e4m3fn:
        raise ArgumentError("qv", "needs keys and values of 16 bits")
    for name in "mask", "alibi_slopes", "sink", "q_scale", "k_scale", "v_scale":
        if getattr(call, name) is not None:
            raise ArgumentError(name, "cannot be used with qv")
    for name, size, most in ("q", call.q.shape[-1], PANEL), ("v", call.v.shape[-1], HEAD_DIM_V):
        if size % 8 or size > most:
            raise ArgumentError(name, f"must have a head size of 8n, up to {most}, to go with qv; not {size}")
    for name in "q", "qv", "k", "v", "out":
        if (tensor := getattr(call, name)) is not None:
            check_rows(name, tensor)
    check_cache_strides("k", call.k)
    check_cache_strides("v", call.v)
    check_row_count(call.q)
    if call.scale is not None:
        check_scale(call.scale)


def plan_qv(plan: Plan, call: Call, qv: Tensor, out: Tensor, lse: Tensor | None) -> None:
    check_addresses(q=call.q, qv=qv, k=call.k, v=call.v)
    k, v = (x if call.k_starts is None else x[None] for x in (call.k, call.v))
    scale, tables = score_scale(call), (call.k_starts, call.q_lengths, call.k_padding, call.cache_rows)
    dense = Dense(qv, v, call.k_lengths, call.page_table, scale, call.right == 0, call.q_starts, call.q, k)
    dense = dense._replace(batch_invariant=call.batch_invariant, empty_lse=call.empty_lse)
    is_plain = call.left < 0 and call.right <= 0 and not call.chunk and not call.softcap
    options = None
    if not is_plain or (k.shape[-1], v.shape[-1]) != (PANEL, HEAD_DIM_V) or any(x is not None for x in tables):
        chunk = Divisor.of(min(call.chunk or OPEN, OPEN))
        options = Options._make((*tables, *window_sides(call), *chunk, kernel_softcap(call.softcap / scale)))._asdict()
    plan_dense(plan, dense, out, lse, options, call.spare_sms)

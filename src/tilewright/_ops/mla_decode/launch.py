"""The plans: one launch, and a second that combines split tiles. Nothing is copied."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.common.combine import combining_blocks
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V
from tilewright._kernels.mla_decode.arguments import Cache, ExtraCache, Grid
from tilewright._kernels.mla_decode.combine import combine_kernel
from tilewright._kernels.mla_decode.config import BLOCK_M, PANEL, Config, Format
from tilewright._kernels.mla_decode.sm90 import dense_decode_kernel, sparse_decode_kernel
from tilewright._kernels.mla_decode.store import store_kernel
from tilewright._kernels.mla_decode.work import Partials
from tilewright._ops.checks import check_addresses
from tilewright._ops.mla_decode.call import E4M3, Dense, Sparse, Store
from tilewright._ops.mla_decode.checks import MOST_ROWS
from tilewright._ops.mla_decode.heuristics import Division, divide
from tilewright._ops.mla_decode.packed import fields, format_of, scales_follow_page
from tilewright._ops.plan import Plan
from tilewright._ops.route import STREAM_BYTES
from tilewright._runtime.kernel import Kernel, kernel_for
from tilewright._runtime.tensors import dtype_name

Arguments = dict[str, Any]

_MOST_DRAFTED = 8  # packed sequences that could all have so few queries are taken to, as in speculative decoding


def _parts(rows: Tensor, rotary: Tensor | None, dtype: torch.dtype) -> tuple[Format, Tensor, Tensor | None]:
    """The format of dense rows, and their latent and rotary columns as the kernel takes them."""
    if rotary is None and rows.shape[-1] > HEAD_DIM_V:
        rows, rotary = rows[..., :HEAD_DIM_V], rows[..., HEAD_DIM_V:]
    size = HEAD_DIM_V + (0 if rotary is None else PANEL)
    form = Format(size, size if rows.dtype == E4M3 else 0)
    return form, _as_words(rows, dtype), None if rotary is None else _as_words(rotary, dtype)


def _as_words(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`view`, which would also judge the strides that are never taken."""
    strides = [stride if size > 1 and x.numel() else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(x.shape, (*strides[:-1], 1), x.storage_offset() if x.numel() else 0).view(dtype)


def _present(arguments: Arguments, *optional: str) -> Arguments:
    """Without those of the `optional` tensors that the kernel has no parameter for."""
    return {name: value for name, value in arguments.items() if value is not None or not name.endswith(optional)}


def _queries(parts: list[Tensor | None], **others: Any) -> Arguments:
    named = zip(("q_latent", "q_rotary"), parts, strict=True)
    return {name: x.permute(1, 2, 0, 3) for name, x in named if x is not None} | others


def _results(call: Dense | Sparse, scale: float, out: Tensor, lse: Tensor | None, **others: Any) -> Arguments:
    return {"out": out, "lse": lse, "sink": call.sink, "scale_log2": scale / math.log(2), **others}


def _launch(
    plan: Plan, kernel: Kernel, division: Division, rows: int, group: int, inputs: Arguments, results: Arguments
) -> None:
    grid = Grid._make((division.shares, division.team, *Divisor.of(group)))._asdict()
    partials: Arguments = dict.fromkeys(Partials._fields)
    if division.splits:
        shapes = Partials.shapes(2 * division.shares * division.team)
        dtypes = torch.float16, torch.float32, torch.int32
        partials = Partials._make(plan.scratches(shapes, dtypes))._asdict()
    plan.launch(kernel, **inputs, **grid, **results, **partials)
    if division.splits:
        combine = kernel_for(combine_kernel, dtype_name(results["out"].dtype), "kv_scale" in results)
        plan.launch(combine, **grid, **results, **partials, blocks=combining_blocks(min(rows, BLOCK_M), HEAD_DIM_V))


def plan_dense(
    plan: Plan, call: Dense, out: Tensor, lse: Tensor | None, options: Arguments | None = None, spare_sms: int = 0
) -> None:
    """With `options`, the kernel's parameters of that name, either part of a row may have fewer columns."""
    q, q_rotary, table = call.q, call.q_rotary, call.page_table
    sequences = q.shape[0] if call.q_starts is None else call.q_starts.shape[0] - 1
    if not out.numel() or not sequences:
        return
    check_addresses(q=q, cache=call.cache, q_rotary=q_rotary, cache_rotary=call.cache_rotary, out=out)
    tokens = q.shape[-3]
    if call.q_starts is not None:
        q, out = q[None], out[None]
        q_rotary, lse = (x if x is None else x[None] for x in (q_rotary, lse))
        tokens = tokens // sequences if tokens % sequences == 0 and tokens <= _MOST_DRAFTED * sequences else 1
    pages, page_size, kv_heads, _ = call.cache.shape
    capacity = min(page_size * (1 if table is None else table.shape[1]), MOST_ROWS) if pages else 0
    group = q.shape[2] // kv_heads

    q_format, *q_parts = _parts(q, q_rotary, out.dtype)
    kv_format, *kv_parts = _parts(call.cache, call.cache_rotary, out.dtype)
    is_strided = all(x is None or x.shape[1] <= 1 or x.stride(1) > 0 for x in kv_parts)
    tma = options is None and not kv_format.codes and is_strided and (table is None or page_size % BLOCK_N == 0)
    config = Config(dtype_name(out.dtype), q_format, kv_format, tma, general=options is not None)
    m_blocks, steps, sms = cdiv(tokens * group, BLOCK_M), cdiv(capacity, BLOCK_N), max(plan.sms - spare_sms, 1)
    division = divide(sequences, m_blocks * kv_heads, steps, sms, is_even=False, may_split=not call.batch_invariant)

    entries = None if table is None else table[:, None]
    cache = Cache._make((*kv_parts, None, entries, call.k_lengths, capacity, *Divisor.of(max(page_size, 1))))
    inputs = _queries(q_parts, q_starts=call.q_starts, sequences=sequences, kv_heads=kv_heads, causal=call.causal)
    inputs |= _present(cache._asdict(), "rotary", "scales") | (options or {})
    is_read_once = m_blocks == 1 and tokens * sequences >= q.shape[0] * q.shape[1]
    most_bytes = min(sequences * capacity, pages * page_size) * kv_heads * kv_format.head_dim * call.cache.itemsize
    inputs["evict_first"] = is_read_once and most_bytes < STREAM_BYTES
    results = _results(call, call.softmax_scale, out, None if lse is None else lse.mT, empty_lse=call.empty_lse)
    results["max_logits"] = None
    if kv_format.is_e4m3:
        scales = {"q_scale": call.q_scale, "kv_scale": call.cache_scale}
        results |= {name: None if scale is None else scale.view(1) for name, scale in scales.items()}
    rows = BLOCK_M if call.q_starts is not None else tokens * group
    _launch(plan, kernel_for(dense_decode_kernel, config), division, rows, group, inputs, results)


def _packed_cache(cache: Tensor, indices: Tensor, lengths: Tensor | None) -> Cache:
    codes, scales, rotary = fields(cache)
    parts = (None if x is None else _as_words(x[:, :, None], torch.bfloat16) for x in (codes, rotary))
    scales = _as_words(scales, torch.uint16 if scales_follow_page(format_of(cache)) else torch.float32)
    return Cache._make((*parts, scales, indices, lengths, indices.shape[2], *Divisor.of(cache.shape[1])))


def plan_sparse(plan: Plan, call: Sparse, out: Tensor, max_logits: Tensor | None, lse: Tensor) -> None:
    if not out.numel():
        return
    check_addresses(q=call.q, kv=call.kv, extra_kv=call.extra_kv, out=out)
    q = call.q
    if max_logits is None:
        lse = lse.mT
    else:
        q, out, max_logits, lse = (x[:, None] for x in (q, out, max_logits, lse))
    sequences, heads = q.shape[0] * q.shape[1], q.shape[2]
    q_format, *q_parts = _parts(q, None, out.dtype)
    inputs = _queries(q_parts, q_starts=None, sequences=sequences, kv_heads=1, causal=False)
    inputs |= _present(_packed_cache(call.kv, call.indices, call.lengths)._asdict(), "rotary")
    steps = cdiv(call.indices.shape[2], BLOCK_N)
    if call.extra_kv is not None and call.extra_indices is not None:
        extra = ExtraCache(*_packed_cache(call.extra_kv, call.extra_indices, call.extra_lengths))
        inputs |= _present(extra._asdict(), "rotary")
        steps += cdiv(call.extra_indices.shape[2], BLOCK_N)

    config = Config("bfloat16", q_format, format_of(call.kv), extra_cache=call.extra_kv is not None)
    division = divide(
        sequences, cdiv(heads, BLOCK_M), steps, plan.sms, is_even=True, may_split=not call.batch_invariant
    )
    results = _results(call, call.scale, out, lse, max_logits=max_logits, empty_lse=math.inf)
    _launch(plan, kernel_for(sparse_decode_kernel, config), division, heads, heads, inputs, results)


def plan_store(plan: Plan, call: Store) -> None:
    if not call.rows.numel() or not call.cache.numel():
        return
    check_addresses(rows=call.rows, cache=call.cache)
    form, (codes, scales, rotary) = format_of(call.cache), fields(call.cache)
    parts = {
        "codes": codes[..., : form.codes].view(E4M3),
        "scales": scales if scales_follow_page(form) else scales.view(torch.float32),
        "rotary": None if rotary is None else rotary.view(torch.bfloat16),
    }
    kernel = kernel_for(store_kernel, form, dtype_name(call.slots.dtype))
    plan.launch(kernel, rows=call.rows, slots=call.slots, page_size=call.cache.shape[1], **_present(parts, "rotary"))

"""The operations in plain PyTorch, for devices without kernels. They work in chunks."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._ops.mla_decode.call import E4M3, Dense, Sparse, Store
from tilewright._ops.mla_decode.packed import fields, format_of, scales_follow_page

CHUNK_ELEMENTS = 1 << 24  # one pass gathers about this many
CHUNK_KEYS = 1024

Block = tuple[Tensor, Tensor]  # keys [queries, kv_heads, keys, size], and which count [queries, keys]


def _attend(q: Tensor, blocks: Iterable[Block], sink: Tensor | None, empty_lse: float) -> tuple[Tensor, Tensor, Tensor]:
    """Online softmax for a scaled q [queries, kv_heads, group, size]. Returns out, max_logits and lse."""
    row_max, row_sum = q.new_full(q.shape[:-1], -math.inf), q.new_zeros(q.shape[:-1])
    acc = q.new_zeros(*q.shape[:-1], HEAD_DIM_V)
    for keys, live in blocks:
        keys = keys.masked_fill(~live[:, None, :, None], 0)  # a weight of 0 would not cancel a NaN
        logits = (q @ keys.mT).masked_fill_(~live[:, None, None], -math.inf)
        new_max = torch.maximum(row_max, logits.amax(-1))
        offset = new_max.masked_fill(new_max == -math.inf, 0)
        alpha, p = (row_max - offset).exp(), (logits - offset[..., None]).exp()
        row_max, row_sum = new_max, row_sum * alpha + p.sum(-1)
        acc = acc * alpha[..., None] + p @ keys[..., :HEAD_DIM_V]
    acc, row_max, row_sum = (x.flatten(1, 2) for x in (acc, row_max, row_sum))
    is_empty, total = row_sum == 0, row_sum if sink is None else row_sum + (sink - row_max).exp()
    lse = (row_max + row_sum.log()).masked_fill(is_empty, empty_lse)
    return acc / total.masked_fill(is_empty, 1)[..., None], row_max, lse


def _chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _query_chunks(queries: int, keys: int, kv_heads: int, heads: int) -> Iterator[slice]:
    each = min(keys, CHUNK_KEYS) * (kv_heads * HEAD_DIM_V + heads) + heads * HEAD_DIM_V
    return _chunks(queries, max(CHUNK_ELEMENTS // each, 1))


def _joined(latent: Tensor, rotary: Tensor | None, *index: Tensor) -> Tensor:
    """Some rows, in float32. Not every device can index FP8."""
    parts = [
        x.view(torch.uint8)[index].view(E4M3) if x.dtype == E4M3 else x[index]
        for x in (latent, rotary)
        if x is not None
    ]
    return torch.cat([part.float() for part in parts], -1)


def dense(call: Dense, out: Tensor, lse: Tensor | None) -> None:
    q, cache, table, starts = call.q, call.cache, call.page_table, call.q_starts
    batch = q.shape[0] if starts is None else len(starts) - 1
    if not out.numel() or not batch:
        return
    pages, page_size, kv_heads, _ = cache.shape
    capacity = page_size * (1 if table is None else table.shape[1]) if pages else 0
    lengths = torch.full((batch,), capacity, device=q.device) if call.k_lengths is None else call.k_lengths.long()
    flat = torch.arange(q.shape[:-2].numel(), device=q.device)
    is_owned = torch.ones_like(flat, dtype=torch.bool) if starts is None else (starts[0] <= flat) & (flat < starts[-1])
    places: tuple[Tensor, ...]
    if starts is None:
        sequence, token = flat // q.shape[1], flat % q.shape[1]
        places, behind = (sequence, token), q.shape[1] - 1 - token
    else:
        starts = starts.clamp(0, len(flat))
        sequence = torch.searchsorted(starts[1:], flat, right=True).clamp_(max=batch - 1)
        places, behind = (flat,), (starts[sequence + 1] - 1 - flat).clamp_(min=0)
    seen = lengths.clamp(0, capacity)[sequence] - (behind if call.causal else 0)
    q_scale, cache_scale = (1.0 if x is None else x.view(()) for x in (call.q_scale, call.cache_scale))

    def blocks(chunk: slice) -> Iterator[Block]:
        for span in _chunks(capacity, CHUNK_KEYS):
            key, own = torch.arange(span.start, span.stop, device=q.device), sequence[chunk, None]
            page = own if table is None else table[own, key // page_size].long()
            keys = _joined(cache, call.cache_rotary, page.clamp(0, pages - 1), key % page_size) * cache_scale
            keys = keys.masked_fill(((page < 0) | (page >= pages))[..., None, None], 0)
            yield keys.transpose(1, 2), key < seen[chunk, None]

    for chunk in _query_chunks(len(flat), capacity, kv_heads, q.shape[-2]):
        place = tuple(index[chunk] for index in places)
        scaled = _joined(q, call.q_rotary, *place).unflatten(1, (kv_heads, -1)) * (q_scale * call.softmax_scale)
        result, _, sums = _attend(scaled, blocks(chunk), call.sink, call.empty_lse)
        out[place] = torch.where(is_owned[chunk, None, None], result.to(out.dtype), out[place])
        if lse is not None:
            lse.mT[place] = sums


def unpacked(cache: Tensor, rows: Tensor) -> Tensor:
    """As the kernel reads them: the scale and the product are rounded to bfloat16."""
    form, place = format_of(cache), (rows // cache.shape[1], rows % cache.shape[1])
    codes, scales, rotary = (None if x is None else x[place] for x in fields(cache))
    assert codes is not None and scales is not None
    factors = (scales.float() - 127).exp2() if scales_follow_page(form) else scales.view(torch.float32)
    blocks = codes[..., : form.codes].view(E4M3).bfloat16().unflatten(-1, (-1, form.scale_block))
    values = (blocks * factors[..., : blocks.shape[-2], None].bfloat16()).flatten(-2)
    return (values if rotary is None else torch.cat([values, rotary.view(torch.bfloat16)], -1)).float()


def sparse(call: Sparse, out: Tensor, max_logits: Tensor | None, lse: Tensor) -> None:
    if not out.numel():
        return
    q, out, lse = (call.q, out, lse.mT) if call.batched else (call.q[:, None], out[:, None], lse[:, None])
    parts = [(call.kv, call.indices, call.lengths), (call.extra_kv, call.extra_indices, call.extra_lengths)]

    def blocks(batch: Tensor, token: Tensor) -> Iterator[Block]:
        for cache, indices, lengths in parts:
            if cache is None or indices is None or not cache.numel():
                continue
            for span in _chunks(indices.shape[2], CHUNK_KEYS):
                rows = indices[batch, token, span].long()
                live = (rows >= 0) & (rows < cache.shape[0] * cache.shape[1])
                if lengths is not None:
                    live &= torch.arange(span.start, span.stop, device=q.device) < lengths[batch, None]
                yield unpacked(cache, rows.masked_fill(~live, 0))[:, None], live

    for chunk in _query_chunks(q.shape[0] * q.shape[1], CHUNK_KEYS, 1, q.shape[2]):
        flat = torch.arange(chunk.start, chunk.stop, device=q.device)
        place = flat // q.shape[1], flat % q.shape[1]
        result, largest, lse[place] = _attend(
            q[place].float()[:, None] * call.scale, blocks(*place), call.sink, math.inf
        )
        out[place] = result.to(out.dtype)
        if max_logits is not None:
            max_logits[chunk] = largest


def store(call: Store) -> None:
    cache, form = call.cache, format_of(call.cache)
    kept = (call.slots >= 0) & (call.slots < cache.shape[0] * cache.shape[1])
    rows, slots = call.rows[kept], call.slots[kept].long()
    place, (codes, scales, rotary) = (slots // cache.shape[1], slots % cache.shape[1]), fields(cache)
    blocks = rows[:, : form.codes].float().unflatten(1, (-1, form.scale_block))
    amax = blocks.abs().amax(-1)
    exponent = (((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp_(min=1).masked_fill_(amax.isnan(), 255)
    inverse = ((254 - exponent).clamp_(min=0) << 23).view(torch.float32)
    codes[..., : form.codes][place] = (
        (blocks * inverse[..., None]).clamp(-448, 448).to(E4M3).view(torch.uint8).flatten(1)
    )
    if scales_follow_page(form):
        scales[place] = torch.nn.functional.pad(exponent, (0, 1)).to(torch.uint8)
    else:
        scales[place] = (exponent << 23).view(torch.uint8)
    if rotary is not None:
        rotary[place] = rows[:, form.codes :].view(torch.uint8)

"""Attention in plain PyTorch: what runs where our kernels cannot, and what the tests hold them to.

It computes in float32, or in float64 for such inputs, and in chunks, so memory never grows with queries times keys.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._ops.attention.call import Call, Merge, batch_size, key_capacity, score_scale

_SCORES_AT_ONCE = 1 << 24


class _Sequences(NamedTuple):
    """Neighbouring sequences of one shape. Tensors are [sequences, tokens, heads, size]."""

    batch: slice
    q_length: int
    k_padding: int
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None  # [sequences, heads, tokens]


def attend(call: Call, out: Tensor, lse: Tensor | None) -> None:
    if call.new_k is not None:
        call = _append(call)
    if call.qv is not None:
        call = call._replace(q=torch.cat((call.q, call.qv), -1), scale=score_scale(call))
    heads = call.q.shape[-2]
    for part in _sequences(call, out, lse):
        seen = part.q_length if heads else 0
        part.out[:, seen:] = 0
        if part.lse is not None:
            part.lse[:, :, seen:] = call.empty_lse
        k, v = _widen(part.k), _widen(part.v)
        if unseen := _first_seen(call, k.shape[1] - part.q_length):  # their pages may have been freed
            v = torch.cat((torch.zeros_like(v[:, :unseen]), v[:, unseen:]), 1)
        if call.qv is not None:
            k = torch.cat((k, v), -1)
        step = max(1, _SCORES_AT_ONCE // max(1, len(k) * heads * k.shape[1]))
        for first in range(0, seen, step):
            rows = slice(first, min(first + step, seen))
            values, totals = _attend_rows(call, part, rows, k, v)
            part.out[:, rows] = narrow(values, out.dtype)
            if part.lse is not None:
                part.lse[:, :, rows] = totals.masked_fill(totals == -torch.inf, call.empty_lse)


def _first_seen(call: Call, position: int) -> int:
    in_window = position - call.left if call.left >= 0 else 0
    return max(in_window, position - position % call.chunk if call.chunk else 0, 0)


def _attend_rows(call: Call, part: _Sequences, rows: slice, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, (_, keys, kv_heads, _) = batch_size(call), call.q.shape[-2], k.shape

    def per_head(factors: Tensor, count: int) -> Tensor:
        return factors.expand(batch, count)[part.batch].repeat_interleave(heads // count, 1)[:, :, None, None]

    q = _widen(part.q[:, rows]).unflatten(2, (kv_heads, -1))
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q, k).flatten(1, 2) * score_scale(call)
    for factors in call.q_scale, call.k_scale:
        if factors is not None:
            scores *= per_head(factors, kv_heads)
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)

    key = torch.arange(keys, device=k.device)
    position = torch.arange(rows.start, rows.stop, device=k.device)[:, None] + keys - part.q_length
    if call.alibi_slopes is not None:
        scores -= per_head(call.alibi_slopes, heads) * (position - key).abs()
    if call.left >= 0:
        scores.masked_fill_(position - key > call.left, -torch.inf)
    if call.right >= 0:
        scores.masked_fill_(key - position > call.right, -torch.inf)
    if call.chunk:
        scores.masked_fill_(key // call.chunk != position // call.chunk, -torch.inf)
    if call.mask is not None:
        mask = call.mask.expand(batch, heads, call.q.shape[1], key_capacity(call))
        scores.masked_fill_(~mask[part.batch, :, rows, part.k_padding : part.k_padding + keys], -torch.inf)

    sink = scores.new_full((heads, 1, 1), -torch.inf) if call.sink is None else call.sink[:, None, None].to(scores)
    top = torch.maximum(scores.amax(-1, keepdim=True), sink) if keys else sink
    top = top.clamp(torch.finfo(scores.dtype).min, torch.finfo(scores.dtype).max)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True) + (sink - top).exp()
    weights *= call.out_scale / total.masked_fill(total == 0, 1)
    if call.v_scale is not None:
        weights *= per_head(call.v_scale, kv_heads)
    values = torch.einsum("bhgqk,bkhd->bqhgd", weights.unflatten(1, (kv_heads, -1)), v).flatten(2, 3)
    return values, (top + total.log()).squeeze(-1)


def _sequences(call: Call, out: Tensor, lse: Tensor | None) -> Iterator[_Sequences]:
    batch, q_room, k_room = batch_size(call), call.q.shape[-3], key_capacity(call)
    lengths = call.q_starts, call.k_starts, call.q_lengths, call.k_lengths, call.k_padding
    if all(table is None for table in (*lengths, call.cache_rows, call.page_table)):
        step = max(1, _SCORES_AT_ONCE // max(1, call.q.shape[2] * max(q_room, call.q.shape[3]) * k_room))
        for first in range(0, batch, step):
            at = slice(first, first + step)
            yield _Sequences(
                at, q_room, 0, call.q[at], call.k[at], call.v[at], out[at], None if lse is None else lse[at]
            )
        return

    q_spans, k_spans = _spans(call.q_starts, batch, q_room), _spans(call.k_starts, batch, k_room)
    q_lengths, k_lengths = _listed(call.q_lengths, [q_room] * batch), _listed(call.k_lengths, [k_room] * batch)
    paddings, cache_rows = _listed(call.k_padding, [0] * batch), _listed(call.cache_rows, list(range(batch)))
    for b, (q_span, k_span) in enumerate(zip(q_spans, k_spans, strict=True)):
        end = _clamp(k_lengths[b], k_span.stop - k_span.start) if cache_rows[b] >= 0 else 0
        padding = _clamp(paddings[b], end)
        tokens = torch.arange(k_span.start + padding, k_span.start + end, device=call.k.device)
        keys: tuple[Tensor, ...] = (tokens,)
        if call.k_starts is None:
            rows, tokens = _cache_index(call, cache_rows[b], tokens)
            keys = rows.clamp(0, len(call.k) - 1), tokens
        at = slice(b, b + 1)
        owner = at if call.q_starts is None else None  # None adds the axis that packed tensors lack
        q_length = _clamp(q_lengths[b], q_span.stop - q_span.start)
        totals = None if lse is None else lse[owner, :, q_span]
        k, v = call.k[keys][None], call.v[keys][None]
        yield _Sequences(at, q_length, padding, call.q[owner, q_span], k, v, out[owner, q_span], totals)


def _append(call: Call) -> Call:
    """Writes the new keys and values into the cache. Returns the call with the turned queries and the new lengths."""
    assert call.k_lengths is not None and call.new_k is not None and call.new_v is not None
    batch, room = batch_size(call), key_capacity(call)
    q = call.q if call.rotary_cos is None else call.q.clone()
    lengths = [_clamp(length, room) for length in call.k_lengths.tolist()]
    positions, cache_rows = _listed(call.rotary_positions, list(lengths)), _listed(call.cache_rows, list(range(batch)))
    q_spans, new_spans = _spans(call.q_starts, batch, q.shape[-3]), _spans(call.new_starts, batch, call.new_k.shape[-3])
    for b, (q_span, new_span) in enumerate(zip(q_spans, new_spans, strict=True)):
        k, v = (
            (x[b] if call.new_starts is None else x[new_span])[: room - lengths[b]] for x in (call.new_k, call.new_v)
        )
        steps = torch.arange(len(k), device=q.device)
        if call.rotary_cos is not None and call.rotary_sin is not None:
            tables = call.rotary_cos, call.rotary_sin
            k = rotate(k, *tables, positions[b] + steps, call.rotary_interleaved)
            queries = q[b] if call.q_starts is None else q[q_span]
            q_steps = torch.arange(len(queries), device=q.device) * call.queries_advance
            queries[:] = rotate(queries, *tables, positions[b] + q_steps, call.rotary_interleaved)
        rows, tokens = _cache_index(call, cache_rows[b], lengths[b] + steps)
        exists = (rows >= 0) & (rows < len(call.k))
        call.k[rows[exists], tokens[exists]], call.v[rows[exists], tokens[exists]] = k[exists], v[exists]
        lengths[b] += len(k)
    return call._replace(q=q, k_lengths=call.k_lengths.new_tensor(lengths))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Turns the leading pairs of x [..., heads, size] by the angles at positions [...]; beyond the tables, to NaN."""
    pairs, inside = cos.shape[1], positions.clamp(0, len(cos) - 1)
    cos = _widen(cos[inside]).masked_fill((inside != positions)[..., None], torch.nan)[..., None, :]
    sin = _widen(sin[inside])[..., None, :]
    wide = _widen(x)
    if interleaved:
        first, second = wide[..., 0 : 2 * pairs : 2], wide[..., 1 : 2 * pairs : 2]
    else:
        first, second = wide[..., :pairs], wide[..., pairs : 2 * pairs]
    turned = torch.stack((first * cos - second * sin, first * sin + second * cos), -1 if interleaved else -2)
    return narrow(torch.cat((turned.flatten(-2), wide[..., 2 * pairs :]), -1), x.dtype)


def merge(call: Merge, out: Tensor, lse: Tensor) -> None:
    parts, part_lse = call.parts, call.part_lse
    lse.copy_(part_lse.logsumexp(0))
    weights = (part_lse - lse).exp()[..., None]
    out.copy_(torch.where(weights > 0, weights * parts, 0).sum(0).masked_fill(lse.isnan()[..., None], torch.nan))


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to `dtype`. e4m3 saturates, as it does in the kernels."""
    limit = torch.finfo(dtype).max
    return (x.clamp(-limit, limit) if dtype == torch.float8_e4m3fn else x).to(dtype)


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _cache_index(call: Call, row: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Where these tokens of one sequence lie along the first two axes of the cache, or outside it."""
    if call.page_table is None:
        return torch.full_like(tokens, row), tokens
    page_size = max(1, call.k.shape[1])
    if not 0 <= row < len(call.page_table):
        return torch.full_like(tokens, -1), tokens % page_size
    return call.page_table[row, tokens // page_size].long(), tokens % page_size


def _spans(starts: Tensor | None, batch: int, room: int) -> list[slice]:
    if starts is None:
        return [slice(0, room)] * batch
    cuts = starts.clamp(0, room).tolist()
    return [slice(cuts[b], max(cuts[b], cuts[b + 1])) for b in range(batch)]


def _listed(table: Tensor | None, default: list[int]) -> list[int]:
    return default if table is None else table.tolist()


def _clamp(value: int, most: int) -> int:
    return max(0, min(value, most))

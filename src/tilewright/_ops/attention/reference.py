"""Attention in plain PyTorch: what runs where our kernels cannot, and what the tests hold them to.

It computes in float32, or in float64 for such inputs, and in chunks, so memory never grows with queries times keys.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.attention.window import OPEN
from tilewright._ops.attention.call import Call, Merge, batch_size, key_capacity, score_scale, window_sides
from tilewright._ops.attention.dropout import keeps, kept_scale
from tilewright._ops.attention.mods.description import parse
from tilewright._ops.attention.mods.reference import evaluate, hidden

_SCORES_AT_ONCE = 1 << 24


class Sequences(NamedTuple):
    """Neighbouring sequences of one shape, and where they lie."""

    batch: slice
    q_index: tuple[Any, ...]  # gives [sequences, tokens, ...] of the queries' tensors
    k_index: tuple[Any, ...]
    q_length: int
    k_length: int
    k_padding: int

    def queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.q_index]

    def keys(self, tensor: Tensor) -> Tensor:
        """A view, unless the tensor is a cache with a table."""
        return tensor[self.k_index]

    def chunks(self, heads: int) -> Iterator[slice]:
        """Of the queries that count."""
        step = max(1, _SCORES_AT_ONCE // max(1, (self.batch.stop - self.batch.start) * heads * self.k_length))
        for first in range(0, self.q_length if heads else 0, step):
            yield slice(first, min(first + step, self.q_length))

    def indices(self, rows: slice, heads: int, device: torch.device) -> tuple[Tensor, ...]:
        """The sequence, head, query and key of each score, which broadcast."""
        ranges = (self.batch.start, self.batch.stop), (0, heads), (rows.start, rows.stop), (0, self.k_length)
        return tuple(torch.arange(*ends, device=device).view(-1, *[1] * (3 - axis)) for axis, ends in enumerate(ranges))


def attend(call: Call, out: Tensor, lse: Tensor | None) -> None:
    if call.new_k is not None:
        call = _append(call)
    if call.qv is not None:
        call = call._replace(q=torch.cat((call.q, call.qv), -1), scale=score_scale(call))
    for part in sequences(call):
        own_out, own_lse = part.queries(out), None if lse is None else part.queries(lse.mT)
        own_out[:, part.q_length :] = 0
        if own_lse is not None:
            own_lse[:, part.q_length :] = call.empty_lse
        k, v = _widen(part.keys(call.k)), _widen(part.keys(call.v))
        if unseen := _first_seen(call, part.k_length - part.q_length):  # their pages may have been freed
            v = torch.cat((torch.zeros_like(v[:, :unseen]), v[:, unseen:]), 1)
        if call.qv is not None:
            k = torch.cat((k, v), -1)
        for rows in part.chunks(call.q.shape[-2]):
            values, totals = _attend_rows(call, part, rows, k, v)
            own_out[:, rows] = narrow(values, out.dtype)
            if own_lse is not None:
                own_lse[:, rows] = totals.masked_fill(totals == -torch.inf, call.empty_lse).mT


def _first_seen(call: Call, position: int) -> int:
    in_window = position - call.left if call.left >= 0 else 0
    return max(in_window, position - position % call.chunk if call.chunk else 0, 0)


def _per_head(call: Call, part: Sequences, factors: Tensor, count: int) -> Tensor:
    own = factors.expand(batch_size(call), count)[part.batch]
    return own.repeat_interleave(call.q.shape[-2] // count, 1)[:, :, None, None]


def scores(call: Call, part: Sequences, rows: slice, q: Tensor, k: Tensor) -> Tensor:
    """[sequences, heads, rows, keys], with -inf where hidden. Autograd can follow it."""
    heads, kv_heads = q.shape[2], k.shape[2]
    found = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (kv_heads, -1)), k).flatten(1, 2) * score_scale(call)
    for factors in call.q_scale, call.k_scale:
        if factors is not None:
            found = found * _per_head(call, part, factors, kv_heads)
    if call.softcap:
        found = call.softcap * torch.tanh(found / call.softcap)

    sequence, head, query, key = part.indices(rows, heads, q.device)
    position = query + part.k_length - part.q_length
    if call.alibi_slopes is not None:
        found -= _per_head(call, part, call.alibi_slopes, heads) * (position - key).abs()
    if call.mods and found.numel():
        mods, tensors = parse(call.mods), call.captured or ()
        arguments = {"batch": sequence, "head": head, "query": query, "key": key, "column": key + part.k_padding}
        if mods.score:
            found = evaluate(mods.score, tensors, arguments | {"score": found}).to(found).expand_as(found).clone()
        if mods.mask:
            found.masked_fill_(hidden(mods, tensors, arguments), -torch.inf)
    left, right = window_sides(call)
    if left < OPEN:
        found.masked_fill_(position - key > left, -torch.inf)
    if right < OPEN:
        found.masked_fill_(key - position > right, -torch.inf)
    if chunk := min(call.chunk, OPEN):
        found.masked_fill_(key // chunk != position // chunk, -torch.inf)
    if call.mask is not None:
        mask = call.mask.expand(batch_size(call), heads, call.q.shape[1], key_capacity(call))
        found.masked_fill_(~mask[part.batch, :, rows, part.k_padding : part.k_padding + part.k_length], -torch.inf)
    return found


def kept(call: Call, part: Sequences, rows: slice) -> Tensor | bool:
    """Which weights dropout keeps."""
    if not call.dropout:
        return True
    return keeps(call.rng_state, call.dropout, *part.indices(rows, call.q.shape[-2], call.q.device))


def _attend_rows(call: Call, part: Sequences, rows: slice, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    heads, kv_heads = call.q.shape[-2], k.shape[2]
    logits = scores(call, part, rows, _widen(part.queries(call.q)[:, rows]), k)
    sink = logits.new_full((heads, 1, 1), -torch.inf) if call.sink is None else call.sink[:, None, None].to(logits)
    top = torch.maximum(logits.amax(-1, keepdim=True), sink) if part.k_length else sink
    top = top.clamp(torch.finfo(logits.dtype).min, torch.finfo(logits.dtype).max)
    weights = logits.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True) + (sink - top).exp()
    weights *= call.out_scale * kept_scale(call.dropout) / total.masked_fill(total == 0, 1)
    if call.dropout:
        weights *= kept(call, part, rows)
    if call.v_scale is not None:
        weights *= _per_head(call, part, call.v_scale, kv_heads)
    values = torch.einsum("bhgqk,bkhd->bqhgd", weights.unflatten(1, (kv_heads, -1)), v).flatten(2, 3)
    return values, (top + total.log()).squeeze(-1)


def sequences(call: Call) -> Iterator[Sequences]:
    batch, q_room, k_room = batch_size(call), call.q.shape[-3], key_capacity(call)
    lengths = call.q_starts, call.k_starts, call.q_lengths, call.k_lengths, call.k_padding
    if all(table is None for table in (*lengths, call.cache_rows, call.page_table)):
        step = max(1, _SCORES_AT_ONCE // max(1, call.q.shape[2] * max(q_room, call.q.shape[3]) * k_room))
        for first in range(0, batch, step):
            at = slice(first, min(first + step, batch))
            yield Sequences(at, (at,), (at,), q_room, k_room, 0)
        return

    q_spans, k_spans = _spans(call.q_starts, batch, q_room), _spans(call.k_starts, batch, k_room)
    q_lengths, k_lengths = _listed(call.q_lengths, [q_room] * batch), _listed(call.k_lengths, [k_room] * batch)
    paddings, cache_rows = _listed(call.k_padding, [0] * batch), _listed(call.cache_rows, list(range(batch)))
    for b, (q_span, k_span) in enumerate(zip(q_spans, k_spans, strict=True)):
        end = _clamp(k_lengths[b], k_span.stop - k_span.start) if cache_rows[b] >= 0 else 0
        padding, at = _clamp(paddings[b], end), slice(b, b + 1)
        tokens = slice(k_span.start + padding, k_span.start + end)
        k_index: tuple[Any, ...] = at if call.k_starts is None else None, tokens  # None adds the axis of sequences
        if call.cache_rows is not None or call.page_table is not None:
            rows, places = _cache_index(call, cache_rows[b], torch.arange(padding, end, device=call.k.device))
            k_index = None, rows.clamp(0, len(call.k) - 1), places
        q_length = _clamp(q_lengths[b], q_span.stop - q_span.start)
        yield Sequences(at, (at if call.q_starts is None else None, q_span), k_index, q_length, end - padding, padding)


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

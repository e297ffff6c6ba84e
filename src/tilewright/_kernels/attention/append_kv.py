"""Writes new keys and values into a cache, and turns keys and queries by their positions' angles."""

import math
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import table

_THREADS = 256


class Token(NamedTuple):
    row: T.Expr  # its index on the first axis of its tensor
    place: T.Expr  # and on the second
    sequence: T.Expr
    step: T.Expr  # within the sequence; negative if it belongs to none


@T.macro
def _token(index: T.Expr, tensor: T.GlobalTensor, starts: T.GlobalTensor) -> Token:
    """The token with this number, in a tensor whose second axis `starts` cuts into sequences unless it is empty."""
    tokens = T.assume_within(tensor.shape[1], 1)
    sequence, step = T.alloc_var(T.int32, index // tokens), T.alloc_var(T.int32, index % tokens)
    if starts.shape[0] > 0:
        beyond = T.alloc_var(T.int32, starts.shape[0] - 1)
        while beyond - sequence > 1:
            middle = (sequence + beyond) >> 1
            if starts[middle] <= index:
                sequence = middle
            else:
                beyond = middle
        step = index - T.max(starts[sequence], 0) if index < starts[sequence + 1] else -1
    return Token(index // tokens, index % tokens, sequence, step)


class Rotary(NamedTuple):
    cos: T.GlobalTensor | None
    sin: T.GlobalTensor | None
    interleaved: T.Bool

    @T.macro
    def turned(self, vector: T.Region, column: T.Expr, position: T.Int) -> T.Expr:
        """One element of a head's vector. Beyond the tables it is NaN, since no angle would be right."""
        value = T.alloc_var(vector.dtype, vector[column])
        if self.cos is not None and self.sin is not None and column < 2 * self.cos.shape[1]:
            pairs = self.cos.shape[1]
            is_second = column % 2 == 1 if self.interleaved else column >= pairs
            pair = column // 2 if self.interleaved else column - pairs * T.int32(is_second)
            distance = 1 if self.interleaved else pairs
            other = T.float32(vector[column - distance if is_second else column + distance])
            cos, sin = T.float32(self.cos[position, pair]), T.float32(self.sin[position, pair])
            turned = T.float32(value) * cos + (other if is_second else -other) * sin
            value = turned if 0 <= position < self.cos.shape[0] else math.nan
        return T.cast(value, vector.dtype)


@T.macro
def _copy_token(source: T.Region, target: T.Region, rotary: Rotary, position: T.Int) -> None:
    """Both are [heads, size]."""
    size = T.assume_within(source.shape[1], 1)
    for element in T.serial(T.get_thread_binding(), source.shape[0] * size, _THREADS):
        head, column = element // size, element % size
        target[head, column] = rotary.turned(source[head, :], column, position)


def append_kernel(dtype: str, table_dtype: str | None) -> T.Program:
    """`table_dtype` is None if nothing is turned. Block n takes new token n, query n and sequence n."""
    turns = table_dtype is not None

    @T.prim_func
    def attention_append(
        k: table("k", 4, dtype),
        v: table("v", 4, dtype),
        new_k: table("new_k", 4, dtype),
        new_v: table("new_v", 4, dtype),
        lengths: table("lengths", 1, T.int32),
        new_lengths: table("new_lengths", 1, T.int32),
        new_starts: table("new_starts", 1, T.int32),
        cache_rows: table("cache_rows", 1, T.int32),
        page_table: table("page_table", 2, T.int32),
        q: table("q", 4, dtype, turns),
        turned_q: table("turned_q", 4, dtype, turns),
        q_starts: table("q_starts", 1, T.int32, turns),
        cos: table("cos", 2, table_dtype, turns),
        sin: table("sin", 2, table_dtype, turns),
        positions: table("positions", 1, T.int32, turns),
        blocks: T.int32,
        max_seqlen_k: T.int32,
        interleaved: T.int32,
        queries_advance: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=_THREADS) as block:
            rotary, plain = Rotary(cos, sin, interleaved != 0), Rotary(None, None, False)

            def length(sequence: T.Expr) -> T.Expr:
                return T.clamp(lengths[sequence], 0, max_seqlen_k)

            @T.macro
            def first_position(sequence: T.Expr) -> T.Expr:
                return positions[sequence] if turns and positions.shape[0] > 0 else length(sequence)

            if block < new_k.shape[0] * new_k.shape[1]:
                new = _token(block, new_k, new_starts)
                if 0 <= new.step < max_seqlen_k - length(new.sequence):
                    at, page_size = T.assume_within(length(new.sequence) + new.step, 0), T.assume_within(k.shape[1], 1)
                    row = cache_rows[new.sequence] if cache_rows.shape[0] > 0 else new.sequence
                    # A store outside the cache is dropped, but a read outside the table would give page 0.
                    listed = page_table[row, at // page_size] if 0 <= row < page_table.shape[0] else -1
                    page = listed if page_table.shape[0] > 0 else row
                    position = first_position(new.sequence) + new.step
                    _copy_token(new_k[new.row, new.place, :, :], k[page, at % page_size, :, :], rotary, position)
                    _copy_token(new_v[new.row, new.place, :, :], v[page, at % page_size, :, :], plain, 0)

            if turns and block < q.shape[0] * q.shape[1]:
                query = _token(block, q, q_starts)
                angle = first_position(query.sequence) + query.step * queries_advance
                _copy_token(q[query.row, query.place, :, :], turned_q[query.row, query.place, :, :], rotary, angle)

            if T.elect():
                tokens = new_k.shape[1]
                first, end = [T.clamp(new_starts[block + side], 0, tokens) for side in (0, 1)]
                added = T.max(end - first, 0) if new_starts.shape[0] > 0 else tokens
                new_lengths[block] = length(block) + T.min(added, max_seqlen_k - length(block))

    return attention_append

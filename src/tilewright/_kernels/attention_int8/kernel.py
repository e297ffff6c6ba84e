"""The int8 attention kernel.

Weights are rounded to int8 after they are normalised, so a block walks its keys twice: first for each row's maximum
and sum, then for the weights and their product with the values. Both walks are bound by the exponentials, and two
blocks share a multiprocessor, so that some warps compute them while others wait for a product or a load.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._ir.program import Program
from tilewright._kernels.attention_int8.tiles import GROUP, KEYS, ROWS, Head, Values, key_in_slot, start_load
from tilewright._kernels.blocks.softmax import LOG2_E, LOWEST
from tilewright._runtime.kernel import library_kernel

_HALF = KEYS // 2  # the second walk also holds the output, and has registers for only so many scores
_ROUNDER = 1.5 * 2**23  # in a sum with this, a small number is rounded to even, and its integer is the low bits


@dataclass(frozen=True)
class Config:
    size: int  # smaller heads are filled with zeros
    value_size: int  # of one block; wider values take several
    softcap: bool
    alibi: bool
    folds_scale: bool  # a product times the scale needs no rounding, so the scale can wait for the exponent


class Sequence(NamedTuple):
    batch: Any
    start: Any
    length: Any  # its tokens that count
    span: Any  # its tokens in the tensor


@T.macro
def _sequence(index: Any, starts: Any, lengths: Any, room: Any) -> Sequence:
    """A table is empty if the call has none."""
    is_packed = starts.shape[0] > 0
    start = T.assume_within(T.clamp(starts[index], 0, room), 0)
    span = T.assume_within(T.clamp(starts[index + 1], start, room) - start if is_packed else room, 0)
    length = T.assume_within(T.clamp(lengths[index], 0, span) if lengths.shape[0] > 0 else span, 0)
    return Sequence(0 if is_packed else index, start, length, span)


class Band(NamedTuple):
    """The keys that the query at a position sees: from `first` up to `end`. Neither falls as the position rises."""

    left: Any
    right: Any
    chunk: Any  # 0: none
    keys: Any

    def first(self, position: Any) -> Any:
        in_chunk = T.if_then_else(self.chunk > 0, position - position % T.max(self.chunk, 1), 0)
        return T.max(T.max(position - self.left, in_chunk), 0)

    def end(self, position: Any) -> Any:
        in_chunk = T.if_then_else(self.chunk > 0, position - position % T.max(self.chunk, 1) + self.chunk, self.keys)
        return T.min(T.min(position + self.right + 1, in_chunk), self.keys)


class Scores:
    """Turns a tile's products into scores, with the roundings that define them: no product is fused with a sum."""

    @T.macro
    def __init__(self, band: Band, position: Any, last_position: Any, scale: Any, softcap: Any, slope: Any) -> None:
        self.band, self.position, self.last_position = band, position, last_position
        self.scale, self.softcap, self.slope = scale, softcap, slope
        self.common_first, self.common_end = band.first(last_position), band.end(position)  # keys that all rows see

    @T.macro
    def of(self, products: Any, first_key: Any) -> Any:
        scores = T.alloc_fragment(products.shape, T.float32)
        for i, j in T.Parallel(*products.shape):
            score = T.float32(products[i, j])
            if self.scale is not None:
                score = T.rounded_mul(score, self.scale)
            if self.softcap is not None:
                score = T.rounded_mul(self.softcap, T.tanh(score / self.softcap))
            if self.slope is not None:
                score = score - T.rounded_mul(self.slope, T.float32(T.abs(self.position + i - first_key - j)))
            scores[i, j] = score
        if first_key < self.common_first or first_key + products.shape[1] > self.common_end:
            first, end = T.alloc_fragment(ROWS, T.int32), T.alloc_fragment(ROWS, T.int32)
            for i in T.Parallel(ROWS):
                position = T.min(self.position + i, self.last_position)
                first[i], end[i] = self.band.first(position) - first_key, self.band.end(position) - first_key
            for i, j in T.Parallel(*products.shape):
                scores[i, j] = scores[i, j] if first[i] <= j < end[i] else -T.infinity(T.float32)
        return scores


def _low_byte(rounded: Any) -> Any:
    return T.int8(T.reinterpret(rounded, T.int32))


class Softmax:
    """Until `settle`, each thread keeps the maximum and the sum of its own share of a row."""

    @T.macro
    def __init__(self, scale: Any, weight_scale: Any, rows: Any) -> None:
        """Only the first `rows` get weights. With a `scale`, which the scores then lack, `top` is an exponent of 2."""
        self.weight_scale, self.rows = weight_scale, rows
        self.to_exponent = None if scale is None else scale * LOG2_E
        self.top, self.total = T.alloc_fragment(ROWS, T.float32), T.alloc_fragment(ROWS, T.float32)
        self.factor, self.ceiling = T.alloc_fragment(ROWS, T.float32), T.alloc_fragment(ROWS, T.float32)
        T.fill(self.top, LOWEST)
        T.clear(self.total)

    def _power(self, score: Any, top: Any) -> Any:
        return self._shrink(score, top) if self.to_exponent is None else T.exp2(T.fma(score, self.to_exponent, -top))

    def _shrink(self, old_top: Any, top: Any) -> Any:
        return T.exp2((old_top - top) * LOG2_E if self.to_exponent is None else old_top - top)

    @T.macro
    def observe(self, scores: Any) -> None:
        before, added = T.alloc_fragment(ROWS, T.float32), T.alloc_fragment(ROWS, T.float32)
        T.copy(self.top, before)
        T.reduce_max(scores, self.top, partial=True)
        for i in T.Parallel(ROWS):
            top = self.top[i] if self.to_exponent is None else T.rounded_mul(self.top[i], self.to_exponent)
            self.top[i] = T.max(top, before[i])
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = self._power(scores[i, j], self.top[i])
        T.reduce_sum(scores, added, partial=True)
        for i in T.Parallel(ROWS):
            self.total[i] = self.total[i] * self._shrink(before[i], self.top[i]) + added[i]

    @T.macro
    def settle(self) -> None:
        own = T.alloc_fragment(ROWS, T.float32)
        T.copy(self.top, own)
        T.merge_partials(self.top, "max")
        for i in T.Parallel(ROWS):
            self.total[i] *= self._shrink(own[i], self.top[i])
        T.merge_partials(self.total)
        for i in T.Parallel(ROWS):
            counts = i < self.rows and self.total[i] > 0
            self.factor[i] = self.weight_scale * T.fast_rcp(self.total[i]) if counts else 0.0
            self.ceiling[i] = 127 * T.fast_rcp(self.factor[i])

    @T.macro
    def weigh(self, scores: Any, weights: Any) -> None:
        for i, slot in T.Parallel(*weights.shape):
            power = T.min(self._power(scores[i, key_in_slot(slot)], self.top[i]), self.ceiling[i])
            weights[i, slot] = _low_byte(T.fma(power, self.factor[i], _ROUNDER))


def _await_stage() -> None:
    """Past this, the last loads can be multiplied, and nobody still reads the other stage."""
    T.ptx_wait_group(0)
    T.fence_proxy_async()
    T.sync_threads()


@T.macro
def _attend(config: Config, q: Head, k: Head, v: Head, keys: tuple[Any, Any], scoring: Scores, softmax: Softmax) -> Any:
    """The sums of weighted values, for the keys from `keys[0]` up to `keys[1]`."""
    first_key, end = keys
    queries, key_tiles = T.alloc_shared((1, ROWS, config.size), T.int8), T.alloc_shared((2, KEYS, config.size), T.int8)
    values, stage = Values(config.value_size), T.alloc_var(T.int32)
    start_load(q, 0, queries, 0)
    start_load(k, first_key, key_tiles, 0)
    values.store(values.fetch(v, first_key), T.ceildiv(end - first_key, KEYS) % 2)

    products = T.alloc_fragment((ROWS, KEYS), T.int32)
    T.clear(products)
    for key in T.serial(first_key, end, KEYS, unroll=False):
        _await_stage()
        T.wgmma_gemm(queries[0], key_tiles[stage], products, transpose_B=True, clear_accum=True)
        stage ^= 1
        start_load(k, T.assume_within(key + KEYS if key + KEYS < end else first_key, 0), key_tiles, stage)
        T.wait_wgmma(0)
        softmax.observe(scoring.of(products, key))
    softmax.settle()

    half, sums = T.alloc_fragment((ROWS, _HALF), T.int32), T.alloc_fragment((ROWS, config.value_size), T.int32)
    weights = T.alloc_fragment((ROWS, _HALF), T.int8)
    T.clear(half)
    T.clear(sums)
    for key in T.serial(first_key, end, KEYS, unroll=False):
        _await_stage()
        for offset in 0, _HALF:
            part = slice(offset, offset + _HALF)
            T.wgmma_gemm(queries[0], key_tiles[stage, part, :], half, transpose_B=True, clear_accum=True)
            if offset == 0:
                start_load(k, T.assume_within(key + KEYS, 0), key_tiles, stage ^ 1)
                next_values = values.fetch(v, T.assume_within(key + KEYS, 0))
            T.wait_wgmma(0)
            softmax.weigh(scoring.of(half, key + offset), weights)
            T.wgmma_gemm(weights, values.tiles[stage, :, part], sums, transpose_B=True)
        stage ^= 1
        values.store(next_values, stage)
        T.wait_wgmma(0)
    T.ptx_wait_group(0)
    return sums


@T.macro
def _store(sums: Any, scale: Any, out: Head) -> None:
    staging = T.alloc_shared(sums.shape, T.int8)
    for i, j in T.Parallel(*sums.shape):
        staging[i, j] = _low_byte(T.clamp(T.rounded_mul(T.float32(sums[i, j]), scale), -128.0, 127.0) + _ROUNDER)
    T.sync_threads()
    for group in T.static_range(sums.shape[1] // GROUP):
        T.copy(staging[:, group * GROUP : (group + 1) * GROUP], out.region(0, ROWS, group))


def _operand(name: str, dtype: Any) -> Any:
    """Its rows are contiguous, and in whole 16-byte pieces."""
    piece = 16 // T.dtype(dtype).bytes
    outer = [T.dynamic(f"{name}_{axis}") for axis in ("batch", "tokens", "heads", "groups")]
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64, multiple=piece) for axis in range(4)]
    return T.StridedTensor((*outer, T.dynamic(f"{name}_width", multiple=piece)), (*strides, 1), dtype)


def _vector(name: str, dtype: Any = T.int32) -> Any:
    return T.Tensor((T.dynamic(f"{name}_size"),), dtype, aligned=False)


@library_kernel
def int8_attention_kernel(config: Config) -> Program:
    @T.prim_func
    def int8_attention(
        q: _operand("q", T.int8),
        k: _operand("k", T.int8),
        v: _operand("v", T.uint32),
        out: _operand("out", T.int8),
        q_starts: _vector("q_starts"),
        k_starts: _vector("k_starts"),
        q_lengths: _vector("q_lengths"),
        k_lengths: _vector("k_lengths"),
        slopes: _vector("slopes", T.float32) if config.alibi else None,
        softcap: T.float32 if config.softcap else None,
        batch: T.int32,
        tiles: T.int32,  # of the longest sequence
        slices: T.int32,  # of the values' columns
        left: T.int32,
        right: T.int32,
        chunk: T.int32,
        scale: T.float32,
        weight_scale: T.float32,
        out_scale: T.float32,
    ) -> None:
        heads = T.assume_within(q.shape[2], 1)
        with T.Kernel(batch * heads * slices * tiles, threads=2 * 128) as block, T.ws(0, 1, auto_sync=False):
            if max(config.size, config.value_size) <= 64 and not (config.softcap or config.alibi):
                T.annotate_min_blocks_per_sm(2)
            lane, tile = block // T.assume_within(tiles, 1), block % T.assume_within(tiles, 1)
            owner, part = lane // T.assume_within(slices, 1), lane % T.assume_within(slices, 1)
            index, head = owner // heads, owner % heads
            kv_head = head // T.assume_within(heads // T.assume_within(k.shape[2], 1), 1)
            queries = _sequence(index, q_starts, q_lengths, q.shape[1])
            keys = _sequence(index, k_starts, k_lengths, k.shape[1])
            row, group = tile * ROWS, part * (config.value_size // GROUP)
            if row < queries.span:
                # The queries are a sequence's last tokens.
                rows, position = queries.length - row, row + keys.length - queries.length
                band, last_position = Band(left, right, chunk, keys.length), position + T.min(rows, ROWS) - 1
                first_key = T.assume_within(band.first(position), 0)
                end = T.max(band.end(last_position), first_key) if rows > 0 else first_key
                slope = slopes[head] if config.alibi else None
                scoring = Scores(band, position, last_position, None if config.folds_scale else scale, softcap, slope)
                softmax = Softmax(scale if config.folds_scale else None, weight_scale, rows)
                q_end, k_end = queries.start + queries.span, keys.start + keys.length
                q_head = Head(T.bounded(q, 1, q_end), queries.batch, queries.start + row, head)
                k_head = Head(T.bounded(k, 1, k_end), keys.batch, keys.start, kv_head)
                v_head = Head(T.bounded(v, 1, k_end), keys.batch, keys.start, kv_head, group)
                sums = _attend(config, q_head, k_head, v_head, (first_key, end), scoring, softmax)
                _store(sums, out_scale, Head(T.bounded(out, 1, q_end), queries.batch, queries.start + row, head, group))

    return int8_attention

"""The int8 attention kernel. It shares the float kernel's scheduler and masks.

Weights are rounded to int8 after they are normalised, so a tile walks its keys twice: first for each row's maximum
and sum, then for the weights and their product with the values. Both walks are bound by the exponentials. So a block
has up to four consumers, and some compute those while others wait for a product.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention import config as floats
from tilewright._kernels.attention.config import ROWS
from tilewright._kernels.attention.masks import Band, BandMask
from tilewright._kernels.attention.problem import Problem, Tables
from tilewright._kernels.attention.scheduler import Division, Scheduler
from tilewright._kernels.attention.tensors import table
from tilewright._kernels.attention.work import Rows, WorkQueue
from tilewright._kernels.attention_int8.softmax import ROUNDER, ExactSoftmax
from tilewright._kernels.common.epilogue import Epilogue
from tilewright._kernels.common.pipeline import Pipeline, PipelineState
from tilewright._runtime.kernel import library_kernel

GROUP = 32  # the columns that lie together in an interleaved tensor

_TRANSPOSERS = 2  # warps
_VALUE_STAGES = 2
_REGISTERS = {2: (40, 232), 3: (56, 152), 4: (64, 104)}  # of the producer and of a consumer, by the count of consumers


@dataclass(frozen=True)
class Config(floats.Config):
    interleaved: bool = False
    softcap: bool = False
    alibi: bool = False
    folds_scale: bool = False  # a product times the scale needs no rounding, so the scale can wait for the exponent

    def groups(self, columns: int) -> list[slice]:
        width = GROUP if self.interleaved else columns
        return [slice(first, first + width) for first in range(0, columns, width)]


class Stream:
    """A ring of shared tiles, filled from a tensor [batch, tokens, heads, groups, columns].

    A tile may reach into the next sequence. That does no harm, as an integer times a weight of zero is zero.
    """

    @T.macro
    def __init__(self, config: Config, tensor: Any, shape: tuple[int, int, int], readers: int) -> None:
        self.tensor, self.groups = tensor, config.groups(shape[2])
        self.tiles = T.alloc_shared(shape, T.int8, swizzle=GROUP if config.interleaved else None)
        self.pipeline = Pipeline(shape[0], readers)

    @T.macro
    def load(self, cursor: PipelineState, batch: Any, token: Any, head: Any) -> None:
        if T.elect():
            slot, rows = cursor.producer_acquire(T.size_in_bytes(self.tiles[0])), self.tiles.shape[1]
            for group, columns in enumerate(self.groups):
                box = self.tensor[batch, token : token + rows, head, group, 0 : columns.stop - columns.start]
                T.tma_load(box, self.tiles[slot.stage, :, columns], slot.full)


class Operands:
    @T.macro
    def __init__(self, config: Config, q: Any, k: Any, v: Any) -> None:
        self.step, consumers = config.keys, config.consumers
        self.queries = Stream(config, q, (config.query_stages, config.rows, config.size), consumers)
        self.keys = Stream(config, k, (config.stages, config.keys, config.size), consumers)
        self.values = Stream(config, v, (_VALUE_STAGES, config.keys, config.value_size), 32 * _TRANSPOSERS)
        self.transposed = T.alloc_shared((_VALUE_STAGES, config.value_size, config.keys), T.int8)
        self.transposed_ring = Pipeline(_VALUE_STAGES, consumers, producers=32 * _TRANSPOSERS)

    def walk(self, work: Any) -> Any:
        return T.serial(T.uniform(work.first_key), T.uniform(work.last_key) + 1, self.step, unroll=False)

    @T.macro
    def load(self, queue: WorkQueue) -> None:
        queries, keys, values = [PipelineState(stream.pipeline) for stream in (self.queries, self.keys, self.values)]
        for work in queue.follow():
            self.queries.load(queries, work.q_batch, work.q_start + work.first_row, work.head)
            for key in self.walk(work):
                self.keys.load(keys, work.k_batch, work.k_start + key, work.kv_head)
            for key in self.walk(work):
                self.values.load(values, work.k_batch, work.k_start + key, work.kv_head)
                self.keys.load(keys, work.k_batch, work.k_start + key, work.kv_head)

    @T.macro
    def transpose(self, queue: WorkQueue) -> None:
        loaded, transposed = PipelineState(self.values.pipeline), PipelineState(self.transposed_ring)
        for work in queue.follow():
            for _ in self.walk(work):
                stage, slot = loaded.consumer_wait(), transposed.producer_acquire()
                T.transpose_bytes(self.values.tiles[stage], self.transposed[slot.stage])
                T.fence_proxy_async()
                T.mbarrier_arrive(slot.full)
                T.mbarrier_arrive(self.values.pipeline.empty[stage])


class Scoring(NamedTuple):
    """Turns products into scores, with the roundings that define them: no product is fused with a sum."""

    rows: Rows
    scale: Any  # this and the next two are None where they do not apply
    softcap: Any
    slope: Any

    @T.macro
    def scores(self, products: Any, first_key: Any, mask: BandMask) -> Any:
        scores = T.alloc_fragment(products.shape, T.float32)
        first_position = self.rows.position(0) - first_key
        for i, j in T.Parallel(*products.shape):
            score = T.float32(products[i, j])
            if self.scale is not None:
                score = T.rounded_mul(score, self.scale)
            if self.softcap is not None:
                score = T.rounded_mul(self.softcap, T.tanh(score / self.softcap))
            if self.slope is not None:
                score = score - T.rounded_mul(self.slope, T.float32(T.abs(first_position + i - j)))
            scores[i, j] = score
        if mask.is_needed(first_key):
            mask.apply(scores, first_key)
        return scores


class Consumer:
    """One warpgroup, with 64 of each tile's queries."""

    @T.macro
    def __init__(self, config: Config, index: Any, operands: Operands, band: Band) -> None:
        self.config, self.index, self.operands, self.band = config, index, operands, band
        self.queries, self.keys = PipelineState(operands.queries.pipeline), PipelineState(operands.keys.pipeline)
        self.values = PipelineState(operands.transposed_ring)

    @T.macro
    def attend(self, work: Any, scoring: Scoring, softmax: ExactSoftmax) -> Any:
        """The sums of weighted values."""
        stage, top = self.queries.consumer_wait(), self.index * ROWS
        queries = self.operands.queries.tiles[stage, top : top + ROWS, :]
        self._observe(work, queries, scoring, softmax)
        softmax.settle()
        sums = self._weigh(work, queries, scoring, softmax)
        self.queries.pipeline.consumer_release(stage)
        return sums

    @T.macro
    def _observe(self, work: Any, queries: Any, scoring: Scoring, softmax: ExactSoftmax) -> None:
        products = T.alloc_fragment((ROWS, self.config.keys), T.int32)
        mask = BandMask(self.band, scoring.rows, work.k_length, self.config.keys)
        T.clear(products)
        for key in self.operands.walk(work):
            stage = self.keys.consumer_wait()
            T.wgmma_gemm(queries, self.operands.keys.tiles[stage], products, transpose_B=True, clear_accum=True)
            T.wait_wgmma(0)
            self.keys.pipeline.consumer_release(stage)
            softmax.observe(scoring.scores(products, key, mask))

    @T.macro
    def _weigh(self, work: Any, queries: Any, scoring: Scoring, softmax: ExactSoftmax) -> Any:
        """Beside the sums there are registers for only half of a stage's scores."""
        half, keys, values = self.config.keys // 2, self.operands.keys.tiles, self.operands.transposed
        products, weights = T.alloc_fragment((ROWS, half), T.int32), T.alloc_fragment((ROWS, half), T.int8)
        sums = T.alloc_fragment((ROWS, self.config.value_size), T.int32)
        mask = BandMask(self.band, scoring.rows, work.k_length, half)
        T.clear(products)
        T.clear(sums)
        for key in self.operands.walk(work):
            key_stage, value_stage = self.keys.consumer_wait(), self.values.consumer_wait()
            for first in 0, half:
                part = slice(first, first + half)
                T.wgmma_gemm(queries, keys[key_stage, part, :], products, transpose_B=True, clear_accum=True)
                T.wait_wgmma(0)
                if first:
                    self.keys.pipeline.consumer_release(key_stage)
                softmax.weigh(scoring.scores(products, key + first, mask), weights)
                T.wgmma_gemm(weights, values[value_stage, :, part], sums, transpose_B=True)
            T.wait_wgmma(0)
            self.values.pipeline.consumer_release(value_stage)
        return sums

    @T.macro
    def store(self, work: Any, sums: Any, scale: Any, epilogue: Epilogue, out: Any) -> None:
        rounded = T.alloc_fragment(sums.shape, T.int32)  # the copy to int8 keeps their low bytes
        for i, j in T.Parallel(*sums.shape):
            scaled = T.clamp(T.rounded_mul(T.float32(sums[i, j]), scale), -128.0, 127.0)
            rounded[i, j] = T.reinterpret(scaled + ROUNDER, T.int32)
        own, token = T.bounded(out, 1, work.q_start + work.q_span), work.q_start + work.first_row + self.index * ROWS
        for group, columns in enumerate(self.config.groups(self.config.value_size)):
            box = own[work.q_batch, token : token + ROWS, work.head, group, 0 : columns.stop - columns.start]
            epilogue.store(self.index, rounded[:, columns], box)


def _operand(name: str) -> Any:
    """Its rows are contiguous, and in whole 16-byte pieces."""
    outer = [T.dynamic(f"{name}_{axis}") for axis in ("batch", "tokens", "heads", "groups")]
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64, multiple=16) for axis in range(4)]
    return T.StridedTensor((*outer, T.dynamic(f"{name}_width", multiple=16)), (*strides, 1), T.int8)


@library_kernel
def int8_attention_kernel(config: Config) -> T.Program:
    @T.prim_func
    def int8_attention(
        q: _operand("q"),
        k: _operand("k"),
        v: _operand("v"),
        out: _operand("out"),
        counters: table("counters", 1, T.int32),
        q_starts: table("q_starts", 1, T.int32),
        k_starts: table("k_starts", 1, T.int32),
        q_lengths: table("q_lengths", 1, T.int32),
        k_lengths: table("k_lengths", 1, T.int32),
        slopes: table("slopes", 1, T.float32, config.alibi),
        softcap: T.float32 if config.softcap else None,
        workers: T.int32,
        tiles: T.int32,
        batch: T.int32,
        group: T.int32,
        left: T.int32,
        right: T.int32,
        chunk: T.int32,
        scale: T.float32,
        weight_scale: T.float32,
        out_scale: T.float32,
    ) -> None:
        consumers = config.consumers
        with T.Kernel(workers, threads=128 * (1 + consumers)):
            band, operands = Band(left, right, chunk), Operands(config, q, k, v)
            queue = WorkQueue(readers=4 * consumers + 1 + _TRANSPOSERS)
            epilogue = Epilogue(consumers, config.out_panels, T.int8)

            with T.ws(0, auto_sync=False):
                T.dec_max_nreg(_REGISTERS[consumers][0])
                if T.thread_in_role() < 32:
                    operands.load(queue)
                elif T.thread_in_role() >= 128 - 32 * _TRANSPOSERS:
                    operands.transpose(queue)
                elif T.thread_in_role() == 32:
                    tables = Tables(q_starts, k_starts, q_lengths, k_lengths)
                    problem = Problem(batch, q.shape[2], group, q.shape[1], k.shape[1], band, tables)
                    division = Division(tiles, tiles, shares=0, lanes_at_once=group, counters=counters, look_ahead=2)
                    Scheduler(config, problem, division, queue).run()

            with T.replicated(*range(1, 1 + consumers), auto_sync=False) as index:
                T.inc_max_nreg(_REGISTERS[consumers][1])
                consumer = Consumer(config, index, operands, band)
                for work in queue.follow():
                    rows, slope = Rows(config, work, group, index * ROWS), slopes[work.head] if config.alibi else None
                    scoring = Scoring(rows, None if config.folds_scale else scale, softcap, slope)
                    live_rows = work.q_length - rows.token(0)
                    softmax = ExactSoftmax(scale if config.folds_scale else None, weight_scale, live_rows)
                    consumer.store(work, consumer.attend(work, scoring, softmax), out_scale, epilogue, out)
                epilogue.finish()

    return int8_attention

"""The attention kernel.

It is persistent. A producer warpgroup schedules and loads. Each consumer warpgroup owns 64 queries, and the consumers
take turns on the tensor cores: in its turn one starts P V for a block of keys and Q K for the next, and it works out
the softmax of those scores during the others' turns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._ir.program import Program
from tilewright._kernels.attention import masks
from tilewright._kernels.attention.config import ROWS, Config
from tilewright._kernels.attention.loading import WIDENERS, Operands
from tilewright._kernels.attention.output import STATISTICS, Output, Results
from tilewright._kernels.attention.scheduler import Division, Problem, Scheduler, Tables
from tilewright._kernels.attention.work import Rows, WorkQueue
from tilewright._kernels.blocks.ring import Cursor
from tilewright._kernels.blocks.softmax import OnlineSoftmax
from tilewright._runtime.kernel import library_kernel

FOLDABLE_SCALES = 1e-30, 1e30  # what the softmax can take into its exponent


class Scoring(NamedTuple):
    """What turns q . k into a score, and what scales the output. A tensor is empty if the call has none."""

    band: masks.Band
    scale: Any
    out_scale: Any
    softcap: Any
    alibi_slopes: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    mask: Any

    @T.macro
    def of_tile(self, config: Config, rows: Rows) -> tuple[list[Any], Any, Any]:
        """The changes to a tile's scores, the scale that is left for its softmax, and the factor of its output."""
        band = masks.BandMask(self.band, rows, rows.work.k_length, config.keys)
        if not config.general:
            return [band], self.scale, self.out_scale
        at = rows.work.sequence, rows.work.kv_head
        q_scale, k_scale, v_scale = [x[at] if x.shape[0] > 0 else 1.0 for x in (self.q_scale, self.k_scale, self.v_scale)]
        scale = self.scale * q_scale * k_scale
        shapers = [masks.Softcap(self.softcap), masks.Alibi(self.alibi_slopes, rows)]
        is_folded = FOLDABLE_SCALES[0] < scale < FOLDABLE_SCALES[1]
        is_folded = is_folded and not shapers[0].is_needed(0) and not shapers[1].is_needed(0)
        boolean = [masks.BooleanMask(self.mask, rows)] if config.boolean_mask else []
        changes = [masks.Scale(scale, is_folded), *shapers, *boolean, band]
        return changes, scale if is_folded else 1.0, self.out_scale * v_scale


class Turns:
    """The consumers' turns on the tensor cores, in a circle. Left alone, they would fall into step and all idle at once."""

    def __init__(self, consumers: int) -> None:
        self.consumers = consumers
        self.barriers = T.alloc_named_barrier(256, consumers) if consumers > 1 else None

    @T.macro
    def open(self, consumer: Any) -> None:
        if self.barriers is not None and consumer == self.consumers - 1:
            T.named_barrier_arrive(self.barriers[0])

    @contextmanager
    def take(self, consumer: Any) -> Iterator[None]:
        if self.barriers is not None:
            T.sync_threads(self.barriers[consumer])
        yield
        if self.barriers is not None:
            T.named_barrier_arrive(self.barriers[(consumer + 1) % self.consumers])

    @T.macro
    def close(self, consumer: Any) -> None:
        if self.barriers is not None and consumer == 0:
            T.sync_threads(self.barriers[0])


@T.macro
def _consume(
    config: Config, consumer: Any, queue: WorkQueue, group: Any, operands: Operands, turns: Turns, scoring: Scoring,
    output: Output, exchange: Any,
) -> None:  # fmt: skip
    queries, keys, values = operands.queries, operands.keys, operands.values
    query_cursor, key_cursor, value_cursor = Cursor(queries.ring), Cursor(keys.ring), Cursor(values.ring)
    scores = T.alloc_fragment((ROWS, config.keys), T.float32)
    weights = T.alloc_fragment((ROWS, config.keys), config.weight_dtype)
    out = T.alloc_fragment((ROWS, config.value_size), T.float32)
    T.clear(scores)

    def start_scores(q_stage: Any, k_stage: Any) -> None:
        q = queries.tiles[q_stage, consumer * ROWS : (consumer + 1) * ROWS, : config.depth]
        T.wgmma_gemm(q, keys.tiles[k_stage, :, : config.depth], scores, transpose_B=True, clear_accum=True)

    def start_values(v_stage: Any) -> None:
        T.wgmma_gemm(weights, values.tiles[v_stage, :, : config.value_size], out)

    turns.open(consumer)
    for work in queue.follow():
        rows = Rows(config, work, group, consumer * ROWS)
        q_stage = operands.take_queries(query_cursor, rows, consumer)
        k_stage = key_cursor.take()
        with turns.take(consumer):
            start_scores(q_stage, k_stage)
        changes, scale, out_scale = scoring.of_tile(config, rows)
        softmax = OnlineSoftmax(scale, out)
        first_key, final_key = T.alloc_var(T.int32, T.uniform(work.last_key)), T.uniform(work.first_key)
        T.wait_wgmma(0)
        keys.ring.release(k_stage)

        # Keys are walked downwards: the largest scores tend to be near the diagonal, and the softmax likes them first.
        while True:
            if not config.packs_heads and first_key == final_key:
                queries.ring.release(q_stage)
            if exchange is not None:
                exchange.add_other_half(consumer, scores)
            masks.apply_all(changes, scores, first_key)
            softmax.step(scores, weights, out)
            if first_key == final_key:
                break
            first_key -= config.keys
            v_stage, next_k_stage = value_cursor.take(), key_cursor.take()
            with turns.take(consumer):
                start_values(v_stage)
                start_scores(q_stage, next_k_stage)
            T.wait_wgmma(1)
            values.ring.release(v_stage)
            T.wait_wgmma(0)
            keys.ring.release(next_k_stage)

        last_v_stage = value_cursor.take()
        with turns.take(consumer):
            start_values(last_v_stage)
        softmax.settle()
        T.wait_wgmma(0)
        values.ring.release(last_v_stage)
        output.write(consumer, rows, softmax, out, out_scale)
    turns.close(consumer)
    output.finish()


def _operand(name: str, dtype: str, aligned: bool = True) -> Any:
    """[batch, tokens, heads, size]. An aligned one is contiguous along `size`, and in whole 16-byte pieces."""
    piece = 16 // T.dtype(dtype).bytes if aligned else 1
    shape = *T.dynamic(f"{name}_batch, {name}_tokens, {name}_heads"), T.dynamic(f"{name}_size", multiple=piece)
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64, multiple=piece) for axis in range(4)]
    return T.StridedTensor(shape, (*strides[:3], 1 if aligned else strides[3]), dtype, aligned=aligned)


def _table(name: str, rank: int, dtype: Any, present: bool = True) -> Any:
    shape = [T.dynamic(f"{name}_size{axis}") for axis in range(rank)]
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64) for axis in range(rank)]
    return T.StridedTensor(shape, strides if rank > 1 else [1], dtype, aligned=False) if present else None


@library_kernel
def attention_kernel(config: Config) -> Program:
    general, is_aligned = config.general, config.source != "elements"
    partial_shape = T.dynamic("pieces"), config.rows, config.value_size + STATISTICS

    @T.prim_func
    def attention(
        q: _operand("q", config.dtype),
        k: _operand("k", config.dtype, is_aligned),
        v: _operand("v", config.dtype, is_aligned),
        out: _operand("out", config.out_dtype),
        lse: T.Tensor(T.dynamic("lse_batch, lse_heads, lse_tokens"), T.float32, aligned=False),
        counters: _table("counters", 1, T.int32),
        partials: T.Tensor(partial_shape, T.float32) if config.splits else None,
        q_starts: _table("q_starts", 1, T.int32, general),
        k_starts: _table("k_starts", 1, T.int32, general),
        q_lengths: _table("q_lengths", 1, T.int32, general),
        k_lengths: _table("k_lengths", 1, T.int32, general),
        k_padding: _table("k_padding", 1, T.int32, general),
        cache_rows: _table("cache_rows", 1, T.int32, general),
        sink: _table("sink", 1, T.float32, general),
        alibi_slopes: _table("alibi_slopes", 2, T.float32, general),
        q_scale: _table("q_scale", 2, T.float32, general),
        k_scale: _table("k_scale", 2, T.float32, general),
        v_scale: _table("v_scale", 2, T.float32, general),
        page_table: _table("page_table", 2, T.int32, config.source != "run"),
        mask: _table("mask", 4, T.uint8, config.boolean_mask),
        batch: T.int32,
        group: T.int32,
        k_room: T.int32,
        left: T.int32,
        right: T.int32,
        scale: T.float32,
        out_scale: T.float32,
        empty_lse: T.float32,
        chunk: T.int32 if general else None,
        softcap: T.float32 if general else None,
        workers: T.int32,
        tiles: T.int32,
        whole_tiles: T.int32,
        shares: T.int32,
        lanes_at_once: T.int32,
        draws_tickets: T.int32,
    ) -> None:
        consumers = config.consumers
        with T.ClusterKernel(workers * config.cluster, cluster_dims=config.cluster, threads=128 * (1 + consumers)):
            band = masks.Band(left, right, chunk)
            queue = WorkQueue(config.work_stages, readers=consumers + 1 + config.widens_values)
            operands = Operands(config, q, k, v, page_table)
            output = Output(config, Results(out, lse, empty_lse, sink, partials, counters))
            exchange = None
            turns = Turns(consumers)

            with T.ws(0, auto_sync=False):
                if consumers > 1:
                    T.dec_max_nreg(config.producer_registers)
                if T.thread_in_role() < 32:
                    operands.load(queue)
                elif T.thread_in_role() == 32:
                    tables = Tables(q_starts, k_starts, q_lengths, k_lengths, k_padding, cache_rows) if general else None
                    problem = Problem(batch, q.shape[2], group, q.shape[1], k_room, band, tables)
                    division = Division(tiles, whole_tiles, shares, lanes_at_once, counters, draws_tickets != 0)
                    Scheduler(config, problem, division, queue).run()
                elif config.widens_values and T.thread_in_role() >= 128 - WIDENERS:
                    operands.widen_values(queue)

            with T.replicated(*range(1, 1 + consumers), auto_sync=False) as consumer:
                if consumers > 1:
                    T.inc_max_nreg(config.consumer_registers)
                scoring = Scoring(band, scale, out_scale, softcap, alibi_slopes, q_scale, k_scale, v_scale, mask)
                _consume(config, consumer, queue, group, operands, turns, scoring, output, exchange)

    return attention

"""The attention kernel: its parameters, its grid, and the roles of its warpgroups."""

from typing import Any

import tilewright.language as T
from tilewright._ir.program import Program
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.consumer import Consumer, Shared, Turns
from tilewright._kernels.attention.decoding import decode
from tilewright._kernels.attention.halves import Exchange
from tilewright._kernels.attention.loading import TRANSPOSERS, Operands
from tilewright._kernels.attention.masks import Band, Scoring
from tilewright._kernels.attention.output import Output, Results
from tilewright._kernels.attention.pieces import Pieces, piece_shape
from tilewright._kernels.attention.problem import Problem, Tables
from tilewright._kernels.attention.scheduler import Division, Scheduler
from tilewright._kernels.attention.tensors import operand, table
from tilewright._kernels.attention.work import WorkQueue
from tilewright._runtime.kernel import library_kernel


@library_kernel
def attention_kernel(config: Config) -> Program:
    general, is_aligned = config.general, config.source != "elements"
    partial_shape = T.dynamic("pieces"), *piece_shape(config)

    @T.prim_func
    def attention(
        q: operand("q", config.dtype),
        k: operand("k", config.dtype, is_aligned),
        v: operand("v", config.dtype, is_aligned),
        out: operand("out", config.out_dtype),
        lse: T.Tensor(T.dynamic("lse_batch, lse_heads, lse_tokens"), T.float32, aligned=False),
        counters: table("counters", 1, T.int32),
        partials: T.Tensor(partial_shape, T.float32) if config.splits else None,
        q_starts: table("q_starts", 1, T.int32, general),
        k_starts: table("k_starts", 1, T.int32, general),
        q_lengths: table("q_lengths", 1, T.int32, general),
        k_lengths: table("k_lengths", 1, T.int32, config.has_lengths),
        k_padding: table("k_padding", 1, T.int32, general),
        cache_rows: table("cache_rows", 1, T.int32, general),
        sink: table("sink", 1, T.float32, general),
        alibi_slopes: table("alibi_slopes", 2, T.float32, general),
        q_scale: table("q_scale", 2, T.float32, general),
        k_scale: table("k_scale", 2, T.float32, general),
        v_scale: table("v_scale", 2, T.float32, general),
        page_table: table("page_table", 2, T.int32, config.source != "run"),
        mask: table("mask", 4, T.uint8, config.boolean_mask),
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
        look_ahead: T.int32,
        stretch: T.int32,
        streams: T.bool,
    ) -> None:
        grid = (workers, k.shape[2], batch) if config.decodes else (workers * config.cluster,)
        with T.ClusterKernel(*grid, cluster_dims=config.cluster, threads=128 * (1 + config.consumers)):
            band, tables = (
                Band(left, right, chunk),
                Tables(q_starts, k_starts, q_lengths, k_lengths, k_padding, cache_rows),
            )
            problem = Problem(batch, q.shape[2], group, q.shape[1], k_room, band, tables)
            scoring = Scoring(band, scale, out_scale, softcap, alibi_slopes, q_scale, k_scale, v_scale, mask)
            operands = Operands(config, q, k, v, page_table)
            pieces = Pieces(config, partials, counters) if config.splits else None
            output = Output(config, Results(out, lse, empty_lse, sink), pieces)
            if config.decodes:
                decode(config, problem, operands, scoring, output, streams)
            else:
                division = Division(tiles, whole_tiles, shares, lanes_at_once, counters, look_ahead, stretch)
                _take_tiles(config, problem, division, operands, scoring, output, streams)

    return attention


@T.macro
def _take_tiles(
    config: Config,
    problem: Problem,
    division: Division,
    operands: Operands,
    scoring: Scoring,
    output: Output,
    streams: Any,
) -> None:
    """The persistent schedule: a producer warpgroup chooses tiles and loads them, and the consumers multiply."""
    consumers = config.consumers
    queue = WorkQueue(readers=4 * consumers + 1 + TRANSPOSERS * config.is_narrow)
    exchange = Exchange(config, output.epilogue and output.epilogue.staging) if config.halves else None
    turns = Turns(consumers)

    with T.ws(0, auto_sync=False):
        if consumers > 1:
            T.dec_max_nreg(config.producer_registers)
        if T.thread_in_role() < 32:
            problem.tables.prefetch()
            operands.load(queue.follow(), config.keys, streams)
        elif config.is_narrow and T.thread_in_role() >= 128 - 32 * TRANSPOSERS:
            operands.transpose(queue)
        elif T.thread_in_role() == 32:
            Scheduler(config, problem, division, queue).run()

    with T.replicated(*range(1, 1 + consumers), auto_sync=False) as consumer:
        if consumers > 1:
            T.inc_max_nreg(config.consumer_registers)
        Consumer(config, consumer, Shared(queue, operands, turns, scoring, output, exchange, problem.group)).run()

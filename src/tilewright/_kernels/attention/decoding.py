"""The schedule for a few queries to a sequence, which is bound by reading the keys and values.

All the queries that share a key head fit one tile. So a block needs no scheduler: its place in the grid names a tile,
and a piece of that tile's keys. Two blocks fit a multiprocessor, and one's loads hide the other's start and end.
"""

from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config
from tilewright._kernels.attention.loading import Operands
from tilewright._kernels.attention.masks import Scoring, apply_all
from tilewright._kernels.attention.output import Output
from tilewright._kernels.attention.problem import Problem
from tilewright._kernels.attention.sources import Boxes, PageFeed
from tilewright._kernels.attention.work import Rows, Work
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.common.softmax import OnlineSoftmax

_EVEN_REGISTERS, _LENT_REGISTERS = 128, 72
_WIDEST_PRODUCT = 128  # ptxas wants any one wgmma to fit the even budget


@T.macro
def decode(
    config: Config, problem: Problem, operands: Operands, scoring: Scoring, output: Output, streams: Any
) -> None:
    T.annotate_min_blocks_per_sm(2)
    work, pieces, returned = _own_work(config, problem), output.pieces, T.alloc_named_barrier(256)
    assert pieces is not None
    has_keys, step = T.get_block_binding(0) < work.pieces, T.assume_within(T.get_grid_extent(0), 1) * config.keys
    rows = Rows(config, work, problem.group, 0)
    changes, scale, out_scale = scoring.of_tile(config, rows)

    with T.ws(0, auto_sync=False):
        T.dec_max_nreg(_EVEN_REGISTERS - _LENT_REGISTERS)
        if T.uniform(T.int32(has_keys)) != 0:
            _load(config, work, step, operands, streams)
        T.sync_threads(returned)
        T.inc_max_nreg(_EVEN_REGISTERS)

    with T.ws(1, auto_sync=False):
        T.inc_max_nreg(_EVEN_REGISTERS + _LENT_REGISTERS)
        operands.fetch_packed_queries(rows, 0)
        if T.uniform(T.int32(has_keys)) != 0:
            softmax = OnlineSoftmax(scale, ROWS)
            values = _attend(config, work, step, operands, changes, softmax)
            if T.uniform(work.pieces) == 1:
                output.store(0, rows, softmax, values, out_scale)
            else:
                pieces.set_aside(0, rows, work.piece, softmax, values)
        T.dec_max_nreg(_EVEN_REGISTERS)
        T.named_barrier_arrive(returned)

    if has_keys and work.pieces > 1 and pieces.is_last(0, work):
        with T.replicated(0, 1, auto_sync=False) as joiner:
            output.join_by_rows(pieces, rows, scale, out_scale, joiner, joiners=2)


@T.macro
def _own_work(config: Config, problem: Problem) -> Work:
    """A tile's pieces take its blocks of keys in turns, so that together they read memory in order.

    A tile has no more pieces than blocks of keys. If it sees no key, it meets one block of an empty sequence.
    """
    piece, kv_head, sequence = [T.get_block_binding(axis) for axis in T.static_range(3)]
    splits, tile = T.get_grid_extent(0), sequence * T.get_grid_extent(1) + kv_head
    q_batch, q_start, q_span, q_length = problem.queries(sequence)
    k_batch, k_start, k_length = problem.keys(sequence)
    low, high = problem.seen_blocks((0, q_span - 1), q_length, k_length, config.keys)
    return Work(
        sequence, kv_head * problem.group, kv_head, q_batch, q_start, q_length, q_span, first_row=0,
        k_batch=k_batch, k_start=k_start, k_length=k_length if high > low else 0,
        first_key=low * config.keys, last_key=T.max(high - 1 - piece, low) * config.keys,
        shared_tile=tile, first_piece=tile * splits, pieces=T.clamp(high - low, 1, splits), piece=tile * splits + piece,
        resumes=0, pauses=0,
    )  # fmt: skip


def _blocks(work: Work, step: Any) -> Any:
    return T.serial(T.uniform(work.last_key), T.uniform(work.first_key) - 1, -step, unroll=False)


@T.macro
def _load(config: Config, work: Work, step: Any, operands: Operands, streams: Any) -> None:
    """Pages take many instructions. So keys and values each have a warp, or for small pages all four."""
    if config.source == "rows":
        feeds = [PageFeed(stream, operands.page_table, work) for stream in (operands.keys, operands.values)]
        for key in _blocks(work, step):
            for feed in feeds:
                feed.load(key)
                feed.look_up(T.max(key - step, 0))
    else:
        for warp, stream in enumerate((operands.keys, operands.values)):
            if T.thread_in_role() // 32 == warp:
                boxes, cursor = Boxes(config, operands.page_table, streams), PipelineState(stream.pipeline)
                for key in _blocks(work, step):
                    boxes.load(stream, cursor, work, T.assume_within(key, 0))


@T.macro
def _attend(
    config: Config, work: Work, step: Any, operands: Operands, changes: list[Any], softmax: OnlineSoftmax
) -> Any:
    """Returns the sums of weighted values. Memory is slower than this loop, so it overlaps nothing."""
    queries, keys, values = operands.queries.tiles[0, :, : config.depth], operands.keys, operands.values
    key_cursor, value_cursor, highest = (
        PipelineState(keys.pipeline),
        PipelineState(values.pipeline),
        T.uniform(work.last_key),
    )
    scores, weights = [T.alloc_fragment((ROWS, config.keys), dtype) for dtype in (T.float32, config.dtype)]
    out = T.alloc_fragment((ROWS, config.value_size), T.float32)
    T.clear(scores)
    T.clear(out)
    for key in _blocks(work, step):
        stage = key_cursor.consumer_wait()
        T.wgmma_gemm(queries, keys.tiles[stage, :, : config.depth], scores, transpose_B=True, clear_accum=True)
        T.wait_wgmma(0)
        keys.release(stage)

        apply_all(changes, scores, key)
        softmax.step(scores, weights, out, key == highest)

        stage = value_cursor.consumer_wait()
        for first in T.static_range(0, config.value_size, _WIDEST_PRODUCT):
            columns = slice(first, min(first + _WIDEST_PRODUCT, config.value_size))
            T.wgmma_gemm(weights, values.tiles[stage, :, columns], out[:, columns])
        T.wait_wgmma(0)
        values.release(stage)
    softmax.settle()
    return out

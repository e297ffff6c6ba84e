"""Sparse attention on 8 to 32 heads a block, which is bound by the gather.

A `wgmma` has 64 rows but any multiple of 8 columns, so both products are transposed, and heads are their columns.
One warpgroup gathers and one computes. They share a ring of pieces, each some columns of a step's rows, so that
memory goes back to the gather as soon as a part of a step is done.
"""

import math
from typing import Any

import tilewright.language as T
from tilewright._kernels.blocks.ring import Cursor, Ring
from tilewright._kernels.sparse.results import Results
from tilewright._kernels.sparse.softmax import Softmax
from tilewright._kernels.sparse.work import STEP, VALUES, Work

THREADS = 256
ROOM = 222 * 1024  # shared memory, less barriers and the scratch of reductions


class Pieces:
    @T.macro
    def __init__(self, work: Work) -> None:
        size, heads = work.size, work.schedule.heads
        width = 64 if "w64" in work.schedule.variant else 192 if size % 192 == 0 else 128
        self.columns = [slice(start, start + width) for start in T.static_range(0, size, width)][::-1]
        count = (ROOM - 2 * heads * (size + STEP)) // (2 * STEP * width)
        self.slots = T.alloc_shared((count, STEP, width), T.bfloat16)
        self.ring = Ring(count, readers=1, writers=128)


@T.macro
def attend(work: Work, results: Results) -> None:
    pieces = Pieces(work)
    with T.ws(0, auto_sync=False):
        compute(work, results, pieces)
    with T.ws(1, auto_sync=False):
        gather(work, pieces)


@T.macro
def gather(work: Work, pieces: Pieces) -> None:
    cursor = Cursor(pieces.ring)
    rows, next_rows = T.alloc_fragment(STEP, T.int32), T.alloc_fragment(STEP, T.int32)
    work.prefetch_indices(work.first_tile)
    for number in work.own_tiles():
        tile = work.tile(number)
        work.prefetch_indices(number + work.clusters)
        work.read_rows(tile, 0, next_rows)
        for step in T.serial(tile.steps, unroll=False):
            T.copy(next_rows, rows)
            work.read_rows(tile, step + 1, next_rows)
            for columns in pieces.columns:
                slot = cursor.acquire()
                T.async_copy(T.gather(work.kv[:, columns], rows), pieces.slots[slot.stage], commit=False)
                T.mbarrier_arrive_after_copies(slot.full)
    for _ in T.serial(pieces.ring.stages, unroll=False):  # these threads must outlive their copies
        cursor.acquire()


@T.macro
def any_in_role(test: Any, votes: Any) -> Any:
    """Whether a test holds in any thread. Another barrier must come before the next vote."""
    vote = T.warp_any(test)
    if T.thread_in_role() % 32 == 0:
        votes[T.thread_in_role() // 32] = vote
    T.sync_threads()
    return T.uniform(votes[0] | votes[1] | votes[2] | votes[3]) != 0


@T.macro
def compute(work: Work, results: Results, pieces: Pieces) -> None:
    heads, cursor = work.schedule.heads, Cursor(pieces.ring)
    q = T.alloc_shared((heads, work.size), T.bfloat16)
    weights = T.alloc_shared((heads, STEP), T.bfloat16)
    votes = T.alloc_shared(4, T.int32)
    summary = T.alloc_shared((3, heads), T.float32)
    rows = T.alloc_fragment(STEP, T.int32)
    scores = T.alloc_fragment((STEP, heads), T.float32)
    out = T.alloc_fragment((VALUES, heads), T.float32)
    softmax = Softmax(heads, 0, results.scale_log2)

    def load_q(number: Any) -> None:
        query, head = work.place(number)
        T.async_copy(work.q[query, head : head + heads, :], q)

    load_q(work.first_tile)
    T.clear(scores)
    for number in work.own_tiles():
        tile = work.tile(number)
        T.clear(out)
        softmax.reset()
        T.ptx_wait_group(0)
        T.fence_proxy_async()
        T.sync_threads()
        for step in T.serial(tile.steps, unroll=False):
            work.read_rows(tile, step, rows)
            held = []
            for columns in pieces.columns:
                slot = cursor.take()
                T.wgmma_gemm(pieces.slots[slot], q[:, columns], scores, transpose_B=True, clear_accum=not held)
                held.append((slot, slice(columns.start, min(columns.stop, VALUES))))
            T.wait_wgmma(0)

            for key, head in T.Parallel(STEP, heads):
                scores[key, head] = scores[key, head] if work.is_live(rows[key]) else -math.inf
            softmax.observe(scores)
            lags = T.alloc_var(T.bool)
            for head in T.Parallel(heads):
                lags |= softmax.lags(head)
            if any_in_role(lags, votes):
                softmax.catch_up()
                for column, head in T.Parallel(VALUES, heads):
                    out[column, head] *= softmax.shrink[head]
            softmax.weigh(scores)
            for key, head in T.Parallel(STEP, heads):
                weights[head, key] = scores[key, head]
            T.fence_proxy_async()
            T.sync_threads()

            for slot, columns in held:
                if columns.stop > columns.start:
                    values = pieces.slots[slot, :, : columns.stop - columns.start]
                    T.wgmma_gemm(values, weights, out[columns, :], transpose_A=True, transpose_B=True)
            for done, (slot, columns) in enumerate(held, 1):
                if columns.stop > columns.start:
                    T.wait_wgmma(min(len(held) - done, 7))
                pieces.ring.release(slot)

        if work.schedule.splits > 1:
            results.finish(tile, softmax, softmax.shrink, summary)
            for column, head in T.Parallel(VALUES, heads):
                q[head, column] = out[column, head]
            results.merge(tile, summary, lambda rank: T.remote(q, rank), 0, VALUES)
        else:
            if number + work.clusters < work.tile_count:
                load_q(number + work.clusters)
            results.finish(tile, softmax, softmax.shrink, summary)
            for column, head in T.Parallel(VALUES, heads):
                results.out[tile.query, tile.head + head, column] = out[column, head] * softmax.shrink[head]

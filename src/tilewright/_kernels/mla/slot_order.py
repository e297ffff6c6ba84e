"""Sorts each query's live slots roughly by row, for sparse attention's backward pass.

Blocks that run together then sweep the cache side by side, and find its rows and their gradients' sums in L2. It is a
counting sort without atomics, so the order is the same in every run.
"""

from collections.abc import Iterator

import tilewright.language as T
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import INT, is_given, table
from tilewright._kernels.common.scan import warp_scan

_WARPS, _BUCKETS = 4, 32  # a warp takes a query
_BATCH = 8  # loads that a lane has under way


def slot_order_kernel() -> T.Program:
    @T.prim_func
    def sparse_slot_order(
        indices: table("indices", 2, T.int32),
        lengths: table("lengths", 1, T.int32),
        ordered: table("ordered", 2, T.int32),
        live: table("live", 1, T.int32),
        rows: INT,
    ) -> None:
        with T.Kernel(T.ceildiv(indices.shape[0], _WARPS), threads=32 * _WARPS) as block:
            places = T.alloc_shared((_BUCKETS, 32 * _WARPS), T.int32, swizzle=0)  # a column for each thread
            with T.ws(0, auto_sync=False):
                thread, topk, total = T.thread_in_role(), indices.shape[1], T.alloc_var(T.int32)
                query = block * _WARPS + thread // 32
                end = T.clamp(lengths[query], 0, topk) if is_given(lengths) else topk
                for bucket in T.serial(_BUCKETS):
                    places[bucket, thread] = 0
                for _, bucket in _live_slots(indices, query, end, rows):
                    places[bucket, thread] += 1
                for bucket in T.serial(_BUCKETS):
                    count = T.alloc_var(T.int32, places[bucket, thread])
                    through = total + warp_scan(count)
                    places[bucket, thread], total = through - count, T.shfl_sync(through, 31)
                for row, bucket in _live_slots(indices, query, end, rows):
                    ordered[query, places[bucket, thread]] = row
                    places[bucket, thread] += 1
                if T.shuffle_elect(32):
                    live[query] = total

    return sparse_slot_order


@T.macro
def _live_slots(indices: T.GlobalTensor, query: T.Expr, end: T.Int, rows: T.Expr) -> Iterator[tuple[T.Expr, T.Expr]]:
    """The row and the bucket of each that falls to this lane."""
    span = positive(natural(rows) // _BUCKETS + 1)
    for first in T.serial(T.thread_in_role() % 32, end, 32 * _BATCH, unroll=False):
        batch = T.alloc_local(_BATCH, T.int32)
        for i in T.unroll(_BATCH):
            batch[i] = indices[query, first + 32 * i] if first + 32 * i < end else -1
        for i in T.unroll(_BATCH):
            if T.uint32(batch[i]) < T.uint32(rows):
                yield batch[i], natural(batch[i]) // span

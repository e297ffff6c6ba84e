"""The parameters and the grid that all schedules of sparse attention share."""

import tilewright.language as T
from tilewright._kernels.mla import sm90_sparse, sm90_sparse_swap_ab
from tilewright._kernels.mla.epilogue import Results
from tilewright._kernels.mla.scheduler import VALUES, Schedule, Work


def sparse_kernel(size: int, schedule: Schedule) -> T.Program:
    """`lengths` and `sink` are empty where the caller has none. Both statistics are multiplied by `log_unit`."""
    queries, heads, rows, topk, length_count, sink_count = T.dynamic("queries heads rows topk length_count sink_count")
    q_strides = T.dynamic("q_query q_head", T.int64, multiple=8)
    out_strides = T.dynamic("out_query out_head", T.int64, multiple=8)
    kv_stride, index_stride = T.dynamic("kv_row", multiple=8), T.dynamic("indices_query", T.int64)
    body = sm90_sparse if schedule.heads == sm90_sparse.HEADS else sm90_sparse_swap_ab

    @T.prim_func
    def sparse_attn_fwd(
        out: T.StridedTensor((queries, heads, VALUES), (*out_strides, 1), T.bfloat16),
        max_logits: T.Tensor((queries, heads), T.float32),
        lse: T.Tensor((queries, heads), T.float32),
        q: T.StridedTensor((queries, heads, size), (*q_strides, 1), T.bfloat16),
        kv: T.StridedTensor((rows, size), (kv_stride, 1), T.bfloat16),
        indices: T.StridedTensor((queries, topk), (index_stride, 1), T.int32, aligned=False),
        lengths: T.Tensor(length_count, T.int32, aligned=False),
        sink: T.Tensor(sink_count, T.float32, aligned=False),
        scale_log2: T.float32,
        log_unit: T.float32,
        head_blocks: T.int32,
        tiles: T.int32,
        clusters: T.int32,
    ) -> None:
        with T.ClusterKernel(clusters * schedule.splits, cluster_dims=schedule.splits, threads=body.THREADS):
            counts = [T.assume_within(count, 1) for count in (head_blocks, tiles, clusters)]
            work = Work(schedule, q, kv, indices, lengths, *counts)
            body.attend(work, Results(schedule, out, max_logits, lse, sink, scale_log2, log_unit))

    return sparse_attn_fwd

"""The parameters and the grid that both schedules of sparse attention share."""

import tilewright.language as T
from tilewright._kernels.mla import sm90_sparse, sm90_sparse_swap_ab
from tilewright._kernels.mla.config import HEAD_DIM_V, THREADS, Config
from tilewright._kernels.mla.epilogue import Epilogue
from tilewright._kernels.mla.scheduler import Scheduler


def sparse_kernel(head_dim: int, config: Config) -> T.Program:
    """`lengths` and `sink` are empty where the caller has none. Both statistics are multiplied by `log_unit`."""
    queries, heads, rows, topk, length_count, sink_count = T.dynamic("queries heads rows topk length_count sink_count")
    q_strides = T.dynamic("q_query q_head", T.int64, multiple=8)
    out_strides = T.dynamic("out_query out_head", T.int64, multiple=8)
    kv_stride, index_stride = T.dynamic("kv_row", multiple=8), T.dynamic("indices_query", T.int64)
    body = sm90_sparse if config.block_heads == sm90_sparse.BLOCK_HEADS else sm90_sparse_swap_ab

    @T.prim_func
    def sparse_attn_fwd(
        out: T.StridedTensor((queries, heads, HEAD_DIM_V), (*out_strides, 1), T.bfloat16),
        max_logits: T.Tensor((queries, heads), T.float32),
        lse: T.Tensor((queries, heads), T.float32),
        q: T.StridedTensor((queries, heads, head_dim), (*q_strides, 1), T.bfloat16),
        kv: T.StridedTensor((rows, head_dim), (kv_stride, 1), T.bfloat16),
        indices: T.StridedTensor((queries, topk), (index_stride, 1), T.int32, aligned=False),
        lengths: T.Tensor(length_count, T.int32, aligned=False),
        sink: T.Tensor(sink_count, T.float32, aligned=False),
        scale_log2: T.float32,
        log_unit: T.float32,
        head_blocks: T.int32,
        tiles: T.int32,
        clusters: T.int32,
    ) -> None:
        with T.ClusterKernel(clusters * config.kv_splits, cluster_dims=config.kv_splits, threads=THREADS):
            counts = [T.assume_within(count, 1) for count in (head_blocks, tiles, clusters)]
            scheduler = Scheduler(config, q, kv, indices, lengths, *counts)
            body.attend(scheduler, Epilogue(config, out, max_logits, lse, sink, scale_log2, log_unit))

    return sparse_attn_fwd

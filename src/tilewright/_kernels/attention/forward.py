"""The attention kernel: its parameters, its grid, and the parts that its two schedules share."""

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.decoding import decode
from tilewright._kernels.attention.loading import Operands
from tilewright._kernels.attention.masks import Band, Scoring
from tilewright._kernels.attention.output import Output, Results
from tilewright._kernels.attention.persistent import take_tiles
from tilewright._kernels.attention.pieces import Pieces, piece_shape
from tilewright._kernels.attention.problem import Problem, Tables
from tilewright._kernels.attention.scheduler import Division
from tilewright._kernels.attention.tensors import operand, table
from tilewright._runtime.kernel import library_kernel


@library_kernel
def attention_kernel(config: Config) -> T.Program:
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
                take_tiles(config, problem, division, operands, scoring, output, streams)

    return attention

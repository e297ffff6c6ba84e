"""Reads each token once, and stores it in the sorted row of each of its choices, where TMA can load it.

`rows` holds -1 for a choice that has no row.
"""

import tilewright.language as T
from tilewright._kernels.moe.combine import RUN, THREADS
from tilewright._kernels.quantize.blockwise import FP8, TILE_COLUMNS, alloc_tile, scale_rows

_TOKENS = 16  # of a block


def dispatch(dtype: str) -> T.Program:
    (tokens, topk), d, columns = T.dynamic("tokens, topk"), T.dynamic("d", multiple=RUN), THREADS * RUN

    @T.prim_func
    def program(
        x: T.StridedTensor((tokens, d), (T.dynamic("x_pitch", "int64", multiple=RUN), 1), dtype),
        rows: T.Tensor((tokens, topk), "int32"),
        values: T.Tensor((T.dynamic("pairs"), d), dtype),
    ) -> None:
        parts = T.ceildiv(d, columns)
        with T.Kernel(tokens * parts, threads=THREADS) as block:
            token, left, part = block // parts, block % parts * columns, T.alloc_fragment(columns, dtype)
            T.copy(x[token, left : left + columns], part)
            for choice in T.serial(topk):
                T.copy(part, values[rows[token, choice], left : left + columns])

    program.name = "moe_dispatch"
    return program


def dispatch_fp8(dtype: str) -> T.Program:
    """It also casts them."""
    (tokens, topk, pairs), d = T.dynamic("tokens, topk, pairs"), T.dynamic("d", multiple=16)

    @T.prim_func
    def program(
        x: T.StridedTensor((tokens, d), (T.dynamic("x_pitch", "int64", multiple=8), 1), dtype),
        rows: T.Tensor((tokens, topk), "int32"),
        values: T.Tensor((pairs, d), FP8),
        scales: T.Tensor((T.dynamic("blocks"), pairs), "float32"),
    ) -> None:
        blocks = T.ceildiv(d, TILE_COLUMNS)
        with T.Kernel(T.ceildiv(tokens, _TOKENS) * blocks, threads=128) as index:
            top, block, tile = index // blocks * _TOKENS, index % blocks, alloc_tile(_TOKENS)
            T.copy(x[top, block * TILE_COLUMNS], tile)
            own_scales, places = scale_rows(tile), T.alloc_fragment(_TOKENS, "int32")
            for choice in T.serial(topk):
                for i in T.Parallel(_TOKENS):
                    places[i] = rows[top + i, choice] if top + i < tokens else -1
                    scales[block, places[i]] = own_scales[i]
                for i, j in T.Parallel(*tile.shape):
                    values[places[i], block * TILE_COLUMNS + j] = tile[i, j]

    program.name = "moe_dispatch_fp8"
    return program

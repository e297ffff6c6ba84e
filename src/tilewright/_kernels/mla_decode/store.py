"""Quantises rows into a packed cache."""

import tilewright.language as T
from tilewright._kernels.common.parameters import INT, Parameter, table
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_decode.config import PANEL, Format

_TOKENS = 2  # of a block


def _field(name: str, columns: int, dtype: T.DType | str) -> Parameter:
    """[pages, tokens, columns] on 16-byte boundaries."""
    strides = T.dynamic(f"{name}_page, {name}_token", T.int64, multiple=16 // T.dtype(dtype).bytes)
    return T.StridedTensor((*T.dynamic(f"{name}_pages, {name}_tokens"), columns), (*strides, 1), dtype)


@T.macro
def scale_exponent(amax: T.Expr) -> T.Int:
    """The biased exponent of the least power of two that brings `amax` within 448, which is 1.75 * 2**8.

    For NaN it is that of infinity, so that all the block reads as NaN.
    """
    return 255 if amax != amax else T.max((T.reinterpret(amax, T.int32) + 0x1FFFFF >> 23) - 8, 1)


def store_kernel(form: Format, slot_dtype: str) -> T.Program:
    width, blocks = form.scale_block, HEAD_DIM_V // form.scale_block
    tokens, row_stride = T.dynamic("tokens"), T.dynamic("row_stride", T.int64, multiple=8)

    @T.prim_func
    def store_latent(
        rows: T.StridedTensor((tokens, form.head_dim), (row_stride, 1), T.bfloat16),
        slots: table("slots", 1, slot_dtype),
        codes: _field("codes", form.codes, T.float8_e4m3fn),
        scales: table("scales", 3, T.float32 if width == 128 else T.uint8),
        rotary: _field("rotary", PANEL, T.bfloat16) if form.has_rotary else None,
        page_size: INT,
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, _TOKENS), threads=_TOKENS * HEAD_DIM_V // 8) as block:

            def place(i: T.Expr) -> tuple[T.Expr, T.Expr]:
                slot = slots[block * _TOKENS + i]
                is_live = (block * _TOKENS + i < tokens) & (slot >= 0) & (slot < T.int64(codes.shape[0]) * page_size)
                row = T.max(T.int32(slot), 0)
                return T.if_then_else(is_live, row // page_size, -1), row % page_size

            shape = _TOKENS * blocks, width
            x = T.alloc_fragment(shape, T.float32, layout=T.row_layout(shape, width // 8, 8))
            amax = T.alloc_fragment(shape[0], T.float32)
            for i, j in T.Parallel(*shape):
                x[i, j] = rows[block * _TOKENS + i // blocks, i % blocks * width + j]
            T.reduce_absmax(x, amax, nan_propagate=True)
            for i, j in T.Parallel(*shape):
                page, token = place(i // blocks)
                inverse = T.reinterpret(T.max(254 - scale_exponent(amax[i]), 0) << 23, T.float32)
                codes[page, token, i % blocks * width + j] = x[i, j] * inverse
            for i in T.Parallel(shape[0]):
                page, token = place(i // blocks)
                exponent = scale_exponent(amax[i]) if i % blocks * width < form.codes else 0
                scales[page, token, i % blocks] = T.reinterpret(exponent << 23, T.float32) if width == 128 else exponent
            if rotary is not None:
                for i, j in T.Parallel(_TOKENS, PANEL):
                    page, token = place(i)
                    rotary[page, token, j] = rows[block * _TOKENS + i, form.codes + j]

    return store_latent

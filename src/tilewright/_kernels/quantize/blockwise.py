"""One pass over the input: a thread block holds a tile in registers, finds its scales, and stores it as E4M3."""

from typing import NamedTuple

import tilewright.language as T

FP8 = "float8_e4m3fn"
E4M3_MAX = 448.0
LEAST_AMAX = E4M3_MAX * 2.0**-126  # a scale stays a normal number, so that its reciprocal is finite
TILE_COLUMNS = 128
_MANTISSA, _EXPONENT = 0x007FFFFF, 0x7F800000  # of a float32


class Config(NamedTuple):
    dtype: str
    block: tuple[int, int]  # each extent is 1 or 128
    power_of_two: bool
    k_multiple: int  # 16 lets loads and stores be vectors

    @property
    def tile_rows(self) -> int:
        return max(self.block[0], 16)


def quantize(config: Config) -> T.Program:
    (count, m), k = T.dynamic("count, m"), T.dynamic("k", multiple=config.k_multiple)
    x_strides = T.dynamic("x_matrix, x_pitch", "int64", multiple=16 // T.dtype(config.dtype).bytes)
    scale_strides = T.dynamic("scale_matrix, scale_pitch, scale_step", "int64")
    shape, (block_rows, block_columns) = (config.tile_rows, TILE_COLUMNS), config.block

    @T.prim_func
    def program(
        x: T.StridedTensor((count, m, k), (*x_strides, 1), config.dtype),
        values: T.Tensor((count, m, k), FP8),
        scales: T.StridedTensor((count, *T.dynamic("scale_rows, scale_columns")), scale_strides, "float32"),
        least_amax: T.float32,
    ) -> None:
        tiles_m, tiles_k = T.ceildiv(m, shape[0]), T.ceildiv(k, shape[1])
        with T.Kernel(count * tiles_m * tiles_k, threads=128 if block_rows == 1 else 256) as index:
            matrix, tile_m, tile_k = index // (tiles_m * tiles_k), index // tiles_k % tiles_m, index % tiles_k
            top, left, tile = tile_m * shape[0], tile_k * shape[1], alloc_tile(shape[0])
            T.copy(x[matrix, top, left], tile)
            amax = _block_maxima(tile, config.block)
            inverses = T.alloc_fragment(amax.shape, "float32")
            for i in T.Parallel(amax.shape[0]):
                scale = scale_for(amax[i], least_amax, config.power_of_two)
                row, column = top + i if block_rows == 1 else tile_m, left + i if block_columns == 1 else tile_k
                scales[matrix, row, column] = scale
                inverses[i] = 1.0 / scale
            for i, j in T.Parallel(*shape):
                which = i if block_rows == 1 else j if block_columns == 1 else 0
                values[matrix, top + i, left + j] = tile[i, j] * inverses[which]

    program.name = "quantize_fp8"
    return program


def alloc_tile(rows: int) -> T.RegisterTile:
    """Eight threads to a row keep a row's maximum to three shuffles, and its division to few threads."""
    return T.alloc_fragment((rows, TILE_COLUMNS), "float32", layout=T.row_layout((rows, TILE_COLUMNS), 8, 16))


@T.macro
def _block_maxima(tile: T.RegisterTile, block: tuple[int, int]) -> T.RegisterTile:
    """The largest magnitude of each row, of each column, or of the whole tile. NaN is skipped."""
    axis = 0 if block[1] == 1 else 1
    lines = T.alloc_fragment(tile.shape[1 - axis], "float32")
    T.reduce_absmax(tile, lines, dim=axis)
    if 1 in block:
        return lines
    whole = T.alloc_fragment(1, "float32")
    T.reduce_max(lines, whole, dim=0)
    return whole


@T.macro
def scale_rows(values: T.RegisterTile) -> T.RegisterTile:
    """Brings each row into E4M3's range, as `tw.quantize` does by default. Returns the rows' scales."""
    scales, inverses = [T.alloc_fragment(values.shape[0], "float32") for _ in T.static_range(2)]
    T.reduce_absmax(values, scales, dim=1)
    for i in T.Parallel(values.shape[0]):
        scales[i] = scale_for(scales[i], LEAST_AMAX, power_of_two=False)
        inverses[i] = 1.0 / scales[i]
    for i, j in T.Parallel(*values.shape):
        values[i, j] *= inverses[i]
    return scales


def scale_for(amax: T.Expr, least_amax: T.Float, power_of_two: bool) -> T.Expr:
    scale = T.max(amax, least_amax) / E4M3_MAX
    if power_of_two:  # any bit of the mantissa carries into the exponent
        return T.reinterpret((T.reinterpret(scale, T.int32) + _MANTISSA) & _EXPONENT, T.float32)
    return scale

"""The scales of FP8 operands, on their way through the pipeline's stages to the consumers' registers.

One warp of the producer copies them four bytes at a time, by `cp.async`. Unlike TMA, that takes any strides.
"""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import Parameter
from tilewright._kernels.common.pipeline import Slot
from tilewright._kernels.gemm.config import SCALE_BLOCK, Config
from tilewright._kernels.gemm.epilogue import Fused
from tilewright._kernels.gemm.scheduler import WorkTile

LOADERS = 32  # threads


def _strided(name: str) -> Parameter:
    shape = T.dynamic(f"{name}_count, {name}_rows, {name}_blocks")
    strides = T.dynamic(f"{name}_matrix, {name}_pitch, {name}_step", "int64")
    return T.StridedTensor(shape, strides, "float32", aligned=False)


class ScaleArguments(NamedTuple):
    """Each is `[matrices, rows, blocks of k]`, where b's rows are its columns, or its blocks of them."""

    a_scale: T.GlobalTensor
    b_scale: T.GlobalTensor

    @staticmethod
    def parameters() -> "ScaleArguments":
        return ScaleArguments(_strided("a_scale"), _strided("b_scale"))

    def in_epilogue(self, config: Config) -> Fused | None:
        if config.b_scales != "epilogue":
            return None
        return lambda value, tile, row, column: T.rounded_mul(value, self.b_scale[_b_matrix(config, tile), column, 0])


def _b_matrix(config: Config, tile: WorkTile) -> T.Int:
    return tile.group if config.grouping.b_per_group else 0


class Partial:
    """The tensor cores' `sums` of one run of k, and their scales, in registers.

    `of_a` and `of_b` are as they were read. `rows` holds a's times b's for each strip of columns, or else a's alone.
    """

    def __init__(self, config: Config, sums: T.RegisterTile | None = None) -> None:
        self.b_scales, shape = config.b_scales, (64, config.partial_n)
        strips = config.partial_n // config.columns_per_scale if config.b_scales == "block" else 1
        self.sums = T.alloc_fragment(shape, "float32") if sums is None else sums
        self.of_a, *self.rows = [T.alloc_fragment(64, "float32") for _ in range(1 + strips)]
        is_by_column = config.b_scales == "column"
        self.of_b = T.alloc_fragment(config.partial_n, "float32") if is_by_column else T.alloc_local(strips, "float32")
        self.elements = T.alloc_fragment(shape, "float32") if config.holds_all_scales else None

    @T.macro
    def multiply_scales(self) -> None:
        for strip, rows in enumerate(self.rows):
            for i in T.Parallel(64):
                rows[i] = T.rounded_mul(self.of_a[i], self.of_b[strip]) if self.b_scales == "block" else self.of_a[i]
        if self.elements is not None:
            for i, j in T.Parallel(*self.elements.shape):
                self.elements[i, j] = T.rounded_mul(self.of_a[i], self.of_b[j])

    @T.macro
    def promote(self, acc: T.RegisterTile, top: int, left: int) -> None:
        """One fused multiply-add for each element, by the product of its two scales."""
        width = self.sums.shape[1] // len(self.rows)
        for strip, rows in enumerate(self.rows):
            for i, j in T.Parallel(64, width):
                column, scale = strip * width + j, rows[i] if self.elements is None else self.elements[i, j]
                if self.b_scales == "column" and self.elements is None:
                    scale = T.rounded_mul(scale, self.of_b[j])
                acc[top + i, left + column] = T.fma(self.sums[i, column], scale, acc[top + i, left + column])


class Scales:
    """A stage holds a scale for each of a's rows, and one for each strip of `columns_per_scale` of b's columns.

    The loader finds which block a strip lies in. So a tile may straddle blocks, and the consumers never ask where.
    """

    @T.macro
    def __init__(self, config: Config, tensors: ScaleArguments) -> None:
        self.config, self.tensors, depth = config, tensors, config.stages * config.scale_blocks
        self.a_scales = T.alloc_shared(depth * config.tiling.loaded_m, "float32", swizzle=0)
        if config.b_scales == "column":
            self.b_scales = T.alloc_shared(depth * config.b_scales_per_tile, "float32", swizzle=0)
        elif config.b_scales == "block":  # a gather fills rows
            self.b_scales = T.alloc_shared((depth * config.b_scales_per_tile, 1), "float32", swizzle=0)

    @T.macro
    def load(self, tile: WorkTile, blocks_of_strips: T.RegisterTile | None, k: T.Int, slot: Slot) -> None:
        """Each loader arrives when its copies have landed. Scales past a tensor's end are zero."""
        config, (a_scale, b_scale), count = self.config, self.tensors, self.config.b_scales_per_tile
        a_matrix, b_matrix = tile.group if config.grouping.a_per_group else 0, _b_matrix(config, tile)
        for block in T.static_range(config.scale_blocks):
            along_k, place = T.assume_within(k, 0) // SCALE_BLOCK + block, slot.stage * config.scale_blocks + block
            _load_rows(a_scale, (a_matrix, tile.row, along_k), self.a_scales, place, config.tiling.loaded_m)
            if config.b_scales == "column":
                _load_rows(b_scale, (b_matrix, tile.column, along_k), self.b_scales, place, count)
            elif blocks_of_strips is not None:
                source = T.gather(b_scale[b_matrix, :, along_k : along_k + 1], blocks_of_strips)
                T.async_copy(source, self.b_scales[place * count : (place + 1) * count, :], commit=False)
        T.mbarrier_arrive_after_copies(slot.full)

    @T.macro
    def read(self, stage: T.Int, block: int, top: T.Int, left: int, partial: Partial) -> None:
        """For the partial accumulator at this corner of the tile, and the stage's run of k of this number."""
        config, place, height = self.config, stage * self.config.scale_blocks + block, self.config.tiling.loaded_m
        first = place * config.b_scales_per_tile + left // config.columns_per_scale
        for i in T.Parallel(64):
            partial.of_a[i] = self.a_scales[place * height + (i % height if config.tiling.tiny_m else top + i)]
        if config.b_scales == "column":
            for j in T.Parallel(config.partial_n):
                partial.of_b[j] = self.b_scales[first + j]
        elif config.b_scales == "block":
            for strip in T.static_range(len(partial.rows)):
                partial.of_b[strip] = self.b_scales[first + strip, 0]


def _load_rows(
    source: T.GlobalTensor, corner: tuple[T.Int, T.Int, T.Int], target: T.SharedTile, place: T.Int, count: int
) -> None:
    """One row to a lane at a time, so that scales that lie column by column come in whole lines."""
    matrix, row, block = corner
    for first in range(0, count, LOADERS):
        top, start, rows = row + first, place * count + first, min(LOADERS, count - first)
        T.async_copy(source[matrix, top : top + rows, block], target[start : start + rows], commit=False)

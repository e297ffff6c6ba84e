"""The epilogue of swapped operands: bias, gated activation, a row for each token, and perhaps the cast to FP8."""

from collections.abc import Callable
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import table
from tilewright._kernels.gemm.arguments import matrices
from tilewright._kernels.gemm.config import SCALE_BLOCK, WIDTH_STEP, Config
from tilewright._kernels.gemm.scheduler import Scheduler, WorkTile
from tilewright._kernels.quantize.blockwise import FP8, alloc_tile, scale_rows

Element = Callable[[T.Int, T.Int], T.Expr]  # of a row of the weights and a token, within 64 rows of a tile


class Outputs(NamedTuple):
    """`preactivation` is the gate's matrix and that of `up`, and `bias` is `[groups, a's matrices, rows]`."""

    out: T.GlobalTensor
    out_scale: T.GlobalTensor
    preactivation: T.GlobalTensor | None
    bias: T.GlobalTensor

    @staticmethod
    def parameters(config: Config) -> "Outputs":
        shape = T.dynamic("n"), T.dynamic("features", multiple=16 // T.dtype(config.out_dtype).bytes)
        return Outputs(
            out=matrices("out", *shape, config.out_dtype),
            out_scale=table("out_scale", 2, "float32", config.out_dtype == FP8),
            preactivation=matrices("pre", *shape, config.out_dtype) if config.keeps_preactivation else None,
            bias=table("bias", 3, config.add, bool(config.add)),
        )


class TransposingEpilogue:
    """`stmatrix` transposes the results on their way into a panel, which TMA stores up to the tile's last token."""

    def __init__(self, config: Config, outputs: Outputs) -> None:
        self.config, self.outputs = config, outputs
        self.height = min(config.tiling.panel_rows, config.tiling.block_n)
        self._allocate()

    @T.macro
    def _allocate(self) -> None:
        count = self.config.tiling.consumers * self.config.tiling.out_panels
        self.panels, self.turn = T.alloc_shared((count, self.height, 64), self.config.out_dtype), T.alloc_var("int32")

    @T.macro
    def store(self, consumer: T.Int, tile: WorkTile, first_row: T.Int, acc: list[T.RegisterTile]) -> None:
        T.anew()  # the accumulators leave no room to keep the panels' addresses from tile to tile
        outputs, width = self.outputs, T.uniform(tile.column_end - tile.column)
        for top in T.static_range(0, self.config.tiling.warpgroup_m, 64):
            row = tile.row + first_row + top
            sums = [self._biased(sums, top, tile.group, matrix, row) for matrix, sums in enumerate(acc)]
            for left in T.static_range(0, self.config.tiling.block_n, self.height):
                if left < width:
                    if outputs.preactivation is not None:
                        for matrix, element in enumerate(sums):
                            self._send(consumer, tile, row, left, element, outputs.preactivation, matrix)
                    self._send(consumer, tile, row, left, self._activated(sums), outputs.out, 0)

    @T.macro
    def _biased(self, acc: T.RegisterTile, top: int, group: T.Int, matrix: int, row: T.Int) -> Element:
        if self.outputs.bias is None:
            return lambda i, j: acc[top + i, j]
        bias = T.alloc_fragment(64, "float32")
        for i in T.Parallel(64):
            bias[i] = self.outputs.bias[group, matrix, row + i]
        return lambda i, j: acc[top + i, j] + bias[i]

    def _activated(self, sums: list[Element]) -> Element:
        if (activation := self.config.activation) is None:
            return sums[0]
        return lambda i, j: activation.value(sums[0](i, j), sums[1](i, j))

    @T.macro
    def _transpose(self, tile: WorkTile, left: int, element: Element, panel: T.SharedTile, first: T.Int) -> None:
        """Into the panel's columns from `first` on. Past the tile's width, the accumulators hold nothing."""
        for step in T.static_range(0, min(self.height, self.config.tiling.block_n - left), WIDTH_STEP):
            if step == 0 or left + step < T.uniform(tile.column_end - tile.column):
                for i, j in T.Parallel(64, WIDTH_STEP):
                    panel[step + j, first + i] = element(i, left + step + j)

    @T.macro
    def _send(
        self, consumer: T.Int, tile: WorkTile, row: T.Int, left: int, element: Element, out: T.GlobalTensor, matrix: int
    ) -> None:
        depth = self.config.tiling.out_panels
        panel = T.overlay(self.panels[consumer * depth + self.turn], self.panels.shape[1:], self.panels.dtype)
        self.turn = 0 if self.turn == depth - 1 else self.turn + 1
        if T.elect():
            T.tma_store_wait(depth - 1)
        T.sync_threads()
        self._transpose(tile, left, element, panel, 0)
        T.fence_proxy_async()
        T.sync_threads()
        if T.elect():
            token = tile.column + left
            T.tma_store(panel, T.bounded(out, 1, tile.column_end)[matrix, token : token + self.height, row : row + 64])

    @T.macro
    def consumer_tail(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if T.elect():
            T.tma_store_wait(0)

    def block_tail(self, scheduler: Scheduler) -> None:
        """The consumers have stored everything."""


class QuantizingEpilogue(TransposingEpilogue):
    """A token's scale covers 128 results, which two consumers hold. They meet in a panel, as bfloat16.

    So the bits are those of `tw.quantize` on a bfloat16 result.
    """

    @T.macro
    def _allocate(self) -> None:
        self.panels = T.alloc_shared((2, self.height, SCALE_BLOCK), "bfloat16")
        self.turn, self.filled = T.alloc_var("int32"), T.alloc_named_barrier(256)

    @T.macro
    def _send(
        self, consumer: T.Int, tile: WorkTile, row: T.Int, left: int, element: Element, out: T.GlobalTensor, matrix: int
    ) -> None:
        """With two panels in turn, one barrier shows both that this one is full and that the other has been read."""
        self.turn ^= 1
        panel = T.overlay(self.panels[self.turn], self.panels.shape[1:], "bfloat16")
        self._transpose(tile, left, element, panel, consumer * 64)
        T.sync_threads(self.filled)
        block = T.assume_within(tile.row, 0) // SCALE_BLOCK
        out, scales = T.bounded(out, 1, tile.column_end), T.bounded(self.outputs.out_scale, 0, tile.column_end)
        for part in T.serial(consumer, self.height // WIDTH_STEP, 2, unroll=False):
            top = T.assume_within(part, 0, self.height // WIDTH_STEP - 1) * WIDTH_STEP
            token = tile.column + left + top
            if token < tile.column_end:
                values = alloc_tile(WIDTH_STEP)
                T.copy(panel[top : top + WIDTH_STEP, :], values)
                row_scales = scale_rows(values)
                for i in T.Parallel(WIDTH_STEP):
                    scales[token + i, block] = row_scales[i]
                for i, j in T.Parallel(*values.shape):
                    out[0, token + i, block * SCALE_BLOCK + j] = values[i, j]

    def consumer_tail(self) -> None:
        """Nothing is in flight."""


def make_epilogue(config: Config, outputs: Outputs) -> TransposingEpilogue:
    return (QuantizingEpilogue if config.out_dtype == FP8 else TransposingEpilogue)(config, outputs)

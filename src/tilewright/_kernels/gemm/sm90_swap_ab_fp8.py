"""Swapped operands in FP8: each token has a scale for every 128 of k, and the weights one for each block of 128 by 128.

Promotion is that of `sm90_fp8.py`, and gives its bits.
"""

from itertools import product
from typing import Any

import tilewright.language as T
from tilewright._kernels.common.integers import natural
from tilewright._kernels.common.pipeline import PipelineState, Slot
from tilewright._kernels.gemm import gather, roles, sm90_swap_ab
from tilewright._kernels.gemm.config import SCALE_BLOCK, Config
from tilewright._kernels.gemm.scales import ScaleArguments
from tilewright._kernels.gemm.scheduler import WorkTile
from tilewright._kernels.gemm.sm90_swap_ab import Arguments, Sums
from tilewright._kernels.gemm.transposing_epilogue import Outputs, make_epilogue

_PARTIAL_COLUMNS = 128  # that a consumer's partial accumulators may have together


def swapped_fp8_gemm(config: Config) -> T.Program:
    """With an activation, `a_scale` has the gate's blocks of rows and then those of `up`."""

    @T.prim_func
    def program(
        arguments: Arguments.of(config), outputs: Outputs.of(config), scales: ScaleArguments.annotations()
    ) -> None:
        with T.ClusterKernel(arguments.blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            scheduler = arguments.scheduler(config)
            roles.run(config, scheduler, MainLoop(config, arguments, scales), make_epilogue(config, outputs))

    program.name = sm90_swap_ab.kernel_name(config)
    return program


class MainLoop(sm90_swap_ab.MainLoop):
    """A stage is one run of k. A tile's rows lie in one or two blocks of the weights' scales."""

    @T.macro
    def __init__(self, config: Config, arguments: Arguments, scales: ScaleArguments) -> None:
        sm90_swap_ab.MainLoop.__init__(self, config, arguments)
        self.scales, self.a_blocks = scales, config.a_matrices * T.ceildiv(config.tiling.block_m, SCALE_BLOCK)
        self.a_scales = T.alloc_shared((config.stages * self.a_blocks, 1), "float32", swizzle=0)
        self.b_scales = T.alloc_shared((config.stages * config.tiling.block_n, 1), "float32", swizzle=0)

    def _arrivals(self) -> tuple[int, int]:
        return 4 * self.tiling.consumers, 1 + gather.LOADERS

    def release(self, stage: T.Int) -> None:
        self.pipeline.release_by_warp(stage)

    @T.macro
    def _rows_of_scales(self, tile: WorkTile) -> tuple[T.RegisterTile, T.RegisterTile]:
        of_a, of_b = T.alloc_fragment(self.a_blocks, "int32"), T.alloc_fragment(self.tiling.block_n, "int32")
        apart = self.scales.a_scale.shape[1] // 2 if self.config.activation else 1
        for i in T.Parallel(self.a_blocks):
            of_a[i] = natural(tile.row) // SCALE_BLOCK + i * apart
        for j in T.Parallel(self.tiling.block_n):
            place = tile.column + j
            of_b[j] = (
                (self.arguments.listed[place] if self.config.gathers else place) if place < tile.column_end else -1
            )
        return of_a, of_b

    @T.macro
    def _load_scales(self, tile: WorkTile, rows: Any, block: T.Int, slot: Slot) -> None:
        for tensor, matrix, listed, staged in zip(
            self.scales, (tile.group, 0), rows, (self.a_scales, self.b_scales), strict=True
        ):
            count, source = listed.shape[0], T.gather(tensor[matrix, :, block : block + 1], listed)
            T.async_copy(source, staged[slot.stage * count : (slot.stage + 1) * count, :], commit=False)

    @T.macro
    def _accumulate(
        self, state: PipelineState, iterations: T.Int, consumer: T.Int, first_row: T.Int, acc: Sums
    ) -> None:
        """Narrow products start together, so that a stage waits for their latency once."""
        width, tops = acc.width, T.static_range(0, self.tiling.warpgroup_m, 64)
        corners = list(product(T.static_range(len(acc.accs)), tops))
        at_once = len(corners) if len(corners) * width <= _PARTIAL_COLUMNS else 1
        partials = [T.alloc_fragment((64, width), "float32") for _ in T.static_range(at_once)]
        for sums in acc.accs:
            T.clear(sums[:, :width])
        for _ in T.serial(iterations, unroll=False):
            stage = state.consumer_wait()
            for first in T.static_range(0, len(corners), at_once):
                turn = list(zip(corners[first:], partials, strict=False))
                for (matrix, top), partial in turn:
                    a = self.weights[matrix][0].part(stage, first_row + top, 64)
                    T.wgmma_gemm(a, self.b.part(stage, 0, width), partial, transpose_B=True, clear_accum=True)
                scales = [self._scales(stage, matrix, first_row, width) for (matrix, _), _ in turn]
                T.wait_wgmma(0)
                if first + at_once == len(corners):
                    self.release(stage)
                for ((matrix, top), partial), scale in zip(turn, scales, strict=True):
                    sums = acc.accs[matrix]
                    for i, j in T.Parallel(64, width):
                        sums[top + i, j] = T.fma(partial[i, j], scale[j], sums[top + i, j])

    @T.macro
    def _scales(self, stage: T.Int, matrix: int, first_row: T.Int, width: int) -> T.RegisterTile:
        """Each token's times the weights'. They are worked out while the tensor cores sum."""
        scales, of_b = T.alloc_fragment(width, "float32"), T.view(self.b_scales, (self.b_scales.shape[0],))
        of_a = self.a_scales[stage * self.a_blocks + matrix + first_row // SCALE_BLOCK, 0]
        for j in T.Parallel(width):
            scales[j] = T.rounded_mul(of_b[stage * self.tiling.block_n + j], of_a)
        return scales

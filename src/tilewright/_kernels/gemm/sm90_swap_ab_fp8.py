"""Swapped operands in FP8: each token has a scale for every 128 of k, and the weights one for each block of 128 by 128.

Promotion is that of `sm90_fp8.py`, and gives its bits.
"""

import tilewright.language as T
from tilewright._kernels.common.integers import natural
from tilewright._kernels.common.pipeline import PipelineState, Slot
from tilewright._kernels.gemm import gather, roles, sm90_swap_ab
from tilewright._kernels.gemm.config import SCALE_BLOCK, Config
from tilewright._kernels.gemm.scales import ScaleArguments
from tilewright._kernels.gemm.scheduler import WorkTile
from tilewright._kernels.gemm.sm90_swap_ab import Arguments, Sums
from tilewright._kernels.gemm.transposing_epilogue import Outputs, make_epilogue

_NARROW = 48  # up to this width, a stage takes less time to promote than to wait for


def swapped_fp8_gemm(config: Config) -> T.Program:
    """With an activation, `a_scale` has the gate's blocks of rows and then those of `up`."""

    @T.prim_func
    def program(
        arguments: Arguments.parameters(config),
        outputs: Outputs.parameters(config),
        scales: ScaleArguments.parameters(),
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
    def _load_scales(self, tile: WorkTile, rows: tuple[T.RegisterTile, ...], block: T.Int, slot: Slot) -> None:
        for tensor, matrix, listed, staged in zip(
            self.scales, (tile.group, 0), rows, (self.a_scales, self.b_scales), strict=True
        ):
            count, source = listed.shape[0], T.gather(tensor[matrix, :, block : block + 1], listed)
            T.async_copy(source, staged[slot.stage * count : (slot.stage + 1) * count, :], commit=False)

    @T.macro
    def _accumulate(
        self,
        state: PipelineState,
        iterations: T.Int,
        consumer: T.Int,
        first_row: T.Int,
        acc: Sums,
        clears: T.Bool = True,
    ) -> None:
        """A consumer's 128 rows are two halves: the gate's and those of `up`, or the upper and the lower."""
        width, tops = acc.width, T.static_range(0, self.tiling.warpgroup_m, 64)
        halves = [
            _Half(self, matrix, first_row, sums, top, width) for matrix, sums in enumerate(acc.accs) for top in tops
        ]
        if clears:
            for sums in acc.accs:
                T.clear(sums[:, :width])
        if width <= _NARROW:
            self._together(state, iterations, halves)
        else:
            self._in_turn(state, iterations, halves)

    @T.macro
    def _together(self, state: PipelineState, iterations: T.Int, halves: list["_Half"]) -> None:
        for _ in T.serial(iterations, unroll=False):
            stage = state.consumer_wait()
            for half in halves:
                half.multiply(stage)
            scales = [half.scales(stage) for half in halves]
            T.wait_wgmma(0)
            self.release(stage)
            for half, held in zip(halves, scales, strict=True):
                half.promote(held)

    @T.macro
    def _in_turn(self, state: PipelineState, iterations: T.Int, halves: list["_Half"]) -> None:
        """The registers hold one partial accumulator. With two, a tile is narrower, and on an H200 8% slower."""
        for _ in T.serial(iterations, unroll=False):
            stage = state.consumer_wait()
            for half in halves:
                scales = half.scales(stage)
                half.multiply(stage)
                T.wait_wgmma(0)
                if half is halves[-1]:
                    self.release(stage)
                half.promote(scales)


class _Half:
    """64 rows of a consumer's sums, from `top` on, and their partial accumulator."""

    def __init__(
        self, loop: MainLoop, matrix: int, first_row: T.Int, sums: T.RegisterTile, top: int, width: int
    ) -> None:
        self.loop, self.matrix, self.first_row = loop, matrix, first_row
        self.sums, self.top, self.width = sums, top, width
        self.partial = T.alloc_fragment((64, width), "float32")

    def multiply(self, stage: T.Int) -> None:
        a = self.loop.weights[self.matrix][0].part(stage, self.first_row + self.top, 64)
        T.wgmma_gemm(a, self.loop.b.part(stage, 0, self.width), self.partial, transpose_B=True, clear_accum=True)

    @T.macro
    def scales(self, stage: T.Int) -> T.RegisterTile:
        """Each token's times the weights'."""
        loop, scales = self.loop, T.alloc_fragment(self.width, "float32")
        of_a = loop.a_scales[stage * loop.a_blocks + self.matrix + self.first_row // SCALE_BLOCK, 0]
        of_b = T.view(loop.b_scales, (loop.b_scales.shape[0],))
        for j in T.Parallel(scales.shape[0]):
            scales[j] = T.rounded_mul(of_b[stage * loop.tiling.block_n + j], of_a)
        return scales

    @T.macro
    def promote(self, scales: T.RegisterTile) -> None:
        sums, top = self.sums, self.top
        for i, j in T.Parallel(64, scales.shape[0]):
            sums[top + i, j] = T.fma(self.partial[i, j], scales[j], sums[top + i, j])

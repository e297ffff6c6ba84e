"""The gated product of many FP8 rows. A tile is 128 of the gate's columns beside the same 128 of `up`.

Unlike swapped operands, such a tile is wide enough to hide promotion, and a warp holds all the results that share a
token's scale. The bits are those of `sm90_swap_ab_fp8.py`.
"""

import tilewright.language as T
from tilewright._kernels.common.epilogue import Epilogue
from tilewright._kernels.common.integers import natural
from tilewright._kernels.common.parameters import table
from tilewright._kernels.common.pipeline import Slot
from tilewright._kernels.gemm import roles, sm90_fp8
from tilewright._kernels.gemm.arguments import Arguments
from tilewright._kernels.gemm.config import SCALE_BLOCK, Config
from tilewright._kernels.gemm.operand import BOTH_BLOCKS, Operand
from tilewright._kernels.gemm.scales import ScaleArguments
from tilewright._kernels.gemm.scheduler import Scheduler, WorkTile
from tilewright._kernels.quantize.blockwise import FP8, scale_rows

BLOCK_N = 2 * SCALE_BLOCK


def gated_fp8_gemm(config: Config) -> T.Program:
    """`b` and its scales have the gate's rows and then those of `up`. `out_scale` is `[blocks of features, rows]`."""

    @T.prim_func
    def program(
        arguments: Arguments.parameters(config),
        scales: ScaleArguments.parameters(),
        out_scale: table("out_scale", 2, "float32", config.out_dtype == FP8),
    ) -> None:
        with T.ClusterKernel(arguments.blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            scheduler, loop = arguments.scheduler(config), MainLoop(config, arguments, scales)
            roles.run(config, scheduler, loop, GatedEpilogue(config, arguments.out, out_scale))

    program.name = "fp8_gated_wide_gemm"
    return program


class GateAndUp(Operand):
    @T.macro
    def load(
        self,
        tensor: T.GlobalTensor,
        matrix: T.Int,
        first: T.Int,
        k: T.Int,
        slot: Slot,
        agree: T.Bool = True,
        gap: T.Int = 0,
    ) -> None:
        """Under multicast one block loads the gate's half, and the other that of `up`."""
        for half in [T.block_rank_in_cluster()] if self.multicast else T.static_range(2):
            row = natural(first) // 2 + half * (tensor.shape[1] // 2)
            target = self.part(slot.stage, half * SCALE_BLOCK, SCALE_BLOCK)
            self._load(tensor, matrix, (row, k), target, slot, BOTH_BLOCKS if self.multicast else None)


class MainLoop(sm90_fp8.ReadAheadLoop):
    operand_b = GateAndUp

    def _block_of_strip(self, tile: WorkTile, strip: T.Int) -> T.Int:
        return natural(tile.column) // BLOCK_N + strip * (self.scales.tensors.b_scale.shape[1] // 2)


class GatedEpilogue:
    def __init__(self, config: Config, out: T.GlobalTensor, out_scale: T.GlobalTensor | None) -> None:
        assert config.activation
        self.activation, self.out, self.out_scale = config.activation, out, out_scale
        self.staging = Epilogue(config.tiling.consumers, config.tiling.out_panels, config.out_dtype)

    @T.macro
    def store(self, consumer: T.Int, tile: WorkTile, first_row: T.Int, acc: T.RegisterTile) -> None:
        T.anew()
        row, block, shape = tile.row + first_row, natural(tile.column) // BLOCK_N, (64, SCALE_BLOCK)
        values = T.alloc_fragment(shape, "float32", layout=T.wgmma_layout(shape))
        for i, j in T.Parallel(*shape):
            values[i, j] = self.activation.value(acc[i, j], acc[i, SCALE_BLOCK + j])
        if self.out_scale is not None:
            for i, j in T.Parallel(*shape):  # the bits are those of `tw.quantize` on a bfloat16 result
                values[i, j] = T.float32(T.bfloat16(values[i, j]))
            scales, stored = scale_rows(values), T.bounded(self.out_scale, 1, tile.row_end)
            for i in T.Parallel(64):
                stored[block, row + i] = scales[i]
        out, left = T.bounded(self.out, 1, tile.row_end), block * SCALE_BLOCK
        self.staging.store(consumer, values, out[0, row : row + 64, left : left + SCALE_BLOCK])

    def consumer_tail(self) -> None:
        self.staging.finish()

    def block_tail(self, scheduler: Scheduler) -> None:
        """The consumers have stored everything."""

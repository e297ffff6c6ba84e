"""Groups along k, where a table lists one operand's rows: the gradients of experts' weights."""

import tilewright.language as T
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.gemm import gather, roles, sm90
from tilewright._kernels.gemm.arguments import Arguments, matrices
from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.epilogue import make_epilogue
from tilewright._kernels.gemm.scheduler import KGrouped, Problem, WorkTile

# Loads return in order, so a stage's row numbers arrive only after all copies that were started before their load.
_LOOKAHEAD = 2


def gathering_gemm(config: Config) -> T.Program:
    assert config.body_n == config.tiling.block_n, "a gathered tile has no tail: its width must be whole lines"
    width = T.dynamic("m" if config.gathers == "a" else "n", multiple=8)
    gathered = {config.gathers: matrices(config.gathers, T.dynamic("tokens"), width, config.dtype)}

    @T.prim_func
    def program(arguments: Arguments.parameters(config)._replace(**gathered), listed: gather.row_list()) -> None:
        with T.ClusterKernel(arguments.blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            m, n, k = arguments.a.shape[2], arguments.b.shape[2], listed.shape[0]
            scheduler = KGrouped(config, Problem(m, n, k, arguments.groups, 1, 1, 1, arguments.raster_m))
            roles.run(
                config, scheduler, MainLoop(config, arguments, listed), make_epilogue(config, arguments.out, None)
            )

    program.name = {"bfloat16": "bf16_gather_gemm", "float16": "fp16_gather_gemm"}[config.dtype]
    return program


class MainLoop(sm90.MainLoop):
    """Each stage has other rows. Their numbers are read some stages ahead, into sets of registers that take turns."""

    @T.macro
    def __init__(self, config: Config, arguments: Arguments, listed: T.GlobalTensor) -> None:
        sm90.MainLoop.__init__(self, config, arguments)
        self.listed = listed

    def _arrivals(self) -> tuple[int, int]:
        return super()._arrivals()[0], 1 + gather.LOADERS

    @T.macro
    def load(self, state: PipelineState, tile: WorkTile) -> None:
        sides = [(self.a, self.tensors[0], tile.row), (self.b, self.tensors[1], tile.column)]
        (gathered, source, left), (boxed, tensor, first) = sides if self.config.gathers == "a" else sides[::-1]
        block_k = self.tiling.block_k
        rows = [gather.GatheredRows(source, block_k) for _ in T.static_range(_LOOKAHEAD + 1)]
        for ahead in T.static_range(_LOOKAHEAD):
            rows[ahead].read(self.listed, tile.k_begin + ahead * block_k, tile.k_end)
        iterations = self.iterations(tile.k_begin, tile.k_end)
        for first_iteration in T.serial(0, iterations, len(rows), unroll=False):
            for turn in T.static_range(len(rows)):
                k = tile.k_begin + (first_iteration + turn) * block_k
                if first_iteration + turn < iterations:
                    rows[turn - 1].read(self.listed, k + _LOOKAHEAD * block_k, tile.k_end)
                    with gather.filling(state) as slot:
                        rows[turn].copy(left, gathered.tiles, slot.stage, block_k)
                        if T.thread_in_role() < 32 and T.elect_lane():
                            T.mbarrier_arrive_expect_tx(slot.full, boxed.stage_bytes)
                            boxed.load(T.bounded(tensor, 1, tile.k_end), 0, first, k, slot)
                        T.sync_warp()

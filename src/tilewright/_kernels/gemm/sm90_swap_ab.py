"""`x @ weights.T` with the operands swapped: the weights' rows are a tile's rows, and the tokens are its columns.

A `wgmma` has 64 rows but any width, so a tile can be just as wide as its tokens, be they 3 or 180. That suits experts,
whose tokens are few and of no round number. A gate's row and its row of `up` meet in one thread, which applies the
activation to them. Each element is the same chain of steps as in `sm90.py`, whatever the tile's width.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import BOOL, INT
from tilewright._kernels.common.pipeline import PingPong, Pipeline, PipelineState, Slot
from tilewright._kernels.gemm import gather, roles, sm90
from tilewright._kernels.gemm.arguments import matrices
from tilewright._kernels.gemm.config import WIDTH_STEP, Config
from tilewright._kernels.gemm.operand import Operand
from tilewright._kernels.gemm.scheduler import TILE_FIELDS, EvenWidths, NGrouped, Problem, WorkTile
from tilewright._kernels.gemm.transposing_epilogue import Outputs, make_epilogue

_KEPT_ADDRESSES = 6  # the producer's registers hold so many copies' addresses from stage to stage


class Arguments(NamedTuple):
    """With an activation, `a` is the gate's matrices. `listed` names the row of `b` that each column of a tile is."""

    a: T.GlobalTensor
    a_up: Any
    b: T.GlobalTensor
    listed: Any
    tiles: Any
    blocks: T.Expr = INT
    raster_n: T.Expr = INT
    evict_a_first: T.Expr = BOOL

    @staticmethod
    def parameters(config: Config) -> "Arguments":
        m, k = T.dynamic("m"), T.dynamic("k", multiple=16 // config.operand_bytes)
        shape = (m, k) if config.a_k_major else (k, m)
        return Arguments(
            a=matrices("a", *shape, config.dtype),
            a_up=matrices("a_up", *shape, config.dtype) if config.activation else None,
            b=matrices("b", T.dynamic("b_rows"), k, config.dtype),
            listed=gather.row_list() if config.gathers else None,
            tiles=None if config.grouping.is_dense else T.Tensor((T.dynamic("tile_count"), TILE_FIELDS), "int32"),
        )

    def scheduler(self, config: Config) -> EvenWidths:
        (_, n, k), m = self.b.shape, self.a.shape[1 if config.a_k_major else 2]
        problem = Problem(m, n, k, self.tiles, 1, 1, 1, self.raster_n)
        return (EvenWidths if config.grouping.is_dense else NGrouped)(config, problem)


def swapped_gemm(config: Config) -> T.Program:
    @T.prim_func
    def program(arguments: Arguments.parameters(config), outputs: Outputs.parameters(config)) -> None:
        with T.ClusterKernel(arguments.blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            scheduler = arguments.scheduler(config)
            roles.run(config, scheduler, MainLoop(config, arguments), make_epilogue(config, outputs))

    program.name = kernel_name(config)
    return program


def kernel_name(config: Config) -> str:
    dtype = {"bfloat16": "bf16", "float16": "fp16"}.get(config.dtype, "fp8")
    return f"{dtype}_{'gated' if config.activation else 'swap_ab'}_gemm"


class Sums(NamedTuple):
    """An accumulator for each of a's matrices, of which the first `width` columns count."""

    accs: list[T.RegisterTile]
    width: int


class MainLoop(sm90.MainLoop):
    """The consumers have a loop for each width."""

    @T.macro
    def __init__(self, config: Config, arguments: Arguments) -> None:
        tiling, stages, dtype = config.tiling, config.stages, config.dtype
        self.config, self.tiling, self.arguments = config, tiling, arguments
        tile = stages, tiling.block_m, tiling.block_k, tiling.multicast == "a", arguments.evict_a_first
        self.a = Operand(dtype, config.a_k_major, *tile)
        self.weights = [(self.a, arguments.a)]
        if config.activation:
            self.a_up = Operand(dtype, config.a_k_major, *tile)
            self.weights.append((self.a_up, arguments.a_up))
        self.b = Operand(dtype, True, stages, tiling.block_n, tiling.block_k, tiling.multicast == "b", False)
        self.pipeline = Pipeline(stages, *self._arrivals(), cluster=config.cluster)
        self.ping_pong = PingPong(tiling.consumers if tiling.ping_pong else 1)

    def _arrivals(self) -> tuple[int, int]:
        return super()._arrivals()[0], 1 + (gather.LOADERS if self.config.has_many_loaders else 0)

    @T.macro
    def load(self, state: PipelineState, tile: WorkTile) -> None:
        config, block_k = self.config, self.tiling.block_k
        if not config.has_many_loaders:
            for k in T.serial(0, tile.k_end, block_k, unroll=False):
                self._load_boxes(tile, k, state.producer_acquire())
            return
        rows, scaled_rows = gather.GatheredRows(self.arguments.b, self.tiling.block_n), self._rows_of_scales(tile)
        if config.gathers:
            rows.read(self.arguments.listed, tile.column, tile.column_end)
        for iteration in T.serial(self.iterations(0, tile.k_end), unroll=False):
            if len(rows.parts) > _KEPT_ADDRESSES:
                T.anew()
            with gather.filling(state) as slot:
                if T.thread_in_role() >= 96 and T.elect_lane():  # the other warps may have scales to copy
                    self._load_boxes(tile, iteration * block_k, slot)
                T.sync_warp()
                if config.gathers:
                    count = tile.column_end - tile.column
                    rows.copy(iteration * block_k, self.b.tiles, slot.stage, T.max(count, 1))
                self._load_scales(tile, scaled_rows, iteration, slot)

    @T.macro
    def _load_boxes(self, tile: WorkTile, k: T.Int, slot: Slot) -> None:
        """All that comes by TMA."""
        b_bytes = 0 if self.config.gathers else self.b.stage_bytes
        T.mbarrier_arrive_expect_tx(slot.full, len(self.weights) * self.a.stage_bytes + b_bytes)
        for operand, tensor in self.weights:
            operand.load(tensor, tile.group, tile.row, k, slot)
        if not self.config.gathers:
            self.b.load(T.bounded(self.arguments.b, 1, tile.column_end), 0, tile.column, k, slot)

    def _rows_of_scales(self, tile: WorkTile) -> Any:
        """16-bit operands have none."""

    def _load_scales(self, tile: WorkTile, rows: Any, block: T.Int, slot: Slot) -> None:
        """16-bit operands have none."""

    @T.macro
    def mma(self, state: PipelineState, tile: WorkTile, consumer: T.Int, first_row: T.Int) -> list[T.RegisterTile]:
        shape = self.tiling.warpgroup_m, self.tiling.block_n
        accs = [T.alloc_fragment(shape, "float32", layout=T.wgmma_layout(shape)) for _ in self.weights]
        widths = list(T.static_range(WIDTH_STEP, shape[1] + 1, WIDTH_STEP))
        for width in _narrowest(widths, T.uniform(tile.column_end - tile.column)):
            self._accumulate(state, self.iterations(0, tile.k_end), consumer, first_row, Sums(accs, width))
        return accs

    def _start_products(self, stage: T.Int, first_row: T.Int, acc: Sums, clears: T.Bool) -> int:
        b = self.b.part(stage, 0, acc.width)
        for (operand, _), sums in zip(self.weights, acc.accs, strict=True):
            a = operand.part(stage, first_row, self.tiling.warpgroup_m)
            T.wgmma_gemm(a, b, sums[:, : acc.width], not self.config.a_k_major, True, clear_accum=clears)
        return len(self.weights)


@T.macro
def _narrowest(widths: list[int], needed: T.Int) -> Iterator[int]:
    """A binary search at run time, which gives the first of the widths that is enough as a build-time value."""
    half = len(widths) // 2
    if not half:
        yield widths[0]
    elif needed <= widths[half - 1]:
        yield from _narrowest(widths[:half], needed)
    else:
        yield from _narrowest(widths[half:], needed)

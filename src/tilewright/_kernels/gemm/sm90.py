"""GEMM on 16-bit operands for Hopper.

Every element is the same chain of `wgmma` steps whatever the tiling, so a row's bits never depend on m.
"""

from typing import Any

import tilewright.language as T
from tilewright._kernels.common.pipeline import PingPong, Pipeline, PipelineState
from tilewright._kernels.gemm import roles
from tilewright._kernels.gemm.config import SPLIT_K_UNIT, Config
from tilewright._kernels.gemm.epilogue import adding, make_epilogue
from tilewright._kernels.gemm.operand import Operand
from tilewright._kernels.gemm.scheduler import SCHEDULERS, Problem, WorkTile


def _matrices(name: str, rows: T.Int, columns: T.Int, dtype: str) -> Any:
    """The annotation of a stack of row-major matrices that TMA can address."""
    strides = T.dynamic(f"{name}_matrix, {name}_pitch", "int64", multiple=16 // T.dtype(dtype).bytes)
    return T.StridedTensor((T.dynamic(f"{name}_count"), rows, columns), (*strides, 1), dtype)


def _addend(config: Config, m: T.Int) -> Any:
    """The annotation of the tensor to add, which may broadcast."""
    pair = 2 if config.add_in_pairs else 1
    matrix, pitch, step = T.dynamic("add_matrix, add_pitch, add_step", "int64", multiple=pair)
    shape = T.dynamic("out_count"), m, T.dynamic("add_columns", multiple=pair)
    dtype = config.out_dtype if config.add == "out" else config.add
    return T.StridedTensor(
        shape, (matrix, pitch, 1 if config.add_in_pairs else step), dtype, aligned=config.add_in_pairs
    )


def gemm(config: Config) -> T.Program:
    m, n, k = T.dynamic("m, n, k")
    addend = _addend(config, m) if config.loads_addend else None
    table = None if config.grouping.is_dense else T.Tensor(T.dynamic("groups"), "int32", aligned=False)

    @T.prim_func
    def program(
        a: _matrices("a", *((m, k) if config.a_k_major else (k, m)), config.dtype),
        b: _matrices("b", *((n, k) if config.b_k_major else (k, n)), config.dtype),
        out: _matrices("out", m, T.dynamic("padded_n"), config.out_dtype),
        add: addend,
        groups: table,
        alignment: T.int32,
        blocks: T.int32,
        raster_m: T.int32,
        evict_a_first: T.bool,
        evict_b_first: T.bool,
    ) -> None:
        with T.ClusterKernel(blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            scheduler = SCHEDULERS[config.grouping](config, Problem(m, n, k, groups, alignment, b.shape[0], raster_m))
            loop = MainLoop(config, a, b, evict_a_first, evict_b_first)
            epilogue = make_epilogue(config, out, None if add is None else adding(add))
            roles.run(config, scheduler, loop, epilogue)

    program.name = {"bfloat16": "bf16_gemm", "float16": "fp16_gemm"}[config.dtype]
    return program


class MainLoop:
    """TMA loads both operands, and `wgmma` sums them straight into the accumulator."""

    @T.macro
    def __init__(
        self, config: Config, a: T.GlobalTensor, b: T.GlobalTensor, evict_a_first: T.Bool, evict_b_first: T.Bool
    ) -> None:
        tiling, stages, dtype = config.tiling, config.stages, config.dtype
        self.config, self.tiling, self.tensors = config, tiling, (a, b)
        block_k, multicast = tiling.block_k, tiling.multicast
        self.a = Operand(dtype, config.a_k_major, stages, tiling.loaded_m, block_k, multicast == "a", evict_a_first)
        self.b = Operand(dtype, config.b_k_major, stages, config.loaded_n, block_k, multicast == "b", evict_b_first)
        readers = 1 if tiling.ping_pong else tiling.consumers
        self.pipeline = Pipeline(stages, readers, cluster=2 if multicast else 1)
        self.ping_pong = PingPong(tiling.consumers if tiling.ping_pong else 1)

    def iterations(self, k_begin: T.Int, k_end: T.Int) -> T.Int:
        """An empty range takes one too, on zeros from past the operands' ends."""
        return T.max(T.ceildiv(k_end - k_begin, self.tiling.block_k), 1)

    @T.macro
    def load(self, state: PipelineState, tile: WorkTile) -> None:
        grouping, (a, b) = self.config.grouping, self.tensors
        if grouping.axis == "k":
            a, b = T.bounded(a, 1, tile.k_end), T.bounded(b, 1, tile.k_end)
        elif grouping.is_ragged:  # rows past the end would only cost bandwidth
            a = T.bounded(a, 1, tile.row_end if tile.k_end > 0 else 0)
        k_begin, k_end = self._own_k(tile)
        a_matrix = tile.group if grouping.is_masked else 0
        b_matrix = tile.group if grouping.b_per_group else 0
        needed, whole = T.ceildiv(T.max(tile.row_end - tile.row, 0), self.a.box), self.a.boxes
        boxes = needed if needed <= whole // 2 else whole  # more would take longer to issue than the zeros to fill
        for iteration in T.serial(self.iterations(k_begin, k_end), unroll=False):
            k = k_begin + iteration * self.tiling.block_k
            slot = state.producer_acquire(self.a.stage_bytes // whole * boxes + self.b.stage_bytes)
            self.b.load(b, b_matrix, tile.column, k, slot, tile.shares_b)
            if boxes == whole:
                self.a.load(a, a_matrix, tile.row, k, slot)
            elif whole > 1:
                self.a.load_boxes(a, a_matrix, tile.row, k, slot, boxes)

    @T.macro
    def mma(self, state: PipelineState, tile: WorkTile, consumer: T.Int, first_row: T.Int) -> T.RegisterTile:
        shape = self.tiling.warpgroup_m, self.tiling.block_n
        acc = T.alloc_fragment(shape, "float32")
        if self.config.serial_k_splits == 1:
            self.ping_pong.wait(consumer)
            self._accumulate(state, self.iterations(*self._own_k(tile)), consumer, first_row, acc)
            return acc
        total = T.alloc_fragment(shape, "float32")
        T.fill(total, -0.0)  # adding to this changes no bit
        for split in T.serial(self.config.k_splits, unroll=False):
            self._accumulate(state, self.iterations(*self._split(tile, split)), consumer, first_row, acc)
            for i, j in T.Parallel(*shape):
                total[i, j] += acc[i, j]
        return total

    @T.macro
    def _accumulate(
        self, state: PipelineState, iterations: T.Int, consumer: T.Int, first_row: T.Int, acc: T.RegisterTile
    ) -> None:
        config, tiling = self.config, self.tiling
        previous = T.alloc_var("int32")
        for iteration in T.serial(iterations, unroll=False):
            stage = state.consumer_wait()
            a = self.a.part(stage, first_row, min(tiling.warpgroup_m, tiling.loaded_m))
            b = self.b.part(stage, 0, tiling.block_n)
            T.wgmma_gemm(a, b, acc, not config.a_k_major, config.b_k_major, clear_accum=iteration == 0)
            T.wait_wgmma(1)
            if iteration > 0:
                self.pipeline.consumer_release(previous)
            previous = stage
        self.ping_pong.pass_on(consumer)
        T.wait_wgmma(0)
        self.pipeline.consumer_release(previous)

    @T.macro
    def _split(self, tile: WorkTile, number: T.Int) -> tuple[T.Int, T.Int]:
        """Where one split of k begins and ends."""
        size = T.ceildiv(tile.k_end, SPLIT_K_UNIT * self.config.k_splits) * SPLIT_K_UNIT
        return number * size, T.min((number + 1) * size, tile.k_end)

    def _own_k(self, tile: WorkTile) -> tuple[T.Int, T.Int]:
        if self.tiling.cluster_split_k:
            return self._split(tile, T.block_rank_in_cluster())
        return tile.k_begin, tile.k_end

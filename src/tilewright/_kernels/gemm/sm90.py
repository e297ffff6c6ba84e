"""GEMM on 16-bit operands for Hopper.

Every element is the same chain of `wgmma` steps whatever the tiling, so a row's bits never depend on m.
"""

from collections.abc import Iterator
from typing import Any

import tilewright.language as T
from tilewright._kernels.common.integers import positive
from tilewright._kernels.common.pipeline import PingPong, Pipeline, PipelineState
from tilewright._kernels.gemm import roles
from tilewright._kernels.gemm.arguments import Arguments
from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.epilogue import make_epilogue
from tilewright._kernels.gemm.operand import Operand
from tilewright._kernels.gemm.scheduler import Scheduler, WorkTile
from tilewright._kernels.gemm.stream_k import Handover


def gemm(config: Config) -> T.Program:
    @T.prim_func
    def program(arguments: Arguments.parameters(config)) -> None:
        with T.ClusterKernel(arguments.blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            scheduler = arguments.scheduler(config)
            loop = MainLoop(config, arguments)
            epilogue = make_epilogue(config, arguments.out, arguments.adding(config))
            roles.run(config, scheduler, loop, epilogue)

    program.name = {"bfloat16": "bf16_gemm", "float16": "fp16_gemm"}[config.dtype]
    if config.grouping.sums_batches:  # DeepGEMM's users time it by this name
        program.name = "bmn_bnk_mn_gemm_impl"
    return program


@T.macro
def _either_way(condition: T.Bool) -> Iterator[bool]:
    """A run-time branch, which gives the condition as a build-time value."""
    if condition:
        yield True
    else:
        yield False


class MainLoop:
    """TMA loads both operands, and `wgmma` sums them straight into the accumulator."""

    operand_b = Operand

    @T.macro
    def __init__(self, config: Config, arguments: Arguments) -> None:
        tiling, stages, dtype = config.tiling, config.stages, config.dtype
        self.config, self.tiling, self.tensors = config, tiling, (arguments.a, arguments.b)
        evict_a_first, evict_b_first = arguments.evict_a_first, arguments.evict_b_first
        block_k, multicast = tiling.block_k, tiling.multicast
        self.a = Operand(dtype, config.a_k_major, stages, tiling.loaded_m, block_k, multicast == "a", evict_a_first)
        self.b = self.operand_b(
            dtype, config.b_k_major, stages, tiling.block_n, block_k, multicast == "b", evict_b_first
        )
        self.pipeline = Pipeline(stages, *self._arrivals(), cluster=2 if multicast else 1)
        self.ping_pong = PingPong(tiling.consumers if tiling.ping_pong else 1)
        self.k = arguments.a.shape[2 if config.a_k_major else 1]
        if tiling.stream_k:
            self.handover = Handover(config, arguments.stream)

    def _arrivals(self) -> tuple[int, int]:
        """Those that empty a stage, and those that fill it."""
        return 1 if self.tiling.ping_pong else self.tiling.consumers, 1

    def load_beside(self, scheduler: Scheduler) -> None:
        """TMA loads everything."""

    def release(self, stage: T.Int) -> None:
        self.pipeline.consumer_release(stage)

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
        a_matrix = tile.group if grouping.a_per_group else 0
        b_matrix = tile.group if grouping.b_per_group else 0
        if grouping.is_batched:  # a stack of one matrix serves the whole batch
            a_matrix, b_matrix = T.min(a_matrix, a.shape[0] - 1), T.min(b_matrix, b.shape[0] - 1)
        whole = self.a.boxes
        boxes = T.min(T.ceildiv(T.max(tile.row_end - tile.row, 0), self.a.box), whole)
        for is_whole in _either_way(boxes == whole):  # no branch in the loop: a narrow tile waits for this thread
            for iteration in T.serial(self.iterations(k_begin, k_end), unroll=False):
                k = k_begin + iteration * self.tiling.block_k
                a_index, b_index, k = self._in_stacks(k) if grouping.sums_batches else (a_matrix, b_matrix, k)
                slot = state.producer_acquire(self.a.stage_bytes // whole * boxes + self.b.stage_bytes)
                self.b.load(b, b_index, tile.column, k, slot, tile.shares_b, tile.gap)
                if is_whole:
                    self.a.load(a, a_index, tile.row, k, slot)
                elif whole > 1:
                    self.a.load_boxes(a, a_index, tile.row, k, slot, boxes)

    def _in_stacks(self, k: T.Int) -> tuple[T.Int, T.Int, T.Int]:
        """For a k that runs through whole stacks: the matrix of a, that of b, and the k within them."""
        block_k = self.tiling.block_k
        k, padded = T.assume_within(k, 0), T.assume_within(T.ceildiv(self.k, block_k) * block_k, 1)
        return k // padded, k // padded, k % padded

    @T.macro
    def mma(self, state: PipelineState, tile: WorkTile, consumer: T.Int, first_row: T.Int) -> Any:
        shape = self.tiling.warpgroup_m, self.tiling.block_n
        acc = T.alloc_fragment(shape, "float32", layout=T.wgmma_layout(shape))
        if self.config.serial_k_splits == 1:
            if tile.resumes:
                self.handover.take(tile.row_end - tile.row, first_row, acc)
            self._accumulate(state, self.iterations(*self._own_k(tile)), consumer, first_row, acc, not tile.resumes)
            return acc
        total = T.alloc_fragment(shape, "float32", layout=T.wgmma_layout(shape))
        if tile.resumes:
            self.handover.take(tile.row_end - tile.row, first_row, total)
        else:
            T.fill(total, -0.0)  # adding to this changes no bit
        size = positive(self.config.split_size(self.k))
        end = T.ceildiv(tile.k_end, size) if tile.suspends else self.config.k_splits
        for split in T.serial(tile.k_begin // size, end, unroll=False):
            self._accumulate(state, self.iterations(*self._split(split)), consumer, first_row, acc)
            for i, j in T.Parallel(*shape):
                total[i, j] += acc[i, j]
        return total

    @T.macro
    def _accumulate(
        self,
        state: PipelineState,
        iterations: T.Int,
        consumer: T.Int,
        first_row: T.Int,
        acc: Any,
        clears: T.Bool = True,
    ) -> None:
        self.ping_pong.wait(consumer)
        # Behind a loop that could run no time at all, ptxas would serialise a `wgmma` that goes on from loaded sums.
        previous, peeled = T.alloc_var("int32"), int(self.tiling.stream_k)
        if peeled:
            previous = state.consumer_wait()
            self._start_products(previous, first_row, acc, clears)
        for iteration in T.serial(peeled, iterations, unroll=False):
            stage = state.consumer_wait()
            T.wait_wgmma(self._start_products(stage, first_row, acc, iteration == 0))
            if iteration > 0:
                self.release(previous)
            previous = stage
        self.ping_pong.pass_on(consumer)
        T.wait_wgmma(0)
        self.release(previous)

    def _start_products(self, stage: T.Int, first_row: T.Int, acc: Any, clears: T.Bool) -> int:
        """Returns how many it has started."""
        config, tiling = self.config, self.tiling
        a = self.a.part(stage, first_row, min(tiling.warpgroup_m, tiling.loaded_m))
        b = self.b.part(stage, 0, tiling.block_n)
        T.wgmma_gemm(a, b, acc, not config.a_k_major, config.b_k_major, clear_accum=clears)
        return 1

    @T.macro
    def _split(self, number: T.Int) -> tuple[T.Int, T.Int]:
        """Where one split of k begins and ends."""
        size = self.config.split_size(self.k)
        return number * size, T.min((number + 1) * size, self.k)

    def _own_k(self, tile: WorkTile) -> tuple[T.Int, T.Int]:
        if self.tiling.cluster_split_k:
            return self._split(T.block_rank_in_cluster())
        return tile.k_begin, tile.k_end

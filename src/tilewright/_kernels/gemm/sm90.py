"""The GEMM kernel: a producer fills a ring by TMA, and consumer warpgroups multiply and store.

Every element is the same chain of `wgmma` steps whatever the tiling, so a row's bits never depend on m.
"""

from typing import Any

import tilewright.language as T
from tilewright._kernels.common.epilogue import Epilogue
from tilewright._kernels.common.pipeline import Pipeline, PipelineState
from tilewright._kernels.gemm.config import SPLIT_UNIT, Config
from tilewright._kernels.gemm.operand import Operand
from tilewright._kernels.gemm.scheduler import Schedule, Tile


def _matrices(name: str, rows: Any, columns: Any, dtype: str) -> Any:
    """A stack of row-major matrices that TMA can address."""
    strides = T.dynamic(f"{name}_matrix, {name}_pitch", "int64", multiple=16 // T.dtype(dtype).bytes)
    return T.StridedTensor((T.dynamic(f"{name}_count"), rows, columns), (*strides, 1), dtype)


def _addend(config: Config, m: Any) -> Any:
    if config.add in ("", "in place"):
        return None
    pair = 2 if config.add_in_pairs else 1
    strides = T.dynamic("add_matrix, add_pitch, add_step", "int64", multiple=pair)
    shape = T.dynamic("out_count"), m, T.dynamic("add_columns", multiple=pair)
    dtype = config.out_dtype if config.add == "out" else config.add
    return T.StridedTensor(shape, (*strides[:2], 1 if pair == 2 else strides[2]), dtype, aligned=pair == 2)


def gemm(config: Config) -> Any:
    tiling, (m, n, k) = config.tiling, T.dynamic("m, n, k")
    consumers = range(1, tiling.consumers + 1)
    # Registers for the producer and for each consumer.
    budgets = {2: (24, 240) if config.accumulator_registers > 192 else (40, 232), 3: (32, 160)}.get(tiling.consumers)
    group_sizes = None if config.form == "dense" else T.Tensor(T.dynamic("groups"), "int32", aligned=False)

    @T.prim_func
    def program(
        a: _matrices("a", *((m, k) if config.a_k_major else (k, m)), config.dtype),
        b: _matrices("b", *((n, k) if config.b_k_major else (k, n)), config.dtype),
        out: _matrices("out", m, T.dynamic("padded_n"), config.out_dtype),
        add: _addend(config, m),
        groups: group_sizes,
        alignment: T.int32,
        blocks: T.int32,
        band_rows: T.int32,
        streams_a: T.bool,
        streams_b: T.bool,
    ) -> None:
        with T.ClusterKernel(blocks, cluster_dims=config.cluster, threads=128 * (1 + tiling.consumers)):
            schedule = Schedule(config, m, n, k, groups, alignment, b.shape[0], band_rows)
            loop = MainLoop(config, streams_a, streams_b)
            output: Any = (MergedOutput if tiling.spread else StagedOutput)(config, out, add)
            T.wait_for_prior_grid()
            T.allow_next_grid()

            with T.ws(0, auto_sync=False):
                if budgets and not tiling.spread:
                    T.dec_max_nreg(budgets[0])
                if T.elect():
                    cursor = PipelineState(loop.pipeline)
                    for tile in schedule.tiles():
                        loop.load(cursor, tile, a, b)
                    cursor.producer_tail()

            with T.replicated(*consumers, auto_sync=False) as consumer:
                if budgets and not tiling.spread:
                    T.inc_max_nreg(budgets[1])
                cursor = PipelineState(loop.pipeline)
                first_row = 0 if tiling.alternate else consumer * tiling.own_rows
                mine = T.alloc_var("bool", consumer == 0)
                if tiling.alternate and mine:
                    T.named_barrier_arrive(loop.turns[0])
                for tile in schedule.tiles():
                    if tiling.alternate and not mine:
                        cursor.skip(loop.steps(tile.k_begin, tile.k_end))
                    elif config.form != "dense" and not tiling.alternate and tile.row + first_row >= tile.row_end:
                        loop.sit_out(cursor, tile)
                    else:
                        output.store(consumer, tile, first_row, loop.multiply(cursor, tile, consumer, first_row))
                    mine = not mine
                output.finish()

            if tiling.spread:
                T.cluster_sync()
                for tile in schedule.tiles():
                    output.merge(tile)

    program.name = {"bfloat16": "bf16_gemm", "float16": "fp16_gemm"}[config.dtype]
    return program


class MainLoop:
    """The ring of operand tiles, with its producer's and its consumers' side."""

    @T.macro
    def __init__(self, config: Config, streams_a: Any, streams_b: Any) -> None:
        tiling, stages, dtype = config.tiling, config.stages, config.dtype
        self.config, self.tiling = config, tiling
        rows, columns, depth = tiling.loaded_rows, config.loaded_columns, tiling.depth
        self.a = Operand(dtype, config.a_k_major, stages, rows, depth, tiling.pair == "columns", streams_a)
        self.b = Operand(dtype, config.b_k_major, stages, columns, depth, tiling.pair == "rows", streams_b)
        self.pipeline = Pipeline(stages, 1 if tiling.alternate else tiling.consumers, cluster=2 if tiling.pair else 1)
        self.turns: Any = T.alloc_named_barrier(256, 2) if tiling.alternate else None

    def steps(self, begin: Any, end: Any) -> Any:
        """An empty range takes one step too, on zeros from past the operands' ends."""
        return T.max(T.ceildiv(end - begin, self.tiling.depth), 1)

    @T.macro
    def _part(self, tile: Tile, number: Any) -> tuple[Any, Any]:
        """Where one part of a split k begins and ends."""
        size = T.ceildiv(tile.k_end, SPLIT_UNIT * self.config.splits) * SPLIT_UNIT
        return number * size, T.min((number + 1) * size, tile.k_end)

    def _own_range(self, tile: Tile) -> tuple[Any, Any]:
        return self._part(tile, T.block_rank_in_cluster()) if self.tiling.spread else (tile.k_begin, tile.k_end)

    @T.macro
    def load(self, cursor: PipelineState, tile: Tile, a: Any, b: Any) -> None:
        form = self.config.form
        by_depth = form.startswith("depth")
        if by_depth:
            a, b = T.bounded(a, 1, tile.k_end), T.bounded(b, 1, tile.k_end)
        elif form in ("ends", "counts"):  # rows past the end would only cost bandwidth
            a = T.bounded(a, 1, tile.row_end if tile.k_end > 0 else 0)
        (begin, end), matrix, whole = self._own_range(tile), tile.group if form == "counts" else 0, self.a.pieces
        needed = T.ceildiv(T.max(tile.row_end - tile.row, 0), self.a.piece)
        pieces = needed if needed <= whole // 2 else whole  # more would take longer to issue than the zeros to fill
        for step in T.serial(self.steps(begin, end), unroll=False):
            k = begin + step * self.tiling.depth
            slot = cursor.producer_acquire(self.a.stage_bytes // whole * pieces + self.b.stage_bytes)
            self.b.load(b, 0 if by_depth else tile.group, tile.column, k, slot, tile.shares_b)
            if pieces == whole:
                self.a.load(a, matrix, tile.row, k, slot)
            elif whole > 1:
                self.a.load_pieces(a, matrix, tile.row, k, slot, pieces)

    @T.macro
    def sit_out(self, cursor: PipelineState, tile: Tile) -> None:
        """A consumer whose rows all lie past the group's end leaves the tensor cores to the other."""
        for _ in T.serial(self.steps(tile.k_begin, tile.k_end), unroll=False):
            stage = cursor.consumer_wait()
            T.sync_threads()  # no warp may fall a whole turn of the ring behind
            self.pipeline.consumer_release(stage)

    @T.macro
    def multiply(self, cursor: PipelineState, tile: Tile, consumer: Any, first_row: Any) -> Any:
        """This consumer's rows of the tile."""
        shape = self.tiling.own_rows, self.tiling.columns
        sums = T.alloc_fragment(shape, "float32")
        if self.config.splits == 1 or self.tiling.spread:
            if self.tiling.alternate:
                T.sync_threads(self.turns[consumer])
            self._sum(cursor, self.steps(*self._own_range(tile)), consumer, first_row, sums)
            return sums
        total = T.alloc_fragment(shape, "float32")
        T.fill(total, -0.0)  # adding to this changes no bit
        for part in T.serial(self.config.splits, unroll=False):
            self._sum(cursor, self.steps(*self._part(tile, part)), consumer, first_row, sums)
            for i, j in T.Parallel(*shape):
                total[i, j] += sums[i, j]
        return total

    @T.macro
    def _sum(self, cursor: PipelineState, steps: Any, consumer: Any, first_row: Any, sums: Any) -> None:
        config, tiling = self.config, self.tiling
        previous = T.alloc_var("int32")
        for step in T.serial(steps, unroll=False):
            stage = cursor.consumer_wait()
            a = self.a.part(stage, first_row, min(tiling.own_rows, tiling.loaded_rows))
            b = self.b.part(stage, 0, tiling.columns)
            T.wgmma_gemm(a, b, sums, not config.a_k_major, config.b_k_major, clear_accum=step == 0)
            T.wait_wgmma(1)
            if step > 0:
                self.pipeline.consumer_release(previous)
            previous = stage
        if tiling.alternate:
            T.named_barrier_arrive(self.turns[1 - consumer])
        T.wait_wgmma(0)
        self.pipeline.consumer_release(previous)


class _Output:
    def __init__(self, config: Config, out: Any, add: Any) -> None:
        self.config, self.out, self.add = config, out, add

    def matrix(self, tile: Tile) -> Any:
        return tile.group if self.config.form in ("counts", "depth_ends", "depth_sizes") else 0


class StagedOutput(_Output):
    """Whole sums leave through shared memory and TMA."""

    def __init__(self, config: Config, out: Any, add: Any) -> None:
        super().__init__(config, out, add)
        self.epilogue = Epilogue(config.tiling.consumers, config.tiling.panels, config.out_dtype)

    @T.macro
    def store(self, consumer: Any, tile: Tile, first_row: Any, sums: Any) -> None:
        (rows, columns), matrix, row = sums.shape, self.matrix(tile), tile.row + first_row
        clipped = self.config.form in ("ends", "aligned_ends", "labels", "counts")
        out = T.bounded(self.out, 1, tile.row_end) if clipped else self.out
        piece = columns if self.add is None else 64  # a whole tile of addends would not fit the registers
        for top in T.static_range(0, rows, 64):
            for left in T.static_range(0, columns, piece):
                width, y, x = min(piece, columns - left), row + top, tile.column + left
                if self.add is not None:
                    for i, j in T.Parallel(64, width):
                        sums[top + i, left + j] += self.add[matrix, y + i, x + j]
                if self.config.add == "out":  # TMA overwrites what these loads have read
                    T.fence_proxy_async(global_memory=True)
                values, target = sums[top : top + 64, left : left + width], out[matrix, y : y + 64, x : x + width]
                self.epilogue.store(consumer, values, target, self.config.add == "in place")

    def finish(self) -> None:
        self.epilogue.finish()


class MergedOutput(_Output):
    """The blocks of a cluster hold one part of k each. Each owns some columns, collects their parts, and adds them."""

    @T.macro
    def __init__(self, config: Config, out: Any, add: Any) -> None:
        _Output.__init__(self, config, out, out if config.add == "in place" else add)
        self.owners = config.tiling.columns // config.inbox[2]
        self.parts = T.alloc_shared(config.inbox, "float32")

    @T.macro
    def store(self, consumer: Any, tile: Tile, first_row: Any, sums: Any) -> None:
        rows, width = min(sums.shape[0], self.parts.shape[1]), self.parts.shape[2]
        for owner in T.static_range(self.owners):
            inbox = T.remote(self.parts, owner)[T.block_rank_in_cluster(), first_row : first_row + rows, :]
            T.copy(sums[:rows, owner * width : (owner + 1) * width], inbox)

    def finish(self) -> None:
        """Nothing is in flight."""

    @T.macro
    def merge(self, tile: Tile) -> None:
        splits, rows, width = self.parts.shape
        rank = T.block_rank_in_cluster()
        if rank < self.owners:
            for i, j in T.Parallel(rows, width):
                total = self.parts[0, i, j]
                for part in T.static_range(1, splits):
                    total += self.parts[part, i, j]
                row, column = tile.row + i, tile.column + rank * width + j
                self.out[0, row, column] = total if self.add is None else total + self.add[0, row, column]

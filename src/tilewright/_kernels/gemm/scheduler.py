"""Which tiles a block computes. Group sizes come from device memory and may be anything, so they are clamped."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.gemm import grouping
from tilewright._kernels.gemm.config import LINE_COLUMNS, WIDTH_STEP, Config
from tilewright._kernels.gemm.stream_k import Piece, RoundRobin, StreamArguments, StreamK

TILE_FIELDS = 4  # of an entry in the table of `NGrouped`


class WorkTile(NamedTuple):
    """Rows from `row` and below `row_end`, columns from `column`, summed from `k_begin` to `k_end`."""

    group: T.Int
    row: T.Int
    row_end: T.Int
    column: T.Int
    k_begin: T.Int
    k_end: T.Int
    shares_b: T.Bool = True  # with the other block of a cluster that multicasts b
    column_end: T.Int = 0  # where operands are swapped, and tiles differ in width
    resumes: T.Bool = False  # see `Piece`
    suspends: T.Bool = False
    gap: T.Int = 0  # the columns between its body and its tail; see `body_width`


@dataclass
class Problem:
    """The run-time sizes. m and k are whole axes, over all groups."""

    m: T.Int
    n: T.Int
    k: T.Int
    table: T.GlobalTensor  # None in a dense GEMM
    alignment: T.Int
    b_matrices: T.Int
    out_matrices: T.Int
    raster_m: T.Int  # the rows of a raster group, whose tiles are taken column by column


class Scheduler:
    """Persistent: the blocks, or the clusters, share out the tiles of all groups. This one has one group."""

    def __init__(self, config: Config, problem: Problem, stream: StreamArguments | None = None) -> None:
        self.config, self.problem, self.stream = config, problem, stream
        self.alignment, tiling = T.max(problem.alignment, 1), config.tiling
        self.height, self.width = tiling.block_m * tiling.cluster_m, tiling.block_n * tiling.cluster_n

    @T.macro
    def tiles(self) -> Iterator[WorkTile]:
        tiles_n, raster = T.ceildiv(self.problem.n, self.width), T.max(self.problem.raster_m // self.height, 1)
        deal, first = self._deal(), T.alloc_var("int32")
        for group in self.groups():
            tiles_m = self._tiles_m(group)
            while deal.index < first + tiles_m * tiles_n:
                piece = deal.take()
                row, column = self._corner(*_rasterize(natural(piece.tile - first), tiles_m, tiles_n, raster))
                yield from self.resolve(self._cut(self._at_column(group._replace(row=group.row + row), column), piece))
            first += tiles_m * tiles_n

    def _deal(self) -> RoundRobin:
        if self.stream is None:
            return RoundRobin(self.config)
        return StreamK(self.config, self.stream, self.problem.k, self._count_tiles)

    @T.macro
    def _count_tiles(self) -> T.Int:
        tiles_m = T.alloc_var("int32")
        for group in self.groups():
            tiles_m += self._tiles_m(group)
        return tiles_m * T.ceildiv(self.problem.n, self.width)

    def _tiles_m(self, group: WorkTile) -> T.Int:
        return T.ceildiv(natural(group.row_end - group.row), self.height)

    def _cut(self, tile: WorkTile, piece: Piece) -> WorkTile:
        if self.stream is None:
            return tile
        k_end = T.min(piece.k_end, tile.k_end)
        return tile._replace(k_begin=piece.k_begin, k_end=k_end, resumes=piece.resumes, suspends=piece.suspends)

    @T.macro
    def _at_column(self, tile: WorkTile, column: T.Int) -> WorkTile:
        """The fewest tiles whose tails fill whole lines share their columns: all bodies first, and then all tails."""
        block_n, body, n = self.config.tiling.block_n, self.config.body_n, self.problem.n
        if body == block_n:
            return tile._replace(column=column)
        tail, sharers = block_n - body, LINE_COLUMNS // math.gcd(block_n, LINE_COLUMNS)
        before = natural(column) // block_n % sharers if column < n else 0
        after = T.min(natural(T.max(n - 1 - column, 0)) // block_n, sharers - 1 - before)
        return tile._replace(column=column - before * tail, gap=after * body + before * tail)

    def _corner(self, tile_m: T.Int, tile_n: T.Int) -> tuple[T.Int, T.Int]:
        """Of this block's part of a cluster's tile."""
        tiling, rank = self.config.tiling, T.block_rank_in_cluster()
        row = tile_m * self.height + (rank * tiling.block_m if tiling.cluster_m > 1 else 0)
        return row, tile_n * self.width + (rank * tiling.block_n if tiling.cluster_n > 1 else 0)

    @T.macro
    def groups(self) -> Iterator[WorkTile]:
        """Each group, as one large tile."""
        yield WorkTile(0, 0, self.problem.m, 0, 0, self.problem.k)

    @T.macro
    def resolve(self, tile: WorkTile) -> Iterator[WorkTile]:
        """A tile of a group as it is to be computed, unless it is skipped."""
        yield tile


class Batched(Scheduler):
    """All matrices have the same tiles, so a division finds a tile's, however many there are."""

    @T.macro
    def tiles(self) -> Iterator[WorkTile]:
        problem, deal = self.problem, self._deal()
        tiles_m, tiles_n = T.ceildiv(problem.m, self.height), T.ceildiv(problem.n, self.width)
        per_matrix, raster = positive(tiles_m * tiles_n), T.max(problem.raster_m // self.height, 1)
        while deal.index < self._count_tiles():
            piece = deal.take()
            row, column = self._corner(*_rasterize(piece.tile % per_matrix, tiles_m, tiles_n, raster))
            tile = WorkTile(piece.tile // per_matrix, row, problem.m, 0, 0, problem.k)
            yield from self.resolve(self._cut(self._at_column(tile, column), piece))

    def _count_tiles(self) -> T.Int:
        problem = self.problem
        return problem.out_matrices * T.ceildiv(problem.m, self.height) * T.ceildiv(problem.n, self.width)


class BatchSums(Batched):
    """A tile's k runs through several matrices, each padded to whole stages. Those past the stacks' end are zeros."""

    @T.macro
    def resolve(self, tile: WorkTile) -> Iterator[WorkTile]:
        problem, block_k = self.problem, self.config.tiling.block_k
        share = T.ceildiv(problem.b_matrices, problem.out_matrices) * T.ceildiv(problem.k, block_k) * block_k
        yield tile._replace(k_begin=tile.group * share, k_end=(tile.group + 1) * share)


class MGrouped(Scheduler):
    """The table holds each group's last row, plus one. Rows that no group takes form a last one with nothing to sum."""

    @T.macro
    def groups(self) -> Iterator[WorkTile]:
        m, ends = self.problem.m, self.problem.table
        count, end = ends.shape[0], T.alloc_var("int32")
        for group in T.serial(count + 1, unroll=False):
            begin, given = T.assume_within(end, 0), ends[group] if group < count else m
            end = T.clamp(given, begin, m)
            yield WorkTile(group, begin, end, 0, 0, self.problem.k if group < count else 0)


class MGroupedAligned(Scheduler):
    """Each group takes the padding up to the next multiple of the alignment too."""

    @T.macro
    def groups(self) -> Iterator[WorkTile]:
        m, ends = self.problem.m, self.problem.table
        end = T.alloc_var("int32")
        for group in T.serial(ends.shape[0], unroll=False):
            begin, given = T.assume_within(end, 0), ends[group]
            end = T.min(T.ceildiv(T.clamp(given, begin, m), self.alignment) * self.alignment, m)
            yield WorkTile(group, begin, end, 0, 0, self.problem.k)


class MGroupedLabelled(Scheduler):
    """The table holds each row's group. A block of `alignment` rows belongs to its first row's, padding and all."""

    @T.macro
    def resolve(self, tile: WorkTile) -> Iterator[WorkTile]:
        """A tile of padding is skipped, unless its cluster's other block needs its half of b. Then it has no rows."""
        tiling, own = self.config.tiling, self._label(tile.row)
        other = own
        if tiling.cluster_m > 1:
            other = self._label(tile.row + tiling.block_m * (1 - 2 * T.block_rank_in_cluster()))
        is_real, other_is_real = 0 <= own < self.problem.b_matrices, 0 <= other < self.problem.b_matrices
        if is_real or other_is_real:
            agree = own == other or not (is_real and other_is_real)
            group = own if is_real else other
            yield tile._replace(group=group, row_end=self.problem.m if is_real else 0, shares_b=agree)

    def _label(self, row: T.Int) -> T.Expr:
        return self.problem.table[T.assume_within(row, 0) // self.alignment * self.alignment]


class Masked(Scheduler):
    """The table holds how many rows of its own matrix each group has."""

    @T.macro
    def groups(self) -> Iterator[WorkTile]:
        counts = self.problem.table
        for group in T.serial(counts.shape[0], unroll=False):
            count = T.clamp(counts[group], 0, self.problem.m)
            yield WorkTile(group, 0, count, 0, 0, self.problem.k)


class KGrouped(Scheduler):
    """The table holds where along k each group ends."""

    @T.macro
    def groups(self) -> Iterator[WorkTile]:
        table, end = self.problem.table, T.alloc_var("int32")
        for group in T.serial(table.shape[0], unroll=False):
            begin, given = T.assume_within(end, 0), table[group]
            end = self.group_end(begin, given)
            yield WorkTile(group, 0, self.problem.m, 0, begin, end)

    def group_end(self, begin: T.Int, given: T.Int) -> T.Expr:
        return T.clamp(given, begin, self.problem.k)


class KGroupedBySize(KGrouped):
    """The table holds how much of k each group has."""

    def group_end(self, begin: T.Int, given: T.Int) -> T.Expr:
        return begin + T.clamp(given, 0, self.problem.k - begin)


class EvenWidths(Scheduler):
    """For swapped operands. A group's columns take as few tiles as can hold them, and are shared out evenly.

    A `wgmma` can have any width, so only the last few columns of a group are padding, where a tile of rows would have
    up to 127. Tiles that read the same rows of a come one after the other. This class has one group.
    """

    @T.macro
    def tiles(self) -> Iterator[WorkTile]:
        problem, tiling, rank = self.problem, self.config.tiling, T.block_rank_in_cluster()
        tiles_m = positive(T.ceildiv(problem.m, self.height))
        index = T.alloc_var("int32", T.get_block_binding() // self.config.cluster)
        while True:
            group, begin, end, first = self.group_of(natural(index) // tiles_m)
            if end <= begin:
                break
            steps = T.ceildiv(positive(end - begin), WIDTH_STEP)
            tiles_n, raster = T.ceildiv(steps, self.width // WIDTH_STEP), T.max(problem.raster_m // self.width, 1)
            tile_n, tile_m = _rasterize(natural(index - first * tiles_m), tiles_n, tiles_m, raster)
            index += T.get_grid_extent() // self.config.cluster
            parts, part = tiles_n * tiling.cluster_n, tile_n * tiling.cluster_n + (rank if tiling.cluster_n > 1 else 0)
            each, spare = steps // parts, steps % parts
            column = begin + (part * each + T.min(part, spare)) * WIDTH_STEP
            column_end = T.min(column + (each + T.int32(part < spare)) * WIDTH_STEP, end)
            row = self._corner(tile_m, 0)[0]
            yield WorkTile(group, row, problem.m, column, 0, problem.k, column_end=column_end)

    @T.macro
    def group_of(self, tile_n: T.Int) -> tuple[T.Int, T.Int, T.Int, T.Int]:
        """Of a tile along n: its group, where that begins and ends, and its first tile. Past the last, it is empty."""
        return 0, 0, self.problem.n if tile_n < T.ceildiv(self.problem.n, self.width) else 0, 0


class NGrouped(EvenWidths):
    """Our own kernel has listed the tiles, so none walks through the groups: most may be empty."""

    def group_of(self, tile_n: T.Int) -> tuple[T.Int, T.Int, T.Int, T.Int]:
        group, begin, end, first = (natural(self.problem.table[tile_n, field]) for field in range(TILE_FIELDS))
        return group, begin, end, first


SCHEDULERS = {
    grouping.DENSE: Scheduler,
    grouping.BATCHED: Batched,
    grouping.BATCH_SUMS: BatchSums,
    grouping.M_GROUPED: MGrouped,
    grouping.M_GROUPED_ALIGNED: MGroupedAligned,
    grouping.M_GROUPED_LABELLED: MGroupedLabelled,
    grouping.MASKED: Masked,
    grouping.K_GROUPED: KGrouped,
    grouping.K_GROUPED_BY_SIZE: KGroupedBySize,
}


@T.macro
def _rasterize(index: T.Int, tiles_m: T.Int, tiles_n: T.Int, raster: T.Int) -> tuple[T.Int, T.Int]:
    """Walks down a raster group of `raster` tiles, then across it, then to the next one."""
    first, inside = index // (raster * tiles_n) * raster, index % (raster * tiles_n)
    height = T.assume_within(T.min(raster, tiles_m - first), 1)
    return first + inside % height, inside // height

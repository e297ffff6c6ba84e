"""Which tiles a block computes. Group sizes come from device memory and may be anything, so they are clamped."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.gemm.config import Config


class Tile(NamedTuple):
    """Rows from `row` and below `row_end`, columns from `column`, summed from `k_begin` to `k_end`."""

    group: Any
    row: Any
    row_end: Any
    column: Any
    k_begin: Any
    k_end: Any
    shares_b: Any = True  # with the other block of a pair along the rows


class Schedule:
    """Persistent: a block, or a cluster, takes every so-manieth tile, through all groups."""

    def __init__(
        self, config: Config, m: Any, n: Any, k: Any, groups: Any, alignment: Any, matrices: Any, band_rows: Any
    ) -> None:
        self.config, self.groups, self.matrices = config, groups, matrices
        self.m, self.n, self.k, self.band_rows = m, n, k, band_rows
        self.alignment = T.max(alignment, 1)

    @T.macro
    def tiles(self) -> Iterator[Tile]:
        tiling, rank = self.config.tiling, T.block_rank_in_cluster()
        height = tiling.rows * (2 if tiling.pair == "rows" else 1)
        width = tiling.columns * (2 if tiling.pair == "columns" else 1)
        across = T.ceildiv(self.n, width)
        band = T.max(self.band_rows // height, 1)
        index = T.alloc_var("int32", T.get_block_binding() // self.config.cluster)
        for whole in self._groups():
            down = T.ceildiv(T.assume_within(whole.row_end - whole.row, 0), height)
            while index < down * across:
                y, x = _in_bands(T.assume_within(index, 0), down, across, band)
                row = whole.row + y * height + (rank * tiling.rows if tiling.pair == "rows" else 0)
                column = x * width + (rank * tiling.columns if tiling.pair == "columns" else 0)
                index += T.get_grid_extent() // self.config.cluster
                tile = whole._replace(row=row, column=column)
                if self.config.form != "labels":
                    yield tile
                else:
                    yield from self._labelled(tile)
            index -= down * across

    @T.macro
    def _labelled(self, tile: Tile) -> Iterator[Tile]:
        """A tile of padding is skipped, unless the other block of its pair needs its half of b. Then it has no rows."""
        tiling, own = self.config.tiling, self._label(tile.row)
        other = own
        if tiling.pair == "rows":
            other = self._label(tile.row + tiling.rows * (1 - 2 * T.block_rank_in_cluster()))
        counts, other_counts = 0 <= own < self.matrices, 0 <= other < self.matrices
        if counts or other_counts:
            agree = own == other or not (counts and other_counts)
            yield tile._replace(group=own if counts else other, row_end=self.m if counts else 0, shares_b=agree)

    def _label(self, row: Any) -> Any:
        """A block of `alignment` rows belongs to its first row's group, with all its padding."""
        return self.groups[T.assume_within(row, 0) // self.alignment * self.alignment]

    @T.macro
    def _groups(self) -> Iterator[Tile]:
        """Each group, as one large tile."""
        form, m, k = self.config.form, self.m, self.k
        if form in ("dense", "labels"):
            yield Tile(0, 0, m, 0, 0, k)
            return
        count, length = self.groups.shape[0], k if form.startswith("depth") else m
        position = T.alloc_var("int32")
        # Rows that no group takes form a last one with nothing to sum.
        for group in T.serial(count + (form == "ends"), unroll=False):
            begin, given = T.assume_within(position, 0), self.groups[group] if group < count else length
            if form == "counts":
                end = T.clamp(given, 0, m)
            elif form == "depth_sizes":
                position = begin + T.clamp(given, 0, length - begin)
            elif form == "aligned_ends":
                position = T.min(T.ceildiv(T.clamp(given, begin, length), self.alignment) * self.alignment, length)
            else:
                position = T.clamp(given, begin, length)
            if form == "counts":
                yield Tile(group, 0, end, 0, 0, k)
            elif form.startswith("depth"):
                yield Tile(group, 0, m, 0, begin, position)
            else:
                yield Tile(group, begin, position, 0, 0, k if group < count else 0)


@T.macro
def _in_bands(index: Any, down: Any, across: Any, band: Any) -> tuple[Any, Any]:
    """Walks down a band of rows, then across it, then to the next band."""
    first, inside = index // (band * across) * band, index % (band * across)
    height = T.assume_within(T.min(band, down - first), 1)
    return first + inside % height, inside // height

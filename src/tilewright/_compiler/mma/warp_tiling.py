"""How warps share a GEMM, and the layouts of its operands that follow from that."""

from dataclasses import dataclass

from tilewright._ir.integers import cdiv
from tilewright._ir.layouts import Digit, Layout


def _lanes(run: int) -> tuple[Digit, Digit]:
    return Digit(1, run, 4), Digit(0, 1, 8)


@dataclass(frozen=True)
class Tiling:
    """`warps` take 16 rows each in turn, within each of `down` groups of rows and `across` groups of columns.

    With 4 warps this is how `wgmma` holds its accumulator. The groups may overhang the matrix.
    """

    rows: int
    columns: int
    warps: int
    down: int
    across: int

    @staticmethod
    def for_warps(rows: int, columns: int, warps: int, whole_rows: bool) -> "Tiling":
        """The fewest instructions for a warp; then whole rows if those are wanted; then the fewest operands."""

        def cost(tiling: Tiling) -> tuple[int, int, int]:
            tall, wide = tiling.row_tiles, tiling.column_tiles
            return tall * wide, tiling.across if whole_rows else 0, 2 * tall + wide

        splits = (count for count in range(warps, 0, -1) if warps % count == 0)
        return min((Tiling(rows, columns, count, 1, warps // count) for count in splits), key=cost)

    @property
    def row_tiles(self) -> int:
        return cdiv(self.rows, 16 * self.warps * self.down)

    @property
    def column_tiles(self) -> int:
        return cdiv(self.columns, 8 * self.across)

    def _by_rows(self, columns: int, run: int, count: int, across: Digit) -> Layout:
        height = 16 * self.warps
        threads = *_lanes(run), Digit(0, 16, self.warps), Digit(0, height * self.row_tiles, self.down), across
        registers = Digit(1, 1, run), Digit(0, 8, 2), Digit(1, 4 * run, count), Digit(0, height, self.row_tiles)
        return Layout((self.rows, columns), threads, registers)

    def accumulator(self) -> Layout:
        return self._by_rows(self.columns, 2, self.column_tiles, Digit(1, 8 * self.column_tiles, self.across))

    def left(self, depth: int, run: int) -> Layout:
        """A as (m, depth), with `run` elements to a word."""
        return self._by_rows(depth, run, depth // (4 * run), Digit(None, 0, self.across))

    def right(self, run: int) -> Layout:
        """One step of B, as (n, k)."""
        threads = *_lanes(run), Digit(None, 0, self.warps * self.down), Digit(0, 8 * self.column_tiles, self.across)
        registers = Digit(1, 1, run), Digit(1, 4 * run, 2), Digit(0, 8, self.column_tiles)
        return Layout((self.columns, 8 * run), threads, registers)

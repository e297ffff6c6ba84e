"""One operand of a GEMM in the ring, whichever of its axes is contiguous."""

from typing import Any

import tilewright.language as T
from tilewright._kernels.common.tma import load_box


def piece_extent(extent: int, k_major: bool) -> int:
    """TMA is slow to fill rows with zeros, so a mostly empty tile is loaded in pieces, and only those that count."""
    return min(max(extent // 4, 8) if k_major else 64, extent)


class Operand:
    """`extent` rows of a, or columns of b, by `depth` of k, in each stage. If `shared`, a pair of blocks uses it."""

    def __init__(
        self, dtype: str, k_major: bool, stages: int, extent: int, depth: int, shared: bool, streams: Any
    ) -> None:
        self.k_major, self.shared, self.streams = k_major, shared, streams
        self.tiles = T.alloc_shared((stages, extent, depth) if k_major else (stages, depth, extent), dtype)
        self.stage_bytes = T.size_in_bytes(self.tiles[0])
        self.piece = piece_extent(extent, k_major)
        self.pieces = extent // self.piece

    def captured(self, name: str) -> "Operand":
        T.named(self.tiles, name)
        return self

    @T.macro
    def load(self, tensor: Any, matrix: Any, first: Any, k: Any, slot: Any, agree: Any = True) -> None:
        """Each block of a pair loads half the tile for both, if they `agree` on the matrix."""
        height = self.tiles.shape[1] // (2 if self.shared else 1)

        def load_from(top: Any, multicast: int | None) -> None:
            target = self.tiles[slot.stage, top : top + height, :]
            self._load(
                tensor, matrix, first + top * self.k_major, k + top * (not self.k_major), target, slot, multicast
            )

        if not self.shared:
            load_from(0, None)
        elif agree:
            load_from(T.block_rank_in_cluster() * height, 0b11)
        else:
            load_from(0, None)
            load_from(height, None)

    @T.macro
    def load_pieces(self, tensor: Any, matrix: Any, first: Any, k: Any, slot: Any, count: Any) -> None:
        """Loads only the first `count` pieces. The blocks of a pair take turns."""
        start, step = (T.block_rank_in_cluster(), 2) if self.shared else (0, 1)
        for piece in T.serial(start, count, step, unroll=False):
            offset = T.assume_within(piece, 0, self.pieces - 1) * self.piece
            target = self.part(slot.stage, offset, self.piece)
            self._load(tensor, matrix, first + offset, k, target, slot, 0b11 if self.shared else None)

    def _load(self, tensor: Any, matrix: Any, first: Any, k: Any, target: Any, slot: Any, mask: int | None) -> None:
        (row, column), (height, width) = (first, k) if self.k_major else (k, first), target.shape
        load_box(tensor[matrix, row : row + height, column : column + width], target, slot.full, self.streams, mask)

    def part(self, stage: Any, first: Any, extent: int) -> Any:
        span = slice(first, first + extent)
        return self.tiles[stage, span, :] if self.k_major else self.tiles[stage, :, span]

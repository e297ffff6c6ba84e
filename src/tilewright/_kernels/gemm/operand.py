"""One operand of a GEMM in the ring, whichever of its axes is contiguous."""

from typing import Any

import tilewright.language as T
from tilewright._kernels.blocks.boxes import load_box
from tilewright.language._staging import capture


class Operand:
    """`extent` rows of a, or columns of b, by `depth` of k, in each stage. If `shared`, a pair of blocks uses it."""

    def __init__(self, dtype: str, k_major: bool, stages: int, extent: int, depth: int, shared: bool) -> None:
        self.k_major, self.shared = k_major, shared
        self.tiles = T.alloc_shared((stages, extent, depth) if k_major else (stages, depth, extent), dtype)
        self.stage_bytes = T.size_in_bytes(self.tiles[0])

    def captured(self, name: str) -> "Operand":
        capture(self.tiles, name)
        return self

    @T.macro
    def load(self, tensor: Any, matrix: Any, first: Any, k: Any, slot: Any, streams: Any, agree: Any = True) -> None:
        """Each block of a pair loads half the tile for both, if they `agree` on the matrix."""
        row, column = (first, k) if self.k_major else (k, first)
        height = self.tiles.shape[1] // (2 if self.shared else 1)

        def load_part(top: Any, multicast: int | None) -> None:
            part = self.tiles[slot.stage, top : top + height, :]
            source = tensor[matrix, row + top : row + top + height, column : column + self.tiles.shape[2]]
            load_box(source, part, slot.full, streams, multicast)

        if not self.shared:
            load_part(0, None)
        elif agree:
            load_part(T.block_rank_in_cluster() * height, 0b11)
        else:
            load_part(0, None)
            load_part(height, None)

    def part(self, stage: Any, first: Any, extent: int) -> Any:
        span = slice(first, first + extent)
        return self.tiles[stage, span, :] if self.k_major else self.tiles[stage, :, span]

"""One operand's stages in shared memory and their TMA loader, whichever of its axes is contiguous."""

import tilewright.language as T
from tilewright._kernels.common.pipeline import Slot
from tilewright._kernels.gemm.config import body_width, stage_width

BOTH_BLOCKS = 0b11


def box_extent(extent: int, k_major: bool) -> int:
    """TMA is slow to fill rows with zeros, so a tile that lacks some takes small boxes, and only those that count."""
    return min(max(extent // 4, 8) if k_major else 64, extent)


class Operand:
    """Each stage has `extent` rows of a, or columns of b, by `block_k`."""

    def __init__(
        self, dtype: str, k_major: bool, stages: int, extent: int, block_k: int, multicast: bool, evict_first: T.Bool
    ) -> None:
        self.k_major, self.multicast, self.evict_first = k_major, multicast, evict_first
        width, body = stage_width(extent, k_major), body_width(extent, k_major)
        self.tiles = T.alloc_shared((stages, width, block_k) if k_major else (stages, block_k, width), dtype)
        self.stage_bytes = extent * block_k * T.dtype(dtype).bytes
        self.spans = [(0, self.tiles.shape[2])] if body == extent else [(0, body), (body, extent)]  # of a row
        self.box = box_extent(extent, k_major)
        self.boxes = extent // self.box

    def captured(self, name: str) -> "Operand":
        T.named(self.tiles, name)
        return self

    def part(self, stage: T.Int, first: T.Int, extent: int) -> T.Tile:
        span = slice(first, first + extent)
        return self.tiles[stage, span, :] if self.k_major else self.tiles[stage, :, span]

    @T.macro
    def load(
        self,
        tensor: T.GlobalTensor,
        matrix: T.Int,
        first: T.Int,
        k: T.Int,
        slot: Slot,
        agree: T.Bool = True,
        gap: T.Int = 0,
    ) -> None:
        """Under multicast each block loads half the tile for both, if they `agree` on the matrix.

        A tail lies `gap` columns behind the body.
        """
        height = self.tiles.shape[1] // (2 if self.multicast else 1)

        def load_from(top: T.Int, blocks: int | None) -> None:
            for left, right in self.spans:
                target = self.tiles[slot.stage, top : top + height, left:right]
                corner = (first + top, k) if self.k_major else (first + (left + gap if left else 0), k + top)
                self._load(tensor, matrix, corner, target, slot, blocks)

        if not self.multicast:
            load_from(0, None)
        elif agree:
            load_from(T.block_rank_in_cluster() * height, BOTH_BLOCKS)
        else:
            load_from(0, None)
            load_from(height, None)

    @T.macro
    def load_boxes(
        self, tensor: T.GlobalTensor, matrix: T.Int, first: T.Int, k: T.Int, slot: Slot, count: T.Int
    ) -> None:
        """Loads only the first `count` boxes. Under multicast the blocks take them alternately."""
        start, step = (T.block_rank_in_cluster(), 2) if self.multicast else (0, 1)
        for box in T.serial(start, count, step, unroll=False):
            offset = T.assume_within(box, 0, self.boxes - 1) * self.box
            target = self.part(slot.stage, offset, self.box)
            self._load(tensor, matrix, (first + offset, k), target, slot, BOTH_BLOCKS if self.multicast else None)

    def _load(
        self,
        tensor: T.GlobalTensor,
        matrix: T.Int,
        corner: tuple[T.Int, T.Int],
        target: T.Tile,
        slot: Slot,
        blocks: int | None,
    ) -> None:
        """The `corner` is along m or n, and then along k."""
        row, column = corner if self.k_major else reversed(corner)
        height, width = target.shape
        source = tensor[matrix, row : row + height, column : column + width]
        T.tma_load(source, target, slot.full, multicast=blocks, evict_first=self.evict_first)

"""Tiles on their way into shared memory: their pipelines, and conversions for wgmma."""

from collections.abc import Callable

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, PipelineState, Slot

CONVERTER_WARPS = 2


def tile_width(columns: int, dtype: str) -> int:
    """The width of a shared tile for so many columns: 32 or 64 bytes, or whole panels of 128."""
    item: int = T.dtype(dtype).bytes
    row_bytes = next((width for width in (32, 64) if columns * item <= width), T.ceildiv(columns * item, 128) * 128)
    return int(row_bytes) // item


class StagedTiles:
    """A tile of shared memory for each stage of a pipeline. `shape` is (stages, rows, columns)."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, int, int],
        dtype: str,
        consumers: int,
        producers: int = 1,
        swizzle: int | None = None,
    ) -> None:
        self.pipeline = T.named(Pipeline(shape[0], consumers, producers), name)
        self.tiles = T.named(T.alloc_shared(shape, dtype, swizzle=swizzle), name)

    def state(self, passed: T.Int = 0) -> PipelineState:
        return PipelineState(self.pipeline, passed)

    @T.macro
    def acquire_for_tma(self, state: PipelineState) -> Slot:
        """A whole warp waits for an empty tile, and announces the bytes that will fill it."""
        slot = state.producer_acquire()
        T.sync_warp()
        if T.shuffle_elect(32):
            T.mbarrier_arrive_expect_tx(slot.full, T.size_in_bytes(self.tiles[0]))
        return slot

    @T.macro
    def release(self, stage: T.Int) -> None:
        self.pipeline.consumer_release(stage)
        T.sync_warp()  # or ptxas takes the loops to diverge, and keeps no descriptor in a uniform register


@T.macro
def convert_stage(
    loaded: StagedTiles, converted: StagedTiles, done: T.Int, convert: Callable[[T.Region, T.Region], None]
) -> None:
    """Moves one tile on, after `done` others. Each thread of the converter warps arrives on both pipelines."""
    stage, slot = loaded.state(done).consumer_wait(), converted.state(done).producer_acquire()
    convert(loaded.tiles[stage], converted.tiles[slot.stage])
    T.fence_proxy_async()
    T.mbarrier_arrive(slot.full)
    T.mbarrier_arrive(loaded.pipeline.empty[stage])
    T.sync_warp()

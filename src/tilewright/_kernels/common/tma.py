"""TMA loads whose cache policy is chosen at run time."""

import tilewright.language as T


@T.macro
def load_box(box: T.Tile, tile: T.Tile, barrier: T.Mbarrier, evict_first: T.Bool, multicast: int | None = None) -> None:
    """With `evict_first`, data that is read once pushes nothing else out of L2."""
    if evict_first:
        T.tma_load(box, tile, barrier, multicast=multicast, eviction_policy="evict_first")
    else:
        T.tma_load(box, tile, barrier, multicast=multicast)

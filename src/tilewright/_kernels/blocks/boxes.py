"""A TMA load whose cache policy is chosen at run time."""

from typing import Any

import tilewright.language as T


@T.macro
def load_box(box: Any, tile: Any, barrier: Any, streams: Any, multicast: int | None = None) -> None:
    """What `streams` pushes nothing else out of L2."""
    if streams:
        T.tma_load(box, tile, barrier, multicast=multicast, eviction_policy="evict_first")
    else:
        T.tma_load(box, tile, barrier, multicast=multicast)

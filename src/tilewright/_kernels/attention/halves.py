"""Heads wider than 256, whose output would not fit in a warpgroup's registers.

Two blocks of a cluster each take half of the columns of q, k and v. So each finds half of the sum in every score, and
they swap these halves. Nothing is loaded or multiplied twice.
"""

from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config

_COLUMNS = 8  # of scores in one piece of an inbox, in which a warp's rows then lie end to end


class Exchange:
    """Each consumer has an inbox, which its twin in the other block fills when invited to."""

    @T.macro
    def __init__(self, config: Config, room: Any) -> None:
        """The inboxes lie over `room`, an equal part for each consumer. It is the owner's until the owner invites."""
        self.config = config
        self.pieces = config.keys // _COLUMNS
        shape = config.consumers * self.pieces, ROWS, _COLUMNS
        self.inboxes = (
            T.alloc_shared(shape, T.float32, swizzle=0)
            if room is None
            else T.overlay(room, shape, T.float32, swizzle=0)
        )
        self.invited = T.alloc_barrier([4] * config.consumers)
        self.filled = T.alloc_barrier([1] * config.consumers)
        self.phase = T.alloc_var(T.int32)

    @T.macro
    def invite(self, consumer: Any) -> None:
        T.fence_proxy_async()  # the twin's stores must not overtake this warp's loads from the inbox
        T.sync_warp()
        if T.elect():
            T.mbarrier_arrive_expect_tx(self.filled[consumer], ROWS * self.config.keys * 4)
        if T.shuffle_elect(32):
            T.mbarrier_arrive(self.invited[consumer], 1 - T.block_rank_in_cluster())
        T.sync_warp()

    @T.macro
    def send(self, consumer: Any, scores: Any) -> None:
        twins = T.remote(self.inboxes, 1 - T.block_rank_in_cluster(), barrier=self.filled[consumer])
        T.mbarrier_wait_parity(self.invited[consumer], self.phase)
        for piece in T.static_range(self.pieces):
            T.copy(scores[:, piece * _COLUMNS : (piece + 1) * _COLUMNS], twins[consumer * self.pieces + piece])

    @T.macro
    def receive(self, consumer: Any, scores: Any) -> None:
        """Adds the twin's half to `scores`. Both then hold the same bits."""
        T.mbarrier_wait_parity(self.filled[consumer], self.phase)
        self.phase ^= 1
        for piece in T.static_range(self.pieces):
            for i, j in T.Parallel(ROWS, _COLUMNS):
                scores[i, piece * _COLUMNS + j] += self.inboxes[consumer * self.pieces + piece, i, j]

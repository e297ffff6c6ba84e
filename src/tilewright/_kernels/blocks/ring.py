"""A ring of buffer slots between a producer and its consumers. It owns the barriers; the kernel keeps its loop."""

from typing import Any, NamedTuple

import tilewright.language as T


class Slot(NamedTuple):
    """A slot to fill, and the barrier that its copies report to."""

    stage: Any
    full: Any


class Ring:
    """A slot is full after `writers` arrivals and the bytes that they announce, and free once `readers` release it.

    If the `cluster`'s blocks fill each other's slots by multicast, a slot is free only when all their readers are done.
    Each role walks the ring with a `Cursor` of its own.
    """

    def __init__(self, stages: int, readers: int, writers: int = 1, cluster: int = 1) -> None:
        self.stages, self.cluster = stages, cluster
        self.full = T.alloc_barrier([writers] * stages)
        self.empty = T.alloc_barrier([readers * cluster] * stages)

    def captured(self, name: str) -> "Ring":
        """The tracer calls this on assignment, so that reports name the barriers after the ring."""
        self.full.captured(f"{name}.full")
        self.empty.captured(f"{name}.empty")
        return self

    @T.macro
    def release(self, stage: Any) -> None:
        """Every thread of a reader calls this once the reader has finished with the slot."""
        if self.cluster == 1:
            if T.elect():
                T.mbarrier_arrive(self.empty[stage])
        elif T.thread_in_role() < self.cluster:
            T.mbarrier_arrive(self.empty[stage], T.thread_in_role())


class Cursor:
    """A role's place in a ring."""

    @T.macro
    def __init__(self, ring: Ring, passed: Any = 0) -> None:
        """It starts behind so many slots."""
        self.ring, count = ring, T.assume_within(passed, 0)
        self.stage = T.alloc_var("int32", count % ring.stages)
        self.phase = T.alloc_var("int32", count // ring.stages % 2)

    @T.macro
    def advance(self) -> None:
        wraps = self.stage == self.ring.stages - 1
        self.stage = 0 if wraps else self.stage + 1
        self.phase ^= T.int32(wraps)

    @T.macro
    def skip(self, count: Any) -> None:
        """Passes over slots that another role reads."""
        ahead = T.assume_within(self.stage + count, 0)
        self.stage = ahead % self.ring.stages
        self.phase ^= ahead // self.ring.stages % 2

    @T.macro
    def acquire(self, size: Any = None) -> Slot:
        """Waits until the next slot is free. With a `size`, also arrives and announces that many bytes of TMA loads."""
        slot = Slot(self.stage, self.ring.full[self.stage])
        T.mbarrier_wait_parity(self.ring.empty[self.stage], self.phase ^ 1)
        if size is not None:
            T.mbarrier_arrive_expect_tx(slot.full, size)
        self.advance()
        return slot

    @T.macro
    def take(self) -> Any:
        """Waits until the next slot is full, and returns its index."""
        stage = self.stage
        T.mbarrier_wait_parity(self.ring.full[stage], self.phase)
        self.advance()
        return stage

    @T.macro
    def outlive_readers(self) -> None:
        """A producer calls this last: other blocks still arrive on this one's barriers, so it must not exit first."""
        if self.ring.cluster > 1:
            for _ in T.serial(self.ring.stages, unroll=False):
                self.acquire()

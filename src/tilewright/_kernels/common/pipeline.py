"""How the roles of a warp-specialised kernel share buffers, the tensor cores and the registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import tilewright.language as T


class Slot(NamedTuple):
    """A stage to fill, and the barrier that its copies report to."""

    stage: T.Expr
    full: T.Mbarrier


class Pipeline:
    """The barriers of a ring of buffers. The kernel keeps its loop, and each role has a `PipelineState` of its own.

    A stage is full after `producers` arrivals and the bytes that they announce, and empty after `consumers` arrivals.
    If the `cluster`'s blocks fill each other's stages by multicast, it is empty only when all their consumers are done.
    """

    def __init__(self, stages: int, consumers: int, producers: int = 1, cluster: int = 1) -> None:
        self.stages, self.cluster = stages, cluster
        self.full = T.alloc_barrier([producers] * stages)
        self.empty = T.alloc_barrier([consumers * cluster] * stages)

    def captured(self, name: str) -> "Pipeline":
        """The tracer calls this on assignment, so that reports name the barriers after the pipeline."""
        T.named(self.full, f"{name}.full")
        T.named(self.empty, f"{name}.empty")
        return self

    @T.macro
    def consumer_release(self, stage: T.Int) -> None:
        """One arrival for the whole role. A `wgmma` wait or a barrier must have shown that all its warps are done."""
        if self.cluster == 1:
            if T.elect():
                T.mbarrier_arrive(self.empty[stage])
        elif T.thread_in_role() < self.cluster:
            T.mbarrier_arrive(self.empty[stage], T.thread_in_role())

    @T.macro
    def release_by_warp(self, stage: T.Int) -> None:
        """One arrival for each warp, which then waits for no other."""
        T.sync_warp()
        if self.cluster == 1:
            if T.shuffle_elect(32):
                T.mbarrier_arrive(self.empty[stage])
        elif T.thread_in_role() % 32 < self.cluster:
            T.mbarrier_arrive(self.empty[stage], T.thread_in_role() % 32)
        T.sync_warp()


class PipelineState:
    """A role's stage and phase in a pipeline."""

    @T.macro
    def __init__(self, pipeline: Pipeline, passed: T.Int = 0) -> None:
        """It starts behind so many stages."""
        self.pipeline, count = pipeline, T.assume_within(passed, 0)
        self.stage = T.alloc_var("int32", count % pipeline.stages)
        self.phase = T.alloc_var("int32", count // pipeline.stages % 2)

    @T.macro
    def advance(self) -> None:
        wraps = self.stage == self.pipeline.stages - 1
        self.stage = 0 if wraps else self.stage + 1
        self.phase ^= T.int32(wraps)

    @T.macro
    def skip(self, count: T.Int) -> None:
        """Passes over stages that another role reads."""
        ahead = T.assume_within(self.stage + count, 0)
        self.stage = ahead % self.pipeline.stages
        self.phase ^= ahead // self.pipeline.stages % 2

    @T.macro
    def producer_acquire(self, size: T.Int | None = None) -> Slot:
        """Waits until the next stage is empty. With a `size`, also arrives and announces that many bytes of TMA."""
        slot = Slot(self.stage, self.pipeline.full[self.stage])
        T.mbarrier_wait_parity(self.pipeline.empty[self.stage], self.phase ^ 1)
        if size is not None:
            T.mbarrier_arrive_expect_tx(slot.full, size)
        self.advance()
        return slot

    @T.macro
    def consumer_wait(self) -> T.Expr:
        """Waits until the next stage is full, and returns its index."""
        stage = self.stage
        T.mbarrier_wait_parity(self.pipeline.full[stage], self.phase)
        self.advance()
        return stage

    @T.macro
    def producer_tail(self) -> None:
        """A producer calls this last: other blocks still arrive on this one's barriers, so it must not exit first."""
        if self.pipeline.cluster > 1:
            self.drain()

    @T.macro
    def drain(self) -> None:
        """A producer waits until all that it has filled is consumed. No thread may exit before its copies land."""
        for _ in T.serial(self.pipeline.stages, unroll=False):
            self.producer_acquire()


class PingPong:
    """Turns on the tensor cores, in a circle. Left alone, the consumers would fall into step and all idle at once."""

    def __init__(self, consumers: int) -> None:
        self.consumers = consumers
        self.barriers = T.alloc_named_barrier(256, consumers) if consumers > 1 else None

    @T.macro
    def open(self, consumer: T.Int) -> None:
        """Gives consumer 0 the first turn."""
        if self.barriers is not None and consumer == self.consumers - 1:
            T.named_barrier_arrive(self.barriers[0])

    @T.macro
    def wait(self, consumer: T.Int, takes_turns: T.Bool = True) -> None:
        if self.barriers is not None and takes_turns:
            T.sync_threads(self.barriers[consumer])

    @T.macro
    def pass_on(self, consumer: T.Int, takes_turns: T.Bool = True) -> None:
        if self.barriers is not None and takes_turns:
            T.named_barrier_arrive(self.barriers[(consumer + 1) % self.consumers])

    @contextmanager
    def turn(self, consumer: T.Int, takes_turns: T.Bool = True) -> Iterator[None]:
        self.wait(consumer, takes_turns)
        yield
        self.pass_on(consumer, takes_turns)

    @T.macro
    def close(self, consumer: T.Int) -> None:
        """Takes the turn that is left over when all have had equally many."""
        if self.barriers is not None and consumer == 0:
            T.sync_threads(self.barriers[0])


class SchedulingBarrier:
    """ptxas lifts a `wgmma` wait over arithmetic that should hide it, but over no branch. This is one for free."""

    def __init__(self) -> None:
        self.untouched = T.alloc_barrier(1)

    def cross(self) -> None:
        T.mbarrier_wait_parity(self.untouched[0], 1)


class Registers(NamedTuple):
    """`setmaxnreg` budgets for a thread of the producer warpgroup and for one of a consumer."""

    producer: int
    consumer: int

    @staticmethod
    def split(consumers: int, each: int) -> "Registers":
        """Consumers get `each`, and the producer what is left of the registers that the block starts with."""
        at_launch = 512 // (consumers + 1) // 8 * 8
        return Registers(at_launch * (consumers + 1) - consumers * each, each)

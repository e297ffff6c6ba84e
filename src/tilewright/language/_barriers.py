"""mbarriers, named barriers, cluster barriers, fences, and the other blocks of a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.dtypes import int32, uint64
from tilewright._ir.expr import Expr, Var
from tilewright._ir.instructions import sync
from tilewright._ir.program import Barriers
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Call, Sync
from tilewright.language._allocation import alloc_shared
from tilewright.language._checks import integer
from tilewright.language._scopes import current
from tilewright.language._staging import capture


@dataclass(frozen=True, eq=False)
class _Indexed:
    """One of an array of barriers, or the whole array if `index` is None."""

    length: int
    index: Expr | None

    def __getitem__(self, index: Expr | int) -> Self:
        position = arith.cast(index + self.length if isinstance(index, int) and index < 0 else index, int32)
        if self.index is not None or position.hi < 0 or position.lo >= self.length:
            raise KernelError(
                f"there is no barrier {index!r} among these {1 if self.index is not None else self.length}"
            )
        return replace(self, index=position)

    def __len__(self) -> int:
        return self.length

    def position(self) -> Expr:
        if self.index is None and self.length > 1:
            raise KernelError(f"choose one of these {self.length} barriers by an index")
        return arith.lift(0) if self.index is None else self.index

    def captured(self, name: str) -> Self:
        return self if self.index is None or self.index.pure else replace(self, index=capture(self.index, name))


@dataclass(frozen=True, eq=False)
class Mbarrier(_Indexed):
    barriers: Barriers

    def captured(self, name: str) -> Self:
        capture(self.barriers.buffer, name)
        return super().captured(name)


@dataclass(frozen=True, eq=False)
class NamedBarrier(_Indexed):
    first: Var
    threads: int


def mbarrier_address(barrier: Any) -> Expr:
    if not isinstance(barrier, Mbarrier):
        raise KernelError(f"an mbarrier from T.alloc_barrier is needed here, not {barrier!r}")
    return barrier.barriers.buffer.locate([barrier.position()])


def alloc_barrier(arrive_count: int | Sequence[int]) -> Any:
    """An mbarrier, or an array of them, whose phase ends after so many threads' arrivals. They start initialised."""
    counts = tuple(map(int, arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]))
    if not counts or not all(0 < count < 1 << 20 for count in counts):
        raise KernelError(f"an mbarrier counts 1 to 2**20 - 1 arrivals, not {arrive_count}")
    barriers = Barriers(alloc_shared(len(counts), uint64), counts)
    current().program.barriers.append(barriers)
    return Mbarrier(len(counts), None, barriers)


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None, *, cluster_scope: bool = False) -> None:
    """Each thread that runs this arrives once, at the barrier of the cluster's block `cta_id` if that is given.

    To hand ordinary stores to another block, give `cluster_scope` here and in the wait.
    """
    address = mbarrier_address(mbarrier)
    if cta_id is not None:
        address = builder.compute(sync.MapToBlock(), int32, address, arith.cast(cta_id, int32))
    builder.call(sync.MbarrierArrive(cta_id is not None, cluster_scope), address)


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Adds bytes that the current phase waits for."""
    builder.call(sync.MbarrierExpect(arrive=False), mbarrier_address(mbarrier), arith.cast(tx, int32))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    builder.call(sync.MbarrierExpect(arrive=True), mbarrier_address(mbarrier), arith.cast(tx, int32))


def mbarrier_arrive_after_copies(mbarrier: Any) -> None:
    """Each thread that runs this arrives once its earlier `T.async_copy` parts have landed."""
    builder.call(sync.MbarrierArriveAfterCopies(), mbarrier_address(mbarrier))


def mbarrier_wait_parity(mbarrier: Any, parity: Any, *, cluster_scope: bool = False) -> None:
    """Waits for the phase of this parity to end. On a new barrier, parity 1 passes at once."""
    builder.call(sync.MbarrierWait(cluster_scope), mbarrier_address(mbarrier), arith.cast(parity, int32))


def alloc_named_barrier(threads: int, count: int = 1) -> Any:
    """A hardware barrier for `threads` threads, or an array of them, with numbers that nothing else uses."""
    if threads % 32 or not 0 < threads <= 1024:
        raise KernelError(f"a named barrier counts whole warps of one block, not {threads} threads")
    count = integer(count, "the count of named barriers", 1)
    first, trace = Var("barriers", int32, (1, 15)), current()
    trace.program.named_barriers.append((first, count))
    trace.visible.add(first)
    return NamedBarrier(count, None, first, threads)


def _named(barrier: Any, threads: Any, wait: bool) -> None:
    if isinstance(barrier, NamedBarrier):
        barrier, threads = barrier.first + barrier.position(), barrier.threads
    number, count = (
        arith.cast(barrier, int32),
        arith.cast(current().program.threads if threads is None else threads, int32),
    )
    if number.hi < 0 or number.lo > 15 or count.hi <= 0 or (count.lo == count.hi and count.lo % 32):
        raise KernelError("a named barrier has a number from 0 to 15, and counts whole warps")
    builder.call(sync.NamedBarrier(wait), number, count)


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """A barrier among the threads of the role or block; or arrives and waits at a named one."""
    if barrier_id is None:
        builder.emit(Sync())
    else:
        _named(barrier_id, arrive_count, True)


def named_barrier_arrive(barrier_id: Any, thread_count: Any = None) -> None:
    """Arrives at a named barrier without waiting."""
    _named(barrier_id, thread_count, False)


def sync_warp() -> None:
    builder.call(sync.WarpSync())


def cluster_arrive() -> None:
    builder.call(sync.ClusterArrive())


def cluster_wait() -> None:
    builder.call(sync.ClusterWait())


def cluster_sync() -> None:
    """A barrier among all the cluster's threads that have not exited."""
    cluster_arrive()
    cluster_wait()


def fence_proxy_async(*, global_memory: bool = False) -> None:
    """Orders earlier loads and stores before TMA and `wgmma`: those in shared memory, or in global memory too."""
    builder.call(sync.ProxyFence(global_memory))


def remote(tile: Buffer, rank: Any, *, barrier: Any = None) -> Buffer:
    """The same shared tile in the block of the cluster that has this rank.

    With an mbarrier, stores to it are asynchronous: like a TMA load's, their bytes count on that block's `barrier`.
    """
    if not isinstance(tile, Buffer) or tile.scope is not Scope.SHARED:
        raise KernelError("T.remote takes a whole tile in shared memory")
    address, block = Var(f"remote_{tile.name}", int32, (0, 1 << 28), tile.address.multiple), arith.cast(rank, int32)
    builder.emit(Call(sync.MapToBlock(), (tile.address, block), (address,)))
    counted = None if barrier is None else builder.compute(sync.MapToBlock(), int32, mbarrier_address(barrier), block)
    return replace(tile, scope=Scope.CLUSTER, address=address, parent=tile, barrier=counted)

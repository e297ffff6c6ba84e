"""A divergent path: the threads of a warpgroup that stand at one place. It is the hardware that instructions see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import DType, uint32
from tilewright._ir.expr import Var
from tilewright._ir.instructions.base import RANK_SHIFT, Array, Queue
from tilewright._ir.source import SimulationError
from tilewright._simulator.barriers import Mbarrier, Round
from tilewright._simulator.clocks import (
    ACQUIRED,
    FENCED,
    FENCED_GLOBAL,
    FENCED_SHARED,
    GENERIC,
    ORDERED,
    SEEN,
    Actor,
    restamped,
    stamp,
    warps_of,
)
from tilewright._simulator.ports import Place, Port
from tilewright._simulator.registers import THREADS, Loan, RegisterArray
from tilewright._simulator.state import COPIES, STORE_READS, STORE_WRITES, WARP, WGMMAS, Warpgroup

_ALL_ROWS = slice(None)
_ORDER_ALONE = slice(ORDERED, ORDERED + 1)
_ALL_WARPS = np.arange(4)
_EVERYONE = np.ones(128, bool)


def _spread(value: Any, shape: tuple[int, ...]) -> Array:
    """`np.broadcast_to`, which takes several times as long on arrays this small."""
    value = np.asarray(value)
    return value if value.shape == shape else np.full(shape, value)


class Words:
    def __init__(self, path: DivergentPath, array: RegisterArray, start: Any, count: int) -> None:
        self.path, self.array, self.start, self.count = path, array, start, count

    def get(self) -> Array:
        return np.stack([self.path.read_registers(self.array, self.start + word, uint32) for word in range(self.count)])

    def set(self, words: Array) -> None:
        for word in range(self.count):
            self.array.set(self.start + word, words[word], uint32, self.path.mask)

    def lend(self, read: bool, written: bool) -> Array:
        group, start = self.path.group, int(self.start)
        time = int(group.block.gpu.now[group.agents[0] + WGMMAS])
        words = self.array.lend(Loan(start, start + self.count, written), read, time, self.path.place.site)
        self.path.note_unwritten(self.array)
        return words


class DivergentPath:
    """`mask` marks the running threads, and is None for all. In an array operation it has a row for each iteration."""

    def __init__(self, group: Warpgroup, values: dict[Var, Any], mask: Array | None, counter: int = 0) -> None:
        self.group, self.values, self.mask, self.counter = group, values, mask, counter
        self.members = mask  # the mask between steps
        self.block, self.gpu, self.rank = group.block, group.block.gpu, group.block.rank
        self.place = Place(None, 0, frozenset())
        self.waits_for: object = None
        self.last_spin = 0  # when it last went round a loop that polls

    # Threads

    def active(self) -> Array:
        return _EVERYONE if self.mask is None else self.mask

    def warps(self) -> Array:
        return _ALL_WARPS if self.mask is None else np.flatnonzero(self.mask.reshape(-1, 4, 32).any(axis=(0, 2)))

    def _running(self, *values: Any, where: Any = True) -> tuple[Array, list[Array]]:
        """The mask, and the threads' numbers and their values, flat."""
        mask = self.active() if where is True else self.active() & where
        shape = np.broadcast(mask, THREADS, *values).shape
        mask = _spread(mask, shape)
        return mask, [_spread(array, shape)[mask] for array in (THREADS, *values)]

    def uniform(self, value: Any) -> int:
        if not value.ndim:
            return int(value)
        values = self._running(value)[1][1]
        if (values != values[0]).any():
            raise SimulationError("divergence", "an operand that must be the same in all threads differs among them")
        return int(values[0])

    def threads(self, *values: Any) -> Iterator[tuple[int, ...]]:
        if self.active().ndim == 1 and not any(np.ndim(value) for value in values):
            return ((thread, *map(int, values)) for thread in np.flatnonzero(self.active()).tolist())
        return zip(*(array.tolist() for array in self._running(*values)[1]), strict=True)

    # Memory

    def read_registers(self, array: RegisterArray, index: Any, dtype: DType) -> Array:
        values = array.get(index, dtype, self.mask)
        self.note_unwritten(array)
        return values

    def note_unwritten(self, array: RegisterArray) -> None:
        if array.has_read_unwritten:
            self.gpu.unwritten_reads.setdefault(array.name, self.place.site)

    def _actor(self, offset: int, thread: Any, sees: int = SEEN) -> Actor:
        group = self.group
        stamps = restamped(group.stamps, offset, self.gpu.now[offset:][group.thread_agents], self.place.number)
        return Actor(group.clocks, group.columns, stamps, group.authors, thread, sees)

    def _port(self, threads: Array, queued: bool) -> Port:
        actor = self._actor(COPIES if queued else WARP, threads)
        return Port(self.block, self.place, actor, actor, queued)

    def load(self, space: Scope, address: Any, width: int, where: Any = True, queued: bool = False) -> Array:
        mask, (threads, addresses) = self._running(address, where=where)
        data = np.zeros((*mask.shape, width), np.uint8)
        data[mask] = self._port(threads, queued).read(space, addresses, width)
        return data

    def store(self, space: Scope, address: Any, data: Array, queued: bool = False, where: Any = True) -> None:
        mask, (threads, addresses, _) = self._running(address, data[..., 0], where=where)
        self._port(threads, queued).write(space, addresses, _spread(data, (*mask.shape, data.shape[-1]))[mask])

    def update(self, space: Scope, address: Any, value: Any, combine: Any, order: str) -> Array:
        mask, (threads, addresses, values) = self._running(address, value)
        before, released, columns = np.zeros(mask.shape, values.dtype), self.gpu.released, self.group.columns
        for where in sorted(set(addresses.tolist())) if order != "relaxed" else ():
            own = threads[addresses == where]
            if order != "release" and where in released:
                self._acquire(warps_of(own), columns.imported(released[where]))
            if order != "acquire":
                self._release(own, released.setdefault(where, columns.new_clock()))
                released[where][SEEN, ACQUIRED] = 1
        before[mask] = self._port(threads, False).update(space, addresses, values, combine)
        return before

    # Asynchronous units

    def engine(self, queue: Queue, thread: int = 0) -> Port:
        if queue == "store":
            reader = self._actor(STORE_READS, thread, FENCED_SHARED)
            return Port(self.block, self.place, reader, self._actor(STORE_WRITES, thread, FENCED_GLOBAL), True)
        # Each of the four warps reads for itself, so the GEMM may rely only on what all of them know.
        actor = self._actor(WGMMAS, 0, FENCED_SHARED)._replace(clocks=self.group.clocks.min(axis=0, keepdims=True))
        return Port(self.block, self.place, actor, actor, True)

    def loader(self, thread: Any, barrier: int, size: int, is_tma: bool = True) -> Port:
        target, group = self._mbarrier(barrier), self.group
        stamps = np.full(128, stamp(target.agent, target.time, self.place.number))
        target.update(0, -size)
        actor = Actor(group.clocks, group.columns, stamps, group.authors, thread)
        if is_tma:
            return Port(
                self.block, self.place, actor._replace(sees=FENCED_SHARED), actor._replace(sees=FENCED_GLOBAL), True
            )
        clocks = group.clocks.copy()  # st.async needs no proxy fence, but may follow an access that one has ended
        clocks[:, SEEN] = np.maximum(clocks[:, SEEN], clocks[:, FENCED_SHARED])
        return Port(self.block, self.place, actor._replace(clocks=clocks), actor, True)

    def _queues(self, queue: Queue) -> Iterator[tuple[Any, int, list[int]]]:
        """For each queue of the running threads: the warps that it serves, its agent, and its committed groups."""
        group = self.group
        if queue == "wgmma":
            yield _ALL_WARPS, group.agents[0] + WGMMAS, group.committed[queue, 0]
        elif queue == "copy":
            yield from (
                (warp, group.agents[warp] + COPIES, group.committed[queue, warp]) for warp in self.warps().tolist()
            )
        else:
            for (thread,) in self.threads():
                yield thread // 32, group.agents[thread // 32] + STORE_READS, group.committed[queue, thread]

    def commit(self, queue: Queue) -> None:
        for _, agent, groups in self._queues(queue):
            groups.append(int(self.gpu.now[agent]))
            self.gpu.now[agent : agent + 1 + (queue == "store")] += 1

    def drain(self, queue: Queue, pending: int, reads_only: bool = False) -> None:
        for warps, agent, groups in self._queues(queue):
            if len(groups) > pending:
                time, clocks = groups[-1 - pending], self.group.clocks
                rows = GENERIC if queue == "copy" else _ALL_ROWS
                for ended in range(agent, agent + 1 + (queue == "store" and not reads_only)):
                    clocks[warps, rows, ended] = np.maximum(clocks[warps, rows, ended], time)
                if queue == "wgmma":
                    for array in self.group.arrays.values():
                        array.end_loans(time)

    def _own_accesses(self, threads: Array) -> tuple[Array, Array]:
        """The columns of these threads, and the present times that cover all that they have done."""
        return self.group.thread_columns[threads], self.gpu.now[self.group.thread_agents[threads]]

    def fence_proxy(self, everywhere: bool) -> None:
        threads, warps, clocks = np.flatnonzero(self.active()) % 128, self.warps(), self.group.clocks
        columns, times = self._own_accesses(threads)
        for row in (FENCED_SHARED, FENCED_GLOBAL) if everywhere else (FENCED_SHARED,):
            clocks[warps, row] = np.maximum(clocks[warps, row], clocks[warps, SEEN])
            clocks[threads >> 5, row, columns] = times
        self.group.tick(warps)

    # Barriers

    def _whole_warps(self) -> Array:
        return (32 * self.warps()[:, None] + np.arange(32)).ravel()

    def sync_warp(self) -> None:
        threads = self._whole_warps()
        columns, times = self._own_accesses(threads)
        self.group.clocks[threads >> 5, GENERIC, columns] = times[:, None]
        self.group.tick(self.warps())

    def _clock_of(self, threads: Array, warps: Array) -> Array:
        clock = self.group.clocks[warps].max(axis=0)
        columns, times = self._own_accesses(threads)
        clock[GENERIC, columns] = times
        return clock

    def _release(self, threads: Array, into: Array, *rows: slice) -> None:
        """Hands on what these threads have done and what their warps know: in some `rows` of the clock, or in all."""
        warps = warps_of(threads)
        clock = self._clock_of(threads, warps)
        for part in rows or (_ALL_ROWS,):
            np.maximum(into[part], clock[part], out=into[part])
        self.group.tick(warps)
        self.gpu.changes += 1

    def _acquire(self, warps: Array, clock: Array) -> None:
        self.group.clocks[warps] = np.maximum(self.group.clocks[warps], clock)

    def init_mbarrier(self, address: int, count: int) -> None:
        self.block.add_mbarrier(address, count)

    def _mbarrier(self, address: int) -> Mbarrier:
        found = self.block.cluster.block_at(address).mbarriers.get(address)
        if found is None:
            raise SimulationError("out of bounds", "no mbarrier lies at this index")
        return found

    def _by_barrier(self, address: Any, value: Any) -> Iterator[tuple[int, int, Array]]:
        """Each address and value, with the threads that have them."""
        if not np.ndim(address) and not np.ndim(value):
            yield int(address), int(value), np.flatnonzero(self.active()) % 128
            return
        _, (threads, addresses, values) = self._running(address, value)
        for pair in sorted(set(zip(addresses.tolist(), values.tolist(), strict=True))):
            yield *pair, threads[(addresses == pair[0]) & (values == pair[1])]

    def arrive(self, address: Any, arrivals: int = 1, expected_bytes: Any = 0, cluster_scope: bool = False) -> None:
        for where, size, threads in self._by_barrier(address, expected_bytes):
            barrier = self._mbarrier(where)
            if where >> RANK_SHIFT != self.rank:
                self._arrive_remotely(where, threads, cluster_scope)
            elif arrivals:
                self._release(threads, barrier.gathered)
            barrier.update(threads.size * arrivals, threads.size * size)

    def _arrive_remotely(self, address: int, threads: Array, cluster_scope: bool) -> None:
        """At the block's scope, another block learns only of accesses that a wait or a proxy fence has ended."""
        barrier, visits = self._mbarrier(address), self.block.cluster.block_at(address).visits
        visits.update(
            zip(self.group.thread_agents[threads].tolist(), self._actor(WARP, 0).stamps[threads], strict=True)
        )
        if cluster_scope:
            if barrier.gathered_in_cluster is None:
                barrier.gathered_in_cluster = self.group.columns.new_clock()
            self._release(threads, barrier.gathered_in_cluster)
        self._release(threads, barrier.gathered, _ORDER_ALONE, FENCED)

    def arrive_after_copies(self, address: Any, arrivals: int = 1) -> None:
        for where, _, threads in self._by_barrier(address, 0):
            barrier, agents = self._mbarrier(where), self.group.agents[warps_of(threads)] + COPIES
            barrier.gathered[:FENCED_GLOBAL, agents] = self.gpu.now[agents]  # so published, they need no proxy fence
            self.gpu.now[agents] += 1
            self._release(threads, barrier.gathered, _ORDER_ALONE, FENCED)
            barrier.update(threads.size * arrivals, 0)

    def phase_obstacle(self, address: Any, parity: Any) -> Mbarrier | None:
        pairs = self._by_barrier(address, parity) if address.ndim or parity.ndim else [(int(address), int(parity))]
        for where, wanted, *_ in pairs:
            if not (barrier := self._mbarrier(where)).has_passed(wanted):
                return barrier
        return None

    def pass_phase(self, address: Any, cluster_scope: bool) -> None:
        for where, _, threads in self._by_barrier(address, 0):
            barrier, warps = self._mbarrier(where), warps_of(threads)
            self._acquire(warps, barrier.released)
            if cluster_scope and barrier.released_in_cluster is not None:
                self._acquire(warps, barrier.released_in_cluster)

    def join_barrier(self, number: int | None, threads: int, relaxed: bool = False) -> None:
        cluster, warps = self.block.cluster, self.warps()
        if number is None:
            everyone = 32 * sum(block.live_warps() for block in cluster.blocks)
            current = cluster.round = cluster.round or Round("the cluster's barrier", everyone, cluster.columns)
        else:
            current = self.block.rounds.get(number) or Round(f"named barrier {number}", threads, cluster.columns)
            self.block.rounds[number] = current
            if threads != current.threads or current.arrived + 32 * warps.size > threads:
                raise SimulationError(
                    "wrong count", f"{32 * warps.size} threads come, expecting {threads}, to {current}"
                )
        current.arrived += 32 * warps.size
        self._release(self._whole_warps(), current.gathered, _ORDER_ALONE if relaxed else _ALL_ROWS)
        self.group.joined.update({(warp, number): current for warp in warps.tolist()})
        cluster.settle()

    def _rounds(self, number: int | None) -> Iterator[tuple[int, Round]]:
        for warp in self.warps().tolist():
            if (warp, number) not in self.group.joined:
                raise SimulationError("deadlock", "this waits at the cluster's barrier without having arrived there")
            yield warp, self.group.joined[warp, number]

    def barrier_obstacle(self, number: int | None) -> Round | None:
        return next((joined for _, joined in self._rounds(number) if not joined.complete), None)

    def pass_barrier(self, number: int | None) -> None:
        for warp, joined in self._rounds(number):
            np.maximum(self.group.clocks[warp], joined.gathered, out=self.group.clocks[warp])

"""A strand: the threads of a warpgroup that stand at the same place. It is the hardware that instructions see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import uint32
from tilewright._ir.expr import Var
from tilewright._ir.instructions.base import RANK_SHIFT, Array, Queue
from tilewright._ir.source import SimulationError, Site
from tilewright._simulator.barriers import Mbarrier, Round
from tilewright._simulator.ports import Port
from tilewright._simulator.registers import THREADS, Loan, RegisterArray
from tilewright._simulator.shadow import ACQUIRED, FENCED, SEEN, Actor, stamp
from tilewright._simulator.state import COPIES, PRODUCTS, STORE_READS, STORE_WRITES, WARP, Warpgroup

_WARP_OF = THREADS // 32
_ALL_WARPS = np.arange(4)
_EVERYONE = np.ones(128, bool)


class Place(NamedTuple):
    """A statement's line, its number in stamps, and the addresses of the tiles that it names."""

    site: Site | None
    number: int
    owners: frozenset[int]


class Words:
    def __init__(self, strand: Strand, array: RegisterArray, start: Any, count: int) -> None:
        self.strand, self.array, self.start, self.count = strand, array, start, count

    def get(self) -> Array:
        return np.stack([self.array.get(self.start + word, uint32, self.strand.mask) for word in range(self.count)])

    def set(self, words: Array) -> None:
        for word in range(self.count):
            self.array.set(self.start + word, words[word], uint32, self.strand.mask)

    def lend(self, written: bool) -> Array:
        group, start = self.strand.group, int(self.start)
        time = int(group.block.gpu.now[group.agents[0] + PRODUCTS])
        self.array.loans[Loan(start, start + self.count, written)] = time, self.strand.place.site
        return self.array.words[start : start + self.count]


class Strand:
    """`mask` marks the running threads, and is None for all. Inside an array operation it has a row for each turn."""

    def __init__(self, group: Warpgroup, values: dict[Var, Any], mask: Array | None, counter: int = 0) -> None:
        self.group, self.values, self.mask, self.counter = group, values, mask, counter
        self.members = mask  # the mask between steps
        self.block, self.gpu, self.rank = group.block, group.block.gpu, group.block.rank
        self.place = Place(None, 0, frozenset())
        self.waits_for: object = None

    # Threads

    def active(self) -> Array:
        return _EVERYONE if self.mask is None else self.mask

    def warps(self) -> Array:
        return _ALL_WARPS if self.mask is None else np.flatnonzero(self.mask.reshape(-1, 4, 32).any(axis=(0, 2)))

    def _running(self, *values: Any, where: Any = True) -> tuple[Array, list[Array]]:
        """The mask, and the threads' numbers and their values, flat."""
        mask, *arrays = np.broadcast_arrays(self.active() & where, THREADS, *values)
        return mask, [array[mask] for array in arrays]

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

    def _actor(self, offset: int, warp: Any, sees: int = SEEN) -> Actor:
        agents = self.group.agents + offset
        return Actor(self.group.clocks, stamp(agents, self.gpu.now[agents], self.place.number), warp, sees)

    def _port(self, threads: Array, queued: bool) -> Port:
        actor = self._actor(COPIES if queued else WARP, _WARP_OF[threads])
        return Port(self, actor, actor, queued)

    def load(self, space: Scope, address: Any, width: int, where: Any = True, queued: bool = False) -> Array:
        mask, (threads, addresses) = self._running(address, where=where)
        data = np.zeros((*mask.shape, width), np.uint8)
        data[mask] = self._port(threads, queued).read(space, addresses, width)
        return data

    def store(self, space: Scope, address: Any, data: Array, queued: bool = False) -> None:
        mask, (threads, addresses, _) = self._running(address, data[..., 0])
        self._port(threads, queued).write(space, addresses, np.broadcast_to(data, (*mask.shape, data.shape[-1]))[mask])

    def update(self, space: Scope, address: Any, value: Any, combine: Any, order: str) -> Array:
        mask, (threads, addresses, values) = self._running(address, value)
        before, released, warps = np.zeros(mask.shape, values.dtype), self.gpu.released, self.warps()
        for where in set(addresses.tolist()) if order != "relaxed" else ():
            if order != "release" and where in released:
                self._acquire(warps, released[where])
            if order != "acquire":
                self._release(warps, released.setdefault(where, np.zeros_like(self.group.clocks[0])))
                released[where][SEEN, ACQUIRED] = 1
        before[mask] = self._port(threads, False).update(space, addresses, values, combine)
        return before

    # Asynchronous units

    def engine(self, queue: Queue, thread: int = 0) -> Port:
        if queue == "store":
            reads, writes = (self._actor(offset, thread // 32, FENCED) for offset in (STORE_READS, STORE_WRITES))
            return Port(self, reads, writes, True)
        # Each of the four warps reads for itself, so the product may rely only on what all of them know.
        actor = self._actor(PRODUCTS, 0, FENCED)._replace(clocks=self.group.clocks.min(axis=0, keepdims=True))
        return Port(self, actor, actor, True)

    def loader(self, thread: int, barrier: int, size: int) -> Port:
        target = self._mbarrier(barrier)
        stamps = np.full(4, stamp(target.agent, target.time, self.place.number))
        target.update(0, -size)
        actor = Actor(self.group.clocks, stamps, thread // 32, FENCED)
        return Port(self, actor, actor, True)

    def _queues(self, queue: Queue) -> Iterator[tuple[Any, int, list[int]]]:
        """For each queue of the running threads: the warps that it serves, its agent, and its committed groups."""
        group = self.group
        if queue == "product":
            yield _ALL_WARPS, group.agents[0] + PRODUCTS, group.committed[queue, 0]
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
                rows = slice(SEEN + 1 if queue == "copy" else None)
                for ended in range(agent, agent + 1 + (queue == "store" and not reads_only)):
                    clocks[warps, rows, ended] = np.maximum(clocks[warps, rows, ended], time)
                if queue == "product":
                    for array in self.group.arrays.values():
                        array.end_loans(time)

    def fence_proxy(self) -> None:
        warps = self.warps()
        self.group.clocks[warps, FENCED] = self.group.clocks[warps, SEEN]
        self.group.tick(warps)

    # Barriers

    def _release(self, warps: Array, into: Array) -> None:
        np.maximum(into, self.group.clocks[warps].max(axis=0), out=into)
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

    def _by_barrier(self, address: Any, value: Any) -> Iterator[tuple[int, int, int, Array]]:
        """Each address and value, with the number of threads that have them and those threads' warps."""
        if not np.ndim(address) and not np.ndim(value):
            yield int(address), int(value), int(np.count_nonzero(self.active())), self.warps()
            return
        _, (threads, addresses, values) = self._running(address, value)
        for pair in sorted(set(zip(addresses.tolist(), values.tolist(), strict=True))):
            chosen = threads[(addresses == pair[0]) & (values == pair[1])]
            yield *pair, chosen.size, np.unique(chosen // 32)

    def arrive(self, address: Any, arrivals: int = 1, expected_bytes: Any = 0, after_copies: bool = False) -> None:
        for where, size, count, warps in self._by_barrier(address, expected_bytes):
            barrier = self._mbarrier(where)
            if after_copies:  # data published this way needs no proxy fence
                agents = self.group.agents[warps] + COPIES
                barrier.gathered[:, agents] = self.gpu.now[agents]
                self.gpu.now[agents] += 1
            if where >> RANK_SHIFT != self.rank:
                visits, stamps = self.block.cluster.block_at(where).visits, self._actor(WARP, 0).stamps
                visits.update(zip(self.group.agents[warps].tolist(), stamps[warps], strict=True))
            if arrivals:
                self._release(warps, barrier.gathered)
            barrier.update(count * arrivals, count * size)

    def phase_obstacle(self, address: Any, parity: Any) -> Any:
        pairs = self._by_barrier(address, parity) if address.ndim or parity.ndim else [(int(address), int(parity))]
        for where, wanted, *_ in pairs:
            if not (barrier := self._mbarrier(where)).has_passed(wanted):
                return barrier
        return None

    def pass_phase(self, address: Any) -> None:
        for where, _, _, warps in self._by_barrier(address, 0):
            self._acquire(warps, self._mbarrier(where).released)

    def join_barrier(self, number: int | None, threads: int) -> None:
        cluster, warps, agents = self.block.cluster, self.warps(), self.gpu.now.size
        if number is None:
            everyone = 32 * sum(block.live_warps() for block in cluster.blocks)
            current = cluster.round = cluster.round or Round("the cluster's barrier", everyone, agents)
        else:
            current = self.block.rounds.get(number) or Round(f"named barrier {number}", threads, agents)
            self.block.rounds[number] = current
            if threads != current.threads or current.arrived + 32 * warps.size > threads:
                raise SimulationError(
                    "wrong count", f"{32 * warps.size} threads come, expecting {threads}, to {current}"
                )
        current.arrived += 32 * warps.size
        self._release(warps, current.gathered)
        self.group.joined.update({(warp, number): current for warp in warps.tolist()})
        cluster.settle()

    def _rounds(self, number: int | None) -> Iterator[tuple[int, Round]]:
        for warp in self.warps().tolist():
            if (warp, number) not in self.group.joined:
                raise SimulationError("deadlock", "this waits at the cluster's barrier without having arrived there")
            yield warp, self.group.joined[warp, number]

    def barrier_obstacle(self, number: int | None) -> Any:
        return next((joined for _, joined in self._rounds(number) if not joined.complete), None)

    def pass_barrier(self, number: int | None) -> None:
        for warp, joined in self._rounds(number):
            np.maximum(self.group.clocks[warp], joined.gathered, out=self.group.clocks[warp])

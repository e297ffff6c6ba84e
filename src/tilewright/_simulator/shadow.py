"""Finds races with vector clocks: remembers who last touched each piece of a buffer, and when.

An *agent* is whatever acts in order: a warp, one of its asynchronous queues, or the copies that land on one mbarrier.
A warp's clock holds, for each agent, the latest of its times that the warp is known to come after. The clock has a
second row for what TMA and `wgmma` may see, which ordinary stores join only through a proxy fence.

A block takes over the agents of the one whose place it gets, so that clocks stay short. That must not order the two:
only atomics can, so a clock's last entry says whether it has acquired anything from one.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tilewright._ir.instructions.base import Array
from tilewright._ir.source import SimulationError, Site

SEEN, FENCED = 0, 1
ACQUIRED = -1
_AGENT_SHIFT, _TIME_SHIFT = 16, 36


def stamp(agent: Any, time: Any, site: int) -> Any:
    return np.int64(time) << _TIME_SHIFT | np.int64(agent) << _AGENT_SHIFT | site


def agent_of(stamps: Any) -> Any:
    return stamps >> _AGENT_SHIFT & (1 << _TIME_SHIFT - _AGENT_SHIFT) - 1


def time_of(stamps: Any) -> Any:
    return stamps >> _TIME_SHIFT


class Names:
    """Says whose a stamp is."""

    def __init__(self, sites: list[Site | None], agents: int) -> None:
        self.sites = sites
        self.since = np.zeros(agents, np.int32)  # the time at which each agent passed to its present block
        self.have_changed = False
        self._names: dict[int, list[tuple[int, str]]] = defaultdict(list)

    def give(self, agent: int, time: int, name: str) -> None:
        if self._names[agent]:
            self.since[agent], self.have_changed = time, True
        self._names[agent].append((time, name))

    def is_of_a_former_block(self, stamps: Any) -> Any:
        return (stamps != 0) & (time_of(stamps) < self.since[agent_of(stamps)])

    def site(self, of: Any) -> Site | None:
        return self.sites[int(of) & (1 << _AGENT_SHIFT) - 1]

    def agent(self, of: Any) -> str:
        return next(name for time, name in reversed(self._names[int(agent_of(of))]) if time <= time_of(of))


class Actor(NamedTuple):
    """Who makes an access. `warp` picks the clock and the stamp: one number, or one for each address."""

    clocks: Array  # [warp, SEEN or FENCED, agent]
    stamps: Array  # [warp]
    warp: Any
    sees: int = SEEN


class Shadow:
    """The history of one buffer, in granules as fine as its narrowest access so far."""

    def __init__(self, name: str, size: int, names: Names, outlives_blocks: bool) -> None:
        self.name, self.names, self.outlives_blocks = name, names, outlives_blocks
        self.shift = 4
        self.writes = np.zeros(-(-size // 16), np.int64)
        self.reads: dict[int, Array] = {}

    def _granules(self, offsets: Array, width: int, actor: Actor) -> tuple[Array, Any]:
        shift = width.bit_length() - 1
        if shift < self.shift:
            factor, self.shift = 1 << self.shift - shift, shift
            self.writes = self.writes.repeat(factor)
            self.reads = {agent: row.repeat(factor) for agent, row in self.reads.items()}
        if shift == self.shift:
            return offsets >> shift, actor.warp
        parts = 1 << shift - self.shift
        warp = actor.warp.repeat(parts) if np.ndim(actor.warp) else actor.warp
        return ((offsets >> self.shift)[:, None] + np.arange(parts)).ravel(), warp

    @property
    def _may_hold_former_blocks(self) -> bool:
        return self.outlives_blocks and self.names.have_changed

    def _unordered(self, earlier: Any, actor: Actor, warp: Any, row: int) -> Any:
        unordered = time_of(earlier) > actor.clocks[warp, row, agent_of(earlier)]
        if self._may_hold_former_blocks:
            unordered |= self.names.is_of_a_former_block(earlier) & (actor.clocks[warp, SEEN, ACQUIRED] == 0)
        return unordered

    def _check(
        self, earlier: Array, actor: Actor, warp: Any, row: int, verbs: tuple[str, str], matters: Any = True
    ) -> None:
        unordered = self._unordered(earlier, actor, warp, row) & matters
        if not unordered.any():
            return
        first = int(unordered.argmax())
        theirs, warp = earlier[first], warp[first] if np.ndim(warp) else warp
        ours, names = actor.stamps[warp], self.names
        story = f"{names.agent(ours)} {verbs[0]} `{self.name}`, which {names.agent(theirs)} {verbs[1]}"
        if not self._unordered(theirs, actor, warp, SEEN):
            kind, advice = "missing proxy fence", "the writer needs T.fence_proxy_async() before its barrier"
        else:
            kind, advice = "race", "no barrier or wait orders the two"
        raise SimulationError(kind, f"{story}: {advice}", names.site(ours), names.site(theirs))

    def read(self, offsets: Array, width: int, actor: Actor, verb: str = "reads") -> bool:
        """Returns whether all of it had been written."""
        granules, warp = self._granules(offsets, width, actor)
        earlier = self.writes[granules]
        self._check(earlier, actor, warp, actor.sees, (verb, "writes"))
        for reader in range(int(np.min(warp)), int(np.max(warp)) + 1):
            agent = int(agent_of(actor.stamps[reader]))
            if agent not in self.reads:
                self.reads[agent] = np.zeros(self.writes.size, np.int64)
            self.reads[agent][granules[warp == reader] if np.ndim(warp) else granules] = actor.stamps[reader]
        return bool(earlier.all())

    def write(self, offsets: Array, width: int, actor: Actor, changes: Any = True) -> None:
        """Two unordered stores of the same value are no race, so only those that `changes` marks meet earlier ones."""
        granules, warp = self._granules(offsets, width, actor)
        if np.ndim(changes):
            changes = changes.repeat(granules.size // offsets.size)
        self._check(self.writes[granules], actor, warp, actor.sees, ("writes", "also writes"), changes)
        for agent, row in self.reads.items():
            earlier = row[granules]
            if self._may_hold_former_blocks or time_of(earlier.max()) > actor.clocks[:, SEEN, agent][warp].min():
                self._check(earlier, actor, warp, SEEN, ("writes", "reads"))
        self.writes[granules] = actor.stamps[warp]

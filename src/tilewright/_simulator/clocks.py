"""Vector clocks, and the stamps that say who made an access and when.

An *agent* is whatever acts in order: a warp, one of its asynchronous queues, or the copies that land on one mbarrier.
A warp's clock has a column for each agent, with the latest of its times that the warp is known to come after. A warp
is no scope in PTX's memory model, so the threads of its own cluster have a column each as well.

Coming after an access is not yet seeing it, so a clock has a row for each degree of order.

A block takes over the agents of the one whose place it gets, so that clocks stay short. That must not order the two:
only atomics can, so a clock's last column says whether it has acquired anything from one.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tilewright._ir.instructions.base import Array
from tilewright._ir.source import Site

ORDERED = 0  # it ran earlier
SEEN = 1  # and was released and acquired at a scope that holds both sides
FENCED_SHARED = 2  # a proxy fence has shown it to TMA and wgmma, if it was in shared memory
FENCED_GLOBAL = 3  # the same, in global memory
ROWS = 4
GENERIC = slice(ORDERED, SEEN + 1)
FENCED = slice(FENCED_SHARED, ROWS)
ACQUIRED = -1

_LANE_SHIFT, _AGENT_SHIFT, _TIME_SHIFT = 16, 21, 39


def stamp(agent: Any, time: Any, site: int, lane: Any = 0) -> Any:
    return np.int64(time) << _TIME_SHIFT | np.int64(agent) << _AGENT_SHIFT | np.int64(lane) << _LANE_SHIFT | site


def restamped(stamps: Array, agent_offset: int, times: Array, site: int) -> Array:
    """From stamps with no time and no site, those of the agents so far behind theirs."""
    return stamps + (times.astype(np.int64) << _TIME_SHIFT) + (agent_offset << _AGENT_SHIFT | site)


def warps_of(threads: Any) -> Any:
    """Each warp that one thread, or an array of them, has a part in."""
    return np.bincount(threads >> 5).nonzero()[0] if isinstance(threads, np.ndarray) else np.array([threads >> 5])


def agent_of(stamps: Any) -> Any:
    return stamps >> _AGENT_SHIFT & (1 << _TIME_SHIFT - _AGENT_SHIFT) - 1


def author_of(stamps: Any) -> Any:
    """The agent and its lane, as one number."""
    return stamps >> _LANE_SHIFT & (1 << _TIME_SHIFT - _LANE_SHIFT) - 1


def time_of(stamps: Any) -> Any:
    return stamps >> _TIME_SHIFT


class Columns:
    """Where the clocks of one cluster keep each stamp's author: the agents, its own threads, and `ACQUIRED`."""

    def __init__(self, agents: int, warp_agents: Array) -> None:
        self.warp_agents, self.threads = warp_agents, slice(agents, agents + 32 * warp_agents.size)
        self.count = self.threads.stop + 1
        self._first, self._lane_mask = np.arange(agents), np.zeros(agents, np.int64)
        self._first[warp_agents] = np.arange(self.threads.start, self.threads.stop, 32)
        self._lane_mask[warp_agents] = 31

    def of(self, stamps: Any) -> Any:
        agents = agent_of(stamps)
        return self._first[agents] + (stamps >> _LANE_SHIFT & self._lane_mask[agents])

    def new_clock(self) -> Array:
        return np.zeros((ROWS, self.count), np.int32)

    def imported(self, clock: Array) -> Array:
        """A clock that any cluster may have added to. Only its agents mean something here, each for all its lanes."""
        own = clock.copy()
        own[:, self.threads] = clock[:, self.warp_agents].repeat(32, axis=1)
        return own


class Actor(NamedTuple):
    """Who makes an access. `thread` picks the clock and the stamp: one number, or one for each address."""

    clocks: Array  # [warp, row, column]
    columns: Columns
    stamps: Array  # [thread]
    authors: Array  # [thread]: each as the author of its own loads and stores, which it always sees
    thread: Any
    sees: int = SEEN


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
        return self.sites[int(of) & (1 << _LANE_SHIFT) - 1]

    def agent(self, of: Any) -> str:
        return next(name for time, name in reversed(self._names[int(agent_of(of))]) if time <= time_of(of))

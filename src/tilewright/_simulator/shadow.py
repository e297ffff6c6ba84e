"""Finds races: remembers who last touched each granule of a buffer, and when."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tilewright._ir.instructions.base import Array
from tilewright._ir.source import SimulationError
from tilewright._simulator.clocks import (
    ACQUIRED,
    FENCED_GLOBAL,
    ORDERED,
    SEEN,
    Actor,
    Names,
    agent_of,
    author_of,
    time_of,
    warps_of,
)

# Accesses that never conflict with their own kind: a load, an acquiring load, an atomic, and a reducing TMA store.
Use = Literal["reads", "polls", "updates", "adds to"]
# Strong accesses get along if they go through the same proxy. Every use also conflicts with a plain write.
_CONFLICTS: dict[Use, tuple[Use, ...]] = {
    "reads": ("updates", "adds to"),
    "polls": ("adds to",),
    "updates": ("reads", "adds to"),
    "adds to": ("reads", "polls", "updates"),
}
_PAGE_SHIFT = 12
_DENSE_BYTES = 1 << 22  # a larger buffer has a history only for the pages that are touched


class Shadow:
    """The history of one buffer, in granules as fine as its narrowest access so far."""

    def __init__(self, name: str, size: int, names: Names, outlives_blocks: bool) -> None:
        self.name, self.names, self.outlives_blocks = name, names, outlives_blocks
        self.shift = 4
        self.pages: dict[int, int] | None = {} if size > _DENSE_BYTES else None
        self.writes = np.zeros(size + 15 >> 4 if self.pages is None else 0, np.int64)
        self.uses: dict[Use, dict[int, Array]] = defaultdict(dict)  # each agent's last of each kind

    def _reshape(self, change: Callable[[Array], Array]) -> None:
        self.writes = change(self.writes)
        for rows in self.uses.values():
            rows.update({agent: change(row) for agent, row in rows.items()})

    def _packed(self, offsets: Array, pages: dict[int, int]) -> Array:
        touched, which = np.unique(offsets >> _PAGE_SHIFT, return_inverse=True)
        places = np.array([pages.setdefault(page, len(pages)) for page in touched.tolist()])
        needed = len(pages) << _PAGE_SHIFT - self.shift
        if needed > self.writes.size:
            self._reshape(lambda row: np.pad(row, (0, 2 * needed - row.size)))
        return places[which] << _PAGE_SHIFT | offsets & (1 << _PAGE_SHIFT) - 1

    def _granules(self, offsets: Array, width: int, actor: Actor) -> tuple[Array, Any]:
        shift = width.bit_length() - 1
        if shift < self.shift:
            factor, self.shift = 1 << self.shift - shift, shift
            self._reshape(lambda row: row.repeat(factor))
        if self.pages is not None:
            offsets = self._packed(offsets, self.pages)
        if shift == self.shift:
            return offsets >> shift, actor.thread
        parts = 1 << shift - self.shift
        thread = actor.thread.repeat(parts) if np.ndim(actor.thread) else actor.thread
        return ((offsets >> self.shift)[:, None] + np.arange(parts)).ravel(), thread

    def _unordered(self, earlier: Any, actor: Actor, thread: Any, row: int) -> Any:
        unordered = time_of(earlier) > actor.clocks[thread >> 5, row, actor.columns.of(earlier)]
        if row <= SEEN and np.count_nonzero(unordered):
            unordered &= author_of(earlier) != actor.authors[thread]
        if self.outlives_blocks and self.names.have_changed:
            unordered |= self.names.is_of_a_former_block(earlier) & (actor.clocks[thread >> 5, SEEN, ACQUIRED] == 0)
        return unordered

    def _check(self, earlier: Array, actor: Actor, thread: Any, verbs: tuple[str, str], matters: Any = True) -> None:
        if not np.count_nonzero(earlier):
            return
        unordered = self._unordered(earlier, actor, thread, actor.sees) & matters
        if np.count_nonzero(unordered):
            first = int(unordered.argmax())
            raise self._report(earlier[first], actor, thread[first] if np.ndim(thread) else thread, verbs)

    def _report(self, theirs: Any, actor: Actor, thread: int, verbs: tuple[str, str]) -> SimulationError:
        ours, names = actor.stamps[thread], self.names
        other = names.agent(theirs)
        if not self._unordered(theirs, actor, thread, SEEN):
            fence = (
                "T.fence_proxy_async(global_memory=True)" if actor.sees == FENCED_GLOBAL else "T.fence_proxy_async()"
            )
            kind, advice = "missing proxy fence", f"the earlier one needs {fence} before its barrier"
        elif not self._unordered(theirs, actor, thread, ORDERED):
            kind = "missing release"
            advice = (
                "the arrival between them does not release it. Another block's barrier needs cluster_scope=True in "
                "the arrival and the wait, and T.mbarrier_arrive_after_copies releases only the copies"
            )
        elif other == names.agent(ours) and author_of(theirs) != author_of(ours):
            kind, advice, other = "race", "no T.sync_warp() orders the two", "another of its threads"
        else:
            kind, advice = "race", "no barrier or wait orders the two"
        story = f"{names.agent(ours)} {verbs[0]} `{self.name}`, which {other} {verbs[1]}"
        return SimulationError(kind, f"{story}: {advice}", names.site(ours), names.site(theirs))

    def use(self, kind: Use, offsets: Array, width: int, actor: Actor) -> bool:
        """Returns whether all of it had been written."""
        granules, thread = self._granules(offsets, width, actor)
        earlier = self.writes[granules]
        self._check(earlier, actor, thread, (kind, "writes"))
        for other in _CONFLICTS[kind]:
            for row in self.uses.get(other, {}).values():
                self._check(row[granules], actor, thread, (kind, other))

        stamps, warps, rows = actor.stamps[thread], thread >> 5, self.uses[kind]
        for warp in warps_of(thread).tolist():
            agent = agent_of(int(actor.stamps[32 * warp]))
            if agent not in rows:
                rows[agent] = np.zeros(self.writes.size, np.int64)
            if isinstance(thread, np.ndarray):
                own = warps == warp
                rows[agent][granules[own]] = stamps[own]
            else:
                rows[agent][granules] = stamps
        return np.count_nonzero(earlier) == earlier.size

    def write(self, offsets: Array, width: int, actor: Actor, changes: Any = True) -> None:
        """Two unordered stores of the same value are no race, so only those that `changes` marks meet earlier ones."""
        granules, thread = self._granules(offsets, width, actor)
        if np.ndim(changes):
            changes = changes.repeat(granules.size // offsets.size)
        self._check(self.writes[granules], actor, thread, ("writes", "also writes"), changes)
        for kind, rows in self.uses.items():
            for row in rows.values():
                self._check(row[granules], actor, thread, ("writes", kind))
        self.writes[granules] = actor.stamps[thread]

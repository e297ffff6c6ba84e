"""Memory accesses with all their checks, by threads or by the asynchronous units."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright._ir.buffers import Scope
from tilewright._ir.instructions.base import RANK_SHIFT, Array
from tilewright._ir.source import SimulationError, Site
from tilewright._simulator.clocks import Actor, agent_of, warps_of
from tilewright._simulator.memory import Segment
from tilewright._simulator.state import Block


class Place(NamedTuple):
    """A statement's line, its number in stamps, and the addresses of the tiles that it names."""

    site: Site | None
    number: int
    owners: frozenset[int]


@dataclass
class Port:
    """`in_shared` and `in_global` differ for a TMA store, whose reads can be awaited before its writes."""

    block: Block
    place: Place
    in_shared: Actor
    in_global: Actor
    asynchronous: bool

    def _parts(self, space: Scope, addresses: Array, width: int) -> Iterator[tuple[Segment, Any, Actor]]:
        block = self.block
        if space is Scope.GLOBAL:
            yield from block.gpu.memory.split(addresses, width, self.in_global)
            return
        owners = self.place.owners
        for segment, share, actor in block.cluster.memory.split(addresses, width, self.in_shared):
            target = block.cluster.block_at(segment.start)
            if (owners and segment.start % (1 << RANK_SHIFT) not in owners) or (
                target is not block and space is Scope.SHARED
            ):
                raise SimulationError("out of bounds", f"this access leaves its tile and lands in `{segment.name}`")
            if self.asynchronous or target is not block:
                for visit in actor.stamps[warps_of(actor.thread) << 5].tolist():
                    target.visits[agent_of(visit)] = visit
            yield segment, share, actor

    def read(self, space: Scope, addresses: Array, width: int) -> Array:
        data, gpu = np.empty((addresses.size, width), np.uint8), self.block.gpu
        for segment, share, actor in self._parts(space, addresses, width):
            mine = addresses[share]
            written = segment.shadow is None or segment.shadow.use("reads", mine - segment.base, width, actor)
            if not written and space is not Scope.GLOBAL:
                gpu.unwritten_reads.setdefault(segment.name, self.place.site)
            data[share] = segment.get(mine, width)
        return data

    def write(self, space: Scope, addresses: Array, data: Array, atomic: bool = False) -> None:
        """An `atomic` write adds `data`, which then has its own type."""
        width, gpu = data.shape[-1] * data.itemsize, self.block.gpu
        gpu.changes += 1
        for segment, share, actor in self._parts(space, addresses, width):
            mine, new = addresses[share], data[share]
            old = segment.get(mine, width)
            if atomic:
                segment.watch().use("adds to", mine - segment.base, width, actor)
                new = (old.view(data.dtype) + new).view(np.uint8)
            else:
                segment.watch().write(mine - segment.base, width, actor, self.asynchronous or (old != new).any(axis=1))
            segment.put(mine, new)
            if not self.asynchronous and (segment.get(mine, width) != new).any():
                raise SimulationError(
                    "race", f"several threads write different values to one element of `{segment.name}`"
                )
            if space is Scope.GLOBAL:
                gpu.note_store(segment, mine, old, new, self.place.site)

    def update(self, space: Scope, addresses: Array, values: Array, combine: Any) -> Array:
        """Atomics, or without `combine` an atomic load."""
        width, gpu, before = values.itemsize, self.block.gpu, np.empty_like(values)
        for segment, share, actor in self._parts(space, addresses, width):
            mine, positions = addresses[share], np.arange(addresses.size)[share]
            shadow, old = segment.watch(), segment.get(mine, width)
            written = shadow.use("updates" if combine else "polls", mine - segment.base, width, actor)
            if not written and space is not Scope.GLOBAL:
                gpu.unwritten_reads.setdefault(segment.name, self.place.site)
            if not combine:
                before[share] = old.view(values.dtype)[:, 0]
                continue
            while positions.size:  # each round serves one thread for each address
                _, first = np.unique(addresses[positions], return_index=True)
                served, positions = positions[first], np.delete(positions, first)
                before[served] = segment.get(addresses[served], width).view(values.dtype)[:, 0]
                segment.put(addresses[served], combine(before[served], values[served])[:, None].view(np.uint8))
            new = segment.get(mine, width)
            if (new != old).any():
                gpu.changes += 1
                if space is Scope.GLOBAL:
                    gpu.note_store(segment, mine, old, new, self.place.site)
        return before

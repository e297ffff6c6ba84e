"""The scheduler: starts clusters as others end, and gives their warpgroups turns in a seeded order."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright._ir.expr import Var
from tilewright._ir.instructions.base import Array
from tilewright._ir.program import Lowered
from tilewright._ir.source import SimulationError
from tilewright._ir.statements import BLOCK, CLUSTER_RANK, SHARED_BASE, THREAD
from tilewright._simulator.barriers import Mbarrier
from tilewright._simulator.memory import Span
from tilewright._simulator.path import DivergentPath
from tilewright._simulator.state import Cluster, Gpu, Warpgroup
from tilewright._simulator.steps import Step, Steps

_FILLERS = 0xFF, 0x7B  # NaN or -1, and a huge number: no arithmetic treats both alike
_LONGEST_SPIN = 20000  # turns in which nothing changes


@dataclass
class Launch:
    """`spans` are the arguments' bytes; `find_span` answers for any other address."""

    grid: tuple[int, int, int]
    arguments: dict[Var, Any]
    spans: list[Span]
    find_span: Callable[[int], Span | None]
    sms: int
    seed: int


class Simulator:
    def __init__(self, kernel: Lowered) -> None:
        self.kernel = kernel
        with np.errstate(all="ignore"):
            self.code = Steps(kernel)

    def run(self, launch: Launch) -> None:
        """If anything unwritten is read, runs again with other bytes in it: the stores must not change."""
        first = _Run(self, launch, _FILLERS[0]).finish()
        if not first.unwritten_reads:
            return
        for segment, addresses, old in reversed(first.undo):
            segment.put(addresses, old)
        second = _Run(self, launch, _FILLERS[1]).finish()
        for ours, theirs in itertools.zip_longest(first.stores, second.stores):
            if ours != theirs:
                names = " or ".join(f"`{name}`" for name in first.unwritten_reads)
                message = f"this store depends on an element of {names} that was read before anything wrote it"
                site = next(iter(first.unwritten_reads.values()))
                raise SimulationError("unwritten memory", message, (ours or theirs)[1], site)


class _Run:
    def __init__(self, simulator: Simulator, launch: Launch, filler: int) -> None:
        program = simulator.kernel.program
        self.steps, self.launch, self.size = simulator.code.steps, launch, program.cluster
        self.slots = max(launch.sms * program.blocks_per_sm // self.size, 1)
        clusters = int(np.prod(launch.grid)) // self.size
        self.slots = clusters if program.is_cooperative else min(self.slots, clusters)
        sites = simulator.code.sites
        self.gpu = Gpu(simulator.kernel, launch.spans, launch.find_span, sites, self.slots * self.size, filler)
        self.gpu.prints = filler == _FILLERS[0]
        self.random = random.Random(launch.seed)
        self.waiting = self._clusters()
        self.groups: list[Warpgroup] = []
        self.spins = itertools.count(1)

    def _clusters(self) -> Iterator[list[tuple[int, int, int]]]:
        width, height, depth = self.launch.grid
        for z, y, x in itertools.product(range(depth), range(height), range(0, width, self.size)):
            yield [(x + rank, y, z) for rank in range(self.size)]

    def _start_cluster(self, slot: int) -> None:
        if (indices := next(self.waiting, None)) is None:
            return
        for block in Cluster(self.gpu, slot, indices).blocks:
            place = {CLUSTER_RANK: block.rank, SHARED_BASE: block.base} | dict(zip(BLOCK, block.index, strict=True))
            values = self.launch.arguments | {var: np.int32(value) for var, value in place.items()}
            for group in block.groups:
                group.paths.append(
                    DivergentPath(group, values | {THREAD: group.threads}, _simplest(group.alive.copy()))
                )
                self.groups.append(group)

    def finish(self) -> Gpu:
        for slot in range(self.slots):
            self._start_cluster(slot)
        idle = 0
        with np.errstate(all="ignore"):
            while self.groups:
                changes, order = self.gpu.changes, self.random.sample(self.groups, len(self.groups))
                # Some sit a round out, so that warpgroups drift apart.
                moved = any([self._turn(group) for group in order[: self.random.randint(1, len(order))]])  # noqa: C419
                idle = idle + 1 if self.gpu.changes == changes else 0
                if not (moved or any(self._turn(group) for group in order)) or idle > _LONGEST_SPIN:
                    raise self._deadlock()
        return self.gpu

    def _turn(self, group: Warpgroup) -> bool:
        """Run a warpgroup past a few waits. The path that is furthest back goes first, so that they meet again.

        But one that spins goes last, since it may be waiting for another warp of the same warpgroup.
        """
        moved, waits = False, self.random.randint(1, 6)
        while waits > 0 and group.paths:
            if len(group.paths) > 1:
                _merge(group)
            for path in sorted(group.paths, key=lambda path: path.last_spin):
                try:
                    passed = self._advance(path)
                except SimulationError as error:
                    error.site = error.site or path.place.site
                    raise
                if passed is not None:
                    moved, waits = True, waits - passed
                    break
            else:
                break
        return moved

    def _advance(self, path: DivergentPath) -> int | None:
        """Take one step. Returns how many waits that passed, or None if the path must wait."""
        if path.counter == len(self.steps):
            self._exit(path)
            return 0
        step = self.steps[path.counter]
        path.place = step.place
        if step.together > 1 and len(path.group.paths) > 1 and not _gather(path, step.together):
            return None
        if step.obstacle:
            path.waits_for = step.obstacle(path)
            if path.waits_for is not None:
                return None
        if step.action:
            step.action(path)
        _go_on(path, step)
        if step.spins:
            path.last_spin = next(self.spins)
        return int(step.obstacle is not None or step.gives_way)

    def _exit(self, path: DivergentPath) -> None:
        group, block = path.group, path.block
        group.paths.remove(path)
        group.alive &= ~path.active()
        self.gpu.changes += 1
        block.cluster.settle()
        if not group.paths:
            self.groups.remove(group)
            if not any(other.paths for other in block.groups):
                block.exit()
                if all(other.exited for other in block.cluster.blocks):
                    self._start_cluster(block.cluster.slot)

    def _deadlock(self) -> SimulationError:
        paths = [path for group in self.groups for path in group.paths]
        for path in paths:
            if isinstance(path.waits_for, Mbarrier) and path.waits_for.has_wrong_byte_count:
                return SimulationError("wrong byte count", f"this waits for ever on {path.waits_for}", path.place.site)
        lines = []
        for path in (path for path in paths if path.block.cluster is paths[0].block.cluster):
            threads = path.group.threads[path.active()]
            who = f"thread {threads[0]}" if threads.size == 1 else f"{threads.size} threads from {threads[0]}"
            lines.append(f"{who} of {path.block}: {path.waits_for or 'a value that never changes'}\n{path.place.site}")
        error = SimulationError("deadlock", "no thread can go on. They wait for:\n" + "\n".join(lines[1:] + lines[:1]))
        error.message, error.site = error.message.removesuffix(f"\n{paths[0].place.site}"), paths[0].place.site
        return error


def _simplest(mask: Array) -> Array | None:
    return None if mask.all() else mask


def _split(path: DivergentPath, leaving: Array, counter: int) -> None:
    """Some of a path's threads become a new one, at `counter`."""
    path.group.paths.append(DivergentPath(path.group, dict(path.values), leaving, counter))
    path.members = path.mask = path.active() & ~leaving


def _go_on(path: DivergentPath, step: Step) -> None:
    stays = step.stays(path) if step.stays else step.target is None
    if isinstance(stays, np.ndarray) and stays.ndim:
        leaving = path.active() & ~stays
        stays = np.count_nonzero(path.active() & stays) > 0
        if stays and np.count_nonzero(leaving):
            assert step.target is not None
            _split(path, leaving, step.target)
    path.counter = path.counter + 1 if stays or step.target is None else step.target


def _gather(path: DivergentPath, together: int) -> bool:
    """Whether the path has whole warps, or the whole warpgroup, once it has left the partial ones behind."""
    lacking = (path.group.alive & ~path.active()).reshape(-1, together).any(axis=1).repeat(together)
    path.waits_for = f"the other threads of their {'warp' if together == 32 else 'warpgroup'}"
    if not (path.active() & ~lacking).any():
        return False
    if (path.active() & lacking).any():
        _split(path, path.active() & lacking, path.counter)
    return True


def _merge(group: Warpgroup) -> None:
    group.paths.sort(key=lambda path: path.counter)
    for first, second in itertools.pairwise(list(group.paths)):
        if first.counter == second.counter:
            for var, value in first.values.items():
                other = second.values.setdefault(var, value)
                same = other is value or (not np.ndim(value) and not np.ndim(other) and value == other)
                if not same and np.ndim(value) < 2 and np.ndim(other) < 2:
                    second.values[var] = np.where(first.active(), value, other)
            second.members = second.mask = _simplest(first.active() | second.active())
            group.paths.remove(first)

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
from tilewright._simulator.state import Cluster, Gpu, Warpgroup
from tilewright._simulator.steps import Step, Steps
from tilewright._simulator.strand import Strand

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
        self.slots = min(self.slots, int(np.prod(launch.grid)) // self.size)
        sites = simulator.code.sites
        self.gpu = Gpu(simulator.kernel, launch.spans, launch.find_span, sites, self.slots * self.size, filler)
        self.gpu.prints = filler == _FILLERS[0]
        self.random = random.Random(launch.seed)
        self.waiting = self._clusters()
        self.groups: list[Warpgroup] = []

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
                group.strands.append(Strand(group, values | {THREAD: group.threads}, _simplest(group.alive.copy())))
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
        """Run a warpgroup past a few waits. The strand that is furthest back goes first, so that they meet again."""
        moved, waits = False, self.random.randint(1, 6)
        while waits > 0 and group.strands:
            if len(group.strands) > 1:
                _merge(group)
            for strand in list(group.strands):
                try:
                    passed = self._advance(strand)
                except SimulationError as error:
                    error.site = error.site or strand.place.site
                    raise
                if passed is not None:
                    moved, waits = True, waits - passed
                    break
            else:
                break
        return moved

    def _advance(self, strand: Strand) -> int | None:
        """Take one step. Returns how many waits that passed, or None if the strand must wait."""
        if strand.counter == len(self.steps):
            self._exit(strand)
            return 0
        step = self.steps[strand.counter]
        strand.place = step.place
        if step.together > 1 and len(strand.group.strands) > 1 and not _gather(strand, step.together):
            return None
        if step.obstacle:
            strand.waits_for = step.obstacle(strand)
            if strand.waits_for is not None:
                return None
        if step.action:
            step.action(strand)
        _go_on(strand, step)
        return int(step.obstacle is not None or step.gives_way)

    def _exit(self, strand: Strand) -> None:
        group, block = strand.group, strand.block
        group.strands.remove(strand)
        group.alive &= ~strand.active()
        self.gpu.changes += 1
        block.cluster.settle()
        if not group.strands:
            self.groups.remove(group)
            if not any(other.strands for other in block.groups):
                block.exit()
                if all(other.exited for other in block.cluster.blocks):
                    self._start_cluster(block.cluster.slot)

    def _deadlock(self) -> SimulationError:
        strands = [strand for group in self.groups for strand in group.strands]
        for strand in strands:
            if isinstance(strand.waits_for, Mbarrier) and strand.waits_for.has_wrong_byte_count:
                return SimulationError(
                    "wrong byte count", f"this waits for ever on {strand.waits_for}", strand.place.site
                )
        lines = []
        for strand in (strand for strand in strands if strand.block.cluster is strands[0].block.cluster):
            threads = strand.group.threads[strand.active()]
            who = f"thread {threads[0]}" if threads.size == 1 else f"{threads.size} threads from {threads[0]}"
            lines.append(
                f"{who} of {strand.block}: {strand.waits_for or 'a value that never changes'}\n{strand.place.site}"
            )
        error = SimulationError("deadlock", "no thread can go on. They wait for:\n" + "\n".join(lines[1:] + lines[:1]))
        error.message, error.site = error.message.removesuffix(f"\n{strands[0].place.site}"), strands[0].place.site
        return error


def _simplest(mask: Array) -> Array | None:
    return None if mask.all() else mask


def _split(strand: Strand, leaving: Array, counter: int) -> None:
    """Some of a strand's threads become a new one, at `counter`."""
    strand.group.strands.append(Strand(strand.group, dict(strand.values), leaving, counter))
    strand.members = strand.mask = strand.active() & ~leaving


def _go_on(strand: Strand, step: Step) -> None:
    stays = step.stays(strand) if step.stays else step.target is None
    if np.ndim(stays):
        leaving = strand.active() & ~stays
        stays = bool((strand.active() & stays).any())
        if stays and leaving.any():
            assert step.target is not None
            _split(strand, leaving, step.target)
    strand.counter = strand.counter + 1 if stays or step.target is None else step.target


def _gather(strand: Strand, together: int) -> bool:
    """Whether the strand has whole warps, or the whole warpgroup, once it has left the partial ones behind."""
    lacking = (strand.group.alive & ~strand.active()).reshape(-1, together).any(axis=1).repeat(together)
    strand.waits_for = f"the other threads of their {'warp' if together == 32 else 'warpgroup'}"
    if not (strand.active() & ~lacking).any():
        return False
    if (strand.active() & lacking).any():
        _split(strand, strand.active() & lacking, strand.counter)
    return True


def _merge(group: Warpgroup) -> None:
    group.strands.sort(key=lambda strand: strand.counter)
    for first, second in itertools.pairwise(list(group.strands)):
        if first.counter == second.counter:
            for var, value in first.values.items():
                other = second.values.setdefault(var, value)
                same = other is value or (not np.ndim(value) and not np.ndim(other) and value == other)
                if not same and np.ndim(value) < 2 and np.ndim(other) < 2:
                    second.values[var] = np.where(first.active(), value, other)
            second.members = second.mask = _simplest(first.active() | second.active())
            group.strands.remove(first)

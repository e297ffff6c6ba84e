"""The simulated GPU: its resident clusters, their blocks and warpgroups."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright._ir.instructions.base import RANK_SHIFT, Array
from tilewright._ir.integers import cdiv
from tilewright._ir.program import Lowered
from tilewright._ir.source import SimulationError, Site
from tilewright._ir.statements import Registers
from tilewright._simulator.barriers import Mbarrier, Round
from tilewright._simulator.clocks import GENERIC, ORDERED, ROWS, Columns, Names, agent_of, author_of, stamp, time_of
from tilewright._simulator.memory import AddressSpace, Segment, Span
from tilewright._simulator.registers import RegisterArray

SHARED_START = 1024

# A warp's agents, as offsets from its first. A warpgroup's GEMMs use the slot of its first warp.
WARP, COPIES, STORE_READS, STORE_WRITES, WGMMAS, AGENTS_PER_WARP = range(6)
_AGENT_NAMES = "{}", "a cp.async of {}", "a TMA store of {}", "a TMA store of {}", "a wgmma of {}'s warpgroup"


class Gpu:
    """What the blocks of one launch share. Unwritten registers and shared memory hold the byte `filler`."""

    def __init__(
        self,
        kernel: Lowered,
        spans: list[Span],
        find_span: Callable[[int], Span | None],
        sites: list[Site | None],
        resident_blocks: int,
        filler: int,
    ) -> None:
        self.kernel, self.filler = kernel, filler
        self.prints = True  # off in a second run of the same launch
        self.warps = cdiv(kernel.program.threads, 128) * 4
        self.agents_per_block = self.warps * AGENTS_PER_WARP + sum(len(b.counts) for b in kernel.program.barriers)
        self.now = np.ones(resident_blocks * self.agents_per_block, np.int32)  # each agent's time
        self.names = Names(sites, self.now.size)

        def discover(address: int) -> Segment | None:
            return Segment.over(span, self.names) if (span := find_span(address)) else None

        self.memory = AddressSpace([Segment.over(span, self.names) for span in spans], discover)
        self.released: dict[int, Array] = {}  # the clocks that atomics have left at addresses
        self.changes = 0  # grows with every change that a spinning thread could see
        self.unwritten_reads: dict[str, Site | None] = {}  # each buffer's first
        self.undo: list[tuple[Segment, Array, Array]] = []
        self.stores: list[tuple[int, Site | None]] = []  # a checksum of each global store

    def note_store(self, segment: Segment, addresses: Array, old: Array, new: Array, site: Site | None) -> None:
        self.undo.append((segment, addresses, old))
        self.stores.append((zlib.crc32(new.tobytes(), zlib.crc32(addresses.tobytes())), site))


class Cluster:
    def __init__(self, gpu: Gpu, slot: int, indices: list[tuple[int, int, int]]) -> None:
        self.gpu, self.slot = gpu, slot
        first_agents = (slot * len(indices) + np.arange(len(indices))) * gpu.agents_per_block
        self.columns = Columns(gpu.now.size, (first_agents[:, None] + np.arange(gpu.warps) * AGENTS_PER_WARP).ravel())
        self.blocks = [Block(self, rank, slot * len(indices) + rank, index) for rank, index in enumerate(indices)]
        self.memory = AddressSpace([segment for block in self.blocks for segment in block.segments])
        self.round: Round | None = None

    def block_at(self, address: int) -> Block:
        rank = address >> RANK_SHIFT
        if not 0 <= rank < len(self.blocks):
            raise SimulationError("out of bounds", f"a cluster of {len(self.blocks)} blocks has no rank {rank}")
        if self.blocks[rank].exited:
            raise SimulationError(
                "early exit", f"this touches the shared memory of {self.blocks[rank]}, which has exited"
            )
        return self.blocks[rank]

    def settle(self) -> None:
        """Complete the barriers that all their threads have reached. Warps that have exited no longer count."""
        if self.round and self.round.arrived >= 32 * sum(block.live_warps() for block in self.blocks):
            self.round.complete, self.round = True, None
        for block in self.blocks:
            for number, waiting in list(block.rounds.items()):
                if waiting.arrived >= (
                    min(waiting.threads, 32 * block.live_warps()) if number == 0 else waiting.threads
                ):
                    block.rounds.pop(number).complete = True


class Block:
    def __init__(self, cluster: Cluster, rank: int, slot: int, index: tuple[int, int, int]) -> None:
        gpu = cluster.gpu
        self.gpu, self.cluster, self.rank, self.index = gpu, cluster, rank, index
        self.base = SHARED_START + (rank << RANK_SHIFT)
        self.first_agent = slot * gpu.agents_per_block
        gpu.now[self.first_agent : self.first_agent + gpu.agents_per_block] += 1
        self.segments = []
        for allocation in gpu.kernel.allocations:
            start, data = self.base + allocation.offset, np.full(allocation.size + 15 & -16, gpu.filler, np.uint8)
            self.segments.append(
                Segment(allocation.name, start, start + allocation.size, data, gpu.names, is_global=False)
            )
        self.groups = [Warpgroup(self, number) for number in range(gpu.warps // 4)]
        self.mbarriers: dict[int, Mbarrier] = {}
        self.rounds: dict[int, Round] = {}
        self.visits: dict[int, Any] = {}  # the last stamp of each agent that the block must outlive
        self.exited = False

    def __str__(self) -> str:
        return f"block {self.index[0] if self.index[1:] == (0, 0) else self.index}"

    def live_warps(self) -> int:
        return sum(int(group.alive.reshape(4, 32).any(axis=1).sum()) for group in self.groups)

    def add_mbarrier(self, address: int, count: int) -> None:
        segment = self.cluster.memory.segment_at(address)
        agent = self.first_agent + self.gpu.warps * AGENTS_PER_WARP + len(self.mbarriers)
        name = f"`{segment.name}[{(address - segment.start) // 8}]` of {self}"
        self.gpu.names.give(agent, int(self.gpu.now[agent]), f"a TMA load on {name}")
        self.mbarriers[address] = Mbarrier(name, count, agent, int(self.gpu.now[agent]), self.cluster.columns)

    def exit(self) -> None:
        self.exited, names = True, self.gpu.names
        known = np.max([group.clocks[:, ORDERED].max(axis=0) for group in self.groups], axis=0)
        for visit in self.visits.values():
            if time_of(visit) > known[agent_of(visit)]:
                message = (
                    f"{self} may exit while {names.agent(visit)} can still touch its shared memory: wait for it first"
                )
                raise SimulationError("early exit", message, names.site(visit))
        for barrier in self.mbarriers.values():
            self.gpu.now[barrier.agent] = barrier.time


@dataclass(eq=False)
class Warpgroup:
    block: Block
    number: int
    paths: list[Any] = field(default_factory=list)  # its `DivergentPath`s, which only the scheduler looks into
    arrays: dict[Registers, RegisterArray] = field(default_factory=dict)
    # For each queue and its owner (a thread, a warp or the warpgroup), the times of its committed groups.
    committed: dict[tuple[str, int], list[int]] = field(default_factory=lambda: defaultdict(list))
    joined: dict[tuple[int, int | None], Round] = field(default_factory=dict)  # by warp and barrier

    def __post_init__(self) -> None:
        gpu, warps = self.block.gpu, 4 * self.number + np.arange(4)
        self.threads = np.arange(128, dtype=np.int32) + np.int32(128 * self.number)
        self.alive = self.threads < gpu.kernel.program.threads
        self.agents = self.block.first_agent + warps * AGENTS_PER_WARP
        self.columns, self.thread_agents = self.block.cluster.columns, self.agents.repeat(32)
        self.stamps = stamp(self.thread_agents, 0, 0, self.threads % 32)
        self.authors, self.thread_columns = author_of(self.stamps), self.columns.of(self.stamps)
        self.clocks = np.zeros((4, ROWS, self.columns.count), np.int32)
        self.clocks[np.arange(4), GENERIC, self.agents] = gpu.now[self.agents, None]
        for warp, first in zip(warps, self.agents.tolist(), strict=True):
            for agent, name in enumerate(_AGENT_NAMES, first):
                gpu.names.give(agent, int(gpu.now[agent]), name.format(f"warp {warp} of {self.block}"))

    def array(self, registers: Registers) -> RegisterArray:
        if registers not in self.arrays:
            self.arrays[registers] = RegisterArray(registers, self.block.gpu.filler)
        return self.arrays[registers]

    def tick(self, warps: Any) -> None:
        """Start a new time, so that what follows is not covered by the clock just handed out."""
        now, agents = self.block.gpu.now, self.agents[warps]
        now[agents] += 1
        self.clocks[warps, GENERIC, agents] = now[agents, None]

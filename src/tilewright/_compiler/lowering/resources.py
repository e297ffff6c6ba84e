"""What lowering hands out: register arrays, shared memory, named barriers and tensor maps."""

from tilewright._compiler.layout.inference import Layouts
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer
from tilewright._ir.dtypes import DType, int32, uint64
from tilewright._ir.expr import Mutable, Var, expand
from tilewright._ir.instructions.sync import MbarrierArrive, MbarrierWait, NamedBarrier, WarpSync
from tilewright._ir.integers import round_up
from tilewright._ir.layouts import SharedLayout, replicated_layout
from tilewright._ir.program import Allocation, Barriers, Program, TensorMap, pointers_in, shared_tile
from tilewright._ir.source import KernelError, Site
from tilewright._ir.statements import Assign, Call, Registers, ThreadSet, walk
from tilewright._ir.target import HOPPER, Feature, Target

NAMED_BARRIERS = 16


class OutOfSharedMemory(KernelError):
    """A block's tiles do not fit."""


class Resources:
    def __init__(self, program: Program, layouts: Layouts, target: Target = HOPPER) -> None:
        self.target = target
        self.program = program
        self.layouts = layouts
        self.tensor_maps: dict[tuple[object, ...], TensorMap] = {}
        self.alignment: dict[Var, int] = {}
        self.written: set[Var] = set()
        self._registers: dict[Buffer, Registers] = {}
        self._scratch: dict[tuple[object, ...], Buffer] = {}
        self._barrier_of: dict[ThreadSet, int] = {program.everyone: 0}
        self._mbarrier_of: dict[ThreadSet, tuple[Buffer, Mutable]] = {}  # with the parity of its next phase
        self._free_barriers = set(range(1, NAMED_BARRIERS))
        unnumbered = {var for var, _ in program.named_barriers}
        for stmt in walk(program.body):
            if isinstance(stmt, Call) and isinstance(stmt.instruction, NamedBarrier):
                number = stmt.expressions()[0]
                if unnumbered.isdisjoint(expand(number).free):
                    self._free_barriers -= set(range(max(number.lo, 0), min(number.hi + 1, NAMED_BARRIERS)))

    def registers(self, buffer: Buffer) -> Registers:
        if buffer not in self._registers:
            layout = self.layouts.get(buffer) or replicated_layout(buffer.shape, 1)
            self._registers[buffer] = Registers(buffer.name, buffer.dtype, layout.registers)
        return self._registers[buffer]

    def named_barriers(self, count: int) -> int:
        """The first of `count` consecutive unused barrier numbers."""
        for first in sorted(self._free_barriers):
            if (wanted := set(range(first, first + count))) <= self._free_barriers:
                self._free_barriers -= wanted
                return first
        raise KernelError(f"the kernel needs more than a block's {NAMED_BARRIERS} named barriers")

    def sync(self, threads: ThreadSet) -> None:
        if threads.count == 1:
            return
        if threads.first % 32 == 0 and threads.count == 32:
            builder.call(WarpSync())
            return
        if threads.first % 32 or (threads.count % 32 and threads.end != self.program.threads):
            self._sync_parts_of_warps(threads)
            return
        if threads not in self._barrier_of:
            self._barrier_of[threads] = self.named_barriers(threads.copies)
        builder.call(NamedBarrier(), threads.copy + self._barrier_of[threads], round_up(threads.count, 32))

    def _sync_parts_of_warps(self, threads: ThreadSet) -> None:
        """A named barrier counts whole warps, but an mbarrier counts threads."""
        if threads not in self._mbarrier_of:
            tile = shared_tile("partial_warps", uint64, SharedLayout((threads.copies,), 8, 0), self.program.site)
            self.program.tiles.append(tile)
            self.program.barriers.append(Barriers(tile, (threads.count,) * threads.copies))
            self._mbarrier_of[threads] = tile, Mutable("parity", int32)
        tile, parity = self._mbarrier_of[threads]
        builder.call(MbarrierArrive(), tile.locate([threads.copy]))
        builder.call(MbarrierWait(spins=not self.target.has(Feature.TRY_WAIT)), tile.locate([threads.copy]), parity)
        builder.emit(Assign(parity, parity ^ 1))

    def declare_parities(self) -> None:
        for _, parity in self._mbarrier_of.values():
            builder.emit(Assign(parity, arith.lift(0), declares=True))

    def scratch(self, name: str, threads: ThreadSet, dtype: DType, shape: tuple[int, ...], site: Site | None) -> Buffer:
        """A thread set's uses share one tile, so each must end with the thread set's barrier."""
        if (key := (name, threads, dtype, shape)) not in self._scratch:
            self._scratch[key] = shared_tile(name, dtype, SharedLayout(shape, dtype.bytes, 0), site)
            self.program.tiles.append(self._scratch[key])
        return self._scratch[key]

    def rely_on_alignment(self, buffer: Buffer, size: int) -> None:
        for var in pointers_in(buffer.address):
            self.alignment[var] = max(self.alignment.get(var, 1), size)

    def note_write(self, buffer: Buffer) -> None:
        self.written |= pointers_in(buffer.address)

    def place_shared_memory(self) -> list[Allocation]:
        """Most aligned first, which leaves no gaps worth having."""
        allocations, end = [], 0
        for tile in sorted(self.program.tiles, key=lambda tile: -tile.address.multiple):
            assert isinstance(tile.address, Var)
            offset = round_up(end, tile.address.multiple)
            allocations.append(Allocation(tile.name, tile.address, offset, tile.bytes))
            end = offset + tile.bytes
        if end > (limit := self.target.shared_bytes):
            sizes = ", ".join(f"`{allocation.name}` {allocation.size}" for allocation in allocations)
            largest = max(self.program.tiles, key=lambda tile: tile.bytes)
            raise OutOfSharedMemory(f"the kernel needs {end} bytes of shared memory, of {limit}: {sizes}", largest.site)
        return allocations

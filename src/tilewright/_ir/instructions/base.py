"""What an entry of the instruction table is, and the simulated hardware that its meaning is written against."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import DType
from tilewright._ir.target import Feature

Array = NDArray[Any]
Queue = Literal["copy", "store", "wgmma"]  # cp.async, TMA stores, wgmma

RANK_SHIFT = 24  # a shared address holds its block's rank in the cluster above this bit


def modifier(text: str, is_set: bool) -> str:
    return text if is_set else ""


@dataclass(frozen=True)
class Instruction:
    """An instruction with its build-time modifiers as fields.

    In `ptx`, $0, $1, ... stand for the arguments and then the results. `simulate` gets the arguments as NumPy
    values (scalars, or arrays whose last axis is the warpgroup's 128 threads) and returns the result.
    """

    together: ClassVar[int] = 1  # how many threads must run it as one: 1, 32 or 128
    yields: ClassVar[bool] = False  # other warps may run before it, and it may have to wait
    outputs: ClassVar[dict[int, str]] = {}  # the register runs that it writes ("=") or updates ("+"), by position
    touches_memory: ClassVar[bool] = True
    feature: ClassVar[Feature | None] = None

    def needs(self) -> Feature | None:
        """What a target must have for it: its `feature`, unless that depends on its modifiers."""
        return self.feature

    def ptx(self) -> str:
        raise NotImplementedError

    def announce(self, hardware: Hardware, *args: Any) -> None:
        """What it does once, before it waits."""

    def obstacle(self, hardware: Hardware, *args: Any) -> object:
        """What it still waits for."""
        return None

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        """Its effect. The default suits a hint."""


class SimulatedMap(NamedTuple):
    """A tensor map in the simulator. Axes run from the innermost, and strides are in bytes."""

    dtype: DType
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


class Words(Protocol):
    """A run of registers, as uint32 of shape (count, ..., 128)."""

    count: int

    def get(self) -> Array: ...
    def set(self, words: Array) -> None: ...
    def lend(self, read: bool, written: bool) -> Array:
        """Hand the registers to the tensor cores until the wait that covers them, and return a view of them."""


class Engine(Protocol):
    """An asynchronous unit. What it touches stays in use until the wait that covers it."""

    def read(self, space: Scope, addresses: Array, width: int) -> Array: ...
    def write(self, space: Scope, addresses: Array, data: Array, atomic: bool = False) -> None: ...


class Hardware(Protocol):
    """The running threads of one warpgroup. Data is uint8, with the bytes of one access on the last axis."""

    rank: int

    def active(self) -> Array: ...
    def uniform(self, value: Any) -> int: ...
    def threads(self, *values: Any) -> Iterator[tuple[int, ...]]:
        """For each running thread, its number in the warpgroup and its values."""

    def load(self, space: Scope, address: Any, width: int, where: Any = True, queued: bool = False) -> Array: ...
    def store(self, space: Scope, address: Any, data: Array, queued: bool = False, where: Any = True) -> None: ...
    def update(self, space: Scope, address: Any, value: Any, combine: Any, order: str) -> Array:
        """An atomic, which returns the old values. Without `combine` it only loads."""

    def engine(self, queue: Queue, thread: int = 0) -> Engine: ...
    def loader(self, thread: Any, barrier: int, size: int, is_tma: bool = True) -> Engine:
        """A copy that counts `size` bytes on an mbarrier."""

    def commit(self, queue: Queue) -> None: ...
    def drain(self, queue: Queue, pending: int, reads_only: bool = False) -> None: ...
    def fence_proxy(self, everywhere: bool) -> None: ...
    def sync_warp(self) -> None: ...

    def init_mbarrier(self, address: int, count: int) -> None: ...
    def arrive(self, address: Any, arrivals: int = 1, expected_bytes: Any = 0, cluster_scope: bool = False) -> None: ...
    def arrive_after_copies(self, address: Any, arrivals: int = 1) -> None: ...
    def phase_obstacle(self, address: Any, parity: Any) -> object: ...
    def pass_phase(self, address: Any, cluster_scope: bool) -> None: ...

    def join_barrier(self, number: int | None, threads: int, relaxed: bool = False) -> None:
        """Arrive at a named barrier, or at the cluster's for None."""

    def barrier_obstacle(self, number: int | None) -> object: ...
    def pass_barrier(self, number: int | None) -> None: ...


@dataclass(frozen=True)
class Anew(Instruction):
    """No machine instruction: NVRTC must not move work on the thread's index or the arguments up past this point."""

    touches_memory = False

    def ptx(self) -> str:
        return ""

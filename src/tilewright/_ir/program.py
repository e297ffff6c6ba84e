"""A whole kernel: as traced, and as lowered."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.dtypes import DType, int32
from tilewright._ir.expr import Expr, Var
from tilewright._ir.layouts import SharedLayout
from tilewright._ir.source import Site
from tilewright._ir.statements import Stmt


class Pointer(Var):
    """An address that the caller passes. If the kernel relies on its `multiple`, a launch checks that."""


class Size(Var):
    """A run-time size or stride, read from the tensors of each call."""


def shared_tile(name: str, dtype: DType, layout: SharedLayout, site: Site | None) -> Buffer:
    address = Var(name, int32, (0, 1 << 28), layout.alignment)
    return Buffer(name, Scope.SHARED, dtype, layout.shape, address, shared_layout=layout, site=site)


@dataclass(eq=False)
class Barriers:
    """An array of mbarriers, with the arrivals that complete a phase of each."""

    buffer: Buffer
    counts: tuple[int, ...]


@dataclass(eq=False)
class Program:
    """A traced kernel, in tile IR."""

    name: str
    site: Site | None = None
    params: list[Var] = field(default_factory=list)
    buffer_map: dict[Var, Buffer] = field(default_factory=dict)
    grid: tuple[Expr, ...] = ()
    block_shape: tuple[int, ...] = ()
    cluster: int = 1
    blocks_per_sm: int = 1
    follows_pointers: bool = False  # it views raw addresses as tensors
    tiles: list[Buffer] = field(default_factory=list)  # those in shared memory
    barriers: list[Barriers] = field(default_factory=list)
    named_barriers: list[tuple[Var, int]] = field(default_factory=list)  # first id, still to be chosen; how many
    body: list[Stmt] = field(default_factory=list)

    @property
    def threads(self) -> int:
        x, y, z = (*self.block_shape, 1, 1)[:3]
        return x * y * z


@dataclass(frozen=True, eq=False)
class TensorMap:
    """What the host tells the copy engine about a tensor. Axes run from the innermost; strides are in bytes."""

    var: Var
    name: str
    dtype: DType
    address: Expr
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # of all axes but the first
    box: tuple[int, ...]
    swizzle: int
    stores: bool


@dataclass(frozen=True, eq=False)
class Allocation:
    """A piece of a block's shared memory. `var` holds its address."""

    name: str
    var: Var
    offset: int
    size: int


@dataclass(eq=False)
class Lowered:
    """A kernel in thread IR: what the printer prints and the simulator runs."""

    program: Program
    body: list[Stmt]
    arguments: list[Var]  # tensor maps, then the scalars and pointers that the body uses
    tensor_maps: list[TensorMap]
    allocations: list[Allocation]
    alignment: dict[Var, int]
    written: set[Var]

    @property
    def shared_bytes(self) -> int:
        return max((allocation.offset + allocation.size for allocation in self.allocations), default=0)

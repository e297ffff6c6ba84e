"""A whole kernel: as traced, and as lowered."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.dtypes import DType, int32
from tilewright._ir.expr import Expr, Var, expand
from tilewright._ir.layouts import SharedLayout
from tilewright._ir.overloads import overloads
from tilewright._ir.source import KernelError, Site
from tilewright._ir.statements import Role, Stmt, ThreadSet, walk
from tilewright._ir.target import Target


class Pointer(Var):
    """An address that the caller passes. If the kernel relies on its `multiple`, a launch checks that."""

    describes_argument = True


def pointers_in(address: Expr) -> set[Var]:
    """The parameters that an address follows from."""
    return {var for var in expand(address).free if isinstance(var, Pointer)}


class Size(Var):
    """A run-time size or stride, read from the tensors of each call."""

    describes_argument = True


_unnamed = itertools.count()


@overloads.provide
def new_size(dtype: DType) -> Size:
    return Size(f"size{next(_unnamed)}", dtype, (0, dtype.limits[1]))


def shared_tile(name: str, dtype: DType, layout: SharedLayout, site: Site | None) -> Buffer:
    address = Var(name, int32, (0, 1 << 28), layout.alignment)
    return Buffer(name, Scope.SHARED, dtype, layout.shape, address, shared_layout=layout, site=site)


@dataclass(eq=False)
class Barriers:
    """An array of mbarriers, with the arrivals that complete a phase of each."""

    buffer: Buffer
    counts: tuple[int, ...]


@dataclass(eq=False)
class Workspace:
    """A global tensor that each call allocates for itself."""

    pointer: Pointer
    tensor: Buffer
    is_zeroed: bool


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
    raster: tuple[int, int] | None = None  # blocks start in panels: across which axis of the grid, and how wide
    later: list[Program] = field(default_factory=list)  # the further launches of the same function
    outputs: tuple[int, ...] = ()  # the parameters that a call allocates and returns
    workspaces: list[Workspace] = field(default_factory=list)
    is_cooperative: bool = False  # its blocks wait for each other, so all must run at once
    target: Target | None = None  # the architecture whose instructions it keeps to, if not the GPU's own
    may_specialize: bool = True  # the compiler may add a producer role
    fast_math: bool = False
    joins_barriers: bool = False  # the plain barriers of different branches meet each other
    regroups_accesses: bool = False  # loads may start together, and accesses under an `if` may become wide
    overlapping: frozenset[str] = frozenset()  # the parameters that share memory in the calls that it serves

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(repr(self.buffer_map.get(var, var)) for var in self.params)})>"

    ret_type = None

    @property
    def attrs(self) -> dict[str, Program]:
        """TVM's name for all that a function has beside its parameters and its body."""
        return {"program": self}

    def scratch(self, name: str, dtype: DType, layout: SharedLayout, user: Stmt) -> Buffer:
        """A tile of the compiler's own."""
        if user.threads.copies > 1:
            raise KernelError(f"`{name}` would have to pass through shared memory; in T.replicated, copy it yourself")
        self.tiles.append(shared_tile(name, dtype, layout, user.site))
        self.tiles[-1].is_temporary = True
        return self.tiles[-1]

    @property
    def is_scheduled(self) -> bool:
        """Whether its author has set up roles, barriers or a cluster."""
        roles = any(isinstance(stmt, Role) for stmt in walk(self.body))
        return bool(self.barriers or self.named_barriers) or self.cluster > 1 or roles

    @property
    def threads(self) -> int:
        return math.prod(self.block_shape)

    @property
    def everyone(self) -> ThreadSet:
        return ThreadSet(0, self.threads)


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
    """A part of a block's shared memory. `var` holds its address."""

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

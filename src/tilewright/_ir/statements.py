"""Statements. Control flow serves both levels: tile IR adds whole-tile operations, thread IR adds bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from tilewright._ir.arith import within
from tilewright._ir.buffers import Buffer, Gather, Load, Region, Scope
from tilewright._ir.dtypes import DType, boolean, int32, uint32
from tilewright._ir.expr import Const, Expr, Mutable, Op, Var
from tilewright._ir.expr import walk as walk_expr
from tilewright._ir.instructions.base import Instruction
from tilewright._ir.integers import cdiv
from tilewright._ir.layouts import Layout
from tilewright._ir.source import Site

THREAD = Var("thread", int32, (0, 1023))
WARPGROUP = Var.standing_for(THREAD // 128, "warpgroup")
BLOCK = tuple(Var(f"block_{axis}", int32, (0, 2**31 - 2 if axis == "x" else 65534)) for axis in "xyz")
CLUSTER_RANK = Var("cluster_rank", int32, (0, 15))
SHARED_BASE = Var("shared_base", int32, (0, 1 << 28), 1024)


@dataclass(frozen=True)
class ThreadSet:
    """The threads that run a statement together: `count` from `first`, in each of `copies` warpgroups.

    It is `divergent` under a condition that may differ among them.
    """

    first: int
    count: int
    copies: int = 1
    divergent: bool = field(default=False, compare=False)

    @property
    def end(self) -> int:
        """One past the last thread of the first copy."""
        return self.first + self.count

    def is_whole(self, unit: int) -> bool:
        """Whether it consists of whole warps (32) or whole warpgroups (128)."""
        return self.first % unit == self.count % unit == 0

    def runs_as_whole(self, unit: int) -> bool:
        return self.is_whole(unit) and not self.divergent

    def covers(self, other: ThreadSet) -> bool:
        return self.first <= other.first and other.end <= self.end

    @property
    def rank(self) -> Expr:
        offset = THREAD - self.first
        return within(offset % 128 if self.copies > 1 else offset, 0, self.count - 1)

    @property
    def copy(self) -> Expr:
        return within(WARPGROUP - self.first // 128, 0, self.copies - 1)

    def __str__(self) -> str:
        return f"threads {self.first} to {self.end - 1}"


@dataclass(eq=False, kw_only=True)
class Stmt:
    site: Site | None = None
    threads: ThreadSet = ThreadSet(0, 0)

    @property
    def blocks(self) -> tuple[list[Stmt], ...]:
        return ()

    def expressions(self) -> list[Expr]:
        """The expressions that this statement itself evaluates."""
        found: list[Expr] = []
        for name in _operand_fields(type(self)):  # type: ignore[arg-type]
            _add_expressions(getattr(self, name), found)
        return found

    def nodes(self) -> Iterator[Expr]:
        """Every node of those expressions."""
        return (node for value in self.expressions() for node in walk_expr(value))


@cache
def _operand_fields(kind: type[Stmt]) -> list[str]:
    return [item.name for item in fields(kind) if item.name not in ("var", "vars", "results", "site", "threads")]


def _add_expressions(value: Any, found: list[Expr]) -> None:
    if isinstance(value, Expr):
        found.append(value)
    elif isinstance(value, tuple):
        for item in value:
            _add_expressions(item, found)
    elif isinstance(value, Buffer):
        found += value.placing
    elif isinstance(value, Region):
        _add_expressions((*value.starts, *value.extents, value.buffer), found)
    elif isinstance(value, Gather):
        _add_expressions((value.matrix, value.rows), found)
    elif isinstance(value, Run):
        found.append(value.start)


@dataclass(eq=False)
class Compound(Stmt):
    body: list[Stmt] = field(default_factory=list, kw_only=True)

    @property
    def blocks(self) -> tuple[list[Stmt], ...]:
        return (self.body,)


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement of a block, in the order of the source."""
    for stmt in block:
        yield stmt
        for inner in stmt.blocks:
            yield from walk(inner)


def named_in(block: Iterable[Stmt]) -> frozenset[Var]:
    """The variables whose values a block uses."""
    return frozenset().union(*(value.free for stmt in walk(block) for value in stmt.expressions()))


def set_in(block: Iterable[Stmt], *kinds: type[Let | Assign | For]) -> set[Var]:
    """The variables that get their values in a block: from an instruction, or from a statement of these kinds."""
    statements = list(walk(block))
    results = {var for stmt in statements if isinstance(stmt, Call) for var in stmt.results}
    return results | {stmt.var for stmt in statements if isinstance(stmt, kinds)}


def loads(stmt: Stmt) -> Iterator[Load]:
    """The elements that a statement itself reads."""
    for expr in stmt.expressions():
        if not expr.pure:
            yield from (node for node in walk_expr(expr) if isinstance(node, Load))


# Both levels


@dataclass(eq=False)
class Let(Stmt):
    var: Var
    value: Expr


@dataclass(eq=False)
class Assign(Stmt):
    var: Mutable
    value: Expr
    declares: bool = False


@dataclass(eq=False)
class If(Compound):
    condition: Expr
    otherwise: list[Stmt] = field(default_factory=list)

    @property
    def blocks(self) -> tuple[list[Stmt], ...]:
        return self.body, self.otherwise


@dataclass(eq=False)
class For(Compound):
    """Python's `range`. The bounds are evaluated once. `unroll` is None to leave the choice to NVRTC."""

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    unroll: bool | None = None
    stages: int = 0
    vectorized: bool = False  # its author expects wide accesses

    @staticmethod
    def counting(name: str, count: int, unroll: bool | None) -> For:
        start, stop, step = (Const(value, int32) for value in (0, count, 1))
        return For(Var(name, int32, (0, count - 1)), start, stop, step, unroll)

    def continues(self) -> Expr:
        if self.step.lo >= 0 or self.step.hi <= 0:
            ends = (self.var, self.stop) if self.step.lo >= 0 else (self.stop, self.var)
            return Op("lt", ends, boolean)  # unsimplified: the variable's bounds hold only inside
        tests = [Op("lt", ends, boolean) for ends in ((self.var, self.stop), (self.stop, self.var))]
        return ((self.step > 0) & tests[0]) | ((self.step < 0) & tests[1])


@dataclass(eq=False)
class Loop(Compound):
    """Repeats until a `Break`."""


@dataclass(eq=False)
class Break(Stmt):
    pass


@dataclass(eq=False)
class Continue(Stmt):
    pass


@dataclass(eq=False)
class Assert(Stmt):
    condition: Expr
    message: str


@dataclass(eq=False)
class Print(Stmt):
    """A line of output: `texts`, with one of `values` between each two."""

    texts: tuple[str, ...]
    values: tuple[Expr, ...]


@dataclass(eq=False)
class Call(Stmt):
    """An entry of the instruction table. `writes` names the buffers that it changes through raw addresses."""

    instruction: Instruction
    args: tuple[Expr | Run, ...] = ()
    results: tuple[Var, ...] = ()
    writes: tuple[Buffer, ...] = ()


# Tile IR


@dataclass(eq=False)
class Store(Stmt):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(eq=False)
class Role(Compound):
    """Code for some warpgroups alone. With `auto_sync` the compiler orders their shared-memory accesses."""

    members: ThreadSet
    auto_sync: bool = True


@dataclass(eq=False)
class Parallel(Compound):
    """Runs its body once for each index tuple. An `asynchronous` one is a single copy, by `cp.async`.

    One that `is_one_operation` on regions belongs to each thread, as a copy does, if its operands do.
    """

    vars: tuple[Var, ...]
    extents: tuple[Any, ...]  # integers, or expressions until the compiler has bounded them
    asynchronous: bool = False
    layout: Layout | None = None
    is_one_operation: bool = False
    takes_turns: bool = False  # some iterations of a thread update the same element


@dataclass(eq=False)
class Copy(Stmt):
    source: Region | Gather
    target: Region
    asynchronous: bool = False
    transposes: bool = False


@dataclass(eq=False)
class Fill(Stmt):
    target: Region
    value: Expr


@dataclass(eq=False)
class TmaCopy(Stmt):
    """A load if it has a barrier, else a store.

    Each thread that runs it issues it. With `elect` only one does, which also tells the barrier of a load's bytes.
    """

    source: Region
    target: Region
    barrier: Expr | None = None
    multicast: Expr | None = None
    add: bool = False
    elect: bool = False
    eviction: Expr | None = None  # the L2 cache policy


@dataclass(eq=False)
class Wgmma(Stmt):
    """Starts `c += a @ b` on the tensor cores as one group, or `c = a @ b` where `accumulate` is false."""

    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    accumulate: Expr


@dataclass(eq=False)
class Gemm(Stmt):
    """A `Wgmma` and its wait, by whichever instructions fit. `whole_rows` asks that a warp hold whole rows of `c`."""

    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    accumulate: Expr
    whole_rows: bool = False


@dataclass(eq=False)
class MmaSync(Stmt):
    """One step of `c += a @ b.T` by `mma.sync`, from a `column` of `a`. The three are fragments in these `layouts`."""

    a: Buffer
    b: Buffer
    c: Buffer
    column: Expr
    layouts: tuple[Layout, Layout, Layout]


@dataclass(eq=False)
class WaitWgmma(Stmt):
    """Waits until at most `pending` GEMMs run. `finished` holds the fragments that this sets free."""

    pending: int
    finished: tuple[Buffer, ...] = ()


@dataclass(eq=False)
class Reduce(Stmt):
    """With `partial`, each thread keeps its own share of `target` until a `MergePartials`."""

    op: str
    source: Buffer
    target: Buffer
    axis: int
    clear: bool
    partial: bool = False


@dataclass(eq=False)
class MergePartials(Stmt):
    op: str
    target: Buffer


@dataclass(eq=False)
class Refused(Stmt):
    """What cannot be compiled, but may be taken out of a traced program first. `value` describes it to its author."""

    value: Any
    message: str = ""


@dataclass(eq=False)
class Finalize(Stmt):
    """Combines the updates that the threads have made to a reducer."""

    target: Buffer


@dataclass(eq=False)
class Sync(Stmt):
    """A barrier among the thread set, which for a barrier among the grid must be the `whole_block`."""

    whole_block: bool = False


# Thread IR


@dataclass(eq=False)
class Registers:
    """A per-thread array. Elements narrower than 32 bits are packed into words, which can be accessed whole."""

    name: str
    dtype: DType
    count: int

    @property
    def packing(self) -> int:
        return max(32 // self.dtype.bits, 1)

    @property
    def words(self) -> int:
        return cdiv(self.count, self.packing)

    @property
    def word_type(self) -> DType:
        return uint32 if self.packing > 1 else self.dtype


@dataclass(frozen=True, eq=False)
class Run:
    """Consecutive words of a register array, as an instruction's operand."""

    registers: Registers
    start: Expr
    count: int


class Read(Expr):
    """A value at a byte address in memory, or at an index (counted in `dtype`s) of a register array."""

    def __init__(self, space: Scope | Registers, where: Expr, dtype: DType) -> None:
        self.space = space
        self._describe(dtype, (where,))
        self.pure = False

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Read(self.space, args[0], self.dtype)


@dataclass(eq=False)
class Write(Stmt):
    space: Scope | Registers
    where: Expr
    value: Expr


@dataclass(eq=False)
class Each(Compound):
    """An array operation: `count` independent iterations, which the printer unrolls and the simulator runs at once."""

    var: Var
    count: int

    def as_loop(self) -> For:
        """The same iterations, one after the other."""
        start, stop, step = (Const(value, int32) for value in (0, self.count, 1))
        return For(self.var, start, stop, step, unroll=True, body=self.body, site=self.site)


@dataclass(eq=False)
class Fold(Stmt):
    """Defines `var` as `initial` combined by `op` with `value` for each index below `count`."""

    var: Var
    op: str
    vars: tuple[Var]
    count: int
    value: Expr
    initial: Expr

"""The grid, the roles within a block, and what a thread knows of its place."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

from tilewright._ir import arith, builder
from tilewright._ir.dtypes import int32, uint32, uint64
from tilewright._ir.expr import Expr, expand
from tilewright._ir.instructions.base import Anew
from tilewright._ir.instructions.sync import GridDependency, SetRegisters
from tilewright._ir.instructions.warp import Ballot, ElectLane, Shuffle, Vote, WarpSum
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import BLOCK, CLUSTER_RANK, THREAD, WARPGROUP, Role, ThreadSet
from tilewright.language._checks import integer, launch_axis
from tilewright.language._exits import without_returns
from tilewright.language._reads import resolve_reads
from tilewright.language._scopes import current, current_threads


def _block_index(axis: int) -> Expr:
    grid = current().program.grid
    return arith.within(BLOCK[axis], 0, grid[axis].hi - 1 if axis < len(grid) else 0)


@contextmanager
def ClusterKernel(*grid: Any, cluster_dims: Any = 1, threads: Any = 128) -> Iterator[Any]:
    """A launch in clusters along x. Yields the block's index, or a tuple of them, x first."""
    trace = current()
    if trace.eager:
        trace.eager.starts_kernel()
    if trace.threads or len(trace.scopes) > 1:
        raise KernelError("T.Kernel cannot stand inside another, or inside a run-time block")
    if trace.launches:
        first = trace.launches[0]
        trace.program = Program(f"{first.name}_{len(trace.launches)}", first.site, first.params, first.buffer_map)
        trace.program.follows_pointers = first.follows_pointers
    program, sizes = trace.program, cluster_dims if isinstance(cluster_dims, tuple | list) else (cluster_dims,)
    trace.launches.append(program)
    threads = 128 if threads is None else threads
    program.grid = tuple(expand(arith.lift(extent)) for extent in grid or (1,))
    program.block_shape = tuple(map(int, threads if isinstance(threads, tuple | list) else (threads,)))
    program.cluster = int(sizes[0])
    if len(grid) > 3 or not all(extent.pure and extent.dtype.is_integer for extent in program.grid):
        raise KernelError("a grid has up to 3 integer extents, which follow from the parameters' sizes and values")
    if min(program.block_shape, default=-1) < 0 or math.prod(program.block_shape[3:]) != 1:
        raise KernelError(f"a block has 1 to 3 positive extents, not {threads}")
    if not 1 <= program.threads <= 1024:
        raise KernelError(f"a block has 1 to 1024 threads, not {program.threads}")
    if not 1 <= program.cluster <= 8 or math.prod(sizes) != program.cluster:
        raise KernelError(f"a cluster has 1 to 8 blocks along x, not {cluster_dims}")
    trace.threads = program.everyone
    trace.kernel_scope = trace.scopes[-1]
    indices = tuple(_block_index(axis) for axis in range(len(program.grid)))
    program.body, visible = list(trace.opening), set(trace.visible)
    with builder.into(program.body):
        yield indices if len(indices) > 1 else indices[0]
    program.body = without_returns(resolve_reads(program.body))
    trace.extras.clear()
    trace.threads, trace.visible = None, visible


def Kernel(*grid: Any, threads: Any = 128) -> AbstractContextManager[Any]:
    """The launch grid, and the threads of a block. Yields the block's index, or a tuple of them, x first."""
    return ClusterKernel(*grid, threads=threads)


@contextmanager
def _role(groups: tuple[int, ...], replicate: bool, auto_sync: bool) -> Iterator[Expr]:
    trace, outer = current(), current_threads()
    if not groups or sorted(groups) != list(range(min(groups), min(groups) + len(groups))):
        raise KernelError(f"a role takes neighbouring warpgroups, not {groups}")
    first = 128 * min(groups)
    trace.threads = ThreadSet(first, 128, len(groups)) if replicate else ThreadSet(first, 128 * len(groups))
    with trace.scope(builder.emit(Role(trace.threads, auto_sync)).body):
        yield arith.within(WARPGROUP - min(groups), 0, len(groups) - 1)
    trace.threads = outer


def ws(*groups: int, auto_sync: bool = True) -> AbstractContextManager[Expr]:
    """A role: only these warpgroups run the body, and they share its tile operations.

    With `auto_sync=False` the compiler inserts no barrier or fence in it.
    """
    return _role(groups, False, auto_sync)


def replicated(*groups: int, auto_sync: bool = True) -> AbstractContextManager[Expr]:
    """A role that each of these warpgroups runs by itself, on its own fragments. Yields which copy this is, from 0."""
    return _role(groups, True, auto_sync)


def get_thread_binding(dim: int = 0) -> Expr:
    """The thread's index in its block."""
    shape, dim = (*current().program.block_shape, 1, 1), launch_axis(dim)
    return arith.within(THREAD, 0, current().program.threads - 1) // math.prod(shape[:dim]) % shape[dim]


def get_block_binding(dim: int = 0) -> Expr:
    return _block_index(launch_axis(dim))


def get_grid_extent(dim: int = 0) -> Expr:
    return (*current().program.grid, arith.lift(1), arith.lift(1))[launch_axis(dim)]


def block_rank_in_cluster() -> Expr:
    return arith.within(CLUSTER_RANK, 0, current().program.cluster - 1)


def thread_in_role() -> Expr:
    """The thread's index within its role, or within its copy of a replicated one."""
    return current_threads().rank


def shuffle_elect(count: int) -> Expr:
    """True in one of every `count` threads, or in one of the block for 0."""
    return THREAD % count == 0 if count else THREAD == 0


def elect() -> Expr:
    """True in one thread of the role."""
    return thread_in_role() == 0


def elect_lane() -> Expr:
    """True in one lane of each warp, which must run this whole. ptxas then knows that a TMA copy has one issuer."""
    return builder.compute(ElectLane(), uint32) != 0


def uniform(value: Any) -> Expr:
    """The value as an int32, which is the same in a whole warpgroup. So ptxas can use uniform registers for it."""
    return builder.let(arith.rebuild("uniform", (arith.cast(value, int32),), int32), "uniform")


def anew() -> None:
    """From here to the end of the block, what follows from the thread's index and the arguments is worked out anew.

    NVRTC moves such work out of loops, and keeps the results in registers. Use this where those are scarce.
    """
    builder.call(Anew())


def annotate_min_blocks_per_sm(count: int) -> None:
    """Limits a thread's registers, so that this many blocks fit on a multiprocessor."""
    current().program.blocks_per_sm = integer(count, "the blocks on a multiprocessor", 1, 32)


def set_max_nreg(count: int, is_inc: Any) -> None:
    """Sets the register budget of each thread in the role."""
    if count % 8 or not 24 <= count <= 256:
        raise KernelError(f"a register budget is a multiple of 8 from 24 to 256, not {count}")
    builder.call(SetRegisters(integer(count, "a register budget", 24), bool(is_inc)))


def inc_max_nreg(count: int) -> None:
    set_max_nreg(count, True)


def dec_max_nreg(count: int) -> None:
    set_max_nreg(count, False)


def wait_for_prior_grid() -> None:
    """In a launch that may overlap the previous kernel of its stream, waits for that kernel and its stores."""
    builder.call(GridDependency(wait=True))


def allow_next_grid() -> None:
    """Lets the next kernel of the stream start, if it was launched to overlap."""
    builder.call(GridDependency(wait=False))


def _shuffle(mode: Literal["bfly", "idx", "up", "down"], value: Any, lane: Any, width: int) -> Expr:
    if int(width) not in (1, 2, 4, 8, 16, 32):
        raise KernelError(f"the width of a shuffle is a power of two up to 32, not {width}")
    source = arith.lift(value)
    if source.dtype.bits == 64:
        bits = arith.reinterpret(source, uint64)
        low, high = (_shuffle(mode, arith.cast(bits >> at, uint32), lane, width).astype("uint64") for at in (0, 32))
        return arith.reinterpret(low | high << 32, source.dtype)
    wide = source if source.dtype.bits == 32 else source.astype("float32" if source.dtype.is_float else "int32")
    moved = builder.compute(Shuffle(mode, int(width)), wide.dtype, wide, arith.cast(lane, int32))
    return arith.cast(moved, source.dtype)


def shfl_xor(value: Any, lane: Any, width: int = 32) -> Expr:
    return _shuffle("bfly", value, lane, width)


def shfl_sync(value: Any, lane: Any, width: int = 32) -> Expr:
    return _shuffle("idx", value, lane, width)


def shfl_up(value: Any, lane: Any, width: int = 32) -> Expr:
    return _shuffle("up", value, lane, width)


def shfl_down(value: Any, lane: Any, width: int = 32) -> Expr:
    return _shuffle("down", value, lane, width)


def ballot(test: Any) -> Expr:
    """A uint32 with one bit for each lane of the warp."""
    return builder.compute(Ballot(), uint32, arith.lift(test).astype("bool"))


def warp_any(test: Any) -> Expr:
    """Whether the test holds in any lane of the warp."""
    return builder.compute(Vote(), uint32, arith.lift(test).astype("bool")) != 0


def warp_sum(value: Any) -> Expr:
    """The sum of an int32 over the lanes of the warp, in one instruction."""
    known = arith.lift(value)
    if known.dtype is not int32:
        raise KernelError(f"T.warp_sum takes an int32, not {known.dtype}")
    return builder.compute(WarpSum(), int32, known)

"""Operations on whole tiles: copies, fills, products and reductions."""

import math
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Gather, Load, Region, Scope
from tilewright._ir.dtypes import boolean
from tilewright._ir.expr import constant
from tilewright._ir.instructions.memory import AsyncCopyCommit, AsyncCopyWait, LinePrefetch
from tilewright._ir.instructions.sync import MbarrierExpect
from tilewright._ir.instructions.tma import EVICTION, TmaStoreWait
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Copy, Gemm, Product, TmaCopy, WaitGemm
from tilewright.language._barriers import mbarrier_address
from tilewright.language._hints import GemmWarpPolicy, ignore
from tilewright.language._staging import Variable
from tilewright.language._threads import block_rank_in_cluster, elect

Tile = Buffer | Region


def region(tile: Any) -> Region:
    if not isinstance(tile, Buffer | Region):
        raise KernelError(f"a buffer or a slice of one is needed here, not {tile!r}")
    return tile.region


def _from_corner(corner: Load, like: Region) -> Region:
    """The region that starts at an element and is shaped like another, over the last axes."""
    rank = len(corner.args)
    shape = like.shape if len(like.shape) <= rank else tuple(like.extents[axis] for axis in like.long_axes)
    if len(shape) > rank:
        raise KernelError(f"`{corner.buffer.name}` has rank {rank}, too low for a region of shape {like.shape}")
    fixed = rank - len(shape)
    key = (slice(at, at + extent) for at, extent in zip(corner.args[fixed:], shape, strict=True))
    return region(corner.buffer[(*corner.args[:fixed], *key)]) if shape else like


def regions(source: Any, target: Any) -> tuple[Region, Region]:
    """Both sides of a copy, either of which may be given by its corner."""
    if isinstance(source, Load):
        return _from_corner(source, region(target)), region(target)
    return region(source), _from_corner(target, region(source)) if isinstance(target, Load) else region(target)


def _may_overlap(source: Region, target: Region) -> bool:
    """For parts of one on-chip tile, whose extents are known."""
    if source.buffer is not target.buffer or source.buffer.scope is Scope.GLOBAL:
        return False
    gaps = (constant(a - b) for a, b in zip(source.starts, target.starts, strict=True))
    known = all(isinstance(extent, int) for extent in source.extents + target.extents)
    longest = map(max, source.extents, target.extents)
    return known and all(gap is None or abs(gap) < extent for gap, extent in zip(gaps, longest, strict=True))


def _copy(source: Any, target: Any, asynchronous: bool) -> None:
    sides = (source, region(target)) if isinstance(source, Gather) else regions(source, target)
    if isinstance(first := sides[0], Region) and _may_overlap(first, sides[1]):
        scope = Scope.LOCAL if first.buffer.scope is Scope.LOCAL else Scope.FRAGMENT
        held = Buffer(f"{first.buffer.name}_moved", scope, first.dtype, first.shape).region
        sides = builder.emit(Copy(first, held)).target, sides[1]
    builder.emit(Copy(sides[0], sides[1], asynchronous))


def copy(src: Any, dst: Any, **hints: Any) -> None:
    """Copies and converts. Global elements out of bounds read as zero and are not written."""
    ignore(hints)
    if isinstance(src, Load) and isinstance(dst, Load):
        builder.store(dst, src)
    else:
        _copy(src, dst, False)


def async_copy(src: Any, dst: Any, *, commit: bool = True, **hints: Any) -> None:
    """Starts a copy from global to shared memory by `cp.async`, as one group for `T.ptx_wait_group`.

    With `commit=False`, publish it through `T.mbarrier_arrive_after_copies` instead.
    """
    ignore(hints)
    _copy(src, dst, True)
    if commit:
        builder.call(AsyncCopyCommit())


def transpose_bytes(src: Tile, dst: Tile) -> None:
    """`dst[column, slot] = src[T.row_in_slot(slot), column]`, between shared matrices of an 8-bit type.

    `wgmma` transposes only 16-bit operands by itself. Whole warps run this, and `src` is [32m, 16n].
    """
    builder.emit(Copy(region(src), region(dst), transposes=True))


def ptx_wait_group(pending: int) -> None:
    """Waits until at most `pending` of this thread's groups of asynchronous copies are still under way."""
    builder.call(AsyncCopyWait(pending))


def fill(buffer: Any, value: Any) -> None:
    """Sets a buffer or a region."""
    if isinstance(buffer, Variable):
        buffer.set(value)
    else:
        builder.store(buffer if isinstance(buffer, Load) else region(buffer), value)


def clear(buffer: Any) -> None:
    fill(buffer, 0)


def size_in_bytes(*tiles: Tile) -> int:
    return sum(math.prod(tile.shape) * tile.dtype.bytes for tile in tiles)


def _eviction(policy: str | None) -> str | None:
    if policy not in (None, "evict_normal", *EVICTION):
        raise KernelError(f"an eviction policy is one of evict_normal, {', '.join(EVICTION)}, not {policy!r}")
    return policy if policy in EVICTION else None


def tma_load(src: Any, dst: Any, barrier: Any, *, multicast: Any = None, eviction_policy: str | None = None) -> None:
    """Each thread that runs this starts a TMA load, whose bytes count on `barrier`; someone must expect them there.

    `multicast` is a mask of the cluster's blocks, each of which gets the tile and the bytes.
    """
    mask = None if multicast is None else arith.lift(multicast)
    builder.emit(TmaCopy(*regions(src, dst), mbarrier_address(barrier), mask, eviction=_eviction(eviction_policy)))


def tma_store(src: Any, dst: Any, *, add: bool = False, eviction_policy: str | None = None) -> None:
    """Each thread that runs this starts a TMA store, or an addition to `dst`, as one group for `T.tma_store_wait`."""
    builder.emit(TmaCopy(*regions(src, dst), add=add, eviction=_eviction(eviction_policy)))


def tma_copy(
    src: Any, dst: Any, barrier: Any = None, cluster_mask: int | None = None, *, eviction_policy: str | None = None
) -> None:
    """One thread starts a TMA copy. A load adds its bytes to `barrier`, but neither arrives nor waits.

    Of the blocks in `cluster_mask`, the first loads the tile for all. The other blocks load their own.
    """
    source, target = regions(src, dst)
    address, eviction = None if barrier is None else mbarrier_address(barrier), _eviction(eviction_policy)
    if not cluster_mask:
        builder.emit(TmaCopy(source, target, address, elect=True, eviction=eviction))
        return
    if address is None:
        raise KernelError("only a load, which has a barrier, can have a `cluster_mask`")
    own_bit = 1 << block_rank_in_cluster()
    with builder.when(elect()):
        builder.call(MbarrierExpect(arrive=False), address, size_in_bytes(target))
        with builder.when(own_bit == cluster_mask & -cluster_mask):
            builder.emit(TmaCopy(source, target, address, arith.lift(cluster_mask), eviction=eviction))
        with builder.when(own_bit & cluster_mask == 0):
            builder.emit(TmaCopy(source, target, address, eviction=eviction))


def prefetch(element: Any) -> None:
    """Each thread that runs this asks for a global element's line to be brought into the L2 cache, if it exists."""
    if not isinstance(element, Load) or element.buffer.scope is not Scope.GLOBAL:
        raise KernelError("T.prefetch takes an element of a global tensor")
    with builder.when(element.buffer.contains(element.args)):
        builder.call(LinePrefetch(), element.buffer.locate(element.args))


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until all but `count` of this thread's TMA stores have read their tiles, or, if not `read`, have landed."""
    builder.call(TmaStoreWait(count, read))


def _operand(tile: Any) -> Region:
    """An element stands for the matrix that it is the corner of."""
    if isinstance(tile, Load) and tile.buffer.scope is not Scope.GLOBAL:
        return region(tile.buffer[(*tile.args[:-2], *(slice(at, None) for at in tile.args[-2:]))])
    return region(tile)


def gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    **hints: Any,
) -> None:
    """`C += A @ B`, or `C = A @ B` where `clear_accum` holds, by the fastest instructions that fit."""
    ignore(hints)
    operands = _operand(A), _operand(B), _operand(C), bool(transpose_A), bool(transpose_B)
    builder.emit(Product(*operands, ~arith.cast(clear_accum, boolean), policy == GemmWarpPolicy.FullRow))


def wgmma_gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
) -> None:
    """Starts `T.gemm` by `wgmma`, without waiting. `T.wait_wgmma` ends it."""
    accumulate = ~arith.cast(clear_accum, boolean)
    builder.emit(Gemm(region(A), region(B), region(C), bool(transpose_A), bool(transpose_B), accumulate))


def wait_wgmma(pending: int = 0) -> None:
    """Waits until at most the last `pending` products are still running."""
    if not 0 <= pending <= 7:
        raise KernelError(f"a wait can leave 0 to 7 products running, not {pending}")
    builder.emit(WaitGemm(pending))

"""The two sides of a copy, or of another operation on a pair of regions."""

from dataclasses import replace
from typing import Any

from tilewright._compiler.normalize.copies import paired_extents, with_extents
from tilewright._ir import arith, builder, linear
from tilewright._ir.buffers import Buffer, Load, Region, Scope
from tilewright._ir.expr import Expr, Op, constant, expand
from tilewright._ir.source import KernelError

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
    if not shape:
        return Region(corner.buffer, corner.args, (1,) * rank, ())
    fixed = rank - len(shape)
    key = (slice(at, at + extent) for at, extent in zip(corner.args[fixed:], shape, strict=True))
    box = region(corner.buffer[(*corner.args[:fixed], *key)])
    return replace(box, extents=(*box.extents[:fixed], *shape))


def regions(source: Any, target: Any) -> tuple[Region, Region]:
    """Both sides as they are written, either of which may be given by its corner."""
    if isinstance(source, Load):
        return _from_corner(source, region(target)), region(target)
    return region(source), _from_corner(target, region(source)) if isinstance(target, Load) else region(target)


def _may_be_shorter(extent: Any, other: Any) -> bool:
    return extent is not other and (expand(arith.lift(extent)) - expand(arith.lift(other))).lo < 0


def _shorter(a: Any, b: Any) -> Any:
    if not _may_be_shorter(a, b):
        return b
    return builder.let(arith.binary("min", a, b), "extent") if _may_be_shorter(b, a) else a


def _candidates(end: Expr) -> list[Expr]:
    """Values of which it is the least. An end such as `T.min(start + 64, size)` then costs no check of its own."""
    for term, factor in linear.terms_of(end)[0]:
        if factor == 1 and isinstance(term, Op) and term.op == "min":
            return [end - term + arg for arg in term.args]
    return [end]


def early_ends(side: Region, extents: list[Any]) -> dict[int, Expr]:
    """For each axis on which a global slice may end before these extents and before its tensor, where it does."""
    ends = {}
    for axis, extent in zip(side.long_axes, extents, strict=True):
        end, size = side.starts[axis] + side.extents[axis], side.buffer.shape[axis]
        wanted = side.starts[axis] + extent
        if any(_may_be_shorter(x, wanted) and _may_be_shorter(x, size) for x in _candidates(expand(end))):
            ends[axis] = arith.binary("min", arith.binary("max", end, 0), size)
    return ends


def _clipped(side: Region, extents: list[Any]) -> Region:
    """A global slice with these extents, in a view for which whatever lies past its own end is out of bounds."""
    tensor, ends = side.buffer, early_ends(side, extents)
    if ends:
        shape = tuple(builder.let(ends[axis], "end") if axis in ends else x for axis, x in enumerate(tensor.shape))
        first = min(ends)
        suits_tma = len(ends) == 1 and tensor.bounded_axis is None and side.starts[first].lo >= 0
        tensor = replace(tensor, shape=shape, parent=tensor, bounded_axis=first if suits_tma else None)
    return replace(with_extents(side, extents), buffer=tensor)


def _facing(side: Region, other: Region) -> Region:
    """An axis of one element takes part in the pairing if it faces one whose extent comes at run time."""
    extents = list(side.extents)
    for axis, opposite in zip(side.axes, other.shape, strict=True):
        if axis not in side.long_axes and isinstance(opposite, Expr):
            extents[axis] = arith.lift(1)
    return replace(side, extents=tuple(extents))


def _with_rows_padded(source: Region, length: Any) -> Region:
    """A tensor's whole rows may be loaded into longer ones: what follows them is out of bounds."""
    own = source.extents[-1]
    is_whole = constant(source.starts[-1]) == 0 and constant(arith.lift(source.buffer.shape[-1] - own)) == 0
    if isinstance(own, int) and isinstance(length, int) and is_whole and 1 < own < length:
        return replace(source, extents=(*source.extents[:-1], length))
    return source


def matched(source: Region, target: Region, fills_target: bool) -> tuple[Region, Region]:
    """Both sides with the same extents, so that neither is touched past an end that comes at run time.

    With `fills_target`, a tile on the chip gets zeros where its global source has ended.
    """
    if len(source.long_axes) != len(target.long_axes) and len(source.axes) == len(target.axes):
        source, target = _facing(source, target), _facing(target, source)
    loads = source.buffer.scope is Scope.GLOBAL and target.buffer.scope is not Scope.GLOBAL
    if loads and fills_target:
        source = _with_rows_padded(source, target.extents[-1])
    paired_extents(source, target)
    sides = [[side.extents[axis] for axis in side.long_axes] for side in (source, target)]
    if loads and fills_target:
        return _clipped(source, sides[1]), target
    if target.buffer.scope is Scope.GLOBAL and source.buffer.scope is not Scope.GLOBAL:
        return source, _clipped(target, sides[0])
    extents = [_shorter(a, b) for a, b in zip(*sides, strict=True)]
    return with_extents(source, extents), with_extents(target, extents)


def may_overlap(source: Region, target: Region) -> bool:
    """Whether a copy may overwrite what it has still to read, and its elements can wait in registers."""
    if source.buffer.root is not target.buffer.root:
        return False
    is_global = source.buffer.scope is Scope.GLOBAL
    if source.buffer is not target.buffer:  # views, whose indices cannot be compared
        is_overlay = source.buffer.shared_layout and target.buffer.shared_layout  # whose author knows where it lies
        return not is_global and not is_overlay
    gaps = [constant(a - b) for a, b in zip(source.starts, target.starts, strict=True)]
    has_known_extents = all(isinstance(extent, int) for extent in source.extents + target.extents)
    if is_global and (None in gaps or not any(gaps) or not has_known_extents):
        return False
    longest = (max(arith.lift(a).hi, arith.lift(b).hi) for a, b in zip(source.extents, target.extents, strict=True))
    return all(gap is None or abs(gap) < extent for gap, extent in zip(gaps, longest, strict=True))


def in_registers_like(tile: Region) -> Region:
    """A new fragment or local array with room for the region, and the same extents."""
    buffer, rank = tile.buffer, len(tile.axes)
    room = tuple(x if isinstance(x := tile.extents[axis], int) else buffer.shape[axis] for axis in tile.axes)
    scope = Scope.LOCAL if buffer.scope is Scope.LOCAL else Scope.FRAGMENT
    held = Buffer(f"{buffer.name}_moved", scope, tile.dtype, room)
    return Region(held, (arith.lift(0),) * rank, tile.shape, tuple(range(rank)))

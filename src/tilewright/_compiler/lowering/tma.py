"""Lowers a TMA copy: derives its tensor map, and cuts it into boxes."""

import math
from collections.abc import Iterator
from typing import Any

from tilewright._compiler.lowering.resources import Resources
from tilewright._compiler.lowering.scalars import Scalars
from tilewright._ir import arith, builder, dtypes
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.expr import Expr, Var, constant, expand
from tilewright._ir.instructions.sync import MbarrierExpect
from tilewright._ir.instructions.tma import TmaLoad, TmaStore, TmaStoreCommit
from tilewright._ir.integers import cdiv
from tilewright._ir.program import Program, Size, TensorMap, pointers_in
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assert, TmaCopy

_LONGEST_BOX = 256
_MOST_AXES = 5
# Two axes that together reach every multiple of 16 bytes modulo 2**64.
_SHIFT_RANGE, _SHIFT_STRIDES = 1 << 30, (1 << 34, 1 << 4)


def is_known_to_host(resources: Resources, *values: Expr | int) -> bool:
    expanded = [expand(arith.lift(value)) for value in values]
    params = set(resources.program.params)
    return all(value.pure and all(isinstance(var, Size) or var in params for var in value.free) for value in expanded)


def _byte_strides(tensor: Buffer) -> list[Expr]:
    return [arith.cast(stride, dtypes.int64) * tensor.dtype.bytes for stride in tensor.strides[:-1]]


def _folded_axes(tensor: Buffer, box: tuple[int, ...]) -> list[int]:
    """The axes that a bounded view's map has no room for. The kernel adds their part of the address itself."""
    strides = _byte_strides(tensor)
    excess = len(box) - _MOST_AXES + (0 if tensor.bounded_axis is None else len(_SHIFT_STRIDES))
    foldable = [x for x, step in enumerate(strides) if x != tensor.bounded_axis and box[x] == 1 and step.multiple >= 16]
    if excess > (0 if tensor.bounded_axis is None else len(foldable)):
        raise KernelError(f"TMA takes 5 axes, or with a bound 3 that the box extends along; `{tensor.name}` has more")
    return foldable[: max(excess, 0)]


def _tensor_map(resources: Resources, tensor: Buffer, box: tuple[int, ...], swizzle: int, stores: bool) -> TensorMap:
    axis, whole = tensor.bounded_axis, tensor.parent if tensor.bounded_axis is not None else tensor
    assert whole
    key = whole, axis, box, swizzle, stores
    if key in resources.tensor_maps:
        return resources.tensor_maps[key]
    if not is_known_to_host(resources, whole.address, *whole.shape, *whole.strides):
        raise KernelError(f"TMA needs the address, sizes and strides of `{tensor.name}` to follow from the parameters")
    if not whole.has_contiguous_rows:
        raise KernelError(f"TMA needs the last axis of `{tensor.name}` to have stride 1")
    if any((known := constant(stride)) and known % 16 for stride in _byte_strides(whole)):
        raise KernelError(f"TMA needs the strides of `{tensor.name}` to be multiples of 16 bytes")
    if stores and (constant(arith.lift(whole.shape[-1])) or 0) * tensor.dtype.bytes % 16:
        raise KernelError(f"TMA stores whole chunks of 16 bytes, so it would write past the rows of `{tensor.name}`")
    if axis == len(box) - 1:
        raise KernelError(f"TMA cannot clip `{tensor.name}` at a run-time bound on its last axis")
    folded, shifts = _folded_axes(tensor, box), () if axis is None else _SHIFT_STRIDES
    axes: list[tuple[Any, Any, int]] = [(_SHIFT_RANGE, stride, 1) for stride in shifts]
    axes += [
        x for at, x in enumerate(zip(whole.shape, [*_byte_strides(whole), 0], box, strict=True)) if at not in folded
    ]
    lengths, steps, extents = zip(*reversed(axes), strict=True)
    sizes, strides = (tuple(expand(arith.lift(x)) for x in values) for values in (lengths, steps[1:]))
    resources.rely_on_alignment(whole, 16)
    var = Var(f"{whole.name}_map", dtypes.tensor_map)
    made = TensorMap(var, whole.name, tensor.dtype, expand(whole.address), sizes, strides, extents, swizzle, stores)
    return resources.tensor_maps.setdefault(key, made)


def _boxes(tensor: Region, tile: Region, loads: bool = False) -> Iterator[tuple[tuple[int, ...], list[Expr], Expr]]:
    """Each box's extents, its corner in the tensor, and its address. Several axes of the tensor may fill the rows.

    A copy that `loads` may fill only the first columns of a swizzled panel.
    """
    layout, name = tile.buffer.shared_layout, tile.buffer.name
    assert layout
    if not all(isinstance(extent, int) for extent in tensor.extents + tile.extents):
        raise KernelError("the extents of a TMA copy must be known at build time")
    columns, rows = tile.extents[-1], math.prod(tile.extents[:-1])
    if (tensor.extents[-1], math.prod(tensor.extents[:-1])) != (columns, rows) or tensor.dtype is not tile.dtype:
        sides = (f"{side.dtype}{list(side.shape)} of `{side.buffer.name}`" for side in (tensor, tile))
        raise KernelError(f"a TMA copy needs one type and shape on both sides, not {' and '.join(sides)}")
    width = layout.panel_columns if layout.swizzle or rows > 1 else min(columns, _LONGEST_BOX)
    if loads and layout.swizzle and columns < width and columns * layout.itemsize % 16 == 0:
        width = columns
    if columns % width or width > _LONGEST_BOX or width * layout.itemsize % 16 or math.prod(tile.extents[:-2]) > 1:
        raise KernelError(f"TMA fills one matrix of `{name}`, in panels of {width} columns (16n bytes, 256 at most)")
    long = [axis for axis in tensor.long_axes if axis < len(tensor.extents) - 1]
    boxes = next(count for count in range(cdiv(rows, _LONGEST_BOX), rows + 1) if rows % count == 0)
    if boxes > 1 and len(long) > 1:
        raise KernelError(f"a TMA copy over several axes fills at most {_LONGEST_BOX} rows")
    box = (*(extent // boxes if axis in long else 1 for axis, extent in enumerate(tensor.extents[:-1])), width)
    for row in range(0, rows, rows // boxes):
        for column in range(0, columns, width):
            corner, place = list(tensor.starts), list(tile.starts)
            corner[-1], place[-1] = corner[-1] + column, place[-1] + column
            if row:
                corner[long[0]], place[-2] = corner[long[0]] + row, place[-2] + row
            address = tile.buffer.address + layout.offset(place, swizzle=False)
            if address.multiple % 128 or (layout.swizzle and place[-1].multiple % layout.panel_columns):
                raise KernelError(f"a TMA box in `{name}` must be known to start a panel, on a 128-byte boundary")
            yield box, corner, address


def fits_tma(program: Program, tensor: Region, tile: Region, stores: bool = False) -> bool:
    """Whether TMA can make this copy, whatever the sizes of a call."""
    whole, item, layout = tensor.buffer, tensor.dtype.bytes, tile.buffer.shared_layout
    assert layout
    pointers = list(pointers_in(whole.address))
    if len(pointers) != 1 or pointers[0] in (expand(whole.address) - pointers[0]).free or layout.bytes % 128:
        return False
    steps = (arith.lift(step) for step in (*whole.strides[:-1], tensor.starts[-1]))
    if expand(whole.address).multiple % 16 or any(expand(step).multiple * item % 16 for step in steps):
        return False
    if any(arith.lift(stride).hi <= 0 for stride in whole.strides) or any(at.dtype.bits > 32 for at in tensor.starts):
        return False
    try:
        for box, _, _ in _boxes(tensor, tile):
            _tensor_map(Resources(program, {}), whole, box, layout.swizzle, stores)
    except KernelError:
        return False
    return True


def _coordinates(tensor: Buffer, box: tuple[int, ...], corner: list[Expr]) -> list[Expr]:
    """TMA clips only at a map's end. So a bounded view slides along its axis until its bound meets that end, and two
    more axes slide the address back, modulo 2**64. The map's base must stay put: TMA touches it for clipped rows.
    """
    if (axis := tensor.bounded_axis) is not None:
        assert tensor.parent
        if corner[axis].lo < 0:
            builder.emit(Assert(corner[axis] >= 0, f"a TMA copy starts before the bounded view of `{tensor.name}`"))
        shape, strides, folded = tensor.parent.shape, _byte_strides(tensor.parent), _folded_axes(tensor, box)
        length, end = shape[axis], tensor.shape[axis]
        inside = arith.all_of((corner[x] >= 0) & (corner[x] < shape[x]) for x in folded)
        slid = arith.select(inside, length - end + arith.binary("min", corner[axis], end), length)
        shift = builder.let(sum((corner[x] * strides[x] for x in folded), (end - length) * strides[axis]), "shift")
        kept = [slid if x == axis else at for x, at in enumerate(corner) if x not in folded]
        corner = [*(shift // stride % _SHIFT_RANGE for stride in _SHIFT_STRIDES), *kept]
    return [arith.cast(at, dtypes.int32) for at in reversed(corner)]


def lower_tma(copy: TmaCopy, scalars: Scalars) -> None:
    loads = copy.barrier is not None
    tensor, tile = (copy.source, copy.target) if loads else (copy.target, copy.source)
    if tensor.buffer.scope is not Scope.GLOBAL or tile.buffer.scope is not Scope.SHARED:
        raise KernelError("TMA loads from global to shared memory with a barrier, and stores the other way without one")
    if copy.elect and copy.threads.divergent:
        raise KernelError("no one thread can be chosen for this copy, as its condition differs among the threads")
    assert tile.buffer.shared_layout
    with builder.into([]) as issued:
        if loads and copy.elect:
            builder.call(MbarrierExpect(arrive=False), copy.barrier, math.prod(tile.extents) * tile.dtype.bytes)
        for box, corner, address in _boxes(tensor, tile, loads):
            swizzle = tile.buffer.shared_layout.swizzle
            tensor_map = _tensor_map(scalars.resources, tensor.buffer, box, swizzle, stores=not loads)
            at = _coordinates(tensor.buffer, box, corner)
            policy = [] if copy.eviction is None else [copy.eviction]
            if loads:
                mask = [] if copy.multicast is None else [arith.cast(copy.multicast, dtypes.uint16)]
                load = TmaLoad(len(at), bool(mask), bool(policy))
                builder.call(load, tensor_map.var, address, copy.barrier, *at, *mask, *policy)
            else:
                builder.call(TmaStore(len(at), copy.add, bool(policy)), tensor_map.var, address, *at, *policy)
        if not loads:
            scalars.resources.note_write(tensor.buffer)
            builder.call(TmaStoreCommit())
    with builder.when(copy.threads.rank == 0 if copy.elect else True):
        for stmt in issued:
            scalars.statement(stmt)

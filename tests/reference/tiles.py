"""The operations on tiles. A new one is an entry in `OPERATIONS`."""

import math
from functools import partial, reduce

import numpy as np

from reference.dtypes import DTYPES, FLOAT32, FLOAT64, INT64, Undefined
from reference.functions import FUNCTIONS
from reference.memory import Buffer, Region
from reference.scalars import EitherZero, Value, convert, skips_effects, unknown
from reference.sums import Sum


def _region(x):
    return Region(x) if isinstance(x, Buffer) else x


def _operands(*operands):
    """Their regions. An operation on a local array is each thread's own; any other is done once for all threads."""
    regions = [_region(x) for x in operands]
    regions[0].buffer.machine.was_collective = all(x.buffer.scope != "local" for x in regions)
    return regions


def _grow_corner(corner, other):
    """The corner's last axes take the other side's extents."""
    rank = len(corner.extents)
    extents = other.extents if len(other.extents) <= rank else [other.extents[axis] for axis in other.long_axes()]
    corner.extents = [1] * (rank - len(extents)) + extents


def _pair(source, target):
    """Gives two regions the same elements. Where an extent comes at run time, the shorter side says how many."""
    if source.is_element != target.is_element:
        _grow_corner(*((source, target) if source.is_element else (target, source)))
        return
    axes = source.long_axes(), target.long_axes()
    if source.run_time_axes or target.run_time_axes:  # an extent of 1 may be chance
        axes = source.sliced_axes, target.sliced_axes
    for source_axis, target_axis in zip(*axes, strict=True):
        extents = source.extents[source_axis], target.extents[target_axis]
        is_static = source_axis not in source.run_time_axes and target_axis not in target.run_time_axes
        if is_static and extents[0] != extents[1]:
            raise Undefined(f"a copy between the extents {extents}")
        source.extents[source_axis] = target.extents[target_axis] = min(extents)


def copy(src, dst):
    source, target = _operands(src, dst)
    loads = source.buffer.scope == "global" and target.buffer.scope != "global"
    if loads and 1 < source.extents[-1] == source.buffer.shape[-1] < target.extents[-1]:
        source.extents[-1] = target.extents[-1]
    if loads and source.run_time_axes:
        fill(target, source.buffer.read(None))  # what lies beyond the slice is out of bounds
    _pair(source, target)
    target.write(source.read())


def fill(x, value):
    (target,) = _operands(x)
    target.write([convert(value, target.buffer.element_type)] * math.prod(target.extents))


def _array(region):
    cells = np.empty(math.prod(region.extents), object)
    cells[:] = region.read()
    return cells.reshape(region.extents)


def _matrix(region, largest):
    """NaN stands for each element that is not a small integer: only products of those have fixed bits."""
    numbers = np.array([math.nan if value.error else value.number for value in region.read()], np.float64)
    numbers[(numbers != np.rint(numbers)) | (np.abs(numbers) > largest)] = math.nan
    return numbers.reshape(region.extents[-2:])


def _sum_of_products(number, dtype):
    if math.isnan(number):
        return unknown(dtype)
    if not dtype.is_float:
        return Value(int(number), dtype)
    return Value(number, dtype) if number else EitherZero(dtype)


def gemm(A, B, C, transpose_A=False, transpose_B=False, policy=None, clear_accum=False):
    a_tile, b_tile, c_tile = _operands(A, B, C)
    dtype = c_tile.buffer.element_type
    largest_operand = 2**11  # TF32 holds it
    largest_sum = 2**dtype.precision if dtype.is_float else dtype.max
    if a_tile.buffer.element_type.is_float and a_tile.buffer.element_type.bits == 8:
        largest_sum = min(largest_sum, 2**12)  # Hopper sums 8-bit floats in fewer bits than float32 has
    a, b = _matrix(a_tile, largest_operand), _matrix(b_tile, largest_operand)
    a, b = (a.T if transpose_A else a), (b.T if transpose_B else b)
    c = 0 if clear_accum else _matrix(c_tile, largest_sum)
    sums = np.where(np.abs(a) @ np.abs(b) + np.abs(c) <= largest_sum, a @ b + c, math.nan)
    c_tile.write([_sum_of_products(number, dtype) for number in sums.ravel().tolist()])


def _lines(region, dim):
    """The region's values, as one row for each line along `dim`."""
    return np.moveaxis(_array(region), dim, -1).reshape(-1, region.extents[dim]).tolist()


def _working_type(source, target):
    """Reductions and scans compute in 32 bits or more, in a type that holds both sides, and convert once."""
    dtypes = source.buffer.element_type, target.buffer.element_type
    if any(dtype.is_float for dtype in dtypes):
        return FLOAT64 if FLOAT64 in dtypes else FLOAT32
    holders = (DTYPES[name] for name in ("int32", "uint32", "int64"))
    return next((x for x in holders if all(x.min <= y.min and y.max <= x.max for y in dtypes)), DTYPES["uint64"])


def _running_sums(line, dtype):
    running = Sum(dtype)
    for value in line:
        running.add(value)
        yield running.total()


def _reduced(kind, line, dtype, nan_propagate):
    if kind == "sum":
        whole = Sum(dtype)
        for value in line:
            whole.add(value)
        return whole.total()
    if nan_propagate and any(math.isnan(value.number) for value in line):
        return math.nan
    return reduce(FUNCTIONS[kind], [convert(value, dtype) for value in line])


def _reduce(kind, src, out, dim=-1, clear=True, nan_propagate=False):
    source, target = _operands(src, out)
    dtype, results = _working_type(source, target), []
    for line, offset in zip(_lines(source, dim), target.offsets(), strict=True):
        if kind.startswith("abs"):
            line = [abs(convert(value, dtype if dtype.is_float or not value.dtype.signed else INT64)) for value in line]
        if not clear:
            line.append(target.buffer.read(offset))
        is_wider = kind == "absmax" and not dtype.is_float and dtype.signed  # the least integer's magnitude counts
        results.append(_reduced(kind.removeprefix("abs"), line, INT64 if is_wider else dtype, nan_propagate))
    target.write(results)


def cumsum(src, dst=None, dim=0, reverse=False):
    source, target = _operands(src, src if dst is None else dst)
    step = -1 if reverse else 1
    offsets = np.moveaxis(np.array(target.offsets(), object).reshape(source.extents), dim, -1)
    for line, places in zip(_lines(source, dim), offsets.reshape(-1, source.extents[dim]), strict=True):
        for offset, total in zip(
            places[::step], _running_sums(line[::step], _working_type(source, target)), strict=True
        ):
            target.buffer.write(offset, total)


def _atomic(kind, dst, value, memory_order=None, return_prev=False):
    target, value = _region(dst), _region(value)
    buffer = target.buffer
    if skips_effects():
        return unknown(buffer.element_type)
    combine = None if kind == "add" else FUNCTIONS[kind]
    if isinstance(value, Region) and not value.is_element:
        _pair(*_operands(value, target))
        for offset, term in zip(target.offsets(), value.read(), strict=True):
            buffer.update(offset, combine, term)
        return None
    (offset,) = target.offsets()
    old = buffer.update(offset, combine, value.read()[0] if isinstance(value, Region) else value)
    return old if return_prev else None


OPERATIONS = {
    "copy": copy,
    "fill": fill,
    "clear": partial(fill, value=0),
    "gemm": gemm,
    "cumsum": cumsum,
    **{f"reduce_{kind}": partial(_reduce, kind) for kind in ("sum", "max", "min", "absmax", "abssum")},
    **{f"atomic_{kind}": partial(_atomic, kind) for kind in ("add", "max", "min")},
}

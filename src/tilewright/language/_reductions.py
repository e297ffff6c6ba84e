"""Reductions and scans along one axis of a tile."""

from collections.abc import Callable
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.dtypes import DType, float32, int32, uint32, uint64
from tilewright._ir.expr import Expr
from tilewright._ir.layouts import SharedLayout
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assign, Finalize, MergePartials, Reduce, Stmt
from tilewright.language._allocation import alloc_fragment, alloc_local
from tilewright.language._checks import axis_of
from tilewright.language._hints import ignore
from tilewright.language._loops import every_index, grid, serial
from tilewright.language._reads import Variable, destination, referent
from tilewright.language._regions import Tile, region, regions
from tilewright.language._scopes import current, current_threads
from tilewright.language._tiles import copy


def _is_private(tile: Tile) -> bool:
    return region(tile).buffer.scope is Scope.LOCAL


def _fragment_like(tile: Tile, purpose: str, dtype: DType | None = None) -> Buffer:
    fragment = alloc_fragment(region(tile).shape, dtype or tile.dtype)
    fragment.name = f"{tile.region.buffer.name}_{purpose}"
    return fragment


def _whole_fragment(tile: Tile, keep_values: bool) -> Buffer:
    if isinstance(tile, Buffer) and tile.scope is Scope.FRAGMENT and tile.parent is None:
        return tile
    fragment = _fragment_like(tile, "held")
    if keep_values:
        copy(tile, fragment)
    return fragment


def _mapped(tile: Tile, function: Callable[[Expr], Expr], purpose: str, dtype: DType | None = None) -> Buffer:
    result = alloc_local(tile.shape, dtype or tile.dtype) if _is_private(tile) else _fragment_like(tile, purpose, dtype)
    with every_index(result.shape) as at:
        result[at] = function(tile[at])
    return result


def _magnitudes(tile: Tile) -> Buffer:
    """In a type that holds that of the lowest integer too."""
    dtype = region(tile).dtype
    if dtype.is_float or dtype.limits[0] == 0:
        return _mapped(tile, abs, "abs")
    if dtype.bits < 32:
        return _mapped(tile, lambda value: abs(value.astype(int32)), "abs", int32)
    unsigned = uint32 if dtype is int32 else uint64

    def magnitude(value: Expr) -> Expr:
        return arith.select(value < 0, -value.astype(unsigned), value.astype(unsigned))

    return _mapped(tile, magnitude, "abs", unsigned)


def _reduce_privately(op: str, source: Region, target: Region, axis: int, clear: bool) -> None:
    """Each thread reduces its own array."""
    if not _is_private(target):
        raise KernelError(f"`{source.buffer.name}` is private to each thread, so the result must be a local array too")
    dtype = arith.accumulator_type(source.dtype, target.dtype, not clear)
    with grid(*source.shape[:axis], 1, *source.shape[axis + 1 :]).indices() as row:
        before, after = row[:axis], row[axis + 1 :]
        place = row if len(target.shape) == len(row) else before + after
        total = builder.variable(arith.cast(source[row] if clear else target[place], dtype), "total")
        with serial(1 if clear else 0, source.shape[axis]).traced() as at:
            element = source.element(source.axes, (*before, at, *after))
            builder.emit(Assign(total, arith.binary(op, total, arith.cast(element, dtype))))
        target[place] = total


def _reduce(op: str, source: Tile, target: Tile, dim: int, clear: bool, partial: bool = False) -> None:
    if isinstance(target := destination(target), Variable):
        single = alloc_local(1, target.dtype)
        single[0] = target
        _reduce(op, source, single, dim, clear)
        target.set(single[0])
        return
    shape, axis = region(source).shape, axis_of(region(source).shape, dim)
    allowed = (*shape[:axis], *shape[axis + 1 :]), (*shape[:axis], 1, *shape[axis + 1 :])
    if region(target).shape not in allowed:
        raise KernelError(f"reducing axis {axis} of {shape} gives {allowed[0]} or {allowed[1]}, not {target.shape}")
    if _is_private(source):
        _reduce_privately(op, region(source), region(target), axis, clear)
        return
    held, result = _whole_fragment(source, True), _whole_fragment(target, not clear)
    if partial and result is not target:
        raise KernelError("a partial reduction needs a whole fragment for its result")
    builder.emit(Reduce(op, held, result, axis, bool(clear), partial))
    if result is not target:
        copy(result, target)


def _extreme(op: str, source: Tile, target: Tile, dim: int, clear: bool, keep_nan: bool, partial: bool = False) -> None:
    is_whole = not (partial or isinstance(referent(target), Variable) or _is_private(source) or _is_private(target))
    in_source, in_target = region(source).dtype.is_float, is_whole and not clear and target.dtype.is_float
    if not keep_nan or not (in_source or in_target):
        _reduce(op, source, target, dim, clear, partial)
        return
    if not is_whole:
        raise KernelError("only a whole reduction between fragments or shared tiles can propagate NaN")

    def nan_or_zero(value: Expr) -> Expr:
        return arith.select(value != value, value, 0)

    nans = _mapped(target, nan_or_zero, "nans", float32) if in_target else _fragment_like(target, "nans", float32)
    if in_source:
        _reduce("add", _mapped(source, nan_or_zero, "nans"), nans, dim, not in_target)
    _reduce(op, source, target, dim, clear)
    with every_index(nans.shape) as at:
        target[at] = arith.select(nans[at] != nans[at], arith.cast(nans[at], target.dtype), target[at])


def reduce_sum(
    buffer: Tile, out: Tile, dim: int = -1, clear: bool = True, *, partial: bool = False, **hints: Any
) -> None:
    """Sums along `dim`, onto the old `out` unless `clear`.

    With `partial`, each thread sums only its own elements, and `T.merge_partials` finishes the job later.
    """
    ignore(hints)
    _reduce("add", buffer, out, dim, clear, partial)


def _extreme_reduction(op: str, magnitudes: bool = False) -> Callable[..., None]:
    def reduce(
        buffer: Tile,
        out: Tile,
        dim: int = -1,
        clear: bool = True,
        *,
        nan_propagate: bool = False,
        partial: bool = False,
        **hints: Any,
    ) -> None:
        """Like `reduce_sum`. It skips NaN, unless `nan_propagate`."""
        ignore(hints)
        _extreme(op, _magnitudes(buffer) if magnitudes else buffer, out, dim, clear, nan_propagate, partial)

    return reduce


reduce_max, reduce_min = _extreme_reduction("max"), _extreme_reduction("min")
reduce_absmax = _extreme_reduction("max", magnitudes=True)


def reduce_abssum(buffer: Tile, out: Tile, dim: int = -1, clear: bool = True, **hints: Any) -> None:
    reduce_sum(_magnitudes(buffer), out, dim, clear, **hints)


def merge_partials(buffer: Buffer, op: str = "sum") -> None:
    """Combines the threads' shares of a partial reduction by "sum", "max" or "min"."""
    if op not in ("sum", "max", "min"):
        raise KernelError(f'partial results merge by "sum", "max" or "min", not {op!r}')
    if not isinstance(buffer, Buffer):
        raise KernelError("T.merge_partials takes the whole fragment that a partial reduction has filled")
    builder.emit(MergePartials("add" if op == "sum" else op, buffer))


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Buffer:
    """A fragment whose elements any threads and iterations may update, from its `T.fill` to `T.finalize_reducer`."""
    if op not in ("sum", "max", "min"):
        raise KernelError(f'a reducer combines by "sum", "max" or "min", not {op!r}')
    reducer = alloc_fragment(shape, dtype)
    if reducer.dtype.bits < 8 or not (reducer.dtype.is_integer or reducer.dtype.is_float):
        raise KernelError(f"a reducer holds numbers of at least 8 bits, not {reducer.dtype}; reduce in a wider type")
    reducer.reduces = "add" if op == "sum" else op
    return reducer


def finalize_reducer(reducer: Buffer, **hints: Any) -> None:
    """Combines the updates so far. The reducer can then be read like any fragment."""
    ignore(hints)
    if not isinstance(reducer, Buffer) or not reducer.reduces:
        raise KernelError(f"T.finalize_reducer takes what T.alloc_reducer has returned, not {reducer!r}")
    builder.emit(Finalize(reducer))


def scratch_like(tile: Tile, purpose: str) -> Buffer:
    """A shared tile that lives for one operation."""
    trace, layout = current(), SharedLayout.widest(tile.shape, tile.dtype.bytes)
    user = Stmt(site=trace.site(), threads=current_threads())
    return trace.program.scratch(f"{tile.region.buffer.name}_{purpose}", tile.dtype, layout, user)


def cumsum(src: Tile, dst: Any = None, dim: int = 0, reverse: bool = False, **hints: Any) -> None:
    """An inclusive running sum along `dim`, from the far end if `reverse`. Without `dst` it replaces `src`."""
    ignore(hints)
    source, target = regions(src, src if dst is None else dst)
    if _is_private(source):
        raise KernelError("T.cumsum takes a fragment or a shared tile; scan a local array in a loop")
    wraps_alike = source.dtype is target.dtype and source.dtype.is_integer
    dtype = source.dtype if wraps_alike else arith.accumulator_type(source.dtype, target.dtype)
    axis, sums = axis_of(source.shape, dim), _fragment_like(source, "sums", dtype)
    passed, length = scratch_like(sums, "passed"), sums.shape[axis]
    copy(source, sums)
    for doubling in range((length - 1).bit_length()):
        copy(sums, passed)
        with every_index(sums.shape) as at:
            other = at[axis] + (1 if reverse else -1) * (1 << doubling)
            with builder.when((other >= 0) & (other < length)):
                sums[at] += passed[(*at[:axis], other, *at[axis + 1 :])]
    copy(sums, target)

"""Expands a transposing copy of bytes into loops that become ldmatrix, prmt and stmatrix."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.dtypes import DType, int32, uint16, uint32
from tilewright._ir.expr import Expr, Var
from tilewright._ir.layouts import Digit, Layout, row_in_slot
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Copy, Parallel, ThreadSet

_ROWS, _COLUMNS = 32, 16  # of the patch that a warp moves with one ldmatrix and one stmatrix


def expand_transposition(copy: Copy) -> None:
    assert isinstance(copy.source, Region)
    _check(copy.source, copy.target, copy.threads)
    (rows, columns), warps = copy.source.shape, copy.threads.count // 32
    patches = range(rows // _ROWS * (columns // _COLUMNS))
    rounds = [patches[first : first + warps] for first in patches[::warps]]
    loaded = [_load(copy.source, rounds[0], warps)]
    for index, current in enumerate(rounds):
        loaded += [_load(copy.source, ahead, warps) for ahead in rounds[index + 1 : index + 2]]  # hides its latency
        _store(loaded[index], copy.target, current, warps)


def _check(source: Region, target: Region, threads: ThreadSet) -> None:
    if not threads.runs_as_whole(32):
        raise KernelError(f"T.transpose_bytes needs whole warps that run together, but here {threads} may run")
    for side in source, target:
        rank = len(side.buffer.shape)
        if side.buffer.scope is not Scope.SHARED or side.dtype.bits != 8 or side.axes != (rank - 2, rank - 1):
            raise KernelError(f"T.transpose_bytes takes shared matrices of an 8-bit type, not {side.buffer!r}")
        if side.starts[-1].multiple % 16 or side.buffer.shape[-1] % 16:
            raise KernelError(f"T.transpose_bytes needs the rows of `{side.buffer.name}` to start at multiples of 16")
    rows, columns = source.shape
    is_whole = isinstance(rows, int) and isinstance(columns, int) and rows % _ROWS == columns % _COLUMNS == 0
    if not is_whole or target.shape != (columns, rows) or target.dtype is not source.dtype:
        sides = " to ".join(f"{side.dtype}{list(side.shape)}" for side in (source, target))
        raise KernelError(f"T.transpose_bytes moves [32m, 16n] to [16n, 32m] of the same type, not {sides}")


def _regrouped(tile: Region, dtype: DType) -> Region:
    """The same bytes, with neighbouring columns joined into a wider type."""
    buffer = tile.buffer
    assert buffer.shared_layout

    def narrowed(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return *values[:-1], values[-1] // dtype.bytes

    layout = replace(buffer.shared_layout, shape=narrowed(buffer.shape), itemsize=dtype.bytes)
    view = replace(buffer, dtype=dtype, shape=layout.shape, shared_layout=layout, parent=buffer)
    return Region(view, narrowed(tile.starts), narrowed(tile.extents), tile.axes)


@contextmanager
def _over(fragment: Buffer) -> Iterator[tuple[Var, ...]]:
    indices = tuple(Var(f"i{axis}", int32, (0, extent - 1)) for axis, extent in enumerate(fragment.shape))
    with builder.inside(Parallel(indices, fragment.shape)):
        yield indices


def _matrices(name: str, dtype: DType, shape: tuple[int, ...], warps: int, *registers: Digit) -> Buffer:
    """A fragment [warp, row, ..., column] that is spread over a warp as ldmatrix and stmatrix spread it."""
    threads = Digit(len(shape) - 1, 4 // dtype.bytes, 4), Digit(1, 1, 8), Digit(0, 1, warps)
    return Buffer(name, Scope.FRAGMENT, dtype, shape, layout=Layout(shape, threads, registers))


def _corner(rows: int, patch: Expr) -> tuple[Expr, Expr]:
    down = rows // _ROWS
    return patch % down * _ROWS, patch // down * _COLUMNS


def _load(source: Region, patches: range, warps: int) -> Buffer:
    """ldmatrix transposes pairs of columns, so that two of a thread's words hold four rows of two columns."""
    loaded = _matrices("loaded", uint16, (len(patches), _COLUMNS // 2, _ROWS), warps, Digit(2, 1, 2), Digit(2, 8, 4))
    with _over(loaded) as (warp, pair, row):
        top, left = _corner(source.shape[0], patches.start + warp)
        loaded[warp, pair, row] = _regrouped(source, uint16)[top + row, left // 2 + pair]
    return loaded


def _store(loaded: Buffer, target: Region, patches: range, warps: int) -> None:
    shape = len(patches), _COLUMNS // 2, 2, _ROWS // 4
    parted = _matrices("parted", uint32, shape, warps, Digit(2, 1, 2), Digit(3, 4, 2))
    with _over(parted) as (warp, pair, half, word):
        top, left = _corner(target.shape[1], patches.start + warp)
        column = half ^ pair // 4  # so that the eight rows of one matrix fall in different banks
        a, b, c, d = (arith.cast(loaded[warp, pair, row_in_slot(4 * word + slot)], uint32) for slot in range(4))
        selector = arith.cast(0x6420 + 0x1111 * column, uint32)
        parted[warp, pair, half, word] = arith.rebuild("pick_bytes", (a | b << 16, c | d << 16, selector), uint32)
        _regrouped(target, uint32)[left + 2 * pair + column, top // 4 + word] = parted[warp, pair, half, word]

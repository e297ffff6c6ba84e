"""On-chip tiles, variables, and views of memory."""

from dataclasses import replace
from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Gather, Region, Scope
from tilewright._ir.dtypes import as_dtype, int64
from tilewright._ir.expr import Expr, Var, constant
from tilewright._ir.layouts import Layout, SharedLayout, coalesced_layout, matrix_layout
from tilewright._ir.program import shared_tile
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assign, Let
from tilewright.language._checks import axis_of, integer
from tilewright.language._program import TensorType, extents, ptr
from tilewright.language._reads import Variable
from tilewright.language._scopes import UNNAMED, current, current_threads


def _static(shape: Any) -> tuple[int, ...]:
    sizes = extents(shape)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise KernelError(f"the sizes of an on-chip tile must be positive and known at build time, not {sizes}")
    return sizes or (1,)


def _shared(shape: Any, dtype: Any, swizzle: int | None) -> Buffer:
    kind = as_dtype(dtype)
    layout = SharedLayout.widest(_static(shape), kind.bytes)
    if swizzle not in (None, 0, 32, 64, 128) or (swizzle or 0) > layout.swizzle:
        raise KernelError(f"a {kind} tile of shape {layout.shape} cannot have a swizzle of {swizzle} bytes")
    return shared_tile(UNNAMED, kind, layout if swizzle is None else replace(layout, swizzle=swizzle), current().site())


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared", *, swizzle: int | None = None) -> Buffer:
    """An unwritten tile in the block's shared memory, with the widest swizzle that fits, or this one (0 for none)."""
    tile, trace = _shared(shape, dtype, swizzle), current()
    trace.program.tiles.append(tile)
    trace.visible.update(tile.address.free)
    return tile


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment", *, layout: Layout | None = None) -> Buffer:
    """An unwritten tile in the registers of the threads that use it. Without a `layout`, the compiler chooses one."""
    place, sizes = Scope.LOCAL if scope == "local" else Scope.FRAGMENT, _static(shape)
    if layout is not None and (not isinstance(layout, Layout) or layout.shape != sizes):
        raise KernelError(f"this fragment takes a layout of shape {sizes} from T.wgmma_layout or T.row_layout")
    return Buffer(UNNAMED, place, as_dtype(dtype), sizes, layout=layout, site=current().site())


def wgmma_layout(shape: tuple[int, int], run: int = 2) -> Layout:
    """How a warpgroup holds an accumulator or a register operand, with `run` neighbouring columns to a thread."""
    rows, columns = _static(shape)
    if rows % 64 or columns % (4 * integer(run, "a thread's run", 1)):
        raise KernelError(f"a wgmma tile has 64m rows and {4 * run}n columns, not {shape}")
    return matrix_layout(rows, columns, run)


def row_layout(shape: tuple[int, int], row_threads: int, run: int) -> Layout:
    """The role's threads take whole rows in groups of `row_threads`, with `run` neighbouring columns to a thread."""
    run = integer(run, "a thread's run", 1)
    return coalesced_layout(_static(shape), current_threads().count, run, row_threads)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An unwritten array that is private to each thread."""
    return Buffer(UNNAMED, Scope.LOCAL, as_dtype(dtype), _static(shape), site=current().site())


def alloc_var(dtype: Any, *scope_or_init: Any, init: Any = None, scope: str = "local.var") -> Any:
    """A mutable scalar of each thread. Assigning to its name stores into it."""
    values = [value for value in (*scope_or_init, init) if value is not None and not isinstance(value, str)]
    if len(values) > 1:
        raise KernelError("T.alloc_var takes one initial value")
    variable = Variable(UNNAMED, int64 if dtype is ptr else as_dtype(dtype))
    builder.emit(Assign(variable, arith.cast(values[0] if values else 0, variable.dtype), declares=True))
    return variable


def make_tensor(pointer: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Buffer:
    """Views an address as a global tensor. The shape sets its bounds."""

    def fixed(values: Any) -> Any:
        return values and tuple(builder.let(x, "size") if isinstance(x, Expr) else x for x in extents(values))

    current().program.follows_pointers = True
    kind = TensorType.of(fixed(shape if isinstance(shape, tuple | list) else [shape]), fixed(strides), dtype)
    return kind.at(builder.let(arith.cast(pointer, int64), "address"), UNNAMED)


def bounded(tensor: Buffer, axis: int, end: Any) -> Buffer:
    """A view of a global tensor that ends at a run-time index on one axis. TMA clips there too."""
    if not isinstance(tensor, Buffer) or tensor.scope is not Scope.GLOBAL or tensor.bounded_axis is not None:
        raise KernelError("T.bounded takes a whole global tensor, and bounds one axis")
    axis, shape = axis_of(tensor.shape, axis, "tensor"), list(tensor.shape)
    shape[axis] = builder.let(arith.binary("min", arith.binary("max", end, 0), shape[axis]), "end")
    return replace(tensor, shape=tuple(shape), parent=tensor, bounded_axis=axis)


def gather(matrix: Buffer | Region, *rows: Buffer | Region) -> Gather:
    """As a copy's source: the rows of a global matrix that `rows` lists. Those that do not exist read as zero.

    Where several axes number the rows, such as a page and a token in it, each has a list of its own.
    """
    whole, lists = matrix.region, tuple(listed.region for listed in rows)
    from_the_start = all(constant(whole.starts[axis]) == 0 for axis in whole.axes[:-1])
    if whole.buffer.scope is not Scope.GLOBAL or not rows or len(whole.axes) != len(rows) + 1 or not from_the_start:
        raise KernelError("T.gather takes all the rows of a global matrix, and any slice of its columns")
    if any(len(listed.axes) != 1 or not listed.dtype.is_integer or listed.shape != lists[0].shape for listed in lists):
        raise KernelError("T.gather takes one-dimensional lists of integer rows, all of one length")
    return Gather(whole, lists)


def overlay(over: Buffer | Region, shape: Any, dtype: Any, *, swizzle: int | None = None) -> Buffer:
    """A new tile on the bytes of a shared one, from the corner of `over`. What one holds means nothing in the other."""
    place, tile = over.region, _shared(shape, dtype, swizzle)
    old, new = place.buffer.shared_layout, tile.shared_layout
    if old is None or new is None or place.buffer.scope is not Scope.SHARED:
        raise KernelError("T.overlay takes a tile in shared memory")
    offset = old.offset(place.starts, swizzle=False)
    if max(offset.lo, 0) + new.bytes > old.bytes:
        raise KernelError(f"{new.bytes} bytes do not fit in `{place.buffer.name}` from there")
    if (place.buffer.address + offset).multiple % new.alignment:
        raise KernelError(f"this tile must be known to start on a {new.alignment}-byte boundary")
    assert isinstance(tile.address, Var)
    builder.emit(Let(tile.address, place.buffer.address + offset))
    return replace(tile, parent=place.buffer)

"""Buffers, their regions and their elements, as kernels name them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from tilewright._ir import arith, linear
from tilewright._ir.dtypes import DType, int32, int64
from tilewright._ir.expr import Expr, NegativeLiteral, Op, Sum, constant, expand
from tilewright._ir.layouts import Layout, SharedLayout
from tilewright._ir.overloads import overloads
from tilewright._ir.source import KernelError, Site
from tilewright._ir.tracer import active


class Scope(Enum):
    GLOBAL = "global"
    SHARED = "shared"
    CLUSTER = "shared::cluster"  # the shared memory of any block in the cluster
    FRAGMENT = "fragment"
    LOCAL = "local"


class _Indexable:
    """Indexing with integers gives an element, and with slices a region."""

    @property
    def region(self) -> Region:
        raise NotImplementedError

    def __getitem__(self, key: Any) -> Any:
        part = self.region.part(key if isinstance(key, tuple) else (key,))
        return active.tracer.read(part) if isinstance(part, Load) else part

    def __setitem__(self, key: Any, value: Any) -> None:
        overloads.store(self[key], value)

    def __iter__(self) -> Any:
        raise KernelError(f"Python cannot iterate over `{self.region.buffer.name}`; index it in a loop")


@dataclass(eq=False, repr=False)
class Buffer(_Indexable):
    """A global tensor or an on-chip tile. A view has the buffer whose memory it shares as its `parent`."""

    name: str
    scope: Scope
    dtype: DType
    shape: tuple[Any, ...]  # integers; a global tensor's may be expressions
    address: Expr = field(default_factory=lambda: arith.lift(0))
    strides: tuple[Any, ...] = ()
    shared_layout: SharedLayout | None = None
    layout: Layout | None = None
    hinted_layout: Layout | None = None  # a fragment takes this one where nothing demands another
    parent: Buffer | None = None
    bounded_axis: int | None = None  # on this axis the view ends before its parent does
    barrier: Expr | None = None  # stores to this view of another block's tile count their bytes there
    placement: Callable[[Sequence[Expr]], Expr] | None = None  # in place of strides: where each element lies
    safe_value: Expr | None = None  # what a read out of bounds gives, in place of zero
    is_temporary: bool = False  # a tile of the compiler's, which holds nothing between its neighbouring uses
    reduces: str | None = None  # of a reducer, and of a thread's share of one: the operator that combines updates
    site: Site | None = None

    def __repr__(self) -> str:
        return f"{self.scope.value} {self.name}: {self.dtype}{list(self.shape)}"

    @property
    def root(self) -> Buffer:
        return self.parent.root if self.parent else self

    @property
    def data(self) -> Buffer:
        """TVM's name for a buffer's memory, from which another view is made."""
        return self

    @property
    def bytes(self) -> int:
        """Of a tile."""
        return math.prod(self.shape) * self.dtype.bytes

    @property
    def has_contiguous_rows(self) -> bool:
        """Of a global tensor."""
        return not self.placement and constant(arith.lift(self.strides[-1])) == 1

    @property
    def in_memory(self) -> bool:
        return self.scope not in (Scope.FRAGMENT, Scope.LOCAL)

    @property
    def placing(self) -> list[Expr]:
        """What the kernel computed to make this view. Every access depends on it, as on its indices."""
        if self.scope is not Scope.GLOBAL:
            return [] if self.address is self.root.address else [self.address]
        parts = (part for part in (self.address, *self.shape, *self.strides) if isinstance(part, Expr))
        return [part for part in parts if not all(var.describes_argument for var in part.free)]

    @property
    def region(self) -> Region:
        rank = len(self.shape)
        return Region(self, (arith.lift(0),) * rank, self.shape, tuple(range(rank)))

    def locate(self, indices: Sequence[Expr]) -> Expr:
        """The byte address of an element in global or shared memory."""
        if self.shared_layout:
            return self.address + self.shared_layout.offset([arith.cast(index, int32) for index in indices])
        if self.scope is not Scope.GLOBAL:  # another shape or type for a tile's bytes, which keep their swizzle
            assert self.parent
            byte, size = flattened(indices, self.shape) * self.dtype.bytes, self.parent.dtype.bytes
            return self.parent.locate(unflattened(byte // size, self.parent.shape)) + byte % size
        if self.placement:
            return self.address + self.placement(indices) * self.dtype.bytes
        offset = sum(_widened(index) * stride for index, stride in zip(indices, self.strides, strict=True))
        return self.address + offset * self.dtype.bytes

    def contains(self, indices: Sequence[Expr]) -> Expr:
        """Whether a global element exists. On-chip indices are the author's to keep in bounds."""
        if self.scope is not Scope.GLOBAL:
            return arith.lift(True)
        return arith.all_of(_within(index, arith.lift(size)) for index, size in zip(indices, self.shape, strict=True))


def in_pairs(tensor: Buffer) -> Buffer:
    """A global tensor of a 4-bit type, as the bytes that hold it."""
    (*rows, columns), (*steps, last) = tensor.shape, tensor.strides
    if constant(arith.lift(last)) != 1 or any(arith.lift(size).multiple % 2 for size in (columns, *steps)):
        raise KernelError(
            f"the rows of the 4-bit tensor `{tensor.name}` must be contiguous, and known to hold whole bytes; "
            "declare a run-time length with T.dynamic(multiple=2)"
        )
    shape, strides = (*rows, columns // 2), (*(step // 2 for step in steps), 1)
    return replace(tensor, dtype=tensor.dtype.storage, shape=shape, strides=strides)


def flattened(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """An element's place in row-major order."""
    flat = arith.lift(0)
    for index, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index
    return flat


def unflattened(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    inner = []
    for extent in reversed(shape[1:]):
        inner.append(flat % extent)
        flat //= extent
    return flat, *reversed(inner)


def _widened(index: Expr) -> Expr:
    """In 64 bits, term by term, so that constant terms become an instruction's immediate offset."""
    terms, offset = linear.terms_of(index)
    return linear.combine([(arith.cast(atom, int64), factor) for atom, factor in terms], offset, int64)


def _without_overflow(index: Expr) -> Expr:
    """With its sums and products done in 64 bits, for an axis that 32 cannot span."""
    if index.dtype is int32 and isinstance(index, Sum):
        return linear.combine(zip(map(_without_overflow, index.args), index.factors, strict=True), index.offset, int64)
    if index.dtype is int32 and isinstance(index, Op) and index.op == "mul":
        return _without_overflow(index.args[0]) * _without_overflow(index.args[1])
    return arith.cast(index, int64)


def _within(index: Expr, size: Expr) -> Expr:
    if index.lo < 0 and index.dtype is size.dtype is int32 and size.lo >= 0:
        return index.astype("uint32") < size.astype("uint32")  # one comparison for both ends
    return (index >= 0) & (index < size)


class Load(Expr):
    """An element of a buffer: its value, the target of a store, or the corner of a region.

    `point` is the tracer's note of where Python read it.
    """

    def __init__(self, buffer: Buffer, indices: Sequence[Expr], point: Any = None) -> None:
        self.buffer, self.point = buffer, point
        self._describe(buffer.dtype, tuple(indices))
        self.pure = False
        for part in buffer.placing:
            self.free |= part.free
        self.size += 2 * sum(index.size for index in indices)  # bounds checks and swizzles repeat the indices

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Load(self.buffer, args, self.point)

    def __repr__(self) -> str:
        return f"{self.buffer.name}{list(self.args)}"


@dataclass(frozen=True)
class Range:
    min: Expr
    extent: Any


@dataclass(frozen=True, eq=False)
class Region(_Indexable):
    """A box in a buffer. `axes` are the buffer's axes that were sliced, and not fixed by an integer."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[Any, ...]
    axes: tuple[int, ...]

    @property
    def region(self) -> Region:
        return self

    def __iter__(self) -> Iterator[Range]:
        """As TVM describes a region."""
        return map(Range, self.starts, self.extents)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.extents[axis] for axis in self.axes)

    @property
    def long_axes(self) -> list[int]:
        """The axes whose extent is not 1."""
        return [axis for axis, extent in enumerate(self.extents) if not isinstance(extent, int) or extent != 1]

    @property
    def is_whole(self) -> bool:
        """Whether it is known to cover its buffer."""
        sides = zip(self.starts, self.extents, self.buffer.shape, strict=True)
        return all(constant(start) == 0 and constant(arith.lift(extent) - size) == 0 for start, extent, size in sides)

    def element(self, axes: Sequence[int], offsets: Sequence[Any]) -> Load:
        moves = dict(zip(axes, offsets, strict=True))
        return Load(self.buffer, [start + moves.get(axis, 0) for axis, start in enumerate(self.starts)])

    def part(self, key: tuple[Any, ...]) -> Region | Load:
        starts, extents, axes = list(self.starts), list(self.extents), []
        for axis, item in zip(self.axes, self._completed(key), strict=True):
            if isinstance(item, slice):
                if item.step is not None and constant(arith.lift(item.step)) != 1:
                    raise KernelError(f"a slice of `{self.buffer.name}` cannot have a step")
                start = self._position(0 if item.start is None else item.start, axis)
                length = self._position(self.extents[axis] if item.stop is None else item.stop, axis) - start
                extents[axis] = length if (known := constant(length)) is None else known
                axes.append(axis)
            else:
                start, extents[axis] = self._position(item, axis), 1
            starts[axis] += start
            first = item.start if isinstance(item, slice) else item
            if not (isinstance(first, Expr) and start.hi < 0):  # a run-time guard may keep that from running
                self._check(axis, start, extents[axis])
        return Region(self.buffer, tuple(starts), tuple(extents), tuple(axes)) if axes else Load(self.buffer, starts)

    def _completed(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        missing = len(self.axes) - len(key)
        for position, item in enumerate(key):
            if item is Ellipsis and missing >= -1:
                return key[:position] + (slice(None),) * (missing + 1) + key[position + 1 :]
        picks_a_stage = self.buffer.scope is not Scope.GLOBAL and not any(isinstance(item, slice) for item in key)
        if missing < 0 or (missing and not picks_a_stage):
            raise KernelError(f"`{self.buffer.name}` has rank {len(self.axes)} here, but got {len(key)} indices")
        return key + (slice(None),) * missing

    def _position(self, item: Any, axis: int) -> Expr:
        index = active.tracer.computed(arith.lift(item))
        if index.dtype.is_float:
            raise KernelError(f"an index of `{self.buffer.name}` must be an integer, not {index.dtype}")
        if self.buffer.scope is Scope.GLOBAL and arith.lift(self.buffer.shape[axis]).hi > int32.limits[1]:
            index = _without_overflow(expand(index))
        wide = index.dtype.bits == 64 or index.hi > int32.limits[1]
        index = arith.cast(index, int64 if wide and self.buffer.scope is Scope.GLOBAL else int32)
        # A computed index never counts from the end: whether it folds to a constant must not change its meaning.
        from_the_end = isinstance(item, NegativeLiteral) or (not isinstance(item, Expr) and item < 0)
        return index + self.extents[axis] if from_the_end else index

    def _check(self, axis: int, start: Expr, extent: Any) -> None:
        if not isinstance(extent, int):
            return
        if extent < 0:
            raise KernelError(f"a slice of `{self.buffer.name}` ends before it starts")
        size = self.extents[axis]
        on_chip = self.buffer.scope is not Scope.GLOBAL and isinstance(size, int)
        if on_chip and (start.hi < 0 or max(start.lo, 0) + extent > size):
            raise KernelError(f"{extent} elements from {start!r} do not fit axis {axis} of {self.buffer!r}")


@dataclass(frozen=True, eq=False)
class Gather:
    """Rows of a global tensor, named by one list for each axis but the last. A row out of bounds reads as zero."""

    matrix: Region
    rows: tuple[Region, ...]

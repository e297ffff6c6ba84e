"""Layouts: which thread holds which element of a fragment, and where an element lies in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright._ir import arith
from tilewright._ir.expr import Expr
from tilewright._ir.integers import cdiv

MOST_REPLICATED = 64  # elements of a fragment that every thread may hold in full


class Digit(NamedTuple):
    """One mixed-radix digit of a thread or register number. Each step of it moves `stride` along `axis`.

    A thread digit with no axis moves nowhere: those threads hold copies of the same elements.
    """

    axis: int | None
    stride: int
    extent: int


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    result: list[Digit] = []
    for digit in digits:
        last = result[-1] if result else None
        if last and last.axis == digit.axis and digit.stride == last.stride * last.extent:
            result[-1] = last._replace(extent=last.extent * digit.extent)
        elif digit.extent > 1:
            result.append(digit)
    return tuple(result)


def weighted(digits: Iterable[Digit]) -> Iterator[tuple[Digit, int]]:
    """Each digit with its place value, least significant first."""
    weight = 1
    for digit in digits:
        yield digit, weight
        weight *= digit.extent


@dataclass(frozen=True)
class Layout:
    """Maps (thread, register) to an element of `shape`, or to none where the digits overhang it."""

    shape: tuple[int, ...]
    thread_digits: tuple[Digit, ...]
    register_digits: tuple[Digit, ...]
    origin: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "thread_digits", _merged(self.thread_digits))
        object.__setattr__(self, "register_digits", _merged(self.register_digits))
        object.__setattr__(self, "origin", self.origin or (0,) * len(self.shape))

    @property
    def threads(self) -> int:
        return math.prod(digit.extent for digit in self.thread_digits)

    @property
    def registers(self) -> int:
        return math.prod(digit.extent for digit in self.register_digits)

    @property
    def copies(self) -> int:
        """How many threads hold each element."""
        return math.prod(digit.extent for digit in self.thread_digits if digit.axis is None)

    def coordinates(self, thread: Any, register: Any) -> list[Any]:
        """The element that a register holds. Works on integers, arrays and expressions."""
        result: list[Any] = [register * 0 + start for start in self.origin]
        for number, digits in (thread, self.thread_digits), (register, self.register_digits):
            for digit, weight in weighted(digits):
                if digit.axis is not None:
                    result[digit.axis] = result[digit.axis] + number // weight % digit.extent * digit.stride
        return result

    def holds(self, coordinates: Sequence[Expr]) -> Expr:
        return arith.all_of((at >= 0) & (at < extent) for at, extent in zip(coordinates, self.shape, strict=True))

    def register_of(self, coordinates: Sequence[Any]) -> Any:
        """The register in which an element's holders keep it."""
        register = coordinates[0] * 0
        for digit, weight in weighted(self.register_digits):
            assert digit.axis is not None
            position = coordinates[digit.axis] - self.origin[digit.axis]
            register = register + position // digit.stride % digit.extent * weight
        return register

    def is_first_copy(self, thread: Expr) -> Expr:
        """True in one holder of each element."""
        return arith.all_of(thread // w % d.extent == 0 for d, w in weighted(self.thread_digits) if d.axis is None)

    def rearranged(self, axes: Sequence[int | None]) -> Layout:
        """The layout whose axis i is our axis `axes[i]`, or has extent 1 for None. Axes left out are projected away."""
        new = {old: index for index, old in enumerate(axes) if old is not None}

        def moved(digit: Digit) -> Digit:
            return digit._replace(axis=new[digit.axis]) if digit.axis in new else Digit(None, 0, digit.extent)

        return Layout(
            tuple(1 if axis is None else self.shape[axis] for axis in axes),
            tuple(map(moved, self.thread_digits)),
            tuple(moved(digit) for digit in self.register_digits if digit.axis in new),
            tuple(0 if axis is None else self.origin[axis] for axis in axes),
        )

    def copied(self, times: int) -> Layout:
        """The same elements again in further threads."""
        return Layout(self.shape, (*self.thread_digits, Digit(None, 0, times)), self.register_digits, self.origin)

    def sliced(self, axis: int, start: int, extent: int) -> Layout:
        """The layout of a part of one axis, whose elements stay with their threads."""
        registers, origin = list(self.register_digits), list(self.origin)
        origin[axis] -= start
        top = max((d for d in self.thread_digits + self.register_digits if d.axis == axis), default=None)
        if top in registers and top and origin[axis] <= 0 and origin[axis] % top.stride == 0:
            registers[registers.index(top)] = top._replace(extent=cdiv(extent, top.stride))
            origin[axis] = 0
        shape = (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        return Layout(shape, self.thread_digits, tuple(registers), tuple(origin))


def matrix_layout(rows: int, columns: int, run: int = 2, row_groups: int = 1, column_groups: int = 1) -> Layout:
    """A `wgmma` accumulator (`run` 2) or A operand (`run` elements to a word), split among warpgroups."""
    own_rows, own_columns = rows // row_groups, columns // column_groups
    threads = Digit(1, run, 4), Digit(0, 1, 8), Digit(0, 16, 4)
    groups = Digit(0, own_rows, row_groups), Digit(1, own_columns, column_groups)
    registers = Digit(1, 1, run), Digit(0, 8, 2), Digit(1, 4 * run, own_columns // (4 * run))
    return Layout((rows, columns), threads + groups, (*registers, Digit(0, 64, own_rows // 64)))


def row_in_slot(slot: Any) -> Any:
    """The order in which `T.transpose_bytes` lists rows.

    Of 16 columns, a thread holds 2t, 2t + 1, 2t + 8 and 2t + 9 of an accumulator, but 4t to 4t + 3 of an 8-bit
    operand. A GEMM may sum in any order, and in this one an accumulator becomes an operand within each thread.
    """
    return slot // 16 * 16 + slot % 16 // 4 * 2 + slot % 4 // 2 * 8 + slot % 2


def replicated_layout(shape: tuple[int, ...], threads: int) -> Layout:
    """Every thread holds every element."""
    registers = tuple(Digit(axis, 1, shape[axis]) for axis in reversed(range(len(shape))))
    return Layout(shape, (Digit(None, 0, threads),), registers)


def _splits(threads: int, axes: int) -> Iterator[tuple[int, ...]]:
    if axes == 0:
        yield ()
        return
    for count in range(threads, 0, -1):
        if threads % count == 0:
            yield from ((*rest, count) for rest in _splits(threads // count, axes - 1))


def coalesced_layout(shape: tuple[int, ...], threads: int, run: int, row_threads: int = 1024) -> Layout:
    """Runs of up to `run` neighbours to a thread, with as few registers as the extents allow.

    Among equals it takes the most threads along the last axis, up to `row_threads`.
    """
    while run > 1 and (shape[-1] % run or math.prod(shape) < threads * run):
        run //= 2
    runs = [1] * (len(shape) - 1) + [run]

    def repeats(split: tuple[int, ...]) -> list[int]:
        return [cdiv(extent, count * size) for extent, count, size in zip(shape, split, runs, strict=True)]

    def cost(split: tuple[int, ...]) -> tuple[int, bool, bool]:
        idle = any(count * size >= 2 * extent for extent, count, size in zip(shape, split, runs, strict=True))
        return math.prod(repeats(split)), idle, split[-1] > row_threads

    split = min(_splits(threads, len(shape)), key=cost)
    inward = list(reversed(range(len(shape))))
    return Layout(
        shape,
        (*(Digit(axis, runs[axis], split[axis]) for axis in inward), Digit(None, 0, threads // math.prod(split))),
        (Digit(inward[0], 1, run), *(Digit(axis, runs[axis] * split[axis], repeats(split)[axis]) for axis in inward)),
    )


def swizzled(address: Any, width: int) -> Any:
    """The hardware's swizzle of a shared address, for rows of `width` bytes. It permutes 16-byte chunks."""
    return address ^ (address >> 3 & width - 16) if width else address


@dataclass(frozen=True)
class SharedLayout:
    """Row-major if `swizzle` is 0. Otherwise each matrix is a row of panels, `swizzle` bytes wide and swizzled."""

    shape: tuple[int, ...]
    itemsize: int
    swizzle: int

    @staticmethod
    def widest(shape: tuple[int, ...], itemsize: int) -> SharedLayout:
        """The widest swizzle that the shape allows, which is free of bank conflicts and fit for TMA and `wgmma`."""
        matrix = len(shape) >= 2 and shape[-2] % 8 == 0
        fits = [width for width in (128, 64, 32) if matrix and shape[-1] * itemsize % width == 0]
        return SharedLayout(shape, itemsize, fits[0] if fits else 0)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def alignment(self) -> int:
        return 8 * self.swizzle or (128 if self.bytes >= 128 else 16)

    @property
    def panel_columns(self) -> int:
        return self.swizzle // self.itemsize or self.shape[-1]

    @property
    def panel_bytes(self) -> int:
        return self.shape[-2] * self.swizzle

    def offset(self, indices: Sequence[Expr], swizzle: bool = True) -> Expr:
        """An element's byte offset. TMA and `wgmma` swizzle by themselves, and take it with `swizzle=False`."""
        outer = len(indices) - 2 if self.swizzle else len(indices)
        flat = arith.lift(0)
        for index, extent in zip(indices[:outer], self.shape, strict=False):
            flat = flat * extent + index
        flat *= math.prod(self.shape[outer:]) * self.itemsize
        if not self.swizzle:
            return flat
        row, byte = indices[-2], indices[-1] * self.itemsize
        chunk = byte % self.swizzle // 16
        if swizzle:
            chunk ^= row // (128 // self.swizzle) % (self.swizzle // 16)
        return flat + byte // self.swizzle * self.panel_bytes + row * self.swizzle + chunk * 16 + byte % 16

"""Chooses the widest instruction that moves a loop's elements between memory and registers."""

from dataclasses import dataclass
from typing import Literal

from tilewright._ir import arith
from tilewright._ir.buffers import Load, Scope
from tilewright._ir.expr import Expr, Var, expand, substitute
from tilewright._ir.instructions.base import Instruction
from tilewright._ir.instructions.memory import LoadMatrices, LoadWords, StoreMatrices, StoreWords
from tilewright._ir.layouts import Digit, Layout
from tilewright._ir.statements import Parallel


@dataclass(frozen=True)
class CopyAtom:
    """One instruction moves `words` consecutive registers of a thread, `packing` elements to the word."""

    kind: Literal["vector", "matrices", "transposed"]
    words: int
    packing: int

    @property
    def elements(self) -> int:
        return self.words * self.packing

    def instruction(self, space: Scope, stores: bool) -> Instruction:
        if self.kind == "vector":
            return (StoreWords if stores else LoadWords)(space, self.words)
        return (StoreMatrices if stores else LoadMatrices)(self.words, self.kind == "transposed")

    def coordinates(self, layout: Layout, thread: Expr, register: Expr) -> list[Expr]:
        """The element whose address this thread supplies, for the instruction that starts at `register`."""
        if self.kind == "vector":
            return layout.coordinates(thread, register)
        register += thread // 8 % self.words * self.packing
        if self.kind == "matrices":
            return layout.coordinates(thread // 32 * 32 + thread % 8 * 4, register)
        return layout.coordinates(thread // 32 * 32 + thread % 8 // 2, register + thread % 2)


def is_contiguous(element: Load, var: Var, count: int) -> bool:
    """Whether each aligned run of `count` values of `var` names consecutive, aligned bytes, all in or all out."""
    buffer, size = element.buffer, count * element.dtype.bytes
    run, step = Var("run", var.dtype, (0, var.hi // count)), Var("step", var.dtype, (0, count - 1))
    indices = [substitute(expand(index), {var: run * count + step}) for index in element.args]
    moving = [axis for axis, index in enumerate(indices) if step in index.free]
    if buffer.placement or len(moving) != 1:
        return False
    if step in (rest := indices[moving[0]] - step).free or rest.multiple % count:
        return False
    if arith.lift(buffer.shape[moving[0]]).multiple % count:
        return False
    if buffer.shared_layout:
        return moving[0] == len(indices) - 1 and buffer.address.multiple % size == 0
    if expand(arith.lift(buffer.strides[moving[0]])) is not arith.cast(1, arith.lift(buffer.strides[moving[0]]).dtype):
        return False
    first = [substitute(index, {step: arith.lift(0)}) for index in indices]
    return expand(buffer.locate(first)).multiple % size == 0


def _aligned_runs(layout: Layout, axis: int, count: int) -> bool:
    """Whether the digits on an axis either stay within runs of `count` or step over whole ones."""
    digits = [digit for digit in layout.thread_digits + layout.register_digits if digit.axis == axis]
    tidy = all(
        d.stride % count == 0 or count % (d.stride * d.extent) == 0 or d.stride * d.extent % count == 0 for d in digits
    )
    return tidy and layout.origin[axis] % count == 0 and layout.shape[axis] % count == 0


def vector_atom(loop: Parallel, *elements: Load) -> CopyAtom | None:
    layout, size = loop.layout, elements[0].dtype.bytes
    assert layout
    if size > 4:
        return None
    axis, stride, run = layout.register_digits[0] if layout.register_digits else Digit(0, 0, 1)
    assert axis is not None
    for words in 4, 2, 1:
        count = 4 * words // size
        fits = stride == 1 and run % count == 0 and _aligned_runs(layout, axis, count)
        if count == 1 or (fits and all(is_contiguous(element, loop.vars[axis], count) for element in elements)):
            return CopyAtom("vector", words, 4 // size)
    return None


def _matrix_atom(loop: Parallel, element: Load, stores: bool) -> CopyAtom | None:
    layout, threads, packing = loop.layout, loop.threads, 4 // element.dtype.bytes
    assert layout
    if element.buffer.scope is not Scope.SHARED or not packing or not threads.runs_as_whole(32):
        return None
    if len(layout.thread_digits) < 2 or not layout.register_digits or (stores and layout.copies > 1):
        return None
    across, down = layout.thread_digits[:2]
    if across.axis is None or down.axis is None or across[1:] != (packing, 4) or down[1:] != (1, 8):
        return None
    if packing > 1 and layout.register_digits[0] != Digit(across.axis, 1, packing):
        return None
    register = Var("register", threads.rank.dtype, (0, layout.registers - 1))
    if not layout.holds(layout.coordinates(threads.rank, register)).lo:
        return None
    words = next(count for count in (4, 2, 1) if layout.registers // packing % count == 0)
    if _aligned_runs(layout, across.axis, 4 * packing) and is_contiguous(element, loop.vars[across.axis], 4 * packing):
        return CopyAtom("matrices", words, packing)
    if packing == 2 and _aligned_runs(layout, down.axis, 8) and is_contiguous(element, loop.vars[down.axis], 8):
        return CopyAtom("transposed", words, packing)
    return None


def choose_atom(loop: Parallel, element: Load, stores: bool, indices_in_registers: bool) -> CopyAtom | None:
    """None where single elements are the best that can be done."""
    # A matrix instruction takes addresses from other lanes than those that hold the elements.
    matrices = None if indices_in_registers else _matrix_atom(loop, element, stores)
    atom = matrices or vector_atom(loop, element)
    return atom if atom and atom.elements > 1 else None

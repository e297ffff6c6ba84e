"""Atomic operations on elements and on regions."""

from typing import Any

from tilewright._compiler.normalize.copies import paired_extents
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Region, Scope
from tilewright._ir.expr import Expr, Var
from tilewright._ir.instructions.memory import ATOMIC_TYPES, AcquireLoad, Atomic
from tilewright._ir.instructions.vector_add import VectorAdd
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assign, Call
from tilewright.language._hints import ignore
from tilewright.language._loops import every_index
from tilewright.language._regions import matched, region, regions
from tilewright.language._scopes import current

_ORDERS = "relaxed", "acquire", "release", "acq_rel"


def _on_element(element: Load, instruction: Atomic | AcquireLoad, *args: Expr) -> Expr:
    """An element out of bounds is left alone, and reads as zero."""
    buffer, old = element.buffer, Var("old", element.dtype)
    call = Call(instruction, (buffer.locate(element.args), *args), (old,), (buffer,))
    result = builder.variable(arith.cast(0, element.dtype), "old")
    with builder.when(buffer.contains(element.args)):
        builder.emit(call)
        builder.emit(Assign(result, old))
    return builder.let(result, "old")


def _atomic(op: str, element: Any, value: Any, order: Any) -> Expr:
    if not isinstance(element, Load) or not element.buffer.in_memory:
        raise KernelError("an atomic operation takes an element of a global tensor or a shared tile")
    if element.dtype not in ATOMIC_TYPES[op]:
        raise KernelError(f"there is no atomic {op} on {element.dtype}")
    order = {"consume": "acquire", "seq_cst": "acq_rel"}.get(order, order)
    if order not in (None, *_ORDERS):
        raise KernelError(f"a memory order is one of {', '.join(_ORDERS)}, not {order!r}")
    instruction = Atomic(op, element.buffer.scope, element.dtype, order or "relaxed")
    old = _on_element(element, instruction, arith.cast(value, element.dtype))
    current().atomic_results.update(dict.fromkeys(old.free, current().site()))
    return old


def _elementwise(op: str, dst: Any, value: Any, order: str | None, return_prev: bool, hints: dict[str, Any]) -> Any:
    ignore(hints)
    if not isinstance(dst, Buffer | Region) and not isinstance(value, Buffer | Region):
        old = _atomic(op, dst, value, order)
        return old if return_prev else None
    if return_prev:
        raise KernelError("`return_prev` works on one element, and not on a region")
    scalar = not isinstance(value, Buffer | Region | Load)
    if scalar:
        value = builder.let(value, "operand") if isinstance(value, Expr) else value
    source, target = (region(dst), region(dst)) if scalar else matched(*regions(value, dst), fills_target=False)
    with every_index(paired_extents(source, target) or [1], is_one_operation=True) as at:
        elements = [side.element(side.long_axes, at[: len(side.long_axes)]) for side in (source, target)]
        _atomic(op, elements[1], value if scalar else elements[0], order)
    return None


def atomic_add(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, **hints: Any) -> Any:
    """On one element, or elementwise on regions. With `return_prev`, an element's old value."""
    return _elementwise("add", dst, value, memory_order, return_prev, hints)


def atomic_max(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, **hints: Any) -> Any:
    return _elementwise("max", dst, value, memory_order, return_prev, hints)


def atomic_min(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, **hints: Any) -> Any:
    return _elementwise("min", dst, value, memory_order, return_prev, hints)


def atomic_exchange(dst: Any, value: Any, memory_order: str | None = None) -> Expr:
    return _atomic("exch", dst, value, memory_order)


def atomic_load(src: Any) -> Expr:
    """Reads a 32-bit global element, and acquires what its writer released."""
    if not isinstance(src, Load) or src.buffer.scope is not Scope.GLOBAL or src.dtype.bits != 32:
        raise KernelError("T.atomic_load takes a 32-bit element of a global tensor")
    return _on_element(src, AcquireLoad(src.dtype))


def atomic_add_vector(first: Any, *values: Any) -> None:
    """Adds four values to a global float32 element and the three behind it. It must start an aligned 16 bytes."""
    if not isinstance(first, Load) or first.buffer.scope is not Scope.GLOBAL or first.dtype != "float32":
        raise KernelError("T.atomic_add_vector takes an element of a global float32 tensor")
    tensor = first.buffer
    if len(values) != 4 or not tensor.has_contiguous_rows or arith.lift(tensor.shape[-1]).multiple % 4:
        raise KernelError(f"T.atomic_add_vector takes four values, and rows of `{tensor.name}` that are whole vectors")
    operands = tensor.locate(first.args), *(arith.cast(value, first.dtype) for value in values)
    with builder.when(tensor.contains(first.args)):
        builder.emit(Call(VectorAdd(), operands, (), (tensor,)))

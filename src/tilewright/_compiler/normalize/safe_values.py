"""TMA and `cp.async` fill what is out of bounds with zeros, whatever the tensor's safe value."""

from tilewright._ir import builder
from tilewright._ir.buffers import Gather
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Assert, Copy, TmaCopy


def guard_zero_filling(program: Program) -> None:
    """Such a copy from a tensor with a safe value stops the kernel if it leaves the bounds."""
    program.body = builder.expanded(program.body, Copy | TmaCopy, _guard)


def _guard(copy: Copy | TmaCopy) -> None:
    source = copy.source.matrix if isinstance(copy.source, Gather) else copy.source
    fills_zeros = copy.asynchronous if isinstance(copy, Copy) else copy.barrier is not None
    if fills_zeros and (tensor := source.buffer).safe_value is not None:
        message = f"out of bounds, this copy would read zeros and not the safe value of `{tensor.name}`; use T.copy"
        if source is not copy.source:
            raise KernelError(message)
        last = [start + extent - 1 for start, extent in zip(source.starts, source.extents, strict=True)]
        builder.emit(Assert(tensor.contains(source.starts) & tensor.contains(last), message))
    builder.emit(copy)

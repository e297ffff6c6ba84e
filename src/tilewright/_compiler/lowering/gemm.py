"""Lowers a GEMM to `wgmma` steps and their matrix descriptors, or to `mma.sync` steps."""

from typing import Any

from tilewright._compiler.lowering.scalars import Scalars
from tilewright._compiler.mma.descriptors import matrix_descriptor
from tilewright._compiler.mma.wgmma import gemm_shape, instruction_width, warpgroup_split
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.dtypes import int64
from tilewright._ir.expr import Expr, constant
from tilewright._ir.instructions.mma import Mma
from tilewright._ir.instructions.wgmma import (
    STEP_BYTES,
    Descriptor,
    Pin,
    WgmmaCommit,
    WgmmaFence,
    WgmmaMmaAsync,
    WgmmaWait,
)
from tilewright._ir.source import KernelError
from tilewright._ir.statements import WARPGROUP, For, MmaSync, Run, WaitWgmma, Wgmma


def _pin(buffer: Buffer, scalars: Scalars) -> None:
    registers = scalars.resources.registers(buffer)
    builder.call(Pin(), Run(registers, arith.lift(0), registers.words))


def lower_wait(wait: WaitWgmma, scalars: Scalars) -> None:
    builder.call(WgmmaWait(wait.pending))
    for buffer in wait.finished:
        _pin(buffer, scalars)


def lower_mma_sync(gemm: MmaSync, scalars: Scalars) -> None:
    a, b, c = map(scalars.resources.registers, (gemm.a, gemm.b, gemm.c))
    columns = b.words // 2
    rows = c.count // (4 * columns)
    with builder.each(rows * columns) as tile:
        left = tile // columns * (a.words // rows) + scalars.value(gemm.column) * a.dtype.bytes // STEP_BYTES * 4
        builder.call(Mma(a.dtype, b.dtype), Run(c, tile * 4, 4), Run(a, left, 4), Run(b, tile % columns * 2, 2))


def _run(region: Region, scalars: Scalars, row: int, column: int | Expr, words: int, columns_multiple: int) -> Run:
    registers, layout = scalars.resources.registers(region.buffer), scalars.resources.layouts[region.buffer]
    starts = [constant(start) for start in region.starts]
    if starts[0] is None or starts[1] is None or starts[0] % 64 or starts[1] % columns_multiple:
        raise KernelError(
            f"a slice of `{region.buffer.name}` must start at a constant multiple of (64, {columns_multiple})"
        )
    register = layout.register_of([arith.lift(starts[0] + row), arith.lift(starts[1] + column)])
    return Run(registers, register // registers.packing, words)


def lower_wgmma(gemm: Wgmma, scalars: Scalars) -> None:
    a, b, c = gemm.a, gemm.b, gemm.c
    (m, n, k), (down, across), width = gemm_shape(gemm), warpgroup_split(gemm), instruction_width(gemm)
    if (down > 1 and m != c.buffer.shape[0]) or (across > 1 and n != c.buffer.shape[1]):
        raise KernelError(f"`{c.buffer.name}` is divided among warpgroups, so a GEMM cannot fill a slice of it")
    group, depth = (WARPGROUP - gemm.threads.first // 128) % (down * across), STEP_BYTES // a.dtype.bytes
    in_registers = a.buffer.scope is Scope.FRAGMENT
    accumulate = builder.let(scalars.value(gemm.accumulate), "accumulate")
    for buffer in (c.buffer, a.buffer) if in_registers else (c.buffer,):
        _pin(buffer, scalars)
    builder.call(WgmmaFence())
    steps = For.counting("step", k // depth, unroll=True)
    step = steps.var

    def in_shared(region: Region, k_major: bool, first: Expr, offset: int, extent: int) -> tuple[Descriptor, Any, Expr]:
        """An operand's descriptor, the word of this warpgroup's first instruction, and the advance to this one."""
        descriptor, word = matrix_descriptor(region, k_major, first + offset, extent, step * depth)
        _, start = matrix_descriptor(region, k_major, first, extent, arith.lift(0))
        return descriptor, scalars.value(start), scalars.value(arith.cast(word - start, int64))

    with builder.inside(steps):
        for row in range(0, m // down, 64):
            a_descriptor, a_operand, a_advance = (
                (None, _run(a, scalars, row, step * depth, 4, depth), arith.cast(0, int64))
                if in_registers
                else in_shared(a, not gemm.transpose_a, group % down * (m // down), row, 64)
            )
            for column in range(0, n // across, width):
                first = group // down * (n // across)
                b_descriptor, b_word, b_advance = in_shared(b, gemm.transpose_b, first, column, width)
                builder.call(
                    WgmmaMmaAsync(width, a.dtype, b.dtype, a_descriptor, b_descriptor),
                    _run(c, scalars, row, column, width // 2, 8),
                    a_operand,
                    b_word,
                    accumulate | (step > 0),
                    a_advance,
                    b_advance,
                )
    builder.call(WgmmaCommit())

"""The descriptors through which `wgmma` reads shared memory."""

import math

from tilewright._compiler.mma.wgmma import gemm_shape, instruction_width, warpgroup_split
from tilewright._ir.buffers import Region, Scope
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Expr, Var, constant
from tilewright._ir.instructions.wgmma import STEP_BYTES, Descriptor
from tilewright._ir.source import KernelError
from tilewright._ir.statements import WARPGROUP, Wgmma


def matrix_descriptor(region: Region, k_major: bool, outer: Expr, extent: int, depth: Expr) -> tuple[Descriptor, Expr]:
    """For the `extent` rows (of m or n) from `outer`, and the step from `depth`."""
    buffer, layout = region.buffer, region.buffer.shared_layout
    if not layout or not layout.swizzle:
        raise KernelError(
            f"wgmma cannot read `{buffer.name}`: it needs rows of 32n bytes, in groups of 8, and a swizzle"
        )
    *stage, row, column = region.starts
    row, column = (row + outer, column + depth) if k_major else (row + depth, column + outer)
    column_bytes, first = column.multiple * layout.itemsize, constant(column % layout.panel_columns)
    last = layout.panel_columns - math.gcd(column.multiple, layout.panel_columns) if first is None else first
    in_one_panel = last + extent <= layout.panel_columns and column_bytes % 16 == 0
    if row.multiple % 8 or (
        column_bytes % (STEP_BYTES if k_major else layout.swizzle) and (k_major or not in_one_panel)
    ):
        columns = (STEP_BYTES if k_major else layout.swizzle) // layout.itemsize
        raise KernelError(f"an operand in `{buffer.name}` must start at a multiple of 8 rows and of {columns} columns")
    repeats = k_major and region.shape[-2] < extent
    offset = layout.offset([*stage, row, column], swizzle=False)
    word = (buffer.address & 0x3FFFF) // 16 + offset // 16 + ((1 if k_major else layout.panel_bytes // 16) << 16)
    return Descriptor(layout.swizzle, 0 if repeats else 8 * layout.swizzle, k_major), word


def check_operands(gemm: Wgmma) -> None:
    """Raises unless descriptors can name the operands that lie in shared memory."""
    (m, n, k), (down, across), width = gemm_shape(gemm), warpgroup_split(gemm), instruction_width(gemm)
    depth = Var("step", int32, (0, k)) * (STEP_BYTES // gemm.a.dtype.bytes)
    if gemm.a.buffer.scope is Scope.SHARED:
        matrix_descriptor(gemm.a, not gemm.transpose_a, Var("row", int32, (0, m)) * 64, 64, depth)
    for column in range(0, n // across, width):
        outer = WARPGROUP % (down * across) // down * (n // across) + column
        matrix_descriptor(gemm.b, gemm.transpose_b, outer, width, depth)

"""Turns each `T.gemm` into `wgmma` where that fits, else into `mma.sync` steps, else into multiply-adds."""

from dataclasses import replace

from tilewright._compiler.mma.descriptors import check_operands
from tilewright._compiler.mma.registers import RESERVED, registers_at_entry
from tilewright._compiler.mma.warp_tiling import Tiling
from tilewright._compiler.mma.wgmma import gemm_shape, operand_layouts, warpgroup_split
from tilewright._compiler.normalize.copies import parallel_loop
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.dtypes import DType, float64, int32, int64
from tilewright._ir.expr import Expr
from tilewright._ir.instructions.wgmma import OPERAND_TYPES, STEP_BYTES
from tilewright._ir.integers import cdiv
from tilewright._ir.layouts import Layout, SharedLayout
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Copy, Fill, For, Gemm, MmaSync, WaitWgmma, Wgmma, walk


def select_mma(program: Program, use_wgmma: bool) -> None:
    selector = _Selector(program, use_wgmma)
    program.body = builder.expanded(program.body, Gemm, selector.prepare)
    gemms = [stmt for stmt in walk(program.body) if isinstance(stmt, Gemm)]
    for gemm in sorted(gemms, key=lambda gemm: not selector.fits_wgmma(gemm)):
        selector.place_accumulator(gemm)
    program.body = builder.expanded(program.body, Gemm, selector.expand)


def _as_wgmma(gemm: Gemm) -> Wgmma:
    operands = gemm.a, gemm.b, gemm.c, gemm.transpose_a, gemm.transpose_b, gemm.accumulate
    return Wgmma(*operands, site=gemm.site, threads=gemm.threads)


def _is_whole_fragment(region: Region) -> bool:
    buffer = region.buffer
    whole = len(buffer.shape) == 2 and region.shape == buffer.shape
    return whole and buffer.scope is Scope.FRAGMENT and buffer.parent is None


def _operand_types(a: DType, b: DType) -> tuple[DType, DType]:
    if a.is_float != b.is_float:
        raise KernelError(f"T.gemm cannot multiply {a} by {b}; convert one of them first")
    if a is b or (a.bits == b.bits == 8 and a in OPERAND_TYPES and b in OPERAND_TYPES):
        return a, b
    common = arith.common_type(a, b) if a.is_float else arith.accumulator_type(a, b)
    return common, common


def _accumulator_type(operand: DType, result: DType) -> DType:
    """That of the tensor cores where they apply. Multiply-adds are as wide as their operands or their result."""
    if operand in OPERAND_TYPES:
        return OPERAND_TYPES[operand].accumulator
    return float64 if operand.is_float else int64 if 64 in (operand.bits, result.bits) else int32


def _holds(wide: DType, narrow: DType) -> bool:
    return wide.is_float == narrow.is_float and wide.bits >= narrow.bits


def _entry(region: Region, transposed: bool, row: Expr, column: Expr) -> Expr:
    return region.element(region.axes[-2:], (column, row) if transposed else (row, column))


def _matrix(region: Region) -> Region:
    """Without the axes of extent 1 that a slice has kept."""
    spare = [axis for axis in region.axes if axis not in region.long_axes][: max(len(region.axes) - 2, 0)]
    region = replace(region, axes=tuple(axis for axis in region.axes if axis not in spare))
    if len(region.axes) != 2 or not all(isinstance(extent, int) for extent in region.shape):
        raise KernelError(f"T.gemm needs a matrix of known extents, not {list(region.shape)} of `{region.buffer.name}`")
    return region


class _Selector:
    def __init__(self, program: Program, use_wgmma: bool) -> None:
        self.program, self.use_wgmma = program, use_wgmma
        self.tilings: dict[Buffer, Tiling] = {}
        self.layouts: dict[Buffer, Layout] = {}
        for stmt in walk(program.body):
            if isinstance(stmt, Wgmma):
                with builder.standing_for(stmt):
                    self.layouts.update(operand_layouts(stmt))
                    self.tilings[stmt.c.buffer] = self.wgmma_tiling(stmt)

    @staticmethod
    def wgmma_tiling(wgmma: Wgmma) -> Tiling:
        return Tiling(wgmma.c.buffer.shape[0], wgmma.c.buffer.shape[1], 4, *warpgroup_split(wgmma))

    def in_shared(self, region: Region, dtype: DType, gemm: Gemm) -> Region:
        rank = len(region.buffer.shape)
        if region.buffer.scope is Scope.SHARED and region.dtype is dtype and region.axes == (rank - 2, rank - 1):
            return region
        layout = SharedLayout.widest(region.shape, dtype.bytes)
        staged = self.program.scratch(f"{region.buffer.name}_staged", dtype, layout, gemm).region
        builder.emit(Copy(region, staged))
        return staged

    def prepare(self, gemm: Gemm) -> None:
        """Leaves B in shared memory, A there or in a whole fragment, and C in a whole fragment of the right type."""
        if gemm.threads.divergent:
            raise KernelError("T.gemm needs all its threads, but here a condition differs among them")
        a, b, c = map(_matrix, (gemm.a, gemm.b, gemm.c))
        a_type, b_type = _operand_types(a.dtype, b.dtype)
        if not _is_whole_fragment(a) or gemm.transpose_a or a.dtype is not a_type or a.buffer is c.buffer:
            a = self.in_shared(a, a_type, gemm)
        b = self.in_shared(b, b_type, gemm)
        kind = _accumulator_type(a_type, c.dtype)
        if _is_whole_fragment(c) and c.dtype is kind:
            gemm_shape(_as_wgmma(builder.emit(replace(gemm, a=a, b=b, c=c))), may_repeat=False)
            return
        acc = Buffer(f"{c.buffer.name}_sums", Scope.FRAGMENT, kind, c.shape).region
        passes_through = _holds(kind, c.dtype)  # or else C's old values would lose digits on the way
        accumulate = gemm.accumulate if passes_through else arith.lift(False)
        with builder.when(accumulate):
            builder.emit(Copy(c, acc))
        gemm_shape(_as_wgmma(builder.emit(replace(gemm, a=a, b=b, c=acc, accumulate=accumulate))), False)
        if passes_through:
            builder.emit(Copy(acc, c))
            return
        with builder.inside(parallel_loop(c.shape)) as loop:
            old = arith.select(gemm.accumulate, c[loop.vars], 0)
            c[loop.vars] = old.astype(arith.accumulator_type(kind, c.dtype)) + acc[loop.vars]

    def fits_wgmma(self, gemm: Gemm) -> bool:
        if not self.use_wgmma or gemm.c.shape[0] % 64:
            return False
        wgmma = _as_wgmma(gemm)
        try:
            held = sum(layout.registers * buffer.dtype.bits // 32 for buffer, layout in operand_layouts(wgmma))
            check_operands(wgmma)
        except KernelError:
            return False
        sets_budgets = self.program.is_scheduled
        return held + RESERVED <= (240 if sets_budgets else registers_at_entry(self.program.threads, 1))

    def place_accumulator(self, gemm: Gemm) -> None:
        c, threads = gemm.c.buffer, gemm.threads
        if c in self.tilings or gemm.a.dtype not in OPERAND_TYPES or not threads.is_whole(32):
            return
        if self.fits_wgmma(gemm):
            self.tilings[c] = self.wgmma_tiling(_as_wgmma(gemm))
        else:
            whole_rows = gemm.whole_rows or gemm.a.buffer.scope is Scope.FRAGMENT
            self.tilings[c] = Tiling.for_warps(c.shape[0], c.shape[1], threads.count // 32, whole_rows)
        self.layouts[c] = self.tilings[c].accumulator()

    def expand(self, gemm: Gemm) -> None:
        tiling, a = self.tilings.get(gemm.c.buffer), gemm.a
        if gemm.a.dtype not in OPERAND_TYPES:
            tiling = None
        if a.buffer.scope is Scope.FRAGMENT:
            usable = tiling is not None and a.shape[1] * a.dtype.bytes % STEP_BYTES == 0
            wanted = tiling.left(a.shape[1], 4 // a.dtype.bytes) if tiling and usable else None
            if wanted is None or self.layouts.setdefault(a.buffer, wanted) != wanted:
                gemm = replace(gemm, a=self.in_shared(a, a.dtype, gemm))
        if tiling and self.fits_wgmma(gemm) and tiling == self.wgmma_tiling(_as_wgmma(gemm)):
            builder.emit(_as_wgmma(gemm))
            builder.emit(WaitWgmma(0))
            return
        with builder.when(~gemm.accumulate):
            builder.emit(Fill(gemm.c, arith.cast(0, gemm.c.dtype)))
        if tiling:
            _warp_steps(gemm, tiling)
        else:
            _multiply_adds(gemm)


def _step_of(operand: Region, transposed: bool, layout: Layout, first: Expr, depth: int) -> Buffer:
    """Loads one step of an operand that is `depth` deep. Terms past that are zero."""
    held = Buffer(f"{operand.buffer.name}_step", Scope.FRAGMENT, operand.dtype, layout.shape, layout=layout)
    with builder.inside(parallel_loop(layout.shape)) as loop:
        row, term = loop.vars[0], first + loop.vars[1]
        zero = arith.cast(0, operand.dtype)
        held[loop.vars] = arith.select(term < depth, _entry(operand, transposed, row, term), zero)
    return held


def _warp_steps(gemm: Gemm, tiling: Tiling) -> None:
    a, b, k = gemm.a, gemm.b, gemm_shape(_as_wgmma(gemm))[2]
    depth, run = STEP_BYTES // a.dtype.bytes, 4 // a.dtype.bytes
    with builder.inside(For.counting("step", cdiv(k, depth), True)) as loop:
        first = loop.var * depth
        if a.buffer.scope is Scope.FRAGMENT:
            left, left_layout, column = a.buffer, tiling.left(k, run), first
        else:
            left_layout, column = tiling.left(depth, run), arith.lift(0)
            left = _step_of(a, gemm.transpose_a, left_layout, first, k)
        right = _step_of(b, not gemm.transpose_b, tiling.right(run), first, k)
        layouts = left_layout, tiling.right(run), tiling.accumulator()
        builder.emit(MmaSync(left, right, gemm.c.buffer, column, layouts))


def _multiply_adds(gemm: Gemm) -> None:
    c, terms = gemm.c, For.counting("term", gemm_shape(_as_wgmma(gemm))[2], None)
    with builder.inside(terms), builder.inside(parallel_loop(c.shape)) as loop:
        row, column = loop.vars
        left = _entry(gemm.a, gemm.transpose_a, row, terms.var)
        right = _entry(gemm.b, gemm.transpose_b, terms.var, column)
        c[row, column] += arith.cast(left, c.dtype) * arith.cast(right, c.dtype)

"""Turns each `T.gemm` into `wgmma` where that fits, else into `mma.sync` steps, else into plain sums."""

from dataclasses import replace

from tilewright._compiler.mma.descriptors import check_operands
from tilewright._compiler.mma.registers import RESERVED, registers_at_entry
from tilewright._compiler.mma.warp_tiling import Tiling
from tilewright._compiler.mma.wgmma import operand_layouts, product_shape, warpgroup_split
from tilewright._compiler.normalize.copies import parallel_loop
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.dtypes import DType, float64, int32, int64
from tilewright._ir.expr import Expr
from tilewright._ir.instructions.wgmma import OPERAND_TYPES, STEP_BYTES
from tilewright._ir.layouts import Layout, SharedLayout
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Copy, Fill, For, Gemm, Product, WaitGemm, WarpGemm, walk


def choose_products(program: Program, use_wgmma: bool) -> None:
    chooser = _Chooser(program, use_wgmma)
    program.body = builder.expanded(program.body, Product, chooser.prepare)
    products = [stmt for stmt in walk(program.body) if isinstance(stmt, Product)]
    for product in sorted(products, key=lambda product: not chooser.fits_wgmma(product)):
        chooser.place_accumulator(product)
    program.body = builder.expanded(program.body, Product, chooser.expand)


def _as_gemm(product: Product) -> Gemm:
    operands = product.a, product.b, product.c, product.transpose_a, product.transpose_b, product.accumulate
    return Gemm(*operands, site=product.site, team=product.team)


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


def _sum_type(operand: DType, result: DType) -> DType:
    """That of the tensor cores where they apply. Plain sums are as wide as their operands or their result."""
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


class _Chooser:
    def __init__(self, program: Program, use_wgmma: bool) -> None:
        self.program, self.use_wgmma = program, use_wgmma
        self.tilings: dict[Buffer, Tiling] = {}
        self.layouts: dict[Buffer, Layout] = {}
        for stmt in walk(program.body):
            if isinstance(stmt, Gemm):
                with builder.standing_for(stmt):
                    self.layouts.update(operand_layouts(stmt))
                    self.tilings[stmt.c.buffer] = self.wgmma_tiling(stmt)

    @staticmethod
    def wgmma_tiling(gemm: Gemm) -> Tiling:
        return Tiling(gemm.c.buffer.shape[0], gemm.c.buffer.shape[1], 4, *warpgroup_split(gemm))

    def in_shared(self, region: Region, dtype: DType, product: Product) -> Region:
        rank = len(region.buffer.shape)
        if region.buffer.scope is Scope.SHARED and region.dtype is dtype and region.axes == (rank - 2, rank - 1):
            return region
        layout = SharedLayout.widest(region.shape, dtype.bytes)
        staged = self.program.scratch(f"{region.buffer.name}_staged", dtype, layout, product).region
        builder.emit(Copy(region, staged))
        return staged

    def prepare(self, product: Product) -> None:
        """Leaves B in shared memory, A there or in a whole fragment, and C in a whole fragment of the right type."""
        if product.team.divergent:
            raise KernelError("T.gemm needs all its threads, but here a condition differs among them")
        a, b, c = map(_matrix, (product.a, product.b, product.c))
        a_type, b_type = _operand_types(a.dtype, b.dtype)
        if not _is_whole_fragment(a) or product.transpose_a or a.dtype is not a_type or a.buffer is c.buffer:
            a = self.in_shared(a, a_type, product)
        b = self.in_shared(b, b_type, product)
        kind = _sum_type(a_type, c.dtype)
        if _is_whole_fragment(c) and c.dtype is kind:
            product_shape(_as_gemm(builder.emit(replace(product, a=a, b=b, c=c))), may_repeat=False)
            return
        sums = Buffer(f"{c.buffer.name}_sums", Scope.FRAGMENT, kind, c.shape).region
        passes_through = _holds(kind, c.dtype)  # or else C's old values would lose digits on the way
        accumulate = product.accumulate if passes_through else arith.lift(False)
        with builder.when(accumulate):
            builder.emit(Copy(c, sums))
        product_shape(_as_gemm(builder.emit(replace(product, a=a, b=b, c=sums, accumulate=accumulate))), False)
        if passes_through:
            builder.emit(Copy(sums, c))
            return
        with builder.inside(parallel_loop(c.shape)) as loop:
            old = arith.select(product.accumulate, c[loop.vars], 0)
            c[loop.vars] = old.astype(arith.accumulator_type(kind, c.dtype)) + sums[loop.vars]

    def fits_wgmma(self, product: Product) -> bool:
        if not self.use_wgmma or product.c.shape[0] % 64:
            return False
        gemm = _as_gemm(product)
        try:
            held = sum(layout.registers * buffer.dtype.bits // 32 for buffer, layout in operand_layouts(gemm))
            check_operands(gemm)
        except KernelError:
            return False
        sets_budgets = self.program.is_scheduled
        return held + RESERVED <= (240 if sets_budgets else registers_at_entry(self.program.threads, 1))

    def place_accumulator(self, product: Product) -> None:
        c, team = product.c.buffer, product.team
        if c in self.tilings or product.a.dtype not in OPERAND_TYPES or team.first % 32 or team.count % 32:
            return
        if self.fits_wgmma(product):
            self.tilings[c] = self.wgmma_tiling(_as_gemm(product))
        else:
            whole_rows = product.whole_rows or product.a.buffer.scope is Scope.FRAGMENT
            self.tilings[c] = Tiling.for_warps(c.shape[0], c.shape[1], team.count // 32, whole_rows)
        self.layouts[c] = self.tilings[c].accumulator()

    def expand(self, product: Product) -> None:
        tiling, a = self.tilings.get(product.c.buffer), product.a
        if product.a.dtype not in OPERAND_TYPES:
            tiling = None
        if a.buffer.scope is Scope.FRAGMENT:
            usable = tiling is not None and a.shape[1] * a.dtype.bytes % STEP_BYTES == 0
            wanted = tiling.left(a.shape[1], 4 // a.dtype.bytes) if tiling and usable else None
            if wanted is None or self.layouts.setdefault(a.buffer, wanted) != wanted:
                product = replace(product, a=self.in_shared(a, a.dtype, product))
        if tiling and self.fits_wgmma(product) and tiling == self.wgmma_tiling(_as_gemm(product)):
            builder.emit(_as_gemm(product))
            builder.emit(WaitGemm(0))
            return
        with builder.when(~product.accumulate):
            builder.emit(Fill(product.c, arith.cast(0, product.c.dtype)))
        if tiling:
            _warp_steps(product, tiling)
        else:
            _plain_sums(product)


def _step_of(operand: Region, transposed: bool, layout: Layout, first: Expr, depth: int) -> Buffer:
    """Loads one step of an operand that is `depth` deep. Terms past that are zero."""
    held = Buffer(f"{operand.buffer.name}_step", Scope.FRAGMENT, operand.dtype, layout.shape, layout=layout)
    with builder.inside(parallel_loop(layout.shape)) as loop:
        row, term = loop.vars[0], first + loop.vars[1]
        zero = arith.cast(0, operand.dtype)
        held[loop.vars] = arith.select(term < depth, _entry(operand, transposed, row, term), zero)
    return held


def _warp_steps(product: Product, tiling: Tiling) -> None:
    a, b, k = product.a, product.b, product_shape(_as_gemm(product))[2]
    depth, run = STEP_BYTES // a.dtype.bytes, 4 // a.dtype.bytes
    with builder.inside(For.counting("step", -(-k // depth), True)) as loop:
        first = loop.var * depth
        if a.buffer.scope is Scope.FRAGMENT:
            left, left_layout, column = a.buffer, tiling.left(k, run), first
        else:
            left_layout, column = tiling.left(depth, run), arith.lift(0)
            left = _step_of(a, product.transpose_a, left_layout, first, k)
        right = _step_of(b, not product.transpose_b, tiling.right(run), first, k)
        layouts = left_layout, tiling.right(run), tiling.accumulator()
        builder.emit(WarpGemm(left, right, product.c.buffer, column, layouts))


def _plain_sums(product: Product) -> None:
    c, terms = product.c, For.counting("term", product_shape(_as_gemm(product))[2], None)
    with builder.inside(terms), builder.inside(parallel_loop(c.shape)) as loop:
        row, column = loop.vars
        left = _entry(product.a, product.transpose_a, row, terms.var)
        right = _entry(product.b, product.transpose_b, terms.var, column)
        c[row, column] += arith.cast(left, c.dtype) * arith.cast(right, c.dtype)

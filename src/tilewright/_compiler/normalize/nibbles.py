"""Replaces FP4 and int4 by bytes: each holds one element on the chip, and two in global memory, the first lowest.

Hopper has no instruction for either, so conversions become arithmetic, and products of int4 those of int8.
"""

from dataclasses import replace

from tilewright._compiler.analysis.accesses import own_operands
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._compiler.normalize.copies import expand_copies, parallel_loop
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Scope, in_pairs
from tilewright._ir.dtypes import float4_e2m1fn, float16, float32, int4, int8, int32, uint8, uint16
from tilewright._ir.expr import Const, Expr, Mutable, Op, Var, expand, substitute
from tilewright._ir.layouts import SharedLayout
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import (
    Assign,
    Copy,
    Fill,
    For,
    Gemm,
    Let,
    Parallel,
    Reduce,
    Stmt,
    Store,
    TmaCopy,
    Wgmma,
    set_in,
    walk,
)

_ON_CHIP = {float4_e2m1fn: uint8, int4: int8}
_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0  # between the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6


def _encoded(value: Expr) -> Expr:
    """Rounds to nearest even, and saturates. NaN gives 6."""
    size, code = abs(value), arith.lift(7)
    for below, midpoint in enumerate(_MIDPOINTS):
        code -= arith.cast(size < midpoint if below % 2 else size <= midpoint, int32)
    sign = arith.select(value == value, arith.reinterpret(value, int32) >> 28 & 8, 0)
    return arith.cast(code | sign, uint8)


def _decoded(code: Expr) -> Expr:
    """In a float16, its bits are worth 2**-14 of their value."""
    bits = arith.cast((code & 7) << 9 | (code & 8) << 12, uint16)
    return arith.cast(arith.reinterpret(bits, float16), float32) * 2.0**14


def _pair(lower: Expr, upper: Expr) -> Expr:
    return arith.cast(lower & 15 | (upper & 15) << 4, uint8)


def _names_nibbles(stmt: Stmt) -> bool:
    return any(buffer.dtype in _ON_CHIP for buffer, _ in own_operands(stmt))


def _is_packed(buffer: Buffer) -> bool:
    return buffer.dtype in _ON_CHIP and buffer.scope is Scope.GLOBAL


def _is_product(stmt: Stmt) -> bool:
    """Whether it is a `T.gemm` whose only 4-bit operands are factors of int4 on the chip."""
    if not isinstance(stmt, Gemm) or stmt.c.dtype in _ON_CHIP:
        return False
    return not any(side.dtype is float4_e2m1fn or _is_packed(side.buffer) for side in (stmt.a, stmt.b))


def unpack_nibbles(program: Program) -> None:
    nodes = (node for stmt in walk(program.body) for node in stmt.nodes())
    if not any(map(_names_nibbles, walk(program.body))) and all(node.dtype not in _ON_CHIP for node in nodes):
        return
    codes = _Codes(program)
    program.body = codes.block(builder.expanded(program.body, Copy | Fill | Reduce, _by_elements))
    program.tiles = [codes.buffer(tile) for tile in program.tiles]


def _by_elements(stmt: Copy | Fill | Reduce) -> None:
    if not _names_nibbles(stmt):
        builder.emit(stmt)
    elif isinstance(stmt, Reduce):
        dtype = arith.accumulator_type(stmt.source.dtype, stmt.target.dtype)
        wide = Buffer(f"{stmt.source.name}_wide", Scope.FRAGMENT, dtype, stmt.source.shape)
        _by_elements(Copy(stmt.source.region, wide.region, site=stmt.site))
        builder.emit(replace(stmt, source=wide))
    else:
        for new in expand_copies([stmt]):
            builder.emit(replace(new, is_one_operation=True, asynchronous=False) if isinstance(new, Parallel) else new)


class _Codes(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self.buffers and (new := super().buffer(buffer)).dtype in _ON_CHIP:
            if _is_packed(new):
                parent = new.parent and self.buffer(new.root)
                both = None if new.safe_value is None else _pair(new.safe_value, new.safe_value)
                self.buffers[buffer] = replace(in_pairs(new), dtype=uint8, parent=parent, safe_value=both)
            else:
                self.buffers[buffer] = replace(new, dtype=_ON_CHIP[new.dtype])
        return self.buffers[buffer]

    def load(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
        if not _is_packed(buffer):
            return super().load(buffer, indices)
        *row, column = indices
        code = Load(self.buffer(buffer), (*row, column // 2)) >> column % 2 * 4 & 15
        return arith.cast((code ^ 8) - 8 if buffer.dtype is int4 else code, _ON_CHIP[buffer.dtype])

    def _leaf(self, node: Expr) -> Expr | None:
        if isinstance(node, Op) and node.op.endswith(float4_e2m1fn):
            return (_encoded if node.dtype is float4_e2m1fn else _decoded)(self.value(node.args[0]))
        if isinstance(node, Const) and node.dtype is int4:
            return Const(node.value, int8)
        if isinstance(node, Op) and node.dtype is int4:
            return arith.rebuild(node.op, self.part(node.args), int8)
        return None if node.args and not isinstance(node, Load) else super()._leaf(node)

    def statement(self, stmt: Stmt) -> list[Stmt]:
        with builder.into([]) as result, builder.standing_for(stmt):
            self.emit(stmt)
        return result

    def emit(self, stmt: Stmt) -> None:
        after: list[Stmt] = []
        if isinstance(stmt, Let | Assign) and stmt.var.dtype in _ON_CHIP:
            kind = Mutable if isinstance(stmt, Assign) else Var
            var = self.values.setdefault(stmt.var, kind(stmt.var.name, _ON_CHIP[stmt.var.dtype]))
            stmt = replace(stmt, var=var)  # type: ignore[arg-type]
        elif isinstance(stmt, Parallel):
            stmt = replace(stmt, body=[self.staged(inner, stmt, after) for inner in stmt.body])
        elif isinstance(stmt, Store) and _is_packed(stmt.buffer):
            raise KernelError(
                f"two elements of `{stmt.buffer.name}` share a byte, so it takes stores only from T.copy, or from a "
                "T.Parallel that walks its rows from an even column, with no condition"
            )
        elif isinstance(stmt, Gemm | Wgmma | TmaCopy | Reduce) and _names_nibbles(stmt) and not _is_product(stmt):
            raise KernelError("a 4-bit type can be stored, copied and converted; widen it for this operation")
        for new in (*super().statement(stmt), *after):
            builder.emit(new)

    def staged(self, store: Stmt, loop: Parallel, after: list[Stmt]) -> Stmt:
        """A store to global memory goes to a shared tile. A second loop, which joins `after`, packs that."""
        if not isinstance(store, Store) or not _is_packed(store.buffer) or not _walks_pairs(store, loop):
            return store
        layout = SharedLayout(loop.extents, 1, 0)
        tile = self.program.scratch(f"{store.buffer.name}_codes", _ON_CHIP[store.buffer.dtype], layout, loop)
        with builder.into(after), builder.inside(parallel_loop((*loop.extents[:-1], loop.extents[-1] // 2))) as packing:
            *outer, pair = packing.vars
            at = dict(zip(loop.vars, (*outer, 2 * pair), strict=True))
            *row, column = (self.value(substitute(expand(index), at)) for index in store.indices)
            lower, upper = (tile[(*outer, 2 * pair + half)] for half in (0, 1))
            builder.store(Load(self.buffer(store.buffer), (*row, column // 2)), _pair(lower, upper))
        return replace(store, buffer=tile, indices=loop.vars)


def _walks_pairs(store: Store, loop: Parallel) -> bool:
    if not all(isinstance(extent, int) for extent in loop.extents) or loop.extents[-1] % 2:
        return False
    *row, column = indices = [expand(index) for index in store.indices]
    start, inner = column - loop.vars[-1], set_in(loop.body, Let, Assign, For)
    if not all(index.pure and index.free.isdisjoint(inner) for index in indices):
        return False
    return start.multiple % 2 == 0 and not any(loop.vars[-1] in index.free for index in (*row, start))

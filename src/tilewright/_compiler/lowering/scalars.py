"""Lowers what a single thread does: control flow, and accesses to elements."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright._compiler.analysis.accesses import Access
from tilewright._compiler.layout.fragments import LayoutConflict, distributed_axes
from tilewright._compiler.lowering.resources import Resources
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Scope, flattened
from tilewright._ir.expr import Expr, Var, rewrite
from tilewright._ir.instructions.base import Instruction
from tilewright._ir.instructions.memory import Atomic
from tilewright._ir.instructions.sync import MbarrierWait
from tilewright._ir.layouts import replicated_layout
from tilewright._ir.source import KernelError
from tilewright._ir.statements import (
    Assert,
    Assign,
    Break,
    Call,
    Continue,
    For,
    If,
    Let,
    Loop,
    Print,
    Read,
    Stmt,
    Store,
    Write,
)
from tilewright._ir.target import Feature, Target


def _fitted(instruction: Instruction, target: Target) -> Instruction:
    """In a slower form, where the target lacks the fast one."""
    match instruction:
        case Atomic(op="add", dtype="bfloat16") if not target.has(Feature.BF16_ATOMICS):
            return replace(instruction, is_emulated=True)
        case MbarrierWait() if not target.has(Feature.TRY_WAIT):
            return replace(instruction, spins=True)
    return instruction


class Scalars:
    """`values` replaces variables. Only threads in which `sole_writer` holds change memory."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.values: dict[Var, Expr] = {}
        self.sole_writer = arith.lift(True)

    def value(self, expr: Expr) -> Expr:
        return rewrite(expr, self._leaf)

    def _leaf(self, node: Expr) -> Expr | None:
        if isinstance(node, Load):
            return self.load(node)
        if node.pure and node.free.isdisjoint(self.values):
            return node
        return self.values.get(node) if isinstance(node, Var) else None

    def place(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The address of an element in memory, and whether it exists."""
        return self.value(buffer.locate(indices)), self.value(buffer.contains(indices))

    def register(self, access: Access) -> Expr:
        layout = self.resources.layouts.get(access.buffer) or replicated_layout(access.buffer.shape, 1)
        if distributed_axes(layout):
            raise LayoutConflict(access.buffer, "is spread over threads, so it can be indexed only in T.Parallel")
        indices = [self.value(index) for index in access.indices]
        row_major = layout == replicated_layout(layout.shape, layout.threads)
        return flattened(indices, layout.shape) if row_major else layout.register_of(indices)

    def load(self, load: Load) -> Expr:
        buffer = load.buffer
        if not buffer.in_memory:
            register = self.register(Access(buffer, load.args, False, Stmt()))
            return Read(self.resources.registers(buffer), register, buffer.dtype)
        address, exists = self.place(buffer, load.args)
        outside = arith.cast(0, buffer.dtype) if buffer.safe_value is None else self.value(buffer.safe_value)
        return arith.select(exists, Read(buffer.scope, address, buffer.dtype), outside)

    def store(self, store: Store) -> None:
        buffer, value = store.buffer, self.value(store.value)
        if not buffer.in_memory:
            register = self.register(Access(buffer, store.indices, True, store))
            builder.emit(Write(self.resources.registers(buffer), register, value))
            return
        if buffer.barrier is not None:
            raise KernelError(f"stores to `{buffer.name}` count on a barrier, so they must copy aligned runs of a tile")
        self.resources.note_write(buffer)
        address, exists = self.place(buffer, store.indices)
        with builder.when(self.sole_writer & exists):
            builder.emit(Write(buffer.scope, address, value))

    def block(self, statements: list[Stmt]) -> list[Stmt]:
        return builder.rewritten(statements, self.statement)

    def statement(self, stmt: Stmt) -> None:
        match stmt:
            case Let() | Assign():
                builder.emit(replace(stmt, value=self.value(stmt.value)))
            case Store():
                self.store(stmt)
            case If():
                body, otherwise = self.block(stmt.body), self.block(stmt.otherwise)
                builder.emit(replace(stmt, condition=self.value(stmt.condition), body=body, otherwise=otherwise))
            case For():
                start, stop, step = map(self.value, (stmt.start, stmt.stop, stmt.step))
                builder.emit(replace(stmt, start=start, stop=stop, step=step, body=self.block(stmt.body)))
            case Loop():
                builder.emit(replace(stmt, body=self.block(stmt.body)))
            case Assert():
                builder.emit(replace(stmt, condition=self.value(stmt.condition)))
            case Print():
                with builder.when(self.sole_writer):
                    builder.emit(replace(stmt, values=tuple(map(self.value, stmt.values))))
            case Break() | Continue():
                builder.emit(stmt)
            case Call():
                self.call(stmt)
            case _:
                raise KernelError("a tile operation or a barrier cannot stand inside T.Parallel")

    def call(self, call: Call) -> None:
        for buffer in call.writes:
            if buffer.scope is Scope.GLOBAL:
                self.resources.note_write(buffer)
        call = replace(call, instruction=_fitted(call.instruction, self.resources.target))
        args = tuple(self.value(arg) if isinstance(arg, Expr) else arg for arg in call.args)
        if not call.writes or self.sole_writer.lo:
            builder.emit(replace(call, args=args))
            return
        kept = [builder.variable(arith.cast(0, result.dtype), result.name) for result in call.results]
        with builder.when(self.sole_writer):
            builder.emit(replace(call, args=args))
            for result, variable in zip(call.results, kept, strict=True):
                builder.emit(Assign(variable, result))
        self.values.update(zip(call.results, kept, strict=True))

"""Gives each thread a share of a reducer, which takes its updates until they are combined.

A reducer is *open* from a fill to its `Finalize`, in the order of the source. At other times it is a plain fragment.
"""

from dataclasses import dataclass, replace

from tilewright._compiler.analysis.accesses import own_operands
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._compiler.normalize.copies import parallel_loop
from tilewright._compiler.normalize.thread_sets import assign_thread_sets
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Scope
from tilewright._ir.expr import Expr, Op, Sum, expand
from tilewright._ir.layouts import Digit, Layout, replicated_layout
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Fill, Finalize, Reduce, Stmt, Store, ThreadSet, walk

_SPELLINGS = {"add": "{0}[i] += x", "max": "{0}[i] = T.max({0}[i], x)", "min": "{0}[i] = T.min({0}[i], x)"}


@dataclass
class _Opening:
    share: Buffer
    threads: ThreadSet


def expand_reducers(program: Program) -> None:
    if any(buffer.root.reduces for stmt in walk(program.body) for buffer, _ in own_operands(stmt)):
        assign_thread_sets(program.body, program.everyone)
        program.body = _Reducers().block(program.body)


def _operands(value: Expr, op: str) -> list[Expr]:
    """What a value combines by `op`, whatever it converts on the way."""
    if isinstance(value, Sum) and op == "add":
        return [x for arg, n in zip(value.args, value.factors, strict=True) if n == 1 for x in _operands(arg, op)]
    if isinstance(value, Op) and (value.op in (op, "cast") or value.op.startswith(("to_", "from_"))):
        return [x for arg in value.args for x in _operands(arg, op)]
    if isinstance(value, Op) and (value.op, op) == ("sub", "add"):
        return _operands(value.args[0], op)
    return [value]


def _is_update(stmt: Stmt, reducer: Buffer) -> bool:
    if not isinstance(stmt, Store) or stmt.buffer is not reducer or not reducer.reduces:
        return False
    own = [node for node in stmt.nodes() if isinstance(node, Load) and node.buffer.root is reducer]
    if len(own) != 1 or not any(operand is own[0] for operand in _operands(stmt.value, reducer.reduces)):
        return False
    return all(map(_are_alike, own[0].args, stmt.indices))


def _are_alike(a: Expr, b: Expr) -> bool:
    """Equal expressions are one object, unless they hold loads."""
    if a.pure or b.pure or a is b:
        return expand(a) is expand(b)
    heads = [(type(x), *(getattr(x, name, None) for name in ("buffer", "op", "factors", "offset"))) for x in (a, b)]
    return heads[0] == heads[1] and len(a.args) == len(b.args) > 0 and all(map(_are_alike, a.args, b.args))


def _emptied(share: Buffer) -> None:
    assert share.reduces
    builder.emit(Fill(share.region, arith.identity(share.reduces, share.dtype)))


class _Reducers:
    def __init__(self) -> None:
        self.open: dict[Buffer, _Opening] = {}
        self.shares: dict[Buffer, Buffer] = {}

    def block(self, block: list[Stmt]) -> list[Stmt]:
        return builder.rewritten(block, self.statement)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Fill) and stmt.target.buffer.reduces and stmt.target.is_whole:
            self.start(builder.emit(stmt).target.buffer, stmt.threads)
            return
        if isinstance(stmt, Finalize):
            self.finalize(stmt.target, stmt.threads)
            return
        for reducer in dict.fromkeys(buffer.root for buffer, _ in own_operands(stmt) if buffer.root in self.open):
            stmt = self.update(stmt, reducer)
        for inner in stmt.blocks:
            inner[:] = self.block(inner)
        builder.emit(stmt)

    def start(self, reducer: Buffer, threads: ThreadSet) -> None:
        share = self.shares.setdefault(reducer, replace(reducer, name=f"{reducer.name}_share", scope=Scope.LOCAL))
        self.open[reducer] = _Opening(share, threads)
        _emptied(share)

    def update(self, stmt: Stmt, reducer: Buffer) -> Stmt:
        opening, name = self.open[reducer], reducer.name
        if not _is_update(stmt, reducer):
            update = _SPELLINGS[str(reducer.reduces)].format(name)
            raise KernelError(f"until T.finalize_reducer, the reducer `{name}` takes only updates such as `{update}`")
        if not opening.threads.covers(stmt.threads):
            raise KernelError(f"{stmt.threads} update the reducer `{name}`, but only {opening.threads} have filled it")
        return Rewriter(buffers={reducer: opening.share}).statement(stmt)[0]

    def finalize(self, reducer: Buffer, threads: ThreadSet) -> None:
        if (opening := self.open.pop(reducer, None)) is None:
            raise KernelError(
                f"the reducer `{reducer.name}` needs a T.fill or a T.clear of its whole before its updates"
            )
        if threads != opening.threads or threads.divergent or opening.threads.divergent:
            raise KernelError(f"all the threads that fill the reducer `{reducer.name}` must finalize it together")
        op, shape, share = str(reducer.reduces), (threads.count, *reducer.shape), opening.share
        in_thread = tuple(x._replace(axis=(x.axis or 0) + 1) for x in replicated_layout(shape[1:], 1).register_digits)
        layout = Layout(shape, (Digit(0, 1, threads.count),), in_thread)
        shares = Buffer(f"{reducer.name}_shares", Scope.FRAGMENT, reducer.dtype, shape, layout=layout)
        total = Buffer(f"{reducer.name}_total", Scope.FRAGMENT, reducer.dtype, reducer.shape)
        with builder.inside(parallel_loop(shape)) as loop:
            shares[loop.vars] = share[loop.vars[1:]]
        builder.emit(Reduce(op, shares, total, 0, clear=True))
        with builder.inside(parallel_loop(reducer.shape)) as loop:
            reducer[loop.vars] = arith.binary(op, reducer[loop.vars], total[loop.vars])
        _emptied(share)  # a loop may bring more updates

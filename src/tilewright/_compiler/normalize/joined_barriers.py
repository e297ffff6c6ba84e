"""With TileLang's barrier pass turned off, `T.sync_threads()` is CUDA's: those of all the branches are one barrier."""

from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir import arith
from tilewright._ir.instructions.sync import NamedBarrier
from tilewright._ir.program import Program
from tilewright._ir.statements import Call, Stmt, Sync, walk


class _Joined(Rewriter):
    def __init__(self, parts: list[Sync], threads: int) -> None:
        super().__init__()
        self.parts, self.threads = parts, threads

    def statement(self, stmt: Stmt) -> list[Stmt]:
        if stmt not in self.parts:
            return super().statement(stmt)
        return [Call(NamedBarrier(), (arith.lift(0), arith.lift(self.threads)), site=stmt.site, threads=stmt.threads)]


def join_barriers(program: Program) -> None:
    """Only if every thread has one. Otherwise a barrier of the whole block would wait for the others to exit."""
    barriers = (stmt for stmt in walk(program.body) if isinstance(stmt, Sync) and not stmt.whole_block)
    parts = [stmt for stmt in barriers if stmt.threads.count < program.threads]
    spans = {range(x.threads.first, x.threads.first + x.threads.count * x.threads.copies) for x in parts}
    if len(set().union(*spans)) == program.threads:
        program.body = _Joined(parts, program.threads).block(program.body)

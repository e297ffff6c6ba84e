"""An address from a table has no known alignment. This gives the code after it a second form, for aligned ones."""

from dataclasses import replace

from tilewright._compiler.analysis.accesses import own_operands
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._compiler.normalize.thread_sets import assign_thread_sets
from tilewright._ir import arith
from tilewright._ir.buffers import Scope
from tilewright._ir.expr import Var
from tilewright._ir.program import Program
from tilewright._ir.statements import Copy, If, Let, Stmt, walk


def branch_on_alignment(program: Program) -> None:
    """For the addresses that copies use, if the kernel names them outside all loops and branches."""
    copies = (stmt for stmt in walk(program.body) if isinstance(stmt, Copy))
    used = {x.address for copy in copies for x, _ in own_operands(copy) if x.scope is Scope.GLOBAL}
    names = [stmt for stmt in program.body if isinstance(stmt, Let) and stmt.var in used and not stmt.value.pure]
    if not names:
        return
    varies = assign_thread_sets(program.body, program.everyone)
    if not (names := [name for name in names if not varies(name.var)]):
        return
    aligned = {name.var: Var(name.var.name, name.var.dtype, multiple=16) for name in names}
    end = program.body.index(names[-1]) + 1
    renamed: list[Stmt] = [replace(name, var=aligned[name.var], value=name.var) for name in names]
    fast, test = renamed + Rewriter(aligned).block(program.body[end:]), arith.all_of(x % 16 == 0 for x in aligned)
    program.body[end:] = [If(test, body=fast, otherwise=program.body[end:], site=names[-1].site)]

"""Lowers a `T.vectorized` loop as a parallel loop of one thread, so that it gets wide loads and stores."""

from tilewright._compiler.analysis.accesses import accesses
from tilewright._compiler.lowering.parallel import LoopBody, element_key
from tilewright._compiler.lowering.scalars import Scalars
from tilewright._ir import arith
from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import int32
from tilewright._ir.expr import constant
from tilewright._ir.layouts import replicated_layout
from tilewright._ir.statements import Assign, For, If, Let, Parallel, Store, ThreadSet, walk

_LONGEST = 64


def can_vectorize(loop: For) -> bool:
    """Whether its loads may come before all its iterations, and its stores after them."""
    is_counting = (constant(loop.start), constant(loop.step), loop.var.dtype) == (0, 1, int32)
    if not loop.vectorized or not is_counting or not 1 < (constant(loop.stop) or 0) <= _LONGEST:
        return False
    touched = list(accesses(loop.body))
    if not all(isinstance(stmt, Let | Assign | Store | If) for stmt in walk(loop.body)):
        return False
    stored = {x.buffer.root: element_key(x.element) for x in touched if x.writes and x.buffer.in_memory}
    same = all(stored.get(x.buffer.root, key := element_key(x.element)) == key for x in touched)
    return same and all(access.buffer.scope is not Scope.FRAGMENT for access in touched)


class _InOrder(LoopBody):
    def may_reorder_memory(self) -> bool:
        return True


def lower_vectorized(loop: For, outer: Scalars) -> None:
    count = constant(loop.stop)
    assert count
    alone = Parallel((loop.var,), (count,), layout=replicated_layout((count,), 1), takes_turns=True, body=loop.body)
    alone.site, alone.threads = loop.site, ThreadSet(0, 1)
    _InOrder(alone, outer, arith.lift(0), count).lower()

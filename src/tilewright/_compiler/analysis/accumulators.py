"""Finds the variables and local arrays in which a thread accumulates over the iterations of a parallel loop."""

from collections.abc import Iterator, Set

from tilewright._compiler.analysis.accesses import accesses
from tilewright._ir.buffers import Buffer, Load, Scope
from tilewright._ir.dtypes import boolean
from tilewright._ir.expr import Expr, Mutable, Op, Var, constant
from tilewright._ir.expr import walk as walk_expr
from tilewright._ir.statements import Assign, Call, If, Let, Parallel, Stmt, Store, walk

Subject = Var | Buffer
_Place = tuple[Subject, tuple[int | None, ...]]  # with those of its indices that are known
_Flow = dict[_Place, set[Subject]]  # for each place written so far, whose values at the iteration's start went into it

_UNWRITTEN = Var("unwritten", boolean)  # a source: on some path, the place still holds its own value
_IDEMPOTENT = "max", "min", "and", "or", "bitand", "bitor"


def updated_subject(stmt: Stmt) -> Subject | None:
    if isinstance(stmt, Assign):
        return stmt.var
    return stmt.buffer.root if isinstance(stmt, Store) and stmt.buffer.scope is Scope.LOCAL else None


def subjects_read(value: Expr) -> Iterator[Subject]:
    for node in walk_expr(value):
        if isinstance(node, Var):
            yield node
        elif isinstance(node, Load) and node.buffer.scope is Scope.LOCAL:
            yield node.buffer.root


def _place(buffer: Buffer, indices: tuple[Expr, ...]) -> _Place:
    return buffer.root, tuple(map(constant, indices))


def _sources(value: Expr, flow: _Flow) -> set[Subject]:
    found: set[Subject] = set()
    for node in walk_expr(value):
        if isinstance(node, Var):
            sources = flow.get((node, ()), {_UNWRITTEN} if isinstance(node, Mutable) else set())
            found |= {node if source is _UNWRITTEN else source for source in sources}
        elif isinstance(node, Load) and node.buffer.scope is Scope.LOCAL:
            array, indices = _place(node.buffer, node.args)
            written = [x for (other, at), x in flow.items() if other is array and _may_meet(at, indices)]
            sources = set().union(*written) if written else {_UNWRITTEN}
            found |= {array if source is _UNWRITTEN else source for source in sources}
    return found


def _may_meet(one: tuple[int | None, ...], other: tuple[int | None, ...]) -> bool:
    return all(a is None or b is None or a == b for a, b in zip(one, other, strict=False))


def _follow(block: list[Stmt], flow: _Flow) -> _Flow:
    for stmt in block:
        sources = set().union(*(_sources(value, flow) for value in stmt.expressions()))
        if isinstance(stmt, Let | Assign):
            flow[stmt.var, ()] = sources
        elif isinstance(stmt, Call):
            flow.update({(result, ()): sources for result in stmt.results})
        elif isinstance(stmt, Store) and stmt.buffer.scope is Scope.LOCAL:
            flow[_place(stmt.buffer, stmt.indices)] = sources
        elif isinstance(stmt, If):
            sides = [_follow(inner, dict(flow)) for inner in stmt.blocks]
            for place in sides[0] | sides[1]:
                flow[place] = set().union(*(side.get(place, {_UNWRITTEN}) for side in sides))
        else:
            for inner in stmt.blocks:
                flow = _follow(inner, flow)
    return flow


def _is_idempotent(update: Stmt, subject: Subject) -> bool:
    """`x = max(x, e)` and the like, which any number of threads may repeat."""
    assert isinstance(update, Assign | Store)
    value = update.value
    if not isinstance(value, Op) or value.op not in _IDEMPOTENT:
        return False
    holding = [arg for arg in value.args if any(read is subject for read in subjects_read(arg))]
    return len(holding) == 1 and isinstance(holding[0], Var | Load)


def accumulators(loop: Parallel, summed: Set[Subject]) -> set[Subject]:
    """Those that would count an iteration again in each thread that repeats it. Any update of a `summed` one would."""
    updates = [(stmt, subject) for stmt in walk(loop.body) if (subject := updated_subject(stmt)) is not None]
    own = {stmt.var for stmt, _ in updates if isinstance(stmt, Assign) and stmt.declares}
    updates = [(stmt, subject) for stmt, subject in updates if subject not in own]
    if not updates:
        return set()
    carried = {subject for (subject, _), sources in _follow(loop.body, {}).items() if subject in sources}
    # With a fragment in the loop, every holder of an element may see its maximum.
    is_held = any(access.buffer.scope is Scope.FRAGMENT for access in accesses(loop.body))
    counting = {subject for stmt, subject in updates if not (is_held and _is_idempotent(stmt, subject))}
    return carried & counting | {subject for _, subject in updates if subject in summed}

"""Gives parallel loops one form: not nested, with extents that are known, and on fragments and not their views."""

import math
from dataclasses import replace

from tilewright._compiler.analysis.accesses import accesses, has_conditional_reads
from tilewright._compiler.analysis.control_flow import leaves_its_loop
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._compiler.normalize.copies import parallel_loop
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Scope, flattened, unflattened
from tilewright._ir.dtypes import UNSIGNED
from tilewright._ir.expr import Const, Expr, Op, Var, constant, expand
from tilewright._ir.source import KernelError
from tilewright._ir.statements import For, If, Let, Parallel, Stmt, Store, named_in, walk

_MOST_UNROLLED, _MOST_ROWS = 8, 16
_LONGEST_GUARDED = 1024  # a run-time extent that cannot exceed this needs only a guard


def normalize_parallel_loops(block: list[Stmt]) -> list[Stmt]:
    return builder.expanded(_Views().block(block), Parallel, lambda loop: _bound(_with_vectors_merged(_merged(loop))))


def fix_fragment_indices(block: list[Stmt]) -> list[Stmt]:
    """Unrolls short loops that step through a fragment, and cuts parallel ones to their guards.

    A part of a fragment stays in its registers only if its place and its extent are known.
    """

    def unroll(loop: For) -> None:
        loop.body = builder.expanded(loop.body, For, unroll)
        inner = [stmt for stmt in walk(loop.body) if isinstance(stmt, Parallel)]
        held = [
            (x, at) for x in inner for a in accesses(x.body) if a.buffer.scope is Scope.FRAGMENT for at in a.indices
        ]
        slides = any(loop.var in (free := expand(at).free) and not free.isdisjoint(x.vars) for x, at in held)
        known = all(isinstance(bound, Const) for bound in (loop.start, loop.stop, loop.step))
        picks_rows = known and any(loop.var in expand(at).free for _, at in held)
        if picks_rows and loop.unroll is None and not loop.stages and loop.var.hi - loop.var.lo < _MOST_ROWS:
            loop.unroll = True  # or the fragment would have to lie in local memory
        iterations = range(loop.start, loop.stop, loop.step) if known and slides and not loop.stages else ()
        if not 0 < len(iterations) <= _MOST_UNROLLED or any(leaves_its_loop(loop.body)):
            builder.emit(loop)
            return
        for iteration in iterations:  # each in a block of its own, for its names
            builder.emit(
                If(arith.lift(True), body=Rewriter({loop.var: arith.cast(iteration, loop.var.dtype)}).block(loop.body))
            )

    def cut(loop: Parallel) -> None:
        match loop.body:
            case [If(condition=Op(op="lt", args=(var, Const(value=end))), otherwise=[], body=body)]:
                extents = tuple(end if x is var else extent for x, extent in zip(loop.vars, loop.extents, strict=True))
                if var in set(loop.vars) and all(isinstance(extent, int) for extent in loop.extents):
                    shorter = parallel_loop(extents)
                    shorter.body = Rewriter(dict(zip(loop.vars, shorter.vars, strict=True))).block(body)
                    loop = shorter
        builder.emit(loop)

    return builder.expanded(builder.expanded(block, For, unroll), Parallel, cut)


def _merged(loop: Parallel) -> Parallel:
    """Directly nested loops become one. A thread runs any other inner loop by itself."""
    while loop.body and isinstance(inner := loop.body[-1], Parallel):
        names = [stmt.var for stmt in loop.body[:-1] if isinstance(stmt, Let) and stmt.var.definition is not None]
        if len(names) < len(loop.body) - 1 or not all(isinstance(extent, int) for extent in inner.extents):
            break
        body = loop.body[:-1] + inner.body
        loop = replace(loop, vars=loop.vars + inner.vars, extents=loop.extents + inner.extents, body=body)
    return replace(loop, body=builder.expanded(loop.body, Parallel, serialize))


def _with_vectors_merged(loop: Parallel) -> Parallel:
    """A vectorised loop that splits a fragment's last axis, as in `x[i, j * 2 + v]`, joins the loop over `j`."""
    match loop.body, loop.extents:
        case [For(vectorized=True, start=Const(value=0), step=Const(value=1)) as inner], (*outer, int(vectors)):
            length = constant(inner.stop)
        case _:
            return loop
    if not length or length < 0 or len(inner.body) != 1 or not isinstance(inner.body[0], Store):
        return loop
    (column,), vector = parallel_loop([vectors * length]).vars, loop.vars[-1]
    body = Rewriter({inner.var: column - vector * length}).block(inner.body)
    touched = list(accesses(body))
    (target,) = (access for access in touched if access.writes)
    is_independent = any(at is column for at in target.indices) and not any(
        access.buffer.root is target.buffer.root for access in touched if access is not target
    )
    if not is_independent or all(x.buffer.scope is not Scope.FRAGMENT for x in touched) or vector in named_in(body):
        return loop
    return replace(loop, vars=(*loop.vars[:-1], column), extents=(*outer, vectors * length), body=body)


def serialize(loop: Parallel, unroll: bool | None = None) -> None:
    body = builder.expanded(loop.body, Parallel, serialize)
    for var, extent in reversed(list(zip(loop.vars, loop.extents, strict=True))):
        start, stop, step = (arith.cast(bound, var.dtype) for bound in (0, extent, 1))
        body = [For(var, start, stop, step, unroll, body=body, site=loop.site, threads=loop.threads)]
    builder.emit(body[0])


def _limit(loop: Parallel, var: Var, extent: Expr) -> int | None:
    """The most iterations that a run-time extent can have: a fragment's axis that the variable walks sets one."""
    held = [access for access in accesses(loop.body) if access.buffer.scope is Scope.FRAGMENT]
    unguarded = [x for x in held if x.stmt in loop.body and (x.writes or not has_conditional_reads(x.stmt))]
    sizes = [size for x in unguarded for at, size in zip(x.indices, x.buffer.shape, strict=True) if at is var]
    return max(sizes) if sizes else max(extent.hi, 1) if extent.hi <= _LONGEST_GUARDED else None


def _bound(loop: Parallel) -> None:
    """A run-time extent becomes a guard, in a serial loop over chunks if it has no limit."""
    axis = next((axis for axis, extent in enumerate(loop.extents) if not isinstance(extent, int)), None)
    if axis is None:
        builder.emit(loop)
        return
    var, extent = loop.vars[axis], builder.let(loop.extents[axis], "extent")
    size, chunk = _limit(loop, var, extent), None
    if size is None:
        later = math.prod(x if isinstance(x, int) else 4 * loop.threads.count for x in loop.extents[axis + 1 :])
        size = max(4 * loop.threads.count // later, 1)
        chunk = Var("chunk", extent.dtype, (0, extent.hi), size)
    (inner,) = parallel_loop([size]).vars
    index = arith.cast(inner if chunk is None else chunk + inner, var.dtype)
    with builder.into([]) as body, builder.when(index < extent):
        for stmt in Rewriter({var: index}).block(loop.body):
            builder.emit(stmt)
    variables, extents = list(loop.vars), list(loop.extents)
    variables[axis], extents[axis] = inner, size
    bounded = replace(loop, vars=tuple(variables), extents=tuple(extents), body=body)
    if chunk is None:
        _bound(bounded)
    else:
        with builder.inside(For(chunk, arith.cast(0, extent.dtype), extent, arith.cast(size, extent.dtype))):
            _bound(bounded)


class _Views(Rewriter):
    """Registers have no addresses, so an access to a view of them becomes one to the buffer beneath."""

    @staticmethod
    def _parts(view: Buffer, indices: tuple[Expr, ...]) -> tuple[list[Load], Expr]:
        """The elements that hold one of the view's, and the bit at which it starts in the first."""
        whole = view.root
        bit = flattened(indices, view.shape) * view.dtype.bits
        count = max(view.dtype.bits // whole.dtype.bits, 1)
        places = (unflattened(bit // whole.dtype.bits + part, whole.shape) for part in range(count))
        return [Load(whole, place) for place in places], bit % whole.dtype.bits

    def load(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
        if buffer.in_memory or buffer.parent is None:
            return Load(buffer, indices)
        (first, *others), start = self._parts(buffer, indices)
        if first.dtype.bits == buffer.dtype.bits:
            return arith.reinterpret(first, buffer.dtype)
        kind = UNSIGNED[buffer.dtype.bits]
        bits = arith.cast(arith.bits_of(first) >> arith.cast(start, UNSIGNED[first.dtype.bits]), kind)
        for number, part in enumerate(others, 1):
            bits |= arith.cast(arith.bits_of(part), kind) << arith.cast(number * part.dtype.bits, kind)
        return arith.reinterpret(bits, buffer.dtype)

    def store(self, store: Store) -> list[Stmt]:
        view = store.buffer
        if view.in_memory or view.parent is None:
            return [store]
        parts, start = self._parts(view, store.indices)
        kind, own = UNSIGNED[parts[0].dtype.bits], arith.bits_of(store.value)
        with builder.into([]) as stores, builder.standing_for(store):
            if view.dtype.bits < kind.bits:
                if view.scope is Scope.FRAGMENT:
                    raise KernelError(f"a narrower view of the fragment `{view.root.name}` can only be read")
                shift = arith.cast(start, kind)
                kept = arith.bits_of(parts[0]) & ~(arith.cast((1 << view.dtype.bits) - 1, kind) << shift)
                own = kept | arith.cast(own, kind) << shift
            own = builder.let(own, "bits") if len(parts) > 1 else own
            for number, part in enumerate(parts):
                chunk = arith.cast(own >> arith.cast(number * kind.bits, own.dtype), kind)
                builder.store(part, arith.reinterpret(chunk, part.dtype))
        return stores

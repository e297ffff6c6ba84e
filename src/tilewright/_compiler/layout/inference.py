"""Chooses a layout for every fragment and parallel loop.

GEMMs fix their operands' layouts. These spread through loops and reductions, and what is left over gets
a coalesced layout. Lowering then proves that each access stays within its thread.
"""

import math
from collections.abc import Callable, Iterator

from tilewright._compiler.analysis.accesses import Access, accesses, own_accesses
from tilewright._compiler.layout.fragments import LayoutConflict
from tilewright._compiler.layout.irregular import layout_of_fragment, layout_of_loop
from tilewright._compiler.mma.wgmma import operand_layouts
from tilewright._ir import builder
from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.expr import Expr, constant, expand
from tilewright._ir.layouts import MOST_REPLICATED, Digit, Layout, coalesced_layout, replicated_layout
from tilewright._ir.statements import MmaSync, Parallel, Reduce, Stmt, Wgmma

Layouts = dict[Buffer, Layout]


def reduced_layout(reduction: Reduce, source: Layout) -> Layout:
    kept: list[int | None] = [axis for axis in range(len(source.shape)) if axis != reduction.axis]
    if len(reduction.target.shape) > len(kept):
        kept.insert(reduction.axis, None)
    return source.rearranged(kept)


def infer_layouts(body: list[Stmt], varies: Callable[[Expr], bool]) -> Layouts:
    """Sets each loop's layout, and returns those of the fragments."""
    layouts: Layouts = {}
    statements = list(_outside_loops(body))
    loops = {
        stmt: [access for access in accesses(stmt.body) if access.buffer.scope is Scope.FRAGMENT]
        for stmt in statements
        if isinstance(stmt, Parallel)
    }
    reductions = [stmt for stmt in statements if isinstance(stmt, Reduce)]
    for stmt in statements:
        with builder.standing_for(stmt):
            for buffer, layout in _demands(stmt, loops.get(stmt, [])):  # type: ignore[call-overload]
                if layouts.setdefault(buffer, layout) != layout:
                    raise LayoutConflict(buffer, "is needed in two layouts; copy it through shared memory")
    _replicate_scalars(statements, loops, layouts, varies)
    _follow_hints(loops, layouts)
    while True:
        while _spread(loops, reductions, layouts) or _spread_irregularly(loops, reductions, layouts):
            pass
        if not _choose_one(loops, reductions, layouts):
            return layouts


def _outside_loops(block: list[Stmt]) -> Iterator[Stmt]:
    for stmt in block:
        yield stmt
        if not isinstance(stmt, Parallel):
            for inner in stmt.blocks:
                yield from _outside_loops(inner)


def _demands(stmt: Stmt, inner: list[Access]) -> Iterator[tuple[Buffer, Layout]]:
    if isinstance(stmt, Wgmma):
        yield from operand_layouts(stmt)
    if isinstance(stmt, MmaSync):
        yield from zip((stmt.a, stmt.b, stmt.c), stmt.layouts, strict=True)
    for access in inner:
        if access.buffer.layout:
            yield access.buffer, access.buffer.layout


def _replicate_scalars(
    statements: list[Stmt], loops: dict[Parallel, list[Access]], layouts: Layouts, varies: Callable[[Expr], bool]
) -> None:
    """Every thread holds all of a fragment that is indexed outside loops, if it is small or is used nowhere else."""
    users: list[tuple[Buffer, Stmt]] = [(x.buffer, loop) for loop, touched in loops.items() for x in touched]
    users += [(x, stmt) for stmt in statements if isinstance(stmt, Reduce) for x in (stmt.source, stmt.target)]
    widest: dict[Buffer, int] = {}  # the most threads of a loop or a reduction that uses it
    for buffer, user in users:
        widest[buffer] = max(widest.get(buffer, 0), user.threads.count)
    scalar = [access for stmt in statements for access in own_accesses(stmt) if access.buffer.scope is Scope.FRAGMENT]
    by_thread = {access.buffer for access in scalar if access.writes and any(map(varies, access.indices))}
    for access in sorted(scalar, key=lambda access: -access.stmt.threads.count):
        buffer = access.buffer
        if buffer not in widest or (math.prod(buffer.shape) <= MOST_REPLICATED and buffer not in by_thread):
            holders = max(access.stmt.threads.count, widest.get(buffer, 0))
            layouts.setdefault(buffer, replicated_layout(buffer.shape, holders))


def _follow_hints(loops: dict[Parallel, list[Access]], layouts: Layouts) -> None:
    users = [(access.buffer, loop.threads.count) for loop, touched in loops.items() for access in touched]
    for buffer, _ in users:
        if (hint := buffer.hinted_layout) and all(count == hint.threads for other, count in users if other is buffer):
            layouts.setdefault(buffer, hint)


def _pattern(loop: Parallel, access: Access) -> list[tuple[int | None, int]] | None:
    """For each axis of a fragment, the loop axis that walks it (if any) and a constant shift; None if irregular."""
    pattern: list[tuple[int | None, int]] = []
    for index in map(expand, access.indices):
        walkers = [axis for axis, var in enumerate(loop.vars) if var in index.free]
        if not walkers:
            pattern.append((None, 0))
        elif len(walkers) > 1 or (shift := constant(index - loop.vars[walkers[0]])) is None:
            return None
        else:
            pattern.append((walkers[0], shift))
    walked = [axis for axis, _ in pattern if axis is not None]
    return pattern if len(set(walked)) == len(walked) else None


def _layout_from(loop: Parallel, access: Access, layout: Layout) -> Layout | None:
    """The loop's layout, if the access walks the fragment with every loop variable."""
    pattern = _pattern(loop, access)
    sources = {walker: axis for axis, (walker, _) in enumerate(pattern or []) if walker is not None}
    if pattern is None or any(extent > 1 and axis not in sources for axis, extent in enumerate(loop.extents)):
        return None
    for walker, axis in sources.items():
        if (pattern[axis][1], loop.extents[walker]) != (0, layout.shape[axis]):
            layout = layout.sliced(axis, pattern[axis][1], loop.extents[walker])
    return layout.rearranged([sources.get(axis) for axis in range(len(loop.extents))])


def _layout_for(loop: Parallel, access: Access) -> Layout | None:
    """The fragment's layout, if the loop walks the whole of it."""
    pattern = _pattern(loop, access)
    if pattern is None or loop.layout is None:
        return None
    for (walker, shift), size in zip(pattern, access.buffer.shape, strict=True):
        if shift or size != (1 if walker is None else loop.extents[walker]):
            return None
    return loop.layout.rearranged([walker for walker, _ in pattern])


def _spread(loops: dict[Parallel, list[Access]], reductions: list[Reduce], layouts: Layouts) -> bool:
    known = len(layouts)
    for reduction in reductions:
        if reduction.source in layouts:
            layouts.setdefault(reduction.target, reduced_layout(reduction, layouts[reduction.source]))
    for loop, touched in loops.items():
        for access in sorted(touched, key=lambda access: not access.writes):  # every copy of a target must be written
            if (
                loop.layout is None
                and access.buffer in layouts
                and layouts[access.buffer].threads == loop.threads.count
            ):
                loop.layout = _layout_from(loop, access, layouts[access.buffer])
        for access in touched:
            if access.buffer not in layouts and (layout := _layout_for(loop, access)):
                layouts[access.buffer] = layout
    return len(layouts) > known


def _spread_irregularly(loops: dict[Parallel, list[Access]], reductions: list[Reduce], layouts: Layouts) -> bool:
    """Through one access such as `x[i, j // 32]`, or one to a fragment under another shape."""
    reduced = {reduction.source for reduction in reductions}
    for loop, touched in loops.items():
        for access in (access for access in touched if _pattern(loop, access) is None):
            buffer, held = access.buffer, layouts.get(access.buffer)
            if loop.layout is None and held and held.threads == loop.threads.count:
                loop.layout = layout_of_loop(loop, access, held)
                if loop.layout:
                    return True
            is_spread = buffer in reduced or math.prod(buffer.shape) > MOST_REPLICATED
            if loop.layout and held is None and is_spread and (layout := layout_of_fragment(loop, access)):
                layouts[buffer] = layout
                return True
    return False


def _choose_one(loops: dict[Parallel, list[Access]], reductions: list[Reduce], layouts: Layouts) -> bool:
    """Settle the largest thing that nothing else decides."""
    for loop, touched in loops.items():
        for access in touched:
            if loop.layout and access.buffer not in layouts and math.prod(access.buffer.shape) <= MOST_REPLICATED:
                layouts[access.buffer] = replicated_layout(access.buffer.shape, loop.threads.count)
                return True
    if _choose_by_rows(loops, layouts):
        return True
    if open_loops := [loop for loop in loops if loop.layout is None]:
        loop = max(open_loops, key=lambda loop: (bool(loops[loop]), not _reshapes(loop, loops[loop]), *_weight(loop)))
        loop.layout = coalesced_for(loop)
        return True
    for reduction in reductions:
        if reduction.source not in layouts:
            layouts[reduction.source] = coalesced_layout(reduction.source.shape, reduction.threads.count, 1)
            return True
    for loop, touched in loops.items():
        for buffer in (access.buffer for access in touched if access.buffer not in layouts):
            layouts[buffer] = coalesced_layout(buffer.shape, loop.threads.count, 1)
            return True
    return False


def _choose_by_rows(loops: dict[Parallel, list[Access]], layouts: Layouts) -> bool:
    """A fragment that some loop takes one row at a time gets all its rows in the same threads."""
    for loop, touched in loops.items():
        for access in (access for access in touched if access.buffer not in layouts):
            pattern, shape = _pattern(loop, access) or [], access.buffer.shape
            walkers = [walker for walker, _ in pattern]
            rows = [axis for axis, walker in enumerate(walkers) if walker is None and shape[axis] > 1]
            walked = [
                (loop.extents[w], shift) == (n, 0)
                for (w, shift), n in zip(pattern, shape, strict=False)
                if w is not None
            ]
            if not rows or len(walked) < len(loop.vars) or not all(walked):
                continue
            one = (loop.layout or coalesced_for(loop)).rearranged(walkers)
            registers = *one.register_digits, *(Digit(axis, 1, shape[axis]) for axis in reversed(rows))
            whole = Layout(shape, one.thread_digits, registers, one.origin)
            if whole.threads * whole.registers <= 2 * math.prod(shape):  # so few threads are left idle
                layouts[access.buffer] = whole
                return True
    return False


def _reshapes(loop: Parallel, touched: list[Access]) -> bool:
    """Whether it only moves registers under another shape. The loops that move memory know better how to share it."""
    in_registers = not any(access.buffer.in_memory for access in accesses(loop.body))
    is_irregular = any(len(x.buffer.shape) < len(loop.vars) and _pattern(loop, x) is None for x in touched)
    return in_registers and is_irregular


def _weight(loop: Parallel) -> tuple[int, int, int]:
    """Among loops of one size, the one that loads the narrowest elements needs the longest runs."""
    sizes = (x.buffer.dtype.bytes for x in accesses(loop.body) if x.buffer.in_memory and not x.writes)
    return sum(extent > 1 for extent in loop.extents), math.prod(loop.extents), -min(sizes, default=16)


def coalesced_for(loop: Parallel) -> Layout:
    in_memory = [access.buffer for access in accesses(loop.body) if access.buffer.in_memory]
    run = 16 // min((buffer.dtype.bytes for buffer in in_memory), default=4)
    panels = [buffer.shared_layout.swizzle for buffer in in_memory if buffer.shared_layout]
    # Eight threads cover a 128-byte line; spreading a warp over more rows leaves each thread fewer of them.
    return coalesced_layout(loop.extents, loop.threads.count, run, 8 if any(panels) else 1024)

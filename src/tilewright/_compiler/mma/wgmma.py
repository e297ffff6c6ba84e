"""The rules of `wgmma`: its shapes, its operands' layouts, and which groups a wait ends."""

from collections.abc import Iterator

from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.instructions.wgmma import OPERAND_TYPES, STEP_BYTES
from tilewright._ir.integers import cdiv
from tilewright._ir.layouts import Layout, matrix_layout
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Break, Continue, For, If, Loop, Role, Stmt, WaitWgmma, Wgmma

_OLDEST = 8  # no wait leaves more groups than this pending


def _matrix_shape(region: Region, transposed: bool) -> tuple[int, int]:
    rank = len(region.buffer.shape)
    if region.axes[-2:] != (rank - 2, rank - 1) or any(extent != 1 for extent in region.shape[:-2]):
        raise KernelError(f"an operand must be a matrix on the last two axes of `{region.buffer.name}`")
    rows, columns = region.shape[-2:]
    if not isinstance(rows, int) or not isinstance(columns, int):
        raise KernelError(f"the extents of the operand `{region.buffer.name}` must be known at build time")
    return (columns, rows) if transposed else (rows, columns)


def gemm_shape(gemm: Wgmma, may_repeat: bool = True) -> tuple[int, int, int]:
    """m, n and k. A shared `a` of 8 rows is repeated down an accumulator of 64."""
    (m, n), (rows, k) = _matrix_shape(gemm.c, False), _matrix_shape(gemm.a, gemm.transpose_a)
    repeats = may_repeat and (rows, m) == (8, 64) and gemm.a.buffer.scope is Scope.SHARED and not gemm.transpose_a
    if (rows != m and not repeats) or _matrix_shape(gemm.b, gemm.transpose_b) != (k, n):
        raise KernelError(f"cannot multiply {(rows, k)} by {_matrix_shape(gemm.b, gemm.transpose_b)} into {(m, n)}")
    return m, n, k


def warpgroup_split(gemm: Wgmma) -> tuple[int, int]:
    """Among how many warpgroups the accumulator's rows and its columns are divided."""
    groups, blocks = gemm.threads.count // 128, gemm.c.buffer.shape[0] // 64
    down = max(count for count in range(1, groups + 1) if groups % count == 0 and blocks % count == 0)
    return down, groups // down


def instruction_width(gemm: Wgmma) -> int:
    columns = gemm_shape(gemm)[1] // warpgroup_split(gemm)[1]
    parts = cdiv(columns, 256)
    if columns % parts or columns // parts not in OPERAND_TYPES[gemm.a.dtype].widths:
        raise KernelError(f"no wgmma for {gemm.a.dtype} has n = {columns}: it takes multiples of 8 (16 for integers)")
    return columns // parts


def _check(gemm: Wgmma) -> None:
    a, b, c, threads = gemm.a, gemm.b, gemm.c, gemm.threads
    if not threads.runs_as_whole(128):
        raise KernelError(f"wgmma needs whole warpgroups of 128 threads that run together, but here {threads} may run")
    kind = OPERAND_TYPES.get(a.dtype)
    mixable = a.dtype.bits == b.dtype.bits == 8 and a.dtype.is_float == b.dtype.is_float and b.dtype in OPERAND_TYPES
    if kind is None or not (a.dtype is b.dtype or mixable):
        raise KernelError(f"no wgmma multiplies {a.dtype} by {b.dtype}")
    if c.buffer.scope is not Scope.FRAGMENT or c.dtype is not kind.accumulator or len(c.buffer.shape) != 2:
        raise KernelError(f"the accumulator `{c.buffer.name}` must be a two-dimensional {kind.accumulator} fragment")
    if b.buffer.scope is not Scope.SHARED or a.buffer.scope not in (Scope.SHARED, Scope.FRAGMENT):
        raise KernelError("wgmma reads b from shared memory, and a from there or from a fragment")
    m, _, k = gemm_shape(gemm)
    if m % 64 or k * a.dtype.bytes % STEP_BYTES or c.buffer.shape[1] % (8 * warpgroup_split(gemm)[1]):
        depth = STEP_BYTES // a.dtype.bytes
        raise KernelError(f"no wgmma has the shape {gemm_shape(gemm)}: it takes multiples of (64, 8, {depth})")
    if (gemm.transpose_a or not gemm.transpose_b) and not kind.transposable:
        raise KernelError(f"wgmma reads {a.dtype} only with k contiguous: a as (m, k), and b as (n, k), transposed")
    if a.buffer.scope is Scope.FRAGMENT and (gemm.transpose_a or len(a.buffer.shape) != 2):
        raise KernelError(f"wgmma takes the fragment `{a.buffer.name}` only as (m, k)")
    instruction_width(gemm)


def operand_layouts(gemm: Wgmma) -> Iterator[tuple[Buffer, Layout]]:
    _check(gemm)
    down, across = warpgroup_split(gemm)
    rows, columns = gemm.c.buffer.shape
    yield gemm.c.buffer, matrix_layout(rows, columns, 2, down, across)
    if gemm.a.buffer.scope is Scope.FRAGMENT:
        rows, columns = gemm.a.buffer.shape
        whole = matrix_layout(rows, columns, 4 // gemm.a.dtype.bytes, down)
        yield gemm.a.buffer, whole.copied(across)


Running = dict[Buffer, set[int]]  # for each fragment, how many groups may have been committed since its own


def _merged(*states: Running) -> Running:
    return {buffer: set().union(*(state.get(buffer, ()) for state in states)) for s in states for buffer in s}


def mark_finished_wgmmas(body: list[Stmt]) -> None:
    """Tells each wait which fragments it hands back, so that their uses stay behind it."""
    _follow(body, {}, [])


def _follow(block: list[Stmt], running: Running, exits: list[Running]) -> Running:
    for stmt in block:
        match stmt:
            case Wgmma():
                older = {buffer: {min(age + 1, _OLDEST) for age in ages} for buffer, ages in running.items()}
                used = [x.buffer for x in (stmt.c, stmt.a) if x.buffer.scope is Scope.FRAGMENT]
                running = _merged(older, {buffer: {0} for buffer in used})
            case WaitWgmma():
                left = {buffer: {age for age in ages if age < stmt.pending} for buffer, ages in running.items()}
                ended = [buffer for buffer in running if left[buffer] != running[buffer] and 0 not in left[buffer]]
                stmt.finished = tuple(dict.fromkeys((*stmt.finished, *ended)))
                running = {buffer: ages for buffer, ages in left.items() if ages}
            case If():
                running = _merged(*(_follow(inner, running, exits) for inner in stmt.blocks))
            case For() | Loop():
                inner_exits: list[Running] = []
                while (grown := _merged(running, _follow(stmt.body, running, inner_exits), *inner_exits)) != running:
                    running = grown
            case Role():
                _follow(stmt.body, running, exits)
            case Break() | Continue():
                exits.append(running)
    return running

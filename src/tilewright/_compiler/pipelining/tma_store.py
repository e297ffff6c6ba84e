"""Stores a block's results by TMA. An accumulator first passes through the shared memory that its loop has left."""

from tilewright._compiler.analysis.accesses import may_change, own_footprint, touched_by
from tilewright._compiler.lowering.tma import fits_tma
from tilewright._compiler.normalize.copies import paired_extents, with_extents
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.expr import expand
from tilewright._ir.instructions.tma import TmaStoreWait
from tilewright._ir.layouts import SharedLayout
from tilewright._ir.program import Program, shared_tile
from tilewright._ir.statements import Copy, Stmt, TmaCopy, Wgmma, walk


def store_by_tma(program: Program, body: list[Stmt], staged_tiles: frozenset[Buffer], shared_bytes: int) -> None:
    """`body` is the consumers' part. Only its own statements count: in a loop, one store could overtake another."""
    accumulators = {stmt.c.buffer for stmt in walk(body) if isinstance(stmt, Wgmma)}
    for copy in [stmt for stmt in body if isinstance(stmt, Copy) and _is_final(stmt, program)]:
        assert isinstance(copy.source, Region)
        position, tile, staged = body.index(copy), copy.source, None
        with builder.into([]) as stores, builder.standing_for(copy):
            target = with_extents(copy.target, paired_extents(tile, copy.target))
            if tile.buffer in accumulators and tile.is_whole:
                layout = SharedLayout.widest(tile.shape, target.dtype.bytes)
                if _has_room(program, layout.bytes, staged_tiles - touched_by(body[position:]), shared_bytes):
                    staged = shared_tile(f"{tile.buffer.name}_staged", target.dtype, layout, copy.site)
                    tile = builder.emit(Copy(tile, staged.region)).target
            if tile.buffer.shared_layout is None or not fits_tma(program, target, tile, stores=True):
                continue
            builder.emit(TmaCopy(tile, target, elect=True))
            builder.call(TmaStoreWait(0))
        body[position : position + 1] = stores
        if staged:
            program.tiles.append(staged)
            staged.is_temporary = True


def _has_room(program: Program, size: int, spare: frozenset[Buffer], shared_bytes: int) -> bool:
    """Whether a new tile fits on a spare one, or leaves room for a second block even so."""
    growth = size - max((tile.bytes for tile in spare), default=0)
    return growth <= 0 or sum(tile.bytes for tile in program.tiles) + growth <= shared_bytes // 2 - 1024


def _is_final(copy: Copy, program: Program) -> bool:
    """Whether it stores whole chunks of 16 bytes, to a tensor that nothing else in the kernel touches."""
    tensor = copy.target.buffer
    if tensor.scope is not Scope.GLOBAL or not isinstance(copy.source, Region) or not tensor.shape:
        return False
    if expand(arith.lift(tensor.shape[-1])).multiple * tensor.dtype.bytes % 16:
        return False
    others: set[Buffer] = {x for stmt in walk(program.body) if stmt is not copy for x, _ in own_footprint(stmt)}
    return all(start.lo >= 0 for start in copy.target.starts) and not may_change(tensor, others)

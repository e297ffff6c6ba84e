"""Finds the copies that may run early: those that refill a whole shared tile whose old contents nobody reads again."""

from collections import defaultdict
from dataclasses import dataclass, replace

from tilewright._compiler.analysis.accesses import own_footprint, touched_by, viewed_in
from tilewright._compiler.analysis.control_flow import leaves_its_loop
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._compiler.normalize.copies import paired_extents, with_extents
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Region, Scope
from tilewright._ir.expr import Expr
from tilewright._ir.program import Program, shared_tile
from tilewright._ir.statements import Copy, Fill, For, Loop, Parallel, Stmt, walk


@dataclass(eq=False)
class Refill:
    """A copy from global memory, and the positions in its block of the statements that use what it brings."""

    copy: Copy
    block: list[Stmt]
    uses: list[int]
    loop: For | Loop | None  # the nearest one around it

    @property
    def tile(self) -> Buffer:
        return self.copy.target.buffer

    @property
    def source(self) -> Region:
        """With the tile's extents wherever its own are not known."""
        source = self.copy.source
        assert isinstance(source, Region)
        with builder.standing_for(self.copy):
            return with_extents(source, paired_extents(source, self.copy.target))


def _overwritten(stmt: Stmt) -> Buffer | None:
    """The shared tile that a statement writes in full, without reading it."""
    if not isinstance(stmt, Copy | Fill):
        return None
    target, tile = stmt.target, stmt.target.buffer
    reads = any(buffer is tile and not changes for buffer, changes in own_footprint(stmt))
    return tile if tile.scope is Scope.SHARED and tile.parent is None and target.is_whole and not reads else None


class _Finder:
    def __init__(self) -> None:
        self.refills: list[Refill] = []
        self.carried: set[Buffer] = set()  # tiles whose contents may outlive the block that wrote them

    def visit(self, block: list[Stmt], filled: frozenset[Buffer], loop: For | Loop | None) -> None:
        here: dict[Buffer, Refill | None] = {}
        for position, stmt in enumerate(block):
            tile = _overwritten(stmt)
            for buffer in touched_by([stmt]) - {tile}:
                if refill := here.get(buffer):
                    refill.uses.append(position)
            self.carried |= {buffer for buffer, _ in own_footprint(stmt)} - filled - set(here) - {tile}
            if tile in filled:
                self.carried.add(tile)
            if tile:
                here[tile] = None
                if isinstance(stmt, Copy) and _is_plain_load(stmt):
                    self.refills.append(Refill(stmt, block, [], loop))
                    here[tile] = self.refills[-1]
            for inner in stmt.blocks:
                self.visit(inner, filled | set(here), stmt if isinstance(stmt, For | Loop) else loop)


def _is_plain_load(copy: Copy) -> bool:
    source = copy.source
    if not isinstance(source, Region) or copy.asynchronous or copy.threads.divergent:
        return False
    return (
        source.buffer.scope is Scope.GLOBAL and source.dtype is copy.target.dtype and source.buffer.safe_value is None
    )


def _named_otherwise(program: Program) -> set[Buffer]:
    """Tiles that views or atomics reach by their address, which cannot follow them into a pipeline."""
    found: set[Buffer] = set()
    by_address = defaultdict(list, {tile.address: [tile] for tile in program.tiles})
    for stmt in walk(program.body):
        found.update(tile for value in stmt.expressions() for var in value.free for tile in by_address[var])
    return found | viewed_in(program.body)


def find_refills(program: Program, left_alone: set[Buffer]) -> list[Refill]:
    finder = _Finder()
    finder.visit(program.body, frozenset(), None)
    excluded = finder.carried | left_alone | _named_otherwise(program)
    in_parallel = {inner for stmt in walk(program.body) if isinstance(stmt, Parallel) for inner in walk(stmt.body)}
    return [
        refill
        for refill in finder.refills
        if refill.uses
        and refill.tile not in excluded
        and refill.copy not in in_parallel
        and not any(leaves_its_loop(refill.block[refill.block.index(refill.copy) : refill.uses[-1] + 1]))
    ]


def staged_tile(program: Program, tile: Buffer, stages: int) -> Buffer:
    """As many of a tile as there are stages."""
    assert tile.shared_layout
    layout = replace(tile.shared_layout, shape=(stages, *tile.shape))
    program.tiles.append(shared_tile(tile.name, tile.dtype, layout, tile.site))
    return program.tiles[-1]


def drop_unused_tiles(program: Program, tiles: set[Buffer]) -> None:
    unused = tiles - touched_by(program.body)
    program.tiles = [tile for tile in program.tiles if tile not in unused]


class InStage(Rewriter):
    """Sends the accesses to a tile to one stage of its pipeline."""

    def __init__(self, tile: Buffer, staged: Buffer, stage: Expr) -> None:
        super().__init__()
        self.tile, self.staged, self.stage = tile, staged, arith.lift(stage)

    def element(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Load:
        return Load(self.staged, (self.stage, *indices)) if buffer is self.tile else Load(buffer, indices)

    def region(self, region: Region) -> Region:
        region = super().region(region)
        if region.buffer is not self.tile:
            return region
        axes = tuple(axis + 1 for axis in region.axes)
        return Region(self.staged, (self.stage, *region.starts), (1, *region.extents), axes)

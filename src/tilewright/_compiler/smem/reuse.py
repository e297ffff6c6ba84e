"""Lets tiles that are never in use at the same time lie on the same bytes of shared memory."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from tilewright._compiler.analysis.accesses import is_async_copy, own_footprint, touched_by
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir.buffers import Buffer, Scope, flattened
from tilewright._ir.dtypes import uint8
from tilewright._ir.expr import Var, constant
from tilewright._ir.layouts import SharedLayout
from tilewright._ir.program import Program, shared_tile
from tilewright._ir.statements import For, Let, Loop, Parallel, Role, Stmt, Store, TmaCopy, Wgmma, walk

_PLENTY = 48 * 1024  # up to here shared memory hardly limits how many blocks run, and tiles keep their own bytes


def tiles_of_the_author(program: Program) -> set[Buffer]:
    """The tiles whose accesses the author orders, so that the compiler cannot tell when they are free."""
    if program.is_scheduled:
        return set(program.tiles)
    asynchronous = (stmt for stmt in walk(program.body) if isinstance(stmt, TmaCopy | Wgmma) or is_async_copy(stmt))
    return {buffer for stmt in asynchronous for buffer, _ in own_footprint(stmt)}


def _overwritten_by(stmt: Stmt) -> set[Buffer]:
    """The tiles that it writes in full, with no look at what they held."""
    if not isinstance(stmt, Parallel) or stmt.threads.divergent:
        return set()
    whole = set()
    for store in (inner for inner in stmt.body if isinstance(inner, Store) and inner.buffer.scope is Scope.SHARED):
        tile = store.buffer
        in_order = constant(flattened(store.indices, tile.shape) - flattened(stmt.vars, stmt.extents)) == 0
        if in_order and math.prod(stmt.extents) * tile.dtype.bytes == tile.root.bytes:
            whole.add(tile.root)
    return whole - {buffer for inner in walk([stmt]) for buffer, changes in own_footprint(inner) if not changes}


def _never_carried(block: list[Stmt], used_elsewhere: set[Buffer]) -> set[Buffer]:
    """The tiles that one block overwrites, and then alone uses, so that no loop around it needs their contents."""
    found: set[Buffer] = set()
    uses = [touched_by([stmt]) for stmt in block]
    for at, stmt in enumerate(block):
        earlier = used_elsewhere.union(*uses[:at])
        found |= _overwritten_by(stmt) - earlier
        for inner in () if isinstance(stmt, Parallel) else stmt.blocks:
            beside = (touched_by(other) for other in stmt.blocks if other is not inner)
            own = (buffer for buffer, _ in own_footprint(stmt))
            found |= _never_carried(inner, earlier.union(own, *beside, *uses[at + 1 :]))
    return found


@dataclass
class _Life:
    """From which statement to which a tile matters, and in which role: only its barriers can hand the bytes on."""

    first: int
    last: int
    role: Role | None

    def meets(self, other: "_Life") -> bool:
        return self.role is not other.role or (self.first <= other.last and other.first <= self.last)


class _Lives:
    def __init__(self, body: list[Stmt], prefilled: Collection[Buffer], brief: set[Buffer]) -> None:
        self.clock, self.brief = 0, brief
        self.lives: dict[Buffer, _Life] = {}
        self.visit(body, None)
        for tile in prefilled:
            self.lives[tile].first = 0

    def visit(self, block: list[Stmt], role: Role | None) -> set[Buffer]:
        """Returns the buffers that the block touches."""
        touched: set[Buffer] = set()
        for stmt in block:
            start = self.clock = self.clock + 1
            used = {buffer for buffer, _ in own_footprint(stmt)}
            for buffer in used:
                life = self.lives.setdefault(buffer, _Life(start, start, role))
                life.last, life.role = start, role
            for inner in stmt.blocks:
                used |= self.visit(inner, stmt if isinstance(stmt, Role) else role)
            parted = any(x.threads != stmt.threads or x.threads.divergent for inner in stmt.blocks for x in inner)
            at_once = isinstance(stmt, Parallel) or (parted and not isinstance(stmt, Role))
            for buffer in used if at_once or isinstance(stmt, For | Loop) else ():
                life = self.lives[buffer]
                if at_once or not (buffer.is_temporary or buffer in self.brief) or life.first < start:
                    life.first, life.last = min(life.first, start), self.clock
            touched |= used
        return touched


def reuse_shared_memory(
    program: Program, left_alone: set[Buffer], users: list[Stmt], prefilled: Collection[Buffer], in_loops: bool = False
) -> None:
    """The tiles' lives are those in `users`. A producer fills the `prefilled` ones from the kernel's start.

    Sharing `in_loops`, within one iteration, saves more bytes at the price of more barriers.
    """
    lives = _Lives(users, prefilled, _never_carried(users, set()) if in_loops else set()).lives
    tight = sum(tile.bytes for tile in program.tiles) > _PLENTY
    movable = [tile for tile in program.tiles if tile in lives and tile not in left_alone]
    groups: list[list[Buffer]] = []
    for tile in sorted(movable, key=lambda tile: tile.bytes, reverse=True):
        if tight or tile.is_temporary:
            free = (group for group in groups if not any(lives[tile].meets(lives[other]) for other in group))
            if (group := next(free, None)) is None:
                groups.append(group := [])
            group.append(tile)
    moved: dict[Buffer, Buffer] = {}
    places: list[Stmt] = []
    for group in (group for group in groups if len(group) > 1):
        name = "` or `".join(dict.fromkeys(tile.name for tile in group))
        common = shared_tile(name, uint8, SharedLayout((group[0].bytes,), 1, 0), group[0].site)
        common.address.multiple = max(tile.address.multiple for tile in group)
        program.tiles = [tile for tile in program.tiles if tile not in group] + [common]
        for tile in group:
            assert isinstance(tile.address, Var)
            moved[tile] = replace(tile, parent=common)
            places.append(Let(tile.address, common.address, site=tile.site))
    if moved:
        program.body = places + Rewriter(buffers=moved).block(program.body)

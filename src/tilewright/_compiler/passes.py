"""The passes, in order."""

from contextlib import suppress
from dataclasses import replace

from tilewright._compiler.layout.convert_layout import insert_exchanges
from tilewright._compiler.layout.inference import infer_layouts
from tilewright._compiler.lowering.kernel import lower_to_threads
from tilewright._compiler.lowering.resources import OutOfSharedMemory
from tilewright._compiler.mma.registers import check_register_budgets
from tilewright._compiler.mma.select import choose_products
from tilewright._compiler.mma.wgmma import mark_finished_products
from tilewright._compiler.normalize.aliases import merge_aliases, overlapping_tensors
from tilewright._compiler.normalize.copies import expand_copies
from tilewright._compiler.normalize.hazards import split_updates
from tilewright._compiler.normalize.ownership import serialise_private_operations, share_fragments
from tilewright._compiler.normalize.parallel_loops import fix_fragment_indices, tidy_loops
from tilewright._compiler.normalize.rasterize import order_blocks
from tilewright._compiler.normalize.thread_sets import assign_teams
from tilewright._compiler.pipelining.candidates import find_refills
from tilewright._compiler.pipelining.cp_async import prefetch_in_loops
from tilewright._compiler.pipelining.pingpong import alternate_warpgroups
from tilewright._compiler.pipelining.warp_specialize import add_producer
from tilewright._compiler.smem.insert_barriers import insert_barriers
from tilewright._compiler.smem.reuse import share_memory, tiles_of_the_author
from tilewright._ir import builder
from tilewright._ir.program import HOPPER, Lowered, Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Compound, For, If, Stmt, Team, walk


def _cloned(block: list[Stmt]) -> list[Stmt]:
    clones = [replace(stmt) for stmt in block]
    for stmt in clones:
        if isinstance(stmt, Compound):
            stmt.body = _cloned(stmt.body)
        if isinstance(stmt, If):
            stmt.otherwise = _cloned(stmt.otherwise)
    return clones


def lower(traced: Program, architecture: str = HOPPER) -> Lowered:
    """Thread IR for a traced program, which stays as it is. Loops get as many of their stages as fit."""
    architecture = traced.target or architecture
    with builder.standing_for(Stmt(site=traced.site)):  # a failure that names no line of its own
        if not traced.is_scheduled and overlapping_tensors(traced):
            with suppress(KernelError):  # some threads cannot meet at a barrier, so their order is the author's
                return _deepest(traced, architecture, orders_aliases=True)
        return _deepest(traced, architecture, orders_aliases=False)


def _deepest(traced: Program, architecture: str, orders_aliases: bool) -> Lowered:
    for stages in range(max((stmt.stages for stmt in walk(traced.body) if isinstance(stmt, For)), default=0), 0, -1):
        try:
            return _lower(traced, architecture, stages, orders_aliases)
        except OutOfSharedMemory:
            continue
    return _lower(traced, architecture, 0, orders_aliases)


def _lower(traced: Program, architecture: str, most_stages: int, orders_aliases: bool) -> Lowered:
    program = replace(
        traced,
        body=_cloned(traced.body),
        tiles=list(traced.tiles),
        barriers=list(traced.barriers),
        temporaries=set(traced.temporaries),
    )
    left_alone = tiles_of_the_author(program)
    order_blocks(program)
    if orders_aliases:
        merge_aliases(program)
    serialise_private_operations(program)
    share_fragments(program)
    if not traced.is_scheduled:
        program.body = fix_fragment_indices(program.body)
    varies = assign_teams(program.body, Team(0, program.threads))
    if not traced.is_scheduled:
        program.body = split_updates(program.body, varies)
    choose_products(program, use_wgmma=architecture == HOPPER)
    if most_stages:
        refills = find_refills(program, left_alone)
        if not (architecture == HOPPER and program.may_specialize and add_producer(program, refills, most_stages)):
            prefetch_in_loops(program, refills, most_stages)
    program.body = tidy_loops(expand_copies(program.body))
    layouts = infer_layouts(program.body, varies)
    insert_exchanges(program, layouts, varies)
    share_memory(program, left_alone)
    insert_barriers(program.body, Team(0, program.threads), inferred=not traced.is_scheduled)
    if program.prefilled:
        alternate_warpgroups(program)
    mark_finished_products(program.body)
    check_register_budgets(program)
    return lower_to_threads(program, layouts, architecture)

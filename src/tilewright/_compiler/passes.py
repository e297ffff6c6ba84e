"""The passes, in order."""

from contextlib import suppress
from dataclasses import replace

from tilewright._compiler.layout.convert_layout import convert_layouts
from tilewright._compiler.layout.inference import infer_layouts
from tilewright._compiler.lowering.kernel import lower_to_threads
from tilewright._compiler.lowering.resources import OutOfSharedMemory
from tilewright._compiler.mma.registers import check_register_budgets
from tilewright._compiler.mma.select import select_mma
from tilewright._compiler.mma.wgmma import mark_finished_wgmmas
from tilewright._compiler.normalize.aliases import merge_aliases, overlapping_tensors
from tilewright._compiler.normalize.copies import expand_copies
from tilewright._compiler.normalize.hazards import split_updates
from tilewright._compiler.normalize.ownership import serialize_private_operations, share_fragments
from tilewright._compiler.normalize.parallel_loops import fix_fragment_indices, normalize_parallel_loops
from tilewright._compiler.normalize.rasterize import rasterize
from tilewright._compiler.normalize.thread_sets import assign_thread_sets
from tilewright._compiler.pipelining.candidates import find_refills
from tilewright._compiler.pipelining.cp_async import pipeline_with_cp_async
from tilewright._compiler.pipelining.pingpong import ping_pong
from tilewright._compiler.pipelining.warp_specialize import warp_specialize
from tilewright._compiler.smem.insert_barriers import insert_barriers
from tilewright._compiler.smem.reuse import reuse_shared_memory, tiles_of_the_author
from tilewright._ir import builder
from tilewright._ir.program import HOPPER, Lowered, Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Compound, For, If, Stmt, ThreadSet, walk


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
    rasterize(program)
    if orders_aliases:
        merge_aliases(program)
    serialize_private_operations(program)
    share_fragments(program)
    if not traced.is_scheduled:
        program.body = fix_fragment_indices(program.body)
    varies = assign_thread_sets(program.body, ThreadSet(0, program.threads))
    if not traced.is_scheduled:
        program.body = split_updates(program.body, varies)
    select_mma(program, use_wgmma=architecture == HOPPER)
    if most_stages:
        refills = find_refills(program, left_alone)
        if not (architecture == HOPPER and program.may_specialize and warp_specialize(program, refills, most_stages)):
            pipeline_with_cp_async(program, refills, most_stages)
    program.body = normalize_parallel_loops(expand_copies(program.body))
    layouts = infer_layouts(program.body, varies)
    convert_layouts(program, layouts, varies)
    reuse_shared_memory(program, left_alone)
    insert_barriers(program.body, ThreadSet(0, program.threads), inferred=not traced.is_scheduled)
    if program.prefilled:
        ping_pong(program)
    mark_finished_wgmmas(program.body)
    check_register_budgets(program)
    return lower_to_threads(program, layouts, architecture)

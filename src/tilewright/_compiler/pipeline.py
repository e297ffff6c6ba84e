"""The passes, in order."""

from dataclasses import replace

from tilewright._compiler.auto_sync import insert_barriers
from tilewright._compiler.budgets import check_register_budgets
from tilewright._compiler.copies import expand_copies
from tilewright._compiler.inference import infer_layouts
from tilewright._compiler.lowering import lower_to_threads
from tilewright._compiler.products import mark_finished_products
from tilewright._compiler.teams import assign_teams
from tilewright._ir.program import Lowered, Program
from tilewright._ir.statements import Compound, If, Stmt, Team


def _cloned(block: list[Stmt]) -> list[Stmt]:
    clones = [replace(stmt) for stmt in block]
    for stmt in clones:
        if isinstance(stmt, Compound):
            stmt.body = _cloned(stmt.body)
        if isinstance(stmt, If):
            stmt.otherwise = _cloned(stmt.otherwise)
    return clones


def lower(traced: Program) -> Lowered:
    """Thread IR for a traced program, which stays as it is."""
    program = replace(traced, body=_cloned(traced.body), tiles=list(traced.tiles))
    everyone = Team(0, program.threads)
    assign_teams(program.body, everyone)
    expand_copies(program.body)
    layouts = infer_layouts(program.body)
    insert_barriers(program.body, everyone)
    mark_finished_products(program.body)
    check_register_budgets(program)
    return lower_to_threads(program, layouts)

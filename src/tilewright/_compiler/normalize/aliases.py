"""Gives global tensors that may overlap a common parent, so that every later pass orders their accesses."""

from collections import defaultdict
from dataclasses import replace

from tilewright._compiler.analysis.accesses import changed_by, touched_by
from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir.buffers import Buffer, Scope
from tilewright._ir.program import Program, pointers_in


def _overlapping_tensors(program: Program) -> list[list[Buffer]]:
    """Those that lie in one parameter, or in parameters that overlap in this call, or at addresses from tables."""
    origins: dict[object, list[Buffer]] = defaultdict(list)
    for tensor in touched_by(program.body):
        if tensor.scope is Scope.GLOBAL:
            names = frozenset(var.name for var in pointers_in(tensor.address))
            origins[program.overlapping if names & program.overlapping else names].append(tensor)
    changed = changed_by(program.body)
    return [group for group in origins.values() if len(group) > 1 and not changed.isdisjoint(group)]


def merge_aliases(program: Program) -> None:
    views: dict[Buffer, Buffer] = {}
    for group in _overlapping_tensors(program):
        common = replace(group[0], name="` or `".join(sorted(tensor.name for tensor in group)))
        views |= {tensor: replace(tensor, parent=common) for tensor in group}
    if views:
        program.body = Rewriter(buffers=views).block(program.body)

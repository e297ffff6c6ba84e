"""Finds the ways out of a loop."""

from collections.abc import Iterator

from tilewright._ir.statements import Break, Continue, For, Loop, Stmt


def leaves_its_loop(block: list[Stmt]) -> Iterator[Stmt]:
    """The `break`s and `continue`s that belong to the loop around a block."""
    for stmt in block:
        if isinstance(stmt, Break | Continue):
            yield stmt
        elif not isinstance(stmt, For | Loop):
            for inner in stmt.blocks:
                yield from leaves_its_loop(inner)

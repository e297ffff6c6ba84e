"""Checks that a target has all that a kernel uses."""

from collections.abc import Iterator

from tilewright._ir.expr import Op
from tilewright._ir.operators import OPERATORS
from tilewright._ir.program import Lowered
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Call, Stmt, walk
from tilewright._ir.target import Feature, Target


def _needs(stmt: Stmt) -> Iterator[Feature | None]:
    if isinstance(stmt, Call):
        yield stmt.instruction.needs()
    yield from (OPERATORS[node.op].feature for node in stmt.nodes() if isinstance(node, Op) and node.op in OPERATORS)


def check_features(kernel: Lowered, target: Target) -> None:
    missing = [(stmt, x) for stmt in walk(kernel.body) for x in _needs(stmt) if x and not target.has(x)]
    if missing:
        # The kernel's opening only serves what its author wrote.
        stmt, feature = next((pair for pair in missing if pair[0].site != kernel.program.site), missing[0])
        what, who = feature.value
        raise KernelError(f"this needs {who}, for {what}, and the kernel is compiled for {target.name}", stmt.site)

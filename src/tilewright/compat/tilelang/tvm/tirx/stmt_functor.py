"""Passes of a program's own. The only statements that they see are its calls of `T.call_extern` with no result."""

from collections.abc import Callable
from typing import Any

from tilewright._compiler.analysis.rewriter import cloned
from tilewright._ir.expr import Const
from tilewright._ir.statements import Refused, Stmt, walk
from tilewright.compat._hooks.drop_in import NotOffered, not_offered

__getattr__ = not_offered(__name__)

Visitor = Callable[[Any], Any]


def post_order_visit(stmt: list[Stmt], fvisit: Visitor) -> None:
    for call in walk(stmt):
        if isinstance(call, Refused):
            fvisit(call)


def ir_transform(stmt: list[Stmt], preorder: Visitor | None, postorder: Visitor | None) -> list[Stmt]:
    """A visitor may keep a call, or replace it by the evaluation of a constant, which does nothing."""

    def is_dropped(call: Refused) -> bool:
        new = (preorder and preorder(call)) or (postorder and postorder(call)) or call
        if new is not call and not (isinstance(new, Refused) and isinstance(new.value, Const)):
            raise NotOffered("a pass that writes statements")
        return new is not call

    return cloned(stmt, lambda old: not (isinstance(old, Refused) and is_dropped(old)))

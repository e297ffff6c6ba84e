"""Expressions are shared by all threads, as when the tuner compiles side by side."""

from concurrent.futures import ThreadPoolExecutor

from tilewright._ir.dtypes import int32
from tilewright._ir.expr import Const, Expr


def test_another_thread_never_gets_a_half_built_node(monkeypatch):
    describe, seen = Expr._describe, []

    def interrupted(node, *args):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            seen.extend(pool.submit(lambda: (other := Const(918273, int32), other.dtype)).result())
        describe(node, *args)

    monkeypatch.setattr(Expr, "_describe", interrupted)
    assert Const(918273, int32) is seen[0] and seen[1] is int32

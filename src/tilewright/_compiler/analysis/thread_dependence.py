"""Finds the values that are each thread's own. Where in doubt, a value is the same in all threads."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from tilewright._compiler.analysis.accesses import own_footprint
from tilewright._ir.buffers import Buffer, Load, Scope
from tilewright._ir.expr import Expr, Op, Var, evaluate, expand
from tilewright._ir.instructions.memory import Atomic
from tilewright._ir.instructions.sync import MapToBlock
from tilewright._ir.instructions.warp import MatchAny, Shuffle
from tilewright._ir.statements import THREAD, Assign, Call, For, Let, Parallel, Stmt, ThreadSet


def in_each_thread(value: Expr, threads: ThreadSet) -> np.ndarray:
    """A function of the thread's index alone, with a row for each copy of the thread set."""
    indices = threads.first + np.arange(threads.count) + 128 * np.arange(threads.copies)[:, None]
    with np.errstate(all="ignore"):
        return np.broadcast_to(evaluate(value, {THREAD: indices.astype(np.int32)}), indices.shape)


class ThreadDependence:
    """Follows the thread's index through names, variables and local arrays, and the conditions on their updates."""

    def __init__(self, body: list[Stmt]) -> None:
        self.sources: dict[Var | Buffer, list[Expr | Buffer]] = defaultdict(list)
        self.addends: list[Expr] = []  # of the atomic sums outside parallel loops
        self._visit(body, [])

    def _visit(self, block: list[Stmt], conditions: list[Expr]) -> None:
        for stmt in block:
            operands: list[Expr | Buffer] = list(stmt.expressions())
            match stmt:
                case Let() | Assign(declares=True):
                    self.sources[stmt.var] += operands
                case For():
                    self.sources[stmt.var].append(stmt.start)
                case Assign():
                    self.sources[stmt.var] += [*operands, *conditions]
                case Call(instruction=Atomic(op=op)):
                    self.sources[stmt.results[0]].append(THREAD)
                    is_per_thread = not any(condition is THREAD for condition in conditions)
                    if op == "add" and is_per_thread and isinstance(addend := stmt.args[1], Expr):
                        self.addends.append(addend)
                case Call(instruction=Shuffle(mode="idx", width=32)):
                    pass
                case Call(instruction=Shuffle() | MatchAny() | MapToBlock()):
                    self.sources[stmt.results[0]] += operands
            arrays = [(buffer, changes) for buffer, changes in own_footprint(stmt) if buffer.scope is Scope.LOCAL]
            for changed in (buffer for buffer, changes in arrays if changes):
                self.sources[changed] += [*operands, *conditions, *(buffer for buffer, _ in arrays)]
            # Which iterations of a parallel loop a thread runs follows from its index.
            own = [THREAD] if isinstance(stmt, Parallel) and not stmt.is_one_operation else list(stmt.expressions())
            for inner in stmt.blocks:
                self._visit(inner, [*conditions, *own])

    @cached_property
    def summed(self) -> set[Var | Buffer]:
        """The variables and local arrays whose values an atomic adds up over the threads."""
        waiting: list[Expr | Buffer] = list(self.addends)
        found: set[Var | Buffer] = set()
        while waiting:
            if not isinstance(node := waiting.pop(), Var | Buffer):
                waiting += [node.buffer.root] if isinstance(node, Load) else node.args
            elif node not in found:
                found.add(node)
                waiting += self.sources[node]
        return found

    def differs(self, values: Iterable[Expr], threads: ThreadSet) -> bool:
        waiting: list[Expr | Buffer] = list(values)
        seen = set()
        while waiting:
            if id(node := waiting.pop()) in seen or (isinstance(node, Op) and node.op == "uniform"):
                continue
            seen.add(id(node))
            if isinstance(node, Expr) and node.pure and (plain := expand(node)).free == {THREAD}:
                results = in_each_thread(plain, threads)
                if (results != results[:, :1]).any():
                    return True
            elif isinstance(node, Var | Buffer):
                waiting += self.sources[node]
            else:
                waiting += (*node.args, *node.buffer.placing, node.buffer.root) if isinstance(node, Load) else node.args
        return False

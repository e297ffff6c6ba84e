"""Lays a kernel out as a list of steps, between which a path can wait, split or join another.

Only control flow that holds a wait or a jump is laid out; the rest stays inside single steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright._ir.expr import Op
from tilewright._ir.instructions.memory import AcquireLoad
from tilewright._ir.program import Lowered
from tilewright._ir.statements import Break, Call, Continue, Each, For, If, Let, Loop, Stmt, walk
from tilewright._simulator.actions import Action, Actions, Value, compile_value, operands
from tilewright._simulator.path import DivergentPath
from tilewright._simulator.ports import Place


@dataclass
class Step:
    """Waits out `obstacle`, runs `action`, and goes on: to `target` in the threads where `stays` is absent or false."""

    place: Place
    action: Action | None = None
    obstacle: Value | None = None
    together: int = 1
    stays: Value | None = None
    target: int | None = None
    gives_way: bool = False  # others get a turn after it, as they do after a wait
    spins: bool = False  # it ends a round of a loop that polls memory


class _Exits(NamedTuple):
    breaks: list[Step]
    continues: list[Step]


def _interrupts(stmt: Stmt) -> bool:
    return any(
        isinstance(inner, Loop | Break | Continue) or (isinstance(inner, Call) and inner.instruction.yields)
        for inner in walk([stmt])
    )


def _together(stmt: Stmt) -> int:
    """The threads that must reach it before any goes on. `T.uniform` is a shuffle."""
    has_shuffle = any(isinstance(node, Op) and node.op == "uniform" for node in stmt.nodes())
    return max(stmt.instruction.together if isinstance(stmt, Call) else 1, 32 if has_shuffle else 1)


class Steps:
    def __init__(self, kernel: Lowered) -> None:
        self._actions = Actions(kernel)
        self.sites = self._actions.sites
        self.steps: list[Step] = []
        self._lay_out(kernel.body, _Exits([], []))

    def _add(self, stmt: Stmt, **parts: object) -> Step:
        self.steps.append(Step(self._actions.place(stmt), **parts))  # type: ignore[arg-type]
        return self.steps[-1]

    def _land(self, *jumps: Step) -> None:
        for jump in jumps:
            jump.target = len(self.steps)

    def _lay_out(self, block: list[Stmt], exits: _Exits) -> None:
        for stmt in block:
            if not _interrupts(stmt):
                together = max(map(_together, walk([stmt])))
                if isinstance(stmt, If) and together > 1:  # only the threads that enter need to be together
                    self._branch(stmt, exits)
                else:
                    self._add(stmt, action=self._actions.statement(stmt), together=together)
            elif isinstance(stmt, Call):
                self._waiting_call(stmt)
            elif isinstance(stmt, If):
                self._branch(stmt, exits)
            elif isinstance(stmt, Break | Continue):
                exits[isinstance(stmt, Continue)].append(self._add(stmt))
            else:
                assert isinstance(stmt, For | Each | Loop)
                self._loop(stmt.as_loop() if isinstance(stmt, Each) else stmt)

    def _waiting_call(self, call: Call) -> None:
        instruction, args = call.instruction, operands(call)

        def announce(path: DivergentPath) -> None:
            instruction.announce(path, *args(path))

        def obstacle(path: DivergentPath) -> object:
            return instruction.obstacle(path, *args(path))

        if instruction.together > 1:
            self._add(call, action=announce, together=instruction.together)
        self._add(call, action=self._actions.statement(call), obstacle=obstacle)

    def _branch(self, stmt: If, exits: _Exits) -> None:
        skip = self._add(stmt, stays=compile_value(stmt.condition))
        self._lay_out(stmt.body, exits)
        if stmt.otherwise:
            skip, test = self._add(stmt), skip
            self._land(test)
            self._lay_out(stmt.otherwise, exits)
        self._land(skip)

    def _loop(self, stmt: For | Loop) -> None:
        exits = _Exits([], [])
        if isinstance(stmt, For):
            self._add(stmt, action=self._actions.statement(Let(stmt.var, stmt.start)))
        top = len(self.steps)
        if isinstance(stmt, For):
            exits.breaks.append(self._add(stmt, stays=compile_value(stmt.continues())))
        self._lay_out(stmt.body, exits)
        self._land(*exits.continues)
        advance = self._actions.statement(Let(stmt.var, stmt.var + stmt.step)) if isinstance(stmt, For) else None
        polls = any(isinstance(inner, Call) and isinstance(inner.instruction, AcquireLoad) for inner in walk(stmt.body))
        self._add(stmt, action=advance, target=top, gives_way=isinstance(stmt, Loop), spins=polls)
        self._land(*exits.breaks)

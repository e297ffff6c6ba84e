"""Turns expressions, and statements that never wait, into Python closures over a path."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright._ir.expr import Const, Expr, Op, Sum, Var, expand
from tilewright._ir.instructions.warp import require_whole_warps
from tilewright._ir.operators import meaning
from tilewright._ir.program import Lowered
from tilewright._ir.source import SimulationError, Site
from tilewright._ir.statements import (
    Assert,
    Assign,
    Call,
    Each,
    Fold,
    For,
    If,
    Let,
    Print,
    Read,
    Registers,
    Run,
    Stmt,
    Write,
    walk,
)
from tilewright._simulator.path import DivergentPath, Words
from tilewright._simulator.ports import Place
from tilewright._simulator.state import SHARED_START

Value = Callable[[DivergentPath], Any]
Action = Callable[[DivergentPath], Any]


def under(path: DivergentPath, test: Any, action: Action) -> Any:
    """Run an action in the threads that pass a test. Returns None if there are none."""
    if not test.ndim:
        return action(path) if test else None
    outer = path.mask
    mask = test & path.active()
    if not (running := np.count_nonzero(mask)):
        return None
    path.mask = outer if running == mask.size else mask
    result = action(path)
    path.mask = outer
    return result


def compile_value(node: Expr) -> Value:
    match node:
        case Const():
            number = node.dtype.numpy.type(node.value)
            return lambda path: number
        case Var():
            return lambda path: path.values[node]
        case Sum():
            return _sum(node)
        case Read():
            return _read(node)
    assert isinstance(node, Op)
    args, function = [compile_value(arg) for arg in node.args], meaning(node.op, node.dtype)
    if node.op == "uniform":
        return _uniform(node, args[0])
    if node.op in ("select", "and", "or") and not all(arg.pure for arg in node.args[1:]):
        return _lazy(node, args, function)
    if len(args) == 2:
        left, right = args
        return lambda path: function(left(path), right(path))
    return lambda path: function(*[arg(path) for arg in args])


def _uniform(node: Op, argument: Value) -> Value:
    def value(path: DivergentPath) -> Any:
        require_whole_warps(path, "T.uniform")  # it is a shuffle
        return node.dtype.numpy.type(path.uniform(argument(path)))

    return value


def _sum(node: Sum) -> Value:
    terms = [(compile_value(arg), factor) for arg, factor in zip(node.args, node.factors, strict=True)]
    offset = node.dtype.numpy.type(node.offset)

    def total(path: DivergentPath) -> Any:
        result = offset
        for term, factor in terms:
            result = result + (term(path) if factor == 1 else term(path) * factor)
        return result

    return total


def _lazy(node: Op, args: list[Value], function: Callable[..., Any]) -> Value:
    """A side that is not chosen must not touch memory."""
    zero = np.zeros((), node.dtype.numpy)

    def choose(path: DivergentPath) -> Any:
        test = args[0](path)
        tests = (test, ~test) if node.op == "select" else (test if node.op == "and" else ~test,)
        sides = [under(path, wanted, side) for wanted, side in zip(tests, args[1:], strict=True)]
        return function(test, *(zero if side is None else side for side in sides))

    return choose


def _read(node: Read) -> Value:
    space, where, dtype = node.space, compile_value(node.args[0]), node.dtype
    if isinstance(space, Registers):
        return lambda path: path.read_registers(path.group.array(space), where(path), dtype)

    def load(path: DivergentPath) -> Any:
        address = where(path)
        values = path.load(space, address, dtype.bytes).view(dtype.numpy)[..., 0]
        return values if address.ndim else values[path.active()][0]  # a uniform value stays a scalar

    return load


def _operand(arg: Expr | Run) -> Value:
    if isinstance(arg, Expr):
        return compile_value(arg)
    start = compile_value(arg.start)
    return lambda path: Words(path, path.group.array(arg.registers), start(path), arg.count)


def operands(call: Call) -> Callable[[DivergentPath], list[Any]]:
    args = [_operand(arg) for arg in call.args]
    return lambda path: [arg(path) for arg in args]


class Actions:
    def __init__(self, kernel: Lowered) -> None:
        self.sites: list[Site | None] = [None]
        self._tiles = {allocation.var: SHARED_START + allocation.offset for allocation in kernel.allocations}

    def place(self, stmt: Stmt) -> Place:
        named = frozenset().union(*(expand(value).free for value in stmt.expressions()))
        # A name without a definition may hide another tile's address.
        hidden = any(var not in self._tiles and var.hi == 1 << 28 for var in named)
        self.sites.append(stmt.site)
        owners = frozenset(self._tiles[var] for var in named if var in self._tiles and not hidden)
        return Place(stmt.site, len(self.sites) - 1, owners)

    def block(self, statements: list[Stmt]) -> Action:
        steps = [(self.place(stmt), self.statement(stmt)) for stmt in statements]

        def run(path: DivergentPath) -> None:
            for path.place, action in steps:
                action(path)

        return run

    def statement(self, stmt: Stmt) -> Action:
        match stmt:
            case Let() | Assign():
                return self._assignment(stmt)
            case Write():
                return self._write(stmt)
            case Call():
                return self._call(stmt)
            case If():
                return self._branch(stmt)
            case For():
                return self._loop(stmt)
            case Each():
                return self._array_operation(stmt)
            case Fold():
                return self._fold(stmt)
            case Print():
                return self._print(stmt)
        assert isinstance(stmt, Assert)
        condition = compile_value(stmt.condition)

        def check(path: DivergentPath) -> None:
            if (~condition(path) & path.active()).any():
                raise SimulationError("assertion", stmt.message)

        return check

    @staticmethod
    def _assignment(stmt: Let | Assign) -> Action:
        var, value, fresh = stmt.var, compile_value(stmt.value), isinstance(stmt, Let) or stmt.declares

        def assign(path: DivergentPath) -> None:
            new = value(path)
            partly = not fresh and path.mask is not path.members
            path.values[var] = np.where(path.active(), new, path.values[var]) if partly else new

        return assign

    @staticmethod
    def _write(stmt: Write) -> Action:
        space, where, value, dtype = stmt.space, compile_value(stmt.where), compile_value(stmt.value), stmt.value.dtype
        if isinstance(space, Registers):
            return lambda path: path.group.array(space).set(where(path), value(path), dtype, path.mask)
        return lambda path: path.store(space, where(path), np.array(value(path), order="C")[..., None].view(np.uint8))

    @staticmethod
    def _call(stmt: Call) -> Action:
        args, simulate = operands(stmt), stmt.instruction.simulate

        def call(path: DivergentPath) -> None:
            result = simulate(path, *args(path))
            for var in stmt.results:
                path.values[var] = result

        return call

    @staticmethod
    def _print(stmt: Print) -> Action:
        values = [compile_value(value) for value in stmt.values]
        forms = [*("g" if value.dtype.is_float else "d" for value in stmt.values), ""]

        def show(path: DivergentPath) -> None:
            running, *numbers = np.broadcast_arrays(path.active(), *(value(path) for value in values))
            for place in zip(*np.nonzero(running), strict=True) if path.gpu.prints else ():
                items = [*(x[place].item() for x in numbers), ""]
                print("".join(f"{text}{x:{form}}" for text, x, form in zip(stmt.texts, items, forms, strict=True)))

        return show

    def _branch(self, stmt: If) -> Action:
        condition, body = compile_value(stmt.condition), self.block(stmt.body)
        otherwise = self.block(stmt.otherwise) if stmt.otherwise else None

        def branch(path: DivergentPath) -> None:
            test = condition(path)
            under(path, test, body)
            if otherwise:
                under(path, ~test, otherwise)

        return branch

    def _loop(self, stmt: For) -> Action:
        start, step, continues = map(compile_value, (stmt.start, stmt.step, stmt.continues()))
        var, body = stmt.var, self.block(stmt.body)

        def iteration(path: DivergentPath) -> bool:
            body(path)
            return True

        def loop(path: DivergentPath) -> None:
            path.values[var] = start(path)
            while under(path, continues(path), iteration):
                path.values[var] = path.values[var] + step(path)

        return loop

    def _array_operation(self, stmt: Each) -> Action:
        body, iterations = self.block(stmt.body), np.arange(stmt.count, dtype=np.int32)[:, None]
        # An atomic acts once an iteration even where its operands are the same in all iterations.
        counts_iterations = any(isinstance(x, Print) or (isinstance(x, Call) and x.writes) for x in walk(stmt.body))

        def run(path: DivergentPath) -> None:
            path.values[stmt.var], outer = iterations, path.mask
            if counts_iterations:
                path.mask = np.broadcast_to(path.active(), (stmt.count, 128))
            body(path)
            path.mask = outer

        return run

    @staticmethod
    def _fold(stmt: Fold) -> Action:
        value, initial = compile_value(stmt.value), compile_value(stmt.initial)
        combine = meaning(stmt.op, stmt.var.dtype)
        iterations = np.arange(stmt.count, dtype=np.int32)[:, None, None]
        assert isinstance(combine, np.ufunc)

        def fold(path: DivergentPath) -> None:
            path.values[stmt.vars[0]] = iterations
            terms, first = value(path), initial(path)
            shape = np.broadcast_shapes(terms.shape, first.shape, (stmt.count, 1, 128))
            stacked = np.concatenate([np.broadcast_to(first, (1, *shape[1:])), np.broadcast_to(terms, shape)])
            result = combine.reduce(stacked, axis=0, dtype=stacked.dtype)
            path.values[stmt.var] = result[0] if len(result) == 1 else result

        return fold

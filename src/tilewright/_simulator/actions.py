"""Turns expressions, and statements that never wait, into Python closures over a strand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright._ir.expr import Const, Expr, Op, Sum, Var, expand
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
from tilewright._simulator.state import SHARED_START
from tilewright._simulator.strand import Place, Strand, Words

Value = Callable[[Strand], Any]
Action = Callable[[Strand], Any]


def under(strand: Strand, test: Any, action: Action) -> Any:
    """Run an action in the threads that pass a test. Returns None if there are none."""
    if not test.ndim:
        return action(strand) if test else None
    outer = strand.mask
    mask = test & strand.active()
    if not mask.any():
        return None
    strand.mask = outer if mask.all() else mask
    result = action(strand)
    strand.mask = outer
    return result


def compile_value(node: Expr) -> Value:
    match node:
        case Const():
            number = node.dtype.numpy.type(node.value)
            return lambda strand: number
        case Var():
            return lambda strand: strand.values[node]
        case Sum():
            return _sum(node)
        case Read():
            return _read(node)
    assert isinstance(node, Op)
    args, function = [compile_value(arg) for arg in node.args], meaning(node.op, node.dtype)
    if node.op == "uniform":
        return lambda strand: node.dtype.numpy.type(strand.uniform(args[0](strand)))
    if node.op in ("select", "and", "or") and not all(arg.pure for arg in node.args[1:]):
        return _lazy(node, args, function)
    if len(args) == 2:
        left, right = args
        return lambda strand: function(left(strand), right(strand))
    return lambda strand: function(*[arg(strand) for arg in args])


def _sum(node: Sum) -> Value:
    terms = [(compile_value(arg), factor) for arg, factor in zip(node.args, node.factors, strict=True)]
    offset = node.dtype.numpy.type(node.offset)

    def total(strand: Strand) -> Any:
        result = offset
        for term, factor in terms:
            result = result + (term(strand) if factor == 1 else term(strand) * factor)
        return result

    return total


def _lazy(node: Op, args: list[Value], function: Callable[..., Any]) -> Value:
    """A side that is not chosen must not touch memory."""
    zero = np.zeros((), node.dtype.numpy)

    def choose(strand: Strand) -> Any:
        test = args[0](strand)
        tests = (test, ~test) if node.op == "select" else (test if node.op == "and" else ~test,)
        sides = [under(strand, wanted, side) for wanted, side in zip(tests, args[1:], strict=True)]
        return function(test, *(zero if side is None else side for side in sides))

    return choose


def _read(node: Read) -> Value:
    space, where, dtype = node.space, compile_value(node.args[0]), node.dtype
    if isinstance(space, Registers):
        return lambda strand: strand.read_registers(strand.group.array(space), where(strand), dtype)

    def load(strand: Strand) -> Any:
        address = where(strand)
        values = strand.load(space, address, dtype.bytes).view(dtype.numpy)[..., 0]
        return values if address.ndim else values[strand.active()][0]  # a uniform value stays a scalar

    return load


def _operand(arg: Expr | Run) -> Value:
    if isinstance(arg, Expr):
        return compile_value(arg)
    start = compile_value(arg.start)
    return lambda strand: Words(strand, strand.group.array(arg.registers), start(strand), arg.count)


def operands(call: Call) -> Callable[[Strand], list[Any]]:
    args = [_operand(arg) for arg in call.args]
    return lambda strand: [arg(strand) for arg in args]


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

        def run(strand: Strand) -> None:
            for strand.place, action in steps:
                action(strand)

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

        def check(strand: Strand) -> None:
            if (~condition(strand) & strand.active()).any():
                raise SimulationError("assertion", stmt.message)

        return check

    @staticmethod
    def _assignment(stmt: Let | Assign) -> Action:
        var, value, fresh = stmt.var, compile_value(stmt.value), isinstance(stmt, Let) or stmt.declares

        def assign(strand: Strand) -> None:
            new = value(strand)
            partly = not fresh and strand.mask is not strand.members
            strand.values[var] = np.where(strand.active(), new, strand.values[var]) if partly else new

        return assign

    @staticmethod
    def _write(stmt: Write) -> Action:
        space, where, value, dtype = stmt.space, compile_value(stmt.where), compile_value(stmt.value), stmt.value.dtype
        if isinstance(space, Registers):
            return lambda strand: strand.group.array(space).set(where(strand), value(strand), dtype, strand.mask)
        return lambda strand: strand.store(
            space, where(strand), np.array(value(strand), order="C")[..., None].view(np.uint8)
        )

    @staticmethod
    def _call(stmt: Call) -> Action:
        args, simulate = operands(stmt), stmt.instruction.simulate

        def call(strand: Strand) -> None:
            result = simulate(strand, *args(strand))
            for var in stmt.results:
                strand.values[var] = result

        return call

    @staticmethod
    def _print(stmt: Print) -> Action:
        values = [compile_value(value) for value in stmt.values]
        forms = [*("g" if value.dtype.is_float else "d" for value in stmt.values), ""]

        def show(strand: Strand) -> None:
            running, *numbers = np.broadcast_arrays(strand.active(), *(value(strand) for value in values))
            for place in zip(*np.nonzero(running), strict=True) if strand.gpu.prints else ():
                items = [*(x[place].item() for x in numbers), ""]
                print("".join(f"{text}{x:{form}}" for text, x, form in zip(stmt.texts, items, forms, strict=True)))

        return show

    def _branch(self, stmt: If) -> Action:
        condition, body = compile_value(stmt.condition), self.block(stmt.body)
        otherwise = self.block(stmt.otherwise) if stmt.otherwise else None

        def branch(strand: Strand) -> None:
            test = condition(strand)
            under(strand, test, body)
            if otherwise:
                under(strand, ~test, otherwise)

        return branch

    def _loop(self, stmt: For) -> Action:
        start, step, continues = map(compile_value, (stmt.start, stmt.step, stmt.continues()))
        var, body = stmt.var, self.block(stmt.body)

        def turn(strand: Strand) -> bool:
            body(strand)
            return True

        def loop(strand: Strand) -> None:
            strand.values[var] = start(strand)
            while under(strand, continues(strand), turn):
                strand.values[var] = strand.values[var] + step(strand)

        return loop

    def _array_operation(self, stmt: Each) -> Action:
        body, turns = self.block(stmt.body), np.arange(stmt.count, dtype=np.int32)[:, None]
        # An atomic acts once a turn even where its operands are the same in all turns.
        counts_turns = any(isinstance(x, Print) or (isinstance(x, Call) and x.writes) for x in walk(stmt.body))

        def run(strand: Strand) -> None:
            strand.values[stmt.var], outer = turns, strand.mask
            if counts_turns:
                strand.mask = np.broadcast_to(strand.active(), (stmt.count, 128))
            body(strand)
            strand.mask = outer

        return run

    @staticmethod
    def _fold(stmt: Fold) -> Action:
        value, initial, combine = (
            compile_value(stmt.value),
            compile_value(stmt.initial),
            meaning(stmt.op, stmt.var.dtype),
        )
        turns = np.arange(stmt.count, dtype=np.int32)[:, None, None]
        assert isinstance(combine, np.ufunc)

        def fold(strand: Strand) -> None:
            strand.values[stmt.vars[0]] = turns
            terms, first = value(strand), initial(strand)
            shape = np.broadcast_shapes(terms.shape, first.shape, (stmt.count, 1, 128))
            stacked = np.concatenate([np.broadcast_to(first, (1, *shape[1:])), np.broadcast_to(terms, shape)])
            result = combine.reduce(stacked, axis=0, dtype=stacked.dtype)
            strand.values[stmt.var] = result[0] if len(result) == 1 else result

        return fold

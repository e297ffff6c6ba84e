"""Runs a program's statements. All threads of a block finish one statement before any starts the next."""

import ast
import itertools
import math
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np

from reference import scalars
from reference.dtypes import DTYPES, INT32, Undefined
from reference.functions import values_of
from reference.memory import Accesses, Buffer, Machine, region
from reference.namespace import Parallel, language
from reference.scalars import EitherZero, Value, convert, skipping
from reference.syntax import name_in_T, parse
from reference.warps import COLLECTIVE

_MOST_ITERATIONS = 10_000  # of a `while`, before it counts as endless
_SPELLED_OUT = {
    "_select": scalars.select,
    "_and": scalars.logical_and,
    "_or": scalars.logical_or,
    "_not": scalars.logical_not,
    "_region": region,
    "_index": np.s_,
}


@dataclass
class Result:
    """A tensor after the launch. Each element of a correct run lies within `errors` of `values`.

    Where the error is 0 it has the same bits, or both are NaN. Where it is infinite, the language promises nothing.
    """

    values: np.ndarray
    errors: np.ndarray


@dataclass(eq=False)
class Frame:
    """One thread's names, and the `break`, `continue` or `return` that it is carrying out."""

    thread: int
    names: dict
    jump: type | None = None
    result: object = None


@dataclass
class Macro:
    interpreter: "Interpreter"
    definition: ast.FunctionDef
    names: dict

    def frame(self, thread, arguments):
        parameters = [parameter.arg for parameter in self.definition.args.args]
        return Frame(thread, self.names | dict(zip(parameters, arguments, strict=True)))

    def __call__(self, *arguments):
        """Within an expression, each thread runs it alone."""
        frame = self.frame(self.interpreter.machine.thread, arguments)
        self.interpreter.run(self.definition.body, [frame])
        return frame.result


class Interpreter:
    def __init__(self, backwards):
        self.machine = Machine()
        self.order = slice(None, None, -1 if backwards else 1)
        self.compiled = cache(_compile)

    def value(self, node, frame):
        self.machine.thread, self.machine.tiles_taken = frame.thread, 0
        return eval(self.compiled(node), frame.names)

    def bind(self, target, value, frame):
        if isinstance(target, ast.Name):
            frame.names[target.id] = value
        else:
            for part, item in zip(target.elts, value, strict=True):
                self.bind(part, item, frame)

    def run(self, statements, frames):
        for statement in statements:
            frames = [frame for frame in frames if frame.jump is None]
            if frames:
                getattr(self, f"run_{type(statement).__name__}", self.run_simple)(statement, frames)

    def run_simple(self, statement, frames):
        machine = self.machine
        machine.tiles, machine.was_collective = [], False
        for frame in frames:
            self.value(statement, frame)
            if machine.was_collective:
                break
        machine.commit()

    def run_Assign(self, statement, frames):
        if (function := COLLECTIVE.get(name_in_T(statement.value))) is None:
            self.run_simple(statement, frames)
            return
        calls = {frame.thread: [self.value(x, frame) for x in statement.value.args] for frame in frames}
        for frame in frames:
            first = frame.thread // 32 * 32
            warp = [calls[thread] for thread in range(first, first + 32)]
            self.bind(statement.targets[0], function(warp, frame.thread - first), frame)

    def run_Expr(self, statement, frames):
        call = statement.value
        callee = frames[0].names.get(getattr(call.func, "id", None)) if isinstance(call, ast.Call) else None
        if not isinstance(callee, Macro):
            self.run_simple(statement, frames)
            return
        inner = [callee.frame(frame.thread, [self.value(x, frame) for x in call.args]) for frame in frames]
        self.run(callee.definition.body, inner)

    def run_FunctionDef(self, statement, frames):
        if "macro" not in map(name_in_T, statement.decorator_list):
            self.run_simple(statement, frames)
            return
        for frame in frames:
            frame.names[statement.name] = Macro(self, statement, frame.names)

    def run_Import(self, statement, frames):
        """`T` and `SimpleNamespace` are bound already."""

    run_ImportFrom = run_Import

    def run_AnnAssign(self, statement, frames):
        """A tensor's annotation, in the eager style."""

    def run_Break(self, statement, frames):
        for frame in frames:
            frame.jump = type(statement)

    run_Continue = run_Break

    def run_Return(self, statement, frames):
        for frame in frames:
            frame.result, frame.jump = self.value(statement.value, frame), ast.Return

    def run_If(self, statement, frames):
        picks = [bool(self.value(statement.test, frame)) for frame in frames]
        self.run(statement.body, [frame for frame, picked in zip(frames, picks, strict=True) if picked])
        self.run(statement.orelse, [frame for frame, picked in zip(frames, picks, strict=True) if not picked])

    def iterate(self, body, frames):
        """Runs one iteration, and returns the threads that stay in the loop."""
        self.run(body, frames)
        staying = [frame for frame in frames if frame.jump in (None, ast.Continue)]
        for frame in frames:
            if frame.jump is not ast.Return:
                frame.jump = None
        return staying

    def run_While(self, statement, frames):
        for _ in range(_MOST_ITERATIONS):
            frames = [frame for frame in frames if self.value(statement.test, frame)]
            if not frames or skipping.get():
                return
            frames = self.iterate(statement.body, frames)
        raise Undefined("a loop does not end")

    def run_For(self, statement, frames):
        first = self.value(statement.iter, frames[0])
        if isinstance(first, Parallel):
            self.run_parallel(statement, first.indices, frames)
            return
        items = {frame: list(first if frame is frames[0] else self.value(statement.iter, frame)) for frame in frames}
        for step in itertools.count():
            frames = [frame for frame in frames if step < len(items[frame])]
            if not frames:
                return
            for frame in frames:
                self.bind(statement.target, items[frame][step], frame)
            frames = self.iterate(statement.body, frames)

    def run_parallel(self, loop, indices, frames):
        machine = self.machine
        is_nested = machine.among_iterations is not None
        if is_nested or _changes_only_local_arrays(loop, frames[0].names):
            work = itertools.product(frames, indices)
        else:
            work = zip(itertools.cycle(frames), indices[self.order])
        if not is_nested:
            machine.among_iterations = Accesses("iterations")
        for number, (frame, index) in enumerate(work):
            if not is_nested:
                machine.among_iterations.actor = number
            self.bind(loop.target, index, frame)
            self.iterate(loop.body, [frame])
        if not is_nested:
            machine.among_iterations = None

    def run_With(self, statement, frames):
        (host,), (item,), machine = frames, statement.items, self.machine
        grid = self.value(item.context_expr, host)
        machine.grid, blocks = [int(extent) for extent in grid.extents], {}
        for block in list(itertools.product(*map(range, machine.grid)))[self.order]:
            launch = Frame(0, dict(host.names))
            indices = [Value(index, INT32) for index in block]
            if item.optional_vars:
                is_bare = len(block) == 1 and isinstance(item.optional_vars, ast.Name)
                self.bind(item.optional_vars, indices[0] if is_bare else indices, launch)
            blocks[block] = [Frame(thread, dict(launch.names)) for thread in range(grid.threads)][self.order]
        for is_barrier, group in itertools.groupby(statement.body, _is_grid_barrier):
            phase, machine.among_blocks = [] if is_barrier else list(group), Accesses("blocks")
            for block, threads in blocks.items():
                machine.block = machine.among_blocks.actor = block
                self.run(phase, threads)


def _is_grid_barrier(statement):
    return isinstance(statement, ast.Expr) and name_in_T(statement.value) == "sync_grid"


def _compile(node):
    if isinstance(node, ast.expr):
        return compile(ast.Expression(node), "<program>", "eval")
    return compile(ast.Module([node], []), "<program>", "exec")


def _changes_only_local_arrays(loop, names):
    changed = []
    for node in ast.walk(loop):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed.append(names.get(getattr(node.value, "id", None)))
        elif isinstance(node, ast.Call) and (name_in_T(node) or "").startswith("atomic_"):
            return False
    return bool(changed) and all(isinstance(x, Buffer) and x.scope == "local" and x.shape for x in changed)


def _annotations(kernel):
    found = {parameter.arg: parameter.annotation for parameter in kernel.args.args}
    return found | {x.target.id: x.annotation for x in kernel.body if isinstance(x, ast.AnnAssign)}


def _named_sizes(kernel, arguments):
    sizes = {}
    for name, annotation in _annotations(kernel).items():
        if name_in_T(annotation) == "Tensor":
            extents = zip(annotation.args[0].elts, arguments[name].shape, strict=True)
            sizes |= {node.id: extent for node, extent in extents if isinstance(node, ast.Name)}
    return sizes


def _result(buffer):
    values = np.array([cell.number for cell in buffer.cells], buffer.element_type.numpy)
    errors = np.array([math.ulp(0) if type(x) is EitherZero else x.error for x in buffer.cells], np.float64)
    return Result(values.reshape(buffer.shape), errors.reshape(buffer.shape))


def evaluate(source, arguments, backwards=False):
    """Runs the function `kernel` of a module's source, and returns a Result for each array that is writeable.

    `arguments` has NumPy arrays and Python numbers by name, and stays as it is. One array under two names is one
    tensor. `backwards` reverses the order of blocks, threads and parallel iterations, on which no result may depend.
    """
    interpreter, module = Interpreter(backwards), parse(source)
    (kernel,) = (x for x in module.body if isinstance(x, ast.FunctionDef) and x.name == "kernel")
    host = Frame(0, {"T": language(interpreter.machine, _named_sizes(kernel, arguments)), **_SPELLED_OUT})
    host.names["SimpleNamespace"] = SimpleNamespace
    interpreter.run([statement for statement in module.body if statement is not kernel], [host])

    buffers = {}
    for name, annotation in _annotations(kernel).items():
        argument = arguments[name]
        if not isinstance(argument, np.ndarray):
            host.names[name] = convert(argument, DTYPES[name_in_T(annotation)]) if annotation else argument
            continue
        if id(argument) not in buffers:
            dtype, is_read_only = DTYPES[argument.dtype.name], not argument.flags.writeable
            cells = values_of(argument)
            buffers[id(argument)] = Buffer(interpreter.machine, "global", argument.shape, dtype, cells, is_read_only)
        host.names[name] = buffers[id(argument)]
    interpreter.run(kernel.body, [host])
    written = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray) and x.flags.writeable}
    return {name: _result(buffers[id(array)]) for name, array in written.items()}

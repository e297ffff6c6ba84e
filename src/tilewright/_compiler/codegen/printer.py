"""Prints thread IR as CUDA C++ that needs no header."""

from collections import defaultdict
from collections.abc import Iterator

from tilewright._compiler.codegen.cuda_text import BUILTINS, PRELUDE, CudaText
from tilewright._ir import arith
from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import tensor_map
from tilewright._ir.expr import Const, Var
from tilewright._ir.instructions.base import Anew
from tilewright._ir.instructions.memory import LoadWords, StoreWords
from tilewright._ir.program import Lowered
from tilewright._ir.statements import (
    THREAD,
    Assert,
    Assign,
    Break,
    Call,
    Continue,
    Each,
    Fold,
    For,
    If,
    Let,
    Loop,
    Print,
    Read,
    Registers,
    Run,
    Stmt,
    Write,
    named_in,
    walk,
)


def entry_name(name: str) -> str:
    """The kernel's symbol."""
    stem = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in name)
    return f"_{stem}_kernel" if stem[:1].isdigit() else f"{stem}_kernel"


def _variables(body: list[Stmt]) -> set[Var]:
    """All that change at run time. A loop that NVVM may unroll keeps its counter, which may index registers."""

    def stays_a_loop(loop: For) -> bool:
        return loop.unroll is False or (loop.unroll is None and bool(loop.continues().free - {loop.var}))

    return {x.var for x in walk(body) if isinstance(x, Assign) or (isinstance(x, For) and stays_a_loop(x))}


def print_cuda(lowered: Lowered, read_through: str | None = None, narrow_through: str | None = None) -> str:
    """Each option names a C++ function of an int.

    `read_through` is applied to each 32-bit integer as it is read from a variable, and `narrow_through` to each result
    before it is cut to 16 bits.
    """
    program = lowered.program
    text = CudaText(read_through, _variables(lowered.body) if read_through else (), narrow_through)
    parameters = [
        f"{'const __grid_constant__ ' if var.dtype is tensor_map else ''}{var.dtype.cuda} {text.expr(var)}"
        for var in lowered.arguments
    ]
    named = named_in(lowered.body)
    lines = ["extern __shared__ __align__(1024) char shared_memory[];"]
    lines += [f"const int {text.expr(var)} = {source};" for var, source in BUILTINS.items() if var in named]
    lines += _Printer(text, lowered).block(lowered.body)
    cluster = f" __cluster_dims__({program.cluster}, 1, 1)" if program.cluster > 1 else ""
    head = f'extern "C" __global__ __launch_bounds__({program.threads}, {program.blocks_per_sm}){cluster} void'
    functions = [source for _, source in text.functions.values()]
    signature = f"{head} {entry_name(program.name)}(\n    {', '.join(parameters)}) {{"
    return "\n".join([PRELUDE, *functions, "", signature, *(f"  {line}" for line in lines), "}", ""])


def _arrays(stmt: Stmt) -> Iterator[Registers]:
    spaces = [node.space for node in stmt.nodes() if isinstance(node, Read)]
    if isinstance(stmt, Write):
        spaces.append(stmt.space)
    if isinstance(stmt, Call):
        spaces += [arg.registers for arg in stmt.args if isinstance(arg, Run)]
    return (space for space in spaces if isinstance(space, Registers))


def _declarations(body: list[Stmt]) -> dict[Stmt, list[Registers]]:
    """Each array is declared in the innermost branch that holds all its uses, and outside loops."""
    homes: dict[Registers, list[tuple[int, Stmt]]] = {}

    def visit(block: list[Stmt], path: list[tuple[int, Stmt]]) -> None:
        for stmt in block:
            here = [*path, (id(block), stmt)]
            for inner in [stmt] if isinstance(stmt, If) else walk([stmt]):
                for array in _arrays(inner):
                    first = homes.setdefault(array, here)
                    homes[array] = [step for step, other in zip(first, here, strict=False) if step[0] == other[0]]
            if isinstance(stmt, If):
                for branch in stmt.blocks:
                    visit(branch, here)

    visit(body, [])
    before = defaultdict(list)
    for array, path in homes.items():
        before[path[-1][1]].append(array)
    return before


def _is_plain_access(call: Call) -> bool:
    """Whether it is better predicated. Behind a branch, each of a tile's accesses would work out its whole address."""
    if not isinstance(call.instruction, LoadWords | StoreWords) or call.instruction.space is not Scope.GLOBAL:
        return False
    return not any(isinstance(node, Read) and isinstance(node.space, Scope) for node in call.nodes())


class _Printer:
    def __init__(self, text: CudaText, lowered: Lowered) -> None:
        self.text, self.arguments = text, lowered.arguments
        self.declarations = _declarations(lowered.body)

    def block(self, statements: list[Stmt]) -> Iterator[str]:
        for index, stmt in enumerate(statements):
            if isinstance(stmt, Call) and isinstance(stmt.instruction, Anew):
                yield from self.anew(statements[index + 1 :])
                return
            # Zeroed where declared: NVRTC 12.6 and 12.8 serialise wgmma on an undefined accumulator.
            for array in self.declarations.get(stmt, ()):
                yield f"{array.word_type.cuda} {self.text.name(array, array.name)}[{array.words}] = {{}};"
            yield from self.statement(stmt)

    def anew(self, rest: list[Stmt]) -> Iterator[str]:
        """Shadows the thread's index and the integer arguments with copies whose origin NVRTC cannot see."""
        named = named_in(rest)
        used = [var for var in self.arguments if var in named and var.dtype.is_integer and var.dtype.bits >= 32]
        names = [self.text.expr(var) for var in used]
        yield f"{{ {' '.join(f'const auto {name}anew = anew({name});' for name in names)} {{"
        yield f"  const int {self.text.expr(THREAD)} = thread_anew();"
        yield f"  {' '.join(f'const auto {name} = {name}anew;' for name in names)}"
        yield from (f"  {line}" for line in self.block(rest))
        yield "}}"

    def braces(self, head: str, statements: list[Stmt]) -> Iterator[str]:
        yield f"{head} {{".lstrip()
        yield from (f"  {line}" for line in self.block(statements))
        yield "}"

    def counting(self, var: Var, count: int) -> str:
        name = self.text.expr(var)
        return f"UNROLL for (int {name} = 0; {name} < {count}; ++{name})"

    def statement(self, stmt: Stmt) -> Iterator[str]:
        expr = self.text.expr
        match stmt:
            case Let():
                yield f"const {stmt.var.dtype.cuda} {expr(stmt.var)} = {expr(stmt.value)};"
            case Assign():
                kind = f"{stmt.var.dtype.cuda} " if stmt.declares else ""
                yield f"{kind}{self.text.variable(stmt.var)} = {expr(stmt.value)};"
            case Write():
                yield self.text.write(stmt.space, stmt.where, stmt.value)
            case Call():
                yield self.text.call(stmt)
            case If(condition=Const(value=taken)):
                yield from self.braces("", stmt.body if taken else stmt.otherwise)
            case If(body=[Call() as access], otherwise=[]) if _is_plain_access(access):
                yield self.text.call(access, stmt.condition)
            case If():
                yield from self.braces(f"if ({expr(stmt.condition)})", stmt.body)
                if stmt.otherwise:
                    yield from self.braces("else", stmt.otherwise)
            case For():
                pragma = {None: "", True: "UNROLL ", False: '_Pragma("unroll 1") '}[stmt.unroll]
                counter = self.text.variable(stmt.var)
                start, step = f"{stmt.var.dtype.cuda} {counter} = {expr(stmt.start)}", f"{counter} += {expr(stmt.step)}"
                yield from self.braces(f"{pragma}for ({start}; {expr(stmt.continues())}; {step})", stmt.body)
            case Each():
                yield from self.braces(self.counting(stmt.var, stmt.count), stmt.body)
            case Fold():
                combined = arith.binary(stmt.op, stmt.var, stmt.value)
                yield f"{stmt.var.dtype.cuda} {expr(stmt.var)} = {expr(stmt.initial)};"
                yield f"{self.counting(stmt.vars[0], stmt.count)} {expr(stmt.var)} = {expr(combined)};"
            case Loop():
                yield from self.braces("while (true)", stmt.body)
            case Break():
                yield "break;"
            case Continue():
                yield "continue;"
            case Assert():
                yield f"if (!{expr(stmt.condition)}) __trap();  // {' '.join(stmt.message.split())}."
            case Print():
                yield self.text.print(stmt)
            case _:
                raise TypeError(f"{type(stmt).__name__} is not thread IR")

"""Prints tile IR and thread IR for people, in a notation like Python's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from typing import Any

from tilewright._ir.buffers import Buffer, Gather, Load, Region, Scope
from tilewright._ir.expr import Const, Expr, Op, Sum, Var, constant
from tilewright._ir.layouts import Digit, Layout
from tilewright._ir.program import Lowered, Program
from tilewright._ir.statements import (
    Assign,
    Call,
    Each,
    For,
    If,
    Let,
    Loop,
    Parallel,
    Read,
    Registers,
    Role,
    Run,
    Stmt,
    Store,
    ThreadSet,
    Write,
)

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%"}
_BITS = {"shl": "<<", "shr": ">>", "bitand": "&", "bitor": "|", "bitxor": "^"}
_TESTS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "and", "or": "or"}
_INFIX = _ARITHMETIC | _BITS | _TESTS


def print_ir(kernel: Program | Lowered, layouts: Mapping[Buffer, Layout] | None = None) -> str:
    """The signature, then the buffers on the chip with their `layouts`, then the statements."""
    program = kernel.program if isinstance(kernel, Lowered) else kernel
    printer = _Printer()
    parameters = ", ".join(printer.parameter(var, program.buffer_map.get(var)) for var in program.params)
    head = f"kernel {program.name}({parameters}), grid={printer.part(program.grid)}, threads={program.threads}:"
    body = list(printer.block(kernel.body, program.everyone))
    tiles = [printer.declaration(buffer, layouts or {}) for buffer in printer.on_chip]
    return "\n".join([head, *(f"  {line}" for line in tiles + body), ""])


def _digits(digits: tuple[Digit, ...]) -> str:
    return (
        " ".join(f"{d.extent}:copies" if d.axis is None else f"{d.extent}:{d.stride}@{d.axis}" for d in digits) or "1"
    )


def _layout(layout: Layout) -> str:
    """Each digit as extent:stride@axis, the least significant first."""
    return f"threads({_digits(layout.thread_digits)}) registers({_digits(layout.register_digits)})"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.uses: Counter[str] = Counter()
        self.on_chip: list[Buffer | Registers] = []

    def name(self, thing: Var | Buffer | Registers) -> str:
        """A suffix tells apart the things that share a name. A buffer shares its own with its address."""
        key = thing.address if isinstance(thing, Buffer) and thing.address.free == {thing.address} else thing
        if isinstance(thing, Buffer) and thing.name != getattr(key, "name", None):
            key = thing
        if key not in self.names:
            self.names[key] = f"{thing.name}.{self.uses[thing.name]}" if self.uses[thing.name] else thing.name
            self.uses[thing.name] += 1
        is_on_chip = isinstance(thing, Registers) or (isinstance(thing, Buffer) and thing.scope is not Scope.GLOBAL)
        if is_on_chip and not isinstance(thing, Var) and thing not in self.on_chip:
            self.on_chip.append(thing)
        return self.names[key]

    def parameter(self, var: Var, tensor: Buffer | None) -> str:
        return f"{self.name(var)}: {f'{tensor.dtype}[{self.listed(tensor.shape)}]' if tensor else var.dtype}"

    def declaration(self, buffer: Buffer | Registers, layouts: Mapping[Buffer, Layout]) -> str:
        if isinstance(buffer, Registers):
            return f"registers {self.name(buffer)}: {buffer.dtype}[{buffer.count}]"
        words = [f"{buffer.scope.value} {self.name(buffer)}: {buffer.dtype}[{self.listed(buffer.shape)}]"]
        if buffer.shared_layout and buffer.shared_layout.swizzle:
            words.append(f"swizzle={buffer.shared_layout.swizzle}")
        if buffer.parent:
            words.append(f"in `{buffer.parent.name}`")
        if buffer in layouts:
            words.append(_layout(layouts[buffer]))
        return ", ".join(words)

    def listed(self, parts: Any) -> str:
        return ", ".join(map(self.part, parts))

    def operand(self, node: Expr) -> str:
        is_compound = isinstance(node, Sum) or (isinstance(node, Op) and node.op in (*_INFIX, "select"))
        return f"({self.expr(node)})" if is_compound else self.expr(node)

    def expr(self, node: Expr) -> str:
        match node:
            case Const():
                return repr(node.value)
            case Var():
                return self.name(node)
            case Load():
                return f"{self.name(node.buffer)}[{self.listed(node.args)}]"
            case Read():
                return self.place(node.space, node.args[0], node.dtype)
            case Sum():
                pairs = zip(node.args, node.factors, strict=True)
                terms = [self.operand(x) if factor == 1 else f"{factor} * {self.operand(x)}" for x, factor in pairs]
                return " + ".join([*terms, str(node.offset)] if node.offset else terms).replace("+ -", "- ")
        assert isinstance(node, Op)
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(map(self.operand, node.args))
        if node.op == "select":
            test, chosen, otherwise = map(self.operand, node.args)
            return f"{chosen} if {test} else {otherwise}"
        function = {"cast": node.dtype, "reinterpret": f"reinterpret_{node.dtype}"}.get(node.op, node.op)
        return f"{function}({self.listed(node.args)})"

    def place(self, space: Scope | Registers, where: Expr, dtype: str) -> str:
        if isinstance(space, Scope):
            return f"{space.value}.{dtype}[{self.expr(where)}]"
        return f"{self.name(space)}{'' if dtype == space.dtype else f'.{dtype}'}[{self.expr(where)}]"

    def region(self, region: Region) -> str:
        if region.is_whole:
            return self.name(region.buffer)
        keys = []
        for axis, (start, extent) in enumerate(zip(region.starts, region.extents, strict=True)):
            first = "" if constant(start) == 0 else self.expr(start)
            keys.append(f"{first}:+{self.part(extent)}" if axis in region.axes else self.expr(start))
        return f"{self.name(region.buffer)}[{', '.join(keys)}]"

    def part(self, part: Any) -> str:
        """Any field of a statement or an instruction."""
        match part:
            case Expr():
                return self.expr(part)
            case Buffer():
                return self.name(part)
            case Region():
                return self.region(part)
            case Gather():
                return f"gather({self.listed((part.matrix, *part.rows))})"
            case Run():
                return f"{self.name(part.registers)}.words[{self.expr(part.start)}:+{part.count}]"
            case Layout():
                return _layout(part)
            case Scope():
                return part.value
            case tuple():
                return f"({self.listed(part)})"
        return repr(part) if type(part) is str else str(part)

    def fields_of(self, record: Any) -> str:
        """Those that do not have their default."""
        own = (item for item in fields(record) if item.name not in ("site", "threads"))
        given = ((item.name, getattr(record, item.name), item.default) for item in own)
        shown = ((name, value) for name, value, default in given if default is MISSING or repr(value) != repr(default))
        return ", ".join(f"{name}={self.part(value)}" for name, value in shown)

    def head(self, stmt: Stmt) -> str:
        match stmt:
            case Let():
                return f"let {self.name(stmt.var)}: {stmt.var.dtype} = {self.expr(stmt.value)}"
            case Assign(declares=True):
                return f"var {self.name(stmt.var)}: {stmt.var.dtype} = {self.expr(stmt.value)}"
            case Assign():
                return f"{self.name(stmt.var)} = {self.expr(stmt.value)}"
            case Store():
                return f"{self.expr(Load(stmt.buffer, stmt.indices))} = {self.expr(stmt.value)}"
            case Write():
                return f"{self.place(stmt.space, stmt.where, stmt.value.dtype)} = {self.expr(stmt.value)}"
            case Call():
                results = f"let {self.listed(stmt.results)} = " if stmt.results else ""
                modifiers = f"<{text}>" if (text := self.fields_of(stmt.instruction)) else ""
                return f"{results}{type(stmt.instruction).__name__}{modifiers}({self.listed(stmt.args)})"
            case If():
                return f"if {self.expr(stmt.condition)}:"
            case For():
                stages = f", stages={stmt.stages}" if stmt.stages else ""
                return f"for {self.name(stmt.var)} in range({self.listed((stmt.start, stmt.stop, stmt.step))}{stages}):"
            case Parallel():
                kind = "async_parallel" if stmt.asynchronous else "parallel"
                layout = f", {_layout(stmt.layout)}" if stmt.layout else ""
                return f"for {self.listed(stmt.vars)} in {kind}({self.listed(stmt.extents)}){layout}:"
            case Each():
                return f"for {self.name(stmt.var)} in each({stmt.count}):"
            case Loop():
                return "while True:"
            case Role():
                copies = f", in each of {stmt.members.copies} warpgroups" if stmt.members.copies > 1 else ""
                return f"role {stmt.members}{copies}:"
        return f"{type(stmt).__name__}({self.fields_of(stmt)})"

    def block(self, statements: list[Stmt], threads: ThreadSet) -> Iterator[str]:
        """A comment shows where fewer threads run a block than the one around it."""
        for stmt in statements:
            yield self.head(stmt)
            for number, inner in enumerate(stmt.blocks):
                if number and not inner:
                    continue
                if number:
                    yield "else:"
                own = inner[0].threads if inner and inner[0].threads.count else threads
                if own != threads and not isinstance(stmt, Role):
                    yield f"  # {own}"
                yield from (f"  {line}" for line in list(self.block(inner, own)) or ["pass"])

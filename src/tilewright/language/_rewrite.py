"""Rewrites a function so that its names, assignments and control flow go through a `Frame`."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from tilewright._ir.source import KernelError, Site
from tilewright.language._staging import Frame

_FRAME, _FRAME_CLASS = "_tw_frame", "_tw_frame_class"
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.MatMult: "matmul",
}


def _name(text: str, store: bool = False) -> ast.Name:
    return ast.Name(text, ast.Store() if store else ast.Load())


def _method(owner: str, method: str, *args: Any) -> ast.Call:
    nodes = [arg if isinstance(arg, ast.AST) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), nodes, [])  # type: ignore[arg-type]


def _frame(method: str, *args: Any) -> ast.Call:
    return _method(_FRAME, method, *args)


def _lazy(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([_name(name, True)], value)


def _with(manager: ast.expr, body: list[ast.stmt], name: str | None = None) -> ast.With:
    return ast.With([ast.withitem(manager, _name(name, True) if name else None)], body)


def _stored_names(nodes: Iterable[ast.AST]) -> set[str]:
    found = (node for root in nodes for node in ast.walk(root))
    return {node.id for node in found if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, local_names: set[str], parameters: set[str]) -> None:
        self.local_names, self.parameters = local_names | parameters, parameters
        self.temporaries = (f"_tw_{number}" for number in itertools.count())

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        for new in result if isinstance(result, list) else [result]:
            if hasattr(node, "lineno") and new is not node:
                ast.copy_location(new, node).end_lineno = node.lineno  # a call is blamed on its last line
                new.end_col_offset = new.col_offset
        return result

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        rewritten = (self.visit(stmt) for stmt in statements)
        return [stmt for item in rewritten for stmt in (item if isinstance(item, list) else [item])]

    # Inner functions and classes are plain Python, unless they are macros themselves.

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_FunctionDef

    def _with_own_names(self, node: ast.AST) -> ast.AST:
        outer = self.local_names
        own = _stored_names([node]) | {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
        self.local_names = outer - own
        self.generic_visit(node)
        self.local_names = outer
        return node

    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _with_own_names

    # Expressions

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_local = isinstance(node.ctx, ast.Load) and node.id in self.local_names
        return _frame("load", node.id, node) if is_local else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, _frame("bind", node.target.id, self.visit(node.value)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _frame("choose", self.visit(node.test), _lazy(self.visit(node.body)), _lazy(self.visit(node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        *others, result = map(self.visit, node.values)
        for value in reversed(others):
            result = _frame("logical", "and" if isinstance(node.op, ast.And) else "or", value, _lazy(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _frame("negate", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return node
        names = [next(self.temporaries) for _ in range(len(node.ops) + 1)]
        tests = [ast.Compare(_name(a), [op], [_name(b)]) for a, op, b in zip(names, node.ops, names[1:], strict=False)]
        result: ast.expr = tests.pop()
        for test in reversed(tests):
            result = _frame("logical", "and", test, _lazy(result))
        function = ast.Lambda(ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, []), result)
        return ast.Call(function, [node.left, *node.comparators], [])

    # Assignments

    def _key(self, target: ast.Subscript) -> ast.expr:
        return ast.Subscript(ast.Attribute(_name(_FRAME), "keys", ast.Load()), self.visit(target.slice), ast.Load())

    def store(self, target: ast.expr, value: ast.expr, declares: bool = False) -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return [_assign(target.id, _frame("bind", target.id, value, declares))]
        if isinstance(target, ast.Attribute):
            return [ast.Expr(_frame("set_attribute", value, self.visit(target.value), target.attr))]
        if isinstance(target, ast.Subscript):
            return [ast.Expr(_frame("set_item", value, self.visit(target.value), self._key(target)))]
        assert isinstance(target, ast.Tuple | ast.List)
        parts = [(item, next(self.temporaries)) for item in target.elts]
        pattern: list[ast.expr] = [
            ast.Starred(_name(name, True), ast.Store()) if isinstance(item, ast.Starred) else _name(name, True)
            for item, name in parts
        ]
        statements: list[ast.stmt] = [ast.Assign([ast.Tuple(pattern, ast.Store())], _frame("snapshot", value))]
        for item, name in parts:
            statements += self.store(item.value if isinstance(item, ast.Starred) else item, _name(name), declares)
        return statements

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            return self.store(node.targets[0], self.visit(node.value))
        name = next(self.temporaries)
        shared = ast.Subscript(
            _frame("snapshot", ast.List([self.visit(node.value)], ast.Load())), ast.Constant(0), ast.Load()
        )
        return [_assign(name, shared), *(stmt for target in node.targets for stmt in self.store(target, _name(name)))]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value:
            return self.store(node.target, self.visit(node.value))
        if not isinstance(node.target, ast.Name) or node.target.id not in self.parameters:
            return [ast.Pass()]
        name = node.target.id
        return [_assign(name, _frame("annotated", name, _name(name), _lazy(self.visit(node.annotation))))]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, op, value = node.target, _OPERATORS[type(node.op)], self.visit(node.value)
        if isinstance(target, ast.Name):
            return self.store(target, _frame("augmented", op, _frame("load", target.id, _name(target.id)), value))
        owner, key = next(self.temporaries), next(self.temporaries)
        statements: list[ast.stmt] = [_assign(owner, self.visit(target.value))]
        if isinstance(target, ast.Attribute):
            new = _frame("augmented", op, ast.Attribute(_name(owner), target.attr, ast.Load()), value)
            return [*statements, ast.Expr(_frame("set_attribute", new, _name(owner), target.attr))]
        new = _frame("augmented", op, ast.Subscript(_name(owner), _name(key), ast.Load()), value)
        return [
            *statements,
            _assign(key, self._key(target)),
            ast.Expr(_frame("set_item", new, _name(owner), _name(key))),
        ]

    # Control flow

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = next(self.temporaries)
        statements: list[ast.stmt] = [_assign(branch, _frame("branch", self.visit(node.test)))]
        for may, side, body in ("may_pass", "passed", node.body), ("may_fail", "failed", node.orelse):
            if body:
                guarded = _with(_method(branch, side), self.block(body))
                statements.append(ast.If(ast.Attribute(_name(branch), may, ast.Load()), [guarded], []))
        return statements

    def visit_For(self, node: ast.For) -> ast.stmt:
        if node.orelse:
            return ast.Expr(_frame("refuse", "a loop in a kernel cannot have an `else`"))
        items, turns, item = self.visit(node.iter), next(self.temporaries), next(self.temporaries)
        if isinstance(items, ast.Call) and isinstance(items.func, ast.Name) and items.func.id == "range":
            items = _frame("range", items.func, *items.args)
        body = self.store(node.target, _name(item), declares=True) + self.block(node.body)
        return _with(_frame("loop", items), [ast.For(_name(item, True), _name(turns), body, [])], turns)

    def visit_While(self, node: ast.While) -> ast.stmt:
        if node.orelse:
            return ast.Expr(_frame("refuse", "a loop in a kernel cannot have an `else`"))
        always = isinstance(node.test, ast.Constant) and bool(node.test.value)
        turns = _frame("repeat", _lazy(self.visit(node.test)), always)
        return ast.For(_name(next(self.temporaries), True), turns, self.block(node.body), [])

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.If(_frame("exits", type(node).__name__.lower()), [node], [])

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self.block(node.body)
        for item in reversed(node.items):
            name = next(self.temporaries)
            names = self.store(item.optional_vars, _name(name), declares=True) if item.optional_vars else []
            body = [_with(self.visit(item.context_expr), names + body, name)]
        return body[0]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_frame("returned", self.visit(node.value) if node.value else None))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = ast.Constant(ast.unparse(node.test)) if node.msg is None else self.visit(node.msg)
        return ast.Expr(_frame("check", self.visit(node.test), _lazy(message)))


def _definition(code: CodeType) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        site = Site(code.co_filename, code.co_firstlineno)
        raise KernelError(
            f"the source of `{code.co_name}` cannot be read; define it in a file or a notebook", site
        ) from None
    indented = lines[0][0].isspace()
    tree = ast.increment_lineno(ast.parse("if True:\n" * indented + "".join(lines)), first - 1 - indented)
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


@lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str) -> CodeType:
    """`file` is part of the key, since code objects from different files can compare equal."""
    function = _definition(code)
    signature = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    named = function.args.posonlyargs + function.args.args + function.args.kwonlyargs
    opening: list[ast.stmt] = [_assign(_FRAME, ast.Call(_name(_FRAME_CLASS), [], []))]
    for arg in named:
        by_reference = arg.annotation is not None and ast.unparse(arg.annotation).split(".")[-1] == "Ref"
        opening.append(_assign(arg.arg, _frame("parameter", arg.arg, _name(arg.arg), by_reference)))
    rewriter = _Rewriter(_stored_names(function.body), {arg.arg for arg in named})
    function.body = opening + rewriter.block(function.body)
    function.decorator_list, function.returns = [], None
    function.args.defaults, function.args.kw_defaults = [], [None] * len(function.args.kwonlyargs)
    for arg in signature:
        arg.annotation = None
    # An enclosing function makes the free variables free again, so that the original's cells fit.
    module = ast.parse(f"def enclosing({', '.join((_FRAME_CLASS, *code.co_freevars))}): pass")
    name, function.name = function.name, "_tw_function"  # so that its own name stays a global or a free variable
    module.body[0].body = [function]  # type: ignore[attr-defined]
    enclosing = next(
        c for c in compile(ast.fix_missing_locations(module), file, "exec").co_consts if isinstance(c, CodeType)
    )
    return next(c for c in enclosing.co_consts if isinstance(c, CodeType)).replace(co_name=name)


def annotated_in_body(function: Callable[..., Any]) -> set[str]:
    """The parameters that a statement such as `A: T.Tensor(...)` describes."""
    statements = (node for node in ast.walk(_definition(function.__code__)) if isinstance(node, ast.AnnAssign))
    names = {node.target.id for node in statements if isinstance(node.target, ast.Name) and node.value is None}
    return names & set(inspect.signature(function).parameters)


def rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    original = function.__code__
    code = _rewritten_code(original, original.co_filename)
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True)) | {_FRAME_CLASS: CellType(Frame)}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result

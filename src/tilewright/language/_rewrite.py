"""Rewrites a function so that its names, assignments and control flow go through a `Frame`."""

from __future__ import annotations

import ast
import builtins
import itertools
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from tilewright.language._source import definition
from tilewright.language._staging import Frame

_FRAME, _FRAME_CLASS = "_tw_frame", "_tw_frame_class"
_READING_BUILTINS = set(vars(builtins)) - {"print"}  # such as `len` and `sum`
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


def _nonlocal_names(nodes: Iterable[ast.AST]) -> set[str]:
    found = (node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Nonlocal))
    return {name for node in found for name in node.names}


def _holds_exit(stmt: ast.stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(stmt))


def _can_be_lazy(nodes: Iterable[ast.AST]) -> bool:
    """Whether a lambda around them leaves their meaning as it is."""
    found = (node for root in nodes for node in ast.walk(root))
    return not any(
        isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Starred)
        or (isinstance(node, ast.Name) and node.id in ("super", "locals", "vars"))
        for node in found
    )


class _Rewriter(ast.NodeTransformer):
    def __init__(self, local_names: set[str], parameters: set[str], code: CodeType) -> None:
        outer_names = set(code.co_freevars)
        self.local_names, self.parameters = (local_names | parameters) - outer_names, parameters
        self.outer_names = outer_names  # those of enclosing functions
        self.inner_names = {*code.co_varnames, *code.co_cellvars}  # and those of lambdas and comprehensions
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
        local_names, outer_names, inner_names = self.local_names, self.outer_names, self.inner_names
        own = _stored_names([node]) | {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
        self.local_names, self.outer_names = local_names - own, outer_names - own
        self.inner_names = inner_names | own
        self.generic_visit(node)
        self.local_names, self.outer_names, self.inner_names = local_names, outer_names, inner_names
        return node

    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _with_own_names

    def visit_match_case(self, node: ast.match_case) -> ast.match_case:
        """A pattern is no expression."""
        return ast.match_case(node.pattern, node.guard and self.visit(node.guard), self.block(node.body))

    # Expressions

    def place(self, node: ast.expr) -> ast.expr:
        """An expression whose value is not read as a whole: it is called, indexed or asked for an attribute."""
        match node:
            case ast.Name() if node.id in self.local_names:
                new: ast.expr = _frame("load", node.id, node)
            case ast.Name() if node.id in self.outer_names:
                new = _frame("load_outer", node.id, node)
            case ast.Name() if node.id in self.inner_names or node.id.startswith("_tw_") or hasattr(builtins, node.id):
                return node
            case ast.Name():
                new = _frame("load_global", node.id, node)
            case ast.Attribute():
                new = ast.Attribute(_frame("with_attribute", self.place(node.value), node.attr), node.attr, ast.Load())
            case ast.Subscript():
                new = ast.Subscript(_frame("with_items", self.place(node.value)), self.visit(node.slice), ast.Load())
            case _:
                return self.visit(node)
        return ast.copy_location(new, node)

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> ast.AST:
        return _frame("read", self.place(node)) if isinstance(node.ctx, ast.Load) else self.generic_visit(node)

    visit_Attribute = visit_Subscript = visit_Name

    def handed_on(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            return ast.copy_location(_frame("handed_on", self.place(node)), node)
        return self.visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, _, *_], []):
                return _frame("by_name", self.place(node.func), *map(self.handed_on, node.args))
        is_builtin = isinstance(node.func, ast.Name) and node.func.id in _READING_BUILTINS
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        keywords = tuple(keyword.arg for keyword in node.keywords)
        is_lazy = len(arguments) == 3 and not is_builtin and None not in keywords and _can_be_lazy(arguments)
        function, values = self.place(node.func), list(map(self.visit if is_builtin else self.handed_on, arguments))
        if is_lazy:
            return _frame("call", function, *map(_lazy, values), keywords)
        node.func, node.args = function, values[: len(node.args)]
        for keyword, value in zip(node.keywords, values[len(node.args) :], strict=True):
            keyword.value = value
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, _frame("bind", node.target.id, self.visit(node.value)))

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(self._joined("logical", node, map(self.test, node.values)), node)
        return self.visit(node)

    @staticmethod
    def _joined(method: str, node: ast.BoolOp, values: Iterable[ast.expr]) -> ast.expr:
        *others, result = values
        for value in reversed(others):
            result = _frame(method, "and" if isinstance(node.op, ast.And) else "or", value, _lazy(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._joined("either", node, map(self.visit, node.values))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _frame("choose", self.test(node.test), _lazy(self.visit(node.body)), _lazy(self.visit(node.orelse)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _frame("negate", self.test(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match node.ops:
            case [ast.Is() | ast.IsNot()]:
                return ast.Compare(self.place(node.left), node.ops, [self.place(node.comparators[0])])
            case [ast.In() | ast.NotIn() as op]:
                found = self._membership(self.visit(node.left), node.comparators[0])
                return found if isinstance(op, ast.In) else _frame("negate", found)
        self.generic_visit(node)
        return self._chained(node.left, node.ops, node.comparators)

    def _membership(self, value: ast.expr, collection: ast.expr) -> ast.expr:
        if isinstance(collection, ast.Set | ast.Tuple | ast.List):
            return _frame("is_listed", value, self.visit(ast.List(collection.elts, ast.Load())))
        return _frame("contains", value, self.handed_on(collection))

    def _chained(self, left: ast.expr, ops: list[ast.cmpop], rights: list[ast.expr]) -> ast.expr:
        """`a < b < c` evaluates `b` once, and `c` only if it has to."""
        if len(ops) == 1:
            return ast.Compare(left, ops, rights)
        a, b = next(self.temporaries), next(self.temporaries)
        rest = self._chained(_name(b), ops[1:], rights[1:])
        both = _frame("logical", "and", ast.Compare(_name(a), ops[:1], [_name(b)]), _lazy(rest))
        function = ast.Lambda(ast.arguments([], [ast.arg(a), ast.arg(b)], None, [], [], None, []), both)
        return ast.Call(function, [left, rights[0]], [])

    # Assignments

    def _key(self, target: ast.Subscript) -> ast.expr:
        return ast.Subscript(ast.Attribute(_name(_FRAME), "keys", ast.Load()), self.visit(target.slice), ast.Load())

    def store(self, target: ast.expr, value: ast.expr, declares: bool = False) -> list[ast.stmt]:
        if isinstance(target, ast.Name) and target.id in self.outer_names:
            return [_assign(target.id, _frame("bind_outer", target.id, value, _name(target.id)))]
        if isinstance(target, ast.Name):
            return [_assign(target.id, _frame("bind", target.id, value, declares))]
        if isinstance(target, ast.Attribute):
            return [ast.Expr(_frame("set_attribute", value, self.place(target.value), target.attr))]
        if isinstance(target, ast.Subscript):
            return [ast.Expr(_frame("set_item", value, self.place(target.value), self._key(target)))]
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
            return self.store(node.targets[0], self.handed_on(node.value))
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
            return self.store(target, _frame("augmented", op, _frame("read", self.place(_name(target.id))), value))
        owner, key = next(self.temporaries), next(self.temporaries)
        statements: list[ast.stmt] = [_assign(owner, self.place(target.value))]
        if isinstance(target, ast.Attribute):
            new = _frame("augmented", op, self.visit(ast.Attribute(_name(owner), target.attr, ast.Load())), value)
            return [*statements, ast.Expr(_frame("set_attribute", new, _name(owner), target.attr))]
        new = _frame("augmented", op, self.visit(ast.Subscript(_name(owner), _name(key), ast.Load())), value)
        return [
            *statements,
            _assign(key, self._key(target)),
            ast.Expr(_frame("set_item", new, _name(owner), _name(key))),
        ]

    # Control flow

    def visit_If(self, node: ast.If) -> ast.stmt:
        branches = next(self.temporaries)
        statements: list[ast.stmt] = []
        rest: list[ast.stmt] = [node]
        while len(rest) == 1 and isinstance(branch := rest[0], ast.If):
            enters = ast.copy_location(_method(branches, "enters", self.test(branch.test)), branch.test)
            test = ast.BoolOp(ast.And(), [_method(branches, "goes_on"), enters])
            statements.append(ast.If(test, self.block(branch.body), []))
            rest = branch.orelse
        if rest:
            statements.append(ast.If(_method(branches, "goes_on"), self.block(rest), []))
        return _with(_frame("branches"), statements, branches)

    def visit_For(self, node: ast.For) -> ast.stmt:
        if node.orelse:
            return ast.Expr(_frame("refuse", "a loop in a kernel cannot have an `else`"))
        items, iterations, item = node.iter, next(self.temporaries), next(self.temporaries)
        if isinstance(items, ast.Call) and isinstance(items.func, ast.Name) and items.func.id == "range":
            items = _frame("range", self.place(items.func), *map(self.visit, items.args))
        else:
            items = self.visit(items)
        body = self.store(node.target, _name(item), declares=True) + self.block(node.body)
        return _with(_frame("loop", items), [ast.For(_name(item, True), _name(iterations), body, [])], iterations)

    def visit_While(self, node: ast.While) -> ast.stmt:
        if node.orelse:
            return ast.Expr(_frame("refuse", "a loop in a kernel cannot have an `else`"))
        always = isinstance(node.test, ast.Constant) and bool(node.test.value)
        iterations = _frame("repeat", _lazy(self.test(node.test)), always)
        return ast.For(_name(next(self.temporaries), True), iterations, self.block(node.body), [])

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.If(_frame("exits", type(node).__name__.lower()), [node], [])

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> ast.stmt:
        may_be_left, body = _holds_exit(node), self.block(node.body)
        for item in reversed(node.items):
            name = next(self.temporaries)
            names = self.store(item.optional_vars, _name(name), declares=True) if item.optional_vars else []
            stmt = _with(self.visit(item.context_expr), names + body, name)
            body = [self._unwinding(stmt, stmt.body) if may_be_left else stmt]
        return body[0]

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        may_be_left = _holds_exit(node)
        self.generic_visit(node)
        return self._unwinding(node, node.orelse or node.body) if may_be_left and node.finalbody else node

    def _unwinding(self, stmt: ast.stmt, body: list[ast.stmt]) -> ast.stmt:
        ends = next(self.temporaries)
        body.append(ast.Expr(ast.Call(_name(ends), [], [])))
        return _with(_frame("unwinding"), [stmt], ends)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_frame("returned", self.visit(node.value) if node.value else None))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = ast.Constant(ast.unparse(node.test)) if node.msg is None else self.visit(node.msg)
        return ast.Expr(_frame("check", self.test(node.test), _lazy(message)))


@lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str) -> CodeType:
    """`file` is part of the key, since code objects from different files can compare equal."""
    function = definition(code)
    signature = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    named = function.args.posonlyargs + function.args.args + function.args.kwonlyargs
    inner = [node for stmt in function.body for node in ast.walk(stmt) if isinstance(node, ast.FunctionDef)]
    shared = {node.id for root in inner for node in ast.walk(root) if isinstance(node, ast.Name)}
    rebound_unseen = _nonlocal_names(inner) | {node.name for node in inner}
    names: list[ast.expr] = [ast.Constant(tuple(sorted(x))) for x in (shared, rebound_unseen)]  # type: ignore[arg-type]
    opening: list[ast.stmt] = [_assign(_FRAME, ast.Call(_name(_FRAME_CLASS), names, []))]
    for arg in named:
        by_reference = arg.annotation is not None and ast.unparse(arg.annotation).split(".")[-1] == "Ref"
        opening.append(_assign(arg.arg, _frame("parameter", arg.arg, _name(arg.arg), by_reference)))
    rewriter = _Rewriter(_stored_names(function.body), {arg.arg for arg in named}, code)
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


def rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    original = function.__code__
    code = _rewritten_code(original, original.co_filename)
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True)) | {_FRAME_CLASS: CellType(Frame)}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result

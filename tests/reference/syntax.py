"""Spells out the few places where the tile language does not read as Python does. Python evaluates the rest."""

import ast

from reference.tiles import OPERATIONS


def name_in_T(node):
    """`copy` for `T.copy` and for a call of it."""
    node = node.func if isinstance(node, ast.Call) else node
    is_in_T = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "T"
    return node.attr if is_in_T else None


def _call(name, *args):
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _in_T(name):
    return ast.Attribute(ast.Name("T", ast.Load()), name, ast.Load())


def _deferred(node):
    return ast.Lambda(ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[]), node)


def _as_region(node):
    if not isinstance(node, ast.Subscript):
        return node
    index = ast.Subscript(ast.Name("_index", ast.Load()), node.slice, ast.Load())
    return _call("_region", node.value, index)


class Spelling(ast.NodeTransformer):
    def __init__(self):
        self.variables = set()  # the names that stand for a `T.alloc_var` or a `T.Ref`
        self.reducers = set()
        self.references = {}  # by function: which of its parameters are `T.Ref`

    def visit_FunctionDef(self, node):
        parameters = node.args.args
        self.references[node.name] = [name_in_T(parameter.annotation) == "Ref" for parameter in parameters]
        outer = self.variables
        self.variables = outer - {parameter.arg for parameter in parameters}
        self.variables |= {parameter.arg for parameter in parameters if name_in_T(parameter.annotation) == "Ref"}
        node.body = [self.visit(statement) for statement in node.body]
        self.variables = outer
        return node

    def visit_Assign(self, node):
        target = node.targets[0]
        if name_in_T(node.value) == "alloc_reducer":
            self.reducers.add(target.id)
        if self.is_reduced(target) and name_in_T(node.value) in ("max", "min"):
            return self.as_atomic(name_in_T(node.value), target, node.value.args[1])
        is_paired = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
        pairs = zip(target.elts, node.value.elts, strict=False) if is_paired else [(target, node.value)]
        declared = {name.id for name, value in pairs if name_in_T(value) == "alloc_var"}
        self.variables -= declared
        self.generic_visit(node)
        self.variables |= declared
        return node

    def is_reduced(self, target):
        return isinstance(target, ast.Subscript) and getattr(target.value, "id", None) in self.reducers

    def as_atomic(self, kind, target, value):
        """That is what an update of a reducer means."""
        element = ast.Subscript(target.value, target.slice, ast.Load())
        return ast.Expr(self.visit(ast.Call(_in_T(f"atomic_{kind}"), [element, value], [])))

    def visit_AugAssign(self, node):
        if self.is_reduced(node.target):
            return self.as_atomic("add", node.target, node.value)
        return self.generic_visit(node)

    def visit_With(self, node):
        if name_in_T(node.items[0].context_expr) != "If":
            return self.generic_visit(node)
        sides = {name_in_T(side.items[0].context_expr): side.body for side in node.body}
        return self.visit(ast.If(node.items[0].context_expr.args[0], sides["Then"], sides.get("Else", [])))

    def visit_Expr(self, node):
        exits = {"loop_break": ast.Break(), "thread_return": ast.Return(ast.Constant(None))}
        return exits.get(name_in_T(node.value)) or self.generic_visit(node)

    def visit_Name(self, node):
        if node.id not in self.variables:
            return node
        return ast.Subscript(ast.Name(node.id, ast.Load()), ast.Tuple([], ast.Load()), node.ctx)

    def visit_Call(self, node):
        self.generic_visit(node)
        name = name_in_T(node)
        if name in ("if_then_else", "Select"):
            return _call("_select", node.args[0], *map(_deferred, node.args[1:]))
        if name in OPERATIONS:
            count = 1 if name == "fill" else 3
            node.args[:count] = map(_as_region, node.args[:count])
        elif isinstance(node.func, ast.Name) and node.func.id in self.references:
            pairs = zip(node.args, self.references[node.func.id], strict=False)
            node.args = [_as_region(argument) if is_reference else argument for argument, is_reference in pairs]
        return node

    def visit_IfExp(self, node):
        self.generic_visit(node)
        return _call("_select", node.test, _deferred(node.body), _deferred(node.orelse))

    def visit_BoolOp(self, node):
        self.generic_visit(node)
        result = node.values[-1]
        for operand in reversed(node.values[:-1]):
            result = _call("_and" if isinstance(node.op, ast.And) else "_or", operand, _deferred(result))
        return result

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        return _call("_not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_For(self, node):
        if isinstance(node.iter, ast.Call) and isinstance(node.iter.func, ast.Name) and node.iter.func.id == "range":
            node.iter.func = _in_T("serial")
        return self.generic_visit(node)


def parse(source, mode="exec"):
    return ast.fix_missing_locations(Spelling().visit(ast.parse(source, mode=mode)))

"""Makes a failing program small: drops statements and simplifies expressions while it fails for the same reason."""

import ast
import copy

from random_programs.checking import check


def _kernel(module):
    return next(x for x in module.body if isinstance(x, ast.FunctionDef) and x.name == "kernel")


def _slots(node):
    """Each statement and expression under `node`, outermost first, with the list or the node that holds it."""
    for field, value in ast.iter_fields(node):
        children = value if isinstance(value, list) else [value]
        for position, child in enumerate(children):
            if isinstance(child, ast.AST) and field not in ("func", "items"):
                yield node, field, position if isinstance(value, list) else None, child
                yield from _slots(child)


def _simpler(node):
    """What might stand in its place. A statement gives way to a list of them."""
    if isinstance(node, ast.stmt):
        return [
            [],
            *([node.body] if isinstance(node, ast.If) else []),
            *([node.orelse] if getattr(node, "orelse", 0) else []),
        ]
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return [ast.Constant(1)]
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Compare | ast.IfExp | ast.Call):
        parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
        return [x for x in parts if isinstance(x, ast.expr) and not isinstance(getattr(x, "value", None), str)]
    return []


def _launch_slots(module):
    return list(_slots(_kernel(module).body[-1]))


def _replaced(module, number, choice):
    module = copy.deepcopy(module)
    parent, field, position, node = _launch_slots(module)[number]
    new = _simpler(node)[choice]
    if position is None:
        setattr(parent, field, new)
    else:
        getattr(parent, field)[position : position + 1] = new if isinstance(new, list) else [new]
    return module


def _without_unused_names(module):
    module = copy.deepcopy(module)
    kernel = _kernel(module)
    (table,) = (x.value for x in module.body if isinstance(x, ast.Assign) and x.targets[0].id == "ARGUMENTS")
    used = {node.id for node in ast.walk(kernel.body[-1]) if isinstance(node, ast.Name)}
    entries = list(zip(table.keys, table.values, strict=True))
    used |= {value.value for key, value in entries if key.value in used and isinstance(value, ast.Constant)}
    table.keys = [key for key, _ in entries if key.value in used]
    table.values = [value for key, value in entries if key.value in used]
    kernel.args.args = [parameter for parameter in kernel.args.args if parameter.arg in used]
    kernel.body = [x for x in kernel.body if not isinstance(x, ast.AnnAssign) or x.target.id in used]
    annotations = [kernel.args, *(x for x in kernel.body if isinstance(x, ast.AnnAssign))]
    used |= {node.id for root in annotations for node in ast.walk(root) if isinstance(node, ast.Name)}

    def is_needed(statement):
        names = [x.id for x in ast.walk(statement) if isinstance(x, ast.Name) and x.id.startswith("size")]
        if isinstance(statement, ast.FunctionDef):
            return statement is kernel or statement.name in used
        return used.issuperset(names)

    module.body, kernel.body = [*filter(is_needed, module.body)], [*filter(is_needed, kernel.body)]
    return module


def _is_outermost(parent, node):
    return isinstance(parent, ast.With)


def _is_statement(parent, node):
    return isinstance(node, ast.stmt)


def _is_expression(parent, node):
    return isinstance(node, ast.expr)


def shrink(source, device="cpu", architecture=None):
    goal = check(source, device, architecture)[:2]

    def still_fails(module):
        try:
            return check(ast.unparse(module) + "\n", device, architecture)[:2] == goal
        except Exception:  # the reference found that it is no program any more
            return False

    module = ast.parse(source)
    for is_tried in _is_outermost, _is_statement, _is_expression, _is_statement:
        numbers = [number for number, (parent, *_, node) in enumerate(_launch_slots(module)) if is_tried(parent, node)]
        for number in reversed(numbers):  # a change leaves the earlier slots where they are
            for choice in range(len(_simpler(_launch_slots(module)[number][-1]))):
                candidate = _replaced(module, number, choice)
                if still_fails(candidate):
                    module = candidate
                    break
    tidy = _without_unused_names(module)
    return ast.unparse(tidy if still_fails(tidy) else module) + "\n"

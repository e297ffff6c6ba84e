"""Reads a function's source, for what must be known of it before it runs."""

import ast
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from tilewright._ir.source import KernelError, Site


def definition(code: CodeType) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        site = Site(code.co_filename, code.co_firstlineno)
        raise KernelError(
            f"the source of `{code.co_name}` cannot be read; define it in a file or a notebook", site
        ) from None
    if lines[0][0].isspace():
        lines, first = ["if True:\n", *lines], first - 1
    tree = ast.increment_lineno(ast.parse("".join(lines)), first - 1)
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


def annotated_in_body(function: Callable[..., Any]) -> set[str]:
    """The parameters that a statement such as `A: T.Tensor(...)` describes."""
    statements = (node for node in ast.walk(definition(function.__code__)) if isinstance(node, ast.AnnAssign))
    names = {node.target.id for node in statements if isinstance(node.target, ast.Name) and node.value is None}
    return names & set(inspect.signature(function).parameters)


def constants_in_shapes(function: Callable[..., Any]) -> Iterator[tuple[str, tuple[str, int]]]:
    """The constants that a statement such as `A: T.Tensor((M, K))` names, each with that parameter and its axis."""
    for node in ast.walk(definition(function.__code__)):
        match node:
            case ast.AnnAssign(
                target=ast.Name(id=tensor),
                annotation=ast.Call(args=[shape, *_]) | ast.Subscript(slice=ast.Tuple(elts=[ast.Tuple() as shape, *_])),
                value=None,
            ) if isinstance(shape, ast.Tuple | ast.List):
                sizes = enumerate(shape.elts)
                yield from ((size.id, (tensor, axis)) for axis, size in sizes if isinstance(size, ast.Name))

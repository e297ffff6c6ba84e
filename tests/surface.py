"""The public surface: names with their signatures, operators' schemas, and the commands' flags.

`python tests/surface.py > tests/released/VERSION/surface.json` records it for a release.
"""

import ast
import inspect
import json
import pkgutil
import re
from importlib import import_module

import torch
from typer.testing import CliRunner

import tilewright
from tilewright._cli.app import COMMANDS, build_app


class _Elided:
    """Stands for a default that is no literal."""

    def __repr__(self):
        return "..."


def _signature(thing):
    """As source text, or None for a value that is not called."""
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return None
    parameters = []
    for parameter in signature.parameters.values():
        default = parameter.default
        if default is not parameter.empty and type(default) not in (type(None), bool, int, float, str):
            default = _Elided()
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from _public_modules(import_module(f"{package.__name__}.{found.name}"))


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("tilewright")


def _names_in(module):
    if "__all__" in vars(module):
        return module.__all__
    public = {name: thing for name, thing in vars(module).items() if not name.startswith("_") and _is_ours(thing)}
    is_package = "__path__" in vars(module)  # it hands names on; a plain module only imports them for itself
    return [name for name, thing in public.items() if is_package or thing.__module__ == module.__name__]


def _names():
    for module in _public_modules(tilewright):
        for name in _names_in(module):
            thing = getattr(module, name)
            yield f"{module.__name__}.{name}", _signature(thing)
            if inspect.isclass(thing) and _is_ours(thing):
                for method, function in inspect.getmembers(thing, inspect.isfunction):
                    if not method.startswith("_") and _is_ours(function):
                        yield f"{module.__name__}.{name}.{method}", _signature(function)


def _flags(command):
    shown = CliRunner().invoke(build_app(command), [command, "--help"], env={"COLUMNS": "300", "TERM": "dumb"}).output
    return " ".join(sorted({word for word in re.split(r"[^\w-]+", shown) if re.match("--?[a-z]", word)}))


def surface():
    names = dict(sorted(_names()))
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("tilewright::")]
    return {"names": names, "operators": sorted(schemas), "flags": {command: _flags(command) for command in COMMANDS}}


def _parsed(text):
    """The signature, with each default as its source text."""
    arguments = ast.parse(f"def f{text}: pass").body[0].args
    arguments.defaults = [ast.Constant(ast.unparse(default)) for default in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(ast.unparse(default)) for default in arguments.kw_defaults]
    return inspect.signature(eval(ast.unparse(ast.Lambda(arguments, ast.Constant(None)))))


def _calls(signature):
    """The fullest and the barest calls that it takes, by position and by keyword. Each argument is its own name."""
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    kinds = {p.kind for p in signature.parameters.values()}
    for given in named, [p for p in named if p.default is p.empty]:
        by_position = [p.name for p in given if p.kind != p.KEYWORD_ONLY]
        keywords = {p.name: p.name for p in given if p.kind == p.KEYWORD_ONLY}
        yield by_position, keywords
        only_by_position = [p.name for p in given if p.kind == p.POSITIONAL_ONLY]
        yield only_by_position, {p.name: p.name for p in given if p.kind != p.POSITIONAL_ONLY}
        if given is named and inspect.Parameter.VAR_POSITIONAL in kinds:
            yield by_position + ["more"] * 20, keywords
        if given is named and inspect.Parameter.VAR_KEYWORD in kinds:
            yield by_position, keywords | {"any_other": "more"}


def serves(new_text, old_text):
    """Whether the calls that fitted the old signature give each of its parameters the same value in the new one."""
    old, new = _parsed(old_text), _parsed(new_text)
    named = [p.name for p in old.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for args, keywords in _calls(old):
        try:
            was, now = old.bind(*args, **keywords), new.bind(*args, **keywords)
        except TypeError:
            return False
        was.apply_defaults()
        now.apply_defaults()
        if any(now.arguments.get(name) != was.arguments[name] for name in named):
            return False
    return True


def broken(released, present):
    """What a program that was written against `released` would miss."""
    for name, old in released["names"].items():
        if name not in present["names"]:
            yield f"{name} is gone"
        elif old is not None and not serves(present["names"][name] or "()", old):
            yield f"{name}{old} has become {present['names'][name]}"
    schemas = [torch._C.parse_schema(text) for text in present["operators"]]
    for text in released["operators"]:
        if not any(schema.is_backward_compatible_with(torch._C.parse_schema(text)) for schema in schemas):
            yield f"no operator takes the calls of {text}"
    for command, flags in released["flags"].items():
        for flag in sorted(set(flags.split()) - set(present["flags"].get(command, "").split())):
            yield f"{command} has lost {flag}"


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))

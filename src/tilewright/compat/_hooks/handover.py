"""Our functions laid over those of a real library, which keeps the calls that we would refuse or serve slowly."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from itertools import takewhile
from types import ModuleType
from typing import Any

import torch

from tilewright._ops.errors import ArgumentError
from tilewright._ops.route import has_kernels
from tilewright._runtime.served import served
from tilewright.compat._hooks.drop_in import NotOffered, Role, role_of, since_of
from tilewright.compat._hooks.importing import loaded_modules

Call = Callable[..., Any]


class _Handover(threading.local):
    active = False  # a real function is running, so the library's calls to itself stay real


_handover = _Handover()


def lay_over(real: ModuleType, ours: ModuleType, package: str) -> None:
    """Put the marked functions of `ours` into `real`, and wherever else `package` has bound the ones they replace."""
    namespaces = [vars(module) for module in loaded_modules(package).values()]
    for name, function in list(vars(ours).items()):
        role, original = role_of(function), getattr(real, name, None)
        if role is None or role_of(original):
            continue
        if original is None:
            setattr(real, name, function)
            continue
        combined = _both(function, original) if role is Role.SETTING else _either(function, original, role)
        functools.update_wrapper(combined, original, updated=())
        vars(combined).update(vars(function), __wrapped__=original)
        setattr(real, name, combined)
        for namespace in namespaces:
            if namespace.get(name) is original:
                namespace[name] = combined


def _both(ours: Call, real: Call) -> Call:
    def setter(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        ours(*args, **kwargs)
        return result

    return setter


def _parameters(function: Call) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # a function of a C++ extension
        return {}


def _positions(ours: Call, real: Call) -> tuple[int, list[str]]:
    """How many leading parameters the two share, and the names of those that the real one takes by position after them.

    Releases insert parameters in the middle, so those arguments must reach ours by name.
    """
    our_names, real_names = (
        [name for name, parameter in _parameters(function).items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        for function in (ours, real)
    )
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(our_names, real_names, strict=False))))
    return shared, real_names[shared:]


def _either(ours: Call, real: Call, role: Role) -> Call:
    real_has_backward = role is Role.FORWARD_CALL
    is_our_release = since_of(ours) is None or since_of(ours) in _parameters(real)
    shared, renamed = _positions(ours, real)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(ours).values())
    # Told apart beforehand, since `torch.compile` cannot catch the error of arguments that do not bind.
    keywords = frozenset(_parameters(ours))

    def call(*args: Any, **kwargs: Any) -> Any:
        if _handover.active:
            return real(*args, **kwargs)
        is_known = is_our_release and (takes_any or all(name in keywords for name in kwargs))
        if is_known and _suits_us((*args, *kwargs.values()), real_has_backward):
            try:
                if not renamed or len(args) <= shared:
                    return ours(*args, **kwargs)
                if len(args) <= shared + len(renamed):
                    return ours(*args[:shared], **dict(zip(renamed, args[shared:], strict=False)), **kwargs)
            except (NotOffered, ArgumentError):
                pass
            except TypeError as error:
                # With no frame of ours below, the arguments did not bind: they are those of another release.
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
        return _hand_over(real, args, kwargs)

    return call


def _suits_us(arguments: tuple[Any, ...], real_has_backward: bool) -> bool:
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    if real_has_backward and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    # The real libraries have no CPU code, so ours is the better answer there even without kernels.
    return not tensors or tensors[0].is_cpu or has_kernels(tensors[0].device)


def _hand_over(real: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():  # a graph that counted its calls would be traced anew for each
        return real(*args, **kwargs)
    served["real"] += 1
    _handover.active = True
    try:
        return real(*args, **kwargs)
    finally:
        _handover.active = False

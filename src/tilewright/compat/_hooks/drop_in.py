"""What a drop-in module needs in order to lie over the library that it replaces.

The decorators only mark a function, so a direct call costs nothing more. Where the real library is installed, the
overlay replaces the marked names in it and leaves all others alone. A marked function refuses a call, before it
writes anything, by raising `NotOffered` or `ArgumentError`; the overlay then hands that call to the real library.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NoReturn, TypeVar


@dataclass(frozen=True)
class Library:
    """A library that we stand in for."""

    distribution: str | None = None  # its name on PyPI, if programs look for its metadata
    release: str = "0"  # the upstream release that we follow
    companions: tuple[str, ...] = ()  # other top-level modules of the same distribution
    vendored: str | None = None  # a program's own copy, which it uses only if the top-level name does not import
    language: bool = False  # replaced whole or not at all

    @property
    def version(self) -> str:
        return f"{self.release}+tilewright"


# Each key is a top-level name, and the name of its drop-in under `tilewright.compat`.
LIBRARIES = {
    "deep_gemm": Library("deep-gemm", "2.5.0", vendored="vllm.third_party.deep_gemm"),
    "flash_attn": Library("flash-attn", "2.8.3"),
    "flash_attn_interface": Library("flash-attn-3", "3.0.0", companions=("flash_attn_3",)),
    "flash_mla": Library("flash-mla", "1.0.0"),
    "mindiesd": Library(),
    "sgl_fa3": Library(),
    "tilelang": Library("tilelang", "0.1.13", language=True),
}


class NotOffered(NotImplementedError):
    """A valid call that we do not serve. Its one argument names the feature: `NotOffered("dropout")`."""

    def __str__(self) -> str:
        return f"{self.args[0]} is not offered by Tilewright"


def not_offered(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a drop-in module: `__getattr__ = not_offered(__name__)`."""
    public = module.removeprefix("tilewright.compat.").lstrip("_")

    def missing(name: str) -> NoReturn:
        raise AttributeError(f"{public}.{name} is not offered by Tilewright", name=name)

    return missing


class Role(Enum):
    CALL = auto()
    FORWARD_CALL = auto()
    SETTING = auto()


Function = TypeVar("Function", bound=Callable[..., Any])


def _mark(function: Function, role: Role) -> Function:
    vars(function)["_drop_in_role"] = role
    return function


def role_of(value: object) -> Role | None:
    role = getattr(value, "_drop_in_role", None)
    return role if isinstance(role, Role) else None


def replaces(function: Function) -> Function:
    """Ours serves this call, unless it refuses or the tensors are on a device that our kernels do not run on."""
    return _mark(function, Role.CALL)


def replaces_forward(function: Function) -> Function:
    """Like `replaces`, where the real function has a backward pass: calls that want gradients stay with it.

    A function that is one half of a pair, whose results a caller may feed to the real backward function, takes no mark.
    """
    return _mark(function, Role.FORWARD_CALL)


def since(parameter: str) -> Callable[[Function], Function]:
    """A real function that lacks this parameter may return other results than ours, so it keeps all its calls.

    Version strings do not tell those releases apart.
    """

    def mark(function: Function) -> Function:
        vars(function)["_drop_in_since"] = parameter
        return function

    return mark


def since_of(function: Callable[..., Any]) -> str | None:
    return vars(function).get("_drop_in_since")


def shared_setting(function: Function) -> Function:
    """A setter that must reach both libraries."""
    return _mark(function, Role.SETTING)

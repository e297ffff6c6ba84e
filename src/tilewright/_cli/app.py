"""The table of commands. A command's module is imported only when it is called, since most of them need PyTorch."""

import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import typer

from tilewright import __version__


class Command(NamedTuple):
    target: str  # "module:name" under this package: a function with Typer's annotations, or a Typer group
    summary: str
    settings: dict[str, Any] | None = None  # Typer's `context_settings`


_OWN_FLAGS = {"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": []}

COMMANDS = {
    "demo": Command("demo:demo", "Run one call of each kind beside PyTorch, on the GPU or in the simulator."),
    "bench": Command("bench:bench", "Time our kernels beside every installed peer."),
    "fmha": Command("fmha:fmha", "Run, check and time self-attention, as fmha.exe does.", _OWN_FLAGS),
    "fmhca": Command("fmha:fmhca", "Run, check and time cross-attention, as fmhca.exe does.", _OWN_FLAGS),
    "sweep": Command("sweep:sweep", "Hold attention to PyTorch's over a list of shapes."),
    "run": Command("run:run", "Run a program with our drop-in modules in place.", {"allow_interspersed_args": False}),
    "warm": Command("warm:warm", "Compile kernels into the cache ahead of time, without a GPU."),
    "cache": Command("cache:commands", "List or clear the cache of compiled kernels."),
    "info": Command("info:info", "Print the GPU, the driver, NVRTC and the cache's place."),
}


def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Fast Hopper kernels for PyTorch, the tile language that they are written in, and its simulator."""
    if version:
        print(f"tilewright {__version__}")
        raise typer.Exit


def build_app(called: str | None) -> typer.Typer:
    """The application, in which the command `called` is loaded and the others are only listed."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_root)
    for name, command in COMMANDS.items():
        target = pkgutil.resolve_name(f"{__package__}.{command.target}") if name == called else lambda: None
        if isinstance(target, typer.Typer):
            app.add_typer(target, name=name, short_help=command.summary)
        else:
            app.command(name, short_help=command.summary, context_settings=command.settings)(target)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    called = next((word for word in words if not word.startswith("-")), None)
    build_app(called)(words, prog_name="tilewright")

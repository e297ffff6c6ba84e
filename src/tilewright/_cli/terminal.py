"""What the commands share: output, progress bars and errors."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn, TypeVar

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress

Item = TypeVar("Item")

SIMULATOR_NOTE = "No Hopper GPU: our kernels run in the simulator, and times are the simulator's."

_PIPED_WIDTH = 160
_console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def say(what: RenderableType = "") -> None:
    _console.print(what, soft_wrap=isinstance(what, str))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def fail(message: str, status: int = 2) -> NoReturn:
    """End the command. The status is 2 for a bad request, and 1 for work that failed."""
    print(f"tilewright: {message}", file=sys.stderr)
    raise typer.Exit(status)


def progress_bar(*texts: str) -> Progress:
    """A bar followed by `texts`, which are formats of Rich's `task`. It is disabled unless the output is a terminal."""
    return Progress(BarColumn(), *texts, console=_console, transient=True, disable=not _console.is_terminal)


def progress(items: Iterable[Item], doing: str, total: int | None = None) -> Iterable[Item]:
    """Iterate under a progress bar, if the output is a terminal."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=_console, transient=True, disable=not _console.is_terminal) as bar:
        yield from bar.track(items, total, description=doing)


def check_plot(path: Path) -> None:
    """Refuses a --plot that could not be drawn, before the work that it would show."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        fail(f"--plot takes a .png, .svg or .pdf file in a folder that exists, not {path}")
    if find_spec("matplotlib") is None:
        fail("--plot needs Matplotlib: pip install 'tilewright[plot]'")

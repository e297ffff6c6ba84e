"""What the commands share: output, progress bars, errors, and a look at the machine."""

import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")

_PIPED_WIDTH = 160
_console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def say(what: RenderableType = "") -> None:
    _console.print(what, soft_wrap=isinstance(what, str))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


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


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


def check_plot(path: Path) -> None:
    """Refuses a --plot that could not be drawn, before the work that it would show."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        fail(f"--plot takes a .png, .svg or .pdf file in a folder that exists, not {path}")
    if find_spec("matplotlib") is None:
        fail("--plot needs Matplotlib: pip install 'tilewright[plot]'")


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hopper() -> "torch.device | None":
    """The current GPU, if our kernels run on it."""
    import torch  # it takes seconds, and some commands never need it

    from tilewright._ops.route import gpu_has_kernels

    if torch.cuda.is_available() and gpu_has_kernels(index := torch.cuda.current_device()):
        return torch.device("cuda", index)
    return None

"""`tilewright run`: become the given program, with our start-up file on the path of each Python that it starts."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilewright.compat import _launcher
from tilewright.compat._hooks.drop_in import LIBRARIES
from tilewright.compat._hooks.overlay import SDPA, check_names
from tilewright.compat._launcher import ENGINES, OPTIONS_VARIABLE

_SITE = Path(_launcher.__file__).parent / "site"
_NAMES = ", ".join([*LIBRARIES, SDPA, *ENGINES])


def run(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments.", metavar="COMMAND...")],
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help=f"Only these drop-ins and plug-ins, separated by commas: {_NAMES}."),
    ] = None,
    report: Annotated[bool, typer.Option("--report", help="At each process's exit, say who served its calls.")] = False,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Device 'cuda' means the CPU, and our kernels run in the simulator.")
    ] = False,
    npu: Annotated[
        bool, typer.Option("--npu", help="For programs written for Ascend: device 'npu' means the GPU, else the CPU.")
    ] = False,
) -> None:
    """Run a program, and the processes that it starts, with our drop-in modules and the engines' plug-ins."""
    names = [name.strip() for option in only or [] for name in option.split(",")]
    try:
        check_names(names, ENGINES)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--only") from None

    environment = dict(os.environ)
    environment[OPTIONS_VARIABLE] = json.dumps({"only": names, "report": report, "simulate": simulate, "npu": npu})
    inherited = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path != str(_SITE)]
    environment["PYTHONPATH"] = os.pathsep.join([str(_SITE), *inherited])
    if simulate:
        environment["CUDA_VISIBLE_DEVICES"] = ""

    # Replacing this process hands its signals and its exit status to the program. Python ignores these two
    # signals, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        hint = "; put `python` before it" if command[0].endswith(".py") else ""
        print(f"tilewright run: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}{hint}", file=sys.stderr)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None

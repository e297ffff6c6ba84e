"""The commands `fmha` and `fmhca`. PyTorch is imported only once there is something to run."""

import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from tilewright._tools.fmha.flags import describe_flags, help_row, parse
from tilewright._tools.fmha.links import make_links
from tilewright._tools.fmha.lists import GRIDS, Row, file_rows, grid_rows
from tilewright._tools.refusal import Refusal

PASSED, FAILED, INTERRUPTED, REFUSED = 0, 1, 130, 255

_OPTIONS = {
    "--cases FILE": "run one command line per row, or the harness's dry-run output",
    "--grid NAME": f"run a grid: {', '.join(GRIDS)} or all",
    "--times": "with those two, print every case's time; flags beside them apply to every row",
    "--link DIR": "make DIR/fmha.exe and DIR/fmhca.exe, for TensorRT-LLM's harness",
    "--help": "print this",
}


def _help(program: str) -> str:
    kind = "cross" if program == "fmhca" else "self"
    return "\n".join(
        [
            f"Usage: {program} [FLAGS]\n",
            f"Run {kind}-attention on our kernels, check it and time it. Without a Hopper GPU it is simulated.",
            f"The exit status is {PASSED} if it passed, {FAILED} if it failed, and {REFUSED} if it was refused.\n",
            *(help_row(*option) for option in _OPTIONS.items()),
            describe_flags(program),
        ]
    )


def _split(words: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Our options that take a value, and the other words."""
    options, others, rest = [], [], iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if name not in ("--cases", "--grid", "--link"):
            others.append(word)
        elif value := value if equals else next(rest, ""):
            options.append((name, value))
        else:
            raise Refusal(f"{name} needs a value")
    return options, others


def _serve(program: str, words: Sequence[str]) -> bool:
    if "--help" in words:
        print(_help(program))
        return True
    options, flags = _split([word for word in words if word != "--times"])
    rows: list[Row] = []
    for name, value in options:
        if name != "--link":
            rows += grid_rows(value) if name == "--grid" else file_rows(Path(value), program)
        elif len(options) > 1 or flags:
            raise Refusal("--link runs nothing, so it takes no other flags")
        else:
            print(*make_links(Path(value)), sep="\n")
            return True
    case = None if rows else parse(program, flags)

    from tilewright._cli.fmha_report import run_many, run_one

    return run_many(rows, flags, "--times" in words) if case is None else run_one(case)


def execute(program: str, words: Sequence[str]) -> int:
    """The exit status."""
    try:
        return PASSED if _serve(program, words) else FAILED
    except Refusal as refusal:
        print(f"{program}: {refusal}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED


def fmha(context: typer.Context) -> None:
    raise typer.Exit(execute("fmha", context.args))


def fmhca(context: typer.Context) -> None:
    raise typer.Exit(execute("fmhca", context.args))


def fmha_main() -> int:
    return execute("fmha", sys.argv[1:])


def fmhca_main() -> int:
    return execute("fmhca", sys.argv[1:])

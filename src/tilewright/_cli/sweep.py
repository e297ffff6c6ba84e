"""`tilewright sweep`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from tilewright._cli.terminal import SIMULATOR_NOTE, check_plot, counted, fail, progress_bar, say
from tilewright._tools.refusal import Refusal
from tilewright._tools.sweep.cases import ENUMERATION, Case, enumerate_cases, read_cases
from tilewright._tools.sweep.plot import plot as draw
from tilewright._tools.sweep.results import OK
from tilewright._tools.sweep.running import ENUMERATION_FILE, Summary, Sweep
from tilewright._tools.sweep.worker import WorkerLost

_FIXED_COST = 2e11  # the operations that would take as long as any case's inputs, launches and comparison
_SECONDS_BETWEEN_LINES = 30


def sweep(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[CASES.csv | FIRST:LAST[:STEP]]",
            help="A list with the columns batch_size, head_num, q_seqlen, kv_seqlen, head_dim and dtype.",
        ),
    ] = None,
    enumeration: Annotated[
        bool,
        typer.Option(
            "--enumerate",
            help=f"Run a range of lengths ({ENUMERATION}) with one bfloat16 head of 128, "
            f"and list them in {ENUMERATION_FILE} beside the results.",
        ),
    ] = False,
    output: Annotated[Path, typer.Option(metavar="RESULTS.csv", help="A sweep resumes behind its last row.")] = Path(
        "acc_output_results.csv"
    ),
    min_cosine: Annotated[float, typer.Option(help="A case with a lower cosine fails.")] = 0.9999,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="A case that takes longer has hung.")] = 300,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw error and speed against length.")] = None,
) -> None:
    """Run a list of shapes on our attention and on PyTorch's, and write the differences to a CSV file."""
    try:
        _check_options(min_cosine, timeout, plot)
        if enumeration:
            cases, lines = enumerate_cases(source or ENUMERATION), None
        elif source is None:
            raise Refusal("give a CSV file of cases, or --enumerate")
        else:
            cases, lines = read_cases(Path(source))
        with closing(Sweep(cases, lines, output, min_cosine)) as job:
            if done := job.resume():
                say(f"{output} already holds {done} of {counted(len(cases), 'case')}.")
            if done < len(cases):
                _run(job, cases, done, timeout)
            _show(job.summary)
            say(f"The results are in {output}.")
            if plot is not None:
                draw(plot, job.results.read())
    except Refusal as refusal:
        fail(str(refusal))
    except OSError as error:
        fail(f"cannot write to {error.filename or output}: {error.strerror}")
    except WorkerLost as lost:
        fail(f"cannot start a worker: {lost}", status=1)
    except KeyboardInterrupt:
        fail("interrupted; the same command resumes", status=130)
    raise typer.Exit(0 if job.summary.all_passed else 1)


def _check_options(min_cosine: float, timeout: float, plot: Path | None) -> None:
    if not -1 <= min_cosine <= 1:
        raise Refusal(f"--min-cosine must be from -1 to 1, not {min_cosine}")
    if not 0 < timeout <= 1e6:
        raise Refusal(f"--timeout must be above 0 and at most 1,000,000, not {timeout}")
    if plot is not None:
        check_plot(plot)


def _run(job: Sweep, cases: Sequence[Case], first: int, timeout: float) -> None:
    gpu_name = job.start(timeout)
    say(SIMULATOR_NOTE if gpu_name is None else f"Running on {gpu_name}.")
    for case in _with_progress(cases, first):
        result = job.run(case)
        if result.status != OK:
            say(f"{result.status.upper()} {case}: {result.reason}")


def _with_progress(cases: Sequence[Case], first: int) -> Iterator[Case]:
    """The cases from `first` on. The time left goes by their work, since the last may be a thousand times the first."""
    total, done = sum(case.operations + _FIXED_COST for case in cases[first:]), 0.0
    start = last_line = time.monotonic()
    with progress_bar("{task.percentage:3.0f}%", "{task.description}") as bar:
        task = bar.add_task(f"{first}/{len(cases)} cases", total=total)
        for index in range(first, len(cases)):
            yield cases[index]
            done, now = done + cases[index].operations + _FIXED_COST, time.monotonic()
            left = timedelta(seconds=round((now - start) * max(total - done, 0) / done))
            state = f"{index + 1}/{len(cases)} cases, {left} left"
            bar.update(task, completed=done, description=state)
            if bar.disable and now - last_line >= _SECONDS_BETWEEN_LINES:  # a log gets a line now and then
                say(state)
                last_line = now


def _show(summary: Summary) -> None:
    table = Table("Worst cases", "Cosine", "Max error", "Mean error", "Status", box=None, pad_edge=False)
    for case, result in summary.worst:
        errors = zip(result[:3], (".8f", ".3g", ".3g"), strict=True)
        numbers = ["" if value is None else format(value, spec) for value, spec in errors]
        table.add_row(str(case), *numbers, f"{result.status}: {result.reason}".removesuffix(": "))
    say(table)
    counts = ", ".join(f"{summary.statuses[status]} {status}" for status in dict.fromkeys((OK, *summary.statuses)))
    say(f"{counted(summary.statuses.total(), 'case')}: {counts}")

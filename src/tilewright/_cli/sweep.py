"""`tilewright sweep`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from tilewright._cli.terminal import check_plot, counted, fail, say
from tilewright._tools.cases_file import SIMULATOR_NOTE, Refusal, check_simulable
from tilewright._tools.sweep import report
from tilewright._tools.sweep.cases import ENUMERATION, Case, enumerate_cases, read_cases, write_enumeration
from tilewright._tools.sweep.results import OK, ResultsFile
from tilewright._tools.sweep.worker import Worker, WorkerLost

_ENUMERATION_FILE = "enumerated_cases.csv"
_SAMPLE = 1000  # cases whose kernels are compiled ahead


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
            f"and list them in {_ENUMERATION_FILE} beside the results.",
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
        passed = _sweep(cases, lines, output, min_cosine, timeout, plot)
    except Refusal as refusal:
        fail(str(refusal))
    except OSError as error:
        fail(f"cannot write to {error.filename or output}: {error.strerror}")
    except WorkerLost as lost:
        fail(f"cannot start a worker: {lost}", status=1)
    except KeyboardInterrupt:
        fail("interrupted; the same command resumes", status=130)
    raise typer.Exit(0 if passed else 1)


def _check_options(min_cosine: float, timeout: float, plot: Path | None) -> None:
    if not -1 <= min_cosine <= 1:
        raise Refusal(f"--min-cosine must be from -1 to 1, not {min_cosine}")
    if not 0 < timeout <= 1e6:
        raise Refusal(f"--timeout must be above 0 and at most 1,000,000, not {timeout}")
    if plot is not None:
        check_plot(plot)


def _sweep(
    cases: Sequence[Case],
    lines: Sequence[int] | None,
    output: Path,
    min_cosine: float,
    timeout: float,
    plot: Path | None,
) -> bool:
    """`lines` says where each case stands in its file, and is None for an enumeration."""
    listing = output.parent / _ENUMERATION_FILE
    if lines is None and output == listing:
        raise Refusal(f"{listing} is where the list of cases goes; choose another --output")
    with ExitStack() as cleanup:
        results, summary = ResultsFile(output, cases), report.Summary()
        cleanup.callback(results.close)
        for case, result in results.read():
            summary.add(case, result.judged(min_cosine))
        if done := summary.statuses.total():
            say(f"{output} already holds {done} of {counted(len(cases), 'case')}.")

        if done < len(cases):
            worker = Worker(timeout)
            cleanup.callback(worker.stop)
            if worker.gpu_name is None:
                _require_simulable(cases, lines, done)
            if lines is None:
                write_enumeration(listing, cases)
            say(SIMULATOR_NOTE if worker.gpu_name is None else f"Running on {worker.gpu_name}.")
            worker.prepare(cases[done :: -(-(len(cases) - done) // _SAMPLE)])
            for case in report.with_progress(cases, done):
                result = worker.measure(case).judged(min_cosine)
                results.append(case, result)
                summary.add(case, result)
                if result.status != OK:
                    say(f"{result.status.upper()} {case}: {result.reason}")

        summary.show()
        say(f"The results are in {output}.")
        if plot is not None:
            report.plot(plot, results.read())
    return summary.all_passed


def _require_simulable(cases: Sequence[Case], lines: Sequence[int] | None, first: int) -> None:
    for index in range(first, len(cases)):
        try:
            check_simulable(*cases[index][:5])
        except Refusal as refusal:
            place = "" if lines is None else f"line {lines[index]}: "
            raise Refusal(f"{place}{cases[index]} is {refusal}") from None

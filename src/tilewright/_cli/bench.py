"""The options of `tilewright bench`, and its progress and reports."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, TextIO

import torch
import typer
from rich import box
from rich.table import Table

from tilewright._cli.terminal import check_plot, cores, fail, hopper, progress, say
from tilewright._tools.bench import compiling, host, results, timing
from tilewright._tools.bench.families import choose_families, workloads
from tilewright._tools.bench.measure import Timer, brief, compile_all, measure
from tilewright._tools.bench.rig import PEERS, Rig
from tilewright._tools.bench.workload import Workload
from tilewright.compat._launcher import OPTIONS_VARIABLE

_HOST, _COMPILE = "host", "compile"
_COMPILING_PROCESSES = 8  # each holds a workload's tensors on the GPU


@dataclass
class Session:
    """One run of the command. A case that fails is reported, and the others go on."""

    rig: Rig
    failures: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(case)
            _note(case, f"FAILED, {brief(error)}")

    def time_workloads(
        self, chosen: Sequence[Workload], timer: Timer, file: TextIO, verbose: bool
    ) -> list[results.Timing]:
        rows, timings = csv.writer(file, lineterminator="\n"), []
        rows.writerow(results.Timing._fields)
        for workload in progress(chosen, "Timing"):
            case = f"{workload.family} {workload.label}"
            with self.attempt(case):
                measured = measure(workload, self.rig, timer, partial(_note, case))
                rows.writerows(each.row() for each in measured)
                file.flush()
                timings += measured
                if verbose:
                    _note(case, str(results.duels(measured)[workload.family][0]))
        return timings

    def time_host(self, timer: Timer) -> Table:
        table = Table("call", "host µs", "peer", "its µs", "ours / its", box=box.SIMPLE_HEAD)
        for name in progress(host.CASES, "Host time"):
            with self.attempt(name):
                table.add_row(*host.host_row(name, self.rig, timer, partial(_note, name)))
        return table


def _note(case: str, text: str) -> None:
    say(f"{case}: {text}")


def _peers(names: str | None) -> frozenset[str]:
    chosen = frozenset(PEERS if names is None else filter(None, map(str.strip, names.split(","))))
    if unknown := chosen - set(PEERS):
        raise ValueError(f"there is no peer named {min(unknown)!r}; choose from {', '.join(PEERS)}")
    return chosen


def _report(timings: Sequence[results.Timing], plot: Path | None, title: str) -> None:
    if timings:
        say(results.summary(timings))
    if plot:
        results.plot(timings, plot, title)


def _rig(peers: frozenset[str]) -> Rig:
    device = hopper()
    if device is None:
        fail("bench needs a Hopper GPU. Without one, try `tilewright demo`, or --list and --from here.")
    if OPTIONS_VARIABLE in os.environ:
        fail("bench cannot run under `tilewright run`, where the peers' names lead to our own kernels")
    say(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}")
    return Rig(device, peers)


def bench(
    families: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FAMILY]...", help="Names or prefixes, `host` or `compile`. Default: all families."),
    ] = None,
    output: Annotated[Path | None, typer.Option(dir_okay=False, help="Write every timing to this CSV file.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the ratios into this picture.")] = None,
    peers: Annotated[str | None, typer.Option(metavar="NAMES", help=f"Only these of {', '.join(PEERS)}.")] = None,
    case: Annotated[str, typer.Option(metavar="REGEX", help="Only workloads whose sizes match, as in 'k=7168'.")] = "",
    random: Annotated[int | None, typer.Option(min=1, max=10_000, help="Draw this many other shapes a family.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of --random.")] = 0,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile ahead.")] = _COMPILING_PROCESSES,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print a line for each workload.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Print the workloads and stop.")] = False,
    saved: Annotated[Path | None, typer.Option("--from", help="Report on an earlier --output, with no GPU.")] = None,
) -> None:
    """Time our kernels beside every installed peer, after checking our result.

    A time is the device time of all the kernels in a call, with the L2 cache flushed first: the median of 9 rounds
    in which the contenders take turns. `host` reports the host time of small calls, and the time of a first call.
    """
    words = [word for word in families or [] if word not in (_HOST, _COMPILE)]
    wants_host = _HOST in (families or [])
    try:
        if _COMPILE in (families or []):
            say(compiling.report())
            if not words and not wants_host:
                return
        names = choose_families(words) if words or not wants_host else []
        chosen = [each for each in workloads(names, random, seed) if re.search(case, each.label)]
        admitted = _peers(peers)
        if plot:
            check_plot(plot)
        if saved:
            timings = [
                each for each in results.read_timings(saved) if each.family in names and re.search(case, each.case)
            ]
            if not results.duels(timings):
                raise ValueError(f"{saved} holds no timing of Tilewright for these workloads")
            _report(timings, plot, "Tilewright beside the fastest peer")
        elif not chosen and not wants_host:
            raise ValueError(f"no workload matches {case!r}; --list shows them")
        elif list_only:
            say("\n".join(f"{each.family} {each.label}" for each in chosen))
        else:
            _run(Session(_rig(admitted)), chosen, wants_host, output, plot, jobs, verbose)
    except re.error as error:
        fail(f"--case is no regular expression: {error}")
    except (ValueError, OSError, csv.Error) as error:
        fail(str(error))


def _run(
    session: Session,
    chosen: Sequence[Workload],
    wants_host: bool,
    output: Path | None,
    plot: Path | None,
    jobs: int,
    verbose: bool,
) -> None:
    if chosen:
        with open(output or os.devnull, "w", newline="") as file:
            if (processes := min(jobs, cores(), len(chosen))) > 1:
                list(progress(compile_all(chosen, session.rig, processes), "Compiling", len(chosen)))
            timings = session.time_workloads(chosen, timing.device_times, file, verbose)
        with session.attempt("the report"):
            _report(timings, plot, f"Tilewright beside the fastest peer, on {torch.cuda.get_device_name()}")
    if wants_host:
        say(session.time_host(timing.host_times))
        with session.attempt("the first call"):
            say(
                "First tw.matmul: {:.2f} s with an empty cache, {:.3f} s with a filled one".format(
                    *host.first_call_seconds()
                )
            )
    for advice in session.rig.missing.values():
        say(advice)
    if session.failures:
        fail(f"{len(session.failures)} failed, and count in no ratio: {'; '.join(session.failures)}", status=1)

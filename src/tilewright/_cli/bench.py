"""The options of `tilewright bench`, and its progress and reports."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, TextIO

import torch
import typer
from rich import box
from rich.table import Column, Table

from tilewright._cli.terminal import check_plot, counted, fail, progress, say
from tilewright._runtime.processes import cores
from tilewright._tools.bench import compiling, host, results, timing
from tilewright._tools.bench.families import FAMILIES, choose_families, workloads
from tilewright._tools.bench.measure import measure
from tilewright._tools.bench.plot import plot as draw
from tilewright._tools.bench.rig import OURS, PEERS, Rig
from tilewright._tools.bench.session import Session
from tilewright._tools.bench.workers import Workers
from tilewright._tools.bench.workload import Workload
from tilewright._tools.testbed import hopper
from tilewright.compat._launcher import OPTIONS_VARIABLE

_HOST, _COMPILE = "host", "compile"
_MOST_PROCESSES = 16  # each holds a workload's tensors on the GPU


def _note(case: str, text: str) -> None:
    say(f"{case}: {text}")


def _peers(names: str | None, known: Sequence[str] = PEERS) -> frozenset[str]:
    chosen = frozenset(known if names is None else filter(None, map(str.strip, names.split(","))))
    if unknown := chosen - set(known):
        raise ValueError(f"there is no peer named {min(unknown)!r}; choose from {', '.join(known)}")
    return chosen


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"--case is no regular expression: {error}") from None


def _summary(timings: Sequence[results.Timing]) -> Table:
    numbers = [Column(name, justify="right") for name in ("cases", "best TFLOP/s", "ratio", "worst")]
    table = Table(
        Column("family", no_wrap=True),
        *numbers,
        "worst workload",
        box=box.SIMPLE_HEAD,
        caption="ratio: the fastest peer's time over ours, as a geometric mean; above 1 we are faster",
    )
    for name, family in results.comparisons(timings).items():
        verdict = ["", "", "no peer"]
        if ratios := results.ratios_of(family):
            worst = min((each for each in family if each.peer), key=lambda each: each.ratio)
            assert worst.peer
            verdict = [
                f"{geometric_mean(ratios):.3f}",
                f"{worst.ratio:.3f}",
                f"{worst.ours.case} ({worst.peer.contender})",
            ]
        table.add_row(name, str(len(family)), f"{max(comparison.ours.tflops for comparison in family):.0f}", *verdict)
    return table


def _report(timings: Sequence[results.Timing], plot: Path | None, title: str) -> None:
    if timings:
        say(_summary(timings))
    if plot:
        draw(timings, plot, title)


def _report_saved(
    paths: Sequence[Path], words: Sequence[str], case: re.Pattern[str], peers: str | None, plot: Path | None
) -> None:
    """The files may name families and peers that this release does not have."""
    timings = results.read_runs(paths)
    families = choose_families(words, dict.fromkeys([*FAMILIES, *(each.family for each in timings)]))
    in_file = {each.contender.partition("_")[0] for each in timings} - {OURS}
    rig = Rig(torch.device("cpu"), _peers(peers, [*PEERS, *sorted(in_file - set(PEERS))]))
    timings = [x for x in timings if x.family in families and case.search(x.case) and rig.admits(x.contender)]
    if not results.comparisons(timings):
        raise ValueError(f"{' and '.join(map(str, paths))} holds no timing of Tilewright for these workloads")
    order = {name: place for place, name in enumerate(families)}
    _report(sorted(timings, key=lambda each: order[each.family]), plot, "Tilewright beside the fastest peer")
    timed = {each.workload for each in timings if each.contender == OURS}
    if others := {each.workload for each in timings} - timed:
        count, example = counted(len(others), "workload"), " ".join(min(others))
        say(f"Left out, with no time of Tilewright: {count}, such as {example}")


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
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile, up to one a core.")] = _MOST_PROCESSES,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print a line for each workload.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Print the workloads and stop.")] = False,
    saved: Annotated[
        list[Path] | None, typer.Option("--from", help="Report on an earlier --output, or on several, with no GPU.")
    ] = None,
) -> None:
    """Time our kernels beside every installed peer, after checking every result.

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
        pattern = _pattern(case)
        if plot:
            check_plot(plot)
        if saved:
            if output or random or wants_host:
                say("--from times nothing, so --output, --random and `host` have no effect.")
            _report_saved(saved, words, pattern, peers, plot)
            return
        names = choose_families(words) if words or not wants_host else []
        chosen = [each for each in workloads(names, random, seed) if pattern.search(each.label)]
        admitted = _peers(peers)
        if not chosen and not wants_host:
            raise ValueError(f"no workload matches {case!r}; --list shows them")
        if list_only:
            say("\n".join(f"{each.family} {each.label}" for each in chosen))
        else:
            _run(Session(_rig(admitted), _note), chosen, wants_host, output, plot, jobs, verbose)
    except (ValueError, OSError) as error:
        fail(str(error))


def _time(session: Session, chosen: Sequence[Workload], jobs: int, file: TextIO, verbose: bool) -> list[results.Timing]:
    if jobs == 1:
        here = partial(measure, rig=session.rig, timer=timing.device_times, failed={})
        return session.time_workloads(progress(chosen, "Timing"), here, file, verbose)
    with Workers(jobs, session.rig, timing.device_times) as workers:
        start = time.monotonic()
        list(progress(workers.prepare(chosen), "Compiling", len(chosen)))
        if verbose:
            say(f"Compiled in {time.monotonic() - start:.0f} s")
        return session.time_workloads(progress(chosen, "Timing"), workers.measure, file, verbose)


def _left_out(session: Session) -> Iterator[str]:
    if unwanted := [peer for peer in PEERS if peer not in session.rig.peers]:
        yield f"Left out by --peers: {', '.join(unwanted)}."
    for (peer, why), cases in sorted(session.left_out.items()):
        counts = Counter(family for family, _ in cases)
        where = " ".join(cases[0]) if len(cases) == 1 else ", ".join(f"{name} ({n})" for name, n in counts.items())
        yield f"{peer} is left out of {where}. {why}"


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
            timings = _time(session, chosen, min(jobs, cores(), len(chosen)), file, verbose)
        with session.attempt("the report"):
            _report(timings, plot, f"Tilewright beside the fastest peer, on {torch.cuda.get_device_name()}")
    if wants_host:
        table = Table("call", "host µs", "peer", "its µs", "ours / its", box=box.SIMPLE_HEAD)
        for row in session.time_host(progress(host.CASES, "Host time"), timing.host_times):
            table.add_row(*row)
        say(table)
        with session.attempt("the first call"):
            cold, warm = host.first_call_seconds()
            say(f"First tw.matmul: {cold:.2f} s with an empty cache, {warm:.3f} s with a filled one")
    for line in _left_out(session):
        say(line)
    if session.failures:
        fail(f"{len(session.failures)} failed, and count in no ratio: {'; '.join(session.failures)}", status=1)

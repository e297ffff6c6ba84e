"""Timings as CSV rows, and what they add up to: each family's ratio."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright._tools.bench.rig import OURS
from tilewright._tools.refusal import Refusal
from tilewright._tools.tables import Table, plain
from tilewright._tools.text import parse_file


class Timing(NamedTuple):
    family: str
    case: str
    contender: str
    microseconds: float
    tflops: float

    @property
    def workload(self) -> tuple[str, str]:
        return self.family, self.case

    def row(self) -> list[str]:
        return [self.family, self.case, self.contender, f"{self.microseconds:.2f}", f"{self.tflops:.1f}"]


class Comparison(NamedTuple):
    """One workload: we, and the fastest peer if any served it."""

    ours: Timing
    peer: Timing | None

    @property
    def ratio(self) -> float:
        return self.peer.microseconds / self.ours.microseconds if self.peer else math.nan

    def __str__(self) -> str:
        ours = f"{self.ours.microseconds:.1f} µs, {self.ours.tflops:.0f} TFLOP/s"
        if not self.peer:
            return f"{ours}; no peer"
        return f"{ours}; {self.peer.contender} {self.peer.microseconds:.1f} µs; ratio {self.ratio:.3f}"


def _timing_in(table: Table, cells: Sequence[str]) -> Timing:
    names = {column: plain(cells[table.places[column]]) for column in ("family", "case", "contender")}
    for column, name in names.items():
        if not name:
            raise Refusal(f"column {column} is empty")
    microseconds = table.decimal(cells, "microseconds")
    if not 0 < microseconds < math.inf:
        raise Refusal(f"column microseconds: the time must be positive, not {microseconds}")
    family, contender = names["family"].lower(), names["contender"].lower()
    return Timing(family, names["case"], contender, microseconds, table.decimal(cells, "tflops"))


def _parse(text: str) -> Iterator[Timing]:
    table = Table(text, Timing._fields)
    for line, cells in table.rows():
        try:
            yield _timing_in(table, cells)
        except Refusal as refusal:
            raise Refusal(f"line {line}, {refusal}") from None


def read_timings(path: Path) -> list[Timing]:
    """What `bench --output` wrote, in this release or an earlier one, whose families may be others."""
    return parse_file(path, lambda text: list(_parse(text)))


def read_runs(paths: Iterable[Path]) -> list[Timing]:
    """A ratio holds only within one run, so a workload that stands in several files is taken from the last."""
    timings: list[Timing] = []
    for run in map(read_timings, paths):
        again = {each.workload for each in run}
        timings = [each for each in timings if each.workload not in again] + run
    return timings


def comparisons(timings: Iterable[Timing]) -> dict[str, list[Comparison]]:
    """By family, the workloads on which we were timed."""
    cases: dict[tuple[str, str], dict[str, Timing]] = defaultdict(dict)
    for timing in timings:
        cases[timing.workload][timing.contender] = timing
    families = defaultdict(list)
    for (family, _), contenders in cases.items():
        if ours := contenders.pop(OURS, None):
            fastest = min(contenders.values(), key=lambda peer: peer.microseconds, default=None)
            families[family].append(Comparison(ours, fastest))
    return families


def ratios_of(family: Sequence[Comparison]) -> list[float]:
    return [comparison.ratio for comparison in family if comparison.peer]

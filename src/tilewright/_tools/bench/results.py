"""Timings as CSV rows, and what they add up to: each family's ratio, also as a picture."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from tilewright._tools.bench.rig import OURS
from tilewright._tools.refusal import Refusal
from tilewright._tools.tables import Table, plain
from tilewright._tools.text import read_text


class Timing(NamedTuple):
    family: str
    case: str
    contender: str
    microseconds: float
    tflops: float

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
    text = read_text(path)
    try:
        return list(_parse(text))
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None


def comparisons(timings: Iterable[Timing]) -> dict[str, list[Comparison]]:
    """By family, the workloads on which we were timed."""
    cases: dict[tuple[str, str], dict[str, Timing]] = defaultdict(dict)
    for timing in timings:
        cases[timing.family, timing.case][timing.contender] = timing
    families = defaultdict(list)
    for (family, _), contenders in cases.items():
        if ours := contenders.pop(OURS, None):
            families[family].append(
                Comparison(ours, min(contenders.values(), key=lambda t: t.microseconds, default=None))
            )
    return families


def ratios_of(family: Sequence[Comparison]) -> list[float]:
    return [comparison.ratio for comparison in family if comparison.peer]


def plot(timings: Iterable[Timing], path: Path, title: str) -> None:
    """A bar from 1 to each family's ratio, and a dot for each of its workloads."""
    from matplotlib.figure import Figure

    families = {name: ratios for name, family in comparisons(timings).items() if (ratios := ratios_of(family))}
    if not families:
        raise ValueError("there is nothing to plot: no workload has both our time and a peer's")
    figure = Figure(figsize=(9, 1.4 + 0.32 * len(families)), dpi=150, layout="constrained")
    axes = figure.subplots()
    for row, ratios in enumerate(families.values()):
        mean = geometric_mean(ratios)
        axes.barh(row, mean - 1, left=1, height=0.62, color="#5aa9e6" if mean >= 1 else "#f2a15a")
        axes.plot(ratios, [row] * len(ratios), ".", color="#1d2733", markersize=4)
        axes.text(1.01, row, f"{mean:.2f}", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="#1d2733", linewidth=0.8)
    axes.set_xscale("log")
    low, high = min(0.9, *map(min, families.values())) / 1.05, max(1.1, *map(max, families.values())) * 1.05
    ticks = [
        tick for tick in (0.1, 0.25, 0.5, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4, 6, 8, 12) if low <= tick <= high
    ]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(families)), list(families))
    axes.set(xlim=(low, high), ylim=(len(families) - 0.4, -0.6), title=title)
    axes.set_xlabel("The fastest peer's time over ours. Bars: geometric mean. Dots: workloads.")
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)

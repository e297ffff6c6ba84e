"""Timings as CSV rows, and what they add up to: each family's ratio, also as a picture."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from tilewright._tools.bench.rig import OURS
from tilewright._tools.refusal import Refusal
from tilewright._tools.tables import Table, plain
from tilewright._tools.text import read_text

_MOST_IN_ONE_COLUMN = 24
_FARTHEST = 2.0  # from 1 on the chart's scale, so that a few large ratios leave room for the many small ones
_INK = "#1d2733"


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


def read_runs(paths: Iterable[Path]) -> list[Timing]:
    """A ratio holds only within one run, so a workload that stands in several files is taken from the last."""
    timings: list[Timing] = []
    for run in map(read_timings, paths):
        again = {each[:2] for each in run}
        timings = [each for each in timings if each[:2] not in again] + run
    return timings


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
    """A bar from 1 to each family's ratio, and a dot for each of its workloads. Many families take two columns."""
    from matplotlib.figure import Figure

    families = [(name, ratios) for name, family in comparisons(timings).items() if (ratios := ratios_of(family))]
    if not families:
        raise ValueError("there is nothing to plot: no workload has both our time and a peer's")
    columns = 1 if len(families) <= _MOST_IN_ONE_COLUMN else 2
    rows, every = math.ceil(len(families) / columns), [ratio for _, ratios in families for ratio in ratios]
    limits = max(min(0.9, *every) / 1.04, 1 / _FARTHEST), min(max(1.1, *every) * 1.04, _FARTHEST)
    figure = Figure(figsize=(8 if columns == 1 else 11, 1.3 + 0.25 * rows), dpi=130, layout="constrained")
    for column, axes in enumerate(figure.subplots(1, columns, squeeze=False)[0]):
        _draw(axes, families[column * rows :][:rows], rows, limits)
    figure.suptitle(title)
    legend = "The fastest peer's time over ours. Bars and figures: geometric mean. Dots: workloads"
    figure.supxlabel(f"{legend}; arrows: off the scale.", fontsize="medium")
    figure.savefig(path)


def _draw(axes: Any, families: Sequence[tuple[str, list[float]]], rows: int, limits: tuple[float, float]) -> None:
    low, high = limits
    for row, (_, ratios) in enumerate(families):
        mean = geometric_mean(ratios)
        axes.barh(row, mean - 1, left=1, height=0.66, color="#5aa9e6" if mean >= 1 else "#f2a15a")
        for ratio in ratios:
            marker = "<" if ratio < low else ">" if ratio > high else "."
            axes.plot(min(max(ratio, low), high), row, marker, color=_INK, markersize=4, clip_on=False)
        axes.text(1.02, row, f"{mean:.2f}", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], fontsize="small")
    axes.set_yticks(range(len(families)), [name for name, _ in families])
    axes.set(xlim=limits, ylim=(rows - 0.4, -0.6))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)

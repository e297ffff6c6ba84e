"""Timings as CSV rows, and what they add up to: each family's ratio, as a table and as a picture."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from rich import box
from rich.table import Column, Table

from tilewright._tools.bench.rig import OURS


class Timing(NamedTuple):
    family: str
    case: str
    contender: str
    microseconds: float
    tflops: float

    def row(self) -> list[str]:
        return [self.family, self.case, self.contender, f"{self.microseconds:.2f}", f"{self.tflops:.1f}"]


class Duel(NamedTuple):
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


def read_timings(path: Path) -> list[Timing]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        header, *rows = list(csv.reader(file)) or [[]]
    if tuple(header) != Timing._fields:
        raise ValueError(f"{path} must start with the line {','.join(Timing._fields)}")
    timings = []
    for line, row in enumerate(rows, 2):
        if not "".join(row).strip():
            continue
        try:
            family, case, contender, microseconds, tflops = row
            timings.append(Timing(family, case, contender, float(microseconds), float(tflops)))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        if not 0 < timings[-1].microseconds < math.inf:
            raise ValueError(f"{path}, line {line}: the time must be positive, not {microseconds}")
    return timings


def duels(timings: Iterable[Timing]) -> dict[str, list[Duel]]:
    """By family, the workloads on which we were timed."""
    cases: dict[tuple[str, str], dict[str, Timing]] = defaultdict(dict)
    for timing in timings:
        cases[timing.family, timing.case][timing.contender] = timing
    families = defaultdict(list)
    for (family, _), contenders in cases.items():
        if ours := contenders.pop(OURS, None):
            families[family].append(Duel(ours, min(contenders.values(), key=lambda t: t.microseconds, default=None)))
    return families


def _ratios(family: Sequence[Duel]) -> list[float]:
    return [duel.ratio for duel in family if duel.peer]


def summary(timings: Iterable[Timing]) -> Table:
    numbers = [Column(name, justify="right") for name in ("cases", "best TFLOP/s", "ratio", "worst")]
    table = Table(
        Column("family", no_wrap=True),
        *numbers,
        "worst workload",
        box=box.SIMPLE_HEAD,
        caption="ratio: the fastest peer's time over ours, as a geometric mean; above 1 we are faster",
    )
    for name, family in duels(timings).items():
        verdict = ["", "", "no peer"]
        if ratios := _ratios(family):
            worst = min((duel for duel in family if duel.peer), key=lambda duel: duel.ratio)
            assert worst.peer
            verdict = [
                f"{geometric_mean(ratios):.3f}",
                f"{worst.ratio:.3f}",
                f"{worst.ours.case} ({worst.peer.contender})",
            ]
        table.add_row(name, str(len(family)), f"{max(duel.ours.tflops for duel in family):.0f}", *verdict)
    return table


def plot(timings: Iterable[Timing], path: Path, title: str) -> None:
    """A bar from 1 to each family's ratio, and a dot for each of its workloads."""
    from matplotlib.figure import Figure

    families = {name: ratios for name, family in duels(timings).items() if (ratios := _ratios(family))}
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

"""The benchmark's picture."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING

from tilewright._tools.bench.results import Timing, comparisons, ratios_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_IN_ONE_COLUMN = 24
_FARTHEST = 2.0  # from 1 on the chart's scale, so that a few large ratios leave room for the many small ones
_INK = "#1d2733"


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


def _draw(axes: "Axes", families: Sequence[tuple[str, list[float]]], rows: int, limits: tuple[float, float]) -> None:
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

"""What a sweep shows: its progress, its summary and its plot."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from rich.table import Table

from tilewright._cli.terminal import counted, progress_bar, say
from tilewright._tools.sweep.cases import Case
from tilewright._tools.sweep.results import OK, Result

_WORST = 5
_FIXED_COST = 2e11  # the operations that would take as long as any case's inputs, launches and comparison
_SECONDS_BETWEEN_LINES = 30


def with_progress(cases: Sequence[Case], first: int) -> Iterator[Case]:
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


class Summary:
    """Counts, and the few worst cases. Its size does not depend on how many it has seen."""

    def __init__(self) -> None:
        self.statuses = Counter[str]()
        self._worst: list[tuple[float, int, Case, Result]] = []

    def add(self, case: Case, result: Result) -> None:
        self.statuses[result.status] += 1
        cosine = result.cosine_sim_vs_fascore
        badness = math.inf if cosine is None or math.isnan(cosine) else -cosine
        keep = heapq.heappush if len(self._worst) < _WORST else heapq.heappushpop
        keep(self._worst, (badness, -self.statuses.total(), case, result))

    @property
    def all_passed(self) -> bool:
        return self.statuses[OK] == self.statuses.total()

    def show(self) -> None:
        table = Table("Worst cases", "Cosine", "Max error", "Mean error", "Status", box=None, pad_edge=False)
        for *_, case, result in sorted(self._worst, reverse=True):
            errors = zip(result[:3], (".8f", ".3g", ".3g"), strict=True)
            numbers = ["" if value is None else format(value, spec) for value, spec in errors]
            table.add_row(str(case), *numbers, f"{result.status}: {result.reason}".removesuffix(": "))
        say(table)
        counts = ", ".join(f"{self.statuses[status]} {status}" for status in dict.fromkeys((OK, *self.statuses)))
        say(f"{counted(self.statuses.total(), 'case')}: {counts}")


def plot(path: Path, rows: Iterable[tuple[Case, Result]]) -> None:
    """Error and speed against the length of the keys."""
    from matplotlib.figure import Figure

    points: dict[str, tuple[list[int], list[float]]] = {}
    for case, result in rows:
        cosine = result.cosine_sim_vs_fascore
        values = {
            "max error": result.max_error,
            "mean error": result.mean_error,
            "1 - cosine": None if cosine is None else 1 - cosine,
            "Tilewright": result.time_us and case.operations / result.time_us / 1e6,
            "PyTorch": result.reference_time_us and case.operations / result.reference_time_us / 1e6,
        }
        for label, value in values.items():
            lengths, heights = points.setdefault(label, ([], []))
            if value is not None and 0 < value < math.inf:
                lengths.append(case.kv_seqlen)
                heights.append(value)

    figure = Figure(figsize=(9, 7), layout="constrained")
    errors, speeds = figure.subplots(2, sharex=True)
    for label, (lengths, heights) in points.items():
        axes = speeds if label in ("Tilewright", "PyTorch") else errors
        axes.plot(lengths, heights, ".", markersize=8 if len(lengths) < 200 else 2, label=label)
    errors.set(ylabel="difference from PyTorch", yscale="log" if points["max error"][0] else "linear")
    speeds.set(xlabel="kv_seqlen", ylabel="TFLOP/s", ylim=(0, None))
    for axes in errors, speeds:
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)

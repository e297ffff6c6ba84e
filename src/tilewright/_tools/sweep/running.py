"""A sweep: it resumes its results file, and runs the remaining cases on a worker."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tilewright._tools.limits import check_simulable
from tilewright._tools.refusal import Refusal
from tilewright._tools.sweep.cases import Case, write_enumeration
from tilewright._tools.sweep.results import OK, Result, ResultsFile
from tilewright._tools.sweep.worker import Worker

ENUMERATION_FILE = "enumerated_cases.csv"
_SAMPLE = 1000  # cases whose kernels are compiled ahead
_WORST = 5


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

    @property
    def worst(self) -> list[tuple[Case, Result]]:
        return [(case, result) for *_, case, result in sorted(self._worst, reverse=True)]


class Sweep:
    """Call `resume`, then `start` if cases remain, then `run` for each of those in order, and `close`."""

    def __init__(self, cases: Sequence[Case], lines: Sequence[int] | None, output: Path, min_cosine: float) -> None:
        """`lines` says where each case stands in its file, and is None for an enumeration."""
        self._listing = output.parent / ENUMERATION_FILE
        if lines is None and output == self._listing:
            raise Refusal(f"{output} is where the list of cases goes; choose another --output")
        self._cases, self._lines, self._min_cosine = cases, lines, min_cosine
        self._worker: Worker | None = None
        self.results, self.summary = ResultsFile(output, cases), Summary()

    def resume(self) -> int:
        """How many cases the results file holds."""
        for case, result in self.results.read():
            self.summary.add(case, result.judged(self._min_cosine))
        return self.summary.statuses.total()

    def start(self, timeout: float) -> str | None:
        """The GPU's name, or None for the simulator."""
        self._worker, done = Worker(timeout), self.summary.statuses.total()
        if self._worker.gpu_name is None:
            self._require_simulable(done)
        if self._lines is None:
            write_enumeration(self._listing, self._cases)
        self._worker.prepare(self._cases[done :: math.ceil((len(self._cases) - done) / _SAMPLE)])
        return self._worker.gpu_name

    def run(self, case: Case) -> Result:
        assert self._worker is not None
        result = self._worker.measure(case).judged(self._min_cosine)
        self.results.append(case, result)
        self.summary.add(case, result)
        return result

    def close(self) -> None:
        if self._worker is not None:
            self._worker.stop()
        self.results.close()

    def _require_simulable(self, first: int) -> None:
        for index in range(first, len(self._cases)):
            try:
                check_simulable(*self._cases[index][:5])
            except Refusal as refusal:
                place = "" if self._lines is None else f"line {self._lines[index]}: "
                raise Refusal(f"{place}{self._cases[index]} is {refusal}") from None

"""One run of the benchmark. A case that fails is reported, and the others go on."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TextIO

from tilewright._tools.bench import host, results
from tilewright._tools.bench.measure import Timer, brief, measure
from tilewright._tools.bench.rig import Rig
from tilewright._tools.bench.workload import Workload


@dataclass
class Session:
    rig: Rig
    note: Callable[[str, str], None]  # takes a case, and news of it
    failures: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(case)
            self.note(case, f"FAILED, {brief(error)}")

    def time_workloads(
        self, chosen: Iterable[Workload], timer: Timer, file: TextIO, verbose: bool
    ) -> list[results.Timing]:
        rows, timings = csv.writer(file, lineterminator="\n"), []
        rows.writerow(results.Timing._fields)
        for workload in chosen:
            case = f"{workload.family} {workload.label}"
            with self.attempt(case):
                measured = measure(workload, self.rig, timer, partial(self.note, case))
                rows.writerows(each.row() for each in measured)
                file.flush()
                timings += measured
                if verbose:
                    self.note(case, str(results.comparisons(measured)[workload.family][0]))
        return timings

    def time_host(self, names: Iterable[str], timer: Timer) -> list[list[str]]:
        rows = []
        for name in names:
            with self.attempt(name):
                rows.append(host.host_row(name, self.rig, timer, partial(self.note, name)))
        return rows

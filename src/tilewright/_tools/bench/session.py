"""One run of the benchmark. A case that fails is reported, and the others go on."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TextIO

from tilewright._tools.bench import host, results
from tilewright._tools.bench.measure import Outcome, Timer, brief
from tilewright._tools.bench.rig import Rig
from tilewright._tools.bench.workload import Workload


@dataclass
class Session:
    rig: Rig
    note: Callable[[str, str], None]  # takes a case, and news of it
    failures: list[str] = field(default_factory=list)
    left_out: dict[tuple[str, str], list[tuple[str, str]]] = field(default_factory=dict)  # (peer, why) -> workloads

    @contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(case)
            self.note(case, f"FAILED, {brief(error)}")

    def time_workloads(
        self, chosen: Iterable[Workload], measure: Callable[[Workload], Outcome], file: TextIO, verbose: bool
    ) -> list[results.Timing]:
        rows, timings = csv.writer(file, lineterminator="\n"), []
        rows.writerow(results.Timing._fields)
        for workload in chosen:
            case = f"{workload.family} {workload.label}"
            with self.attempt(case):
                measured, left_out = measure(workload)
                rows.writerows(each.row() for each in measured)
                file.flush()
                timings += measured
                self._record(left_out, workload.family, workload.label)
                if verbose:
                    without = f"; without {', '.join(left_out)}" if left_out else ""
                    self.note(case, f"{results.comparisons(measured)[workload.family][0]}{without}")
        return timings

    def time_host(self, names: Iterable[str], timer: Timer) -> list[list[str]]:
        rows = []
        for name in names:
            with self.attempt(name):
                rows.append(host.host_row(name, self.rig, timer))
                self._record(self.rig.left_out, "host", name)
        return rows

    def _record(self, left_out: Mapping[str, str], family: str, label: str) -> None:
        for peer_and_why in left_out.items():
            self.left_out.setdefault(peer_and_why, []).append((family, label))

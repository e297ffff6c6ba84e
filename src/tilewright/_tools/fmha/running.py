"""Runs one case, times it and checks it."""

from typing import NamedTuple

import torch

from tilewright._runtime.timing import Stopwatch
from tilewright._tools.fmha.case import Case
from tilewright._tools.fmha.check import Verdict, check
from tilewright._tools.fmha.problem import Problem
from tilewright._tools.limits import check_simulable
from tilewright._tools.testbed import Testbed

_HEAD_START = 300  # microseconds


class Outcome(NamedTuple):
    problem: Problem
    verdict: Verdict | None  # None if it was not checked
    microseconds: float
    reference_microseconds: float

    @property
    def faults(self) -> list[str]:
        return [] if self.verdict is None else self.verdict.faults

    def speed(self) -> str:
        time = self.microseconds
        speed_up = self.reference_microseconds / time if self.verdict else 0
        tflops, gigabytes = self.problem.operations() / time / 1e6, self.problem.bytes() / time / 1e3
        return f"{time:.2f} us ({speed_up:.2f}x), {tflops:.2f} Tflop/s, {gigabytes:.2f} GB/s"


def require_room(case: Case, testbed: Testbed) -> None:
    if testbed.is_simulated:
        longest = min(case.s_q, case.min_s) if case.cross else case.s_q
        check_simulable(case.b, case.h, longest, case.s, max(case.d, case.dv))


def run_case(case: Case, testbed: Testbed) -> Outcome:
    problem = Problem(case, testbed.device)
    runs = 1 if testbed.is_simulated else case.runs
    with testbed.kernels():
        launch = problem.launcher()
        for _ in range(0 if testbed.is_simulated else 1 + case.warm_up_runs):  # the first loads the kernel
            launch()
        problem.spoil_output()
        watch = Stopwatch(testbed.device, _HEAD_START)
        for _ in range(runs):
            launch()
    watch.lap()
    verdict = None if case.skip_checks else check(problem)
    watch.lap()
    ours, reference = watch.microseconds()
    return Outcome(problem, verdict, ours / runs, reference)


def choose_kernel(case: Case, device: torch.device) -> None:
    Problem(case, device).launcher()()

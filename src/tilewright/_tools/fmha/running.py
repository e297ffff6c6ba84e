"""Runs one case and prints its report, or a list of cases and prints what failed."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from tilewright._cli.terminal import counted, first_line, progress, say
from tilewright._tools.cases_file import SIMULATOR_NOTE, Refusal, check_simulable
from tilewright._tools.fmha.case import Case
from tilewright._tools.fmha.check import Verdict, check
from tilewright._tools.fmha.flags import parse
from tilewright._tools.fmha.lists import Row
from tilewright._tools.fmha.problem import Problem
from tilewright._tools.testbed import Stopwatch, Testbed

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


def _require_room(case: Case, testbed: Testbed) -> None:
    if testbed.is_simulated:
        longest = min(case.s_q, case.min_s) if case.cross else case.s_q
        check_simulable(case.b, case.h, longest, case.s, max(case.d, case.dv))


def _run(case: Case, testbed: Testbed) -> Outcome:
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


def run_one(case: Case) -> bool:
    """Whether it passed."""
    testbed = Testbed()
    _require_room(case, testbed)
    if testbed.is_simulated:
        say(SIMULATOR_NOTE)
    say(_settings(case))
    try:
        outcome = _run(case, testbed)
    except torch.OutOfMemoryError as error:
        say(f"Checks........: FAILED\nFault.........: {first_line(error)}")
        return False
    if case.verbosity:
        problem = outcome.problem
        say(f"Device........: {testbed.gpu_name or 'simulator'}")
        say(f"Sizes.........: {sum(problem.q_lengths)} queries, {sum(problem.k_lengths)} keys, {problem.bytes()} bytes")
        say(f"Scales........: bmm1 {case.scale_bmm1:g}, softmax {case.scale_softmax:g}, bmm2 {case.scale_bmm2:g}")
        if outcome.verdict:
            say(f"Errors........: {outcome.verdict.statistics}")
    say(f"Checks........: {'DISABLED' if case.skip_checks else 'FAILED' if outcome.faults else 'SUCCESS'}")
    for fault in outcome.faults:
        say(f"Fault.........: {fault}")
    say(f"Elapsed ......: {outcome.speed()}")
    return not outcome.faults


def _settings(case: Case) -> str:
    always = "b", "h", "h_kv", "d", "dv", "s_q", "s", "min_s", "dtype", "out_dtype", "tokens", "buffers"
    if_set = "fix_s", "causal", "window", "chunk", "custom_mask", "alibi", "softcap", "sinks", "save_softmax"
    shown = [*always, *(name for name in if_set if getattr(case, name))]
    return " ".join(f"{name}={getattr(case, name)}" for name in shown)


def _choose_kernel(case: Case, device: torch.device) -> None:
    Problem(case, device).launcher()()


def run_many(rows: Sequence[Row], shared_flags: Sequence[str], show_times: bool) -> bool:
    """Whether all passed. Rows that give equal cases run once."""
    testbed, tally = Testbed(), Counter[str]()
    if testbed.is_simulated:
        say(SIMULATOR_NOTE)

    def report(word: str, row: Row, detail: str) -> None:
        say(f"{word.upper()} {row.origin}: {row.program} {row.flags}: {detail}")

    alike: dict[Case, list[Row]] = {}
    for row in rows:
        try:
            case = parse(row.program, [*row.flags.split(), *shared_flags])
            _require_room(case, testbed)
            alike.setdefault(case, []).append(row)
        except Refusal as refusal:
            tally["refused"] += 1
            report("refused", row, str(refusal))

    testbed.compile_ahead(partial(_choose_kernel, case) for case in alike)
    for case, its_rows in progress(alike.items(), "Running", len(alike)):
        faults, speed = _attempt(case, testbed, show_times)
        word = "failed" if faults else "unchecked" if case.skip_checks else "passed"
        tally[word] += len(its_rows)
        if faults or show_times:
            report(word, its_rows[0], "; ".join(faults) or speed)
        if faults and not testbed.is_usable():
            say("That case has left the GPU unusable to this process.")
            tally["not run"] = len(rows) - tally.total()
            break
    counts = ", ".join(f"{tally[word]} {word}" for word in dict.fromkeys(("passed", "failed", *tally)))
    say(f"{counted(len(rows), 'case')} ({len(alike)} distinct) on {testbed.gpu_name or 'the simulator'}: {counts}")
    return tally["passed"] + tally["unchecked"] == len(rows)


def _attempt(case: Case, testbed: Testbed, wants_speed: bool) -> tuple[list[str], str]:
    try:
        outcome = _run(case, testbed)
    except Exception as error:  # whatever it is, it belongs to this case, and thousands may follow
        return [first_line(error)], ""
    return outcome.faults, outcome.speed() if wants_speed else ""

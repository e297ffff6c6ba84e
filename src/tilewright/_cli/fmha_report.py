"""What `fmha` and `fmhca` print: the report of one case, or the failures in a list of cases."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch

from tilewright._cli.terminal import SIMULATOR_NOTE, counted, progress, say
from tilewright._tools.fmha.case import Case
from tilewright._tools.fmha.flags import parse
from tilewright._tools.fmha.lists import Row
from tilewright._tools.fmha.running import choose_kernel, require_room, run_case
from tilewright._tools.refusal import Refusal, first_line
from tilewright._tools.testbed import Testbed


def run_one(case: Case) -> bool:
    """Whether it passed."""
    testbed = Testbed()
    require_room(case, testbed)
    if testbed.is_simulated:
        say(SIMULATOR_NOTE)
    say(_settings(case))
    try:
        outcome = run_case(case, testbed)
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
            require_room(case, testbed)
            alike.setdefault(case, []).append(row)
        except Refusal as refusal:
            tally["refused"] += 1
            report("refused", row, str(refusal))

    list(progress(testbed.compile_ahead(partial(choose_kernel, case) for case in alike), "Compiling"))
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
        outcome = run_case(case, testbed)
    except Exception as error:  # whatever it is, it belongs to this case, and thousands may follow
        return [first_line(error)], ""
    return outcome.faults, outcome.speed() if wants_speed else ""

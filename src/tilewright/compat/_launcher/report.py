"""`tilewright run --report`: one line at each process's exit, on who served its calls."""

import atexit
import os
from functools import cache
from multiprocessing import util

from tilewright._runtime.served import served


def report_at_exit() -> None:
    atexit.register(_report)
    os.register_at_fork(after_in_child=served.clear)
    # A forked worker of `multiprocessing` leaves without running the `atexit` functions.
    util.register_after_fork(_report, lambda report: util.Finalize(None, report, exitpriority=0))


def _report() -> None:
    _report_once(os.getpid())


@cache
def _report_once(process: int) -> None:
    summary = (
        f"calls on our kernels: {served['kernel']}, on PyTorch: {served['pytorch']}, "
        f"on the real library: {served['real']}"
        if served.total()
        else "no call reached us"
    )
    os.write(2, f"tilewright: process {process}: {summary}\n".encode())  # a test runner may have closed sys.stderr

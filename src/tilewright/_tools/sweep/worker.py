"""The one process that serves all cases. If a case takes it down or hangs it, a new one serves the rest."""

import multiprocessing
import pkgutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tilewright._runtime.processes import end_with_parent
from tilewright._tools.sweep.cases import Case
from tilewright._tools.sweep.results import CRASHED, ERROR, TIMEOUT, Result

BENCH = "tilewright._tools.sweep.measure:Bench"  # by name, since only the worker should wait for PyTorch's import
_PATIENCE = 1800  # seconds to start or to compile


class WorkerLost(RuntimeError):
    """The worker has ended, or has been ended for not answering."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def _serve(bench_name: str, connection: Connection) -> None:
    end_with_parent()
    bench = pkgutil.resolve_name(bench_name)()
    with suppress(EOFError, ConnectionError):
        connection.send(bench.gpu_name)
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(bench, method)(*arguments))


class Worker:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._sample: Sequence[Case] = ()
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(BENCH, theirs))
        self._process.start()
        theirs.close()
        try:
            self.gpu_name: str | None = self._answer(_PATIENCE)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.join(30)

    def prepare(self, sample: Sequence[Case]) -> None:
        """Gets ready for cases like these."""
        self._sample = sample
        self._ask(_PATIENCE, "prepare", sample)

    def measure(self, case: Case) -> Result:
        if self._connection.closed or not self._process.is_alive():
            self._start()
            self.prepare(self._sample)
        try:
            result: Result = self._ask(self._timeout, "measure", case)
            if result.status == ERROR and not self._ask(self._timeout, "is_usable"):
                self.stop()
        except WorkerLost as lost:
            return Result(status=lost.status, reason=str(lost))
        return result

    def _ask(self, patience: float, method: str, *arguments: object) -> Any:
        with suppress(ConnectionError):  # the missing answer will say how it ended
            self._connection.send((method, arguments))
        return self._answer(patience)

    def _answer(self, patience: float) -> Any:
        try:
            if self._connection.poll(patience):
                return self._connection.recv()
            lost = WorkerLost(TIMEOUT, f"no answer within {patience:g} s")
        except (EOFError, ConnectionError):
            self._process.join(30)
            code = self._process.exitcode or 0
            how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with status {code}"
            lost = WorkerLost(CRASHED, f"the worker ended {how}")
        self.stop()
        raise lost

"""The results file. Each row ends with the version of its format, and later releases must read every version."""

import csv
import fcntl
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright._tools.cases_file import Refusal
from tilewright._tools.sweep.cases import Case

OK, MISMATCH = "ok", "mismatch"  # the case was measured
ERROR, OUT_OF_MEMORY, CRASHED, TIMEOUT = "error", "out_of_memory", "crashed", "timeout"

_VERSION = "1"
_MOST_REASON = 300
_MOST_LINE = 1 << 16


class Result(NamedTuple):
    """The columns that follow a case's own. The first three are MindIE-SD's."""

    cosine_sim_vs_fascore: float | None = None
    max_error: float | None = None
    mean_error: float | None = None
    status: str = OK
    reason: str = ""
    time_us: float | None = None
    reference_time_us: float | None = None

    def judged(self, min_cosine: float) -> "Result":
        """A measured result with the status that this threshold gives it."""
        cosine = self.cosine_sim_vs_fascore
        if cosine is None:
            return self
        if cosine >= min_cosine:
            return self if self.status == OK else self._replace(status=OK, reason="")
        reason = f"the cosine is below {min_cosine}" if cosine < min_cosine else "an output is not finite"
        return self._replace(status=MISMATCH, reason=reason)


COLUMNS = (*Case._fields, *Result._fields, "format_version")
_FORMATS = "", ".6g", ".6g", "", "", ".1f", ".1f"


def _as_text(reason: str) -> str:
    """On one line, so that a line is a row, and with nothing that a spreadsheet could take for a formula."""
    words = "".join(c if c.isprintable() else " " for c in reason[:_MOST_REASON]).replace(";", ",").split()
    text = " ".join(words)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _line(cells: Sequence[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()


class ResultsFile:
    """Row n belongs to case n of the list, so a sweep resumes behind the last whole row."""

    def __init__(self, path: Path, cases: Sequence[Case]) -> None:
        self._path, self._cases = path, cases
        if path.exists() and not path.is_file():
            raise Refusal(f"{path} is not a regular file; choose another --output")
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise Refusal(f"another sweep is writing to {path}") from None
        except OSError:  # some network file systems have no locks
            pass
        self._end = 0

    def close(self) -> None:
        """A sweep that never began leaves no file."""
        if not os.fstat(self._file.fileno()).st_size:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _foreign(self, problem: str) -> Refusal:
        return Refusal(f"{self._path} {problem}, and is left as it is; choose another --output")

    def read(self) -> Iterator[tuple[Case, Result]]:
        """The whole rows. Read them all before the first `append`, which drops a row that a kill has cut short."""
        self._file.seek(0)
        header = self._file.readline(_MOST_LINE)
        if not header.endswith(b"\n") and _line(COLUMNS).startswith(header):
            return
        names = header.decode("utf-8-sig", errors="replace").rstrip("\r\n").split(",")
        if tuple(names) != COLUMNS or not header.endswith(b"\n"):
            raise self._foreign("is not a results file that this release writes")
        self._end = len(header)

        cases, number = iter(self._cases), 1
        while line := self._file.readline(_MOST_LINE):
            number += 1
            if not line.strip():
                continue
            case, text = next(cases, None), line.decode(errors="replace")
            start = "" if case is None else f"{case.as_csv()},"
            if case is None or not (text.startswith(start) or start.startswith(text)):
                raise self._foreign(f"holds the results of another list (line {number} is not this list's case)")
            if not line.endswith(b"\n") and len(line) < _MOST_LINE:
                return
            try:
                result = _parse(text[len(start) :])
            except (ValueError, csv.Error):
                raise self._foreign(f"is damaged on line {number}, or in a later format than {_VERSION}") from None
            self._end = self._file.tell()
            yield case, result

    def append(self, case: Case, result: Result) -> None:
        result = result._replace(reason=_as_text(result.reason))
        cells = ["" if value is None else format(value, spec) for value, spec in zip(result, _FORMATS, strict=True)]
        data = (b"" if self._end else _line(COLUMNS)) + _line([*case, *cells, _VERSION])
        if self._file.seek(0, os.SEEK_END) != self._end:
            self._file.truncate(self._end)
        self._file.write(data)
        self._file.flush()
        self._end += len(data)


def _parse(text: str) -> Result:
    cells = next(csv.reader([text])) if '"' in text else text.rstrip("\r\n").split(",")
    cosine, largest, mean, status, reason, ours, theirs, version = cells
    if version != _VERSION or not status or (status in (OK, MISMATCH) and not cosine):
        raise ValueError(text)
    numbers = [float(cell) if cell else None for cell in (cosine, largest, mean, ours, theirs)]
    return Result(numbers[0], numbers[1], numbers[2], status, reason, numbers[3], numbers[4])

"""The results file. Each row ends with the version of its format, and later releases must read every version."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright._tools.refusal import Refusal, quoted
from tilewright._tools.sweep.cases import Case, case_in
from tilewright._tools.tables import Table, as_csv, plain
from tilewright._tools.text import decode

OK, MISMATCH = "ok", "mismatch"  # the case was measured
ERROR, OUT_OF_MEMORY, CRASHED, TIMEOUT = "error", "out_of_memory", "crashed", "timeout"

_STATUSES = OK, MISMATCH, ERROR, OUT_OF_MEMORY, CRASHED, TIMEOUT
_VERSION = "1"
_MAX_REASON = 300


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
    words = "".join(c if c.isprintable() else " " for c in reason[:_MAX_REASON]).replace(";", ",").split()
    text = " ".join(words)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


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
        self._end, self._delimiter = 0, ","

    def close(self) -> None:
        """A sweep that never began leaves no file."""
        if not os.fstat(self._file.fileno()).st_size:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def read(self) -> Iterator[tuple[Case, Result]]:
        """The whole rows. Read them all before the first `append`, which drops a row that a kill has cut short."""
        self._file.seek(0)
        data = self._file.read().rstrip(b"\0")  # a power cut may leave zeros
        end = data.rfind(b"\n") + 1
        if not end and as_csv([COLUMNS]).encode().startswith(data):
            return
        whole_rows = data[:end]
        try:
            if b"\0" in data:
                raise Refusal("holds zero bytes: it is damaged, or was saved again as UTF-16 or as a workbook")
            if not whole_rows:
                raise Refusal("is not a results file, or was saved again with CR alone as its line end")
            yield from self._rows(decode(whole_rows, self._path), cut_row=data[end:])
        except Refusal as refusal:
            raise Refusal(f"{self._path} {refusal}. It is left as it is; choose another --output") from None
        self._end = end

    def _rows(self, text: str, cut_row: bytes) -> Iterator[tuple[Case, Result]]:
        try:
            table = Table(text, COLUMNS)
        except Refusal as refusal:
            raise Refusal(f"is not a results file ({refusal})") from None
        if list(table.places.values()) != list(range(len(COLUMNS))):
            raise Refusal("has had its columns moved, so that new rows would not fit")
        self._delimiter, cases = table.delimiter, iter(self._cases)
        for line, case, result in _parsed_rows(table):
            if case != next(cases, None):
                raise Refusal(f"holds the results of another list (line {line} is not this list's case)")
            yield case, result
        if cut_row.strip(f'{self._delimiter}" \r\x1a'.encode()):
            start = as_csv([next(cases, ())], self._delimiter).rstrip().encode()
            unquoted = cut_row.replace(b'"', b"")
            if not start or not (start.startswith(unquoted) or unquoted.startswith(start)):
                raise Refusal("ends in a line that is not the start of the next case's row")

    def append(self, case: Case, result: Result) -> None:
        result = result._replace(reason=_as_text(result.reason))
        cells = ["" if value is None else format(value, spec) for value, spec in zip(result, _FORMATS, strict=True)]
        row = [*case, *cells, _VERSION]
        data = as_csv([row] if self._end else [COLUMNS, row], self._delimiter).encode()
        if self._file.seek(0, os.SEEK_END) != self._end:
            self._file.truncate(self._end)
        self._file.write(data)
        self._file.flush()
        self._end += len(data)


def _parsed_rows(table: Table) -> Iterator[tuple[int, Case, Result]]:
    for line, cells in table.rows():
        try:
            yield line, case_in(table, cells), _result_in(table, cells)
        except Refusal as refusal:
            raise Refusal(f"is damaged on line {line}, {refusal}") from None


def _result_in(table: Table, cells: Sequence[str]) -> Result:
    def text(column: str) -> str:
        return plain(cells[table.places[column]])

    def number(column: str) -> float | None:
        return table.decimal(cells, column) if text(column) else None

    if number("format_version") != int(_VERSION):
        raise Refusal(f"or in a later format than {_VERSION}")
    if (status := text("status").lower()) not in _STATUSES:
        raise Refusal(f"column status: {quoted(status)} is none of {', '.join(_STATUSES)}")
    cosine, largest, mean = map(number, Result._fields[:3])
    if cosine is None and status in (OK, MISMATCH):
        raise Refusal("where a measured case has no cosine")
    reason = cells[table.places["reason"]]
    return Result(cosine, largest, mean, status, reason, number("time_us"), number("reference_time_us"))

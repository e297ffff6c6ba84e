"""CSV files as spreadsheets and people save them: with any common delimiter, a title, and blank rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from tilewright._tools.refusal import Refusal, quoted

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
_MAX_LINE = 1 << 20  # characters
_MAX_HEADER = 100_000


def plain(cell: str) -> str:
    """Without full-width forms, invisible characters, or the marks by which spreadsheets keep a cell as text."""
    if not cell.isascii():
        cell = "".join(c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
    return cell.strip().removeprefix("=").strip("\"'\u2018\u2019\u201c\u201d").strip()


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", plain(name).lower())


def as_csv(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _lines(text: str) -> Iterator[str]:
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > _MAX_LINE:
            raise Refusal(f"line {number} is longer than the limit of {_MAX_LINE:,} characters")
        yield line


def cells_of(line: str, delimiter: str) -> list[str]:
    """Of one line, which may be no row at all."""
    return next(csv.reader([line[:_MAX_HEADER]], delimiter=delimiter, skipinitialspace=True), [])


class Table:
    """The rows below a header that names `columns`, in any order and letter case, and perhaps among others."""

    def __init__(self, text: str, columns: Sequence[str]) -> None:
        self._text, self._names = text, {_key(name): name for name in columns}
        top = list(islice(_lines(text), _MAX_TITLE_LINES))
        candidates = [(index, delimiter) for index in range(len(top)) for delimiter in _DELIMITERS]
        named = {(index, mark): self._count_named(cells_of(top[index], mark)) for index, mark in candidates}
        if max(named.values(), default=0) < 2:
            raise Refusal(
                f"no header in the first {_MAX_TITLE_LINES} lines; it must name the columns {', '.join(columns)}, "
                f"separated by commas, semicolons or tabs. If it does, save the file as UTF-8"
            )
        start, self.delimiter = max(named, key=named.__getitem__)
        self.title = [line.rstrip("\n") for line in top[:start]]
        self.header_line, self.header = next(self._records())
        names = [self._names.get(_key(cell)) for cell in self.header]
        for name in columns:
            if names.count(name) != 1:
                problem = "has no column" if name not in names else "has more than one column"
                raise Refusal(f"line {self.header_line}: the header {problem} {name}")
        self.places = {name: names.index(name) for name in columns}

    def _count_named(self, cells: Sequence[str]) -> int:
        return len(self._names.keys() & map(_key, set(cells)))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        lines = islice(_lines(self._text), len(self.title), None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        line = len(self.title) + 1
        try:
            for cells in reader:
                yield line, cells
                line = len(self.title) + 1 + reader.line_num
        except csv.Error as error:
            raise Refusal(f"line {line}: {error}; is a quote left open?") from None

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with its line, and with the header's length at least. Blank rows and repeated headers are left out."""
        for line, cells in islice(self._records(), 1, None):
            if not any(map(plain, filter(None, cells))) or cells == self.header:
                continue
            for place, cell in enumerate(cells[len(self.header) :], len(self.header) + 1):
                if cell and plain(cell):
                    raise Refusal(f"line {line}, column {place}: {quoted(cell)} lies beyond the header's last column")
            yield line, cells + [""] * (len(self.header) - len(cells))

    def decimal(self, cells: Sequence[str], column: str) -> float:
        """Of a number as programs write it. Others, such as `1,024`, mean different things in different countries."""
        text = plain(cells[self.places[column]])
        if not re.fullmatch(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf)", text, re.IGNORECASE):
            raise Refusal(f"column {column}: {quoted(text)} is not a number in a form such as 1234.5")
        return float(text)

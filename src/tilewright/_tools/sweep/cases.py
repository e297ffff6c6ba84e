"""The sweep's cases: from a CSV file as people save it, or from a range of lengths."""

import csv
import functools
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from tilewright._tools.cases_file import (
    MOST_BATCH,
    MOST_CASES,
    MOST_HEAD_SIZE,
    MOST_HEADS,
    MOST_LENGTH,
    Refusal,
    quoted,
    read_text,
)


class Case(NamedTuple):
    """Its fields are MindIE-SD's columns."""

    batch_size: int
    head_num: int
    q_seqlen: int
    kv_seqlen: int
    head_dim: int
    dtype: str  # as PyTorch prints it

    @property
    def operations(self) -> int:
        return 4 * self.batch_size * self.head_num * self.q_seqlen * self.kv_seqlen * self.head_dim

    def as_csv(self) -> str:
        return ",".join(map(str, self))

    def __str__(self) -> str:
        return "{} x {} heads x {} x {} x {}, {}".format(*self[:5], self.dtype.removeprefix("torch."))


ENUMERATION = "4000:118888"
_MOST = dict(zip(Case._fields, (MOST_BATCH, MOST_HEADS, MOST_LENGTH, MOST_LENGTH, MOST_HEAD_SIZE), strict=False))
_DTYPES = dict.fromkeys(("float16", "fp16", "f16", "half"), "torch.float16")
_DTYPES |= dict.fromkeys(("bfloat16", "bf16"), "torch.bfloat16")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100


def _enumerated(length: int) -> Case:
    return Case(1, 1, length, length, 128, "torch.bfloat16")


def enumerate_cases(lengths: str) -> list[Case]:
    """`lengths` is FIRST:LAST[:STEP], and LAST counts."""
    bounds = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})(?::([0-9]{1,9}))?", lengths)
    first, last, step = map(int, bounds.groups("1")) if bounds else (0, 0, 0)
    if not (1 <= first <= last <= MOST_LENGTH and step):
        raise Refusal(
            f"--enumerate takes FIRST:LAST[:STEP], rising and from 1 to {MOST_LENGTH:,}, not {quoted(lengths)}"
        )
    if len(chosen := range(first, last + 1, step)) > MOST_CASES:
        raise Refusal(f"{lengths} is {len(chosen):,} cases, and the limit is {MOST_CASES:,}; give it a step")
    return [_enumerated(length) for length in chosen]


def write_enumeration(path: Path, cases: Sequence[Case]) -> None:
    """It replaces an earlier enumeration, which a range brings back, but no other file."""
    header = ",".join(Case._fields)
    if path.exists():
        earlier = read_text(path).removeprefix(f"{header}\n").split("\n")[:-1]  # a kill may have cut the last line
        if not all(re.fullmatch(r"1,1,(\d+),\1,128,torch\.bfloat16", line) for line in earlier):
            raise Refusal(f"{path} exists and is not an enumeration; move it away first")
    path.write_text("\n".join([header, *(case.as_csv() for case in cases), ""]))


def read_cases(path: Path) -> tuple[list[Case], list[int]]:
    """The cases, and the line on which each stands."""
    text = read_text(path)
    try:
        return _parse(text)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None


def _plain(cell: str) -> str:
    """Without full-width forms, invisible characters, or the marks by which spreadsheets keep a cell as text."""
    if not cell.isascii():
        cell = "".join(c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
        cell = cell.replace("\ufffd", " ") if not cell.strip("\ufffd ").count("\ufffd") else cell
    return cell.strip().removeprefix("=").strip("\"'\u2018\u2019\u201c\u201d").strip()


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", _plain(name).lower())


_COLUMNS = {_key(name): name for name in Case._fields}


def _rows(text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise Refusal(f"line {line}: {error}; is a quote left open?") from None


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """The index of the line that names the most columns, and its delimiter."""

    def named(place: tuple[int, str]) -> int:
        return len(_COLUMNS.keys() & map(_key, lines[place[0]][:100_000].split(place[1])))

    place = max(((index, delimiter) for index in range(len(lines)) for delimiter in _DELIMITERS), key=named)
    if named(place) < 2:
        raise Refusal(
            f"no header in the first {_MOST_TITLE_LINES} lines; it must name the columns {', '.join(Case._fields)}, "
            f"separated by commas, semicolons or tabs"
        )
    return place


def _looks_like_case(line: str, delimiter: str) -> bool:
    cells = [_plain(cell) for cell in line.split(delimiter)]
    return sum(cell[:1].isdigit() for cell in cells) >= 5 and any(_dtype(cell) for cell in cells)


def _parse(text: str) -> tuple[list[Case], list[int]]:
    lines = text.split("\n", _MOST_TITLE_LINES)
    start, delimiter = _find_header(lines[:_MOST_TITLE_LINES])
    for number, line in enumerate(lines[:start], 1):
        if _looks_like_case(line, delimiter):
            raise Refusal(f"line {number}: {quoted(line)} is a case, but stands above the header on line {start + 1}")
    if text.count("\n") - start > 2 * MOST_CASES + 1:
        raise Refusal(f"more lines than {MOST_CASES:,} cases need, which is the limit")

    rows = _rows("\n".join(lines[start:]), delimiter, start + 1)
    _, header = next(rows)
    names = [_COLUMNS.get(_key(cell)) for cell in header]
    for name in Case._fields:
        if names.count(name) != 1:
            problem = "has no column" if name not in names else "has more than one column"
            raise Refusal(f"line {start + 1}: the header {problem} {name}")
    places = {name: names.index(name) for name in Case._fields}

    cases: list[Case] = []
    numbers: list[int] = []
    for number, cells in rows:
        if not any(map(_plain, cells)) or cells == header:
            continue
        if len(cases) == MOST_CASES:
            raise Refusal(f"line {number}: more than the limit of {MOST_CASES:,} cases")
        _check_row(number, cells, len(header), delimiter)
        values = []
        for name, place in places.items():
            cell = cells[place] if place < len(cells) else ""
            try:
                values.append(_value(name, cell, delimiter))
            except ValueError as error:
                raise Refusal(f"line {number}, column {name}: {quoted(cell)} {error}") from None
        cases.append(Case._make(values))
        numbers.append(number)
    if not cases:
        raise Refusal(f"no case below the header on line {start + 1}")
    return cases, numbers


def _check_row(number: int, cells: list[str], columns: int, delimiter: str) -> None:
    for place, cell in enumerate(cells):
        if place >= columns and _plain(cell):
            raise Refusal(f"line {number}, column {place + 1}: {quoted(cell)} lies beyond the header's last column")
        if "\n" in cell and any(_looks_like_case(line, delimiter) for line in cell.split("\n")[1:]):
            raise Refusal(f"line {number}, column {place + 1}: the quote before {quoted(cell)} swallows other cases")


def _dtype(text: str) -> str | None:
    return _DTYPES.get(text.lower().removeprefix("torch."))


@functools.lru_cache(maxsize=1024)
def _value(column: str, cell: str, delimiter: str) -> int | str:
    text = _plain(cell)
    if not text:
        raise ValueError("is empty")
    if column == "dtype":
        if dtype := _dtype(text):
            return dtype
        raise ValueError("is neither float16 nor bfloat16")
    number = _whole_number(text, delimiter)
    if not 1 <= number <= _MOST[column]:
        raise ValueError(f"is not from 1 to {_MOST[column]:,}")
    return number


def _whole_number(text: str, delimiter: str) -> int:
    if len(text) > 40:
        raise ValueError("is too long for a size")
    if text.isascii() and text.isdigit():
        return int(text)
    # Where commas separate cells, a comma inside a number can only separate thousands.
    if re.fullmatch(rf"[1-9][0-9]{{0,2}}[.{',' * (delimiter != ',')}][0-9]{{3}}", text):
        raise ValueError("is ambiguous: the mark may separate thousands or decimals; write the number without it")
    if grouped := re.fullmatch(r"[1-9][0-9]{0,2}([,. '\u2019_])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?", text):
        text = text.replace(grouped[1], "")
    if not re.fullmatch(r"[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?", text):
        raise ValueError("is not a whole number")
    number = Decimal(text.replace(",", "."))
    if number != number.to_integral_value():
        raise ValueError("is not a whole number")
    if int(number.as_tuple().exponent) > 0:
        raise ValueError("may have lost its last digits; write the number in full")
    return int(number)

"""The sweep's cases: from a CSV file as people save it, or from a range of lengths."""

import functools
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from tilewright._tools.limits import MAX_BATCH, MAX_CASES, MAX_HEAD_DIM, MAX_HEADS, MAX_SEQLEN
from tilewright._tools.refusal import Refusal, quoted
from tilewright._tools.tables import Table, as_csv, cells_of, plain
from tilewright._tools.text import parse_file, read_text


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

    def cells(self) -> list[str]:
        return [str(value) for value in self]

    def __str__(self) -> str:
        return "{} x {} heads x {} x {} x {}, {}".format(*self[:5], self.dtype.removeprefix("torch."))


ENUMERATION = "4000:118888"
_MAXIMA = dict(zip(Case._fields, (MAX_BATCH, MAX_HEADS, MAX_SEQLEN, MAX_SEQLEN, MAX_HEAD_DIM), strict=False))
_DTYPES = dict.fromkeys(("float16", "fp16", "f16", "half"), "torch.float16")
_DTYPES |= dict.fromkeys(("bfloat16", "bf16"), "torch.bfloat16")
_MAX_LINES = 2 * MAX_CASES + 200  # a blank line after each case, and a title


def _enumerated(length: int) -> Case:
    return Case(1, 1, length, length, 128, "torch.bfloat16")


def enumerate_cases(lengths: str) -> list[Case]:
    """`lengths` is FIRST:LAST[:STEP], and LAST counts."""
    bounds = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})(?::([0-9]{1,9}))?", lengths)
    first, last, step = map(int, bounds.groups("1")) if bounds else (0, 0, 0)
    if not (1 <= first <= last <= MAX_SEQLEN and step):
        raise Refusal(
            f"--enumerate takes FIRST:LAST[:STEP], rising and from 1 to {MAX_SEQLEN:,}, not {quoted(lengths)}"
        )
    if len(chosen := range(first, last + 1, step)) > MAX_CASES:
        raise Refusal(f"{lengths} is {len(chosen):,} cases, and the limit is {MAX_CASES:,}; give it a step")
    return [_enumerated(length) for length in chosen]


def _is_enumeration(text: str) -> bool:
    rows = [cells_of(line, ",") for line in text.splitlines()]
    if not text.endswith("\n"):  # a kill has cut the last line
        rows = rows[:-1]
    if rows[:1] == [list(Case._fields)]:
        rows = rows[1:]
    return all(len(row) > 2 and row[2].isdecimal() and row == _enumerated(int(row[2])).cells() for row in rows)


def write_enumeration(path: Path, cases: Sequence[Case]) -> None:
    """It replaces an earlier enumeration, which a range brings back, but no other file."""
    if path.exists() and not _is_enumeration(read_text(path)):
        raise Refusal(f"{path} exists and is not an enumeration; move it away first")
    path.write_text(as_csv([Case._fields, *cases]), encoding="ascii")


def read_cases(path: Path) -> tuple[list[Case], list[int]]:
    """The cases, and the line on which each stands."""
    return parse_file(path, _parse)


def _looks_like_case(line: str, delimiter: str) -> bool:
    cells = [plain(cell) for cell in cells_of(line, delimiter) if cell]
    return sum(cell[:1].isdigit() for cell in cells) >= 5 and any(_dtype(cell) for cell in cells)


def _parse(text: str) -> tuple[list[Case], list[int]]:
    if text.count("\n") > _MAX_LINES:
        raise Refusal(f"more lines than {MAX_CASES:,} cases need, which is the limit")
    table = Table(text, Case._fields)
    for number, line in enumerate(table.title, 1):
        if _looks_like_case(line, table.delimiter):
            problem = f"is a case, but stands above the header on line {table.header_line}"
            raise Refusal(f"line {number}: {quoted(line)} {problem}")
    cases: list[Case] = []
    numbers: list[int] = []
    for number, cells in table.rows():
        if len(cases) == MAX_CASES:
            raise Refusal(f"line {number}: more than the limit of {MAX_CASES:,} cases")
        try:
            _check_quotes(table, cells)
            _check_thousands(table, cells)
            cases.append(case_in(table, cells))
        except Refusal as refusal:
            raise Refusal(f"line {number}, {refusal}") from None
        numbers.append(number)
    if not cases:
        raise Refusal(f"no case below the header on line {table.header_line}")
    return cases, numbers


def case_in(table: Table, cells: Sequence[str]) -> Case:
    values = []
    for name in Case._fields:
        cell = cells[table.places[name]]
        try:
            values.append(_value(name, cell, table.delimiter))
        except ValueError as error:
            raise Refusal(f"column {name}: {quoted(cell)} {error}") from None
    return Case._make(values)


def _check_quotes(table: Table, cells: Sequence[str]) -> None:
    for place, cell in enumerate(cells, 1):
        if "\n" in cell and any(_looks_like_case(line, table.delimiter) for line in cell.split("\n")[1:]):
            raise Refusal(f"column {place}: the quote before {quoted(cell)} swallows other cases")


def _check_thousands(table: Table, cells: Sequence[str]) -> None:
    """A bare `1,024` is two cells. Before the dtype it spoils that cell, but behind it all sizes may still parse."""
    if table.delimiter != ",":
        return
    end = max(table.places.values()) + 1
    has_spare_number = end < len(cells) and plain(cells[end]).isdigit()
    has_shifted = has_spare_number and (len(cells) > len(table.header) or not plain(table.header[end]))
    for place in range(table.places["dtype"] + 1, min(end, len(cells) - 1)):
        first, second = cells[place].strip(), cells[place + 1].strip()
        is_grouped = re.fullmatch("[1-9][0-9]{0,2}", first) and re.fullmatch("[0-9]{3}", second)
        if is_grouped and (has_shifted or second.startswith("0")):
            problem = "may be one number or two; write numbers without commas or leading zeros"
            raise Refusal(f"column {place + 1}: '{first},{second}' {problem}")


def _dtype(text: str) -> str | None:
    return _DTYPES.get(text.lower().removeprefix("torch."))


@functools.lru_cache(maxsize=1024)
def _value(column: str, cell: str, delimiter: str) -> int | str:
    text = plain(cell)
    if not text:
        raise ValueError("is empty")
    if column == "dtype":
        if dtype := _dtype(text):
            return dtype
        raise ValueError("is neither float16 nor bfloat16")
    number = _whole_number(text, delimiter)
    if not 1 <= number <= _MAXIMA[column]:
        raise ValueError(f"is not from 1 to {_MAXIMA[column]:,}")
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

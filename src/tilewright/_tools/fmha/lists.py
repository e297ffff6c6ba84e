"""Lists of command lines: the named grids, and files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tilewright._tools.limits import MAX_CASES
from tilewright._tools.refusal import Refusal, quoted
from tilewright._tools.text import read_text


class Row(NamedTuple):
    origin: str  # where it stands, for messages
    program: str
    flags: str


_SHORT = 32, 64, 96, 128, 192, 256, 384, 512
_LONG = 1024, 2048, 4096, 8192, 16384, 32768
_HALVES = "-fp16", "-bf16"
_HINTS = ("", "-force-non-flash-attention"), ("", "-force-non-warp-specialization"), ("", "-use-tma")
_VARIANTS = "-causal-mask -mqa -pad-s", "-causal-mask -gqa 2", "-v1"


def _each(flag: str, *values: int) -> list[str]:
    return [f"{flag} {value}" for value in values]


def _ragged_and_full(*lengths: int) -> list[str]:
    return [f"-s {s} -min-s {shortest}" for s in lengths for shortest in (1, s)]


def _in_step(flags: str, *settings: tuple[int, int]) -> list[str]:
    return [flags.format(*values) for values in settings]


# A grid is every way to pick one item from each of its axes.
GRIDS: dict[str, tuple[Sequence[str], ...]] = {
    "base": (
        _HALVES,
        _ragged_and_full(*_SHORT, *_LONG),
        _each("-d", 16, 32, 40, 64, 80, 128, 160, 256, 512),
        ["-b 3 -h 4"],
        *_HINTS,
    ),
    "variants": (_HALVES, _VARIANTS, _ragged_and_full(128, 256, 512), _each("-d", 32, 64), ["-b 3 -h 4"]),
    "int8": (["-int8"], _ragged_and_full(*_SHORT), _each("-d", 16, 32, 64), ["-b 3 -h 2"]),
    "interleaved": (["-int8 -il -d 64"], _ragged_and_full(128, 192, 256, 384), _each("-b", 1, 128), _each("-h", 1, 16)),
    "e4m3": (["-e4m3"], _ragged_and_full(128, 256, 384, 512), ["-d 64 -b 3 -h 2"]),
    "ragged": (["-fp16 -s 4096 -min-s 1 -d 64 -h 1"], _each("-b", 1, 512)),
    "bench": (
        ["-fp16 -h 16"],
        _in_step("-s {} -b {}", (512, 16), (1024, 8), (2048, 4), (4096, 2), (32768, 1)),
        _each("-d", 64, 128, 256, 512),
    ),
    "diffusion": (
        ["-fp16 -h 8"],
        _in_step("-s {} -d {}", (4096, 40), (1024, 80), (256, 160), (64, 160)),
        _each("-b", 2, 4, 8, 16, 32),
    ),
    "cross": (["-fp16 -s-kv 77 -h 16"], _each("-s-q", 1024, 2304, 4096), _each("-d", 40, 80, 160), _each("-b", 1, 4)),
}


def grid_rows(name: str) -> list[Row]:
    if name == "all":
        return [row for each in GRIDS for row in grid_rows(each)]
    if name not in GRIDS:
        raise Refusal(f"there is no grid {quoted(name)}; choose from {', '.join(GRIDS)} or all")
    program = "fmhca" if name == "cross" else "fmha"
    return [Row(name, program, " ".join(filter(None, picks))) for picks in product(*GRIDS[name])]


_PROMPT = "Full prompt:"
_PROGRAM = re.compile(r"(?:tilewright\s+)?(?:\S*[/\\])?(fmhc?a)(?:\.exe)?(?:\s+|$)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_QUOTES = "\"'\u201c\u201d"


def file_rows(path: Path, program: str) -> list[Row]:
    """A row that names no program is for `program`."""
    rows: list[Row] = []
    for number, command in _commands(_COLOUR.sub("", read_text(path))):
        if len(rows) == MAX_CASES:
            raise Refusal(f"{path} holds more than the limit of {MAX_CASES:,} cases")
        named = _PROGRAM.match(command)
        rows.append(Row(f"line {number}", named[1] if named else program, command[named.end() if named else 0 :]))
    if not rows:
        raise Refusal(f"{path} holds no command line")
    return rows


def _commands(text: str) -> Iterator[tuple[int, str]]:
    lines: Iterable[tuple[int, str]] = enumerate(text.split("\n"), 1)
    if _PROMPT in text:  # the harness's dry run, whose other lines are pytest's
        lines = ((number, part) for number, line in lines for part in line.split(_PROMPT)[1:])
    for number, line in lines:
        command = _COMMENT.sub("", line).strip()
        if command.startswith(tuple(_QUOTES)):
            command = re.split(f"[{_QUOTES}]", command)[1] if _PROMPT in text else command.strip(_QUOTES)
        if command:
            yield number, command.strip()

"""The one place where the bytes of a user's file become text."""

import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import charset_normalizer

from tilewright._tools.refusal import Refusal

Parsed = TypeVar("Parsed")
MAX_FILE_BYTES = 64 << 20

# All that counts in our files is ASCII, so titles and notes in another encoding may come out garbled. Among all its
# code pages, the library would read Windows's no-break space as a letter.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "gb18030", "latin_1"]


def decode(data: bytes, path: Path) -> str:
    """With every line end as a newline."""
    text = str(charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best())
    if "\0" in text:
        raise Refusal(f"{path} is not a text file; if it is a workbook, save it as CSV")
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Refusal(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    # `cat` leaves the second file's byte-order mark inside, and Windows's `copy` puts a Ctrl-Z at the end.
    return decode(data, path).replace("\ufeff", "").rstrip("\x1a")


def parse_file(path: Path, parse: Callable[[str], Parsed]) -> Parsed:
    """A refusal of its text names the file."""
    text = read_text(path)
    try:
        return parse(text)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None

"""What `fmha` and `sweep` ask of their input: a list of cases as text, and cases of a size that can be run."""

import codecs
import re
from pathlib import Path

MOST_FILE_BYTES = 64 << 20
MOST_CASES = 1_000_000
MOST_BATCH = 1 << 20
MOST_HEADS = 1 << 17
MOST_LENGTH = 1 << 24
MOST_HEAD_SIZE = 512
MOST_SIMULATED = 1 << 31  # about a minute

SIMULATOR_NOTE = "No Hopper GPU: our kernels run in the simulator, and times are the simulator's."

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Refusal(ValueError):
    """A request that cannot be served. Its text is for the user."""


def quoted(text: str) -> str:
    """Text from the input, fit for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def read_text(path: Path) -> str:
    """A file's text, whatever its encoding, with every line end as a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_FILE_BYTES:
        raise Refusal(f"{path} is larger than the limit of {MOST_FILE_BYTES >> 20} MiB")
    if data.startswith(_WORKBOOKS):
        raise Refusal(f"{path} is a workbook or an archive, not text; save it as CSV")
    text = data.decode(_encoding(data), errors="replace")  # all that counts is ASCII: the rest is titles and notes
    if "\0" in text:
        raise Refusal(f"{path} is not a text file")
    return re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:256:2].count(0), data[1:256:2].count(0)
    if max(even, odd) * 4 > len(data[:256]):  # UTF-16 without its mark: every other byte of ASCII is zero
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def check_simulable(batch: int, heads: int, q_length: int, kv_length: int, size: int) -> None:
    """Refuses what would keep the simulator busy for long. It works in whole tiles, however little they hold."""
    work = batch * heads * max(q_length, 128) * max(kv_length, 128) * max(size, 64)
    if work > MOST_SIMULATED:
        raise Refusal(
            f"too large for the simulator, and there is no Hopper GPU: batch x heads x queries x keys x head size "
            f"is {work:,} (lengths count as at least 128, sizes as 64), and the limit is {MOST_SIMULATED:,}"
        )

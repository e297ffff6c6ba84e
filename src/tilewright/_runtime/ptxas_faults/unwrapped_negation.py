"""ptxas negates an int16 in 32 bits and leaves it so. Whatever reads its sign then takes `-(-32768)` for 32768."""

import re

_READS_THE_SIGN = r"(?:cvt\.s(?:32|64)|setp\.\w+|shr|min|max|abs|div|rem|m(?:ul|ad)\.(?:wide|hi))\.s16"


def is_at_risk(ptx: str) -> bool:
    """Whether a 16-bit negation, or a copy of one, is read as a signed number."""
    negations = set(re.findall(r"\bneg\.s16\s+(%\w+),", ptx))
    if not negations:
        return False
    copies = re.findall(r"\b(?:mov|selp)\.[bsu]16\s+(%\w+), ([^;]*);", ptx)
    while more := {copy for copy, sources in copies if negations & set(sources.split(", "))} - negations:
        negations |= more
    readers = re.findall(rf"\b{_READS_THE_SIGN}\s+%\S+, ([^;]*);", ptx)
    return any(negations & set(operands.split(", ")) for operands in readers)

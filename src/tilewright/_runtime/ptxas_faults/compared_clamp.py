"""ptxas takes the int32 `max(min(x, c), 0) == c` from the predicate of its fused clamp, which is `0 <= x <= c`."""

import re


def is_at_risk(ptx: str) -> bool:
    """Whether a value that is clamped between 0 and a bound, in either order, is tested for being that bound."""
    pattern = r"\b(?:min|max)\.s32\s+(%\w+), (\S+), (\S+);"
    extrema = [(result, {a, b}) for result, a, b in re.findall(pattern, ptx)]
    inner = dict(extrema)
    clamps: dict[str, set[str]] = {}  # with the operands of both steps
    for result, operands in extrema:
        for operand in operands & inner.keys():
            if "0" in (both := operands | inner[operand]):
                clamps.setdefault(result, set()).update(both - {"0"})
    copies = re.findall(r"\bmov\.[bsu]32\s+(%\w+), (%\w+);", ptx) if clamps else []
    while more := {copy: clamps[source] for copy, source in copies if source in clamps and copy not in clamps}:
        clamps |= more
    tests = re.findall(r"\bsetp\.(?:eq|ne)\.[bsu]32\s+%\S+, (\S+), (\S+);", ptx)
    return any(b in clamps.get(a, ()) or a in clamps.get(b, ()) for a, b in tests)

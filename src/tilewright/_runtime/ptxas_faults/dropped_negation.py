"""ptxas fuses the int32 `max(max(a, -b), c)`, or such a `min`, into one instruction, and drops the sign.

NVVM makes negations of its own, from `i - x` in an unrolled loop for one, so only the PTX shows who is at risk.
"""

import re
from collections import defaultdict


def is_at_risk(ptx: str) -> bool:
    """Whether a negation is an operand of a maximum that is one of another, or likewise of minima."""
    negations = set(re.findall(r"\bneg\.s32\s+(%\w+),", ptx))
    if not negations:
        return False
    readers: dict[tuple[str, str], set[str]] = defaultdict(set)
    for op, result, operands in re.findall(r"\b(mov\.[bsu]32|max\.s32|min\.s32)\s+(%\w+), ([^;]*);", ptx):
        for operand in operands.split(", "):
            readers[op[:3], operand].add(result)

    def results(op: str, registers: set[str]) -> set[str]:
        """Of `op` on these registers or on copies of them."""
        while copies := {copy for register in registers for copy in readers["mov", register]} - registers:
            registers = registers | copies
        return {result for register in registers for result in readers[op, register]}

    return any(results(op, results(op, negations)) for op in ("max", "min"))

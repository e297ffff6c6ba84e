"""Keeps a fault of ptxas out of our kernels.

It fuses the int32 `max(max(a, -b), c)`, or such a `min`, into one instruction of three operands, and drops the sign.
NVVM makes negations of its own, from `i - x` in an unrolled loop for one, so only the PTX shows who is at risk.
"""

import re
from collections import defaultdict
from typing import NamedTuple


class Remedy(NamedTuple):
    preamble: str = ""
    flags: tuple[str, ...] = ()


_HIDDEN_OPERANDS = """\
template <class T> __device__ inline T hidden_(T x) { return x; }
__device__ inline int hidden_(int x) { int y; asm("prmt.b32 %0, %1, 0, 0x3210;" : "=r"(y) : "r"(x)); return y; }
template <class A, class B> __device__ inline auto hidden_max_(A a, B b) { return max(hidden_(a), hidden_(b)); }
template <class A, class B> __device__ inline auto hidden_min_(A a, B b) { return min(hidden_(a), hidden_(b)); }
#define max(...) hidden_max_(__VA_ARGS__)
#define min(...) hidden_min_(__VA_ARGS__)
#line 1
"""
# The cheapest first. The last is for a maximum that NVVM itself made of a comparison.
REMEDIES = Remedy(), Remedy(_HIDDEN_OPERANDS), Remedy(flags=("--ptxas-options=-O0",))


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

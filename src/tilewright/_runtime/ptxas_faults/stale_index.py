"""ptxas computes an on-chip address from a variable that has changed.

It turns `j = i + 1; ... tile[j]` into `i * stride` with an offset, and reads `i` where the product stood, even if `i`
has been assigned in between. A counter that steps under one condition and indexes a tile under another is enough.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_LABEL = r"\$L__\w+"
_ARITHMETIC = "mov", "cvt", "add", "sub", "shl", "mul", "mad"


class _Instruction(NamedTuple):
    opcode: str  # or a label
    result: str
    operands: list[str]
    text: str


def _parse(ptx: str) -> Iterator[_Instruction]:
    for text in re.findall(rf"{_LABEL}:|[@a-z][^;\n]*;", re.sub(r"//.*", "", ptx)):
        opcode, *words = re.findall(r"[^\s,;:]+(?:::\S+)?", re.sub(r"^@\S+", "", text))
        has_result = bool(words) and not opcode.startswith(("bar.", "barrier.", "nanosleep"))
        yield _Instruction(opcode, words[0].split("|")[0] if has_result else "", words[1:], text)


class _Function:
    def __init__(self, ptx: str) -> None:
        self.code = list(_parse(ptx))
        self.labels = {x.opcode: place for place, x in enumerate(self.code) if x.opcode.startswith("$")}
        self.writers: dict[str, list[_Instruction]] = defaultdict(list)
        for instruction in self.code:
            self.writers[instruction.result].append(instruction)
        self.in_addresses = self._terms_of(re.findall(r"\.(?:shared|local)\b[^;\[\n]*\[(%\w+)", ptx))

    def _terms_of(self, pending: list[str]) -> set[str]:
        """These registers and all that they are computed from. ptxas does not look behind one with two writers."""
        found = set()
        while pending:
            if (register := pending.pop()) not in found:
                found.add(register)
                match self.writers[register]:
                    case [writer] if writer.opcode.split(".")[0] in _ARITHMETIC:
                        pending += writer.operands
        return found

    def successors(self, place: int) -> list[int]:
        instruction = self.code[place]
        jumps = [self.labels[name] for name in re.findall(_LABEL, instruction.text) if name != instruction.opcode]
        is_final = instruction.text.startswith(("bra ", "bra.uni", "ret;")) or place + 1 == len(self.code)
        return jumps if is_final else [*jumps, place + 1]

    def outlives_its_variable(self, start: int) -> bool:
        """Whether the sum made at `start` enters an address after the variable in it has been assigned."""
        total, variable = self.code[start].result, self.code[start].operands[0]
        relatives = {total}  # the sum, its copies, and those with further constants
        for x in self.code:
            is_relative = (_adds_constant(x) or x.opcode in ("mov.u32", "mov.b32")) and x.operands[0] in relatives
            if is_relative and len(self.writers[x.result]) == 1:
                relatives.add(x.result)
        pending, seen = [(start + 1, False)], set()
        while pending:
            place, is_stale = state = pending.pop()
            if place == start or state in seen:
                continue
            seen.add(state)
            opcode, result, operands, _ = self.code[place]
            is_term = result in self.in_addresses and opcode.startswith(("add", "shl", "mul.lo", "mad.lo"))
            if is_stale and is_term and result not in relatives and not relatives.isdisjoint(operands):
                return True
            pending += [(after, is_stale or result == variable) for after in self.successors(place)]
        return False

    def is_at_risk(self) -> bool:
        return any(
            _adds_constant(x)
            and x.result in self.in_addresses
            and len(self.writers[x.result]) == 1 < len(self.writers[x.operands[0]])
            and self.outlives_its_variable(place)
            for place, x in enumerate(self.code)
        )


def _adds_constant(instruction: _Instruction) -> bool:
    return instruction.opcode in ("add.s32", "sub.s32") and not instruction.operands[1].startswith("%")


def is_at_risk(ptx: str) -> bool:
    return any(_Function(text).is_at_risk() for text in re.split(r"\.(?:entry|func)\b", ptx))

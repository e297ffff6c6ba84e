"""Holds a problem's output to the reference.

The original's rule for each element is kept. It passes nearly anything where outputs are small, as they are over
long sequences, so float types must also be near the reference in L2 norm.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._tools.fmha.problem import Problem, rounded
from tilewright._tools.fmha.reference import Expected, expected

_UNITS = {"fp16": 2.0**-10, "bf16": 2.0**-7, "e4m3": 2.0**-4}  # the relative L2 error allowed beyond rounding
_LSE_TOLERANCE = 1e-3  # relative, or absolute below 1


class Verdict(NamedTuple):
    faults: list[str]  # empty if the output is right
    statistics: str


def check(problem: Problem) -> Verdict:
    case = problem.case
    torch.set_float32_matmul_precision("highest")  # some containers make TF32 the default
    sums = torch.zeros(6, dtype=torch.float64, device=problem.device)
    worst, dirty_padding = torch.zeros(2, device=problem.device)
    for sequence in problem.sequences():
        if sequence.padding.numel():
            dirty_padding += sequence.padding.float().count_nonzero()
        for part in expected(case, sequence, problem.sink):
            lse = None if sequence.lse is None else sequence.lse[:, part.rows]
            part_sums, part_worst = _compare(sequence.out[part.rows].flatten(2), lse, part, case.epsilon)
            sums, worst = sums + part_sums, torch.maximum(worst, part_worst)

    wrong, infinite, wrong_lse, *squares = sums.tolist()
    distance, rounding, size = map(math.sqrt, squares)
    elements = sum(problem.q_lengths) * case.h * case.dv
    statistics = f"{wrong:.0f} of {elements} beyond epsilon {case.epsilon:g}, largest {float(worst):.3g}"
    faults = [statistics] if wrong else []
    if infinite:
        faults.append(f"{infinite:.0f} of {elements} are not finite")
    if case.dtype in _UNITS:
        allowed = rounding + _UNITS[case.dtype] * size
        norms = f"L2 error {distance:.3g} where {allowed:.3g} is allowed"
        statistics += f"; {norms}"
        if not distance <= allowed:
            faults.append(norms)
    if dirty_padding:
        faults.append(f"{float(dirty_padding):.0f} elements of the padding are not zero")
    if wrong_lse:
        faults.append(f"the saved softmax is wrong in {wrong_lse:.0f} rows")
    return Verdict(faults, statistics)


def _compare(out: Tensor, lse: Tensor | None, right: Expected, epsilon: float) -> tuple[Tensor, Tensor]:
    """The counts and the sums of squares that `check` adds up, and the largest error."""
    actual = out.float()
    reference = actual.nan_to_num().clamp(right.low, right.high)
    if out.dtype == torch.float8_e4m3fn:
        reference = reference.clamp(-448, 448)
    difference, size = actual - reference, actual.abs() + reference.abs()
    error = difference.abs() / torch.where(size <= epsilon, 1, size)
    counts = [(~(error <= epsilon)).sum(), (~actual.isfinite()).sum(), actual.new_zeros(())]
    if lse is not None and right.lse is not None:
        counts[2] = (~((lse - right.lse).abs() <= _LSE_TOLERANCE * right.lse.abs().clamp_min(1))).sum()
    rounding = rounded(reference, out.dtype).float() - reference
    squares = [x.double().square().sum() for x in (difference, rounding, reference)]
    return torch.stack([x.double() for x in counts + squares]), error.max()

"""What a case should give, worked out from its flags alone. It shares no code with the library that it checks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._tools.fmha.case import Case
from tilewright._tools.fmha.problem import Sequence, rounded

_SCORES_AT_ONCE = 1 << 27
_TIE = 2.0**-16  # two sound softmaxes differ by less, so an int8 weight this near a tie may round either way


class Expected(NamedTuple):
    """The right output for some queries lies from `low` to `high`. They differ only for int8."""

    rows: slice
    low: Tensor  # float32 [rows, heads, size]
    high: Tensor
    lse: Tensor | None  # [heads, rows]


def expected(case: Case, sequence: Sequence, sink: Tensor | None) -> Iterator[Expected]:
    q, k, v = (x.flatten(2).transpose(0, 1).float().contiguous() for x in sequence[:3])
    queries, keys = q.shape[1], k.shape[1]
    step = max(1, _SCORES_AT_ONCE // (case.h * keys) // (8 if case.dtype == "int8" else 1))
    for first in range(0, queries, step):
        rows = slice(first, min(first + step, queries))
        scores = _scores(case, q[:, rows], k, first + keys - queries)
        if sink is not None:
            scores = torch.cat([scores, sink[:, None, None].expand(-1, scores.shape[1], 1)], -1)
        if case.dtype == "int8":
            low, high = _int8_bounds(case, scores, v)
        else:
            low = high = _grouped_product(scores.softmax(-1)[..., :keys], v) * case.out_scale
        lse = scores.logsumexp(-1) if case.save_softmax else None
        yield Expected(rows, low.transpose(0, 1), high.transpose(0, 1), lse)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """[heads, m, k] @ [kv_heads, k, n], where neighbouring heads share a matrix of `right`."""
    return (left.reshape(len(right), -1, left.shape[-1]) @ right).view(*left.shape[:2], -1)


def _scores(case: Case, q: Tensor, k: Tensor, first_position: int) -> Tensor:
    """In float32, which holds every sum of int8 products exactly."""
    scores = _grouped_product(q, k.mT).mul_(case.scale_bmm1)
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if not case.causal:
        return scores
    key = torch.arange(k.shape[1], device=k.device)
    position = torch.arange(q.shape[1], device=k.device)[:, None] + first_position
    if case.alibi:  # slope * key, less a constant for each row that would only cost precision
        scores += torch.tensor(case.slopes(), device=k.device)[:, None, None] * (key - position)
    keep = key <= position
    if case.window:
        keep &= key > position - case.window
    if case.chunk:
        keep &= key >= position - position % case.chunk
    return scores.masked_fill_(~keep, -torch.inf)


def _int8_bounds(case: Case, scores: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    weights, values = scores.double().softmax(-1) * case.scale_softmax, v.double()
    least, most = (rounded(weights * (1 + slack), torch.int8).double() for slack in (-_TIE, _TIE))
    certain = _grouped_product(least, values)
    sums = (certain + _grouped_product(most - least, part) for part in (values.clamp_max(0), values.clamp_min(0)))
    one, other = (rounded(each.float() * case.scale_bmm2, torch.int8).float() for each in sums)
    return torch.minimum(one, other), torch.maximum(one, other)

"""Inputs for the indexer, and its right results from float64 PyTorch."""

import math
from dataclasses import dataclass

import torch
from attention_oracle import ints

import tilewright as tw

E4M3 = torch.float8_e4m3fn
UNWRITTEN = 12288.0  # exact in every type of score, and no score of these problems
EXTREMES = -(2**31), -70, -1, 2**30, 2**31 - 1


def packed(keys, scales, page_size):
    """The cache `[pages, page_size, 1, head_dim + 4]`: a page holds all its keys, and then their scales."""
    parts = [x.contiguous().view(torch.uint8).view(len(keys) // page_size, -1) for x in (keys, scales)]
    return torch.cat(parts, 1).view(-1, page_size, 1, keys.shape[1] + 4)


@dataclass
class Scoring:
    """`keys` and `scales` are what each sequence's positions hold. Without a `page_table` there is one sequence."""

    q: torch.Tensor  # [batch, queries, heads, head_dim]
    weights: torch.Tensor
    keys: torch.Tensor
    scales: torch.Tensor
    starts: torch.Tensor | None
    ends: torch.Tensor
    cache: torch.Tensor | None = None
    page_table: torch.Tensor | None = None

    def run(self, **options):
        if self.page_table is not None:
            options |= {"starts": self.starts, "ends": self.ends, "page_table": self.page_table}
            return tw.index_scores(self.q, self.cache, self.weights, **options)
        options |= {"starts": None if self.starts is None else self.starts[0], "ends": self.ends[0]}
        return tw.index_scores(self.q[0], self.keys[0], self.weights, k_scale=self.scales[0], **options)

    def expected(self, width, unseen, relative=True):
        weights, count = self.weights.double().unflatten(0, self.ends.shape), self.keys.shape[1]
        dots = torch.einsum("bqhd,bkd->bqhk", self.q.double(), self.keys.double()).relu()
        scores = ((dots * weights[..., None]).sum(2) * self.scales.double()[:, None]).flatten(0, 1).cpu()
        result = torch.full((len(scores), width), unseen, dtype=torch.float64)
        starts = [0] * len(scores) if self.starts is None else self.starts.flatten().tolist()
        for row, (start, end) in enumerate(zip(starts, self.ends.flatten().tolist(), strict=True)):
            start = min(max(start, 0), count)
            origin = start if relative else 0
            end = max(min(end, count, origin + width), start)
            result[row, start - origin : end - origin] = scores[row, start:end]
        return result.to(self.q.device)

    def check(self, width=None, clean=False, dtype=torch.float32):
        """Inside a larger tensor, all the rest of which must stay as it was."""
        width = self.keys.shape[1] if width is None else width
        around = torch.full((len(self.weights) + 2, width + 3), UNWRITTEN, dtype=dtype, device=self.q.device)
        expected, out = around.clone(), around[1:-1, 1:-2]
        expected[1:-1, 1:-2] = self.expected(width, -math.inf if clean else UNWRITTEN)
        assert self.run(clean=clean, out=out) is out
        torch.testing.assert_close(around, expected, rtol=0, atol=0, equal_nan=True)


def scoring(device, ends, keys, starts=None, heads=64, head_dim=128, page_size=0):
    """Values of few bits, so that every sum is exact in any order. `ends` has a list for each sequence."""

    def whole(*shape):
        return torch.randint(-2, 3, shape, device=device).float()

    batch, queries = len(ends), len(ends[0])
    q, weights = whole(batch, queries, heads, head_dim).to(E4M3), whole(batch * queries, heads) / 4
    k, scales = whole(batch, keys, head_dim).to(E4M3), (whole(batch, keys) + 2.5) / 8
    problem = Scoring(q, weights, k, scales, starts and ints(starts, device), ints(ends, device))
    if page_size:
        pages = packed(k.flatten(0, 1), scales.flatten(), page_size)
        order = torch.randperm(len(pages), device=device)
        problem.cache, problem.page_table = pages[order], order.argsort().int().view(batch, -1)
    return problem


def best_positions(scores, count, starts=None, ends=None):
    """A stable sort puts NaN first and keeps ties in order, as `tw.top_indices` must."""
    rows, width = scores.shape
    result = torch.full((rows, count), -1, dtype=torch.int32)
    starts, ends = [0] * rows if starts is None else starts.tolist(), [width] * rows if ends is None else ends.tolist()
    for row, values in enumerate(scores.cpu().double()):
        start = min(max(starts[row], 0), width)
        seen = values[start : max(ends[row], start)]
        best = seen.sort(descending=True, stable=True).indices[:count].sort().values
        result[row, : len(best)] = best
    return result.to(scores.device)

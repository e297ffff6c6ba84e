"""A mask function over one sequence, in the forms in which the libraries take it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

BLOCK = 128
_BAND = 8 * BLOCK  # rows at a time, since a video's whole mask would not fit


class Pattern:
    """`keeps` is a `mask_mod` that is the same for all sequences and heads."""

    def __init__(self, keeps: Callable[..., Tensor], length: int, device: torch.device) -> None:
        self.keeps, self.length = keeps, length
        tokens, counts, edges = torch.arange(length, dtype=torch.int32, device=device), [], []
        for first in range(0, length, _BAND):
            mask = keeps(0, 0, tokens[first : first + _BAND, None], tokens)
            blocks = pad(mask, (0, -length % BLOCK, 0, -len(mask) % BLOCK)).unflatten(1, (-1, BLOCK))
            counts.append(blocks.sum(2, dtype=torch.int16).unflatten(0, (-1, BLOCK)).sum(1))
            rows, columns = pad(pad(mask, (1, 0), value=True), (0, 1)).diff().nonzero(as_tuple=True)
            edges.append(torch.stack([first + rows, columns]))
        self._counts, self._edges = torch.cat(counts), torch.cat(edges, 1)
        self.pairs = int(self._counts.sum())

    def lists(self, by_keys: bool = False) -> list[Tensor]:
        """For each row of blocks, the number and the indices of the partial ones, and then of the full ones."""
        counts, lists = (self._counts.T if by_keys else self._counts).contiguous()[None, None], []
        for is_listed in (counts > 0) & (counts < BLOCK**2), counts == BLOCK**2:
            lists += [is_listed.sum(-1).int(), (~is_listed).int().argsort(dim=-1, stable=True).int()]
        return lists

    def block_mask(self) -> BlockMask:
        partial_counts, partial, full_counts, full = self.lists()
        lengths = self.length, self.length
        return BlockMask.from_kv_blocks(partial_counts, partial, full_counts, full, BLOCK, self.keeps, lengths)

    def intervals(self) -> Tensor:
        """`[1, edges, queries]`, for cuDNN: a query sees the keys before edge 0, from edge 1 to 2, and so on."""
        rows, columns = self._edges
        ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        table = columns.new_full((1, int(ranks.max()) + 1, self.length), self.length)
        table[0, ranks, rows] = columns
        return table.int()

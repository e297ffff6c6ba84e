"""What attention's training families share: calls of a backward pass, and the check of its results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._tools.bench.rig import prepared
from tilewright._tools.bench.workload import Samples, require_finite, spread

_FEWEST_KEYS = 32  # of a row whose dQ is judged: with fewer, its terms may nearly cancel


def backward_of(forward: Callable[..., Tensor], inputs: Sequence[Tensor], dout: Tensor) -> Callable[[], Any]:
    """The first call, which is not timed, runs the forward pass."""
    return prepared(lambda: partial(torch.autograd.grad, forward(*inputs), inputs, dout, retain_graph=True))


class Definition(NamedTuple):
    """Attention on tensors [batch, length, heads, size], whose functions are as FlexAttention's."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    mask_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None
    sink: Tensor | None = None

    def sample_rows(self, out: Tensor | None, dq: Tensor | None) -> Samples:
        """Some rows of some heads of the last sequence."""
        (batch, length, heads, size), device = self.q.shape, self.q.device
        rows, keys = torch.tensor(spread(length, 24), device=device), torch.arange(self.k.shape[1], device=device)
        for head in spread(heads, 3):
            indices = batch - 1, head, rows[:, None], keys
            q = self.q.detach()[-1, rows, head].float().requires_grad_()
            k, v = (x.detach()[-1, :, head * x.shape[2] // heads].float() for x in (self.k, self.v))
            scores = q @ k.T * size**-0.5
            scores = self.score_mod(scores, *indices) if self.score_mod else scores
            scores = scores.masked_fill(~self.mask_mod(*indices), -torch.inf) if self.mask_mod else scores
            total = scores.logsumexp(-1, keepdim=True)
            right = (scores - (total if self.sink is None else total.logaddexp(self.sink.detach()[head]))).exp() @ v
            if out is not None:
                yield out.detach()[-1, rows, head], right.detach()
            if dq is not None and (is_judged := scores.isfinite().sum(1) >= _FEWEST_KEYS).any():
                (of_q,) = torch.autograd.grad(right, q, self.dout[-1, rows, head].float())
                yield dq[-1, rows, head][is_judged], of_q[is_judged]

    def sample_sums(self, dq: Tensor, dk: Tensor, dv: Tensor, drops: bool = False) -> Samples:
        """Sums over all tokens, which no tile of a gradient can escape.

        No score changes if a column of q grows as that of k shrinks. And where a row's weights add up to 1, dV adds up
        to the sum of dO.
        """

        def summed(x: Tensor) -> Tensor:
            return x.sum(1, dtype=torch.float32).unflatten(1, (self.k.shape[2], -1)).sum(2)

        require_finite([dq, dk, dv])
        yield summed(dk.float() * self.k.detach()), summed(dq.float() * self.q.detach())
        if self.sink is None and not drops:
            yield summed(dv), summed(self.dout)

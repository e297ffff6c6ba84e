"""Masks and score functions as FlexAttention's users write them, and attention under them from its definition."""

import torch
from attention_gradients import assert_accurate_gradients, gradients
from torch.nn.attention.flex_attention import and_masks, create_mask, or_masks

import tilewright as tw


def causal(b, h, i, j):
    return j <= i


def masks(batch, heads, queries, keys, device):
    document = (torch.rand(max(queries, keys)) < 0.01).cumsum(0).to(device)
    starts = torch.searchsorted(document, torch.arange(int(document[-1]) + 1, device=device)).int()
    prefix, reach = torch.randint(keys, (batch,)).to(device), torch.randint(200, (heads,)).to(device)
    return {
        "causal": causal,
        "window": lambda b, h, i, j: (i - j).abs() <= 70,
        "prefix": or_masks(causal, lambda b, h, i, j: j < prefix[b]),
        "document": and_masks(causal, lambda b, h, i, j: document[i] == document[j]),
        "nested": lambda b, h, i, j: (j - starts[document[i]]) % 3 != 1,
        "by head": lambda b, h, i, j: torch.abs(j - i) < reach[h],
        "neighbours": lambda b, h, i, j: ((i // 50).clamp(1, 3) - j // 50).abs() <= 1,
        "nothing early": lambda b, h, i, j: (i > 130) & ~(j * i * 99991 % 7 == 0),
    }


def score_mods(heads, queries, keys, device):
    """Each makes a function from the tensors that it learns."""
    slopes, table = torch.rand(heads).to(device) / 8, torch.randn(heads, queries + keys).to(device)
    return {
        "alibi": (lambda: lambda x, b, h, i, j: x - torch.exp2(-(h + 3.0)) * (i - j).abs(), []),
        "softcap": (lambda: lambda x, b, h, i, j: 2.5 * torch.tanh(x / 2.5), []),
        "hiding": (lambda: lambda x, b, h, i, j: torch.where(j % 5 > 0, x * x.sigmoid(), -torch.inf), []),
        "slopes": (lambda slopes: lambda x, b, h, i, j: x * (1 + slopes[h]), [slopes]),
        "distances": (lambda table: lambda x, b, h, i, j: x + table[h, j - i], [table]),
    }


def by_definition(q, k, v, dtype, score_mod=None, keep=None):
    """Takes [batch, length, heads, size]. Every step rounds to `dtype`, but the function sees at least float32."""
    q, k, v = (x.to(dtype).transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if score_mod is not None:
        indices = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
        scores = score_mod(scores.to(torch.promote_types(dtype, torch.float32)), *indices).to(dtype)
    if keep is not None:
        scores = scores.masked_fill(~keep, -torch.inf)
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    lse = scores.double().logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)
    return (scores.softmax(-1).masked_fill(is_empty, 0) @ v).transpose(1, 2), lse


def dense(mask_mod, q, k):
    return create_mask(mask_mod, q.shape[0], q.shape[2], q.shape[1], k.shape[1], q.device)


def check_functions(q, k, v, keep=None, score=(lambda: None, []), attend=tw.attention, **options):
    """The output and all gradients. `keep` is what the masks among `options` should amount to."""
    (make, learned), dout = score, torch.randn(*q.shape[:-1], v.shape[-1]).to(q)

    def ours(q, k, v, *learned):
        return attend(q, k, v, score_mod=make(*learned), return_lse=True, **options)

    def defined(dtype):
        def function(q, k, v, *learned):
            return by_definition(q, k, v, dtype, make(*learned), keep)

        tensors = [x.to(dtype) for x in (q, k, v)] + [x.to(torch.promote_types(dtype, x.dtype)) for x in learned]
        return function(*tensors)[0], *gradients(function, tensors, dout)

    found = ours(q, k, v, *learned)[0], *gradients(ours, (q, k, v, *learned), dout)
    exact, plain = defined(torch.float64), defined(q.dtype)
    assert_accurate_gradients(found[:4], exact, plain, "_out q k v")
    for ours_, wanted in zip(found[4:], exact[4:], strict=True):
        assert (ours_ - wanted).norm() <= 4 * torch.finfo(q.dtype).eps * (wanted.norm() + exact[1].norm())
    return found

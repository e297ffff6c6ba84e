"""Attention straight from its definition, one sequence at a time, sharing no code with the package."""

import torch

import tilewright as tw
from tilewright._ops import route

E4M3 = torch.float8_e4m3fn


def randn(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(*shape).to(dtype).to(device)


def ints(values, device="cpu"):
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def prefix_sums(lengths, device="cpu"):
    return ints([0, *lengths]).cumsum(0, dtype=torch.int32).to(device)


def _factor(value, batch, heads, b):
    """One sequence's [heads, 1, 1] factors, from a number or a tensor with as many heads or fewer."""
    if not isinstance(value, torch.Tensor):
        return 1.0 if value is None else value
    row = value.expand(batch, value.shape[-1] if value.dim() else 1)[b]
    return row.repeat_interleave(heads // len(row))[:, None, None]


def _one_sequence(
    q, k, v, mask, factors, mix, *, scale=None, causal=False, window=None, chunk=None, softcap=None, sink=None
):
    """q is [heads, queries, size], and k and v have as many heads. Every step rounds to their dtype."""
    q_scale, k_scale, v_scale, slopes = factors
    scores = (q @ k.mT * (q_scale * k_scale * (q.shape[-1] ** -0.5 if scale is None else scale))).to(q.dtype)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    j = torch.arange(k.shape[1], device=q.device)
    p = torch.arange(q.shape[1], device=q.device)[:, None] + k.shape[1] - q.shape[1]
    if slopes is not None:
        scores = (scores - slopes * (p - j).abs()).to(q.dtype)
    left, right = window or (None, None)
    keep = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask.clone()
    if causal:
        keep &= j <= p
    if left is not None:
        keep &= j >= p - left
    if right is not None:
        keep &= j <= p + right
    if chunk:
        keep &= (p - p % chunk <= j) & (j < p - p % chunk + chunk)
    scores = scores.masked_fill(~keep, -torch.inf)
    extra = scores.new_full((len(q),), -torch.inf) if sink is None else sink.to(q.dtype)
    scores = torch.cat((scores, extra[:, None, None].expand(*scores.shape[:2], 1)), -1)
    lse = scores.double().logsumexp(-1)
    weights = scores.softmax(-1).masked_fill((lse == -torch.inf)[..., None], 0)[..., :-1]
    return (mix(weights, v) * v_scale).to(q.dtype), lse


def oracle(q, k, v, dtype=torch.float64, mix=torch.matmul, **options):
    """What `tw.attention` should give for these options, as (out, lse), computed in `dtype`."""
    names = "q_starts", "k_starts", "q_lengths", "k_lengths", "k_padding", "cache_rows"
    tables = (options.pop(name, None) for name in names)
    q_starts, k_starts, q_lengths, k_lengths, k_padding, cache_rows = (x if x is None else x.tolist() for x in tables)
    page_table, mask = options.pop("page_table", None), options.pop("mask", None)
    scales = [options.pop(name, None) for name in ("q_scale", "k_scale", "v_scale")]
    slopes = options.pop("alibi_slopes", None)
    batch, heads = len(q) if q_starts is None else len(q_starts) - 1, q.shape[-2]
    q, k, v = (x.to(dtype) for x in (q, k, v))
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float64)
    for b in range(batch):
        rows = b if q_starts is None else slice(q_starts[b], q_starts[b + 1])
        source = b if cache_rows is None else cache_rows[b]
        if k_starts is not None:
            keys, values = (x[k_starts[b] : k_starts[b + 1]] for x in (k, v))
        elif page_table is not None:
            keys, values = (x[page_table[source].long()].flatten(0, 1) for x in (k, v))
        else:
            keys, values = k[source], v[source]
        used_q = slice(None if q_lengths is None else q_lengths[b])
        used_k = slice(None if k_padding is None else k_padding[b], None if k_lengths is None else k_lengths[b])
        visible = None if mask is None else mask.expand(batch, heads, q.shape[1], len(keys))[b, :, used_q, used_k]
        keys, values = (x[used_k].repeat_interleave(heads // k.shape[-2], 1).transpose(0, 1) for x in (keys, values))
        factors = [_factor(scale, batch, heads, b) for scale in scales]
        factors.append(None if slopes is None else _factor(slopes, batch, heads, b))
        results = _one_sequence(q[rows][used_q].transpose(0, 1), keys, values, visible, factors, mix, **options)
        out[rows][used_q], lse[rows][used_q] = (x.transpose(0, 1) for x in results)
    return out, lse.transpose(-1, -2)


def _assert_rows_in_fp8(out, exact, q, k, v, **options):
    """Each weight is rounded to E4M3, by at most 2^-4 of itself.

    Where a row's terms point one way, their errors may too. Otherwise they add in squares, and the fewer the columns,
    the more that sum varies. The tensor cores also cut each term of a score to 14 bits of the largest, which counts
    where scores are in the hundreds.
    """
    terms, lse = oracle(q, k, v, mix=lambda weights, v: (weights.square() @ v.square()).sqrt(), **options)
    columns, kind, norms = exact.shape[-1], torch.finfo(out.dtype), exact.norm(dim=-1)
    of_scores = 2**-14 * q.shape[-1] ** 0.5 * lse.nan_to_num(neginf=0).mT
    of_weights = (2**-8 + of_scores**2).sqrt() * norms.maximum(terms.norm(dim=-1) * (1 + 3 / columns**0.5))
    bound = of_weights + kind.eps / 2 * (norms + of_weights + kind.tiny * columns**0.5)
    shares = (out.double() - exact).norm(dim=-1) / bound
    assert (shares <= 1).all(), f"a row's error is {shares.max():.3g} times its bound"


def assert_accurate(out, q, k, v, **options):
    """At most twice the error of plain PyTorch in the same dtype. 8-bit inputs have bounds in the L2 norm."""
    exact, _ = oracle(q, k, v, **options)
    assert out.shape == exact.shape
    if not out.numel():
        return
    error, rounding = out.double() - exact, exact.to(out.dtype).double() - exact
    if q.dtype == E4M3:
        assert error.norm() <= rounding.norm() + 2**-4 * exact.norm()
        _assert_rows_in_fp8(out, exact, q, k, v, **options)
    else:
        plain, _ = oracle(q, k, v, q.dtype, **options)
        assert error.abs().max() <= 2 * max((plain.double() - exact).nan_to_num(0).abs().max(), rounding.abs().max())


def assert_accurate_lse(lse, q, k, v, **options):
    """The 8-bit tensor cores cut each term of a score to 14 bits, and the hardware's tanh has 11."""
    absolute = 1e-2 if q.dtype == E4M3 or options.get("softcap") else 1e-3
    relative = 1e-3 if q.dtype == E4M3 else 1e-4
    torch.testing.assert_close(lse.double(), oracle(q, k, v, **options)[1], atol=absolute, rtol=relative)


def check_attention(q, k, v, *, out_dtype=None, precise_sums=False, **options):
    """Runs `tw.attention` into a poisoned output between guard bands, and checks all that it writes."""
    dtype = out_dtype or (torch.bfloat16 if q.dtype == E4M3 else q.dtype)
    shape = (*q.shape[:-1], v.shape[-1])
    guard, size = 4096, torch.Size(shape).numel()
    memory = torch.full((size + 2 * guard,), torch.nan, device=q.device).to(dtype)
    before = route.served.copy()
    target = memory[guard:-guard].view(shape)
    out, lse = tw.attention(q, k, v, out=target, return_lse=True, precise_sums=precise_sums, **options)
    assert (route.served["pytorch"] == before["pytorch"]) == route.has_kernels(q.device)
    assert memory[:guard].float().isnan().all()
    assert memory[-guard:].float().isnan().all()
    assert_accurate(out, q, k, v, **options)
    assert_accurate_lse(lse, q, k, v, **options)
    return out

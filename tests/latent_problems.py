"""Random problems of MLA decoding, each with its answer in float64. Whatever does not count holds NaN or garbage."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from attention_oracle import ints
from torch import Tensor

E4M3 = torch.float8_e4m3fn
GARBAGE = [-1, -(2**31), -123456, 2**31 - 1, 2147480000]
PACKED = {656: (576, 512, 128), 528: (512, 512, 128), 584: (512, 448, 64)}  # bytes: size, codes, codes to a scale


def garbage(*shape):
    return torch.tensor(GARBAGE, dtype=torch.int32)[torch.randint(len(GARBAGE), shape)]


def softmax_attention(q, keys, seen, scale, sink):
    """q [heads, queries, size] on keys [heads, keys, size] or [keys, size]. Returns out, lse and the largest logits."""
    logits = (q.double() @ keys.double().mT * scale).masked_fill(~seen, -math.inf)
    logits = torch.nn.functional.pad(logits, (0, 1), value=-math.inf)
    lse = logits.logsumexp(-1)
    total = lse if sink is None else lse.logaddexp(sink.double()[:, None])
    weights = (logits[..., :-1] - total[..., None]).exp().masked_fill(lse[..., None] == -math.inf, 0)
    return weights @ keys[..., :512].double(), lse.masked_fill(lse == -math.inf, math.inf), logits.amax(-1)


def assert_right(out, lse, right_out, right_lse):
    """Each row within a few roundings of its norm."""
    error, norm = (out.double() - right_out).norm(dim=-1), right_out.norm(dim=-1)
    assert (error <= norm * torch.finfo(out.dtype).eps + 1e-6).all(), (error / norm).nan_to_num(0, 9).max()
    torch.testing.assert_close(lse.double(), right_lse, rtol=1e-4, atol=1e-4)


@contextmanager
def guarded(q):
    """An output for q, full of NaN, in memory that must still be so afterwards."""
    *outer, heads, _ = q.shape
    dtype = torch.bfloat16 if q.dtype == E4M3 else q.dtype
    memory = torch.full((outer[0] + 2, *outer[1:], heads + 1, 520), math.nan, dtype=dtype, device=q.device)
    yield (out := memory[1:-1, ..., :heads, :512])
    out.fill_(math.nan)
    assert memory.isnan().all()


def sinks(heads, device):
    sink = torch.randn(heads)
    sink[1::4], sink[2::5] = -math.inf, math.inf
    return sink.to(device)


@dataclass
class Dense:
    q: Tensor
    cache: Tensor
    options: dict
    keys: list  # of each sequence, [length, kv_heads, size]
    counts: list  # of its queries

    def check(self, out, lse):
        options, q = self.options, self.q.reshape(-1, *self.q.shape[-2:])
        q_scale, cache_scale = (options[x].item() if x in options else 1 for x in ("q_scale", "cache_scale"))
        out, lse = out.reshape(*q.shape[:2], 512), lse.mT.reshape(q.shape[:2])
        for keys, count, end in zip(self.keys, self.counts, accumulate(self.counts), strict=True):
            own, position = slice(end - count, end), torch.arange(len(keys), device=q.device)
            last = torch.arange(len(keys) - count, len(keys), device=q.device)[:, None]
            seen = position <= (last if options["causal"] else len(keys))
            keys = keys.transpose(0, 1).double() * cache_scale
            keys = keys.repeat_interleave(q.shape[1] // len(keys), 0) if len(keys) > 1 else keys[0]
            scale = options.get("scale", q.shape[-1] ** -0.5) * q_scale
            right = softmax_attention(q[own].transpose(0, 1), keys, seen, scale, options.get("sink"))
            assert_right(out[own].transpose(0, 1), lse[own].T, *right[:2])


def dense(
    device,
    lengths,
    queries=1,
    heads=16,
    kv_heads=1,
    size=576,
    page=64,
    dtype=torch.bfloat16,
    cache_dtype=None,
    **options,
):
    """A list of `queries` is packed. With no `page`, each sequence has a row of the cache."""
    counts = queries if isinstance(queries, list) else [queries] * len(lengths)
    axes = [sum(counts)] if isinstance(queries, list) else [len(lengths), queries]
    q = torch.randn(*axes, heads + 1, size + 16, device=device).to(dtype)[..., :heads, :size]
    keys = [torch.randn(length, kv_heads, size, device=device).to(cache_dtype or dtype) for length in lengths]
    page_size = page or max(lengths) + 3
    used = [max(math.ceil(length / page_size), 0 if page else 1) for length in lengths]
    order = torch.randperm(sum(used) + 1) if page else torch.arange(sum(used))
    cache = torch.full((len(order), page_size, kv_heads, size), math.nan, device=device)
    table = garbage(len(lengths), max(used) + 1)
    for row, own, pages in zip(table, keys, order[: sum(used)].split(used), strict=True):
        row[: len(pages)], position = pages, torch.arange(len(own))
        cache[pages[position // page_size].to(device), (position % page_size).to(device)] = own.float()
    options = {"causal": True, "k_lengths": ints(lengths, device), "return_lse": True, **options}
    if page:
        options["page_table"] = table.to(device)
    if isinstance(queries, list):
        options["q_starts"] = ints([0, *accumulate(counts)], device)
    return Dense(q, cache.to(cache_dtype or dtype), options, keys, counts)


def empty_packed(pages, page, token_bytes, device):
    """Full of NaN, with pages that are padded as servers pad them."""
    memory = torch.full((pages, math.ceil(page * token_bytes / 576) * 576), 255, dtype=torch.uint8, device=device)
    return memory[:, : page * token_bytes].unflatten(1, (page, 1, token_bytes))


def parts_of(cache):
    """The views of codes, scales and rotary part, written out from the formats' description."""
    pages, page, _, token_bytes = cache.shape
    if token_bytes == 584:
        flat = cache.flatten(1)
        tokens = flat[:, : page * 576].view(pages, page, 576)
        return tokens[..., :448], flat[:, page * 576 :].view(pages, page, 8)[..., :7], tokens[..., 448:]
    return cache[:, :, 0, :512], cache[:, :, 0, 512:528], cache[:, :, 0, 528:]


def unpacked(cache):
    """[rows, size] in float64."""
    codes, scales, rotary = (part.flatten(0, 1).contiguous() for part in parts_of(cache))
    factors = 2.0 ** (scales.double() - 127) if cache.shape[-1] == 584 else scales.view(torch.float32).double()
    values = codes.view(E4M3).double() * factors.repeat_interleave(PACKED[cache.shape[-1]][2], 1)
    return torch.cat([values, rotary.view(torch.bfloat16).double()], 1) if rotary.numel() else values


def packed(pages, page, token_bytes, device):
    cache = empty_packed(pages, page, token_bytes, device)
    codes, scales, rotary = parts_of(cache)
    codes.copy_((torch.randn(codes.shape, device=device) * 8).to(E4M3).view(torch.uint8))
    exponents = torch.randint(-5, -2, (pages, page, 7 if token_bytes == 584 else 4))
    scales.copy_(exponents + 127 if token_bytes == 584 else (2.0**exponents).view(torch.uint8))
    if rotary.numel():
        rotary.copy_(torch.randn(pages, page, 64, device=device).bfloat16().view(torch.uint8))
    return cache


def slots(queries, topk, page, token_bytes, device, dead, cut):
    """A cache, indices and lengths. The cache's first page is all NaN, and no live slot names it."""
    pages = math.ceil(300 / page) + 1
    cache = packed(pages, page, token_bytes, device)
    cache[0] = 255
    indices = torch.randint(page, pages * page, (queries, 1, topk + 3), dtype=torch.int32)
    indices = torch.where(torch.rand(indices.shape) < dead, garbage(*indices.shape), indices)
    indices[..., 1::50] = pages * page if dead else page
    lengths = torch.randint(-3, topk + 9, (queries,), dtype=torch.int32) if cut else None
    if cut:
        indices.masked_fill_(torch.arange(topk + 3) >= lengths[:, None, None], 0)
    return cache, indices.to(device)[..., :topk], None if lengths is None else lengths.to(device)


@dataclass
class Sparse:
    q: Tensor
    kv: Tensor
    indices: Tensor
    options: dict

    def check(self, out, max_logits, lse):
        options, slots = self.options, []
        parts = [(self.kv, self.indices, options.get("lengths"))]
        if "extra_kv" in options:
            parts.append((options["extra_kv"], options["extra_indices"], options.get("extra_lengths")))
        for cache, indices, lengths in parts:
            rows, indices = unpacked(cache), indices[:, 0].long()
            live = (indices >= 0) & (indices < len(rows))
            if lengths is not None:
                live &= torch.arange(indices.shape[1], device=live.device) < lengths[:, None]
            slots.append((rows, indices, live))
        for query in range(len(self.q)):
            own = torch.cat([rows[indices[query][live[query]]] for rows, indices, live in slots])
            live = torch.ones(len(own), dtype=torch.bool, device=own.device)
            right = softmax_attention(self.q[query, :, None], own, live, options["scale"], options.get("sink"))
            right_out, right_lse, right_max = (x[:, 0] for x in right)
            assert_right(out[query], lse[query], right_out, right_lse)
            if max_logits is not None:
                torch.testing.assert_close(max_logits[query].double(), right_max, rtol=1e-4, atol=1e-4)


def sparse(device, queries, topk, heads=16, token_bytes=656, page=64, extra=None, dead=0.1, cut=False, **options):
    """`extra` is the topk and the page size of a second cache."""
    size = PACKED[token_bytes][0]
    q = torch.randn(queries, heads + 1, size + 8, device=device).bfloat16()[:, :heads, :size]
    kv, indices, lengths = slots(queries, topk, page, token_bytes, device, dead, cut)
    options = {"scale": 0.05, "lengths": lengths, **options}
    if extra:
        second = slots(queries, *extra, token_bytes, device, dead, cut)
        options |= zip(("extra_kv", "extra_indices", "extra_lengths"), second, strict=True)
    return Sparse(q, kv, indices, options)

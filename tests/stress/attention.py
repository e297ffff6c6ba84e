"""Trials of attention's forward pass."""

import math

import torch
from attention_oracle import E4M3, assert_accurate, assert_accurate_lse
from gemm_problems import BF16, FP16

import tilewright as tw
from stress.memory import guarded
from stress.trials import Trial, described
from tilewright._ops.attention_int8 import Int8Attention
from tilewright.compat.flash_attn_interface import flash_attn_combine

MOST_SCORES = 3_000_000  # of a sequence, which the reference holds in float64


class Sequences:
    """Draws q, k and v in one layout, and the options that describe it. Tokens that do not count hold NaN."""

    def __init__(self, dice, layout, sizes=None, dtype=None, kv_dtype=None, queries=(80, 1200), keys=(80, 1500)):
        size = dice.choice([64, 64, 128, 128, 256, 8 * dice.randint(1, 32)])
        self.dice, self.layout, self.sizes = dice, layout, sizes or (size, size)
        self.dtype = dtype or dice.choice([BF16, BF16, FP16])
        self.kv_dtype, self.page = kv_dtype or self.dtype, dice.choice([1, 5, 16, 64, 256])
        self.queries, self.keys = dice.between(*queries, small=100), dice.between(*keys, small=200)
        self.group = dice.choice([1, 4, 7, 16] if self.queries <= 4 else [1, 2] if dice.is_small else [1, 1, 2, 3])

    def draw(self):
        dice, q_room = self.dice, self.dice.near(self.queries)
        k_room = dice.near(self.keys, self.page if self.layout == "paged" else 1)
        fitting = MOST_SCORES // (self.group * k_room * max(q_room, self.sizes[0]))
        kv_heads = 1 if dice.is_small else dice.randint(1, min(max(fitting, 1), 12))
        batch = 2 if dice.is_small else dice.randint(1, 3)
        q = dice.randn(batch, q_room, kv_heads * self.group, self.sizes[0])
        k, v = (dice.randn(batch, k_room, kv_heads, size) for size in self.sizes)
        q_lengths, k_lengths, options = dice.lengths(batch, q_room), dice.lengths(batch, k_room), {}
        if self.layout == "packed":
            q, k, v = (
                x.flatten(0, 1)[: sum(lengths)] for x, lengths in ((q, q_lengths), (k, k_lengths), (v, k_lengths))
            )
            options = {"q_starts": dice.starts(q_lengths), "k_starts": dice.starts(k_lengths)}
        elif self.layout != "dense":
            options["k_lengths"] = dice.ints(k_lengths)
            is_spare = torch.arange(k_room, device=dice.device) >= options["k_lengths"][:, None]
            k, v = (x.masked_fill(is_spare[..., None, None], math.nan) for x in (k, v))
        if self.layout == "paged":
            order = torch.randperm(batch * k_room // self.page, device=dice.device)
            k, v = (x.view(-1, self.page, *x.shape[2:])[order.argsort()] for x in (k, v))
            q = q.flatten(0, 1)[: sum(q_lengths)]
            options |= {"page_table": order.view(batch, -1).int(), "q_starts": dice.starts(q_lengths)}
        return (q.to(self.dtype), k.to(self.kv_dtype), v.to(self.kv_dtype)), options

    def masks(self):
        """Those that are run-time arguments."""
        dice, window = self.dice, tuple(self.dice.choice([None, self.dice.randint(0, self.keys)]) for _ in range(2))
        chunk = dice.randint(1, self.keys) if dice.chance(0.15) else None
        return {"causal": dice.chance(0.5), "window": window if dice.chance(0.3) else None, "chunk": chunk}


def attention(dice, layout, extra=None, **kind):
    sequences = Sequences(dice, layout, **kind)
    modes = {extra: True} if extra in ("batch_invariant", "precise_sums") else {}

    def draw():
        (q, k, v), options = sequences.draw()
        options |= sequences.masks()
        if layout != "dense" and dice.chance(0.3):
            options["sink"] = 2 * dice.randn(q.shape[-2])
        if k.dtype == E4M3:
            options |= {name: dice.randn(1, k.shape[-2]).sigmoid() + 0.25 for name in ("k_scale", "v_scale")}
        if extra == "scores":
            options |= {"softcap": dice.choice([1.5, 30.0]), "alibi_slopes": dice.randn(q.shape[-2]).sigmoid() / 4}
        if extra == "mask":
            options["mask"] = dice.randn(len(q), 1, q.shape[1], k.shape[1]) < 0.5

        def call():
            out = guarded((*q.shape[:-1], v.shape[-1]), BF16 if q.dtype == E4M3 else q.dtype, dice.device)
            return tw.attention(q, k, v, out=out, return_lse=True, **options, **modes)

        def check(out, lse):
            assert_accurate(out, q, k, v, **options)
            assert_accurate_lse(lse, q, k, v, **options)

        return Trial(described(q=q, k=k, v=v, **options, **modes), call, check)

    return draw


def appending(dice):
    sequences = Sequences(dice, "dense", queries=(1, 4), keys=(300, 3000))

    def draw():
        (q, *whole), _ = sequences.draw()
        count, room = q.shape[1], whole[0].shape[1]
        lengths = dice.ints(dice.lengths(len(q), room - count))
        places = torch.arange(room, device=dice.device)[:, None, None] - lengths[:, None, None, None]
        new_k, new_v = (
            x[(places[..., 0, 0] >= 0) & (places[..., 0, 0] < count)].unflatten(0, (-1, count)) for x in whole
        )

        def call():
            k, v = (guarded(x.shape, x.dtype, x.device).copy_(x).masked_fill_(places >= 0, math.nan) for x in whole)
            return tw.attention(q, k, v, new_k=new_k, new_v=new_v, k_lengths=lengths, causal=True), k, v

        def check(out, *caches):
            right = [x.masked_fill(places >= count, math.nan) for x in whole]
            torch.testing.assert_close(list(caches), right, rtol=0, atol=0, equal_nan=True)
            assert_accurate(out, q, *whole, k_lengths=lengths + count, causal=True)

        return Trial(described(q=q, k=whole[0]), call, check)

    return draw


def merging(dice):
    def draw():
        shape = dice.randint(1, 5), 2, dice.between(1, 500, small=5), dice.randint(1, 4)
        parts, part_lse = dice.randn(*shape, 8 * dice.randint(1, 32)), 3 * dice.randn(*shape)

        def check(out, lse):
            torch.testing.assert_close(out, (part_lse.softmax(0)[..., None] * parts).sum(0), rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(lse, part_lse.logsumexp(0), rtol=1e-4, atol=1e-4)

        return Trial(described(parts=parts), lambda: flash_attn_combine(parts, part_lse), check)

    return draw


def int8_trial(dice, shape):
    """The kernel behind `fmha -int8`."""
    q, k, v = torch.randint(-128, 128, (3, *shape), dtype=torch.int8, device=dice.device)
    scales = {"scale": 2.0**-12, "weight_scale": 300.0, "out_scale": 0.002}

    def call():
        Int8Attention(q, k, v, out := torch.full_like(q, -128), **scales)()
        return (out,)

    def check(out):
        """A weight on a tie may go either way, which moves the result by a quarter of a step."""
        queries, keys, values, found = (x.double().transpose(1, 2) for x in (q, k, v, out))
        weights = ((queries @ keys.mT * scales["scale"]).softmax(-1) * scales["weight_scale"]).round().clamp(max=127)
        assert (found - weights @ values * scales["out_scale"]).abs().max() <= 1.5

    return Trial(described(q=q), call, check)


def in_int8(dice):
    """The lengths are so close that one tiling is best for all."""
    size = dice.choice([64, 128])
    return lambda: int8_trial(
        dice, (dice.between(1, 12, small=1), dice.randint(200, 256), dice.between(1, 16, small=1), size)
    )

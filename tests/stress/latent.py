"""Trials of DeepSeek's attention: sparse and dense MLA, the packed cache, and the indexer."""

import math

import latent_problems
import torch
from gemm_problems import BF16, FP16, FP32
from indexer_problems import best_positions, scoring
from latent_problems import E4M3, PACKED, empty_packed, parts_of, sinks, unpacked
from sparse_problems import inside_padding, problem

import tilewright as tw
from stress.memory import guarded
from stress.trials import Trial, described


def sparse(dice):
    size, most_heads = dice.choice([512, 576]), dice.choice([8, 16] if dice.is_small else [8, 16, 32, 64, 128])
    queries, topk = dice.between(2, 300, small=2), dice.between(100, 2048, small=130)
    topk = min(topk, 40000 // queries)  # the reference gathers all rows in float64

    def draw():
        heads = dice.choice([most_heads, dice.near(most_heads)])
        sizes = {"queries": dice.near(queries), "heads": heads, "size": size, "topk": dice.near(topk)}
        options = {"dead": dice.choice([0, 0, 0.02, 0.9]), "lengths": dice.chance(0.5), "sink": dice.chance(0.5)}
        with dice.device:
            made = problem(dice.device, rows=dice.between(1, 9000, small=300), **sizes, **options)
        for name, padding, filler in ("q", 8, math.nan), ("kv", 24, math.nan), ("indices", 1, 0):
            if dice.chance(0.3):
                setattr(made, name, inside_padding(getattr(made, name), padding, filler, swap=dice.chance(0.5))[0])
        return Trial(
            described(**made.tensors()),
            lambda: made.run(out=guarded((len(made.q), heads, 512), BF16, dice.device)),
            lambda *results: made.check(results),
        )

    return draw


def sparse_on_packed_cache(dice):
    token_bytes = dice.choice(list(PACKED))

    def draw():
        sizes = dice.between(1, 5, small=2), dice.between(1, 4000, small=300), dice.choice([8, 16, 64, 72, 128])
        options = {"page": dice.choice([1, 53, 64]), "dead": dice.choice([0, 0.1, 0.9]), "cut": dice.chance(0.5)}
        if token_bytes == 584:
            options |= {"extra": (dice.between(1, 500, small=60), 2), "sink": sinks(sizes[2], dice.device)}
        made = latent_problems.sparse(dice.device, *sizes, token_bytes, **options)

        def call():
            out = guarded((*made.q.shape[:2], 512), BF16, dice.device)
            return tw.sparse_attention(made.q, made.kv, made.indices, out=out, **made.options)

        return Trial(described(q=made.q, kv=made.kv, indices=made.indices, **options), call, made.check)

    return draw


def latent(dice, is_fp8=False):
    dtype = dice.choice([BF16, E4M3] if is_fp8 else [BF16, FP16])
    pages = [1, 16, 53] if is_fp8 or dice.chance(0.3) else [64, 128]

    def draw():
        lengths = dice.lengths(dice.between(1, 4, small=2), 400 if dice.is_small else dice.between(8, 6000))
        queries = dice.choice([1, 2, [dice.randint(1, 3) for _ in lengths]])
        heads = dice.choice([16] if dice.is_small else [1, 8, 16, 63, 128])
        options = {"page": dice.choice(pages), "causal": dice.chance(0.7), "batch_invariant": dice.chance(0.2)}
        made = latent_problems.dense(
            dice.device, lengths, queries, heads, dtype=dtype, cache_dtype=E4M3 if is_fp8 else dtype, **options
        )

        def call():
            out = guarded((*made.q.shape[:-1], 512), BF16 if is_fp8 else dtype, dice.device)
            return tw.latent_attention(made.q, made.cache, out=out, **made.options)

        return Trial(described(q=made.q, cache=made.cache, lengths=lengths, **options), call, made.check)

    return draw


def storing(dice):
    token_bytes = dice.choice(list(PACKED))
    size, codes, block = PACKED[token_bytes]

    def draw():
        tokens, page = dice.between(1, 3000, small=9), dice.choice([1, 5, 64])
        pages = -(-tokens // page) + 2
        rows = (dice.randn(tokens, size) * dice.randn(tokens, 1).exp()).bfloat16()
        order = torch.randperm(pages * page, device=dice.device)
        slots, spare = order[:tokens], order[tokens:]

        def call():
            tw.store_latent(rows, cache := empty_packed(pages, page, token_bytes, dice.device), slots)
            return (cache,)

        def check(cache):
            found, right = unpacked(cache)[slots], rows.double()
            largest = right[:, :codes].unflatten(1, (-1, block)).abs().amax(2).repeat_interleave(block, 1)
            half_a_step = torch.maximum(right[:, :codes].abs() * 2**-4, largest / 224 * 2**-10)
            assert ((found - right)[:, :codes].abs() <= half_a_step).all()
            assert torch.equal(found[:, codes:], right[:, codes:])
            assert (torch.cat([part.flatten(0, 1)[spare] for part in parts_of(cache)], 1) == 255).all()

        return Trial(described(rows=rows, page=page, token_bytes=token_bytes), call, check)

    return draw


def index_scores(dice, page):
    heads, dtype = dice.choice([32, 64]), dice.choice([FP32, FP32, BF16])

    def draw():
        batch, queries = (
            (dice.between(1, 12, small=2), dice.randint(1, 2)) if page else (1, dice.between(9, 80, small=9))
        )
        keys = dice.near(dice.between(64, 2500, small=200), page or 1)
        ends = [[dice.randint(keys // 3, keys + 9) for _ in range(queries)] for _ in range(batch)]
        starts = [[dice.randint(0, keys // 2) for _ in range(queries)] for _ in range(batch)]
        made = scoring(dice.device, ends, keys, dice.choice([starts, None]), heads, page_size=page)
        clean = dice.chance(0.5)

        def check(out):
            right = made.expected(keys, -math.inf if clean else math.nan).to(dtype)
            torch.testing.assert_close(out, right, rtol=0, atol=0, equal_nan=True)

        return Trial(
            described(q=made.q, keys=keys, clean=clean, out=dtype),
            lambda: (made.run(clean=clean, out=guarded((batch * queries, keys), dtype, dice.device)),),
            check,
        )

    return draw


def top_indices(dice, most_rows):
    dtype = dice.choice([FP32, FP32, BF16])

    def draw():
        rows = dice.near(2 if dice.is_small else most_rows)
        width = dice.near(dice.between(30000, 150000, small=9000) // rows, 8)
        scores = dice.choice([torch.clone, torch.round, torch.exp])(3 * dice.randn(rows, width)).to(dtype)
        count = dice.choice([1, 2048, dice.randint(1, width)])
        starts, ends = (
            dice.ints([dice.randint(low, high) for _ in range(rows)])
            for low, high in ((0, width // 3), (width // 4, width + 5))
        )

        def check(out):
            assert torch.equal(out, best_positions(scores, count, starts, ends))

        return Trial(
            described(scores=scores, count=count),
            lambda: (tw.top_indices(scores, count, starts=starts, ends=ends),),
            check,
        )

    return draw

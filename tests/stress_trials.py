"""Random calls of every operator, each with a check of its results.

A round fixes what selects a kernel, and a scale for the sizes. Its trials draw the rest, so they share a few kernels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from attention_oracle import E4M3, assert_accurate, assert_accurate_lse
from attention_problems import LAYOUTS, random_problem
from gemm_problems import BF16, FP16, FP32, Guarded, expected, integers
from sparse_problems import inside_padding, problem

import tilewright as tw


@dataclass
class Trial:
    """`call(out)` fills an output like `blank` and returns all its results, which `check` takes."""

    blank: Callable[[], Guarded]
    call: Callable[[torch.Tensor], tuple]
    check: Callable[..., None]


def between(rng, low, high):
    """Evenly spread over the orders of magnitude."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def near(rng, size):
    """Mostly a multiple of 8, which needs no copy."""
    drawn = rng.randint(-(-3 * size // 4), size)
    return drawn if rng.random() < 0.15 else drawn + -drawn % 8


def cuts(rng, count, length, *, rising):
    """Group ends or row counts, some of them out of range."""
    values = [rng.choice([rng.randint(0, length)] * 6 + [0, length]) for _ in range(count)]
    values = sorted(values) if rising else values
    if rng.random() < 0.1:
        values[rng.randrange(count)] = rng.choice([-1, -(2**31), 2**31 - 1, length + 1])
    return torch.tensor(values, dtype=torch.int32)


def products(form):
    def round_of(rng, device):
        dtype, turns = rng.choice([BF16, BF16, FP16]), [rng.random() < 0.3, rng.random() < 0.6]
        out_dtype = rng.choice([dtype, dtype, FP32])
        adds = "none" if form == "counts" else rng.choice(["none", "none", "whole", "row", "out"])
        most = 4096 if form == "dense" else 1536
        scales = between(rng, 4, most), between(rng, 64, most), between(rng, 64, 2 * most)
        most_groups = between(rng, 2, 12)

        def operand(*shape, dtype=dtype, transposed=False):
            padding, offset = rng.choice([(0, 0)] * 4 + [(8, 0)] * 4 + [(3, 0), (7, 1)])
            with torch.device(device):
                view = integers(
                    *shape, dtype=dtype, device=device, transposed=transposed, padding=padding, offset=offset
                )
            return view.normal_()  # so that the order of a sum shows in its bits

        def draw():
            (m, n, k), count = (near(rng, scale) for scale in scales), rng.randint(most_groups // 2, most_groups)
            a = operand(*[count] * (form == "counts"), m, k, transposed=turns[0])
            b = operand(*[count] * (form in ("ends", "counts")), k, n, transposed=turns[1])
            shape = (m, n) if form in ("dense", "ends") else (count, m, n)
            groups = cuts(rng, count, k if form == "depth_ends" else m, rising=form != "counts").to(device)
            add = None if adds == "none" else operand(*((1, n) if adds == "row" else shape), dtype=out_dtype)
            margin = rng.choice([8] * 9 + [1])

            def call(out):
                if form == "counts":
                    return (tw.masked_matmul(a, b, groups, out=out),)
                options = {"add": out.copy_(add) if adds == "out" else add, "out": out}
                return (tw.matmul(a, b, **options) if form == "dense" else tw.grouped_matmul(a, b, groups, **options),)

            def check(out):
                right = expected(form, a, b, groups, add, out.double())
                tolerances = {"rtol": torch.finfo(out_dtype).eps, "atol": 1e-5 + 2e-6 * k}
                torch.testing.assert_close(out.double(), right, equal_nan=True, **tolerances)

            return Trial(lambda: Guarded(shape, out_dtype, device, margin), call, check)

        return draw

    return round_of


def attention(rng, device, decodes=False):
    size = rng.choice([64, 64, 128, 128, 256, 512, 8 * rng.randint(1, 32), rng.randint(1, 512)])
    kind = {
        "sizes": [(size, rng.choice([size, size, size, 128]))],
        "dtypes": [rng.choice([BF16, BF16, FP16, E4M3])],
        "layouts": [rng.choice(LAYOUTS)],
        "longest": between(rng, 200, 1500),
    }
    if decodes:
        size = rng.choice([64, 128, 128, 8 * rng.randint(1, 32)])
        kind |= {"sizes": [(size, size)], "dtypes": [rng.choice([BF16, FP16])], "decodes": True}
        kind["longest"] *= 4

    def draw():
        (q, k, v), options = random_problem(rng.getrandbits(31), device, **kind)
        dtype = BF16 if q.dtype == E4M3 else q.dtype

        def check(out, lse):
            assert_accurate(out, q, k, v, **options)
            assert_accurate_lse(lse, q, k, v, **options)

        return Trial(
            lambda: Guarded((*q.shape[:-1], v.shape[-1]), dtype, device),
            lambda out: tw.attention(q, k, v, out=out, return_lse=True, **options),
            check,
        )

    return draw


def sparse_attention(rng, device):
    size, most_heads = rng.choice([512, 576]), rng.choice([8, 16, 32, 64, 128])
    most_queries, most_slots = between(rng, 2, 400), between(rng, 100, 2048)

    def draw():
        queries, heads = rng.randint(most_queries // 2, most_queries), rng.choice([most_heads, near(rng, most_heads)])
        sizes = {"queries": queries, "heads": heads, "size": size, "rows": between(rng, 1, 9000)}
        options = {"dead": rng.choice([0, 0, 0.02, 0.9]), "lengths": rng.random() < 0.5, "sink": rng.random() < 0.5}
        with torch.device(device):
            inputs = problem(device, topk=rng.randint(most_slots // 2, most_slots), **sizes, **options)
        for name, padding, filler in ("q", 8, math.nan), ("kv", 24, math.nan), ("indices", 1, 0):
            if rng.random() < 0.3:
                setattr(
                    inputs, name, inside_padding(getattr(inputs, name), padding, filler, swap=rng.random() < 0.5)[0]
                )
        return Trial(
            lambda: Guarded((queries, heads, 512), BF16, device),
            lambda out: inputs.run(out=out),
            lambda *results: inputs.check(results),
        )

    return draw


ROUNDS = {
    "matmul": products("dense"),
    "groups_of_rows": products("ends"),
    "groups_along_k": products("depth_ends"),
    "masked_matmul": products("counts"),
    "attention": attention,
    "decoding": partial(attention, decodes=True),
    "sparse_attention": sparse_attention,
}

"""Sums each token's rows in the order of its choices, in float32. So its bits do not depend on the other tokens."""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import table

THREADS, RUN = 128, 8


class Config(NamedTuple):
    dtype: str
    weight_dtype: str  # "" for a plain sum
    at_once: int  # rows whose loads are in flight together


def combine(config: Config) -> T.Program:
    (tokens, topk), d, columns = T.dynamic("tokens, topk"), T.dynamic("d", multiple=RUN), THREADS * RUN

    @T.prim_func
    def program(
        values: T.Tensor((T.dynamic("pairs"), d), config.dtype),
        rows: T.Tensor((tokens, topk), "int32"),
        weights: table("weights", 2, config.weight_dtype, bool(config.weight_dtype)),
        out: T.StridedTensor((tokens, d), (T.dynamic("out_pitch", "int64", multiple=RUN), 1), config.dtype),
    ) -> None:
        parts = T.ceildiv(d, columns)
        with T.Kernel(tokens * parts, threads=THREADS) as block:
            token, left = block // parts, block % parts * columns
            total = T.alloc_fragment(columns, "float32")
            T.clear(total)
            for first in T.serial(0, topk, config.at_once, unroll=False):
                choices = [first + step for step in T.static_range(config.at_once)]
                listed = [rows[token, choice] if choice < topk else -1 for choice in choices]
                given = [1.0 if weights is None else T.float32(weights[token, choice]) for choice in choices]
                factors = [weight if row >= 0 else 0.0 for weight, row in zip(given, listed, strict=True)]
                for j in T.Parallel(columns):
                    for row, factor in zip(listed, factors, strict=True):
                        total[j] = T.fma(T.float32(values[row, left + j]), factor, total[j])
            T.copy(total, out[token, left : left + columns])

    program.name = "moe_combine"
    return program

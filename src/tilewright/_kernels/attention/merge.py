"""Combines attentions that a caller has run over disjoint keys."""

import tilewright.language as T
from tilewright._kernels.common.parameters import table
from tilewright._kernels.common.softmax import LOWEST


def merge_kernel(dtype: str) -> T.Program:
    @T.prim_func
    def attention_merge(
        parts: table("parts", 5, T.float32),
        part_lse: table("part_lse", 4, T.float32),
        out: table("out", 4, dtype),
        lse: table("lse", 3, T.float32),
    ) -> None:
        count, batch, tokens, heads = part_lse.shape
        with T.Kernel(batch * tokens * heads, threads=64) as block:
            b, token, head = block // heads // tokens, block // heads % tokens, block % heads
            max_lse, total = T.alloc_var(T.float32, LOWEST), T.alloc_var(T.float32)
            for part in range(count):
                max_lse = T.max(max_lse, part_lse[part, b, token, head])
            for part in range(count):
                total += T.exp(part_lse[part, b, token, head] - max_lse)
            if T.elect():
                lse[b, token, head] = max_lse + T.log(total)
            for column in range(T.get_thread_binding(), out.shape[3], 64):
                combined = T.alloc_var(T.float32)
                for part in range(count):
                    weight = T.exp(part_lse[part, b, token, head] - max_lse)
                    if weight != 0:  # a part without keys may hold anything
                        combined += weight / total * parts[part, b, token, head, column]
                out[b, token, head, column] = combined

    return attention_merge

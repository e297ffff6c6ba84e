"""The functions of the `flex` families, in FlashAttention-4's language. There an index is a vector of one element."""

import cutlass
from cutlass import cute
from flash_attn.cute.utils import scalar_to_ssa


@cute.jit
def in_document(sequence, head, query, key, lengths, tensors):
    return (key <= query) & (key >= scalar_to_ssa(tensors[0][query[0]], cutlass.Int32))


@cute.jit
def in_prefix(sequence, head, query, key, lengths, tensors):
    return (key <= query) | (key < scalar_to_ssa(tensors[0][0], cutlass.Int32))


@cute.jit
def with_bias(score, sequence, head, q_idx, kv_idx, seqlen_info, aux_tensors):  # it passes the last four by name
    distance = kv_idx[0] - q_idx[0] + seqlen_info.seqlen_q - 1
    return score + scalar_to_ssa(aux_tensors[0][head[0], distance], cutlass.Float32)


@cute.jit
def through_bias(gradient, score, sequence, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    return gradient


with_bias.__vec_size__ = 1

OPTIONS = {
    "document": {"mask_mod": in_document},
    "prefix": {"mask_mod": in_prefix},
    "tiles": {},  # all its blocks are full
    "bias": {"score_mod": with_bias, "score_mod_bwd": through_bias},
}

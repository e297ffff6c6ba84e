"""Every kind of round. Those that take longest to compile come first."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from attention_oracle import E4M3
from gemm_problems import BF16

from stress import latent, training
from stress.attention import appending, attention, in_int8, merging
from stress.experts import experts
from stress.products import casts, fp8_products, packed_exponents, products


class Kind(NamedTuple):
    """Only so many `variants` among a round's trials may need kernels that the round has not used yet."""

    start: Callable  # takes the dice, and returns a function that draws trials
    rounds: int = 1
    variants: int = 2


_DECODING = {"queries": (1, 4), "keys": (800, 6000)}

KINDS = {
    "moe_backward": Kind(partial(experts, tokens=600, trains=True), variants=1),
    "moe_large_backward": Kind(
        partial(experts, tokens=1500, trains=True, small=450, features=(3200, 4000)), variants=1
    ),
    "moe_prefill": Kind(partial(experts, tokens=2500), variants=1),
    "moe_fp8": Kind(partial(experts, tokens=100, is_fp8=True), variants=1),
    "moe_fp8_prefill": Kind(partial(experts, tokens=1500, is_fp8=True, small=520), variants=1),
    "moe_decode": Kind(partial(experts, tokens=16), variants=1),
    "gated_backward": Kind(partial(experts, tokens=60, is_dense=True, trains=True), variants=1),
    "gated": Kind(partial(experts, tokens=1000, is_dense=True), variants=1),
    "gated_fp8": Kind(partial(experts, tokens=30, is_dense=True, is_fp8=True), variants=1),
    "gated_fp8_prefill": Kind(partial(experts, tokens=1000, is_dense=True, is_fp8=True, small=350), variants=1),
    "backward": Kind(partial(training.backward, layout="dense"), rounds=2),
    "backward_wide": Kind(partial(training.backward, layout="dense", sizes=(256, 256)), variants=1),
    "backward_packed": Kind(partial(training.backward, layout="packed", sizes=(128, 128))),
    "bias": Kind(training.biased),
    "mask_mod": Kind(partial(training.masked, has_blocks=False), variants=1),
    "block_mask": Kind(partial(training.masked, has_blocks=True)),
    "dropout": Kind(training.dropping),
    "sparse_backward": Kind(training.sparse_backward),
    "sparse_backward_sorted": Kind(partial(training.sparse_backward, least_rows=11000)),  # more than L2 holds
    "attention": Kind(partial(attention, layout="dense"), rounds=2),
    "attention_packed": Kind(partial(attention, layout="packed"), rounds=2),
    "attention_paged": Kind(partial(attention, layout="paged"), rounds=2),
    "attention_wide": Kind(partial(attention, layout="dense", sizes=(512, 512))),
    "attention_mask": Kind(partial(attention, layout="dense", extra="mask"), variants=1),
    "attention_scores": Kind(partial(attention, layout="cache", extra="scores"), variants=1),
    "attention_invariant": Kind(partial(attention, layout="paged", extra="batch_invariant"), variants=1),
    "attention_fp8": Kind(partial(attention, layout="dense", dtype=E4M3)),
    "attention_fp8_paged": Kind(partial(attention, layout="paged", dtype=E4M3, extra="precise_sums"), variants=1),
    "decoding": Kind(partial(attention, layout="cache", **_DECODING)),
    "decoding_paged": Kind(partial(attention, layout="paged", **_DECODING), rounds=2),
    "decoding_fp8_cache": Kind(partial(attention, layout="paged", dtype=BF16, kv_dtype=E4M3, **_DECODING), variants=1),
    "appending": Kind(appending, variants=1),
    "int8": Kind(in_int8),
    "sparse": Kind(latent.sparse, rounds=3),
    "sparse_packed": Kind(latent.sparse_on_packed_cache),
    "latent": Kind(latent.latent),
    "latent_fp8": Kind(partial(latent.latent, is_fp8=True)),
    "index_scores": Kind(partial(latent.index_scores, page=0)),
    "index_scores_paged": Kind(partial(latent.index_scores, page=64)),
    "top_indices": Kind(partial(latent.top_indices, most_rows=3)),
    "top_indices_many": Kind(partial(latent.top_indices, most_rows=160)),
    "matmul": Kind(partial(products, form="dense"), rounds=5),
    "matmul_large": Kind(partial(products, form="dense", is_large=True), rounds=2, variants=3),
    "matmul_stacks": Kind(partial(products, form="stacks")),
    "groups_of_rows": Kind(partial(products, form="ends"), rounds=2),
    "groups_along_k": Kind(partial(products, form="depth_ends"), rounds=2),
    "masked_matmul": Kind(partial(products, form="counts"), rounds=2),
    "fp8_matmul": Kind(partial(fp8_products, form="dense"), rounds=3),
    "fp8_stacks": Kind(partial(fp8_products, form="stacks")),
    "fp8_groups": Kind(partial(fp8_products, form="ends")),
    "fp8_masked": Kind(partial(fp8_products, form="counts")),
    "store_latent": Kind(latent.storing),
    "quantize_rows": Kind(partial(casts, block=(1, 128))),
    "quantize_blocks": Kind(partial(casts, block=(128, 128))),
    "quantize_columns": Kind(partial(casts, block=(128, 1))),
    "packed_exponents": Kind(packed_exponents),
    "merging": Kind(merging),
}

"""FlashAttention-3's `qv`, against plain attention on the joined heads."""

import random

import pytest
import torch
from attention_oracle import E4M3, assert_accurate, assert_accurate_lse, ints, prefix_sums, randn

from tilewright.compat import flash_attn_interface as fa3


def check(results, q, k, v, qv, **options):
    joined = torch.cat((q, qv), -1), torch.cat((k, v), -1), v
    assert_accurate(results[0], *joined, **options)
    assert_accurate_lse(results[1], *joined, **options)


def test_a_mixed_batch_as_engines_send_it(device):
    (qv, q), (v, k) = (randn(*shape, 576, device=device).split(512, -1) for shape in [(11, 8), (12, 16, 1)])
    starts, lengths = prefix_sums([1, 9, 0, 1], device), ints([90, 30, 0, 7], device)
    table = torch.randint(12, (4, 6), dtype=torch.int32, device=device)
    results = fa3.flash_attn_with_kvcache(
        q, k, v, qv=qv, cache_seqlens=lengths, page_table=table, cu_seqlens_q=starts, max_seqlen_q=9, causal=True,
        return_softmax_lse=True,
    )  # fmt: skip
    check(results, q, k, v, qv, q_starts=starts, k_lengths=lengths, page_table=table, causal=True)


def check_drawn(seed, device, most):
    """The seed picks the function and the mask, so that a few cover all."""
    rng = random.Random(seed)
    (size, v_size), (heads, kv_heads) = rng.choice([(64, 512), (64, 256), (32, 72)]), rng.choice([(4, 2), (6, 1)])
    s_q, s_k, window = rng.randint(2, most // 8), rng.randint(most // 2, most), (rng.randrange(most // 2), 3)
    theirs, ours = [
        ({"window_size": window}, {"window": window}),
        ({"attention_chunk": 50, "causal": True}, {"chunk": 50, "causal": True}),
        ({"softcap": 1.5, "softmax_scale": 0.1}, {"softcap": 1.5, "scale": 0.1}),
        ({"window_size": (-1, 9), "attention_chunk": 70}, {"window": (None, 9), "chunk": 70}),
    ][seed % 4]
    q, qv = (randn(2, s_q, heads, width, device=device) for width in (size, v_size))
    k, v = (randn(2, s_k, kv_heads, width, device=device) for width in (size, v_size))
    lengths = ints([rng.randint(1, s_k), s_q // 2], device)
    if seed % 3 == 0:
        results = fa3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True, **theirs)
    elif seed % 3 == 1:
        q, k, v, qv = (x.flatten(0, 1) for x in (q, k, v, qv))
        starts = prefix_sums([s_q - 1, s_q + 1], device), prefix_sums([s_k + 5, s_k - 5], device)
        used = ints([s_q // 2, s_q + 1], device), lengths
        results = fa3.flash_attn_varlen_func(
            q, k, v, *starts, s_q + 1, s_k + 5, *used, qv=qv, return_attn_probs=True, **theirs
        )
        ours |= zip(("q_starts", "k_starts", "q_lengths", "k_lengths"), (*starts, *used), strict=True)
    else:
        rows, padding = ints([1, 0], device), lengths // 3
        tables = {"cache_seqlens": lengths, "cache_batch_idx": rows, "cache_leftpad": padding}
        results = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, return_softmax_lse=True, **tables, **theirs)
        ours |= {"k_lengths": lengths, "cache_rows": rows, "k_padding": padding}
    check(results, q, k, v, qv, **ours)


@pytest.mark.parametrize("seed", range(4))
def test_masks_and_tables(device, seed):
    check_drawn(seed, device, 160)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("place", "most"), [("cpu", 100), pytest.param("cuda", 2500, marks=pytest.mark.gpu)])
def test_all_their_pairs(place, most, seed):
    check_drawn(seed, place, most)


def test_keys_before_the_window_are_never_read(device):
    (qv, q), (v, k) = (randn(1, *shape, 576, device=device).split(512, -1) for shape in [(1, 4), (150, 1)])
    holed = [torch.cat((x[:, :129] * torch.nan, x[:, 129:]), 1) for x in (k, v)]
    results = fa3.flash_attn_with_kvcache(q, *holed, qv=qv, window_size=(20, 0), return_softmax_lse=True)
    check(results, q, k, v, qv, window=(20, 0))


def test_appending(device):
    shapes = (1, 2, 4), (1, 70, 1), (1, 2, 1)
    (qv, q), (v, k), (new_v, new_k) = (randn(*shape, 576, device=device).split(512, -1) for shape in shapes)
    results = fa3.flash_attn_with_kvcache(q, k, v, new_k, new_v, qv, cache_seqlens=64, return_softmax_lse=True)
    assert torch.equal(k[:, 64:66], new_k) and torch.equal(v[:, 64:66], new_v)
    check(results, q, k[:, :66], v[:, :66], qv)


@pytest.mark.parametrize(
    ("sizes", "dtype", "message"),
    [
        ((128, 512, 512), torch.bfloat16, "q must have a head size of 8n, up to 64"),
        ((64, 512, 256), torch.bfloat16, "qv must have shape"),
        ((64, 512, 512), E4M3, "qv needs keys and values of 16 bits"),
    ],
)
def test_a_bad_argument_is_named(sizes, dtype, message):
    q, v, qv = (randn(1, 2, 1, size, dtype=dtype) for size in sizes)
    with pytest.raises(ValueError, match=f"^{message}"):
        fa3.flash_attn_func(q, q, v, qv=qv)

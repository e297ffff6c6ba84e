"""The drop-ins for FlashAttention 2 and 3."""

import inspect

import pytest
import torch
from attention_oracle import E4M3, assert_accurate, ints, oracle, prefix_sums, randn

from tilewright.compat import flash_attn as fa2
from tilewright.compat import flash_attn_interface as fa3
from tilewright.compat.flash_attn import flash_attn_interface as fa2_interface
from tilewright.compat.flash_attn.bert_padding import pad_input, unpad_input
from tilewright.compat.flash_attn.layers.rotary import apply_rotary_emb

CU = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
DESCALES, WINDOW = "q_descale k_descale v_descale", "window_size attention_chunk softcap"
TAIL_3 = f"softmax_scale causal qv {DESCALES} {WINDOW} num_splits pack_gqa deterministic sm_margin return_attn_probs"
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {TAIL}",
    fa2.flash_attn_kvpacked_func: f"q kv {TAIL}",
    fa2.flash_attn_qkvpacked_func: f"qkv {TAIL}",
    fa2.flash_attn_varlen_func: f"q k v {CU} {TAIL} block_table",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {CU} {TAIL}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {TAIL}",
    fa2.flash_attn_with_kvcache: f"q k_cache v_cache k v {CACHE} block_table softmax_scale causal window_size softcap "
    "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    fa3.flash_attn_func: f"q k v {TAIL_3} s_aux forks",
    fa3.flash_attn_varlen_func: f"q k v {CU} seqused_q seqused_k {TAIL_3} s_aux forks",
    fa3.flash_attn_qkvpacked_func: f"qkv softmax_scale causal {DESCALES} {WINDOW} deterministic num_heads_q sm_margin "
    "return_attn_probs",
    fa3.flash_attn_with_kvcache: f"q k_cache v_cache k v qv {CACHE} page_table cu_seqlens_q cu_seqlens_k_new "
    f"max_seqlen_q rotary_seqlens {DESCALES} softmax_scale causal {WINDOW} rotary_interleaved scheduler_metadata "
    "num_splits pack_gqa sm_margin return_softmax_lse forks",
}


@pytest.mark.parametrize("function", SIGNATURES)
def test_arguments_keep_upstreams_order(function):
    assert list(inspect.signature(function).parameters) == SIGNATURES[function].split()


def test_dense_forms(device):
    qkv = randn(2, 70, 3, 2, 64, device=device)
    q, k, v = qkv.unbind(2)
    options = {"softmax_scale": 0.2, "causal": True, "window_size": torch.tensor([30, 5])}
    out = fa2.flash_attn_func(q, k, v, **options)
    assert_accurate(out, q, k, v, scale=0.2, window=(30, 0))
    assert torch.equal(out, fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], **options))
    assert torch.equal(out, fa2.flash_attn_qkvpacked_func(qkv, **options))
    assert torch.equal(out, fa3.flash_attn_func(q, k, v, **options))
    assert torch.equal(out, fa3.flash_attn_qkvpacked_func(qkv, **options))
    assert torch.equal(out, fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), num_heads_q=2, **options))
    assert torch.equal(
        out, fa2_interface._wrapped_flash_attn_forward(q, k, v, 0.0, 0.2, True, 30, 5, 0.0, None, False)[0]
    )


def test_packed_forms(device):
    qkv, starts = randn(100, 3, 2, 64, device=device), prefix_sums([70, 0, 30], device)
    q, k, v = qkv.unbind(1)
    cuts = starts, starts, torch.tensor(70), 70
    out, lse, probabilities = fa2.flash_attn_varlen_func(q, k, v, *cuts, return_attn_probs=True)
    assert_accurate(out, q, k, v, q_starts=starts, k_starts=starts)
    assert (lse.shape, probabilities.numel()) == ((2, 100), 0)
    assert torch.equal(out, fa2.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], *cuts))
    assert torch.equal(out, fa2.flash_attn_varlen_qkvpacked_func(qkv, starts, 70))
    assert torch.equal(out, fa2_interface._flash_attn_varlen_forward(q, k, v, *cuts, 0.0, 0.125, False)[0])
    used = ints([50, 0, 9], device)
    out = fa3.flash_attn_varlen_func(q, k, v, *cuts, used, used, attention_chunk=16)
    assert_accurate(out, q, k, v, q_starts=starts, k_starts=starts, q_lengths=used, k_lengths=used, chunk=16)


def test_packed_queries_on_pages(device):
    q, (k, v) = randn(12, 4, 64, device=device), randn(2, 4, 16, 2, 64, device=device)
    starts, table = prefix_sums([9, 3], device), ints([[2, 0], [1, 3]], device)
    out = fa2.flash_attn_varlen_func(q, k, v, starts, prefix_sums([20, 7], device), 9, 20, block_table=table)
    assert_accurate(out, q, k, v, q_starts=starts, k_lengths=ints([20, 7]), page_table=table)


def test_a_row_without_keys_has_each_versions_lse(device):
    q, k = randn(1, 3, 1, 64, device=device), randn(1, 1, 1, 64, device=device)
    _, lse_2, _ = fa2.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    _, lse_3 = fa3.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert (lse_2[0, 0, :2].tolist(), lse_3[0, 0, :2].tolist()) == ([torch.inf] * 2, [-torch.inf] * 2)
    assert lse_2[0, 0, 2].item() == lse_3[0, 0, 2].item() == pytest.approx(oracle(q, k, k)[1][0, 0, 2].item(), abs=1e-4)


def test_descales(device):
    q, k, v = (randn(2, 40, heads, 64, dtype=E4M3, device=device) for heads in (4, 2, 2))
    factors = torch.rand(3, 2, 2, device=device) + 0.5
    out = fa3.flash_attn_func(q, k, v, None, False, None, *factors)
    assert out.dtype == torch.bfloat16
    assert_accurate(out, q, k, v, **dict(zip(("q_scale", "k_scale", "v_scale"), factors, strict=True)))


@pytest.mark.parametrize("library", [fa2, fa3])
@pytest.mark.parametrize("causal", [False, True])
def test_cache_with_rotary(device, library, causal):
    q, k, v = randn(3, 2, 3, 2, 64, device=device)
    caches, angles = randn(2, 2, 40, 2, 64, device=device), torch.rand(40, 16, device=device) * 6
    tables, expected = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}, caches.clone()
    out = library.flash_attn_with_kvcache(q, *caches, k, v, **tables, cache_seqlens=20, causal=causal)
    expected[:, :, 20:23] = torch.stack((apply_rotary_emb(k, *tables.values(), True, seqlen_offsets=20), v))
    torch.testing.assert_close(caches, expected)
    tokens = q if causal else q.view(2, 1, 6, 64)  # without a mask, all queries share the first one's angle
    turned = apply_rotary_emb(tokens, *tables.values(), True, seqlen_offsets=20).view(q.shape)
    assert_accurate(out, turned, *caches[:, :, :23], causal=causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_combine(device, dtype):
    q, k, v = randn(3, 2, 9, 3, 40, device=device)
    halves = [oracle(q, k[:, keys], v[:, keys]) for keys in (slice(4), slice(4, 4), slice(4, 9))]
    parts, part_lse = (torch.stack(column).float() for column in zip(*halves, strict=True))
    parts[1] = torch.nan  # a part without keys need not be written
    out, lse = fa3.flash_attn_combine(parts, part_lse.mT, out_dtype=dtype)
    whole, whole_lse = oracle(q, k, v)
    torch.testing.assert_close(out, whole.to(dtype))
    torch.testing.assert_close(lse, whole_lse.mT.float())


def test_what_is_not_built_is_refused_by_name():
    with pytest.raises(AttributeError, match=r"flash_attn\.modules is not offered"):
        _ = fa2.modules


def test_errors_use_the_callers_names():
    q, starts = randn(1, 4, 2, 64), ints([0, 4])
    calls = {
        "softmax_scale": lambda: fa2.flash_attn_func(q, q, q, softmax_scale=torch.inf),
        "window_size": lambda: fa3.flash_attn_func(q, q, q, window_size=3),
        "qkv": lambda: fa2.flash_attn_qkvpacked_func(q),
        "num_heads_q": lambda: fa3.flash_attn_qkvpacked_func(q, num_heads_q=1),
        "cu_seqlens_k": lambda: fa2.flash_attn_varlen_func(q[0], q[0], q[0], starts, starts.long(), 4, 4),
        "cache_seqlens": lambda: fa2.flash_attn_with_kvcache(q, q, q, q, q, cache_seqlens=1),
        "v_cache": lambda: fa3.flash_attn_with_kvcache(q, q, q.half()),
        "v": lambda: fa3.flash_attn_with_kvcache(q, q, q, q),
        "block_table": lambda: fa2.flash_attn_with_kvcache(q, q, q, block_table=starts),
        "lse_partial": lambda: fa3.flash_attn_combine(q[None].float(), q.float()),
    }
    for name, call in calls.items():
        with pytest.raises(RuntimeError, match=f"^{name} "):
            call()


def test_padding_round_trip():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    packed, indices, starts, longest, used = unpad_input(x, mask, unused)
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == ([1, 2, 3, 4], [0, 3, 4], 3, [2, 1])
    assert torch.equal(pad_input(packed, indices, 2, 4), x * (mask + unused)[..., None])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_is_a_complex_product(interleaved):
    x, angles, offsets = torch.randn(2, 5, 3, 12), torch.rand(9, 4) * 6, ints([0, 4])
    turned = apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, seqlen_offsets=offsets)

    def numbers(y):
        return torch.complex(y[..., 0:8:2], y[..., 1:8:2]) if interleaved else torch.complex(y[..., :4], y[..., 4:8])

    torch.testing.assert_close(
        numbers(turned), numbers(x) * (1j * torch.stack((angles[:5], angles[4:]))[:, :, None]).exp()
    )
    assert torch.equal(turned[..., 8:], x[..., 8:])
    packed = x.flatten(0, 1)
    apply_rotary_emb(packed, angles.cos(), angles.sin(), interleaved, True, offsets, ints([0, 5, 10]))
    assert torch.equal(x, turned)


@pytest.mark.parametrize("function", [fa3.flash_attn_func, fa3.flash_attn_with_kvcache])
def test_descales_mean_nothing_for_16_bits(function):
    q, k, v = torch.randn(3, 2, 9, 2, 16).half()
    assert_accurate(function(q, k, v, **dict.fromkeys(DESCALES.split(), torch.full((2, 2), 3.0))), q, k, v)


def test_a_cache_sized_for_a_larger_batch(device):
    q, new_k, new_v = (randn(2, 1, 1, 64, device=device) for _ in range(3))
    k, v = (randn(5, 8, 1, 64, device=device) for _ in range(2))
    wanted_k, wanted_v = k.clone(), v.clone()
    wanted_k[:2, 3:4], wanted_v[:2, 3:4] = new_k, new_v
    out = fa2.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=3)
    assert torch.equal(k, wanted_k) and torch.equal(v, wanted_v)
    assert_accurate(out, q, wanted_k[:2, :4], wanted_v[:2, :4])


def test_rotary_leaves_tokens_beyond_its_tables():
    x, cos, sin = torch.randn(1, 5, 2, 8, requires_grad=True), -torch.ones(4, 4), torch.zeros(4, 4)
    signs = torch.tensor([-1.0, -1, -1, 1, 1]).view(1, 5, 1, 1).expand_as(x)
    turned = apply_rotary_emb(x, cos, sin, seqlen_offsets=ints([1]))
    assert torch.equal(turned, x * signs)
    assert torch.equal(torch.autograd.grad(turned.sum(), x)[0], signs)
    assert torch.equal(apply_rotary_emb(x[0], cos[:3], sin[:3], cu_seqlens=ints([0, 5])), turned[0])


def test_a_tensor_of_several_numbers_is_no_integer():
    x = torch.zeros(1, 4, 1, 32, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"window_size.*one integer"):
        fa2.flash_attn_func(x, x, x, window_size=(torch.tensor([1, 2]), 0))

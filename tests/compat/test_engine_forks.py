"""The drop-ins for vLLM's and SGLang's forks of FlashAttention-3, called as those engines call them."""

import pytest
import torch
from attention_oracle import E4M3, assert_accurate, assert_accurate_lse, prefix_sums, randn
from attention_problems import engine_step

from tilewright.compat import _vllm_flash_attn, sgl_fa3

BF16 = torch.bfloat16
MODEL = {"heads": 4, "kv_heads": 2, "size": 64, "page": 16, "dtype": BF16}


def through_vllm(q, k, v, step, sinks=None, **options):
    sequences = {"cu_seqlens_q": step["q_starts"], "seqused_k": step["k_lengths"], "block_table": step["page_table"]}
    unused = {"dynamic_causal": None, "mask_mod": None, "fa_version": 3, "max_seqlen_k": 999}
    return _vllm_flash_attn.flash_attn_varlen_func(
        q=q, k=k, v=v, max_seqlen_q=len(q), causal=True, s_aux=sinks, **sequences, **unused, **options
    )


def through_sglang(q, k, v, step, **options):
    sequences = {"cu_seqlens_q": step["q_starts"], "cache_seqlens": step["k_lengths"], "page_table": step["page_table"]}
    unused = {"cu_seqlens_k_new": prefix_sums(step["k_lengths"].tolist(), q.device), "attention_chunk": None, "ver": 3}
    return sgl_fa3.flash_attn_with_kvcache(q, k, v, max_seqlen_q=len(q), causal=True, **sequences, **unused, **options)


for_each_engine = pytest.mark.parametrize("attend", [through_vllm, through_sglang])


@for_each_engine
@pytest.mark.parametrize("kv_dtype", [BF16, E4M3], ids=str)
def test_a_step_with_a_window_and_sinks(device, attend, kv_dtype):
    """Both engines pass descales with any cache, and mean them only for FP8."""
    (q, k, v), step, whole = engine_step([1, 40, 0], [300, 70, 0], device, kv_dtype=kv_dtype, **MODEL)
    sinks, out, half = randn(4, device=device), torch.empty_like(q), torch.tensor(0.5, device=device).expand(3, 2)
    options = {"window_size": [99, 0], "softcap": 0, "k_descale": half, "v_descale": half, "return_softmax_lse": True}
    result, lse, *_ = attend(q, k, v, step, sinks=sinks, out=out, **options)
    assert result is out
    meant = step | {"page_table": whole, "window": (99, 0), "sink": sinks}
    meant |= {"k_scale": 0.5, "v_scale": 0.5} if kv_dtype == E4M3 else {}
    assert_accurate(out, q, k, v, **meant)
    assert_accurate_lse(lse, q, k, v, **meant)


@for_each_engine
def test_one_split_gives_a_token_the_same_bits_in_any_batch(device, attend):
    (q, k, v), step, _ = engine_step([1, 40], [900, 70], device, **MODEL)
    alone = {"q_starts": step["q_starts"][:2], "k_lengths": step["k_lengths"][:1], "page_table": step["page_table"][:1]}
    (out, lse, *_), (first, first_lse, *_) = (
        attend(queries, k, v, sequences, num_splits=1, return_softmax_lse=True)
        for queries, sequences in ((q, step), (q[:1], alone))
    )
    assert torch.equal(out[:1], first) and torch.equal(lse[:, :1], first_lse)


def test_packed_prompts_with_a_value_size_of_their_own(device):
    (q, k), v = randn(2, 90, 2, 96, device=device), randn(90, 2, 64, device=device)
    starts = prefix_sums([20, 70], device)
    for out in (
        sgl_fa3.flash_attn_varlen_func(q, k, v, starts, starts, 70, 70, causal=True, softmax_scale=0.2),
        _vllm_flash_attn.flash_attn_varlen_func(q, k, v, 70, starts, 70, starts, causal=True, softmax_scale=0.2),
    ):
        assert_accurate(out, q, k, v, q_starts=starts, k_starts=starts, causal=True, scale=0.2)


@pytest.mark.parametrize(
    ("attend", "options", "name"),
    [
        (through_sglang, {"only_qv": True}, "only_qv"),
        (through_vllm, {"cp_world_size": 2}, "context parallelism"),
        (through_vllm, {"dropout_p": 0.1}, "dropout"),
        (through_vllm, {"output_scale": torch.ones(1)}, "output_scale"),
    ],
)
def test_what_we_lack_is_refused_by_name(attend, options, name):
    (q, k, v), step, _ = engine_step([1], [9], "cpu", **MODEL)
    with pytest.raises(NotImplementedError, match=name):
        attend(q, k, v, step, **options)

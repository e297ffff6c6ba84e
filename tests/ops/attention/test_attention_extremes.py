"""Inputs at the edges: huge and moving scores, long and many sequences, and tables that hold anything."""

from unittest import mock

import pytest
import torch
from attention_oracle import E4M3, assert_accurate, check_attention, ints, randn
from sampling import slow

import tilewright as tw
from tilewright._ops.attention import division
from tilewright._runtime.kernel import collecting
from tilewright.compat.flash_attn import flash_attn_varlen_func

CUDA = torch.device("cuda")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("keys", [1, 300])
def test_equal_scores_of_any_size_average_the_values(device, sign, keys):
    q, k = (torch.full((1, n, 1, 64), 133120.0, dtype=torch.bfloat16, device=device) for n in (70, keys))
    assert torch.equal(tw.attention(q, sign * k, k), q)


@pytest.mark.parametrize("dtype", [torch.float16, E4M3])
@pytest.mark.parametrize("slope", [-0.3, -0.02, 0.3])
def test_scores_that_rise_or_fall_along_the_keys(device, dtype, slope):
    q, k, v = (randn(1, n, 1, 64, dtype=torch.float32, device=device) for n in (70, 600, 600))
    q[..., 0], k[..., 0] = 8, slope * torch.arange(600, device=device)[:, None]
    check_attention(q.to(dtype), k.to(dtype), v.to(dtype))


@pytest.mark.parametrize("size", [80, slow(128)])
def test_a_rows_bits_stay_when_its_neighbours_rescale(device, size):
    q, k, v = (randn(1, n, 4, size, device=device) for n in (128, 512, 512))
    k[..., 0] = torch.linspace(8, 0, 512, device=device)[:, None]
    calm = check_attention(q, k, v)
    q[:, 1::2, :, 0] = 200  # these rows' scores soar from block to block
    assert torch.equal(check_attention(q, k, v)[:, ::2], calm[:, ::2])


def test_a_masked_key_has_no_weight_however_large_its_value(device):
    q, k, v = randn(3, 1, 400, 1, 64, device=device)
    expected = tw.attention(q, k, v, window=(150, 0))
    v[:, 0] = 3e38
    assert torch.equal(tw.attention(q, k, v, window=(150, 0))[:, 151:], expected[:, 151:])


@pytest.mark.parametrize(
    ("queries", "heads", "size"),
    [(1, 20, 64), (1, 6, 40), (2, 7, 256), (100, 1, 64), slow(100, 1, 512)],
)
def test_few_tiles_share_their_keys_and_repeat_their_bits(device, queries, heads, size):
    q, (k, v) = randn(1, queries, heads, size, device=device), randn(2, 1, 1500, 1, size, device=device)
    assert torch.equal(check_attention(q, k, v), tw.attention(q, k, v))


def test_a_few_long_causal_tiles_are_cut_into_more_shares_than_there_are_blocks():
    q, (k, v) = randn(1, 384, 1, 32), randn(2, 1, 600, 1, 32)
    with tw.simulate(sms=4), mock.patch.object(division, "_shares", return_value=9):
        assert torch.equal(check_attention(q, k, v, causal=True), tw.attention(q, k, v, causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "heads"), [(16384, 1), (8100, 2), (8192, 1), (4096, 4)])
def test_few_long_causal_heads(length, heads):
    q, k, v = randn(3, 1, length, heads, 128, device=CUDA)
    assert torch.equal(check_attention(q, k, v, causal=True), tw.attention(q, k, v, causal=True))


@pytest.mark.parametrize(("queries", "size", "sms"), [(2, 32, 1), (70, 32, 1), slow(2, 144, 2)])
def test_float8_sums_are_promoted_under_a_moving_maximum(queries, size, sms):
    q, (k, v) = randn(1, queries, 1, size, dtype=torch.float32), randn(2, 1, 4300, 1, size, dtype=torch.float32)
    q[..., 0], k[..., 0] = 2, torch.linspace(16, 0, 4300)[:, None]
    with tw.simulate(sms=sms):
        check_attention(q.to(E4M3), k.to(E4M3), v.to(E4M3), precise_sums=True)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("keys", "precise_sums"), [(16384, True), (131072, False)])
def test_long_float8_sums_do_not_drift(size, keys, precise_sums):
    q, k = randn(1, 132 * 128, 1, size, dtype=E4M3, device=CUDA), randn(1, keys, 1, size, dtype=E4M3, device=CUDA)
    v = (1 + torch.rand(k.shape, device=CUDA)).to(E4M3)
    assert_accurate(tw.attention(q, k, v, precise_sums=precise_sums)[:, ::200], q[:, ::200], k, v)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, E4M3])
def test_scores_that_spread_widely(device, dtype):
    q, (k, v) = (
        randn(1, 70, 1, 64, dtype=torch.float32, device=device),
        randn(2, 1, 1500, 1, 64, dtype=dtype, device=device),
    )
    check_attention((q * torch.logspace(0, 1.5, 70, device=device)[:, None, None]).to(dtype), k, v)


def test_a_float8_output_whose_rows_end_within_a_vector(device):
    check_attention(*randn(3, 1, 70, 1, 40, dtype=E4M3, device=device), out_dtype=E4M3)


def test_split_float8_tiles_of_wide_heads_and_many_rows(device):
    check_attention(
        randn(1, 5, 8, 192, dtype=E4M3, device=device), *randn(2, 1, 900, 1, 192, dtype=E4M3, device=device)
    )


@pytest.mark.parametrize("dtype", [torch.float16, E4M3])
def test_scores_that_are_all_negative(device, dtype):
    q, k, v = (randn(1, n, 1, 64, dtype=torch.float32, device=device) for n in (70, 600, 600))
    q[..., 0], k[..., 0] = 8, torch.linspace(-14, -40, 600, device=device)[:, None]
    check_attention(q.to(dtype), k.to(dtype), v.to(dtype))


def test_an_output_may_be_the_queries(device):
    q, k, v = randn(3, 1, 70, 2, 64, device=device)
    before = q.clone()
    assert_accurate(tw.attention(q, k, v, out=q), before, k, v)


def test_empty_sequences_around_one_token(device):
    q, (k, v) = randn(1, 4, 64, device=device), randn(2, 1, 2, 64, device=device)
    starts = ints([0, 0, 0, 0, 1], device)
    out = flash_attn_varlen_func(q, k, v, starts, starts, torch.tensor(1), torch.tensor(1))
    assert torch.equal(out, v.repeat_interleave(2, 1))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["packed", "cache", "paged"])
def test_tables_may_hold_anything(device, layout, seed):
    """NaN lies around the operands, so a finite result has read nothing else. The simulator also checks each access."""
    torch.manual_seed(seed)

    def anything(*shape):
        choices = ints([-(2**31), -5, 0, 1, 2, 3, 40, 64, 100, 150, 2**31 - 1])
        return choices[torch.randint(len(choices), shape)].to(device)

    def fenced(*shape):
        memory = torch.full((3, *shape), torch.nan, dtype=torch.bfloat16, device=device)
        return memory[1].copy_(randn(*shape))

    if layout == "packed":
        q, k, options = fenced(150, 2, 64), fenced(150, 1, 64), {"q_starts": anything(4), "k_starts": anything(4)}
    else:
        q, k, options = fenced(3, 2, 2, 64), fenced(4, 64, 1, 64), {"cache_rows": anything(3)}
        options |= {"page_table": anything(3, 2)} if layout == "paged" else {"k_padding": anything(3)}
    memory = torch.zeros(3, *q.shape, dtype=q.dtype, device=device)
    tw.attention(q, k, k, causal=True, q_lengths=anything(3), k_lengths=anything(3), out=memory[1], **options)
    assert memory[1].isfinite().all()
    assert not memory[::2].any()


def test_new_lengths_choose_among_few_kernels():
    with collecting() as kernels:
        for length in range(1000, 9000, 37):
            x = torch.empty(2, length, 8, 128, dtype=torch.bfloat16, device="meta")
            tw.attention(x, x, x)
    assert len(set(kernels)) <= 4


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "is_packed"), [(80000, 1, False), (80000, 1, True), (1, 70000, False)])
def test_very_many_sequences_or_heads(batch, heads, is_packed):
    q, k, v = torch.randn(3, batch, 16, heads, 64, dtype=torch.bfloat16, device=CUDA)
    if is_packed:
        starts = 16 * torch.arange(batch + 1, dtype=torch.int32, device=CUDA)
        out = tw.attention(*(x.flatten(0, 1) for x in (q, k, v)), q_starts=starts, k_starts=starts).view_as(q)
    else:
        out = tw.attention(q, k, v)
    assert_accurate(*(x.transpose(0, 1).reshape(1, 16, -1, 64) for x in (out, q, k, v)))


@pytest.mark.gpu
@pytest.mark.parametrize("has_lengths", [False, True])
def test_more_than_two_billion_elements(has_lengths):
    x = torch.randn(4100, 128, 64, 64, dtype=torch.bfloat16, device=CUDA)
    out = tw.attention(x, x, x, scale=0.02, k_lengths=ints([128] * 4100, CUDA) if has_lengths else None)
    assert x.numel() > 2**31
    assert_accurate(out[-2:], x[-2:], x[-2:], x[-2:], scale=0.02)


@pytest.mark.parametrize("queries", [1, 100])
def test_an_infinite_sink_takes_all_the_weight(device, queries):
    q, (k, v) = randn(1, queries, 2, 64, device=device), randn(2, 1, 700, 1, 64, device=device)
    options = {"sink": torch.tensor([torch.inf, -torch.inf], device=device), "return_lse": True}
    for out, lse in tw.attention(q, k, v, **options), attention_in_pytorch(q, k, v, **options):
        assert not out[:, :, 0].any() and (lse[:, 0] == torch.inf).all()
        assert_accurate(out[:, :, 1:], q[:, :, 1:], k, v)


@pytest.mark.parametrize(
    "bound", [{"softcap": torch.finfo(torch.float32).max}, {"window": (2**70, 2**70)}, {"chunk": 2**70}], ids=str
)
def test_a_huge_bound_changes_nothing(device, bound):
    q, (k, v) = randn(1, 5, 1, 64, device=device), randn(2, 1, 40, 1, 64, device=device)
    for out, _ in (attend(q, k, v, return_lse=True, **bound) for attend in (tw.attention, attention_in_pytorch)):
        assert_accurate(out, q, k, v)


def test_a_tiny_soft_cap_averages_the_values(device):
    q, (k, v) = randn(1, 5, 1, 64, device=device), randn(2, 1, 40, 1, 64, device=device)
    q[:, 0] = 0
    assert_accurate(tw.attention(q, k, v, softcap=1e-40), 0 * q, k, v)


def attention_in_pytorch(q, k, v, **options):
    options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    with tw.simulate(target="sm_80"):  # which has no kernels
        results = tw.attention(q.cpu(), k.cpu(), v.cpu(), **options)
    return [x.to(q.device) for x in results]

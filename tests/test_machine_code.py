"""The library's kernels compile for Hopper with no spill and no serialised `wgmma`. This needs no GPU.

Calls on meta tensors choose the configurations, so these are the kernels that users get.
"""

import dataclasses
import re
from functools import cache, partial
from itertools import product

import pytest
import torch
from programs import ROOT
from torch.nn.attention.flex_attention import BlockMask

import tilewright as tw
import tilewright.language as T
from tilewright._ops import warmup
from tilewright._ops.attention_int8 import Int8Attention
from tilewright._runtime.kernel import collecting
from tilewright.compat import deep_gemm, flash_attn_interface

pytestmark = pytest.mark.nvrtc

IN_CI, SHARDS = 52, 4
BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
empty = partial(torch.empty, device="meta", dtype=BF16)
ints = partial(empty, dtype=torch.int32)


def products():
    sizes = (256, 7168), (2112, 7168), (4096, 512), (7168, 2048), (32768, 4096)
    for m, (n, k) in product((1, 64, 128, 512, 1536, 4096), sizes):
        for layout in "nt", "nn", "tn", "tt":
            warmup.matmul(m, n, k, layout)
        warmup.matmul(m, n, k, dtype=FP16)
        for fp32_out, add in (True, False), (True, True), (False, True):
            warmup.matmul(m, n, k, fp32_out=fp32_out, add=add)
        for bias in empty(n, dtype=FP32), empty(m, 1):
            tw.matmul(empty(m, k), empty(n, k).T, add=bias)
    for rows, (n, k) in product((16, 128, 1024, 8192), sizes[1:4]):
        for layout in "nt", "nn":
            warmup.grouped_matmul(8, 8 * rows, n, k, layout)
        warmup.masked_matmul(8, 8192, rows, n, k)
        for accumulates in False, True:
            warmup.k_grouped_matmul(8, n, k, 8 * rows, fp32_out=accumulates, add=accumulates)
        operands = empty(8 * rows, k), empty(8, n, k), empty(8 * rows, n)
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(*operands, ints(8 * rows))
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(*operands, ints(8), use_psum_layout=True)
    sums = empty(2, 4096, 4096, dtype=FP32)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(empty(8192, 4096), empty(8192, 4096), sums, [4096] * 2, ints(2), sums)


def fp8_products():
    sizes = (576, 7168), (2112, 7168), (7168, 2048)
    for m, (n, k), b_scales in product((1, 128, 4096), sizes, ("block", "column", "channel")):
        for fp32_out, add in (False, False), (True, True), (False, True):
            warmup.matmul(m, n, k, dtype=E4M3, fp32_out=fp32_out, add=add, b_scales=b_scales)
        warmup.grouped_matmul(8, 8 * m, n, k, dtype=E4M3, b_scales=b_scales)
        warmup.masked_matmul(8, 4096, m, n, k, dtype=E4M3, b_scales=b_scales)
    for m, dtype in product((32, 4096), (BF16, E4M3)):
        warmup.matmul(m, 1024, 4096, dtype=dtype, batch=8)
    a, b = tw.quantize(empty(8192, 2048)), tw.quantize(empty(8, 7168, 2048), block=(128, 128))
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, empty(8192, 7168), ints(8192))
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, empty(8192, 7168), ints(8), use_psum_layout=True)
    deep_gemm.einsum("bmk,bnk->mn", empty(4096, 256, 256), empty(4096, 256, 256), empty(256, 256))
    deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(a[1])
    warmup.quantize(128, 1, power_of_two=True, dtype=FP32)


def gated_layers():
    """A wide tile has a main loop for each width, and takes seconds to compile. So options are tried on narrow ones."""
    for tokens in 1, 64, 256, 8192:
        warmup.moe(tokens, dtype=E4M3)
        warmup.moe(tokens, train=tokens > 256)
    warmup.moe(4096, experts=8, topk=2, f=14336, train=True)
    warmup.moe(16, experts=32, gpt_oss=True, train=True)
    warmup.moe(16, experts=2048, dtype=FP16, gelu_tanh=True)
    warmup.gated_linear(1, dtype=E4M3)


def attentions():
    sizes = [(size, size) for size in (16, 32, 40, 64, 80, 96, 128, 160, 192, 256, 384, 512)] + [(192, 128)]
    for (size, value_size), queries in product(sizes, (1, 4096)):

        def attend(keys=4096, rows=4, dtype=BF16, pitch=0, shape=(queries, size, value_size), **options):
            k, v = (empty(rows, keys, 4, width + pitch, dtype=dtype)[..., :width] for width in shape[1:])
            tw.attention(empty(4, shape[0], 16, shape[1], dtype=dtype), k, v, **options)

        for keys, causal in (4096, False), (4096, True), (77, False), (64, False):
            attend(keys, causal=causal)
            attend(keys, causal=causal, shape=(min(queries, 200), size, value_size))
        attend(dtype=E4M3, k_lengths=ints(4))
        attend(dtype=FP16)
        attend(shape=(min(queries * 8, 64), size, value_size))
        for out_dtype in BF16, E4M3:
            attend(dtype=E4M3, out_dtype=out_dtype)
        attend(softcap=30.0)
        attend(mask=empty(queries, 4096, dtype=torch.bool))
        attend(pitch=1, k_lengths=ints(4))
        for page, dtype in product((1, 16, 256), (BF16, E4M3)):
            attend(page, 4096, dtype, page_table=ints(4, 4096 // page), k_lengths=ints(4))
        attend(dtype=E4M3, precise_sums=True)
        attend(16, 4096, E4M3, page_table=ints(4, 4096), k_lengths=ints(4))
        attend(alibi_slopes=empty(16, dtype=FP32), k_scale=empty(4, dtype=FP32))
        cache = (empty(4096, 16, 4, width, dtype=E4M3) for width in (size, value_size))
        tw.attention(empty(4, queries, 16, size), *cache, page_table=ints(4, 256), k_lengths=ints(4))
    for size, queries, page, softcap in product((80, 96, 128), (1, 8), (1, 16, 4096), (None, 30.0)):
        q, kv = empty(64, queries, 16, size), empty(4096, page, 4, size)  # enough sequences to share multiprocessors
        options = {"page_table": ints(64, 4096 // page)} if page < 4096 else {"cache_rows": ints(64)} if softcap else {}
        tw.attention(q, *[kv if options else kv[:64]] * 2, k_lengths=ints(64), softcap=softcap, **options)
    for dtype, table in product((BF16, FP16, E4M3), (None, empty(99, 32, dtype=FP32))):
        new, kv = empty(4, 1, 4, 128, dtype=dtype), empty(4, 99, 4, 128, dtype=dtype)
        tw.attention(new, kv, kv, new_k=new, new_v=new, k_lengths=ints(4), rotary_cos=table, rotary_sin=table)
    flash_attn_interface.flash_attn_combine(empty(3, 2, 9, 4, 64, dtype=FP32), empty(3, 2, 9, 4, dtype=FP32))
    changes = {}, {"softcap": 30.0}, {"alibi_slopes": empty(4, dtype=FP32)}
    int8_calls = [(512, (size,), change) for size, change in product((32, 64, 128, 256, 512), changes)]
    int8_calls += [(length, (2, 32), {"interleaved": True, "scale": 0.125}) for length in (128, 384, 512)]
    for length, columns, change in int8_calls:
        x = empty(2, length, 4, *columns, dtype=torch.int8)
        Int8Attention(x, x, x, x, weight_scale=127.0, out_scale=0.01, **({"scale": 0.01} | change))
    for queries, heads, size in product((1, 4, 16, 32, 64, 4096), (8, 16, 32, 64, 128), (512, 576)):
        warmup.sparse_attention(queries, heads, size)


def backward_passes():
    warmup.attention(d=128, train=True)
    warmup.attention(d=128, h_kv=1, b=1, causal=True, varlen=True, sink=True, train=True)
    warmup.attention(d=64, dtype=FP16, dropout=True, train=True)
    warmup.attention(d=64, train=True)
    warmup.attention(d=256, train=True)
    warmup.sparse_attention(train=True)

    def causal(sequence, head, query, key):
        return key <= query

    q, lists = empty(1, 3072, 4, 128, requires_grad=True), (ints(1, 1, 32), ints(1, 1, 32, 32))
    mask = BlockMask((3072, 3072), *lists, *[None] * 6, (96, 96), causal)
    warmup._differentiate(tw.attention(q, q, q, block_mask=mask), q)
    tw.attention(*[q.detach()] * 3, mask_mod=causal)


def indexers():
    for queries, heads, page in product((1, 2, 4, 4096), (32, 64), (0, 64)):
        warmup.index_scores(queries, heads, page=page)
    warmup.index_scores(4, 64, page=32, dtype=BF16)
    for rows in 1, 200, 4096:
        warmup.top_indices(rows)


def latent_attentions():
    for size, (dtype, kv_dtype) in product((512, 576), [(BF16, BF16), (FP16, FP16), (BF16, E4M3), (E4M3, E4M3)]):
        for page in 16, 64:
            warmup.latent_attention(d=size, page=page, dtype=dtype, kv_dtype=kv_dtype)
    for token_bytes, extra in product((656, 584, 528), (False, True)):
        warmup.packed_sparse_attention(token_bytes, extra)
    for dtype in BF16, FP16:
        q, v = (empty(2, 999, 4, size, dtype=dtype) for size in (64, 256))
        flash_attn_interface.flash_attn_func(q, q, v, qv=v)


def settings(value, name=""):
    """A configuration, flattened to its named values."""
    if dataclasses.is_dataclass(value):
        fields = vars(value).items()
    elif isinstance(value, tuple):
        fields = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        return [f"{name}={value}"]
    return [setting for field, part in fields for setting in settings(part, f"{name}.{field}")]


KERNEL_NAMES = r"(?m)^def ([a-z]\w*)\([^()]*\) -> T\.Program:"


def recipe(kernel):
    return kernel._recipe[0], kernel._recipe[1:]


def features(kernel):
    function, arguments = recipe(kernel)
    return {function.__name__, *settings(arguments, function.__name__)}


def covering(wanted):
    """Few of the keys, whose sets together hold all that any of them does."""
    missing = set().union(*wanted.values())
    while missing:
        yield (best := max(wanted, key=lambda key: len(wanted[key] & missing)))
        missing -= wanted[best]


@cache
def all_kernels():
    with collecting() as found:
        products()
        fp8_products()
        gated_layers()
        attentions()
        backward_passes()
        indexers()
        latent_attentions()
    return list(dict.fromkeys(found))


@cache
def kernels_in_ci():
    """One of each kind, and then those that cover the most values of the settings."""
    kinds = covering({kernel: {recipe(kernel)[0]} for kernel in all_kernels()})
    values = covering({kernel: features(kernel) for kernel in all_kernels()})
    return list(dict.fromkeys([*kinds, *values]))[:IN_CI]


def faults(kernel):
    """Attention may spill a few words on heads beyond 128, and with three consumers and tables of sequences.

    Without that, it would need smaller blocks of keys. The backward kernel's producer spills where it has 24 registers.
    """
    resources, spilled = kernel.get_resources(), kernel.get_resources()["spilled_bytes"]
    is_wide = re.search(r"head_dim_v=(160|192|256), consumers", repr(kernel))
    is_tight = re.search(r"consumers=3.*pack_gqa=False.*tables='all'", repr(kernel))
    is_backward = repr(kernel).startswith("backward_kernel(") and recipe(kernel)[1][0].registers.consumer == 240
    is_excused = spilled <= (256 if is_backward else 40 if is_wide else 8 if is_tight else 0)
    return resources["slowdowns"] + [f"spills {spilled} bytes"] * (spilled > 0 and not is_excused)


def assert_clean(chosen):
    if report := [f"{fault}: {kernel}" for kernel in chosen for fault in faults(kernel)]:
        pytest.fail("\n".join(report), pytrace=False)


def test_the_set_covers_every_kernel():
    sources = "".join(path.read_text() for path in (ROOT / "src/tilewright").glob("_kernels/**/*.py"))
    chosen = kernels_in_ci()
    assert {recipe(x)[0].__name__ for x in chosen} == set(re.findall(KERNEL_NAMES, sources))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_covering_set(shard):
    assert_clean(kernels_in_ci()[shard::SHARDS])


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_rest(shard):
    assert_clean([x for x in all_kernels() if x not in kernels_in_ci()][shard::SHARDS])


def test_a_spill_is_noticed():
    @T.prim_func
    def hoard(x: T.Tensor((1024, 128)), turns: T.int32):
        with T.Kernel(1, threads=1024):
            held = T.alloc_fragment((1024, 128), "float32")
            T.copy(x, held)
            for _ in range(turns):
                for i, j in T.Parallel(1024, 128):
                    held[i, j] *= held[i, j]
            T.copy(held, x)

    assert "spills" in faults(tw.compile(hoard))[0]


def test_a_wait_that_ptxas_adds_is_noticed():
    @T.prim_func
    def impatient(x: T.Tensor((64, 64), "float16"), turns: T.int32):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, tile)
            for _ in range(turns):
                T.wgmma_gemm(tile, tile, sums)
                T.copy(sums, x)
            T.wait_wgmma(0)

    assert "(C75" in "".join(faults(tw.compile(impatient)))

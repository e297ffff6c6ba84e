"""One small call of each public function and drop-in, for the tests of how they behave inside PyTorch.

Each entry is a function of tensors, and a function that makes its arguments from a device and a length.
"""

import moe_problems
import torch

import tilewright as tw
from tilewright.compat import deep_gemm, flash_attn, flash_attn_interface, flash_mla, mindiesd


def halves(device, *shapes):
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


def integers(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def dense(device, m):
    return halves(device, (m, 64), (64, 32), (m, 32))


def by_rows(device, m):
    return *halves(device, (m, 64), (3, 64, 32)), integers(device, 5, 5, m - 2)


def by_depth(device, k):
    return *halves(device, (32, k), (k, 16)), integers(device, 5, 5, k - 2)


def by_counts(device, m):
    return *halves(device, (2, m, 64), (2, 64, 64), (2, m, 64)), integers(device, m - 3, 2)


def by_labels(device, m):
    return *halves(device, (m, 64), (2, 64, 64), (m, 64)), integers(device, *[1] * m)


def by_sizes(device, m):
    return *halves(device, (256, m), (256, 16)), torch.randn(2, m, 16, device=device), integers(device, 128, 128)


def in_fp8(device, m):
    a, b, d = halves(device, (m, 256), (32, 256), (m, 32))
    a_scale, b_scale = torch.rand(m, 2, device=device), torch.rand(1, 2, device=device)
    return a.to(torch.float8_e4m3fn), a_scale, b.to(torch.float8_e4m3fn), b_scale, d


def fp8_product(a, a_scale, b, b_scale, c):
    return tw.matmul(a, b.T, a_scale=a_scale, b_scale=b_scale.T, add=c)


def routed(device, tokens):
    return list(moe_problems.layer(device, tokens, 3, 2, 32, 16).values())


def routed_in_fp8(device, tokens):
    tensors = moe_problems.in_fp8(moe_problems.layer(device, tokens, 3, 2, 32, 128))
    return [tensors[name] for name in ("x", "gate_up", "down", "ids", "weights", "gate_up_scale", "down_scale")]


def gated(device, tokens):
    return halves(device, (tokens, 32), (112, 32), (112,), (tokens, 56))


def heads(device, length):
    return halves(device, (2, length, 4, 64), (2, length, 2, 64), (2, length, 2, 64))


def heads_and_out(device, length):
    return *heads(device, length), *halves(device, (2, length, 4, 64))


def stacked(device, length):
    return halves(device, (1, length, 3, 2, 64))


def packed(device, total):
    return *(x[0].clone() for x in heads(device, total)), integers(device, 0, 7, total)


def cached(device, room):
    new = halves(device, (2, 1, 4, 64), (2, 1, 2, 64), (2, 1, 2, 64))
    return *new, *heads(device, room)[1:], integers(device, 3, room - 1)


def parts(device, length):
    return torch.randn(3, 2, length, 4, 64, device=device), torch.randn(3, 2, length, 4, device=device)


def sparse(device, rows):
    indices = torch.randint(-1, rows, (rows // 8, 1, 64), dtype=torch.int32, device=device)
    return *halves(device, (rows // 8, 16, 576), (rows, 1, 576)), indices


def sparse_and_out(device, rows):
    return *sparse(device, rows), *halves(device, (rows // 8, 16, 512))


def indexed(device, keys):
    q, k = (x.to(torch.float8_e4m3fn) for x in halves(device, (keys // 8, 32, 64), (keys, 64)))
    ends = torch.randint(keys, (keys // 8,), dtype=torch.int32, device=device)
    return q, k, torch.rand(keys, device=device), torch.randn(keys // 8, 32, device=device), ends // 2, ends


def scored(device, width):
    return torch.randn(3, width, device=device), torch.randint(width, (3,), dtype=torch.int32, device=device)


def scores_of(q, k, scales, weights, starts, ends):
    return tw.index_scores(q, k, weights, k_scale=scales, starts=starts, ends=ends, clean=True)


def latent(device, page):
    table = torch.randint(3, (2, 2), dtype=torch.int32, device=device)
    return *halves(device, (2, 2, 4, 576), (3, page, 1, 576)), table, integers(device, 2 * page - 1, 5)


def rows_to_store(device, page):
    cache = torch.zeros(2, page, 1, 656, dtype=torch.uint8, device=device)
    return *halves(device, (2 * page, 576)), cache, torch.randperm(2 * page, device=device)


def packed_cache(device, page):
    q, _, indices = sparse(device, page)
    return q, torch.randint(40, 63, (2, page, 1, 656), dtype=torch.uint8, device=device), indices  # finite in any field


def decoding(q, cache, table, lengths):
    return flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *flash_mla.get_mla_metadata(), causal=True)


def sparse_decoding(q, cache, indices):
    return flash_mla.flash_mla_with_kvcache(q[:, None], cache, None, None, 512, None, indices=indices)


def appending(q, new_k, new_v, k, v, lengths):
    return tw.attention(q, k, v, new_k=new_k, new_v=new_v, k_lengths=lengths, return_lse=True)


def on_cache(library):
    return lambda q, new_k, new_v, k, v, n: library.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=n)


def on_packed(library):
    return lambda q, k, v, starts: library.flash_attn_varlen_func(q, k, v, starts, starts, len(q), len(k), causal=True)


CALLS = {
    "matmul": (lambda a, b, c: tw.matmul(a, b, add=c, out_dtype=torch.float32), dense),
    "matmul in place": (lambda a, b, c: tw.matmul(a, b, add=c, out=c), dense),
    "matmul on stacks": (lambda a, b, c, _: tw.matmul(a, b, add=c), by_counts),
    "matmul in FP8": (fp8_product, in_fp8),
    "quantize": (lambda x: tw.quantize(x), lambda device, m: halves(device, (m, 256))),
    "grouped_matmul": (lambda a, b, ends: tw.grouped_matmul(a, b, ends), by_rows),
    "grouped_matmul along k": (lambda a, b, ends: tw.grouped_matmul(a, b, ends), by_depth),
    "masked_matmul": (lambda a, b, out, n: tw.masked_matmul(a, b, n, expected_rows=a.shape[1], out=out), by_counts),
    "moe": (lambda *tensors: tw.moe(*tensors, activation="gelu", limit=2.0), routed),
    "moe in FP8": (lambda *x: tw.moe(*x[:5], gate_up_scale=x[5], down_scale=x[6]), routed_in_fp8),
    "gated_linear": (lambda x, gate_up, bias, _: tw.gated_linear(x, gate_up, bias=bias), gated),
    "gated_linear into out": (lambda x, gate_up, _, out: tw.gated_linear(x, gate_up, out=out), gated),
    "attention": (lambda q, k, v: tw.attention(q, k, v, causal=True, window=(9, None), return_lse=True), heads),
    "attention into out": (lambda q, k, v, out: tw.attention(q, k, v, scale=0.2, out=out), heads_and_out),
    "attention by length": (lambda q, k, v: tw.attention(q, k, v, window=(len(q[0]) // 2, 3), chunk=len(k[0])), heads),
    "attention appending": (appending, cached),
    "sparse_attention": (lambda q, kv, indices: tw.sparse_attention(q, kv, indices, scale=0.05), sparse),
    "flash_mla": (lambda q, kv, rows, out: flash_mla.flash_mla_sparse_fwd(q, kv, rows, 0.05, out=out), sparse_and_out),
    "index_scores": (scores_of, indexed),
    "top_indices": (lambda scores, ends: tw.top_indices(scores, 7, ends=ends), scored),
    "deep_gemm logits": (lambda q, k, scales, *rest: deep_gemm.fp8_mqa_logits(q, (k, scales), *rest), indexed),
    "latent_attention": (lambda q, kv, table, n: tw.latent_attention(q, kv, page_table=table, k_lengths=n), latent),
    "sparse_attention packed": (lambda q, kv, indices: tw.sparse_attention(q, kv, indices, scale=0.05), packed_cache),
    "store_latent": (lambda rows, cache, slots: tw.store_latent(rows, cache, slots), rows_to_store),
    "flash_mla decoding": (decoding, latent),
    "flash_mla sparse decoding": (sparse_decoding, packed_cache),
    "deep_gemm dense": (lambda a, b, d: deep_gemm.bf16_gemm_nn(a, b, d, d), dense),
    "deep_gemm FP8": (lambda *tensors: deep_gemm.fp8_gemm_nt(tensors[:2], tensors[2:4], tensors[4]), in_fp8),
    "deep_gemm contiguous": (lambda *tensors: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(*tensors), by_labels),
    "deep_gemm masked": (lambda *tensors: deep_gemm.m_grouped_bf16_gemm_nt_masked(*tensors, 8), by_counts),
    "deep_gemm along k": (
        lambda a, b, d, sizes: deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, [128, 128], sizes, d),
        by_sizes,
    ),
    "flash_attn": (lambda q, k, v: flash_attn.flash_attn_func(q, k, v, causal=True, return_attn_probs=True), heads),
    "flash_attn stacked": (lambda qkv: flash_attn.flash_attn_qkvpacked_func(qkv), stacked),
    "flash_attn packed": (on_packed(flash_attn), packed),
    "flash_attn cache": (on_cache(flash_attn), cached),
    "flash_attn_3": (lambda q, k, v: flash_attn_interface.flash_attn_func(q, k, v, window_size=(4, 2)), heads),
    "flash_attn_3 qv": (lambda q, k, v, qv: flash_attn_interface.flash_attn_func(q, k, v, qv=qv), heads_and_out),
    "flash_attn_3 packed": (on_packed(flash_attn_interface), packed),
    "flash_attn_3 cache": (on_cache(flash_attn_interface), cached),
    "flash_attn_3 combine": (lambda outs, lse: flash_attn_interface.flash_attn_combine(outs, lse), parts),
    "mindiesd": (lambda q, k, v: mindiesd.attention_forward(q, k, v), heads),
    "mindiesd unfused": (lambda q, k, v: mindiesd.attention_forward(q, k, v, fused=False), heads),
}

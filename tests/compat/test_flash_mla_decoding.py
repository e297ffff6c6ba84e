"""The drop-in for FlashMLA's decoding."""

from importlib.util import find_spec

import pytest
import torch
from latent_problems import E4M3, dense, ints, sinks, sparse
from programs import python

from tilewright.compat import flash_mla


def dense_arguments(problem):
    return problem.q, problem.cache, problem.options["page_table"], problem.options["k_lengths"], 512


def test_dense_with_metadata_that_never_goes_stale(device):
    metadata, splits = flash_mla.get_mla_metadata(ints([1], device), 16, 1)
    for lengths in [100, 1], [0]:
        problem = dense(device, lengths, 2, 6, 2)
        problem.check(*flash_mla.flash_mla_with_kvcache(*dense_arguments(problem), metadata, splits, causal=True))


def test_dense_fp8_as_both_engines_call_it():
    scales = {"q_scale": torch.tensor([0.5]), "cache_scale": torch.tensor([1.5])}
    problem = dense("cpu", [70, 9], 2, dtype=E4M3, **scales)
    lengths, descales = (
        problem.options["k_lengths"],
        dict(zip(("descale_q", "descale_k"), scales.values(), strict=True)),
    )
    tables = flash_mla.get_mla_metadata_dense_fp8(lengths, 32, 1)
    problem.check(*flash_mla.flash_mla_with_kvcache_fp8(*dense_arguments(problem), *tables, causal=True, **descales))

    metadata = flash_mla.FlashMLASchedMeta()
    tables = flash_mla.get_mla_decoding_metadata(lengths, 32, 1, None, True, None, True)
    metadata.tile_scheduler_metadata, metadata.num_splits = tables
    assert [x.shape for x in tables] == [(1, 8), (3,)]
    options = {"causal": True, "is_fp8_kvcache": True, "use_legacy": True, "kv_format": None}
    problem.check(*flash_mla.flash_mla_with_kvcache(*dense_arguments(problem), metadata, **options, **descales))


def check_sparse_by_position(device):
    """A request's two queries share its lengths."""
    problem = sparse(device, 4, 70, token_bytes=584, page=61, extra=(64, 2), sink=sinks(16, device), scale=512**-0.5)
    options, lengths = problem.options, (ints([70, 3], device), ints([0, 50], device))
    options["lengths"], options["extra_lengths"] = (x.repeat_interleave(2) for x in lengths)
    q, indices, extra = (
        x.unflatten(0, (2, 2)) for x in (problem.q, problem.indices[:, 0], options["extra_indices"][:, 0])
    )
    out = q.new_empty(2, 2, 16, 512)
    returned, lse = flash_mla.flash_mla_with_kvcache(
        q, problem.kv.view(E4M3), None, None, 512, *flash_mla.get_mla_metadata(), None, False, True, indices,
        options["sink"], options["extra_kv"], extra, *lengths, out=out,
    )  # fmt: skip
    assert returned is out and lse.shape == (2, 16, 2)
    problem.check(out.flatten(0, 1), None, lse.mT.flatten(0, 1))


def test_sparse_by_position(device):
    check_sparse_by_position(device)


def test_sparse_by_position_on_plain_pytorch():
    check_sparse_by_position("cpu")


def decode(problem, queries=slice(None), **options):
    arguments = {"q": problem.q[queries, None], "k_cache": problem.kv, "indices": problem.indices[queries]}
    arguments |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "softmax_scale": 0.05}
    return flash_mla.flash_mla_with_kvcache(**arguments | options, tile_scheduler_metadata=None)


def test_sparse_batch_invariant_bits(device):
    problem = sparse(device, 2 if device.type == "cpu" else 200, 400)
    alone, in_batch = (decode(problem, queries, enable_batch_invariant=True) for queries in (slice(1), slice(None)))
    assert all(torch.equal(own, whole[:1]) for own, whole in zip(alone, in_batch, strict=True))


def test_528_bytes_are_taken_only_in_the_layout_that_we_read():
    problem = sparse("cpu", 2, 9, token_bytes=528)
    out, lse = decode(problem, kv_format="V32_NO_ROPE")
    problem.check(out[:, 0], None, lse[..., 0])
    for kv_format in None, "V41":
        with pytest.raises(NotImplementedError, match=r"V4\.?1"):
            decode(problem, kv_format=kv_format)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("head_dim_v", {"head_dim_v": 576}),
        ("num_splits", {"num_splits": torch.zeros(3)}),
        ("causal", {"causal": True}),
        ("is_fp8_kvcache", {"is_fp8_kvcache": False}),
        ("softmax_scale", {"softmax_scale": 0.0}),
        ("k_cache", {"kv_format": "V4"}),
        ("topk_length", {"topk_length": torch.zeros(2)}),
        ("descale_k", {"descale_k": torch.ones(1)}),
        ("extra_k_cache", {"extra_topk_length": ints([1, 1], "cpu")}),
        ("block_table", {"indices": None}),
        ("topk_length", {"indices": None, "topk_length": ints([1, 1], "cpu")}),
    ],
)
def test_errors_use_flashmlas_names(name, change):
    with pytest.raises(RuntimeError, match=f"^{name} "):
        decode(sparse("cpu", 2, 9), **change)


OVER_THE_REAL_LIBRARY = """
import torch
import flash_mla
from latent_problems import dense, packed

import tilewright as tw
from tilewright._ops.route import served

torch.manual_seed(0)
real = flash_mla.flash_mla_with_kvcache
tw.compat.install("flash_mla")


def compare(*arguments, **options):
    ours, theirs = (
        function(*arguments, 512, *flash_mla.get_mla_metadata(), use_legacy=True, **options)
        for function in (flash_mla.flash_mla_with_kvcache, real)
    )
    torch.testing.assert_close(ours[0], theirs[0], rtol=0.02, atol=0.01)
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=1e-4)


problem = dense("cuda", [3000, 700, 64], 2, 128)
compare(problem.q.contiguous(), problem.cache, problem.options["page_table"], problem.options["k_lengths"], causal=True)
for size, token_bytes in (576, 656), (512, 584):
    q = torch.randn(3, 2, 64, size, dtype=torch.bfloat16, device="cuda")
    cache = packed(20, 72, token_bytes, "cuda").view(torch.float8_e4m3fn)
    indices = torch.randint(-1, 20 * 72, (3, 2, 512), dtype=torch.int32, device="cuda")
    compare(q, cache, None, None, is_fp8_kvcache=True, indices=indices)
assert served == {"kernel": 3}, served
"""


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("flash_mla") is None, reason="needs `pip install --no-deps sgl-flash-mla==1.0.0`")
def test_lies_over_the_real_library():
    python("-c", OVER_THE_REAL_LIBRARY)

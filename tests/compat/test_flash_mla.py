"""The drop-in for FlashMLA."""

import math
from importlib.util import find_spec

import pytest
import torch
from programs import python
from sparse_problems import assert_same_bits, problem

from tilewright.compat import flash_mla
from tilewright.compat.flash_mla import flash_mla_interface


def call(inputs, **options):
    return flash_mla.flash_mla_sparse_fwd(
        inputs.q,
        inputs.kv,
        inputs.indices,
        sm_scale=inputs.scale,
        attn_sink=inputs.sink,
        topk_length=inputs.lengths,
        **options,
    )


def test_arguments_by_keyword_and_by_position(device):
    inputs = problem(device, dead=0.1, lengths=True, sink=True)
    results = inputs.check(call(inputs, d_v=512, use_legacy=True))
    out = torch.empty_like(results[0])
    in_order = inputs.q, inputs.kv, inputs.indices, inputs.scale, 512, inputs.sink, inputs.lengths, out
    again = flash_mla_interface.flash_mla_sparse_fwd(*in_order)
    assert again[0] is out
    assert_same_bits(again, results)


def check_base_2(inputs):
    inputs.indices[1] = -1
    out, max_logits, lse = call(inputs, return_log2_lse=True)
    inputs.check((out, max_logits * math.log(2), lse * math.log(2)))


@pytest.mark.parametrize(("queries", "heads", "topk"), [(5, 64, 64), (5, 16, 64), (2, 8, 512)])
def test_statistics_in_base_2(device, queries, heads, topk):
    check_base_2(problem(device, queries=queries, heads=heads, topk=topk, sink=True))


def test_statistics_in_base_2_on_plain_pytorch():
    check_base_2(problem("cpu", sink=True))


def test_no_statistics():
    inputs = problem("cpu")
    out, *statistics = call(inputs, return_log2_lse=False)
    assert statistics == [None, None]
    assert torch.equal(out, call(inputs)[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [("d_v", 128), ("sm_scale", 0.0), ("attn_sink", torch.zeros(3)), ("topk_length", torch.zeros(2)), ("kv", None)],
)
def test_errors_use_flashmlas_names(name, value):
    arguments = {**problem("cpu").tensors(), "sm_scale": 0.5, name: value}
    with pytest.raises(RuntimeError, match=f"^{name} must"):
        flash_mla.flash_mla_sparse_fwd(**arguments)


@pytest.mark.parametrize("module", [flash_mla, flash_mla_interface])
def test_dense_prefill_is_not_offered(module):
    with pytest.raises(AttributeError, match="flash_attn_varlen_func is not offered"):
        _ = module.flash_attn_varlen_func


OVER_THE_REAL_LIBRARY = """
import torch
import flash_mla
from flash_mla.flash_mla_interface import flash_mla_sparse_fwd

import tilewright as tw
from tilewright._ops.route import served

real_sparse, real_metadata = flash_mla_sparse_fwd, flash_mla.get_mla_metadata
tw.compat.install("flash_mla")
assert flash_mla.get_mla_metadata is real_metadata
assert flash_mla.flash_mla_interface.flash_mla_sparse_fwd is flash_mla.flash_mla_sparse_fwd

q, kv = (torch.randn(300, heads, 576, dtype=torch.bfloat16, device="cuda") / 10 for heads in (64, 1))
indices = torch.randint(-20, 320, (300, 1, 256), dtype=torch.int32, device="cuda")
for base_2 in None, True:
    ours = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.5, use_legacy=True, return_log2_lse=base_2)
    theirs = real_sparse(q, kv, indices, 0.5, use_legacy=True, return_log2_lse=base_2)
    torch.testing.assert_close(ours[0], theirs[0], rtol=0.02, atol=8e-4)
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=3e-5, atol=1e-6)
assert served == {"kernel": 2}, served

flash_mla.flash_mla_sparse_fwd(q, kv, indices, -0.5, use_legacy=True)  # we refuse this scale, and FlashMLA takes it
assert served == {"kernel": 2, "real": 1}, served
"""


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("flash_mla") is None, reason="needs `pip install --no-deps sgl-flash-mla==1.0.0`")
def test_lies_over_the_real_library():
    python("-c", OVER_THE_REAL_LIBRARY)

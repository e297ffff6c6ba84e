"""DeepGEMM's MQA logits, in each form that its callers use."""

import math

import pytest
import torch
from indexer_problems import scoring

import tilewright as tw
from tilewright._ops.indexer.call import ScoresCall
from tilewright._ops.indexer.torch_ops import scores_op
from tilewright.compat import deep_gemm
from tilewright.compat._hooks.drop_in import NotOffered


def prefill(device):
    problem = scoring(device, [[70, 200, 9, 30, 130]], 130, starts=[[0, 65, 20, 7, 129]])
    kv = problem.keys[0], problem.scales[0]
    return problem, (kv, problem.weights, problem.starts[0], problem.ends[0])


def paged(device, next_n=2):
    problem = scoring(device, [list(range(end - next_n, end)) for end in (128, 67)], 128, page_size=64)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(problem.ends, 64, 66)
    assert (schedule.shape, schedule.dtype, schedule.device) == ((67, 2), torch.int32, problem.q.device)
    return problem, (problem.cache, problem.weights, problem.ends, problem.page_table, schedule, 150)


def assert_seen_equal(found, expected):
    assert found.shape == expected.shape
    assert torch.equal(found[expected.isfinite()], expected[expected.isfinite()].to(found.dtype))


def test_keys_keep_their_columns_and_the_rest_is_cleaned(device):
    problem, arguments = prefill(device)
    found = deep_gemm.fp8_mqa_logits(problem.q[0], *arguments)
    assert found.dtype == torch.float32
    assert torch.equal(found.double(), problem.expected(130, -math.inf, relative=False))


@pytest.mark.parametrize(
    "call",
    [
        lambda q, *rest: deep_gemm.fp8_mqa_logits(q, *rest, False, 72),
        lambda q, *rest: deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, clean_logits=False, max_seqlen_k=72),
        lambda q, *rest: deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, 72),
    ],
    ids=["SGLang", "by keyword", "vLLM"],
)
def test_compressed_rows(device, call):
    problem, arguments = prefill(device)
    assert_seen_equal(call(problem.q[0], *arguments), problem.expected(72, -math.inf))


@pytest.mark.parametrize("next_n", [1, 3])
def test_paged(device, next_n):
    problem, arguments = paged(device, next_n)
    assert_seen_equal(deep_gemm.fp8_paged_mqa_logits(problem.q, *arguments), problem.expected(150, -math.inf))


def test_bfloat16_logits_without_gradients():
    problem, arguments = paged("cpu")
    problem.weights.requires_grad_()
    found = deep_gemm.fp8_fp4_paged_mqa_logits((problem.q, None), *arguments, True, torch.bfloat16)
    assert not found.requires_grad
    assert torch.equal(found, problem.expected(150, -math.inf).bfloat16())


def test_profilers_find_one_kernel_under_deep_gemm_s_name():
    (whole, by_ranges), (pages, by_table) = prefill("cpu"), paged("cpu", 1)
    with tw.simulate() as simulation:
        deep_gemm.fp8_mqa_logits(whole.q[0], *by_ranges)
        deep_gemm.fp8_paged_mqa_logits(pages.q, *by_table)
    assert simulation.launches == ["mqa_logits", "paged_mqa_logits"]


def test_the_limit_on_multiprocessors_holds():
    problem, _ = prefill("cpu")
    call = ScoresCall(problem.q[0], problem.keys[0], problem.weights, problem.ends[0])
    deep_gemm.set_num_sms(2)
    try:
        with tw.simulate():
            assert scores_op.plan(call).sms == 2
    finally:
        deep_gemm.set_num_sms(0)


def test_refusals_use_deep_gemm_s_names():
    problem, (kv, weights, starts, ends) = prefill("cpu")
    with pytest.raises(RuntimeError, match=r"^cu_seq_len_k_end must have shape \[5\]"):
        deep_gemm.fp8_mqa_logits(problem.q[0], kv, weights, starts, ends[1:])
    with pytest.raises(RuntimeError, match=r"^kv must be a pair"):
        deep_gemm.fp8_mqa_logits(problem.q[0], kv[0], weights, starts, ends)
    with pytest.raises(NotOffered, match="a scale for `q`"):
        deep_gemm.fp8_fp4_mqa_logits((problem.q[0], weights), kv, weights, starts, ends)
    problem, (cache, weights, lengths, *rest) = paged("cpu")
    with pytest.raises(RuntimeError, match=r"^context_lens must have shape \[2, 2\]"):
        deep_gemm.fp8_paged_mqa_logits(problem.q, cache, weights, lengths[:, 0], *rest)
    with pytest.raises(NotOffered, match="indices"):
        deep_gemm.fp8_paged_mqa_logits(problem.q, cache, weights, lengths, *rest, indices=lengths[:, 0])

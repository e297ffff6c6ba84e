"""The indexer's workloads of `tilewright bench`, at tiny sizes."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tilewright._tools.bench import indexer
from tilewright._tools.bench.rig import OURS, Rig
from tilewright._tools.bench.workload import Workload, WrongResult
from tilewright.compat import deep_gemm

TINY = [
    Workload("prefill", indexer.prefill, {"s_q": 5, "s_kv": 70, "h": 32}),
    Workload("paged", indexer.paged, {"b": 3, "s_q": 2, "mean_kv": 130, "h": 64}),
    Workload("topk", indexer.top_k, {"rows": 3, "s_kv": 90, "topk": 16}),
]


@pytest.mark.parametrize("workload", TINY, ids=lambda workload: workload.family)
def test_the_check_passes_our_result_and_catches_a_wrong_one(workload):
    contest = workload.build(Rig(torch.device("cpu"), frozenset()))
    contest.check()
    right = contest.calls[OURS]
    contest.calls[OURS] = lambda: right().roll(1, 0)
    with pytest.raises(WrongResult):
        contest.check()


def test_the_peers_take_part(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    fake = SimpleNamespace(top_k_per_row_prefill=lambda scores, starts, ends, out, *sizes: (out.shape, *sizes))
    monkeypatch.setitem(sys.modules, "vllm._custom_ops", fake)
    prefill, paged, topk = (workload.build(Rig(torch.device("cpu"))).calls for workload in TINY)
    assert prefill["deepgemm"]().shape == (5, 70)
    assert paged["deepgemm"]().shape == (6, 163840)
    assert topk["vllm"]() == ((3, 16), 3, 90, 1, 16)
    assert topk["torch"]().indices.shape == (3, 16)

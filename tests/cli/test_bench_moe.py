"""The benchmark's layers of experts: its check can fail, and its peers compute the same layer."""

import sys

import pytest
import torch

from tilewright._tools.bench import moe
from tilewright._tools.bench.rig import OURS, Rig
from tilewright._tools.bench.workload import WrongResult
from tilewright.compat import deep_gemm

TINY = {"tokens": 70, "experts": 3, "topk": 2, "d": 128, "f": 128}


@pytest.mark.parametrize("build", [moe.forward, moe.training, moe.in_fp8])
def test_the_check_passes_our_result_and_catches_a_wrong_one(build):
    contest = build(Rig(torch.device("cpu"), frozenset()), **TINY)
    contest.check()
    right = contest.calls[OURS]()
    contest.calls[OURS] = lambda: [right[0].roll(1, 0)] if build is moe.training else right.roll(1, 0)
    with pytest.raises(WrongResult):
        contest.check()


def test_the_layer_on_deepgemm_passes_the_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    monkeypatch.setattr(moe, "compiled", lambda function: function)
    contest = moe.in_fp8(Rig(torch.device("cpu"), frozenset({"deepgemm"})), **TINY)
    contest.calls[OURS] = contest.calls["deepgemm"]
    contest.check()

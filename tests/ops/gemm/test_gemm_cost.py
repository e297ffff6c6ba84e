"""The scripts that measure the GEMM kernels and fit their cost model."""

import importlib
import random

import numpy as np
import pytest
from programs import ROOT

from tilewright._ops.gemm.cost_constants import HOPPER, HOPPER_FP8

TOOLS = ROOT / "tools" / "gemm_cost"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_measured_call_runs_the_configuration_that_it_is_filed_under(script, is_fp8):
    measure, rng = script("measure"), random.Random(1)
    memory = measure.random_memory(is_fp8, "meta")
    for _ in range(40):
        problem = rng.choice([measure.draw_problem, measure.draw_large_problem, measure.draw_decoding_problem])(
            rng, is_fp8
        )
        tiling = rng.choice(measure.plausible_tilings(problem))
        plan = measure.forcing(tiling).plan(measure.make_call(problem, memory, rng))
        name = "fp8_gemm" if is_fp8 else "gemm"
        assert [repr(kernel) for kernel in plan.kernels] == [f"{name}({problem.kind._replace(tiling=tiling)})"]
        assert tiling.stream_k or not plan.allocations


def test_the_fit_finds_the_constants_behind_made_up_times(script, tmp_path):
    pytest.importorskip("scipy")
    measure, measurements, fit, rng = script("measure"), script("measurements"), script("fit"), random.Random(0)
    problems = [measure.draw_problem(rng) for _ in range(20)]
    measured = {problem: dict.fromkeys(measure.plausible_tilings(problem), 1.5) for problem in problems}
    measurements.write(tmp_path / "times", measurements.Gpu("a GPU", 132), measured)
    assert measurements.read(tmp_path / "times") == (("a GPU", 132), measured)

    truth = HOPPER._replace(ping_pong_factor=0.8, store_rate=8, stage_time=500, latency=4000)
    cases = [
        case._replace(times=dict(zip(case.times, fit.Batch([case]).predicted(truth), strict=True)))
        for case in fit.read_all([tmp_path / "times"])
    ]
    assert np.mean(fit.losses(cases, HOPPER)) > 0.01
    assert np.mean(fit.losses(cases, fit.fit(cases))) < np.mean(fit.losses(cases, HOPPER)) / 4


def test_each_file_is_fitted_on_the_multiprocessors_of_its_own_gpu(script, tmp_path):
    pytest.importorskip("scipy")
    measure, measurements, fit = script("measure"), script("measurements"), script("fit")
    problem = measure.draw_problem(random.Random(0))
    measured = {problem: dict.fromkeys(measure.plausible_tilings(problem), 1.5)}
    for sms in 114, 132:
        measurements.write(tmp_path / str(sms), measurements.Gpu("a GPU", sms), measured)
    batches = fit.batches(fit.read_all([tmp_path / "114", tmp_path / "132"]))
    assert [batch.candidates.sms for batch in batches] == [114, 132]


@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("h100", HOPPER),
        ("h200", HOPPER),
        ("h200_decoding", HOPPER),
        ("h200_large", HOPPER),
        ("h200_training", HOPPER),
        ("h200_fp8", HOPPER_FP8),
        ("h200_fp8_large", HOPPER_FP8),
    ],
)
def test_the_constants_fit_the_measured_times(script, name, constants):
    pytest.importorskip("scipy")
    fit = script("fit")
    measured = fit.read_all([TOOLS / f"{name}.jsonl"])
    assert all(problem.n % 512 and problem.k % 512 for problem, _, _ in measured)
    assert np.mean(fit.losses(measured, constants)) < 0.04


def test_the_h100_s_own_times_give_its_l2_factor(script):
    pytest.importorskip("scipy")
    fit = script("fit")
    fitted = fit.fit(fit.read_all([TOOLS / "h100.jsonl"]), HOPPER._replace(h100_l2_factor=1), ["h100_l2_factor"])
    assert HOPPER.h100_l2_factor == pytest.approx(fitted.h100_l2_factor, rel=0.05)

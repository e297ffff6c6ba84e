"""Whole engines on a GPU, with and without Tilewright, on a small random model of each kind."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import served_models
from served_models import distance

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TESTS = Path(__file__).parents[1]
# Two kernels round differently, as two of the engine's own do, and the mean of a few hundred differences is noisy too.
MARGIN = 1.5
SECOND_OPINIONS = {  # the options that give an engine's own other kernels
    "vllm": ({"attention_backend": "TRITON_ATTN"}, {"attention_backend": "FLASHMLA"}, {"linear_backend": "triton"}),
    "sglang": ({"attention_backend": "triton"}, {"attention_backend": "triton"}, {"fp8_gemm_runner_backend": "triton"}),
}
OURS = {  # what the line at start-up must name
    "dense": ["2 attention", "linear"],
    "windows_and_sinks": ["2 attention", "2 experts"],
    "softcap": ["2 attention"],
    "fp8": ["8 block-FP8 linear"],
    "experts": ["2 experts"],
    "fp8_experts": ["2 block-FP8 experts"],
    "mla": ["2 MLA"],
    "sparse_mla": ["2 sparse MLA", "2 indexer"],
}


@pytest.fixture(params=SECOND_OPINIONS)
def engine(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs {request.param}")
    return request.param


@pytest.fixture
def serve(engine, tmp_path):
    def serve(kind, *, under_run, variables=(), **options):
        if not (tmp_path / kind).exists():
            served_models.write(kind, tmp_path / kind)
        launcher = [sys.executable, "-m", "tilewright", "run", "--report"] if under_run else []
        arguments = [
            TESTS / "engines" / f"{engine}_program.py",
            tmp_path / kind,
            tmp_path / "result",
            json.dumps(options),
        ]
        environment = os.environ | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", **dict(variables)}
        environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), *sys.path])
        ended = subprocess.run(
            [*launcher, sys.executable, *arguments],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert ended.returncode == 0, ended.stdout[-5000:]
        result = json.loads((tmp_path / "result").read_text())
        assert result["cached_tokens"] > 0 and not result["late_kernels"]
        return result | {"log": ended.stdout}

    return serve


def assert_ours(result, layers):
    (line,) = set(re.findall(r"Tilewright \S+ serves these layers: (.*)\. Their", result["log"]))
    assert all(name in line for name in layers), line
    assert "to the engine" not in result["log"]
    if "calls" in result:
        assert result["calls"].keys() == {"kernel"}
    else:
        assert re.search(r"calls on our kernels: [1-9]\d*, on PyTorch: 0, on the real library: 0", result["log"])


@pytest.mark.parametrize("kind", [kind for kind in OURS if kind != "sparse_mla"])
def test_we_agree_with_stock_as_its_own_kernels_agree(engine, serve, kind):
    attention, mla, fp8 = SECOND_OPINIONS[engine]
    options = mla if kind == "mla" else attention | (fp8 if kind.startswith("fp8") else {})
    ours, stock, other = (
        serve(kind, under_run=True),
        serve(kind, under_run=False),
        serve(kind, under_run=False, **options),
    )
    assert_ours(ours, OURS[kind])
    assert stock["ready_kernels"] == 0 and "Tilewright 0" not in stock["log"]
    assert ours["tokens"] == [forced for batch in served_models.batches() for _, forced in batch]
    ours, stock, other = (result["log_probabilities"] for result in (ours, stock, other))
    assert distance(ours, stock) < MARGIN * distance(other, stock)


def test_sparse_mla_agrees_with_transformers_as_its_own_16_bits_do(serve):
    """A key at the edge of the best 512 may fall either way, which counts for more than any rounding."""
    ours = serve("sparse_mla", under_run=True)
    assert_ours(ours, OURS["sparse_mla"])
    model = served_models.build("sparse_mla").cuda()
    exact = served_models.log_probabilities(model)
    rounded = served_models.log_probabilities(model.bfloat16())
    assert distance(ours["log_probabilities"], exact) < distance(rounded, exact)


def test_the_engines_option_for_a_back_end_gives_us_attention_alone(engine, serve):
    ours = serve("dense", under_run=False, attention_backend="TILEWRIGHT" if engine == "vllm" else "tilewright")
    assert "serves these layers: 2 attention." in ours["log"]


def test_the_engines_batch_invariant_setting_turns_ours_on(engine, serve):
    options = {} if engine == "vllm" else {"enable_deterministic_inference": True}
    ours = serve("dense", under_run=True, variables={"VLLM_BATCH_INVARIANT": "1"}, **options)
    assert_ours(ours, OURS["dense"])
    assert ours["second_alone"] == ours["log_probabilities"][1]

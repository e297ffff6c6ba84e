"""Whole programs: under `torchrun`, under `tilewright run`, and the example that trains."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from programs import ROOT, python

from tilewright._ops.route import served

HERE = Path(__file__).parent


def torchrun(ranks, *words):
    return python(
        "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *words
    )


def test_sharded_on_two_processes():
    torchrun(2, HERE / "sharded_program.py", "cpu")


@pytest.mark.gpu
def test_sharded_on_gpus():
    torchrun(min(torch.cuda.device_count(), 2), HERE / "sharded_program.py", "cuda")


@pytest.mark.slow
def test_a_sequence_split_over_two_processes():
    assert torchrun(2, ROOT / "examples" / "split_sequence.py").stdout.count("relative error") == 2


def test_training_follows_pytorch():
    launched, steps = served["kernel"], 30 if torch.cuda.is_available() else 4
    runpy.run_path(ROOT / "examples" / "train_experts.py")["main"](steps)
    assert served["kernel"] - launched == 7 * steps  # three products, their weights' gradients, and the hidden layer's


def test_flash_attention_is_found_under_run():
    if not (libraries := list(filter(find_spec, ["transformers", "diffusers"]))):
        pytest.skip("needs Transformers or Diffusers")
    options = ["--report"] if torch.cuda.is_available() else ["--report", "--simulate"]
    options += ["--only", "flash_attn,flash_attn_interface"]  # PyTorch's own attention is the reference
    ended = python("-m", "tilewright", "run", *options, sys.executable, HERE / "flash_program.py", *libraries)
    assert f"calls on our kernels: {int(ended.stdout)}, on PyTorch: 0," in ended.stderr


@pytest.mark.parametrize(
    "where", [pytest.param("simulator", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_layer_of_deepseek_checks_itself(where, capsys):
    runpy.run_path(ROOT / "examples" / "deepseek_layer.py")["main"]("cuda" if where == "gpu" else "cpu")
    assert "relative error" in capsys.readouterr().out

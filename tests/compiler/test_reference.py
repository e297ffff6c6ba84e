"""The reference evaluator against values worked out by hand, and the comparison and campaign that rest on it."""

import math
import os
import time
from textwrap import indent

import numpy as np
import pytest
from random_programs import campaign
from random_programs.checking import Outcome, check, disagreements
from random_programs.shrinking import shrink
from reference import Undefined, evaluate

import tilewright.language as T

PROGRAM = """\
import tilewright.language as T
SEED = 0
OPTIONS = {{}}
ARGUMENTS = {{"X": ("int32", (4,), [1, 2, 3, 4], "r"), "Y": ("float64", (4,), "zero", "w")}}
@T.prim_func
def kernel(X: T.Tensor((4,), "int32"), Y: T.Tensor((4,), "float64")):
    with T.Kernel({blocks}, threads=4) as block:
{body}
"""


def program(body, blocks=1):
    return PROGRAM.format(body=indent(body, " " * 8), blocks=blocks)


def result_of(body, blocks=1):
    return evaluate(program(body, blocks), {"X": np.arange(1, 5, dtype=np.int32), "Y": np.zeros(4)})["Y"]


@pytest.mark.parametrize(
    ("expression", "number"),
    [
        ("T.int8(127) + T.int8(1)", -128),
        ("T.int8(127) + 1", 128),
        ("T.uint32(1) > T.int32(-1)", 0),
        ("T.int32(-7) // 2 * 10 + T.int32(-7) % 2", -39),
        ("T.truncdiv(T.int32(-7), 2)", -3),
        ("T.int32(-8) >> 40", -1),
        ("T.float16(2048) + 1", 2048),
        ("T.float16(2048) + 1.0", 2049),
        ("T.float16(1000) % T.float16(6.28125)", 1.28125),
        ("T.int8(T.float32(300.5))", 127),
        ("T.float8_e4m3fn(T.float32(1000))", 448),
        ('T.max(T.float32(float("nan")), 1)', 1),
        ("X[-1] * 10 + X[block - 1]", 40),
        ("X[T.int32(-2)]", 3),
        ("X[1] or 9", 2),
    ],
)
def test_exact_expressions(expression, number):
    result = result_of(f"Y[0] = {expression}")
    assert (result.values[0], result.errors[0]) == (number, 0)


def test_what_may_differ_and_by_how_much():
    body = "x = T.float32(1 + 2**-12)\nY[0] = x * x - 1\nY[1] = T.int32(2**31 - 1) + 1\nY[2] = -T.float32(0)\nY[3] = 1"
    result = result_of(body)
    fused = 2**-11 + 2**-24
    assert not disagreements(np.array([fused, 12345, -0.0, 1]), result).any()
    assert disagreements(np.array([fused + 2**-21, math.nan, 0.0, 1 + 2**-52]), result).tolist() == [1, 0, 1, 1]


def test_threads_read_before_any_writes():
    body = "thread = T.get_thread_binding()\nY[thread] = X[thread]\nY[thread] = Y[(thread + 1) % 4]\nY[0] += 10"
    assert result_of(body).values.tolist() == [12, 3, 4, 1]


@pytest.mark.parametrize(
    ("body", "blocks"),
    [
        ("Y[0] = block", 2),
        ("for i in T.Parallel(4):\n    Y[0] += 1", 1),
        ('tile = T.alloc_shared((4,), "int32")\nT.copy(tile, Y)', 1),
        ("if X[0] // (X[0] - 1) > 0:\n    Y[0] = 1", 1),
    ],
)
def test_programs_that_promise_nothing(body, blocks):
    with pytest.raises(Undefined):
        result_of(body, blocks)


def test_a_wrong_operator_is_found_and_its_program_shrunk(monkeypatch):
    source = program("Y[3] = X[2] * 5\nfor i in T.Parallel(3):\n    Y[i] = T.truncdiv(-X[i], 2) + X[3]")
    assert check(source).verdict == "agreed"
    monkeypatch.setattr(T, "truncdiv", T.floordiv)
    assert check(source)[:2] == ("failed", "a wrong result")
    shrunk = shrink(source)
    assert "T.truncdiv" in shrunk and "* 5" not in shrunk and "X[3]" not in shrunk


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_campaign_outlives_crashes_and_hangs(monkeypatch, tmp_path):
    def scripted(source, device, architecture):
        if source == "1":
            os._exit(1)
        time.sleep(600 if source == "2" else 0)
        return Outcome("refused", "on purpose") if source == "3" else Outcome("agreed")

    monkeypatch.setattr(campaign, "candidates", lambda seed, device: [str(seed)])
    monkeypatch.setattr(campaign, "check", scripted)
    tally = campaign.run_campaign(range(6), tmp_path, jobs=2, patience=3)
    assert tally.verdicts == {"agreed": 3, "failed": 2, "refused": 1}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["failed_1.py", "failed_2.py", "refused_3.py"]

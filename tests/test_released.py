"""What each release promised: its public surface, and the files that it wrote. Nothing under `released/` may change.

The timings there are made-up numbers, in the form in which that release wrote them.
"""

import csv
import json
import shutil

import pytest
from programs import ROOT, python
from surface import broken, serves
from typer.testing import CliRunner

from tilewright._cli.app import build_app
from tilewright._tools.sweep import worker


def for_each_release_with(file):
    """A release leaves out the files whose form it has not changed."""
    folders = sorted(path.parent for path in ROOT.glob(f"tests/released/*/{file}"))
    assert folders
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


def command(*words):
    return CliRunner().invoke(build_app(words[0]), list(map(str, words)))


@pytest.fixture(scope="module")
def present():
    """From another process, since importing every drop-in registers things with PyTorch and Transformers."""
    return json.loads(python(ROOT / "tests/surface.py").stdout)


@for_each_release_with("surface.json")
def test_programs_written_against_it_keep_working(release, present):
    assert list(broken(json.loads((release / "surface.json").read_text()), present)) == []


@pytest.mark.parametrize(
    ("new", "is_served"),
    [
        ("(a, b=1, *, c=None)", True),
        ("(a, b=1, c=None, d=2, **others)", True),
        ("(a=0, b=1, *, d=2, c=None)", True),
        ("(a, b=2, *, c=None)", False),
        ("(a, b, *, c=None)", False),
        ("(a, d=0, b=1, *, c=None)", False),
        ("(x, b=1, *, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, b=1, **others)", False),
        ("(a, b=1, *, c=None, d)", False),
    ],
)
def test_which_changes_of_a_signature_break_callers(new, is_served):
    assert serves(new, "(a, b=1, *, c=None)") == is_served


def test_a_lost_name_operator_or_flag_is_found():
    released = {"names": {"f": None}, "operators": ["t::f(Tensor a) -> Tensor"], "flags": {"run": "--only --npu"}}
    present = {"names": {}, "operators": ["t::f(Tensor a, int b) -> Tensor"], "flags": {"run": "--only"}}
    assert len(list(broken(released, present))) == 3


@for_each_release_with("sweep_results.csv")
def test_its_sweep_results_resume(release, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "BENCH", "scripted_bench:Bench")
    stored = (release / "sweep_results.csv").read_bytes()
    results = shutil.copyfile(release / "sweep_results.csv", tmp_path / "results.csv")
    ended = command("sweep", release / "sweep_cases.csv", "--output", results)
    assert ended.exit_code == 0 and "already holds 2 of 3" in ended.output and "3 cases: 3 ok" in ended.output
    assert results.read_bytes().startswith(stored)
    assert [row["kv_seqlen"] for row in csv.DictReader(results.read_text().splitlines())] == ["50", "130", "96"]


@for_each_release_with("bench_times.csv")
def test_its_timings_open_whole(release):
    ended = command("bench", "--from", release / "bench_times.csv")
    shown = " ".join(ended.output.split())
    assert ended.exit_code == 0
    assert "gemm_m128 2 400 1.000 0.800 m=128 n=576 k=7168 layout=nt out=bfloat16 accumulate=False (cublas)" in shown
    assert "attention_one_head 1 500 1.200 1.200 b=1 h=1 s_q=4000 s_kv=4000 d=128 (fa3_split4)" in shown
    assert "sparse 1 600 no peer" in shown

"""`tilewright sweep`: on a scripted worker for what can go wrong, and on our kernels for the rest."""

import csv
import io
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from scripted_bench import CRASHES, DIFFERS, GIVES_NAN, HANGS, PASSES, SPOILS_THE_GPU

import tilewright as tw
from tilewright._cli import app
from tilewright._tools import testbed
from tilewright._tools.sweep import measure, worker
from tilewright._tools.sweep.cases import Case
from tilewright._tools.sweep.results import Result, ResultsFile

EXAMPLE = Path(__file__).parents[2] / "examples/cases.csv"
SCRIPTED = "scripted_bench:Bench"
SMALL = Case(1, 2, 30, 200, 64, "torch.bfloat16")
VERSION_1 = (
    "batch_size,head_num,q_seqlen,kv_seqlen,head_dim,dtype,cosine_sim_vs_fascore,max_error,mean_error,"
    "status,reason,time_us,reference_time_us,format_version\n"
    "1,1,1,1,64,torch.float16,0.99995,0.01,0.001,ok,,5.0,9.0,1\n"
    '1,1,2,2,64,torch.float16,,,,crashed,"gone, for good",,,1\n'
)


def rows(path="acc_output_results.csv"):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def column(name):
    return [row[name] for row in rows()]


def write_cases(*fates):
    lines = [f"1,{fate},{length},{length},64,float16" for length, fate in enumerate(fates, 1)]
    Path("cases.csv").write_text("\n".join([",".join(Case._fields), *lines]))
    return "cases.csv"


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "acc_output_results.csv"


@pytest.fixture
def sweep(tilewright, monkeypatch):
    monkeypatch.setattr(worker, "BENCH", SCRIPTED)
    return lambda *words: tilewright("sweep", *words)


@pytest.fixture
def bench(device, monkeypatch):
    monkeypatch.setattr(testbed, "hopper", lambda: device if device.type == "cuda" else None)
    yield measure.Bench()
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_the_example_passes_on_our_kernels(tilewright, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ended = tilewright("sweep", EXAMPLE)
    assert ended.status == 0 and "6 cases: 6 ok" in ended.out
    assert ("simulator" in ended.out) == (device.type == "cpu")
    assert [row["q_seqlen"] for row in rows(EXAMPLE)] == column("q_seqlen")
    assert min(map(float, column("cosine_sim_vs_fascore"))) < 1
    for row in rows():  # on a GPU, a short case can agree with PyTorch to the bit
        assert 0.9999 < float(row["cosine_sim_vs_fascore"]) <= 1
        assert 0 <= float(row["mean_error"]) <= float(row["max_error"]) < 0.01
        assert float(row["time_us"]) > 0 and float(row["reference_time_us"]) > 0


def test_a_case_too_large_for_the_simulator_is_refused_before_any_runs(tilewright, monkeypatch, results):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("cases.csv").write_text(EXAMPLE.read_text() + "2,24,86400,86400,96,bf16\n")
    ended = tilewright("sweep", "cases.csv")
    assert ended.status == 2 and "line 8" in ended.err and "the limit is 2,147,483,648" in ended.err
    assert not results.exists()


def test_a_case_is_repeatable_and_a_dropped_key_block_is_caught(bench, monkeypatch):
    assert (right := bench.measure(SMALL)).judged(0.9999).status == "ok"
    assert bench.measure(SMALL)[:3] == right[:3]
    real = tw.attention
    monkeypatch.setattr(tw, "attention", lambda q, k, v: real(q, k[:, :-64], v[:, :-64]))
    assert bench.measure(SMALL).judged(0.9999).status == "mismatch"


@pytest.mark.parametrize(("error", "status"), [(torch.OutOfMemoryError, "out_of_memory"), (RuntimeError, "error")])
def test_an_error_belongs_to_its_case(bench, monkeypatch, error, status):
    def fail(*operands):
        raise error("no room\nand advice")

    monkeypatch.setattr(tw, "attention", fail)
    assert bench.measure(SMALL) == Result(status=status, reason=f"{error.__name__}: no room")


def test_the_comparison_agrees_with_float64(monkeypatch):
    monkeypatch.setattr(measure, "_ELEMENTS_AT_ONCE", 1000)
    a = torch.randn(5, 700).bfloat16()
    b = (1.1 * a + 0.01 * torch.randn(5, 700)).bfloat16()
    cosine, largest, mean = measure.compare(a, b)[:3]
    assert cosine == pytest.approx(torch.cosine_similarity(a.double().ravel(), b.double().ravel(), 0).item(), abs=1e-7)
    difference = (a.double() - b.double()).abs()
    assert (largest, mean) == pytest.approx((difference.max().item(), difference.mean().item()), rel=1e-5)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_an_output_of_zeros_or_of_no_numbers_fails(value):
    assert measure.compare(torch.full((9,), value), torch.randn(9)).judged(0.5).status == "mismatch"


def test_every_case_keeps_its_row_whatever_befalls_it(sweep):
    fates = PASSES, DIFFERS, CRASHES, PASSES, HANGS, SPOILS_THE_GPU, GIVES_NAN, PASSES
    ended = sweep(write_cases(*fates), "--timeout", 3)
    assert ended.status == 1
    assert column("status") == ["ok", "mismatch", "crashed", "ok", "timeout", "error", "mismatch", "ok"]
    reasons, workers = column("reason"), column("time_us")
    assert "signal 9" in reasons[2] and reasons[4] == "no answer within 3 s" and "not finite" in reasons[6]
    assert reasons[5] == '\'=1+1,@A1, "illegal" access'
    assert workers[0] == workers[1] != workers[3] != workers[6] == workers[7]
    worst = ended.out.partition("Worst cases")[2]
    assert all(word in worst for word in ("crashed: ", "timeout: ", "0.99000000", "8 cases: 3 ok, 2 mismatch"))


def test_a_kill_loses_no_row_and_leaves_no_worker(sweep, results):
    program = f"import {worker.__name__} as w, {app.__name__} as app; w.BENCH = {SCRIPTED!r}; app.main()"
    words = [sys.executable, "-c", program, "sweep", write_cases(PASSES, PASSES, HANGS, PASSES)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE) as process:
        try:
            while process.poll() is None and not (results.exists() and len(rows()) == 2):
                time.sleep(0.02)
            assert "another sweep is writing" in sweep("cases.csv").err
        finally:
            process.kill()
        process.communicate(timeout=60)  # the worker holds the pipe open for as long as it lives
    assert process.returncode == -signal.SIGKILL
    before = results.read_text()
    assert "already holds 2 of 4" in sweep("cases.csv", "--timeout", 2).out
    assert results.read_text().startswith(before) and column("q_seqlen") == ["1", "2", "3", "4"]


def test_it_resumes_from_a_file_cut_at_any_byte(results):
    def finish(cases):
        with closing(ResultsFile(results, cases)) as file:
            for case in cases[len(list(file.read())) :]:
                file.append(case, Result(0.5, 0.25, 0.125, "mismatch", 'low, "very"', 1.0, 2.0))
        return results.read_bytes()

    whole = finish(cases := [SMALL._replace(q_seqlen=length) for length in (1, 10, 1)])
    for end in range(len(whole) + 1):
        results.write_bytes(whole[:end])
        assert finish(cases) == whole


def test_results_of_version_1_resume_and_are_judged_anew(sweep, results):
    results.write_text(VERSION_1)
    ended = sweep(write_cases(PASSES, PASSES, PASSES), "--min-cosine", 0.99997)
    assert ended.status == 1 and "3 cases: 1 ok, 1 mismatch, 1 crashed" in ended.out
    assert results.read_text().startswith(VERSION_1) and len(rows()) == 3


def resaved(**dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(csv.reader(VERSION_1.splitlines()))
    return text.getvalue()


RESAVED = {
    "semicolons": (resaved(delimiter=";"), ""),
    "quotes": (resaved(quoting=csv.QUOTE_ALL), ""),
    "a title and a byte-order mark": (f"\ufeffMy sweep\n\n{VERSION_1}", ""),
    "an empty row": (VERSION_1 + "," * 13 + "\n", ""),
    "zeros after a power cut": (VERSION_1, "1,1,3" + "\0" * 60),
}


@pytest.mark.parametrize("form", RESAVED)
def test_results_that_were_saved_again_resume_in_their_own_form(sweep, results, form):
    kept, dropped = (text.encode() for text in RESAVED[form])
    results.write_bytes(kept + dropped)
    assert "already holds 2 of 3" in sweep(write_cases(PASSES, PASSES, PASSES)).out
    assert results.read_bytes().startswith(kept + (b"1;1;3;3;64;" if form == "semicolons" else b"1,1,3,3,64,"))
    assert "3 cases: 2 ok, 1 crashed" in sweep("cases.csv").out


@pytest.mark.parametrize(
    ("content", "fates", "message"),
    [
        (VERSION_1, [PASSES, DIFFERS], "another list (line 3"),
        (VERSION_1, [PASSES], "another list (line 3"),
        (VERSION_1.replace("0.01", "x"), [PASSES, PASSES], "damaged on line 2"),
        (VERSION_1.replace("9.0,1", "9.0,2"), [PASSES, PASSES], "later format"),
        (resaved(delimiter=";").replace("0.01", "0,01"), [PASSES] * 2, "column max_error: '0,01' is not a number"),
        (VERSION_1.replace("max_error,mean_error", "mean_error,max_error"), [PASSES] * 2, "columns moved"),
        (VERSION_1 + "my notes", [PASSES] * 3, "ends in a line that is not"),
        (VERSION_1.replace("\n", "\r"), [PASSES] * 2, "CR alone"),
        (VERSION_1.encode("utf-16-le").decode(), [PASSES] * 2, "UTF-16"),
        ("my notes", [PASSES], "not a results file"),
    ],
    ids=lambda value: repr(value)[-20:],
)
def test_it_leaves_any_other_file_as_it_is(sweep, results, content, fates, message):
    results.write_bytes(content.encode())
    ended = sweep(write_cases(*fates))
    assert ended.status == 2 and message in ended.err and results.read_bytes() == content.encode()


def test_an_enumeration_writes_a_list_that_gives_the_same_cases(sweep):
    assert sweep("--enumerate", "4000:4100:50").status == 0
    assert column("kv_seqlen") == ["4000", "4050", "4100"]
    assert "already holds 3 of 3" in sweep("enumerated_cases.csv").out
    Path("enumerated_cases.csv").write_text("mine\n")
    assert "is not an enumeration" in sweep("--enumerate", "1:2", "--output", "other.csv").err
    assert Path("enumerated_cases.csv").read_text() == "mine\n"


def test_the_plot(sweep):
    pytest.importorskip("matplotlib")
    assert sweep(write_cases(PASSES, GIVES_NAN, SPOILS_THE_GPU), "--plot", "plot.png").status == 1
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a CSV file"),
        (["absent.csv"], "cannot read absent.csv"),
        (["cases.csv", "--output", "cases.csv"], "not a results file"),
        (["cases.csv", "--output", "no/folder.csv"], "cannot write to no/folder.csv"),
        (["cases.csv", "--output", "."], "not a regular file"),
        (["cases.csv", "--min-cosine", "nan"], "--min-cosine must be"),
        (["cases.csv", "--plot", "plot.txt"], "--plot takes"),
    ],
)
def test_refusals(sweep, results, words, message):
    write_cases(PASSES)
    ended = sweep(*words)
    assert ended.status == 2 and message in ended.err and not results.exists()

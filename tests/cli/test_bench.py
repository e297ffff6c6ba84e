"""`tilewright bench` on tiny workloads. Without a GPU a fake clock takes the profiler's place."""

import csv
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fp8_problems import dequantized
from scripted_workloads import fake_clock, scripted
from torch.nn.attention.flex_attention import create_block_mask

from tilewright._tools.bench import (
    attention,
    engine,
    flex,
    fp8,
    gemm,
    host,
    mla_decode,
    results,
    sparse,
    timing,
    training,
    tutorials,
)
from tilewright._tools.bench.families import FAMILIES, choose_families, workloads
from tilewright._tools.bench.measure import measure
from tilewright._tools.bench.patterns import Pattern
from tilewright._tools.bench.rig import OURS, Rig
from tilewright._tools.bench.session import Session
from tilewright._tools.bench.workers import Workers
from tilewright._tools.bench.workload import Workload, WrongResult
from tilewright.compat import deep_gemm, flash_attn_interface, flash_mla

CPU = torch.device("cpu")
DENSE = {"m": 40, "n": 24, "k": 32, "layout": "nt", "out": torch.bfloat16, "accumulate": False}
SELF = {"b": 2, "h": 4, "s_q": 40, "s_kv": 40, "d": 16}
STEP = {"h": 10, "h_kv": 2, "d": 16, "page": 4, "decodes": 3, "context": 30, "prompts": 1, "chunk": 9, "prefix": 6}
SPREAD = {"deviation": 2, "first_key": 14, "causal": False, "dtype": torch.bfloat16, "s": 40}
TINY = [
    Workload("dense", gemm.dense, DENSE),
    Workload("accumulating", gemm.dense, DENSE | {"layout": "tn", "out": torch.float32, "accumulate": True}),
    Workload("contiguous", gemm.m_contiguous, {"groups": 2, "mean_m": 100, "n": 16, "k": 16}),
    Workload("masked", gemm.m_masked, {"groups": 2, "mean_m": 10, "n": 16, "k": 16}),
    Workload("k_grouped", gemm.k_grouped, {"groups": 2, "m": 16, "n": 24, "mean_k": 100}),
    Workload("fp8_dense", fp8.dense, {"m": 5, "n": 24, "k": 256}),
    Workload("fp8_gradient", fp8.weight_gradient, {"groups": 2, "m": 16, "n": 24, "mean_k": 100}),
    Workload("fp8_contiguous", fp8.m_contiguous, {"groups": 2, "mean_m": 100, "n": 16, "k": 128}),
    Workload("fp8_masked", fp8.m_masked, {"groups": 2, "mean_m": 10, "n": 16, "k": 128}),
    Workload("fp8_cast", fp8.cast, {"m": 5, "k": 256}),
    Workload("einsum", fp8.einsum, {"expr": "bhd,hdr->bhr", "b": 4, "h": 2, "r": 16, "d": 8}),
    Workload("einsum_fp8", fp8.fp8_einsum, {"b": 4, "h": 2, "r": 128, "d": 8}),
    Workload("causal", attention.batched, SELF | {"causal": True}),
    Workload("cross", attention.batched, SELF | {"s_kv": 7, "dtype": torch.float16}),
    Workload("fp8", attention.batched, SELF | {"dtype": torch.float8_e4m3fn}),
    Workload("varlen", attention.varlen, {"b": 5, "h": 2, "longest": 20, "d": 16, "causal": True}),
    Workload("decode", attention.decode, {"b": 2, "h": 8, "h_kv": 2, "s_kv": 20, "d": 16}),
    Workload("sparse", sparse.sparse, {"s_q": 3, "s_kv": 20, "topk": 8, "h": 16, "d": 576}),
    Workload("tutorial_gemm", tutorials.gemm, {"m": 40, "n": 24, "k": 32}),
    Workload("tutorial_attention", tutorials.flash_attention, {"b": 1, "h": 1, "s": 40, "d": 16, "causal": True}),
    Workload("tutorial_softmax", tutorials.softmax, {"m": 2, "n": 40}),
    Workload("tutorial_rms_norm", tutorials.rms_norm, {"m": 2, "n": 40}),
    Workload("mixed", engine.engine_step, STEP),
    Workload("drafts", engine.engine_step, STEP | {"page": 1, "drafts": 3, "prompts": 0}),
    Workload("fp8_pages", engine.engine_step, STEP | {"decodes": 0, "prompts": 3, "dtype": torch.float8_e4m3fn}),
    Workload("spread", attention.spread_scores, SPREAD),
    Workload("mla", mla_decode.dense, {"b": 3, "s_q": 2, "h": 4, "mean_kv": 70}),
    Workload("mla_v32", mla_decode.sparse, {"b": 2, "s_q": 2, "h": 4, "d": 576, "topk": 9, "s_kv": 70}),
    Workload("mla_v4", mla_decode.sparse, {"b": 2, "s_q": 1, "h": 4, "d": 512, "topk": 9, "window": 5, "s_kv": 70}),
]
BACKWARD = {"b": 2, "h": 4, "h_kv": 2, "s": 80, "d": 16, "causal": True}
FLEX = {"b": 2, "h": 2, "h_kv": 1, "s": 256, "d": 16, "trains": True}
TRAINING = [
    Workload("backward", training.backward, BACKWARD | {"causal": False, "d_v": 8}),
    Workload("options", training.backward, BACKWARD | {"window": 40, "sink": True, "softcap": 2.0}),
    Workload("dropout", training.backward, BACKWARD | {"dropout": 0.2}),
    Workload("packed", training.backward, BACKWARD | {"b": 1, "s": 200, "shortest": 20, "longest": 90}),
    Workload("sparse_backward", training.sparse_backward, {"s_q": 3, "s_kv": 60, "topk": 40, "h": 4, "d": 576}),
    *(Workload(kind, flex.flex, FLEX | {"kind": kind}) for kind in ("document", "prefix", "bias")),
    Workload("tiles", flex.flex, FLEX | {"kind": "tiles", "s": 360, "tile": 2, "trains": False}),
]
NAMED = {workload.family: workload for workload in TINY}


@pytest.fixture
def rig(monkeypatch):
    for module in "deep_gemm", "fa3_fwd_interface", "flash_mla", "flash_attn.cute", "vllm.vllm_flash_attn":
        monkeypatch.setitem(sys.modules, module, None)
    return Rig(CPU)


def test_the_fixed_workloads():
    fixed = workloads(choose_families([]))
    assert len(fixed) == len({(each.family, each.label) for each in fixed}) >= 279
    assert {each.family for each in fixed} == set(FAMILIES)
    assert fixed[0].label == "m=1 n=2112 k=7168 layout=nt out=bfloat16 accumulate=False"


def test_families_are_chosen_by_name_or_prefix():
    assert choose_families(["sparse", "gemm_m1"]) == ["gemm_m1", "sparse"]
    assert choose_families(["grouped", "grouped_k"]) == ["grouped_contiguous", "grouped_masked", "grouped_k"]
    assert len(choose_families(["sparse*"])) == 4


def test_random_workloads_follow_the_seed_and_the_family():
    drawn = workloads(list(FAMILIES), 50, seed=1)
    assert Counter(each.family for each in drawn) == dict.fromkeys(FAMILIES, 50)
    assert drawn[-50:] == workloads(list(FAMILIES)[-1:], 50, seed=1) != workloads(list(FAMILIES)[-1:], 50, seed=2)
    for each in drawn:
        assert each.sizes.keys() in [sizes.keys() for sizes in FAMILIES[each.family].fixed]
        counts = {name: size for name, size in each.sizes.items() if type(size) is int}
        may_be_zero = {
            "first_key",
            "prefix",
            "window",
            *(["prompts", "chunk"] if counts.get("decodes") else ["decodes"]),
        }
        assert all(size > 0 or (size == 0 and name in may_be_zero) for name, size in counts.items())
    assert {5, 7} < {each.sizes["h"] / each.sizes["h_kv"] for each in drawn if each.family == "engine_mixed"}


@pytest.mark.parametrize("workload", TINY, ids=lambda workload: workload.family)
def test_the_check_passes_our_result_and_catches_a_wrong_one(rig, workload):
    contest = workload.build(rig)
    contest.check()
    right = contest.calls[OURS]

    def with_one_wrong_row():
        returned = right()
        if returned is None:
            out = right.args[3 if isinstance(right.args[0], str) else 2]  # an einsum's expression comes first
        else:  # of a cast's results, the scales
            out = returned[workload.family == "fp8_cast"] if isinstance(returned, tuple) else returned
        out.view(-1, out.size(-1))[0] *= 1.25
        return returned

    contest.calls[OURS] = with_one_wrong_row
    with pytest.raises(WrongResult, match="a row differs"):
        contest.check()


@pytest.mark.parametrize("workload", TRAINING, ids=lambda workload: workload.family)
def test_the_check_of_training_catches_any_wrong_gradient(rig, workload):
    contest = workload.build(rig)
    contest.check()
    right = [x.detach() for x in contest.calls[OURS]()]
    unjudged = {"options": (2, 3), "dropout": (2,), "sparse_backward": (1, 2)}.get(workload.family, ())
    for spoiled in set(range(len(right))) - set(unjudged):
        contest.calls[OURS] = partial(list, [x * 1.05 if index == spoiled else x for index, x in enumerate(right)])
        with pytest.raises(WrongResult):
            contest.check()


def test_a_pattern_has_pytorchs_blocks_and_each_rows_intervals():
    def keeps(b, h, i, j):
        return (j < 130) | ((j > i - 300) & (j <= i))

    pattern, theirs = Pattern(keeps, 1280, CPU), create_block_mask(keeps, None, None, 1280, 1280, "cpu")
    ours = pattern.block_mask()
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
    assert torch.equal(pattern.lists(by_keys=True)[0], theirs.q_num_blocks)
    assert pattern.intervals()[0, :, [0, 200, 1100]].T.tolist() == [
        [130, 1280, 1280],
        [201, 1280, 1280],
        [130, 801, 1101],
    ]
    assert pattern.pairs == keeps(0, 0, torch.arange(1280)[:, None], torch.arange(1280)).sum()


def scaled_mm(a, b, a_scale, b_scale, out_dtype):
    """With cuBLASLt's demands on its operands."""
    assert len(a) % 4 == 0 and a_scale.T.is_contiguous() and b.T.is_contiguous()
    return (dequantized(a, a_scale) @ dequantized(b, b_scale)).to(out_dtype)


@pytest.mark.parametrize("workload", TINY, ids=lambda workload: workload.family)
def test_right_peers_pass_the_check_in_their_own_forms(rig, workload, monkeypatch):
    """Our drop-ins stand in for the libraries. Those of PyTorch's kernels that need a GPU refuse."""
    for name, module in {
        "deep_gemm": deep_gemm,
        "fa3_fwd_interface": flash_attn_interface,
        "flash_mla": flash_mla,
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    timings, left_out = measure(workload, rig, fake_clock, {})
    assert len(timings) > 1
    assert {name for name, why in left_out.items() if "refuses" in why or "WRONG" in why} <= {"cudnn", "cublas"}
    assert not any("WRONG" in why for why in left_out.values())


def test_a_peer_that_is_wrong_or_refuses_is_named_and_not_timed(rig):
    timings, left_out = measure(Workload("", scripted, {"fault": "none"}), rig, fake_clock, {})
    assert [each.contender for each in timings] == [OURS, "torch"]
    assert left_out.keys() == {"fa2", "fa3"}
    assert "WRONG: a row differs" in left_out["fa2"] and "refuses (ValueError: not today)" in left_out["fa3"]


@pytest.mark.slow
def test_workers_time_what_they_prepared_and_outlive_faults(rig):
    chosen = [Workload("", scripted, {"fault": fault}) for fault in ("death", "spoiled", "ours", "none")]
    with Workers(2, rig, fake_clock) as workers:
        assert len(list(workers.prepare(chosen))) == 4
        assert [each.contender for each in workers.measure(chosen[3]).timings] == [OURS, "torch"]
        assert workers.measure(chosen[1]).left_out["torch"].startswith("It faults")
        for workload, message in (chosen[0], "has died"), (chosen[2], "a row differs"):
            with pytest.raises(Exception, match=message):
                workers.measure(workload)


def test_a_result_that_a_peer_left_behind_does_not_pass_for_ours(rig):
    contest = TINY[0].build(rig)
    contest.calls["torch"]()
    contest.calls[OURS] = lambda: None
    with pytest.raises(WrongResult, match="NaN"):
        contest.check()


def test_peers_get_their_own_settings(rig, monkeypatch):
    fa3 = SimpleNamespace(flash_attn_func=lambda *tensors, **options: options)
    flash_mla = SimpleNamespace(flash_mla_sparse_fwd=lambda q, *rest, use_legacy, **options: (q.size(1), use_legacy))
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", fa3)
    monkeypatch.setitem(sys.modules, "flash_mla", flash_mla)
    one_head = Workload("", attention.batched, SELF | {"h": 1})
    assert one_head.build(rig).calls["fa3_split4"]() == {"causal": False, "num_splits": 4}
    assert one_head.build(Rig(CPU, frozenset({"fa3"}))).calls.keys() == {OURS, "fa3", "fa3_split0", "fa3_split4"}
    assert Workload("", attention.batched, SELF | {"d": 512}).build(rig).calls.keys() == {OURS, "efficient"}
    assert NAMED["sparse"].build(rig).calls["flashmla"]() == (64, True)


def test_every_peer_gets_the_same_engine_step(rig, monkeypatch):
    def attend(q, keys, values, lengths, cu_seqlens_q, max_seqlen_q, causal):
        assert causal and max_seqlen_q == cu_seqlens_q.diff().max()
        outs = []
        for queries, k, v, length in zip(q.split(cu_seqlens_q.diff().tolist()), keys, values, lengths, strict=True):
            mask = torch.ones(len(queries), length, dtype=torch.bool).tril(length - len(queries))
            operands = (x.transpose(0, 1).float() for x in (queries, k[:length], v[:length]))
            outs.append(torch.nn.functional.scaled_dot_product_attention(*operands, mask, enable_gqa=True))
        return torch.cat(outs, dim=1).transpose(0, 1)

    def fa3(q, k, v, cache_seqlens, **queries):
        return attend(q, k, v, cache_seqlens.tolist(), **queries)

    def fa4(q, k, v, page_table, seqused_k, max_seqlen_k, **queries):
        assert max_seqlen_k == seqused_k.max()
        return fa3(q, k[page_table].flatten(1, 2), v[page_table].flatten(1, 2), seqused_k, **queries)

    plans, used = [], []

    def vllm(q, k, v, block_table, fa_version, scheduler_metadata=None, **sequences):
        used.append((fa_version, scheduler_metadata))
        return fa4(q, k, v, block_table, **sequences)

    def plan(batch, max_seqlen_q, max_seqlen_k, h, h_kv, d, lengths, dtype, cu_seqlens_q, page_size, causal):
        plans.append((batch, max_seqlen_q, h, h_kv, d, dtype, page_size))
        return "plan"

    vllm_module = SimpleNamespace(flash_attn_varlen_func=vllm, get_scheduler_metadata=plan)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", vllm_module)
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", SimpleNamespace(flash_attn_with_kvcache=fa3))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_varlen_func=fa4))
    contest = Workload("", engine.engine_step, STEP).build(rig)
    assert list(contest.calls) == [OURS, "fa3_unpaged", "fa4", "vllm", "vllm_planned"]
    for call in [*contest.calls.values(), contest.calls["vllm_planned"]]:
        contest.calls[OURS] = call
        contest.check()
    assert plans == [(4, 9, 10, 2, 16, torch.bfloat16, 4)]
    assert used == [(3, None), (3, "plan"), (3, "plan")]


def test_spread_scores_have_their_deviation_and_their_first_key(rig):
    q, k, _ = Workload("", attention.spread_scores, SPREAD).build(rig).calls[OURS].args
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / 128**0.5
    assert scores[..., 1:].std().item() == pytest.approx(2, rel=0.05)
    assert scores[..., 0].mean().item() == pytest.approx(14, rel=0.05)


def test_a_session_writes_each_row_at_once_and_goes_on_after_failures(rig, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tilewright.compat.flash_mla", None)
    session, path, lines_seen = Session(rig, print), tmp_path / "times.csv", []

    def clock(calls):
        lines_seen.append(len(path.read_text().splitlines()))
        return fake_clock(calls)

    with path.open("w") as file:
        each = partial(measure, rig=rig, timer=clock, failed={})
        timings = session.time_workloads([TINY[0], NAMED["sparse"], NAMED["causal"]], each, file, verbose=True)
    assert lines_seen[1] == 3
    assert [each[:4] for each in results.read_timings(path)] == [each[:4] for each in timings]
    assert timings[0] == ("dense", TINY[0].label, OURS, 2.0, 2 * 40 * 24 * 32 / 2e6)
    assert session.failures == [f"sparse {NAMED['sparse'].label}"]
    reasons = dict(list(session.left_out))
    assert "pip install --no-deps sgl-deep-gemm" in reasons["deepgemm"] and "It refuses" in reasons["cudnn"]
    assert session.left_out["cudnn", reasons["cudnn"]] == [("causal", NAMED["causal"].label)]
    assert "ratio 1.500; without deepgemm" in capsys.readouterr().out


def test_contenders_take_turns_and_a_turn_sums_its_kernels():
    assert "".join(timing.turns("abc")) == "abcbcacab" * 3
    kernels = [("earlier", 9), ("bitwise_not_kernel", 50), ("a", 1), ("merge", 2), ("bitwise_not_kernel", 50), ("b", 4)]
    assert timing.time_per_turn(kernels) == [3, 4]


def test_the_host_report_has_every_call(rig):
    session = Session(rig, print)
    rows = session.time_host(host.CASES, fake_clock)
    assert session.failures == []
    assert [row[0] for row in rows] == list(host.CASES)
    assert [row[4] for row in rows[:4]] == ["0.67"] * 4


def test_fresh_calls_repeat_no_address_or_size(rig, monkeypatch):
    seen = []
    monkeypatch.setattr(
        torch, "mm", lambda a, b, out: seen.append((len(a), a.data_ptr(), b.data_ptr(), out.data_ptr()))
    )
    call = host.CASES["tw.matmul(out=), fresh addresses and sizes"](rig)["torch"]
    for _ in range(1 + timing.ROUNDS * timing.HOST_BATCH):
        call()
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [len(seen)] * 4


def test_a_saved_run_gives_ratios_against_the_fastest_peer(tilewright, tmp_path):
    rows = [("x=1", OURS, 10), ("x=1", "fa3", 40), ("x=1", "cudnn", 20), ("x=2", OURS, 10), ("x=2", "fa3", 8)]
    with (tmp_path / "times.csv").open("w") as file:
        csv.writer(file).writerows([results.Timing._fields, *(("attention", *row, 1) for row in rows)])
    ended = tilewright("bench", "--from", tmp_path / "times.csv", "--plot", tmp_path / "ratios.png")
    assert ended.status == 0
    assert "attention 2 1 1.265 0.800 x=2 (fa3)" in " ".join(ended.out.split())
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")


def test_saved_runs_join_but_no_ratio_spans_two(tilewright, tmp_path):
    runs = [("a", OURS, 10), ("a", "fa3", 20), ("b", OURS, 10), ("b", "fa3", 1)], [("b", OURS, 10), ("b", "fa4", 80)]
    for name, rows in zip("12", runs, strict=True):
        with (tmp_path / name).open("w") as file:
            csv.writer(file).writerows([results.Timing._fields, *(("attention", *row, 1) for row in rows)])
    ended = tilewright("bench", "--from", tmp_path / "1", "--from", tmp_path / "2")
    assert "attention 2 1 4.000 2.000 a (fa3)" in " ".join(ended.out.split())


SAVED = """family,case,contender,microseconds,tflops
sparse,a,tilewright,10,1
sparse,a,flashmla,20,1
sparse,a,torch,40,1
sparse,b,tilewright,10,1
sparse,b,flashmla,5,1
sparse,b,torch,40,1
"""


@pytest.mark.parametrize(
    ("content", "words", "shown"),
    [
        (SAVED.encode("utf-16"), [], "sparse 2 1 1.000"),
        (f"Tuesday\n{SAVED}".replace(",", ";"), [], "sparse 2 1 1.000"),
        (SAVED.replace("sparse,b,tilewright", "Sparse,b, Tilewright"), [], "sparse 2 1 1.000"),
        (SAVED.replace("sparse,b", "retired,b"), [], "retired 1 1 0.500"),
        (SAVED.replace("sparse,b", "retired,b"), ["retired"], "retired 1 1 0.500"),
        (SAVED.replace("flashmla", "newcomer"), [], "b (newcomer)"),
        (SAVED, ["--peers", "torch"], "sparse 2 1 4.000"),
        (SAVED.replace("b,tilewright", "b,fa3"), [], "no time of Tilewright: 1 workload, such as sparse b"),
        (SAVED.replace(",20,", ',"2,000",'), [], "times.csv: line 3, column microseconds: '2,000' is not a number"),
        (SAVED.replace(",20,", ",2_0,"), [], "'2_0' is not a number"),
        (SAVED.replace(",20,", ",0,"), [], "must be positive"),
    ],
    ids=lambda value: repr(value)[-20:],
)
def test_no_saved_row_is_dropped_or_misread_in_silence(tilewright, tmp_path, content, words, shown):
    (tmp_path / "times.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    ended = tilewright("bench", "--from", tmp_path / "times.csv", *words)
    assert shown in " ".join((ended.out + ended.err).split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["conv"], "no family starts with 'conv'"),
        (["--peers", "torch,triton"], "no peer named 'triton'"),
        (["--case", "("], "no regular expression"),
        (["--case", "a{99999999999}"], "no regular expression"),
        (["sparse", "--case", "d=1$"], "no workload matches"),
        (["--plot", "ratios.txt"], "--plot takes a .png"),
        (["--from", "no-such-file.csv"], "No such file"),
        (["--from", __file__], "must name the columns family, case"),
    ],
)
def test_a_bad_request_is_explained(tilewright, words, message):
    ended = tilewright("bench", *words)
    assert ended.status == 2 and message in ended.err


def test_without_a_gpu_it_lists_but_does_not_time(tilewright, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert len(tilewright("bench", "grouped", "--random", 2, "--list").out.splitlines()) == 6
    assert "needs a Hopper GPU" in tilewright("bench").err


@pytest.mark.gpu
@pytest.mark.slow
def test_a_real_run(tilewright, tmp_path):
    ended = tilewright("bench", "gemm_m128", "--case", "n=576", "--peers", "torch", "--output", tmp_path / "times.csv")
    assert ended.status == 0
    assert {each.contender for each in results.read_timings(tmp_path / "times.csv")} == {OURS, "torch"}

"""Sparse attention on our kernels: in the simulator, and on a GPU where there is one."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import slow
from sparse_problems import INT32, assert_same_bits, inside_padding, problem

import tilewright as tw
from tilewright._kernels.mla.config import Config
from tilewright._ops import op
from tilewright._ops.mla import heuristics, launch

FAMILIES = [Config(64, 1), Config(16, 1), Config(64, 2), Config(16, 2)]


@pytest.fixture(params=FAMILIES, ids=str)
def schedule(request, monkeypatch):
    """Forces one schedule on every call, whatever its shape."""
    monkeypatch.setattr(launch, "choose", lambda *sizes: request.param)
    monkeypatch.setattr(op, "_plans", {})
    return request.param


IN_CI = {512: [Config(64, 1), Config(16, 2), Config(32, 1), Config(8, 1)], 576: [*FAMILIES, Config(8, 8)]}


@pytest.mark.parametrize(
    ("schedule", "size"),
    [(s, size) if s in quick else slow(s, size) for size, quick in IN_CI.items() for s in heuristics.CONFIGS],
    indirect=["schedule"],
    ids=str,
)
def test_every_option_at_once(device, schedule, size):
    """Ragged head blocks and steps, and enough queries for each block to take several."""
    queries = 301 if device.type == "cuda" else 5 if schedule.kv_splits == 1 else 2
    inputs = problem(
        device, queries=queries, heads=schedule.block_heads + 3, size=size, topk=300, dead=0.1, lengths=True, sink=True
    )
    inputs.lengths[0] = 300
    inputs.check()


@pytest.mark.parametrize("topk", [1, 64, 65, 192])
def test_any_width_of_indices(device, schedule, topk):
    inputs = problem(device, queries=9 if schedule.kv_splits == 1 else 1, topk=topk)
    inputs.indices, _ = inside_padding(inputs.indices, 3, 7)  # a read past the row's end would find live indices
    inputs.check()


@settings(max_examples=12 if torch.cuda.is_available() else 6)
@given(
    queries=st.integers(1, 6),
    heads=st.one_of(st.sampled_from([8, 16, 32, 64, 128]), st.integers(1, 130)),
    size=st.sampled_from([512, 576]),
    rows=st.integers(1, 300),
    topk=st.integers(1, 400),
    dead=st.sampled_from([0, 0.1, 0.95]),
    lengths=st.booleans(),
    sink=st.booleans(),
)
def test_any_shape(device, **sizes):
    problem(device, **sizes).check()


def test_queries_with_no_live_slot(device, schedule):
    inputs = problem(device, queries=4, lengths=True, sink=True)
    inputs.lengths[:] = torch.tensor([100, 0, 100, 100])
    inputs.indices[0], inputs.indices[3] = -1, len(inputs.kv)
    out, max_logits, lse = (result[[0, 1, 3]] for result in inputs.check())
    assert (out == 0).all()
    assert (max_logits == -math.inf).all()
    assert (lse == math.inf).all()


def test_live_slots_after_whole_steps_of_dead_ones(device, schedule):
    inputs = problem(device, queries=1, topk=260)
    inputs.indices[..., :130] = -1
    inputs.indices[..., 192:259] = INT32.max
    inputs.check()


@pytest.mark.parametrize("empty", ["rows", "topk"])
def test_nothing_to_attend_to(device, schedule, empty):
    problem(device, queries=1, sink=True, **{empty: 0}).check()


@pytest.mark.parametrize("empty", ["queries", "heads"])
def test_empty_results_need_no_launch(empty):
    with tw.simulate() as simulation:
        problem("cpu", lengths=True, sink=True, **{empty: 0}).check()
    assert not simulation.launches


def test_lengths_are_clamped(device, schedule):
    inputs = problem(device, queries=4, topk=70)
    lengths = torch.tensor([INT32.min, -1, 71, INT32.max], dtype=torch.int32, device=device)
    inputs.but(lengths=lengths.clamp(0, 70)).check(inputs.but(lengths=lengths).run())


def test_the_sink_changes_out_alone(device, schedule):
    inputs = problem(device, queries=1, sink=True)
    inputs.sink[3], inputs.sink[7] = 3e38, -3e38
    out, *statistics = inputs.check()
    plain_out, *plain_statistics = inputs.but(sink=None).run()
    assert_same_bits(statistics, plain_statistics)
    assert_same_bits([out[:, 1::4]], [plain_out[:, 1::4]])
    assert (out[:, 2::4] == 0).all()


def test_a_repeated_index_counts_each_time(device, schedule):
    inputs = problem(device, queries=1)
    inputs.indices[:] = 5
    _, max_logits, lse = inputs.check()
    torch.testing.assert_close(lse, max_logits + math.log(100))


def test_unselected_rows_have_no_effect(device, schedule):
    inputs = problem(device, rows=400, dead=0.3, lengths=True)
    inputs.lengths[:] = torch.tensor([37, 81])
    inputs.indices[inputs.indices == 0] = -1
    before = inputs.run()
    selected = torch.cat([inputs.indices[0, 0, :37], inputs.indices[1, 0, :81]])
    inputs.kv[~torch.isin(torch.arange(400, device=device), selected)] = math.nan
    assert_same_bits(inputs.run(), before)


def test_a_nan_stays_in_its_own_query_and_head(device, schedule):
    """Inference engines pad the heads of q with memory that nobody has written."""
    inputs = problem(device, queries=6 if schedule.kv_splits == 1 else 2, topk=70)
    before = inputs.run()
    inputs.q[0], inputs.q[:, 9:12], inputs.q[:, 12:] = math.nan, math.nan, 1e30
    after = inputs.run()
    assert_same_bits([result[1:, :9] for result in after], [result[1:, :9] for result in before])
    assert after[0][0, :12].isnan().all()
    assert after[2][0, :12].isnan().all()


@pytest.mark.parametrize("slope", [-40, 0.08, 40])
def test_logits_that_keep_falling_or_rising(device, schedule, slope):
    inputs = problem(device, queries=1, rows=256, topk=256, sink=True)
    inputs.indices[0, 0] = torch.arange(256)
    inputs.kv[:, 0, -1] = torch.arange(1, 257)
    inputs.q[0, ::3, -1] = slope
    inputs.check()


@pytest.mark.parametrize("value", [133120.0, -133120.0, 2.0**54])
def test_huge_logits_do_not_overflow(device, schedule, value):
    inputs = problem(device, queries=1, topk=128).but(scale=0.3)
    inputs.q[:], inputs.kv[:] = abs(value), value
    out, _, _ = inputs.check()
    assert (out == value).all()


@pytest.mark.parametrize("swap", [False, True])
def test_strided_tensors_and_out(device, schedule, swap):
    inputs = problem(device, heads=19, dead=0.2, sink=True)
    out, guarded = inside_padding(inputs.q.new_zeros(2, 19, 512), 8, 7.0, swap=swap)
    strided = inputs.but(
        q=inside_padding(inputs.q, 8, math.nan, swap=swap)[0],
        kv=inside_padding(inputs.kv, 24, math.nan, swap=swap)[0],
        indices=inside_padding(inputs.indices, 1, 0, swap=swap)[0],
    )
    results = strided.run(out=out.fill_(math.nan))
    assert results[0] is out
    assert_same_bits(results, inputs.run())
    assert_same_bits(strided.tensors().values(), inputs.tensors().values())
    out.fill_(7.0)
    assert (guarded == 7.0).all()


def test_broadcast_inputs(device, schedule):
    inputs = problem(device, queries=1, heads=1)
    inputs.but(q=inputs.q.expand(2, 5, -1), indices=inputs.indices.expand(2, -1, -1)).check()


def test_out_may_share_memory_with_an_input(device):
    inputs = problem(device, queries=9, size=512)
    expected = inputs.run()
    assert_same_bits(inputs.run(out=inputs.kv[:144].view(9, 16, 512)), expected)


def test_out_counts_as_modified(device):
    out = torch.empty(2, 16, 512, dtype=torch.bfloat16, device=device)
    version = out._version
    problem(device).run(out=out)
    assert out._version > version


def test_two_calls_merge_into_one(device):
    inputs = problem(device)
    parts = [inputs.but(indices=indices).run() for indices in inputs.indices.split([30, 70], -1)]
    outs, max_logits, lses = (torch.stack(results) for results in zip(*parts, strict=True))
    merged = (outs * lses.softmax(0)[..., None]).sum(0)
    inputs.check((merged.bfloat16(), max_logits.amax(0), lses.logsumexp(0)))


def test_a_call_is_one_launch_whose_bits_do_not_depend_on_timing(schedule):
    inputs = problem("cpu", topk=200, dead=0.1, sink=True)
    runs = []
    for seed in 1, 2:
        with tw.simulate(seed=seed) as simulation:
            runs.append(inputs.run())
        [name] = simulation.launches
        assert "sparse_attn_fwd" in name  # FlashMLA's benchmark finds the kernel by this name
    assert_same_bits(*runs)


@pytest.mark.parametrize(("queries", "heads", "topk"), [(20, 128, 512), (20, 128, 2048), (40, 64, 2048)])
def test_forty_tiles_take_one_wave(queries, heads, topk):
    """An H100's driver reports room for 39 clusters of three blocks, and for 66 of two."""
    config = heuristics.choose(queries, heads, topk, sms=132)
    assert (config.block_heads, config.kv_splits) == (64, 2)


@pytest.mark.parametrize("sms", range(1, 9))
def test_a_cluster_fits_the_multiprocessors(sms):
    assert all(heuristics.choose(queries, 128, 2048, sms).kv_splits <= sms for queries in (1, 20, 4096))


def test_ignores_the_default_dtype_and_device(device):
    inputs = problem(device)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.device("meta"):
            results = inputs.run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(result.is_contiguous() for result in inputs.check(results))


@pytest.mark.gpu
def test_bits_repeat_on_a_busy_gpu(schedule):
    inputs = problem("cuda", queries=1500, heads=128, rows=40000, topk=700, dead=0.01, lengths=True, sink=True)
    first = inputs.check()
    for _ in range(10):
        assert_same_bits(inputs.run(), first)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_the_last_queries_of_more_than_2_to_the_32_elements(schedule):
    queries, heads, tail = 66000, 128, 100
    inputs = problem("cuda", queries=tail, heads=heads, topk=130, dead=0.1, lengths=True, sink=True)
    large = {name: getattr(inputs, name) for name in ("q", "indices", "lengths")}
    results = inputs.but(**{name: torch.cat([x] * (queries // tail)) for name, x in large.items()}).run()
    assert results[0].numel() > 2**32
    last = inputs.check([result[-tail:] for result in results])
    for result, expected in zip(results, last, strict=True):
        assert all(torch.equal(part, expected) for part in result.split(tail))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_the_last_rows_of_more_than_2_to_the_32_elements(schedule):
    inputs = problem("cuda", size=512)
    pool = inputs.kv.new_zeros(2**23 + 200, 1, 512)
    pool[2**23 :] = inputs.kv
    inputs.check(inputs.but(kv=pool, indices=inputs.indices + 2**23).run())


@pytest.mark.gpu
def test_needs_no_scratch_memory(schedule):
    inputs = problem("cuda", queries=16, heads=128, topk=2048)
    torch.cuda.reset_peak_memory_stats()
    results = inputs.run()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    inputs.check(results)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_gpu_of_its_tensors():
    with torch.cuda.device(0):
        assert problem("cuda:1").check()[0].device == torch.device("cuda:1")

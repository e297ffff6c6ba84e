"""The schedule for a few queries to a sequence."""

import pytest
import torch
from attention_oracle import check_attention, ints, randn
from attention_problems import LAYOUTS, random_problem

import tilewright as tw
from tilewright._ops import op
from tilewright._ops.attention import division, launch
from tilewright.compat.flash_attn_interface import flash_attn_with_kvcache


@pytest.fixture
def choices(monkeypatch):
    """The configuration, the schedule and the count of partial results of each new kind of call."""
    made, choose = [], launch._choose
    monkeypatch.setattr(op, "_plans", {})
    monkeypatch.setattr(launch, "_choose", lambda *args: made.append(choose(*args)) or made[-1])
    return made


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("size", [40, 128, 192])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_masks_and_scores(device, choices, monkeypatch, layout, size, splits):
    monkeypatch.setattr(division, "decode_splits", lambda *sizes: splits)
    kind = {"sizes": [(size, size)], "dtypes": [torch.bfloat16], "layouts": [layout], "longest": 500}
    for seed in range(size + splits + 10 * LAYOUTS.index(layout), 1000):
        operands, options = random_problem(seed, device, decodes=True, **kind)
        check_attention(*operands, **options)
        if choices and choices[-1][0].decode_rows:  # packed queries may be none, or too many
            return
    pytest.fail("no problem took the decoding schedule")


@pytest.mark.parametrize(("queries", "heads"), [(1, 1), (1, 9), (3, 21)])
def test_more_splits_than_a_combine_takes_at_once(device, choices, monkeypatch, queries, heads):
    """The second sequence has fewer blocks of keys than splits, and the third has none."""
    monkeypatch.setattr(division, "decode_splits", lambda *sizes: 19)
    q, (k, v) = randn(3, queries, heads, 128, device=device), randn(2, 3, 1400, 1, 128, device=device)
    options = {"k_lengths": ints([1400, 130, 0], device), "causal": True}
    assert torch.equal(check_attention(q, k, v, **options), tw.attention(q, k, v, **options))
    assert all(config.decode_rows for config, *_ in choices)


def test_a_cache_that_grows_keeps_its_kernel(choices):
    with tw.simulate(sms=16):
        for length in 1, 70, 1200:
            check_attention(randn(1, 1, 4, 128), *randn(2, 1, length, 1, 128))
    assert len({config for config, *_ in choices}) == 1
    assert choices[0][1]["splits"] == 1 < choices[-1][1]["splits"]


def test_a_roomy_cache_takes_little_scratch():
    assert max(tiles * division.decode_splits(tiles, 2**14, 4, True, 132) for tiles in range(1, 2000, 37)) <= 16 * 132


def test_multiprocessors_that_must_stay_free_do(choices):
    q, (k, v) = randn(6, 1, 2, 64), randn(2, 6, 20, 1, 64)
    with tw.simulate(sms=4):
        flash_attn_with_kvcache(q, k, v, sm_margin=1)
    ((config, schedule, _),) = choices
    assert not config.decode_rows
    assert schedule["workers"] == 3

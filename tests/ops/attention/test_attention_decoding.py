"""The schedule for a few queries to a sequence."""

from itertools import product

import pytest
import torch
from attention_oracle import assert_accurate, check_attention, ints, randn
from attention_problems import LAYOUTS, engine_step, random_problem
from sampling import slow

import tilewright as tw
from tilewright._ops import op
from tilewright._ops.attention import division, heuristics, launch
from tilewright.compat.flash_attn_interface import flash_attn_with_kvcache


@pytest.fixture
def choices(monkeypatch):
    """The configuration, the schedule and the count of partial results of each new kind of call."""
    made, choose = [], launch._choose
    monkeypatch.setattr(op, "_plans", {})
    monkeypatch.setattr(launch, "_choose", lambda *args: made.append(choose(*args)) or made[-1])
    return made


IN_CI = [("dense", 128, 1), ("lengths", 128, 3), ("packed", 128, 3), ("cache", 128, 3), ("paged", 128, 1)]


@pytest.mark.parametrize(
    ("layout", "size", "splits"), [x if x in IN_CI else slow(*x) for x in product(LAYOUTS, (40, 128, 192), (1, 3))]
)
def test_layouts_masks_and_scores(device, choices, monkeypatch, layout, size, splits):
    monkeypatch.setattr(division, "_decode_splits", lambda *sizes: splits)
    kind = {"sizes": [(size, size)], "dtypes": [torch.bfloat16], "layouts": [layout], "longest": 500}
    for seed in range(size + splits + 10 * LAYOUTS.index(layout), 1000):
        operands, options = random_problem(seed, device, decodes=True, **kind)
        check_attention(*operands, **options)
        if choices and choices[-1][0].decodes:  # packed queries may be none, or too many
            return
    pytest.fail("no problem took the decoding schedule")


@pytest.mark.parametrize(("queries", "heads"), [(1, 1), slow(1, 9), (3, 21)])
def test_more_splits_than_a_combine_takes_at_once(device, choices, monkeypatch, queries, heads):
    """The second sequence has fewer blocks of keys than splits, and the third has none."""
    monkeypatch.setattr(division, "_decode_splits", lambda *sizes: 19)
    q, (k, v) = randn(3, queries, heads, 128, device=device), randn(2, 3, 1400, 1, 128, device=device)
    options = {"k_lengths": ints([1400, 130, 0], device), "causal": True}
    assert torch.equal(check_attention(q, k, v, **options), tw.attention(q, k, v, **options))
    assert all(config.decodes for config, *_ in choices)


@pytest.mark.parametrize("new_tokens", [[1, 2, 0, 1], [1, 70, 0, 17], [0, 0, 0, 0]], ids=str)
@pytest.mark.parametrize("splits", [1, 4])
def test_a_hint_picks_it_and_may_be_wrong(device, choices, monkeypatch, new_tokens, splits):
    monkeypatch.setattr(division, "_decode_splits", lambda *sizes: splits)
    model = {"heads": 5, "kv_heads": 1, "size": 64, "page": 16, "dtype": torch.bfloat16}
    (q, k, v), options, whole = engine_step([*new_tokens, 1], [1300, 200, 50, 17, 1], device, **model)
    monkeypatch.setattr(heuristics, "_fits_decode", lambda *_: True)
    out = tw.attention(q, k, v, max_q_length=1, **options)
    assert_accurate(out, q, k, v, **options | {"page_table": whole})
    assert choices[0][0].decodes


def test_a_cache_that_grows_keeps_its_kernel(choices):
    with tw.simulate(sms=16):
        for length in 1, 70, 1200:
            check_attention(randn(1, 1, 4, 128), *randn(2, 1, length, 1, 128))
    assert len({config for config, *_ in choices}) == 1
    assert choices[0][1]["places"] == 1 < choices[-1][1]["places"]


def test_a_roomy_cache_takes_little_scratch():
    splits = {tiles: division._decode_splits(tiles, (8, 128), 2**14, 2**13, True, 132) for tiles in range(1, 2000, 37)}
    assert max(tiles * count for tiles, count in splits.items() if count > 1) <= 8 * 132


def test_multiprocessors_that_must_stay_free_do(choices):
    q, (k, v) = randn(6, 1, 2, 64), randn(2, 6, 20, 1, 64)
    with tw.simulate(sms=4):
        flash_attn_with_kvcache(q, k, v, sm_margin=1)
    ((config, schedule, _),) = choices
    assert not config.decodes
    assert schedule["workers"] == 3


@pytest.mark.parametrize("key", [5, 300, 690])
def test_an_infinite_value_stays_infinite_in_any_split(device, monkeypatch, key):
    monkeypatch.setattr(division, "_decode_splits", lambda *sizes: 5)
    monkeypatch.setattr(op, "_plans", {})
    q, (k, v) = randn(1, 1, 4, 64, device=device), randn(2, 1, 700, 1, 64, device=device)
    v[0, key, 0, 3] = torch.inf
    assert (tw.attention(q, k, v)[..., 3] == torch.inf).all()

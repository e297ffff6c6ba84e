"""int8 attention, against its definition written out for one row at a time."""

import numpy as np
import pytest
import torch

from tilewright._ops.attention_int8 import Int8Attention

GUARD = 77
SCALES = {"scale": 2.0**-10, "weight_scale": 300.0, "out_scale": 0.004}


def saturated(x):
    return np.clip(np.rint(x), -128, 127)


def right_row(q, k, v, position, slope, scale, weight_scale, out_scale, causal=False, window=None, softcap=None):
    """None if a weight is so near a tie that two sound softmaxes may differ."""
    keys = np.arange(len(k))
    keep = (keys <= position) | (not causal)
    if window:
        keep &= (position - window[0] <= keys) & (keys <= position + window[1])
    if not keep.any():
        return np.zeros(v.shape[1])
    scores = (k @ q).astype(np.float32) * np.float32(scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    scores = (scores - np.float32(slope) * abs(position - keys).astype(np.float32))[keep].astype(np.float64)
    weights = np.exp(scores - scores.max())
    weights *= weight_scale / weights.sum()
    if (saturated(weights * (1 - 2**-16)) != saturated(weights * (1 + 2**-16))).any():
        return None
    return saturated((saturated(weights) @ v[keep]).astype(np.float32) * np.float32(out_scale))


def check(device, q_lengths, k_lengths, size=64, value_size=64, heads=2, kv_heads=1, slopes=None, **options):
    """Packed sequences of full-range data, behind and before rows that belong to none."""
    options = SCALES | options
    q_starts, k_starts = (np.cumsum([3, *lengths]) for lengths in (q_lengths, k_lengths))
    shapes = (q_starts[-1] + 5, heads, size), (k_starts[-1] + 5, kv_heads, size), (k_starts[-1], kv_heads, value_size)
    q, k, v = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in shapes)
    out = torch.full((len(q), heads, value_size), GUARD, dtype=torch.int8, device=device)
    Int8Attention(
        q.to(device), k.to(device), v.to(device), out,
        q_starts=torch.tensor(q_starts, dtype=torch.int32, device=device),
        k_starts=torch.tensor(k_starts, dtype=torch.int32, device=device),
        alibi_slopes=slopes and torch.tensor(slopes, device=device), **options,
    )()  # fmt: skip
    q, k, v, out = (x.cpu().numpy().astype(np.float64) for x in (q, k, v, out))
    assert (out[:3] == GUARD).all() and (out[-5:] == GUARD).all()
    checked = 0
    for index, (queries, keys) in enumerate(zip(q_lengths, k_lengths, strict=True)):
        own = slice(k_starts[index], k_starts[index + 1])
        for i, head in np.ndindex(queries, heads):
            token, kv_head, slope = q_starts[index] + i, head * kv_heads // heads, slopes[head] if slopes else 0
            right = right_row(q[token, head], k[own, kv_head], v[own, kv_head], i + keys - queries, slope, **options)
            if right is not None:
                assert np.array_equal(out[token, head], right), (index, i, head)
                checked += 1
    assert checked > 0.95 * sum(q_lengths) * heads
    return out[3:-5]


def test_ragged_sequences(device):
    out = check(device, [1, 0, 130, 5, 70], [1, 9, 300, 0, 129])
    assert len(np.unique(out)) > 100


def test_four_consumers_and_rings_that_wrap(device):
    check(device, [250, 230], [700, 130], heads=1)


def test_three_consumers_with_a_causal_mask(device):
    check(device, [190, 170], [190, 100], size=32, value_size=16, causal=True, scale=0.0013)


def test_a_window_with_changed_scores(device):
    check(device, [200], [400], size=128, value_size=128, window=(70, 20), softcap=20.0, slopes=[0.25, 0.01])


@pytest.mark.parametrize(("size", "value_size"), [(5, 40), (512, 200)])
def test_head_sizes(device, size, value_size):
    check(device, [40, 3], [140, 20], size, value_size, heads=1)


def test_weights_and_outputs_saturate(device):
    out = check(device, [30], [3], weight_scale=512.0, out_scale=0.02)
    assert (out.min(), out.max()) == (-128, 127)


@pytest.mark.parametrize("scale", [0.0, -0.002, 1.0, 1e20])
def test_any_finite_scale(device, scale):
    check(device, [20], [150], scale=scale)

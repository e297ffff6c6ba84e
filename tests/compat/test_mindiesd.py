import pickle

import pytest
import torch
from attention_oracle import assert_accurate, randn

from tilewright.compat.mindiesd import attention_forward
from tilewright.compat.mindiesd.utils.exception import ParametersInvalid

MANUAL = {"opt_mode": "manual", "op_type": "ascend_laser_attention", "layout": "BNSD"}


def test_only_head_first_changes_the_axes(device):
    q, k, v = (randn(2, length, 3, 64, device=device) for length in (70, 33, 33))
    out = attention_forward(q, k, v, **MANUAL)
    assert_accurate(out, q, k, v)
    heads_first = attention_forward(*(x.transpose(1, 2) for x in (q, k, v)), head_first=True)
    assert torch.equal(heads_first.transpose(1, 2), out)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("shape", "dtype"), [((70, 33), torch.bool), ((2, 1, 70, 33), torch.float32)])
def test_a_mask_keeps_where_it_is_not_zero(device, fused, shape, dtype):
    q, k, v = (randn(2, length, 3, 64, device=device) for length in (70, 33, 33))
    keep = torch.rand(shape, device=device) < 0.5
    out = attention_forward(q, k, v, (keep * -0.25).to(dtype), 0.3, fused, **MANUAL)
    assert_accurate(out, q, k, v, mask=keep, scale=0.3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("query", {"query": None}),
        ("query", {"query": torch.zeros(1, 4, 2, 8, dtype=torch.int8)}),
        ("key", {"key": randn(4, 2, 8)}),
        ("value", {"value": randn(1, 5, 2, 8)}),
        ("attn_mask", {"attn_mask": [[1]]}),
        ("attn_mask", {"attn_mask": torch.ones(4, 5)}),
        ("scale", {"scale": 1}),
        ("fused", {"fused": 1}),
        ("opt_mode", {"opt_mode": "fast"}),
        ("op_type", MANUAL | {"op_type": "laser"}),
        ("layout", MANUAL | {"layout": "SBH"}),
    ],
)
def test_bad_arguments_raise_upstreams_error(name, changes):
    x = randn(1, 4, 2, 8)
    with pytest.raises(ParametersInvalid, match=rf"^\[MIE06E000001\] Parameters invalid\. {name} ") as caught:
        attention_forward(**{"query": x, "key": x, "value": x} | changes)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_environment_overrides_the_operator_in_manual_mode_alone(monkeypatch):
    x = randn(1, 4, 2, 8)
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", "unknown")
    assert_accurate(attention_forward(x, x, x, layout="unread"), x, x, x)
    with pytest.raises(ParametersInvalid, match="MINDIE_SD_FA_TYPE"):
        attention_forward(x, x, x, **MANUAL)

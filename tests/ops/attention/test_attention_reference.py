"""The plain PyTorch form, which serves CPU tensors."""

import pytest
import torch
import torch.nn.functional as F
from attention_oracle import E4M3, check_attention, oracle, randn
from attention_problems import random_problem

from tilewright._ops.attention import reference
from tilewright._ops.attention.call import Call
from tilewright._ops.attention.torch_ops import plain_attention_op


@pytest.mark.parametrize("seed", range(80))
def test_follows_the_definition(seed, monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 500)
    dtypes = [torch.float16, torch.bfloat16, E4M3]
    operands, options = random_problem(seed, "cpu", sizes=[(8, 8), (13, 5)], dtypes=dtypes, longest=40)
    check_attention(*operands, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_float64_and_the_oracle_agree_with_pytorch(causal):
    q, k, v = (randn(2, 33, heads, 16, dtype=torch.float64) for heads in (4, 2, 2))
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)
    out, _ = plain_attention_op.call(Call(q, k, v, right=0 if causal else -1))
    torch.testing.assert_close(out, expected, atol=1e-12, rtol=0)
    torch.testing.assert_close(oracle(q, k, v, causal=causal)[0], expected, atol=1e-12, rtol=0)

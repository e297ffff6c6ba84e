"""The kernel, on random problems."""

import pytest
import torch
from attention_oracle import E4M3, check_attention, randn
from attention_problems import random_problem
from sampling import seeds

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("seed", seeds(8, 24))
def test_layouts_masks_and_scores(device, seed):
    operands, options = random_problem(seed, device, sizes=[(64, 64)], dtypes=[torch.bfloat16])
    check_attention(*operands, **options)


@pytest.mark.parametrize("sizes", [(1, 3), (32, 16), (40, 40), (59, 80), (96, 111), (160, 160), (192, 128), (256, 256)])
def test_head_sizes(device, sizes):
    operands, options = random_problem(sum(sizes), device, sizes=[sizes], dtypes=HALVES, extras=False)
    check_attention(*operands, **options)


@pytest.mark.parametrize("seed", seeds(3, 5))
def test_float8(device, seed):
    operands, options = random_problem(seed, device, sizes=[(64, 64), (40, 40), (128, 128)], dtypes=[E4M3])
    check_attention(*operands, out_dtype=[torch.bfloat16, torch.float16, E4M3][seed % 3], **options)


def test_wide_heads_on_one_consumer(device):
    check_attention(*randn(3, 1, 40, 1, 384, device=device))


@pytest.mark.parametrize("seed", seeds(2, 6))
def test_wide_heads(device, seed):
    sizes = [(512, 512), (512, 512), (320, 264), (64, 512), (512, 100), (512, 512)][seed]
    operands, options = random_problem(seed, device, sizes=[sizes], dtypes=[torch.bfloat16], longest=200)
    check_attention(*operands, **options)

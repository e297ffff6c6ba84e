"""`tw.top_indices` against a stable sort in float64."""

import math
import random

import pytest
import torch
from indexer_problems import EXTREMES, best_positions, ints
from sampling import seeds

import tilewright as tw
from tilewright._kernels.indexer.topk import CAPACITY, LONG_ROWS

SPECIAL = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38])

DISTRIBUTIONS = {
    "normal": torch.randn,
    "negative": lambda n: -torch.rand(n) - 5,
    "any bits": lambda n: torch.randint(-(2**31), 2**31, (n,)).int().view(torch.float32),
    "few values": lambda n: torch.randint(-20, 20, (n,)).float(),
    "constant": lambda n: torch.full((n,), 2.5),
    "special": lambda n: SPECIAL[torch.randint(len(SPECIAL), (n,))],
    "zeros of both signs": lambda n: SPECIAL[torch.randint(4, 6, (n,))],
    "mostly -inf": lambda n: torch.randn(n).masked_fill(torch.rand(n) < 0.995, -math.inf),
    "neighbouring floats": lambda n: 1 + torch.randint(3000, (n,)) * 2.0**-23,
    "ascending": lambda n: torch.arange(n).float(),
    "one burst": lambda n: torch.randn(n) + 9 * ((torch.arange(n) - n // 3).abs() < 150),
}


def check(scores, count, starts=None, ends=None):
    """Inside a larger tensor, all the rest of which must stay as it was."""
    around = torch.full((len(scores) + 2, count + 3), -7, dtype=torch.int32, device=scores.device)
    expected, out = around.clone(), around[1:-1, 1:-2]
    expected[1:-1, 1:-2] = best_positions(scores, count, starts, ends)
    assert tw.top_indices(scores, count, starts=starts, ends=ends, out=out) is out
    assert torch.equal(around, expected)


def every_distribution(width, device):
    return torch.stack([draw(width) for draw in DISTRIBUTIONS.values()]).to(device)


def random_problem(seed, device, rows, longest):
    rng = random.Random(seed)
    width, dtype = rng.randint(1, longest), (torch.float32, torch.bfloat16, torch.float32, torch.float16)[seed % 4]
    first, pitch = rng.choice([(0, width + -width % 8), (0, width + -width % 8), (1, width + 3)])
    draws = rng.choices(list(DISTRIBUTIONS.values()), k=rows)
    scores = torch.stack([draw(pitch) for draw in draws]).to(device, dtype)[:, first : first + width]

    def bounds(low, high):
        values = [rng.choice(EXTREMES) if rng.random() < 0.15 else rng.randint(low, high) for _ in range(rows)]
        return ints(values, device) if rng.random() < 0.8 else None

    count = rng.choice([1, 2048, rng.randint(1, 700), rng.randint(1, width)])
    return scores, count, bounds(0, width // 3), bounds(width // 4, width + 5)


@pytest.mark.parametrize("width", [700, CAPACITY + 1000], ids=["all are candidates", "sampled"])
def test_every_distribution(device, width):
    check(every_distribution(width, device), 200)


@pytest.mark.parametrize("seed", seeds(in_ci=2, in_all=12))
def test_random_problems(device, seed):
    check(*random_problem(seed, device, rows=5, longest=12000))


@pytest.mark.parametrize("seed", range(8))
def test_the_plain_form(seed):
    check(*random_problem(seed, "cpu", rows=9, longest=3000))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 13, 29, 50, 130, 300])
@pytest.mark.parametrize("seed", range(100, 108))
def test_large_random_problems(seed, rows):
    check(*random_problem(seed + 8 * rows, "cuda", rows, longest=min(4_000_000 // rows, 1_200_000)))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [512, 2048, 20000])
def test_long_rows_have_the_values_of_torch_topk(count):
    scores = every_distribution(262144, "cuda")
    check(scores, count)
    found = scores.gather(1, tw.top_indices(scores, count).long())
    expected = scores.topk(count).values
    torch.testing.assert_close(*(x.cpu().sort().values for x in (found, expected)), rtol=0, atol=0, equal_nan=True)


def test_a_cluster_shares_a_row(device):
    """The second row is too short for the second block to have a part."""
    scores = torch.stack([DISTRIBUTIONS["few values"](17000), torch.randn(17000)]).to(device)
    with tw.simulate(sms=4, seed=2):
        check(scores, 300, ints([5, 9], device), ints([16999, 400], device))


@pytest.mark.slow
def test_a_long_row_has_a_larger_sample(device):
    with tw.simulate(sms=16):
        check(torch.randn(1, LONG_ROWS[0] + 77, device=device), 2048)


def test_a_sample_that_misleads(device):
    """The sample has a quarter of this row. Only sampled columns score high, so too few scores reach its threshold."""
    width, runs = CAPACITY + 512, torch.arange(512)
    sampled = (runs * 17 + runs * 157 % 256 * 13 // 256)[:, None] + torch.arange(4)
    scores = torch.rand(1, width)
    scores[0, sampled.flatten()] += 1
    check(scores.to(device), 1500)


@pytest.mark.parametrize("simulated", [True, False])
def test_slots_of_a_paged_cache(device, simulated):
    scores, ends = torch.randn(4, 100, device=device), ints([100, 99, 12, 0], device)
    table = ints([[7, 2**31 - 1, 0, -1, 3, 9], [4, 1, 2, 5, 6, 8]], device)
    expected = best_positions(scores, 60, ends=ends).tolist()
    for row, positions in enumerate(expected):
        pages = [*table[row // 2].tolist(), -1]
        slots = [pages[position // 16] * 16 + position % 16 for position in positions]
        expected[row] = [
            slot if at >= 0 and 0 <= slot < 2**31 else -1 for at, slot in zip(positions, slots, strict=True)
        ]
    with tw.simulate(target="sm_90a" if simulated else "sm_80"):
        assert tw.top_indices(scores, 60, ends=ends, page_table=table, page_size=16).tolist() == expected


def test_odd_shapes(device):
    check(torch.randn(300, 2, device=device).T, 40)
    check(torch.randn(2, 0, device=device), 3)
    check(torch.randn(2, 5, device=device), 5)
    assert tw.top_indices(torch.randn(0, 9, device=device), 4).shape == (0, 4)
    assert tw.top_indices(torch.randn(2, 9, device=device), 0).shape == (2, 0)

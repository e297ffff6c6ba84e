"""`tw.index_scores` against float64 PyTorch."""

import math
import random

import pytest
import torch
from indexer_problems import E4M3, EXTREMES, ints, scoring
from sampling import seeds

import tilewright as tw


def random_problem(seed, device, longest, most_queries):
    """Ranges of every kind, with some that no tensor could hold."""
    rng = random.Random(seed)
    page_size = (0, 64, 0, 32, 0, 128)[seed % 6]
    heads, head_dim = rng.choice([(64, 128), (64, 128), (32, 128), (32, 64), (5, 32), (128, 64), (136, 32)])
    batch, queries = (rng.randint(1, 4), rng.randint(1, 5)) if page_size else (1, rng.randint(1, most_queries))
    keys = page_size * rng.randint(1, longest // page_size) if page_size else rng.randint(1, longest)

    def bounds(low, high):
        def bound():
            return rng.choice(EXTREMES) if rng.random() < 0.15 else rng.randint(low, high)

        return [[bound() for _ in range(queries)] for _ in range(batch)]

    starts = bounds(0, keys // 2) if rng.random() < 0.6 else None
    problem = scoring(device, bounds(keys // 3, keys + 9), keys, starts, heads, head_dim, page_size)
    options = {"width": rng.choice([None, rng.randint(1, keys + 70)]), "clean": rng.random() < 0.5}
    return problem, options | {"dtype": rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])}


@pytest.mark.parametrize("seed", seeds(in_ci=6, in_all=24))
def test_random_problems(device, seed):
    problem, options = random_problem(seed, device, longest=260, most_queries=20)
    problem.check(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 136))
def test_large_random_problems(seed):
    problem, options = random_problem(seed, "cuda", longest=9000, most_queries=300)
    problem.check(**options)


@pytest.mark.parametrize("seed", range(12))
def test_the_plain_form(seed):
    problem, options = random_problem(seed, "cpu", longest=260, most_queries=20)
    problem.check(**options)


@pytest.mark.parametrize(
    ("ends", "keys", "page_size"),
    [([range(590, 607)], 640, 0), ([[1080], [70], [0], [300]], 1088, 32), ([[2200, 2201]], 2240, 64)],
    ids=["prefill", "uneven sequences", "more pages than lanes"],
)
def test_one_block_wraps_its_pipelines(device, ends, keys, page_size):
    problem = scoring(device, [list(row) for row in ends], keys, heads=32, head_dim=32, page_size=page_size)
    with tw.simulate(sms=1, seed=1):
        problem.check(clean=True)


def test_more_tiles_than_threads(device):
    """Each thread of the scheduler then measures several."""
    ends = [[64 * (sequence % 97 == 3)] for sequence in range(700)]
    scoring(device, ends, 64, heads=8, head_dim=32, page_size=64).check()


@pytest.mark.parametrize("page_size", [0, 64])
def test_real_values(device, page_size):
    """The tensor cores keep some 14 bits of a float8 product's sums."""
    problem = scoring(device, [[100, 127, 128]], 128, page_size=page_size)
    problem.q, problem.weights = torch.randn(problem.q.shape, device=device).to(E4M3), torch.randn(3, 64, device=device)
    found, expected = problem.run(clean=True), problem.expected(128, -math.inf)
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-3 * expected[2].abs().max().item())


def test_pages_that_the_cache_lacks_hold_zeros(device):
    problem = scoring(device, [[448]], 448, page_size=64)
    problem.page_table[0, 1:] = ints([*EXTREMES, len(problem.cache)], device)
    problem.scales[:, 64:] = 0
    problem.check()


def test_a_nan_reaches_only_its_own_scores(device):
    problem = scoring(device, [[70, 80, 90]], 100)
    problem.keys.view(torch.uint8)[0, 75:] = 0x7F
    problem.scales[0, 85:] = math.nan
    problem.q.view(torch.uint8)[0, 1, 3, 5] = 0x7F
    problem.check()
    assert problem.run()[0, :70].isfinite().all()


@pytest.mark.parametrize("page_size", [0, 64])
def test_strided_views(device, page_size):
    def inside(x, before, after):
        """A view with gaps between its rows."""
        wide = x.new_zeros(*x.shape[:-1], before + x.shape[-1] + after)
        return wide[..., before : before + x.shape[-1]].copy_(x)

    batch = 2 if page_size else 1
    problem = scoring(device, [[90, 128, 60]] * batch, 128, [[3, 0, 7]] * batch, page_size=page_size)
    problem.q, problem.weights = inside(problem.q, 16, 0), inside(problem.weights, 1, 0)
    problem.starts, problem.ends = (x.repeat_interleave(2, 1)[:, ::2] for x in (problem.starts, problem.ends))
    if page_size:
        problem.cache = inside(problem.cache.flatten(1), 32, 16).unflatten(1, problem.cache.shape[1:])
        problem.page_table = problem.page_table.T.contiguous().T
    else:
        problem.keys, problem.scales = inside(problem.keys, 3, 0), inside(problem.scales, 1, 0)
    problem.check()


def test_scales_are_one_by_default(device):
    problem = scoring(device, [[50, 70]], 70)
    problem.scales.fill_(1)
    found = tw.index_scores(problem.q[0], problem.keys[0], problem.weights, ends=problem.ends[0], clean=True)
    assert torch.equal(found.double(), problem.expected(70, -math.inf))


def test_empty_problems(device):
    scoring(device, [[5, 0]], 0).check(width=7, clean=True)
    assert scoring(device, [[]], 9).run().shape == (0, 9)
    problem = scoring(device, [[40]], 64, page_size=64)
    problem.cache = problem.cache[:0]
    problem.scales.zero_()
    problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [0, 64])
def test_a_graph_replays_with_new_lengths(page_size):
    problem = scoring("cuda", [[1, 2, 3]] * (40 if page_size else 1), 16384, page_size=page_size)
    problem.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        scores = problem.run(clean=True)
        best = tw.top_indices(scores, 512, ends=problem.ends.flatten())
    for longest in 16384, 300, 9000:
        problem.ends.random_(longest // 2, longest)
        graph.replay()
        assert torch.equal(scores.double(), problem.expected(16384, -math.inf))
        assert torch.equal(best, tw.top_indices(scores.cpu(), 512, ends=problem.ends.flatten().cpu()).cuda())

"""`tw.latent_attention`, against float64."""

import math
import random

import pytest
import torch
from latent_problems import E4M3, dense, garbage, guarded, ints, sinks
from sampling import slow

import tilewright as tw
from tilewright._ops.mla_decode.call import Dense
from tilewright._ops.mla_decode.torch_ops import dense_op

BF16, FP16 = torch.bfloat16, torch.float16


def run(problem, **changes):
    return tw.latent_attention(problem.q, problem.cache, **problem.options | changes)


def check(problem):
    with guarded(problem.q) as out:
        problem.check(*run(problem, out=out))


def drawn(seed, device, most_sequences, most_keys, pages=(64, 64, 128, None, 1, 16, 53)):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 64, *[rng.randint(1, most_keys)] * 5]) for _ in range(rng.randint(1, most_sequences))]
    kv_heads, group = rng.choice([(1, 1), (1, 8), (1, 16), (1, 63), (1, 128), (2, 9), (3, 1)])
    queries = rng.choice([1, 2, [rng.choice([0, 1, 1, 2, 1 + 100 // group]) for _ in lengths]])
    options = {"causal": rng.random() < 0.7, "page": rng.choice(pages), "batch_invariant": rng.random() < 0.2}
    if rng.random() < 0.4:
        options |= {"sink": sinks(kv_heads * group, device), "scale": 0.2}
    return dense(device, lengths, queries, kv_heads * group, kv_heads, **options)


@pytest.mark.parametrize("seed", range(8))
def test_random_batches(device, seed):
    check(drawn(seed, device, 3, 260))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 160))
def test_random_batches_that_fill_the_gpu(seed):
    check(drawn(seed, "cuda", [4, 40, 300][seed % 3], [30000, 3000, 400][seed % 3]))


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_on_plain_pytorch(seed):
    check(drawn(seed, "cpu", 3, 1100 if seed == 0 else 100))


def formats(device, size, dtype, cache_dtype):
    names = ["q_scale"] * (dtype == E4M3) + ["cache_scale"] * (cache_dtype == E4M3)
    scales = {name: torch.tensor([0.7 + index], device=device) for index, name in enumerate(names)}
    return dense(device, [200, 3], 2, 8, size=size, dtype=dtype, cache_dtype=cache_dtype, **scales)


FORMATS = [(576, E4M3, E4M3), (512, FP16, FP16)]
MORE_FORMATS = [(576, BF16, E4M3), (576, FP16, FP16), (512, BF16, BF16), (512, E4M3, E4M3), (512, BF16, E4M3)]


@pytest.mark.parametrize("form", [*FORMATS, *map(slow, MORE_FORMATS)], ids=str)
def test_formats(device, form):
    check(formats(device, *form))


@pytest.mark.parametrize("form", FORMATS + MORE_FORMATS, ids=str)
def test_formats_on_plain_pytorch(form):
    check(formats("cpu", *form))


def test_rotary_columns_that_lie_apart(device):
    problem = dense(device, [130], heads=8)
    (q, q_rotary), (cache, cache_rotary) = ([y.clone() for y in x.split(512, -1)] for x in (problem.q, problem.cache))
    problem.check(*tw.latent_attention(q, cache, q_rotary=q_rotary, cache_rotary=cache_rotary, **problem.options))


def test_more_sequences_than_a_block_lists_at_once(device):
    count = 40 if device.type == "cpu" else 3000
    check(dense(device, [2] * count, [int(index % 8 != 3) for index in range(count)][::-1], heads=2))


def test_one_sequence_split_over_many_blocks(device):
    problem = dense(device, [64 * 19 + 5], heads=3, sink=sinks(3, device))
    with tw.simulate(sms=11):
        check(problem)


@pytest.mark.parametrize("scale", [1.0, 300.0])
def test_scores_that_rise_steeply(device, scale):
    problem = dense(device, [330], heads=4, page=None, scale=scale)
    problem.cache[0, :330] = problem.keys[0] = (
        problem.keys[0] * torch.linspace(0.1, 3, 330).to(problem.q)[:, None, None]
    )
    check(problem)


def test_batch_invariant_bits(device):
    problem = dense(device, [400, 70], heads=8, batch_invariant=True)
    first = {name: problem.options[name][:1] for name in ("k_lengths", "page_table")}
    alone = tw.latent_attention(problem.q[:1], problem.cache, **problem.options | first)
    for own, in_batch in zip(alone, run(problem), strict=True):
        assert torch.equal(own, in_batch[:1])


@pytest.mark.parametrize("page", [64, 16])
def test_tables_may_hold_anything(device, page):
    problem = dense(device, [70, 70, 70], [1, 2, 1], heads=4, page=page)
    problem.cache.nan_to_num_(1)
    tables = {"k_lengths": ints([2**31 - 1, -(2**31), 100], device), "q_starts": ints([-5, 2, 2**31 - 1, 1], device)}
    with guarded(problem.q) as out:
        run(problem, page_table=garbage(3, 128 // page).to(device), out=out, **tables)
        assert not out.any()  # a page that does not exist reads as zeros


def test_starts_past_the_queries_count_as_their_end(device):
    problem = dense(device, [9, 20], [1, 2], heads=4)
    problem.check(*run(problem, q_starts=ints([0, 1, 9], device)))


def test_starts_past_the_queries_on_plain_pytorch():
    test_starts_past_the_queries_count_as_their_end("cpu")


def test_no_pages_and_no_queries(device):
    q, cache = torch.randn(2, 1, 4, 576, device=device).bfloat16(), torch.empty(0, 64, 1, 576, device=device).bfloat16()
    tables = {"k_lengths": ints([5, 0], device), "page_table": ints([[], []], device)}
    out, lse = tw.latent_attention(q, cache, **tables, return_lse=True)
    assert not out.any() and (lse == math.inf).all()
    assert tw.latent_attention(q[:, :0], cache, **tables).shape == (2, 0, 4, 512)


def test_scratch_does_not_grow_with_the_queries():
    def scratch(queries):
        q, cache = (
            torch.empty(shape, dtype=BF16, device="meta") for shape in [(4, queries, 128, 576), (4, 9000, 1, 576)]
        )
        plan = dense_op.plan(Dense(q, cache))
        return sum(x.nbytes for x in plan.stand_ins[-len(plan.allocations) + 1 :])

    assert 0 < scratch(4096) <= scratch(1) < 18 << 20


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    problem, graph = dense("cuda", [3000] * 5, 2, 32), torch.cuda.CUDAGraph()
    all_keys = problem.keys
    run(problem)
    with torch.cuda.graph(graph):
        results = run(problem)
    for lengths in [3000, 0, 1, 2999, 64], [5, 5, 5, 5, 5], [0, 0, 3000, 0, 0]:
        problem.options["k_lengths"].copy_(ints(lengths, "cuda"))
        problem.keys = [keys[:length] for keys, length in zip(all_keys, lengths, strict=True)]
        graph.replay()
        problem.check(*results)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("q", empty(2, 1, 4, 128), "last dimension of 512 or 576"),
        ("q", empty(2, 1, 4, 577)[..., 1:], "16-byte boundaries"),
        ("cache", empty(3, 64, 1, 576, dtype=FP16), "dtype"),
        ("cache", empty(3, 64, 3, 576), "divides"),
        ("k_lengths", ints([1], "cpu"), r"shape \[2\]"),
        ("page_table", empty(2, 1, dtype=torch.int64), "dtype"),
        ("cache_scale", torch.ones(1), "unless the cache is"),
        ("scale", -1.0, "positive"),
        ("sink", torch.ones(5), r"shape \[4\]"),
        ("out", empty(2, 1, 4, 576), "shape"),
    ],
)
def test_a_bad_argument_is_named(name, value, problem):
    with pytest.raises(ValueError, match=f"^{name} must .*{problem}"):
        tw.latent_attention(**{"q": empty(2, 1, 4, 576), "cache": empty(3, 64, 1, 576), name: value})

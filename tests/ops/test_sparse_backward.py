"""Sparse attention's gradients, against autograd through its definition."""

import random
from unittest import mock

import pytest
import torch
from attention_gradients import assert_accurate_gradients, gradients
from sparse_problems import by_definition, problem

import tilewright as tw
from tilewright._ops import op
from tilewright._ops.mla import backward


def check(made, with_lse):
    made = made.but(q=made.q * 4, kv=made.kv * 4)
    tensors = [x for x in (made.q, made.kv, made.sink) if x is not None]
    dout = torch.randn(*made.q.shape[:2], 512).to(made.q)
    dlse = torch.randn(made.q.shape[:2]).to(made.q.device) if with_lse else None
    if with_lse and made.sink is not None:
        tensors[2] = made.sink.nan_to_num(posinf=5)

    def ours(q, kv, sink=None):
        return made.but(q=q, kv=kv, sink=sink).run()[::2]

    found = gradients(ours, tensors, dout, dlse)
    exact, plain = (
        gradients(lambda *x: by_definition(made, *x), [x.to(dtype) for x in tensors], dout, dlse)
        for dtype in (torch.float64, torch.bfloat16)
    )
    assert_accurate_gradients(found, exact, plain, "q kv")
    if made.sink is not None:
        assert (found[2] - exact[2]).norm() <= 2**-6 * exact[2].norm() + 1e-6


def check_random(seed, device, most_queries, most_slots):
    rng = random.Random(seed)
    sizes = {
        "queries": rng.randint(1, most_queries),
        "heads": rng.choice([16, 64, 72, 128]),
        "size": rng.choice([512, 576]),
    }
    sizes |= {"rows": rng.randint(1, 300), "topk": rng.randint(1, most_slots), "dead": rng.choice([0, 0.3])}
    check(problem(device, **sizes, lengths=rng.random() < 0.5, sink=rng.random() < 0.5), rng.random() < 0.4)


@pytest.mark.parametrize("seed", range(10))
def test_random_problems_in_plain_pytorch(seed):
    check_random(seed, "cpu", 5, 100)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_problems_on_the_gpu(seed):
    check_random(seed, "cuda", 300, 700)


@pytest.mark.parametrize("size", [576, pytest.param(512, marks=pytest.mark.slow)])
def test_repeated_dead_and_cut_slots(device, size):
    made = problem(device, queries=2, heads=24, size=size, rows=40, topk=270, dead=0.2, sink=True)
    check(made.but(lengths=torch.tensor([265, 0], dtype=torch.int32, device=device)), with_lse=True)


@pytest.mark.parametrize("lengths", [[290, 0, 1, 999, 3], pytest.param(None, marks=pytest.mark.slow)], ids=str)
def test_slots_sorted_by_row(device, lengths):
    """The schedule of a cache that exceeds L2, on a small one."""
    made = problem(device, queries=5, heads=16, size=512, rows=70, topk=300, dead=0.5)
    with mock.patch.object(backward, "L2_BYTES", 0), mock.patch.object(op, "_plans", {}):
        check(made.but(lengths=lengths and torch.tensor(lengths, dtype=torch.int32, device=device)), with_lse=False)


@pytest.mark.gpu
def test_a_cache_that_exceeds_l2():
    check(problem("cuda", queries=301, heads=64, size=576, rows=20000, topk=600, dead=0.1), with_lse=False)


def test_a_sink_that_takes_all_weight_leaves_the_gradient_of_lse(device):
    made = problem(device, queries=1, heads=16, size=512, rows=20, topk=20)
    check(made.but(sink=torch.tensor([200.0, 0], device=device).repeat(8)), with_lse=True)


def test_it_says_so_when_it_cannot_be_deterministic():
    made = problem("cpu")
    out = tw.sparse_attention(made.q, made.kv.requires_grad_(), made.indices, scale=1.0)[0]
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="no fixed order"):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)

"""`tw.sparse_attention` on packed FP8 caches, and `tw.store_latent`, against float64."""

import math
import random

import pytest
import torch
from latent_problems import E4M3, PACKED, empty_packed, guarded, ints, parts_of, sinks, sparse, unpacked
from sampling import slow

import tilewright as tw
from tilewright._ops.mla_decode.call import Sparse
from tilewright._ops.mla_decode.torch_ops import packed_op

V32, V4 = (656, False), (584, True)  # the bytes of a token, and whether there is a second cache
KINDS = [V32, V4, (528, False), (656, True), (584, False), (528, True)]


def run(problem, **changes):
    return tw.sparse_attention(problem.q, problem.kv, problem.indices, **problem.options | changes)


def check(problem):
    with guarded(problem.q) as out:
        problem.check(*run(problem, out=out))


def drawn(seed, device, kind, most_queries, most_slots):
    rng, pages = random.Random(seed), [1, 2, 53, 64, 256]
    heads = rng.choice([1, 8, 16, 64, 72, 128])
    options = {"dead": rng.choice([0, 0.1, 0.9]), "cut": rng.random() < 0.5, "page": rng.choice(pages)}
    if rng.random() < 0.5:
        options["sink"] = sinks(heads, device)
    if kind[1]:
        options["extra"] = rng.randint(1, most_slots // 2), rng.choice(pages)
    return sparse(device, rng.randint(1, most_queries), rng.randint(1, most_slots), heads, kind[0], **options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [V32, V4, *map(slow, KINDS[2:])], ids=str)
def test_random_problems(device, kind, seed):
    check(drawn(seed, device, kind, 3, 200))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 160))
def test_random_problems_that_fill_the_gpu(seed):
    check(drawn(seed, "cuda", KINDS[seed % 6], *[(6, 4000), (150, 2100), (1500, 130)][seed // 6 % 3]))


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_on_plain_pytorch(seed):
    check(drawn(seed, "cpu", KINDS[seed % 6], 3, 200))


def test_a_query_that_is_split_over_both_caches(device):
    check(sparse(device, 1, 300, token_bytes=584, extra=(330, 2), sink=sinks(16, device)))


@pytest.mark.parametrize(("topk", "dead"), [(0, 0), (70, 1)])
def test_no_live_slot(device, topk, dead):
    out, max_logits, lse = run(sparse(device, 2, topk, dead=dead))
    assert not out.any() and (max_logits == -math.inf).all() and (lse == math.inf).all()


def test_every_code_is_read_exactly(device):
    """With one key, the output is that key."""
    cache = empty_packed(1, 1, 656, device)
    codes, scales, rotary = parts_of(cache)
    finite = torch.arange(512, device=device).to(torch.uint8)
    codes.copy_(finite.masked_fill(finite & 127 == 127, 0))
    scales.copy_(torch.tensor([1.0, 2.0**-100, 1.5, 2.0**100]).view(torch.uint8))
    rotary.zero_()
    q = torch.zeros(1, 1, 576, device=device).bfloat16()
    out, *_ = tw.sparse_attention(q, cache, ints([[[0]]], device), scale=1.0)
    assert torch.equal(out[0], unpacked(cache)[:, :512].bfloat16())


def test_scratch_does_not_grow_with_the_queries():
    def scratch(queries):
        q, kv = torch.empty(queries, 64, 576, device="meta"), torch.empty(9, 64, 1, 656, device="meta")
        plan = packed_op.plan(Sparse(q.bfloat16(), kv.byte(), torch.empty(queries, 1, 2048, device="meta").int(), 1.0))
        return sum(x.nbytes for x in plan.stand_ins[len(plan.stand_ins) - len(plan.allocations) + 3 :])

    assert max(map(scratch, (150, 4096, 32768))) <= scratch(1) < 18 << 20


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    problem, graph = sparse("cuda", 9, 1024, 64, 584, extra=(512, 2)), torch.cuda.CUDAGraph()
    lengths = problem.options["lengths"] = ints([1024] * 9, "cuda")
    run(problem)
    with torch.cuda.graph(graph):
        results = run(problem)
    for most in 1024, 3, 300:
        lengths.random_(0, most)
        graph.replay()
        problem.check(*results)


def check_store(place, token_bytes):
    size, code_count, block = PACKED[token_bytes]
    rows = (torch.randn(7, size + 8) * 10.0 ** torch.arange(-18, 24, 6)[:, None]).bfloat16().to(place)[:, :size]
    rows[1, :block], rows[3, :block], rows[3, 0] = 0, 1, 448
    cache, slots = empty_packed(3, 5, token_bytes, place), torch.tensor([14, 0, -1, 5, 15, 9, 3], device=place)
    tw.store_latent(rows, cache, slots.int() if token_bytes == 584 else slots)

    kept, rows, cache, slots = [0, 1, 3, 5, 6], rows.cpu(), cache.cpu(), slots.cpu()
    blocks = rows[kept, :code_count].double().unflatten(1, (-1, block))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-126).exp2()
    values = ((blocks / scales).float().to(E4M3).double() * scales).flatten(1)
    found = unpacked(cache)[slots[kept]]
    torch.testing.assert_close(found, torch.cat([values, rows[kept, code_count:]], 1), rtol=0, atol=0)
    others = [slot for slot in range(15) if slot not in slots.tolist()]
    assert all((part.flatten(0, 1)[others] == 255).all() for part in parts_of(cache))


@pytest.mark.parametrize("token_bytes", PACKED)
def test_store(device, token_bytes):
    check_store(device, token_bytes)


@pytest.mark.parametrize("token_bytes", PACKED)
def test_store_on_plain_pytorch(token_bytes):
    check_store("cpu", token_bytes)


def test_a_stored_nan_reaches_the_result(device):
    rows, cache = torch.ones(1, 576, device=device).bfloat16(), empty_packed(1, 1, 656, device)
    rows[0, 130] = math.nan
    tw.store_latent(rows, cache, ints([0], device))
    assert tw.sparse_attention(torch.ones_like(rows)[None], cache, ints([[[0]]], device), scale=1.0)[0].isnan().all()


def empty(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv": empty(2, 4, 1, 656)}, "kv must have 528 or 584 bytes a token for rows of 512"),
        ({"kv": empty(2, 4, 1, 600)[..., :584]}, "kv must have contiguous pages"),
        ({"kv": empty(2, 3, 1, 584)}, "kv must have pages on 16-byte boundaries"),
        ({"extra_kv": empty(2, 4, 1, 584)}, "extra_indices must be a tensor"),
        ({"extra_lengths": ints([1, 1], "cpu")}, "extra_kv must be a tensor"),
        ({"extra_kv": empty(2, 4, 1, 528), "extra_indices": ints([[[0]]] * 2, "cpu")}, "extra_kv must have shape"),
        ({"kv": empty(8, 1, 512, dtype=torch.bfloat16), "extra_kv": empty(2, 4, 1, 584)}, "kv must be a packed"),
        ({"lengths": ints([1], "cpu")}, "lengths must have shape"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    good = {"q": empty(2, 4, 512, dtype=torch.bfloat16), "kv": empty(2, 4, 1, 584), "indices": ints([[[0]]] * 2, "cpu")}
    with pytest.raises(ValueError, match=f"^{message}"):
        tw.sparse_attention(**good | change, scale=1.0)


def test_store_names_a_bad_argument():
    rows, cache = empty(2, 576, dtype=torch.bfloat16), empty(2, 4, 1, 656)
    with pytest.raises(ValueError, match=r"^slots must have shape \[2\]"):
        tw.store_latent(rows, cache, ints([0], "cpu"))
    with pytest.raises(ValueError, match=r"^cache is written"):
        tw.store_latent(rows, cache[:1].expand(2, -1, -1, -1), ints([0, 1], "cpu"))

"""Appending to a KV cache."""

import pytest
import torch
from attention_oracle import E4M3, assert_accurate, ints, prefix_sums, randn

import tilewright as tw
from tilewright._ops import route


def turn(x, angles, interleaved):
    """x is [tokens, heads, size], and angles [tokens, pairs]."""
    pairs, wide = angles.shape[1], x.float()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = torch.complex(wide[..., first], wide[..., second]) * (1j * angles[:, None]).exp()
    wide[..., first], wide[..., second] = turned.real, turned.imag
    return wide.to(x.dtype)


def assert_same(found, expected):
    """Equal, but for a rounding in the last place."""
    torch.testing.assert_close(found.float(), expected.float(), rtol=torch.finfo(found.dtype).eps, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size", "pairs", "interleaved", "page_size", "packed"),
    [
        (torch.bfloat16, 64, 0, False, None, False),
        (torch.float16, 59, 8, False, None, True),
        (torch.bfloat16, 64, 32, True, 16, True),
        (E4M3, 64, 16, False, 4, False),
    ],
)
def test_appends_turns_and_attends(device, dtype, size, pairs, interleaved, page_size, packed):
    lengths, rows, counts = [0, 37, 14], [3, 0, 2], [5, 0, 3] if packed else [3, 3, 3]
    q, k, v = ([randn(n, heads, size, dtype=dtype, device=device) for n in counts] for heads in (4, 2, 2))
    join, starts = (torch.cat, prefix_sums(counts, device)) if packed else (torch.stack, None)
    caches, angles = randn(2, 4, 48, 2, size, dtype=dtype, device=device), torch.rand(48, pairs, device=device) * 6
    options = {"q_starts": starts, "cache_rows": ints(rows, device), "causal": True}
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()} if pairs else {}

    expected, turned = caches.clone(), []
    for row, at, n, queries, keys, values in zip(rows, lengths, counts, q, k, v, strict=True):
        expected[0, row, at : at + n] = turn(keys, angles[at : at + n], interleaved)
        expected[1, row, at : at + n] = values
        turned.append(turn(queries, angles[at : at + n], interleaved))
    if page_size:
        options["page_table"] = ints(torch.arange(4 * 48 // page_size).flip(0).view(4, -1), device)
        caches, expected = (x.view(2, -1, page_size, 2, size).float().flip(1).to(dtype) for x in (caches, expected))

    k_lengths, before = ints(lengths, device), route.served["pytorch"]
    new = {"new_k": join(k), "new_v": join(v), "new_starts": starts, "rotary_interleaved": interleaved}
    out = tw.attention(join(q), *caches, k_lengths=k_lengths, **new, **tables, **options)
    assert route.served["pytorch"] == before
    assert k_lengths.tolist() == lengths
    assert_same(caches, expected)
    assert_accurate(out, join(turned), *caches, k_lengths=k_lengths + ints(counts, device), **options)


def test_tokens_beyond_the_cache_are_dropped(device):
    memory = randn(2, 3, 8, 1, 64, device=device)
    expected, (q, k, v) = memory.clone(), randn(3, 1, 3, 1, 64, device=device)
    expected[:, 1, 7] = torch.stack((k, v))[:, 0, 0]
    out = tw.attention(q, *memory[:, 1:2], new_k=k, new_v=v, k_lengths=ints([7], device))
    assert torch.equal(memory, expected)
    assert_accurate(out, q, *memory[:, 1:2])


def test_a_position_beyond_the_rotary_tables_gives_nan(device):
    caches, (q, k, v) = randn(2, 2, 8, 1, 64, device=device), randn(3, 2, 1, 1, 64, device=device)
    tables = {"rotary_cos": torch.ones(4, 8, device=device), "rotary_sin": torch.zeros(4, 8, device=device)}
    out = tw.attention(q, *caches, new_k=k, new_v=v, k_lengths=ints([3, 4], device), **tables)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


def check_stray_append(device, rows, page_table):
    caches, (q, k, v) = randn(2, 2, 16, 1, 64, device=device), randn(3, 2, 1, 1, 64, device=device)
    before, table = caches.clone(), page_table and ints(page_table, device)
    tw.attention(
        q, *caches, new_k=k, new_v=v, k_lengths=ints([0, 3], device), cache_rows=ints(rows, device), page_table=table
    )
    assert torch.equal(caches, before)


STRAYS = [([-1, 2], None), ([-1, 2], [[0], [1]]), ([0, 1], [[-1], [2]])]


@pytest.mark.parametrize(("rows", "page_table"), STRAYS)
def test_an_append_to_a_row_or_page_that_does_not_exist_is_dropped(device, rows, page_table):
    check_stray_append(device, rows, page_table)


@pytest.mark.parametrize(("rows", "page_table"), STRAYS)
def test_plain_pytorch_drops_such_an_append_too(rows, page_table):
    check_stray_append(torch.device("cpu"), rows, page_table)


def test_cache_rows_that_lie_gigabytes_apart(tmp_path):
    """In a sparse file, so that only the touched pages take memory, in the simulator's history too."""
    pool = torch.from_file(str(tmp_path / "pool"), shared=True, size=2**31 + 2**12, dtype=torch.bfloat16)
    k, v = (pool.as_strided((3, 8, 1, 64), (2**30, 64, 64, 1), start) for start in (0, 2**10))
    q, new_k, new_v = randn(3, 1, 1, 1, 64)
    with tw.simulate():
        out = tw.attention(q, k, v, new_k=new_k, new_v=new_v, k_lengths=ints([0]), cache_rows=ints([2]))
    assert torch.equal(out, new_v)
    assert torch.equal(k[2, 0], new_k[0, 0])
    assert not k[:2].any()

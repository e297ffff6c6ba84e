"""The indexer's errors name the argument, and come before any launch."""

import pytest
import torch
from indexer_problems import E4M3

import tilewright as tw


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


PREFILL = {
    "q": zeros(3, 8, 64, dtype=E4M3),
    "k": zeros(20, 64, dtype=E4M3),
    "weights": torch.zeros(3, 8),
    "ends": zeros(3),
}
PAGED = PREFILL | {
    "q": zeros(3, 1, 8, 64, dtype=E4M3),
    "k": zeros(2, 64, 1, 68, dtype=torch.uint8),
    "ends": zeros(3, 1),
    "page_table": zeros(3, 2),
}


def assert_refused(function, arguments, message):
    with tw.simulate() as simulation, pytest.raises(ValueError, match=f"^{message}"):
        function(**arguments)
    assert not simulation.launches


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (PREFILL | {"q": torch.zeros(3, 8, 64)}, "q must have dtype"),
        (PREFILL | {"q": zeros(3, 8, 96, dtype=E4M3)}, "q must have 1 to 256 heads of size"),
        (PREFILL | {"k": zeros(20, 32, dtype=E4M3)}, "k must have shape"),
        (PREFILL | {"weights": torch.zeros(3, 9)}, "weights must have shape"),
        (PREFILL | {"ends": None}, "ends must be a tensor"),
        (PREFILL | {"ends": zeros(3, dtype=torch.int64)}, "ends must have dtype"),
        (PREFILL | {"starts": zeros(4)}, "starts must have shape"),
        (PREFILL | {"k_scale": torch.zeros(21)}, "k_scale must have shape"),
        (PREFILL | {"width": -1}, "width must be an integer from 0"),
        (PREFILL | {"width": 2.5}, "width must be an integer"),
        (PREFILL | {"out_dtype": torch.int32}, "out_dtype must be"),
        (PREFILL | {"out": torch.zeros(20, 3).T}, "out must have a last stride of 1"),
        (PREFILL | {"out": torch.zeros(3, 20), "width": 19}, "out must have shape"),
        (PAGED | {"k": zeros(2, 16, 1, 68, dtype=torch.uint8)}, "k must have pages of 32"),
        (PAGED | {"k": zeros(2, 64, 1, 72, dtype=torch.uint8)[..., :68]}, "k must have contiguous pages"),
        (PAGED | {"k": zeros(2 * 64 * 68 + 4, dtype=torch.uint8)[4:].view(2, 64, 1, 68)}, "k must start on a 16-byte"),
        (PAGED | {"k_scale": torch.zeros(128)}, "k_scale cannot be given"),
        (PAGED | {"page_table": zeros(2, 2)}, "page_table must have shape"),
        (PAGED | {"page_table": zeros(1, 1).expand(3, 2**25)}, "page_table must give at most"),
    ],
)
def test_index_scores(arguments, message):
    assert_refused(tw.index_scores, arguments, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": torch.zeros(9)}, "scores must have shape"),
        ({"scores": zeros(4, 9)}, "scores must have dtype"),
        ({"count": -1}, "count must be an integer from 0"),
        ({"ends": zeros(3)}, "ends must have shape"),
        ({"page_table": zeros(4, 1)}, "page_size must be given with"),
        ({"page_table": zeros(4, 1), "page_size": 0}, "page_size must be positive"),
        ({"page_table": zeros(3, 1), "page_size": 16}, "page_table must have rows that divide 4"),
        ({"out": zeros(4, 3)}, "out must have shape"),
        ({"out": zeros(1, 2).expand(4, 2)}, "out is written"),
    ],
)
def test_top_indices(change, message):
    assert_refused(tw.top_indices, {"scores": torch.zeros(4, 9), "count": 2} | change, message)

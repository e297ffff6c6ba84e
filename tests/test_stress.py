"""5,600 random calls on the GPU, each made twice. Most of the time goes into compiling, so all cores take part."""

import multiprocessing

import pytest
from stress_rounds import fault_in

from tilewright._runtime.processes import cores

ROUND_COUNTS = {
    "attention": 10,
    "decoding": 6,
    "sparse_attention": 10,
    "matmul": 16,
    "groups_of_rows": 6,
    "groups_along_k": 4,
    "masked_matmul": 4,
}
ROUNDS = [(name, seed) for name, count in ROUND_COUNTS.items() for seed in range(count)]
PATIENCE = 300  # seconds, after which a round counts as hung


@pytest.mark.gpu
def test_random_calls_on_two_streams_are_right_and_repeat():
    with multiprocessing.get_context("spawn").Pool(min(cores(), 16)) as pool:
        pending = pool.imap(fault_in, ROUNDS)
        faults = [fault for round_ in ROUNDS if (fault := next_within_patience(pending, round_))]
    assert not faults, "\n".join(faults)


def next_within_patience(pending, round_):
    try:
        return pending.next(PATIENCE)
    except multiprocessing.TimeoutError:
        pytest.fail(f"run_round{round_} hangs")

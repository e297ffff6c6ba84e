"""Random programs give the reference evaluator's results, or are refused with a cause."""

import random
import sys
from collections import Counter

import pytest
from hypothesis import assume, given, settings
from random_programs.campaign import annotated, architecture_for
from random_programs.checking import check
from random_programs.programs import programs, write_program
from sampling import slow


def test_programs_from_hypothesis(device):
    @settings(max_examples=40)
    @given(programs(is_repeated=device.type == "cuda"))
    def agrees(source):
        outcome = check(source, device)
        assume(outcome.verdict != "undefined")
        assert outcome.verdict != "failed", annotated(source, outcome)

    agrees()


@pytest.mark.parametrize("first", [0, 100, *map(slow, range(200, 3000, 100))])
def test_seeded_programs(device, first):
    """These are more varied than Hypothesis's, which favours small programs and near repeats."""
    verdicts, compared, unknown = Counter(), 0, 0
    for seed in range(first, first + 100):
        source = write_program(random.Random(seed), is_repeated=device.type == "cuda")
        outcome = check(source, device, architecture_for(seed, 25) if sys.platform == "linux" else None)
        assert outcome.verdict != "failed", f"seed {seed}\n{annotated(source, outcome)}"
        verdicts[outcome.verdict] += 1
        compared, unknown = compared + outcome.compared, unknown + outcome.unknown
    assert verdicts["agreed"] > 0.9 * verdicts.total()
    assert unknown < 0.1 * compared

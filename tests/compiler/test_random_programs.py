"""Random programs give NumPy's results exactly. A failing one's source is in the test's temporary folder."""

import pytest
from random_programs import check


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(x, marks=pytest.mark.slow) for x in range(30, 300))])
def test_a_random_program(device, seed, tmp_path):
    check(seed, tmp_path, device)

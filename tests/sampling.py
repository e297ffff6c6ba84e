"""CI runs a sample of a test's cases, and `make test-all` the rest."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def seeds(in_ci, in_all):
    return [*range(in_ci), *map(slow, range(in_ci, in_all))]

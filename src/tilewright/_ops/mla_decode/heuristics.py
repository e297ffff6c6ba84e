"""How many blocks work together, and whether a tile's keys may be split."""

from typing import NamedTuple

from tilewright._ir.integers import cdiv
from tilewright._kernels.mla_decode.scheduler import GAP

_LARGEST_TEAM = 8
_TEAM_BONUS = 0.01  # for each block more that reads the same keys from L2, in parts of the GPU
_SPLIT_STEPS = 4  # what partial results and their combination cost


class Division(NamedTuple):
    team: int
    shares: int
    splits: bool


def _team(tiles: int, sms: int) -> int:
    """The size that leaves the fewest blocks idle, in the last pass of a sequence and beside the last team."""

    def worth(team: int) -> float:
        return tiles / (cdiv(tiles, team) * team) * (sms // team * team / sms) + _TEAM_BONUS * team

    return max(range(1, min(tiles, sms, _LARGEST_TEAM) + 1), key=worth)


def divide(sequences: int, tiles: int, steps: int, sms: int, *, is_even: bool, may_split: bool) -> Division:
    """For sequences of so many `tiles`, each of at most so many `steps`. If `is_even`, all are taken to have them."""
    team = _team(tiles, sms)
    shares, passes = sms // team, sequences * cdiv(tiles, team)
    whole, split = cdiv(passes, shares) * (GAP + steps), cdiv(passes * (GAP + steps), shares) + _SPLIT_STEPS
    pays = split < whole if is_even else steps > _SPLIT_STEPS
    return Division(team, shares, may_split and pays and shares > 1)

"""The functions that a whole warp calls together. Each gets the arguments of all 32 lanes, and one lane's number."""

from functools import partial, reduce

from reference.dtypes import DTYPES
from reference.functions import FUNCTIONS
from reference.scalars import Value, convert
from reference.sums import Sum


def _shuffle(source, calls, lane):
    """`source` gives a lane within the group. Past either end of that, a lane keeps its own value."""
    value, step, width = (*calls[lane], 32)[:3]
    place = source(lane % width, int(step), width)
    return calls[lane // width * width + place][0] if 0 <= place < width else value


def _sum(calls, lane):
    total = Sum(calls[0][0].dtype)
    for (value,) in calls:
        total.add(value)
    return total.total()


def _combined(name, calls, lane):
    return convert(reduce(FUNCTIONS[name], (value for (value,) in calls)), calls[0][0].dtype)


def _match_any(calls, lane):
    own = calls[lane][0].exact()
    return Value(sum(1 << other for other, (value,) in enumerate(calls) if value.exact() == own), DTYPES["uint32"])


COLLECTIVE = {
    "shfl_sync": partial(_shuffle, lambda own, step, width: step % width),
    "shfl_xor": partial(_shuffle, lambda own, step, width: own ^ step),
    "shfl_up": partial(_shuffle, lambda own, step, width: own - step),
    "shfl_down": partial(_shuffle, lambda own, step, width: own + step),
    "warp_reduce_sum": _sum,
    "warp_reduce_max": partial(_combined, "max"),
    "warp_reduce_min": partial(_combined, "min"),
    "warp_reduce_bitand": partial(_combined, "bitwise_and"),
    "warp_reduce_bitor": partial(_combined, "bitwise_or"),
    "match_any_sync": _match_any,
}

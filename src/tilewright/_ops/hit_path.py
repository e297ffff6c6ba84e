"""What a call runs once its plan is known: finding the plan, and then its steps.

Every eager call pays for this, and loops over fields and steps would take two microseconds longer than straight code.
So that code is written out, as `dataclasses` writes an `__init__`. In it, `t3` is the tensor in a plan's slot 3, and
`at3` is its address.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, empty_like, is_grad_enabled
from torch._C import _increment_version
from torch._C._dynamo.guards import TensorGuards
from torch.nn import Parameter

from tilewright._ops.plan import ABSENT, Place, Plan, Step
from tilewright._runtime.served import served
from tilewright._runtime.simulation import active_simulation

# Takes the call, and then each of its tensors and that one's address. It returns the results, or None
# if the tensors are of another kind than those of its plan.
Runner = Callable[..., Any]

_ENTRY = """
def enter(op, call, plans, is_direct):
    {fields}, = call
    {unpacking}
    try:
{tensors}
        key = op._owner, t1.is_cuda or simulated_gpu(), {keys}
        alike = plans.get(key, ())
    except (AttributeError, TypeError, RuntimeError):  # no plain tensor, or no scalar
        op._check(call)
        raise
    for run in alike:
        if (results := run(call, {slots})) is not None:
            return results
    return op._runner(call, key)(call, {slots})
"""
_TENSOR = """
        if t# is None:
            shape# = at# = 0
        elif type(t#) in PLAIN and not (t#.requires_grad and is_grad_enabled()) or is_direct:
            shape#, at# = t#.shape, t#.data_ptr()
        else:
            return None
"""


class Clash(NamedTuple):
    """An input overlaps `out` if its address less that of `out` lies between these."""

    slot: int
    out_slot: int
    below: int
    above: int


def _simulated_gpu() -> tuple[object, ...] | None:
    return (simulation.sms, simulation.target) if (simulation := active_simulation()) else None


@lru_cache(maxsize=1024)
def _function(name: str, source: str) -> Any:
    names = {
        "PLAIN": (Tensor, Parameter),
        "empty_like": empty_like,
        "increment_version": _increment_version,
        "is_grad_enabled": is_grad_enabled,
        "served": served,
        "simulated_gpu": _simulated_gpu,
    }
    exec(source, names)
    return names[name]


def _slots(count: int) -> str:
    return ", ".join(f"t{slot}, at{slot}" for slot in range(1, count + 1))


@lru_cache(maxsize=256)
def entry(is_tensor: tuple[bool, ...], list_field: int | None, listed: int) -> Callable[..., Any]:
    """`enter(op, call, plans, is_direct)` for a record with these fields. It gives None if the dispatcher is needed.

    The record may have a `list_field`, with `listed` tensors. The entry for none passes other calls on.
    """
    fields, keys, count, unpacking = [], [], 0, ""
    for index, field_is_tensor in enumerate(is_tensor):
        count += field_is_tensor
        fields.append(f"t{count}" if field_is_tensor else f"scalar{index}")
        if not field_is_tensor and index != list_field:
            keys.append(f"scalar{index}")
    if listed:
        unpacking = f"{''.join(f't{count + 1 + place}, ' for place in range(listed))}= scalar{list_field}"
    elif list_field is not None:
        unpacking = f"if scalar{list_field}: return op._entry(len(scalar{list_field}))(op, call, plans, is_direct)"
    slots = range(1, count + listed + 1)
    keys += [f"shape{slot}, at{slot} & 15" for slot in slots]
    tensors = "".join(_TENSOR.replace("#", str(slot)) for slot in slots)
    parts = {"fields": ", ".join(fields), "keys": ", ".join(keys), "slots": _slots(len(slots))}
    return _function("enter", _ENTRY.format(unpacking=unpacking, tensors=tensors, **parts))


def runner(
    plan: Plan,
    steps: Sequence[Step] | Callable[..., None],
    *,
    tensors: Sequence[Tensor | None],
    clashes: Sequence[Clash],
    apart: Callable[[Any], Any],
    results: Sequence[int],
    written: Sequence[int],
) -> Runner:
    """`steps` are the plan's, or else a function of the call and its results. `apart` serves a call that clashes.

    It takes tensors with the strides, type, device and lazy bits of `tensors`. One guard checks all those in a third of
    the time that Python takes to read them.
    """
    values: list[Any] = []  # all that differs between plans of one structure, which then share their code

    def named(value: Any) -> str:
        values.append(value)
        return f"value{len(values) - 1}"

    def listed(slots: Sequence[int]) -> str:
        return "".join("None, " if slot == ABSENT else f"t{slot}, " for slot in slots)

    def address(place: Place) -> str:
        if place.slot == ABSENT:
            return "0"
        return f"at{place.slot} + {named(place.offset)}" if place.offset else f"at{place.slot}"

    first_slots: dict[int, int] = {}  # a guard refuses to see one tensor twice
    lines = [
        f"if t{slot} is not t{first}: return None"
        for slot, tensor in enumerate(tensors, 1)
        if tensor is not None and (first := first_slots.setdefault(id(tensor), slot)) != slot
    ]
    slots = list(first_slots.values())
    guard = TensorGuards(*[tensors[slot - 1] for slot in slots], dynamic_dims_sizes=None, dynamic_dims_strides=None)
    lines.append(f"if not {named(guard.check)}({listed(slots)}): return None")
    for slot, out_slot, below, above in clashes:
        lines.append(f"if {named(below)} < at{slot} - at{out_slot} < {named(above)}: return {named(apart)}(call)")
    given = len(tensors)
    for slot, (like, make) in enumerate(plan.allocations, given + 1):
        lines.append(f"t{slot} = {named(make)}()" if like == ABSENT else f"t{slot} = empty_like(t{like})")
        lines.append(f"at{slot} = t{slot}.data_ptr()")
    if callable(steps):
        lines.append(f"{named(steps)}(call, {listed(results)})")
    else:
        for run, places, is_kernel in steps:
            arguments = ", ".join(map(address, places)) if is_kernel else listed([place.slot for place in places])
            lines.append(f"{named(run)}({arguments})")
        lines.append('served["kernel"] += 1')
    if written:
        lines.append(f"increment_version(({listed(written)}))")
    lines.append(f"return ({listed(results)})")

    parameters = ", ".join(f"value{index}" for index in range(len(values)))
    body = "".join(f"        {line}\n" for line in lines)
    make = _function("make", f"def make({parameters}):\n    def run(call, {_slots(given)}):\n{body}    return run")
    return make(*values)

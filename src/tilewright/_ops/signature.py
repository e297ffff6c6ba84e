"""Reads all that a call's checks and plan depend on. Every eager call pays for this.

A loop over a record's fields would take a microsecond longer than straight code. So that code is written once for each
record, as `dataclasses` writes an `__init__`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from tilewright._runtime.simulation import active_simulation

# From a call, whether it is past the dispatcher, and what else to put in the key. It gives the key, and each slot's
# tensor and address; or None if a tensor needs the dispatcher.
Reader = Callable[[Any, bool, Hashable], tuple[Hashable, list[Any], list[int]] | None]

_FUNCTION = """
def read(_call, _is_direct, _owner):
    {fields}, = _call
    {tensors}
    _key = _owner, {first}.is_cuda or simulated_sms(), {keys}
    return _key, [None, {slots}], [0, {addresses}]
"""
# A null address marks one of autograd's tensors of zeros, which has no memory, as the negative bit marks a lazy sign.
_TENSOR = """
    if {x} is None:
        {x}_key = {x}_at = 0
    elif type({x}) in PLAIN and not ({x}.requires_grad and is_grad_enabled()) or _is_direct:
        {x}_at = {x}.data_ptr()
        {x}_key = {x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}_at & 15, not {x}_at or {x}.is_neg()
    else:
        return None
"""


def _simulated_gpu() -> tuple[object, ...] | None:
    return (simulation.sms, simulation.target) if (simulation := active_simulation()) else None


def signature_reader(fields: Sequence[str], tensor_fields: Sequence[str]) -> Reader:
    source = _FUNCTION.format(
        fields=", ".join(fields),
        tensors="".join(_TENSOR.format(x=name) for name in tensor_fields),
        first=fields[0],
        keys=", ".join(f"{name}_key" if name in tensor_fields else name for name in fields),
        slots=", ".join(tensor_fields),
        addresses=", ".join(f"{name}_at" for name in tensor_fields),
    )
    names: dict[str, Any] = {
        "PLAIN": (Tensor, Parameter),
        "is_grad_enabled": is_grad_enabled,
        "simulated_sms": _simulated_gpu,
    }
    exec(source, names)
    return names["read"]

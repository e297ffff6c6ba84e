"""The arguments of attention's backward pass, and its results' shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._ops.attention.call import UNBOUNDED, Call


class Backward(NamedTuple):
    """The fields that a `Call` also has mean the same here. `o` and `lse` may be those of more keys than `k` has."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    o: Tensor
    lse: Tensor
    dlse: Tensor | None = None
    scale: float | None = None
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    chunk: int = 0
    softcap: float = 0.0
    out_scale: float = 1.0
    dropout: float = 0.0
    deterministic: bool = False
    return_delta: bool = False  # D = rowsum(dout * o) - dlse, shaped like `lse`
    spare_sms: int = 0
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sink: Tensor | None = None
    q_starts: Tensor | None = None
    k_starts: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    k_padding: Tensor | None = None
    rng_state: Tensor | None = None
    mods: str = ""
    captured: tuple[Tensor, ...] | None = None
    learned: int = 0  # a bit for each captured tensor that gets a gradient
    dq: Tensor | None = None  # these three are written, and overlap nothing else
    dk: Tensor | None = None
    dv: Tensor | None = None


SHARED_FIELDS = tuple(name for name in Backward._fields if name in Call._fields)


def forward_call(call: Backward) -> Call:
    return Call(**{name: getattr(call, name) for name in SHARED_FIELDS})


def learned_slots(call: Backward) -> list[int]:
    return [slot for slot in range(len(call.captured or ())) if call.learned >> slot & 1]


def shapes(call: Backward) -> tuple[Tensor | None, ...]:
    """dq, dk and dv, which lie in memory as their inputs do; the sink's gradient, in float32; D; and those of
    the captured tensors that learn, in float32.
    """
    pairs = (call.q, call.dq), (call.k, call.dk), (call.v, call.dv)
    dsink = None if call.sink is None else call.lse.new_empty(call.sink.shape)
    delta = call.lse.new_empty(call.lse.shape) if call.return_delta else None
    learned = [call.lse.new_empty((call.captured or ())[slot].shape) for slot in learned_slots(call)]
    return *(torch.empty_like(x) if given is None else given for x, given in pairs), dsink, delta, *learned

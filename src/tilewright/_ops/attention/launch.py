"""From a checked call to a launch of the attention kernel."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.attention.config import Source
from tilewright._kernels.attention.forward import attention_kernel
from tilewright._kernels.attention.masks import FOLDABLE_SCALES, OPEN
from tilewright._kernels.attention.pieces import piece_shape
from tilewright._ops import route
from tilewright._ops.attention import tuning
from tilewright._ops.attention.call import (
    Call,
    batch_size,
    key_capacity,
    lse_shape,
    out_shape,
    result_dtype,
    score_scale,
)
from tilewright._ops.counters import counters
from tilewright._runtime.kernel import Plan, plan
from tilewright._runtime.tensors import dtype_name, has_whole_rows, padded_shape

_FIRST_OPTIONAL = Call._fields.index("mask")
_VECTORS = "q_starts", "k_starts", "q_lengths", "k_lengths", "k_padding", "cache_rows", "sink"
_FACTORS = "alibi_slopes", "q_scale", "k_scale", "v_scale"


def signature(call: Call, *others: Tensor | None) -> Hashable | None:
    """What checks and plans depend on, which is all but the addresses. None if the call is not to be remembered."""
    q, k, v = call[:3]
    try:
        key: tuple[Any, ...] = (
            q.shape, q.stride(), q.dtype, q.device, k.shape, k.stride(), k.dtype, k.device,
            v.shape, v.stride(), v.dtype, v.device, q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15,
            call[3:_FIRST_OPTIONAL],
        )  # fmt: skip
        optionals: tuple[Any, ...] = call[_FIRST_OPTIONAL:] + others
        for place, x in enumerate(optionals):
            if x is not None:
                key += (place, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
    except (AttributeError, RuntimeError, TypeError):  # no plain tensor: the checks will say which
        return None
    if q.is_cuda:
        return key
    return (key, route.has_kernels(q.device) and route.sm_count(q.device)) if q.is_cpu else None


def _addressable_copy(tensor: Tensor) -> Tensor:
    shape = padded_shape(tensor.shape, tensor.dtype)
    copy = tensor.new_empty(shape) if shape == tensor.shape else tensor.new_zeros(shape)
    copy[..., : tensor.shape[-1]] = tensor.detach()
    return copy


def batched(tensor: Tensor, rank: int) -> Tensor:
    """Packed sequences are one batch."""
    return tensor if tensor.dim() == rank else tensor[None]


def absent(dtype: torch.dtype, rank: int, device: torch.device) -> Tensor:
    """What a kernel gets for a tensor that the call lacks."""
    return torch.empty((0,) * rank, dtype=dtype, device=device)


def _shape(call: Call, source: Source) -> tuning.Shape:
    batch, k_room = batch_size(call), key_capacity(call)
    packed_rows = None if call.q_starts is None else call.q.shape[0]
    q_length = call.q.shape[1] if packed_rows is None else -(-packed_rows // batch)
    k_length = k_room if call.k_starts is None else -(-k_room // batch)
    seen_keys = min(k_length, call.chunk or k_length)
    if call.left >= 0:
        seen_keys = min(seen_keys, call.left + (call.right if call.right >= 0 else q_length) + min(q_length, 128))
    is_masked = q_length > 64 and (call.left >= 0 or call.right >= 0 or call.chunk > 0)
    has_lengths = any(table is not None for table in (call.q_starts, call.k_starts, call.q_lengths, call.k_lengths))
    is_foldable = FOLDABLE_SCALES[0] < score_scale(call) < FOLDABLE_SCALES[1]
    extras = {name for name in Call._fields[_FIRST_OPTIONAL:] if getattr(call, name) is not None}
    extras |= {"scoring"} if call.chunk or call.softcap or not is_foldable else set()
    return tuning.Shape(
        dtype_name(call.q.dtype), dtype_name(result_dtype(call)), call.q.shape[-1], call.v.shape[-1],
        batch, call.q.shape[-2], call.k.shape[-2], q_length, k_length, packed_rows, seen_keys,
        is_masked or has_lengths, frozenset(extras), source, call.k.shape[-3],
        call.q.itemsize == 1 and k_room > tuning.LONGEST_SUM,
    )  # fmt: skip


def _source(call: Call) -> Source:
    """Keys that TMA cannot address are copied to where it can, unless they are a cache."""
    is_cache = call.k_starts is None and any(x is not None for x in (call.k_lengths, call.cache_rows, call.page_table))
    if not is_cache or not call.k.numel() or not key_capacity(call):
        return "run"
    if not (has_whole_rows(call.k) and has_whole_rows(call.v)):
        return "elements"
    return "run" if call.page_table is None else "pages" if call.k_padding is None else "rows"


class Launch:
    """Runs all calls of one signature."""

    def __init__(self, call: Call, out: Tensor | None) -> None:
        self._device, self._out_dtype = call.q.device, result_dtype(call)
        self._out_shape, self._lse_shape = out_shape(call), lse_shape(call) if call.return_lse else None
        self._is_like_q = (self._out_shape, self._out_dtype) == (call.q.shape, call.q.dtype) and call.q.is_contiguous()
        self._is_empty = 0 in self._out_shape or batch_size(call) == 0
        if self._is_empty:
            return
        source = _source(call)
        shape = _shape(call, source)
        self._config, self._schedule = tuning.choose(shape, route.sm_count(self._device), call.spare_sms)

        operands = ("q",) if source == "elements" else ("q", "k", "v")
        self._copied = [name for name in operands if not has_whole_rows(getattr(call, name))]
        self._widens_sink = call.sink is not None and call.sink.dtype != torch.float32
        padded = padded_shape(self._out_shape, self._out_dtype)
        is_direct = padded == self._out_shape if out is None else has_whole_rows(out)
        self._scratch_shape = None if is_direct else padded

        config, schedule = self._config, self._schedule
        pieces = schedule.shares + schedule.tiles - schedule.whole_tiles + schedule.workers * shape.has_stretches
        self._partial_shape = pieces * config.cluster, *piece_shape(config)
        self._needs_counters = bool(schedule.shares or schedule.look_ahead)
        names = (*_VECTORS, *_FACTORS) if config.general else ("k_lengths",) * config.has_lengths
        names += ("page_table",) * (config.source != "run") + ("mask",) * config.boolean_mask
        self._optionals = [Call._fields.index(name) for name in names]
        self._plan: Plan | None = None

    def __call__(self, call: Call, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
        device = self._device
        if out is None and self._is_like_q:
            out = torch.empty_like(call[0])  # the quickest way to allocate
        elif out is None:
            out = torch.empty(self._out_shape, dtype=self._out_dtype, device=device)
        lse = None if self._lse_shape is None else torch.empty(self._lse_shape, dtype=torch.float32, device=device)
        route.served["kernel"] += 1
        if self._is_empty:
            return out, lse
        if self._copied or self._widens_sink:
            call = self._prepared(call)
        target = out if self._scratch_shape is None else self._scratch_for(call, out)
        tallies = counters(device) if self._needs_counters else None
        partials = None
        if self._partial_shape[0]:
            partials = torch.empty(self._partial_shape, dtype=torch.float32, device=device)

        if self._plan is None:
            self._plan = self._make_plan(call, target, lse, tallies, partials)
        tensors: list[Any] = [call[0], call[1], call[2], target, lse, tallies]
        if self._config.splits:
            tensors.append(partials)
        for place in self._optionals:
            tensors.append(call[place])
        self._plan(*[0 if x is None else x.data_ptr() for x in tensors])
        if target is not out:
            out.detach().copy_(target[..., : out.shape[-1]])
        return out, lse

    def _prepared(self, call: Call) -> Call:
        changes: dict[str, Any] = {name: _addressable_copy(getattr(call, name)) for name in self._copied}
        if call.sink is not None:
            changes["sink"] = call.sink.float()
        return call._replace(scale=score_scale(call), **changes)

    def _scratch_for(self, call: Call, out: Tensor) -> Tensor:
        assert self._scratch_shape is not None
        # Packed rows that belong to no sequence keep what they hold.
        return out.new_empty(self._scratch_shape) if call.q_starts is None else _addressable_copy(out)

    def _make_plan(
        self, call: Call, out: Tensor, lse: Tensor | None, tallies: Tensor | None, partials: Tensor | None
    ) -> Plan:
        config, batch, heads, kv_heads = self._config, batch_size(call), call.q.shape[-2], call.k.shape[-2]
        tensors = [batched(x, 4) for x in (call.q, call.k, call.v, out)]
        tensors.append(absent(torch.float32, 3, self._device) if lse is None else batched(lse, 3))
        tensors.append(absent(torch.int32, 1, self._device) if tallies is None else tallies)
        if config.splits:
            tensors.append(
                out.new_empty(0, *self._partial_shape[1:], dtype=torch.float32) if partials is None else partials
            )
        for place in self._optionals:
            name, tensor = Call._fields[place], call[place]
            if not isinstance(tensor, Tensor):
                dtype = torch.float32 if name in (*_FACTORS, "sink") else torch.int32
                tensor = absent(dtype, 1 if name in _VECTORS else 2, self._device)
            elif name in _FACTORS:
                tensor = tensor.expand(batch, heads if name == "alibi_slopes" else kv_heads)
            elif name == "mask":
                tensor = tensor.view(torch.uint8).expand(batch, heads, call.q.shape[1], key_capacity(call))
            tensors.append(tensor)

        window = [side if 0 <= side < OPEN else OPEN for side in (call.left, call.right)]
        sizes = batch, heads // kv_heads, key_capacity(call), *window
        changes = (min(call.chunk, OPEN), call.softcap) if config.general else ()
        factors = score_scale(call), call.out_scale, call.empty_lse
        return plan(attention_kernel(config), *tensors, *sizes, *factors, *changes, *self._schedule)

"""Between Transformers' masks and ours.

A model gets a whole mask, since it may slice it, extend it or pass it on: that of `eager`, or the cheaper one of `sdpa`
if it is known to take that. Where the mask is only a window, padding and a cache's length, it also carries those, which
let the kernel skip hidden keys.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from tilewright._ops.attention.call import UNBOUNDED
from tilewright.compat._hooks.drop_in import NotOffered
from tilewright.compat.transformers._models import computes_attention_itself, labels_causal_layers, takes_sdpa_masks


class Visible(NamedTuple):
    """Which keys the queries see, in the terms of `tw.attention`."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    keys: int | None = None  # only so many leading keys count
    lengths: Tensor | None = None  # the same, where only the device knows the number
    padding: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    starts: tuple[Tensor, Tensor] | None = None  # of packed sequences' queries and keys, through the whole batch


def make_mask(*, config: Any = None, **description: Any) -> Tensor | None:
    """Transformers calls this once in a forward pass for each kind of layer."""
    if computes_attention_itself(type(config)):
        raise NotOffered(f"attention for {config.model_type}, which does not use Transformers' attention interface,")
    make = masking_utils.sdpa_mask if takes_sdpa_masks(type(config)) else masking_utils.eager_mask
    if not labels_causal_layers(config):
        description["allow_is_causal_skip"] = False
    mask = make(**description)
    if torch.compiler.is_compiling():
        return mask
    if mask is None or mask.is_meta or _is_capturing(mask) or (seen := _describe(**description)) is None:
        return mask
    # Contiguous, or `generate` would pass on a copy; and no inference tensor, which would not count its changes.
    with torch.inference_mode(False):
        mask = mask.clone(memory_format=torch.contiguous_format) if mask.is_inference() else mask.contiguous()
    # On its memory, since a reentrant checkpoint runs again on an alias, and dropout must number the keys alike.
    vars(mask.untyped_storage())["_tilewright"] = _state(mask), seen
    return mask


def _state(mask: Tensor) -> tuple[Any, ...]:
    return mask._version, mask.storage_offset(), mask.shape, mask.stride(), mask.dtype


def visible_keys(mask: Tensor, k: Tensor) -> Visible:
    if torch.compiler.is_compiling():
        is_decoding = mask.dim() == 4 and mask.shape[2] == 1
        return by_element(mask)._replace(lengths=_last_visible(_unhidden(mask), k) if is_decoding else None)
    memory = mask.untyped_storage() if torch._C._has_storage(mask) else None
    state, seen = getattr(memory, "_tilewright", (None, None))
    if seen is not None and state == _state(mask) and mask.shape[-1] == k.shape[1] and not _is_capturing(mask):
        return seen
    return by_element(mask)


def _is_capturing(mask: Tensor) -> bool:
    """A CUDA graph will be replayed on other contents of the mask, and cannot wait for the device."""
    return mask.is_cuda and torch.cuda.is_current_stream_capturing()


def _last_visible(mask: Tensor, k: Tensor) -> Tensor:
    """So that a compiled decoding step reads only the filled part of a static cache."""
    counts = torch.arange(1, k.shape[1] + 1, dtype=torch.int32, device=mask.device)
    return (mask * counts).amax((1, 2, 3)).expand(k.shape[0]).contiguous()


def _unhidden(mask: Tensor) -> Tensor:
    return ~(mask <= torch.finfo(torch.float16).min) if mask.is_floating_point() else mask


def by_element(mask: Tensor) -> Visible:
    """A mask of floats is a bias too, unless it is known only to hide keys."""
    kept = _unhidden(mask)
    if not mask.is_floating_point():
        return Visible(mask=kept)
    is_unknown = torch.compiler.is_compiling() or _is_capturing(mask) or mask.requires_grad
    return Visible(mask=kept, bias=mask if is_unknown or (kept & (mask != 0)).any() else None)


def _describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Visible | None:
    if attention_mask is None and (packed := _packed(mask_function)) is not None:
        return packed
    window = _window(mask_function)
    if window is None:
        return None
    seen, end = Visible(*window), q_offset + (q_length - kv_offset)  # one past the last query's own key
    keys = kv_length
    if window != (UNBOUNDED, UNBOUNDED):  # our queries are the last of the keys that count
        if isinstance(end, Tensor):
            if seen.right != 0:
                return None
            if attention_mask is None:
                return seen._replace(lengths=end.to(torch.int32).expand(batch_size).contiguous())
        keys = int(end)
        if keys > kv_length or (keys < kv_length and seen.right != 0):
            return None
        if isinstance(end, Tensor):  # one plan then serves every step
            seen = seen._replace(lengths=end.to(torch.int32).expand(batch_size).contiguous())
        elif keys < kv_length:
            seen = seen._replace(keys=keys)
    if attention_mask is None:
        return seen
    real = attention_mask[:, kv_offset : kv_offset + keys]
    if real.shape != (batch_size, keys):
        return None
    rises, falls = (real[:, 1:] > real[:, :-1]).any(), (real[:, 1:] < real[:, :-1]).any()
    pads_left, pads_right, is_full = torch.stack((rises, falls, real.all())).tolist()
    if is_full:
        return seen
    if not pads_right:
        return seen._replace(padding=(~real).sum(1, dtype=torch.int32))
    if not pads_left and window == (UNBOUNDED, UNBOUNDED):
        return seen._replace(lengths=real.sum(1, dtype=torch.int32))
    return seen._replace(keys=keys, lengths=None, mask=real[:, None, None])


def _packed(function: Callable[..., Any]) -> Visible | None:
    """Transformers finds packed sequences by their positions, and applies a plain mask within each."""
    match _captured(function, masking_utils.and_masks()):
        case (inner, in_sequence):
            sequences = _captured(in_sequence, masking_utils.packed_sequence_mask_function(torch.empty(0)))
        case _:
            return None
    if getattr(inner, "__qualname__", "").startswith("remap_positions_for_packed_sequence."):
        inner = inspect.getclosurevars(inner).nonlocals.get("mask_function")
    if sequences is None or (window := _window(inner)) is None:
        return None
    is_first = sequences.diff(prepend=sequences[:, :1] - 1).flatten() != 0
    starts = torch.cat([is_first, is_first.new_ones(1)]).nonzero()[:, 0].int()
    return Visible(*window, starts=(starts, starts))


def _window(function: Callable[..., Any]) -> tuple[int, int] | None:
    """How far a mask function looks left and right, if it is one of Transformers' plain ones."""
    if function is masking_utils.causal_mask_function:
        return UNBOUNDED, 0
    if function is masking_utils.bidirectional_mask_function:
        return UNBOUNDED, UNBOUNDED
    match _captured(function, masking_utils.and_masks()):
        case (overlay, masking_utils.causal_mask_function):
            size = _captured(overlay, masking_utils.sliding_window_overlay(1))
            return (size - 1, 0) if isinstance(size, int) and size > 0 else None
        case (overlay, masking_utils.bidirectional_mask_function):
            size = _captured(overlay, masking_utils.sliding_window_bidirectional_overlay(1))
            return (size, size) if isinstance(size, int) and size >= 0 else None
    return None


def _captured(function: Any, sibling: Any) -> Any:
    """The one value in a closure, if it was made by the same factory as `sibling`."""
    if getattr(function, "__code__", None) is not sibling.__code__ or len(function.__closure__ or ()) != 1:
        return None
    return function.__closure__[0].cell_contents

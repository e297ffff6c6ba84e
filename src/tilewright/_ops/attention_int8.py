"""Attention in int8, as TensorRT-LLM defines it. It serves `fmha -int8`, and is no part of `tw.attention`."""

from dataclasses import replace

import torch
from torch import Tensor

from tilewright._kernels.attention.config import ROWS
from tilewright._kernels.attention.masks import OPEN
from tilewright._kernels.attention_int8.kernel import Config, int8_attention_kernel
from tilewright._ops import route
from tilewright._ops.attention.launch import absent, batched
from tilewright._ops.counters import counters
from tilewright._runtime.kernel import plan
from tilewright._runtime.tensors import has_whole_rows, padded_shape

_SIZES = 32, 64, 128, 256, 512  # those that are compiled; others take the next
_WIDEST_VALUES = 128  # wider ones take several launches
_EXACT_SCALES = [2.0**-n for n in range(32)]  # none so large that rounding a row's top could overflow its weights


def _tiling(size: int, value_size: int, q_length: int, is_plain: bool) -> Config:
    """Narrow heads with plain scores leave registers for more consumers: take the most that waste the fewest rows."""
    size, value_size = (next(n for n in _SIZES if n >= wanted) for wanted in (size, min(value_size, _WIDEST_VALUES)))
    choices = (4, 3, 2) if max(size, value_size) <= 64 and is_plain else (2,)
    consumers = min(choices, key=lambda count: -(-q_length // (count * ROWS)) * (count + 0.5))
    stages, query_stages = min(512 // size, 4), 2 if size <= 128 else 1
    return Config(
        "int8", "int8", size, value_size, consumers, keys=128, stages=stages, query_stages=query_stages, out_panels=1
    )


class Int8Attention:
    """A launch on fixed tensors, for one stream. With sat() rounding to even and clamping to int8:

        P = sat(softmax(scale * q @ k.T) * weight_scale)
        out = sat(P @ v * out_scale)

    `q`, `k`, `v` and `out` are [batch, tokens, heads, size], or [total, heads, size] with prefix sums. `interleaved`
    tensors have two axes [size / 32, 32] in place of `size`, which is then 32, 64 or 128. The other options mean
    what they do in `tw.attention`, and `alibi_slopes` is [heads].
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        *,
        scale: float,
        weight_scale: float,
        out_scale: float,
        interleaved: bool = False,
        causal: bool = False,
        window: tuple[int, int] = (OPEN, OPEN),
        chunk: int = 0,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        q_starts: Tensor | None = None,
        k_starts: Tensor | None = None,
        q_lengths: Tensor | None = None,
        k_lengths: Tensor | None = None,
    ) -> None:
        self._inputs: list[tuple[Tensor, Tensor]] = []  # (a padded stand-in's columns, the tensor that it stands for)
        self._outputs: list[tuple[Tensor, Tensor]] = []
        q, k, v, out = (
            batched(tensor if interleaved else _addressable(tensor, copies).unsqueeze(-2), 5)
            for tensor, copies in ((q, self._inputs), (k, self._inputs), (v, self._inputs), (out, self._outputs))
        )
        batch, tokens, heads = len(q) if q_starts is None else len(q_starts) - 1, *q.shape[1:3]
        is_plain = softcap is None and alibi_slopes is None
        config = replace(
            _tiling(q.shape[3:].numel(), v.shape[3:].numel(), -(-len(q) * tokens // batch), is_plain),
            interleaved=interleaved,
            softcap=softcap is not None,
            alibi=alibi_slopes is not None,
            folds_scale=is_plain and scale in _EXACT_SCALES,
        )
        tiles = heads * (batch * -(-tokens // config.rows) if q_starts is None else tokens // config.rows + batch)
        sizes = min(route.sm_count(q.device), tiles), tiles, batch, heads // k.shape[2]
        band = min(window[0], OPEN), 0 if causal else min(window[1], OPEN), min(chunk, OPEN)
        numbers = softcap, *sizes, *band, scale, weight_scale, out_scale

        empty = absent(torch.int32, 1, q.device)
        tables = [empty if table is None else table for table in (q_starts, k_starts, q_lengths, k_lengths)]
        tables = [counters(q.device), *tables, *([] if alibi_slopes is None else [alibi_slopes])]
        self._launches = []
        for v_part, out_part in zip(v.split(_WIDEST_VALUES, -1), out.split(_WIDEST_VALUES, -1), strict=True):
            tensors = q, k, v_part, out_part, *tables
            self._launches.append((plan(int8_attention_kernel(config), *tensors, *numbers), tensors))

    def __call__(self) -> None:
        for stand_in, tensor in self._inputs + self._outputs:  # rows of no sequence keep what they hold
            stand_in.copy_(tensor)
        for launch, tensors in self._launches:
            launch(*[tensor.data_ptr() for tensor in tensors])
        for stand_in, tensor in self._outputs:
            tensor.copy_(stand_in)


def _addressable(tensor: Tensor, copies: list[tuple[Tensor, Tensor]]) -> Tensor:
    """A tensor that TMA cannot reach gets a stand-in, which is listed in `copies`."""
    if has_whole_rows(tensor):
        return tensor
    stand_in = tensor.new_zeros(padded_shape(tensor.shape, tensor.dtype))
    copies.append((stand_in[..., : tensor.shape[-1]], tensor))
    return stand_in

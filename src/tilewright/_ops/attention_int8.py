"""Attention in int8, as TensorRT-LLM defines it. It serves `fmha -int8`, and is no part of `tw.attention`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.attention.seqlen import VECTORS, WARPGROUP_M, count_blocks
from tilewright._kernels.attention.sm90_int8 import Config, int8_attention_kernel
from tilewright._kernels.attention.tile_scheduler import Division
from tilewright._kernels.attention.window import OPEN
from tilewright._ops import route
from tilewright._ops.attention.arguments import batched, group_arguments
from tilewright._ops.counters import counters
from tilewright._runtime.kernel import collect, kernel_for, prepare
from tilewright._runtime.tensors import has_whole_rows, padded_shape

_HEAD_DIMS = 32, 64, 128, 256, 512  # those that are compiled; others take the next
_WIDEST_VALUES = 128  # wider ones take several launches
_EXACT_SCALES = [2.0**-n for n in range(32)]  # none so large that rounding a row's maximum could overflow its weights


def _tiling(head_dim: int, head_dim_v: int, q_length: int, is_plain: bool) -> Config:
    """Narrow heads with plain scores leave registers for more consumers: take the most that waste the fewest rows."""
    head_dim, head_dim_v = (next(n for n in _HEAD_DIMS if n >= x) for x in (head_dim, min(head_dim_v, _WIDEST_VALUES)))
    choices = (4, 3, 2) if max(head_dim, head_dim_v) <= 64 and is_plain else (2,)
    consumers = min(choices, key=lambda count: cdiv(q_length, count * WARPGROUP_M) * (count + 0.5))
    k_stages, q_stages = min(512 // head_dim, 4), 2 if head_dim <= 128 else 1
    return Config(head_dim=head_dim, head_dim_v=head_dim_v, consumers=consumers, k_stages=k_stages, q_stages=q_stages)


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
            _tiling(q.shape[3:].numel(), v.shape[3:].numel(), cdiv(len(q) * tokens, batch), is_plain),
            interleaved=interleaved,
            softcap=softcap is not None,
            alibi=alibi_slopes is not None,
            keeps_order=alibi_slopes is None and scale > 0,
            folds_scale=is_plain and scale in _EXACT_SCALES,
        )
        m_blocks = count_blocks(q_starts is not None, batch, tokens, config.block_m)
        tiles, group = heads * m_blocks, heads // k.shape[2]
        division = Division(min(route.sm_count(q.device), tiles), tiles, tiles, 0, heads_at_once=group, look_ahead=2)
        arguments: dict[str, Any] = division._asdict() | {"q": q, "k": k, "counters": counters(q.device)}
        tables = {"q_starts": q_starts, "k_starts": k_starts, "q_lengths": q_lengths, "k_lengths": k_lengths}
        for name in VECTORS:
            arguments[name] = q.new_empty(0, dtype=torch.int32) if tables.get(name) is None else tables[name]
        arguments |= {"batch": batch, "kv_heads": k.shape[2]} | group_arguments(group)
        arguments |= {"max_seqlen_q": tokens, "max_seqlen_k": k.shape[1], "chunk": min(chunk, OPEN)}
        arguments |= {"left": min(window[0], OPEN), "right": 0 if causal else min(window[1], OPEN)}
        arguments |= {"scale": scale, "weight_scale": weight_scale, "out_scale": out_scale}
        arguments |= {name: x for name, x in (("softcap", softcap), ("alibi_slopes", alibi_slopes)) if x is not None}

        kernel, self._launches = kernel_for(int8_attention_kernel, config), []
        if q.is_meta:
            collect([kernel])
            return
        for v_part, out_part in zip(v.split(_WIDEST_VALUES, -1), out.split(_WIDEST_VALUES, -1), strict=True):
            named = arguments | {"v": v_part, "out": out_part}
            launch, pointers = prepare(kernel, q.device, named, pdl=False)
            self._launches.append((launch, [named[name] for name in pointers]))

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

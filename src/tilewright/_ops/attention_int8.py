"""Attention in int8, as TensorRT-LLM defines it. It serves `fmha -int8`, and is no part of `tw.attention`."""

import torch
from torch import Tensor

from tilewright._kernels.attention_int8.kernel import Config, int8_attention_kernel
from tilewright._kernels.attention_int8.tiles import GROUP, ROWS
from tilewright._runtime.kernel import plan

_SIZES = 32, 64, 128, 256, 512  # those that are compiled; others take the next
_VALUE_SIZES = 32, 64, 128
_OPEN = 1 << 29  # a side of a window that hides nothing
_EXACT_SCALES = [2.0**-n for n in range(32)]  # none so large that rounding a row's top could overflow its weights
_PIECE = 16  # bytes


class Int8Attention:
    """A launch on fixed tensors. With sat() rounding to even and clamping to int8:

        P = sat(softmax(scale * q @ k.T) * weight_scale)
        out = sat(P @ v * out_scale)

    `q`, `k`, `v` and `out` are [batch, tokens, heads, size], or [total, heads, size] with prefix sums. `interleaved`
    tensors have two axes [size / 32, 32] in place of `size`. No sequence has more than `longest` queries.
    The other options mean what they do in `tw.attention`, and `alibi_slopes` is [heads].
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        *,
        longest: int,
        scale: float,
        weight_scale: float,
        out_scale: float,
        interleaved: bool = False,
        causal: bool = False,
        window: tuple[int, int] = (_OPEN, _OPEN),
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
            _batched(tensor if interleaved else _grouped(tensor, copies))
            for tensor, copies in ((q, self._inputs), (k, self._inputs), (v, self._inputs), (out, self._outputs))
        )
        size, value_size = q.shape[3] * GROUP, v.shape[3] * GROUP
        config = Config(
            size=next(n for n in _SIZES if n >= size),
            value_size=next((n for n in _VALUE_SIZES if n >= value_size), _VALUE_SIZES[-1]),
            softcap=softcap is not None,
            alibi=alibi_slopes is not None,
            folds_scale=scale in _EXACT_SCALES and softcap is None and alibi_slopes is None,
        )
        absent = torch.empty(0, dtype=torch.int32, device=q.device)
        tables = [absent if table is None else table for table in (q_starts, k_starts, q_lengths, k_lengths)]
        self._tensors = [q, k, v.view(torch.uint32), out, *tables, *([] if alibi_slopes is None else [alibi_slopes])]
        batch = len(q) if q_starts is None else len(q_starts) - 1
        grid = batch, -(-longest // ROWS), -(-value_size // config.value_size)
        band = min(window[0], _OPEN), 0 if causal else min(window[1], _OPEN), min(chunk, _OPEN)
        scales = scale, weight_scale, out_scale
        self._plan = plan(int8_attention_kernel(config), *self._tensors, softcap, *grid, *band, *scales)

    def __call__(self) -> None:
        for stand_in, tensor in self._inputs + self._outputs:  # rows of no sequence keep what they hold
            stand_in.copy_(tensor)
        self._plan(*[tensor.data_ptr() for tensor in self._tensors])
        for stand_in, tensor in self._outputs:
            tensor.copy_(stand_in)


def _batched(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 5 else tensor[None]


def _grouped(tensor: Tensor, copies: list[tuple[Tensor, Tensor]]) -> Tensor:
    """With its columns in groups. A tensor that 16-byte accesses cannot reach gets a stand-in, listed in `copies`."""
    size = tensor.shape[-1]
    padded = _PIECE if size <= _PIECE else -(-size // GROUP) * GROUP
    steps = tensor.data_ptr(), *tensor.stride()[:-1]
    if size != padded or tensor.stride(-1) != 1 or any(step % _PIECE for step in steps):
        stand_in = tensor.new_zeros(*tensor.shape[:-1], padded)
        copies.append((stand_in[..., :size], tensor))
        tensor = stand_in
    return tensor.unflatten(-1, (-1, min(padded, GROUP)))

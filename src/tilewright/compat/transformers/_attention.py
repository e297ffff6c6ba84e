"""The function that Transformers calls in each attention layer."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.call import UNBOUNDED, Call
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.errors import ArgumentError
from tilewright.compat._hooks.drop_in import NotOffered
from tilewright.compat.transformers._masks import Visible, visible_keys
from tilewright.compat.transformers._models import labels_causal_layers, refused_options, takes_sdpa_masks


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, size] and gives [batch, length, heads, size]."""
    if dropout:
        raise NotOffered("dropout in attention (call model.eval(), or set the attention's dropout to 0)")
    for name in refused_options(type(module)):
        if options.get(name) is not None:
            raise NotOffered(f"attention with this model's {name}")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, queries, _, _ = q.shape
    if batch == 1 and k.shape[0] != 1:  # learned queries
        q = q.expand(k.shape[0], -1, -1, -1)
    if attention_mask is not None:
        seen = visible_keys(attention_mask, k)
    elif queries > 1 and (_is_causal(module) if is_causal is None else is_causal):
        seen = _causal_from_the_start(q, k)
    else:
        seen = _ALL
    if seen.keys is not None:
        k, v = k[:, : seen.keys], v[:, : seen.keys]
    call = Call(
        q, k, v, scaling and float(scaling), seen.left, seen.right, 0, float(softcap or 0),
        mask=seen.mask, sink=s_aux, k_lengths=seen.lengths, k_padding=seen.padding,
    )  # fmt: skip
    try:
        return attention_op.call(call)[0], None
    except ArgumentError as error:
        if query.dtype == torch.float32:
            raise NotOffered("float32 attention (load the model with dtype=torch.bfloat16, or use autocast)") from error
        raise


_ALL, _CAUSAL = Visible(), Visible(UNBOUNDED, 0)


def _is_causal(layer: torch.nn.Module) -> bool:
    """A layer that does not say is causal for `sdpa`, while for `eager` no mask means that all keys are seen."""
    config = getattr(layer, "config", None)
    if hasattr(layer, "is_causal"):
        return bool(layer.is_causal) and labels_causal_layers(config)
    return takes_sdpa_masks(type(config))


def _causal_from_the_start(q: Tensor, k: Tensor) -> Visible:
    """With no mask, query i sees the keys up to i. Further keys are the unwritten end of a static cache."""
    queries, keys = q.shape[1], k.shape[1]
    if keys < queries:
        return Visible(mask=torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril())
    return _CAUSAL if keys == queries else Visible(UNBOUNDED, 0, keys=queries)

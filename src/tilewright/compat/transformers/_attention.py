"""The function that Transformers calls in each attention layer."""

from typing import Any, cast

import torch
from torch import Tensor

from tilewright._ops.attention.call import LONG_QUERIES, UNBOUNDED, Call
from tilewright._ops.attention.dropout import draw_rng_state
from tilewright._ops.attention.mods.description import describe
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.errors import ArgumentError
from tilewright.compat._hooks.drop_in import NotOffered
from tilewright.compat.transformers._masks import Visible, by_element, visible_keys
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
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, size] and gives [batch, length, heads, size]."""
    for name in refused_options(type(module)):
        if options.get(name) is not None:
            raise NotOffered(f"attention with this model's {name}")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch, queries, _, _ = q.shape
    if batch == 1 and k.shape[0] != 1:  # learned queries
        q = q.expand(k.shape[0], -1, -1, -1)
    if attention_mask is not None:
        seen = visible_keys(attention_mask, k)
        if position_bias is not None and seen.starts is not None:
            seen = by_element(attention_mask)
    elif queries > 1 and (_is_causal(module) if is_causal is None else is_causal):
        seen = _causal_from_the_start(q, k)
    else:
        seen = _ALL
    q_starts, k_starts = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if q_starts is not None and k_starts is not None:
        if position_bias is not None:
            raise NotOffered("a position bias on sequences that are packed by `cu_seq_lens_q`")
        if attention_mask is None:
            seen = _window(_is_causal(module) if is_causal is None else is_causal, options.get("sliding_window"))
        seen = _within_sequences(seen, attention_mask, (q_starts.int(), k_starts.int()), q, k)
    if seen.keys is not None:
        k, v = k[:, : seen.keys], v[:, : seen.keys]
    call = Call(
        q, k, v, scaling and float(scaling), seen.left, seen.right, 0, float(softcap or 0),
        mask=seen.mask, sink=s_aux, k_lengths=seen.lengths, k_padding=seen.padding,
        dropout=float(dropout), rng_state=draw_rng_state(q) if dropout else None,
    )  # fmt: skip
    if terms := [x[..., : k.shape[1]] for x in (seen.bias, position_bias) if x is not None]:
        mods, captured = describe(q, None, None, None, sum(terms[1:], terms[0]))
        call = call._replace(mods=mods, captured=captured)
    if options.get("block_table") is not None:
        call = _decoding_on_pages(call, options)
    elif seen.starts is not None:
        call = _packed(call, seen.starts, options.get("max_length_q"))
    try:
        return attention_op.call(call)[0].view(*q.shape[:3], v.shape[3]), None
    except ArgumentError as error:
        if query.dtype == torch.float32:
            raise NotOffered("float32 attention (load the model with dtype=torch.bfloat16, or use autocast)") from error
        raise


_ALL, _CAUSAL = Visible(), Visible(UNBOUNDED, 0)


def _window(is_causal: bool, size: int | tuple[int, int] | None) -> Visible:
    """As Transformers reads `sliding_window` for FlashAttention."""
    left, right = (UNBOUNDED,) * 2 if size is None else (size - 1,) * 2 if isinstance(size, int) else size
    return Visible(left, 0 if is_causal else right)


def _within_sequences(
    seen: Visible, mask: Tensor | None, starts: tuple[Tensor, Tensor], q: Tensor, k: Tensor
) -> Visible:
    """The caller has said where its packed sequences start, which a mask may not know."""
    if mask is None or (all(x is None for x in seen[2:]) and q.shape[1] == k.shape[1]):
        return seen._replace(starts=starts)
    if seen.starts is not None and seen.starts[0].equal(starts[0]):
        return seen
    of_q, of_k = (
        torch.bucketize(torch.arange(x.shape[0] * x.shape[1], device=x.device), cuts, right=True).view(x.shape[:2])
        for x, cuts in zip((q, k), starts, strict=True)
    )
    seen = by_element(mask)
    return seen._replace(mask=(of_q[:, None, :, None] == of_k[:, None, None]) & cast(Tensor, seen.mask))


def _packed(call: Call, starts: tuple[Tensor, Tensor], longest: Any) -> Call:
    q, k, v = (x.flatten(0, 1) for x in (call.q, call.k, call.v))
    hint = min(longest, LONG_QUERIES) if isinstance(longest, int) else 0
    return call._replace(q=q, k=k, v=v, q_starts=starts[0], k_starts=starts[1], max_q_length=hint)


def _decoding_on_pages(call: Call, options: dict[str, Any]) -> Call:
    """Continuous batching leaves it to us to append each sequence's one token. Padding has no pages, and no keys."""
    q, new_k, new_v = (x.transpose(0, 1) for x in (call.q, call.k, call.v))
    lengths = options["cu_seq_lens_k"][: len(q) + 1].diff().int() - 1
    cache = {"k": options["k_cache"], "v": options["v_cache"], "page_table": options["block_table"]}
    return call._replace(q=q, new_k=new_k, new_v=new_v, k_lengths=lengths, **cache)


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

"""DeepSeek-V3.2's attention on our indexer and sparse attention.

Transformers expands the latent cache to every head, and masks all but the chosen keys. Here the expansion is absorbed
into the queries and the outputs, so that only the chosen latent rows are read.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._ops.gemm.api import matmul
from tilewright._ops.gemm.reference import widened
from tilewright._ops.indexer.api import index_scores, top_indices
from tilewright._ops.indexer.checks import HEAD_DIMS, MOST_HEADS
from tilewright._ops.mla.api import sparse_attention
from tilewright._ops.quantize.api import quantize

# For each class of layer, its modeling file's function that turns the indexer's queries and keys.
INDEXER_ROTARY = {
    "DeepseekV32Attention": "apply_rotary_pos_emb",
    "GlmMoeDsaAttention": "apply_rotary_pos_emb_interleave",
}
_MOST_SCORES = 1 << 28  # at a time


def obstacle(layer: Any) -> str | None:
    if type(layer).__name__ not in INDEXER_ROTARY:
        return "an indexer that we do not know"
    if not hasattr(sys.modules[type(layer).__module__], "prepare_indexer_keys") or "forward" in vars(layer):
        return "another form of DeepSeek's attention than that of Transformers 5.27"
    if (layer.kv_lora_rank, layer.qk_rope_head_dim) != (HEAD_DIM_V, 64) or layer.config.dtype == torch.float16:
        return f"latent rows other than {HEAD_DIM_V} + 64 of bfloat16"
    if layer.config.index_head_dim not in HEAD_DIMS or layer.config.index_n_heads > MOST_HEADS:
        return "the shape of the indexer's heads"
    return None


def forward(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Training, another implementation, a paged cache or an adapter on `kv_b_proj` takes the class's own way."""
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in (hidden_states, *layer.parameters()))
    trains = learns or layer.training  # a reentrant checkpoint's first pass has no gradients, yet must equal its second
    is_plain = isinstance(layer.kv_b_proj, torch.nn.Linear) and hidden_states.dtype == torch.bfloat16
    if trains or not is_plain or layer.config._attn_implementation != "tilewright" or "block_table" in options:
        return type(layer).forward(layer, hidden_states, position_embeddings, attention_mask, cache=cache, **options)
    modeling, heads, nope = sys.modules[type(layer).__module__], layer.num_heads, layer.qk_nope_head_dim
    batch, length, _ = hidden_states.shape
    q_latent = layer.q_a_layernorm(layer.q_a_proj(hidden_states))
    q = layer.q_b_proj(q_latent).unflatten(2, (heads, -1))
    compressed = layer.kv_a_proj_with_mqa(hidden_states)[:, None]
    latent = layer.kv_a_layernorm(compressed[..., :HEAD_DIM_V])
    q_rotary, k_rotary = modeling.apply_rotary_pos_emb_interleave(
        q[..., nope:].transpose(1, 2), compressed[..., HEAD_DIM_V:], *position_embeddings
    )
    if cache is not None:
        latent, k_rotary = cache.update(latent, k_rotary, layer.layer_idx, kwargs=options)
    chosen = options.get("prev_topk_indices")
    if layer.indexer is not None:
        chosen = _chosen_keys(layer, hidden_states, q_latent, position_embeddings, attention_mask, cache)
    if chosen is None:
        raise ValueError(f"layer {layer.layer_idx} has no indexer, and no earlier layer has chosen its keys")

    to_keys, to_values = _expansion(layer.kv_b_proj).unflatten(0, (heads, -1)).split([nope, layer.v_head_dim], 1)
    queries = q.new_empty(batch * length, heads, HEAD_DIM_V + k_rotary.shape[3])
    matmul(q.flatten(0, 1)[..., :nope].transpose(0, 1), to_keys, out=queries[..., :HEAD_DIM_V].transpose(0, 1))
    queries[..., HEAD_DIM_V:] = q_rotary.transpose(1, 2).flatten(0, 1)
    rows = torch.cat([latent, k_rotary], 3).view(-1, 1, queries.shape[2])
    first_rows = latent.shape[2] * torch.arange(batch, dtype=torch.int32, device=q.device)[:, None, None]
    indices = torch.where(chosen < 0, -1, chosen + first_rows).int().view(batch * length, 1, -1)
    mixed = sparse_attention(queries, rows, indices, scale=layer.scaling)[0]
    values = q.new_empty(batch * length, heads, layer.v_head_dim)
    matmul(mixed.transpose(0, 1), to_values.mT, out=values.transpose(0, 1))
    result = layer.o_proj(values.view(batch, length, -1))
    return (result, None, chosen) if hasattr(layer, "skip_topk") else (result, None)


def _expansion(projection: Any) -> Tensor:
    if (scale := getattr(projection, "weight_scale_inv", None)) is None:
        return projection.weight
    if not scale.dim():
        return (projection.weight.float() * scale).bfloat16()
    return widened(projection.weight, scale.float(), (SCALE_BLOCK, SCALE_BLOCK), torch.float32).bfloat16()


def _chosen_keys(
    layer: Any, hidden_states: Tensor, q_latent: Tensor, rotary: tuple[Tensor, Tensor], counts: Tensor, cache: Any
) -> Tensor:
    """Each query's places in the cache, or -1. `counts` are running sums of the real tokens, whose keys lie packed."""
    indexer, modeling, turned = layer.indexer, sys.modules[type(layer).__module__], layer.qk_rope_head_dim
    batch, length, _ = hidden_states.shape
    q = indexer.wq_b(q_latent).unflatten(2, (indexer.n_heads, -1))
    k = indexer.k_norm(indexer.wk(hidden_states))[:, :, None]
    turn = getattr(modeling, INDEXER_ROTARY[type(layer).__name__])
    q[..., :turned], k[..., :turned] = turn(q[..., :turned], k[..., :turned], *rotary, unsqueeze_dim=2)
    k = modeling.prepare_indexer_keys(k[:, :, 0], counts)
    if cache is not None:
        k = cache.update_compressed_states(k, layer.layer_idx, counts, length)
    (q, q_scale), (keys, k_scale) = quantize(q.flatten(0, 2)), quantize(k.flatten(0, 1))
    q, width = q.view(batch * length, indexer.n_heads, -1), k.shape[1]
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype)).flatten(0, 1)
    weights = weights.float() * q_scale.view(weights.shape)  # a common positive factor would change no choice

    # Padding does not raise the count, and the first token of a packed sequence raises it by more than one.
    counts = torch.atleast_2d(counts)
    seen, step = counts[:, -length:], counts[:, -length - 1 :].diff()
    first = ((seen - 1) * (step > 1)).cummax(1).values
    starts = (first + width * torch.arange(batch, device=k.device)[:, None]).int().flatten()
    spans = ((seen - first) * (step > 0)).int().flatten()
    picks = spans.new_empty(batch * length, indexer.index_topk)
    for top in range(0, len(q), at_once := max(_MOST_SCORES // width, 1)):
        part = slice(top, top + at_once)
        bounds: Any = {"starts": starts[part], "ends": starts[part] + spans[part]}
        scores = index_scores(q[part], keys, weights[part], k_scale=k_scale[:, 0], width=width, **bounds)
        top_indices(scores, indexer.index_topk, ends=spans[part], out=picks[part])
    picks = picks.view(batch, length, -1)
    places = torch.searchsorted(counts.contiguous(), (picks + first[..., None] + 1).flatten(1)) + counts[0, 0] - 1
    return torch.where(picks < 0, -1, places.view_as(picks)).int()

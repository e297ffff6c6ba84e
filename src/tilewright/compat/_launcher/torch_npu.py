"""`torch_npu` under `tilewright run --npu`. Programs use its attention to check another, so it is never ours."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.compat._hooks.drop_in import NotOffered, not_offered

__getattr__ = not_offered("torch_npu")
npu = torch.npu  # type: ignore[attr-defined]

# The permutation that brings each layout to [batch, heads, length, size], once H is split into heads.
_LAYOUTS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}


def npu_fusion_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    head_num: int,
    input_layout: str,
    *,
    atten_mask: torch.Tensor | None = None,
    scale: float = 1.0,
    pre_tockens: int = 2**31 - 1,
    next_tockens: int = 2**31 - 1,
    **options: object,
) -> tuple[torch.Tensor | None, ...]:
    """PyTorch's attention, first in a tuple of seven. `atten_mask` hides the keys where it is nonzero."""
    defaults = {"keep_prob": 1, "sparse_mode": 0}
    for name, option in options.items():
        if name not in ("inner_precise", "gen_mask_parallel", "sync") and option != defaults.get(name):
            raise NotOffered(f"npu_fusion_attention with {name}")
    if input_layout not in _LAYOUTS:
        raise NotOffered(f"npu_fusion_attention with input_layout {input_layout!r}")
    order, merged_heads = _LAYOUTS[input_layout], input_layout.endswith("H")
    tensors = [query, key, value]
    if merged_heads:
        tensors = [x.unflatten(-1, (-1, query.size(-1) // head_num)) for x in tensors]
    q, k, v = (x.permute(order) for x in tensors)
    if q.size(1) != head_num:
        raise ValueError(f"head_num is {head_num}, but a {input_layout} query of {tuple(query.shape)} has {q.size(1)}")
    if pre_tockens < q.size(2) - 1 or next_tockens < k.size(2) - 1:
        raise NotOffered("npu_fusion_attention with a band narrower than the sequence")
    keep = None if atten_mask is None else atten_mask == 0
    # Without the flash back end, the call is PyTorch's own even under `tilewright run`.
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, keep, scale=scale, enable_gqa=k.size(1) != head_num
        )
    out = out.permute([order.index(axis) for axis in range(4)])
    return (out.flatten(-2) if merged_heads else out), *[None] * 6

"""FlashMLA's sparse prefill, with the arguments that vLLM's and SGLang's builds add to it."""

from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._ops.errors import ArgumentError, renamed
from tilewright._ops.mla.call import Call
from tilewright._ops.mla.torch_ops import sparse_op
from tilewright.compat._hooks.drop_in import not_offered, replaces, since

__all__ = ["flash_mla_sparse_fwd"]
__getattr__ = not_offered(__name__)

_THEIR_NAMES = {"scale": "sm_scale", "sink": "attn_sink", "lengths": "topk_length"}


@replaces
@since("attn_sink")
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = HEAD_DIM_V,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`tilewright.sparse_attention` under FlashMLA's names. Returns `out`, `max_logits` and `lse`.

    The last two are natural logarithms by default, in base 2 if `return_log2_lse` is True, and None if it is False.
    `use_legacy` picks among FlashMLA's own kernels, and has no effect here.
    """
    if d_v != HEAD_DIM_V:
        raise ArgumentError("d_v", f"must be {HEAD_DIM_V}, not {d_v!r}")
    try:
        out, max_logits, lse = sparse_op.call(
            Call(q, kv, indices, sm_scale, topk_length, attn_sink, out, bool(return_log2_lse))
        )
    except ArgumentError as error:
        raise renamed(error, _THEIR_NAMES) from None
    return (out, None, None) if return_log2_lse is False else (out, max_logits, lse)

"""Importing this registers Tilewright with `torch.nn.attention`, and changes nothing else.

`activate_flash_attention_impl("tilewright")` then sends `scaled_dot_product_attention` to us. PyTorch would prefer
cuDNN on Hopper, and never gives a masked call to its flash back end. So we take the function itself, as well as that
back end's operators. What we do not serve goes on to PyTorch's own choice.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Parameter
from torch.nn.attention import register_flash_attention_impl

from tilewright._ops.attention.backward.call import Backward
from tilewright._ops.attention.backward.torch_ops import backward_op
from tilewright._ops.attention.call import UNBOUNDED, Call
from tilewright._ops.attention.checks import HALVES
from tilewright._ops.attention.dropout import draw_rng_state
from tilewright._ops.attention.mods.description import describe
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.errors import ArgumentError
from tilewright._ops.route import has_kernels
from tilewright.compat.flash_attn._weights import signed_weights

__all__: list[str] = []

_PLAIN = Tensor, Parameter, FakeTensor, FunctionalTensor
_aten = torch.ops.aten


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if _is_ours(query, key, value, attn_mask, dropout_p, is_causal, options.get("enable_gqa", False)):
        try:
            return _attend(query, key, value, attn_mask, dropout_p, is_causal, options.get("scale"))
        except ArgumentError:  # PyTorch may broadcast what we do not, or else has its own words for the mistake
            pass
    decompose = _aten.scaled_dot_product_attention.default.decompose
    return decompose(query, key, value, attn_mask, dropout_p, is_causal, **options)


def _is_ours(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, enable_gqa: bool
) -> bool:
    """A program that has turned the flash back end off has chosen another."""
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if query.dtype not in HALVES or not all(type(x) in _PLAIN and x.layout == torch.strided for x in tensors):
        return False
    if not has_kernels(query.device) or not torch.backends.cuda.flash_sdp_enabled() or key.dtype != query.dtype:
        return False
    if mask is not None and (is_causal or mask.dtype not in (torch.bool, torch.float32, query.dtype)):
        return False
    if mask is not None and mask.requires_grad and torch.are_deterministic_algorithms_enabled():
        return False
    is_grouped = query.dim() == key.dim() == value.dim() == 4 and (enable_gqa or key.shape[1] in (1, query.shape[1]))
    return is_grouped and not torch._C._are_functorch_transforms_active()


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    fields: dict[str, Any] = {"heads_first": query.stride(1) > query.stride(2)}
    if is_causal:  # PyTorch's starts at the top left
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        fields["right"] = q.shape[1] - k.shape[1]
    if mask is not None and mask.dtype == torch.bool:
        fields["mask"] = mask
    elif mask is not None:
        fields["mods"], fields["captured"] = describe(q, None, None, None, mask)
    if dropout:
        fields |= {"dropout": dropout, "rng_state": draw_rng_state(q)}
    return attention_op.call(Call(q, k, v, scale, **fields))[0].transpose(1, 2)


def _flash_fields(
    starts: tuple[Tensor | None, Tensor | None],
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> dict[str, Any]:
    left, right = (UNBOUNDED if side is None or side < 0 else side for side in (window_size_left, window_size_right))
    q_starts, k_starts = (None if x is None or not x.numel() else x for x in starts)
    window = {"left": left, "right": 0 if is_causal else right}
    return {"q_starts": q_starts, "k_starts": k_starts, "dropout": dropout_p, "scale": scale, **window}


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    fields = _flash_fields((cum_seq_q, None if block_table is not None else cum_seq_k), dropout_p, is_causal, **options)
    if block_table is not None and seqused_k is None and cum_seq_k is not None:
        seqused_k = cum_seq_k.diff()
    rng_state = draw_rng_state(query) if dropout_p else query.new_empty(2, dtype=torch.int64)
    fields |= {"k_lengths": seqused_k, "alibi_slopes": alibi_slopes, "page_table": block_table, "rng_state": rng_state}
    out = torch.empty_like(query) if query.shape[-1] == value.shape[-1] else None
    call = Call(query, key, value, return_lse=True, empty_lse=torch.inf, out=out, **fields)
    out, lse = attention_op.run(call)
    weights = signed_weights(call, max_q, max_k) if return_debug_mask and dropout_p else query.new_empty(0)
    return out, lse, rng_state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), weights


def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    fields = _flash_fields((cum_seq_q, cum_seq_k), dropout_p, is_causal, **options)
    fields |= {"deterministic": torch.are_deterministic_algorithms_enabled()}
    fields |= {"rng_state": rng_state.view(torch.int64) if dropout_p else None}
    return backward_op.run(Backward(query, key, value, grad_out, out, logsumexp, **fields))[:3]


def _on_our_gpus(ours: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """The device alone decides, so one library serves both passes of a call."""

    def kernel(keys: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if has_kernels(first.device):
            return ours(first, *args, **kwargs)
        return original.call_boxed(keys, first, *args, **kwargs)

    return kernel


class _Activation:
    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")  # that we override a kernel
            for key in "CUDA", "AutogradCUDA", "CPU", "AutogradCPU":  # the CPU's, for the simulator
                self._library.impl("scaled_dot_product_attention", _attention, key)
            for name, ours in ("forward", _flash_forward), ("backward", _flash_backward):
                operator = f"aten::_flash_attention_{name}"
                if torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CUDA"):
                    kernel = _on_our_gpus(ours, torch.library.get_kernel(operator, "CUDA"))
                    self._library.impl(operator, kernel, "CUDA", with_keyset=True)

    def remove(self) -> None:
        self._library._destroy()


register_flash_attention_impl("tilewright", register_fn=_Activation)

"""`attention_forward`. One kernel serves all of upstream's modes, operators and layouts."""

import os
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.call import Call
from tilewright._ops.attention.checks import HALVES
from tilewright._ops.attention.torch_ops import attention_op, plain_attention_op
from tilewright._ops.checks import check_tensor
from tilewright._ops.errors import ArgumentError
from tilewright.compat._hooks.drop_in import not_offered, replaces_forward
from tilewright.compat.mindiesd.utils.exception import ParametersInvalid

__all__ = ["attention_forward"]

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask"}
_MODES = ("runtime", "static", "manual")
_OPERATORS = ("fused_attn_score", "prompt_flash_attn", "ascend_laser_attention")
_LAYOUTS = ("BNSD", "BSND", "BSH")


class _Refusal(ParametersInvalid, ArgumentError):
    """Upstream's type for the caller, and ours so that an installed MindIE-SD gets the call."""

    def __init__(self, argument: str, problem: str = "") -> None:
        Exception.__init__(self, argument, problem)

    def __str__(self) -> str:
        return str(ParametersInvalid(f"{self.argument} {self.problem}".rstrip()))


@replaces_forward
def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    fused: bool = True,
    head_first: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Attention over [batch, length, heads, size], or over [batch, heads, length, size] with `head_first`.

    `attn_mask` keeps where it is not zero. `fused=False` runs plain PyTorch.
    """
    try:
        for name, tensor in ("query", query), ("key", key), ("value", value):
            if not isinstance(tensor, Tensor) or tensor.dim() != 4:
                found = f"{tensor.dim()}-D" if isinstance(tensor, Tensor) else type(tensor).__name__
                raise ArgumentError(name, f"must be a 4-D tensor, not {found}")
        if scale is not None and not isinstance(scale, float):
            raise ArgumentError("scale", f"must be a float, not {type(scale).__name__}")
        if not isinstance(fused, bool):
            raise ArgumentError("fused", f"must be a bool, not {type(fused).__name__}")
        check_tensor("query", query, HALVES if fused else (*HALVES, torch.float32))
        if fused:
            _check_options(kwargs)
        q, k, v = (tensor.transpose(1, 2) if head_first else tensor for tensor in (query, key, value))
        call = Call(q, k, v, scale, mask=None if attn_mask is None else _as_booleans(attn_mask))
        out, _ = (attention_op if fused else plain_attention_op).call(call)
    except ArgumentError as error:
        raise _Refusal(_NAMES.get(error.argument, error.argument), error.problem) from None
    return out.transpose(1, 2) if head_first else out


def _check_options(options: dict[str, Any]) -> None:
    def check(name: str, value: object, known: tuple[str, ...]) -> None:
        if value not in known:
            raise ArgumentError(name, f"must be one of {', '.join(known)}, not {value!r}")

    check("opt_mode", options.get("opt_mode", "runtime"), _MODES)
    if options.get("opt_mode") == "manual":
        if operator := os.environ.get("MINDIE_SD_FA_TYPE"):
            check("MINDIE_SD_FA_TYPE", operator, _OPERATORS)
        else:
            check("op_type", options.get("op_type", _OPERATORS[0]), _OPERATORS)
        check("layout", options.get("layout", _LAYOUTS[0]), _LAYOUTS)


def _as_booleans(mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        found = f"{mask.dim()}-D" if isinstance(mask, Tensor) else type(mask).__name__
        raise ArgumentError("attn_mask", f"must be a 2-D or 4-D tensor, not {found}")
    if mask.dtype == torch.bool:
        return mask
    distinct = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    return (distinct != 0).expand(mask.shape)


__getattr__ = not_offered(__name__)

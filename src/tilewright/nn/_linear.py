"""`torch.nn.Linear` on `tw.matmul`."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ops.errors import ArgumentError, renamed
from tilewright._ops.gemm.api import matmul
from tilewright._ops.gemm.checks import FP8
from tilewright._ops.quantize.api import quantize
from tilewright.nn._fp8 import match_checkpoint, to_fp8

_NARROWED = torch.float32, torch.bfloat16, torch.float16


class Linear(torch.nn.Linear):
    """For bfloat16 or float16, or for float32 under autocast. A row's bits do not depend on the batch.

    With `fp8`, or once it has loaded such a checkpoint, `weight` is float8_e4m3fn and `weight_scale_inv` has a scale
    for each block of 128 by 128. The input is then quantised as by `tw.quantize`, and there are no gradients.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        fp8: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        if fp8:
            to_fp8(self, "weight")

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested and self.weight.dtype != FP8:
            return super().forward(input)
        rows = input if input.dim() == 2 else input.reshape(input.shape[:-1].numel(), input.shape[-1])
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        if torch.is_autocast_enabled(device := "cuda" if input.is_cuda else "cpu"):
            dtype = torch.get_autocast_dtype(device)  # as for `torch.nn.Linear`, even over the other 16-bit type
            rows, weight = (x.to(dtype) if x.dtype in _NARROWED else x for x in (rows, weight))
            bias = bias if bias is None or bias.dtype == torch.float32 else bias.to(dtype)
        scale = self._buffers.get("weight_scale_inv", self._parameters.get("weight_scale_inv"))
        try:
            result = matmul(rows, weight.T, add=bias) if scale is None else self._in_fp8(rows, scale, bias)
        except ArgumentError as error:
            raise renamed(error, {"a": "input", "x": "input", "b": "weight.T", "add": "bias"}) from None
        return result if input.dim() == 2 else result.view(*input.shape[:-1], result.shape[1])

    def _in_fp8(self, rows: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        if self.weight.dtype != FP8:
            raise TypeError(f"this layer's FP8 weight has been cast to {self.weight.dtype}, which drops its scales")
        values, scales = quantize(rows)
        scale = scale.float().T if scale.dim() else scale.float()
        return matmul(values, self.weight.T, a_scale=scales, b_scale=scale, add=bias, out_dtype=rows.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **options: Any) -> None:
        match_checkpoint(("weight",), self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others, **options)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", fp8=True" if self.weight.dtype == FP8 else "")

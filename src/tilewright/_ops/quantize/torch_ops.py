"""The cast to FP8 as an operation, and as PyTorch's operator."""

from tilewright._ops.op import Op
from tilewright._ops.quantize.call import Call, check, shapes
from tilewright._ops.quantize.launch import plan_quantize
from tilewright._ops.quantize.reference import reference

quantize_op = Op(Call, check=check, shapes=shapes, reference=reference, plan=plan_quantize)

_OPTIONS = "int block_rows, int block_columns, bool power_of_two, float least_amax, bool packed_scales"
quantize_op.define(f"quantize(Tensor x, {_OPTIONS}) -> (Tensor, Tensor)")

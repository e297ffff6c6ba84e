"""The plan of a cast to FP8: one launch, after a copy if the input's rows are not aligned."""

from torch import Tensor

from tilewright._kernels.quantize.blockwise import Config, quantize
from tilewright._ops.plan import Plan
from tilewright._ops.quantize.call import Call
from tilewright._runtime.kernel import kernel_for
from tilewright._runtime.tensors import dtype_name, has_aligned_rows, merges_in_place


def plan_quantize(plan: Plan, call: Call, values: Tensor, scales: Tensor) -> None:
    x = call.x
    if x.numel() == 0:
        return
    if not (has_aligned_rows(x) and merges_in_place(x, x.dim() - 2)):
        x = plan.aligned_copy(x)
    k_multiple = 1 if x.shape[-1] % 16 else 16
    config = Config(dtype_name(x.dtype), (call.block_rows, call.block_columns), call.power_of_two, k_multiple)
    x, values, scales = (tensor.view(-1, *tensor.shape[-2:]) for tensor in (x, values, scales))
    plan.launch(kernel_for(quantize, config), x=x, values=values, scales=scales, least_amax=call.least_amax)

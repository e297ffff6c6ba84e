"""The cast to FP8 in plain PyTorch, with the kernel's bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright._kernels.quantize.blockwise import E4M3_MAX
from tilewright._ops.quantize.call import Call

_CHUNK_ELEMENTS = 1 << 26


def reference(call: Call, values: Tensor, scales: Tensor) -> None:
    if call.x.numel() == 0:
        return
    (m, k), height, width = call.x.shape[-2:], call.block_rows, call.block_columns
    step = max(_CHUNK_ELEMENTS * m // call.x.numel() // height, 1) * height
    for top in range(0, m, step):
        part = call.x[..., top : top + step, :].float()
        rows = part.shape[-2]
        blocks = pad(part, (0, -k % width, 0, -rows % height)).unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        amax = blocks.abs().nan_to_num(0, torch.inf).amax((-3, -1)).clamp_min(call.least_amax)
        found = amax / amax.new_full((), E4M3_MAX)  # CUDA would multiply by a Python number's reciprocal
        if call.power_of_two:  # any bit of the mantissa carries into the exponent
            found = ((found.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
        scaled = (blocks * found.reciprocal()[..., None, :, None]).flatten(-2).flatten(-3, -2)
        values[..., top : top + step, :] = scaled[..., :rows, :k]
        scales[..., top // height : (top + step) // height, :] = found

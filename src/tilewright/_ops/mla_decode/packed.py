"""Where the parts of a token lie in DeepSeek's packed caches, which are [pages, page_size, 1, bytes]."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_decode.config import PACKED, PANEL, Format

BYTE_DTYPES = torch.uint8, torch.int8, torch.float8_e4m3fn


class Fields(NamedTuple):
    """Views of the cache's bytes, each [pages, page_size, bytes]."""

    codes: Tensor  # always 512: where there are fewer, the rotary part follows them
    scales: Tensor
    rotary: Tensor | None


def format_of(cache: Tensor) -> Format:
    return next(form for size, form in PACKED.items() if size == cache.shape[-1])  # a traced size has no hash


def scales_follow_page(form: Format) -> bool:
    """Or else each token's follow its codes."""
    return form.scale_block == 64


def fields(cache: Tensor) -> Fields:
    form, (pages, page_size, _, token_bytes), raw = format_of(cache), cache.shape, cache.view(torch.uint8)
    page_stride = cache.stride(0) if pages > 1 else 0  # or else PyTorch's is arbitrary

    def field(offset: int, stride: int, size: int) -> Tensor:
        start = raw.storage_offset() + (offset if pages else 0)
        return raw.as_strided((pages, page_size, size), (page_stride, stride, 1), start)

    if scales_follow_page(form):
        stride = form.codes + 2 * PANEL
        scales = field(page_size * stride, token_bytes - stride, token_bytes - stride)
        return Fields(field(0, stride, HEAD_DIM_V), scales, field(form.codes, stride, 2 * PANEL))
    stride, scale_bytes = cache.stride(1) if page_size > 1 else 0, 4 * form.codes // form.scale_block
    rotary = field(form.codes + scale_bytes, stride, 2 * PANEL) if form.has_rotary else None
    return Fields(field(0, stride, form.codes), field(form.codes, stride, scale_bytes), rotary)

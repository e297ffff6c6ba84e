"""What a decoding kernel is compiled for."""

from typing import NamedTuple

from tilewright._kernels.mla.config import HEAD_DIM_V

BLOCK_M = 64  # the rows of a tile: the heads that share a cache row, of one query after another
PANEL = 64  # the 16-bit columns in 128 bytes, and the width of a row's rotary part


class Format(NamedTuple):
    """How a row is stored: its first `codes` columns in E4M3, and the rest in 16 bits."""

    head_dim: int
    codes: int = 0
    scale_block: int = 0  # the codes that share a scale: a float32 for 128, or an exponent byte for 64

    @property
    def has_rotary(self) -> bool:
        """Whether the last 64 columns are apart from the others, by their place or by their type."""
        return self.head_dim > HEAD_DIM_V or 0 < self.codes < self.head_dim

    @property
    def is_e4m3(self) -> bool:
        return self.codes == self.head_dim and not self.scale_block


# DeepSeek's packed caches, by the bytes of a token.
PACKED = {656: Format(576, 512, 128), 528: Format(512, 512, 128), 584: Format(512, 448, 64)}


class Config(NamedTuple):
    dtype: str  # of the products and the output
    q: Format
    kv: Format
    tma: bool = False  # whole steps lie in one page
    extra_cache: bool = False
    general: bool = False  # takes `Options`, and rows that are narrower than their format

    @property
    def is_sparse(self) -> bool:
        return self.kv.scale_block > 0

"""A block's keys and values in shared memory: as they are loaded, and as wgmma reads them."""

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.paged_kv import Source
from tilewright._kernels.common.tma import CONVERTER_WARPS, StagedTiles, convert_stage, tile_width

_CONVERTED_STAGES = 2
_CONVERTERS = 32 * CONVERTER_WARPS


def kv_shapes(config: Config) -> dict[str, tuple[int, int, int]]:
    """The loaded tiles, which hold `kv_dtype`, and the converted ones."""
    columns = {"k": config.block_k, "v": config.head_dim_v}
    shapes = {
        f"{name}_loaded": (config.kv_stages, config.block_n, tile_width(count, config.kv_dtype))
        for name, count in columns.items()
    }
    if config.is_fp8:  # each warp transposes 16 columns at a time
        shapes["v_transposed"] = _CONVERTED_STAGES, T.ceildiv(config.head_dim_v, 32) * 32, config.block_n
    elif config.converts_kv:
        for name, count in columns.items():
            shapes[f"{name}_widened"] = _CONVERTED_STAGES, config.block_n, tile_width(count, config.dtype)
    return shapes


class KVTiles:
    def __init__(self, config: Config, k: T.GlobalTensor, v: T.GlobalTensor, loaders: int) -> None:
        """`loaders` threads arrive when they have filled a tile."""
        self.config, shapes, self.conversions = config, kv_shapes(config), []
        self.sources, ready = [], []
        for name, tensor, columns in ("k", k, config.block_k), ("v", v, config.head_dim_v):
            second = next((x for x in (f"{name}_transposed", f"{name}_widened") if x in shapes), None)
            readers = _CONVERTERS if second else config.consumers
            staged = StagedTiles(f"{name}_tiles", shapes[f"{name}_loaded"], config.kv_dtype, readers, loaders)
            self.sources.append(Source(tensor, staged, columns))
            if second:
                converted = StagedTiles(second, shapes[second], config.dtype, config.consumers, _CONVERTERS)
                self.conversions.append((staged, converted))
                staged = converted
            ready.append(staged)
        self.keys, self.values = ready

    def convert(self, done: T.Expr) -> None:
        """Run by the converter warps, for the block of keys behind `done` others."""
        for loaded, converted in self.conversions:
            convert_stage(loaded, converted, done, self._transpose if self.config.is_fp8 else self._widen)

    def _transpose(self, source: T.Region, target: T.Region) -> None:
        height = 32 if self.config.head_dim_v > 192 else self.config.block_n
        for top in range(0, self.config.block_n, height):
            T.transpose_bytes(source[top : top + height, : target.shape[0]], target[:, top : top + height])

    @T.macro
    def _widen(self, source: T.Region, target: T.Region) -> None:
        width, rows = min(source.shape[1], target.shape[1]), 8 if source.shape[1] > 128 else 16
        step = 64 if 128 < width < 256 else width  # or the threads would get no whole vectors
        for top in T.serial(0, self.config.block_n, rows, unroll=False):
            top = T.assume_within(top, 0, self.config.block_n - rows)
            for left in T.static_range(0, width, step):
                columns = slice(left, min(left + step, width))
                T.copy(source[top : top + rows, columns], target[top : top + rows, columns])

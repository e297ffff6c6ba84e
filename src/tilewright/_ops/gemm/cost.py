"""A model of a GEMM kernel's time, in multiprocessor cycles, for many configurations at once."""

from typing import Any

import numpy as np

from tilewright._kernels.gemm.config import SHORT_ROWS, Config

SM_BYTES = 60  # that one multiprocessor takes in, each cycle
L2_BYTES = 5000
MEMORY_BYTES = 1700


class Candidates:
    def __init__(self, configs: list[Config], sms: int) -> None:
        self.configs, self.sms = configs, sms
        tilings = [config.tiling for config in configs]
        self.rows, self.loaded_rows, self.columns, self.consumers, self.alternate, self.spread, self.short = np.array(
            [(t.rows, t.loaded_rows, t.columns, t.consumers, t.alternate, t.spread, t.short) for t in tilings]
        ).T
        self.down, self.across = np.array([(1 + (t.pair == "rows"), 1 + (t.pair == "columns")) for t in tilings]).T
        self.cluster, self.loaded_columns = np.array([(c.cluster, c.loaded_columns) for c in configs]).T
        self.out_bytes = 4 if configs[0].out_dtype == "float32" else 2

    def times(self, m: Any, n: int, k: int, groups: int = 1, uneven: bool = False) -> Any:
        """For `groups` products of this size. `uneven` groups end anywhere in their last tile."""
        down = np.ceil(m / (self.rows * self.down))
        if uneven:
            down = np.mean([np.ceil(m * share / self.rows) for share in np.linspace(0.7, 1.3, 13)], axis=0)
        tiles = groups * down * np.ceil(n / (self.columns * self.across))
        at_once = np.where(self.cluster > 2, self.sms * 10 // 11, self.sms) // self.cluster
        waves = np.ceil(tiles / np.maximum(at_once, 1))
        steps = np.ceil(k / 64 / np.where(self.spread, self.cluster, 1))
        live_rows = np.minimum(self.loaded_rows, m)
        multiply = self.rows / 64 * np.maximum(2 * self.columns, 1.15 * (64 + self.columns))
        multiply = multiply * np.where(self.consumers == 1, 1.1, 1)
        receive = (self.loaded_rows + self.loaded_columns) * 128 / SM_BYTES
        fetched = (live_rows / self.across + self.loaded_columns / self.down) * 128
        through_l2 = fetched * tiles * self.cluster / waves / L2_BYTES
        step = (multiply**8 + receive**8 + through_l2**8) ** (1 / 8)
        store = 300 + self.rows * self.columns * self.out_bytes / 50
        compute = waves * steps * step + np.where(self.alternate, 1, waves) * store
        memory = groups * ((m + n) * k * 2 + m * n * self.out_bytes) / MEMORY_BYTES
        total = 4000 + 500 * (self.cluster > 1) + (compute**4 + memory**4) ** (1 / 4)
        return np.where(self.short & (m > SHORT_ROWS), np.inf, total)

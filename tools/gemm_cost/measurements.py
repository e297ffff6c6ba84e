"""The file of measurements: a line of JSON that names the GPU, and then one for each problem."""

import json
from pathlib import Path
from typing import NamedTuple

from tilewright._kernels.gemm.config import BScales, Config, Tiling
from tilewright._kernels.gemm.grouping import GROUPINGS
from tilewright._ops.gemm.heuristics import UNTILED, Shape, k_splits


class Problem(NamedTuple):
    """A GEMM. m and k are those of a typical group."""

    form: str
    layout: str  # as in BLAS: "nt" has k contiguous in both operands, and "tn" in neither
    accumulates: bool  # into a float32 output
    m: int
    n: int
    k: int
    groups: int
    b_scales: BScales = ""  # of FP8 operands; without any they are BF16

    @property
    def kind(self) -> Config:
        grouping = GROUPINGS[self.form]
        return Config(
            grouping=grouping,
            dtype="float8_e4m3fn" if self.b_scales else "bfloat16",
            out_dtype="float32" if self.accumulates else "bfloat16",
            a_k_major=self.layout[0] == "n",
            b_k_major=self.layout[1] == "t",
            add="in place" if self.accumulates else "",
            add_in_pairs=False,
            k_splits=k_splits(grouping, self.n, self.k * (1 if self.b_scales else 2)),
            tiling=UNTILED,
            b_scales=self.b_scales,
        )

    @property
    def shape(self) -> Shape:
        return Shape(self.m * self.groups, self.n, self.k, self.groups)


class Gpu(NamedTuple):
    name: str
    sms: int


Times = dict[Tiling, float]  # in microseconds


def _label(tiling: Tiling) -> str:
    return " ".join(str(int(field) if isinstance(field, int) else field or "-") for field in tiling)


def _tiling(label: str) -> Tiling:
    """Fields that a file does not have yet take their defaults."""
    kinds = Tiling.__annotations__.values()
    words = zip(kinds, label.split(), strict=False)
    return Tiling(*(kind(int(word)) if kind in (int, bool) else word.strip("-") for kind, word in words))


def write(path: Path, gpu: Gpu, measured: dict[Problem, Times]) -> None:
    records = [{"gpu": gpu.name, "sms": gpu.sms, "tiling": " ".join(Tiling._fields)}]
    for problem, times in measured.items():
        microseconds = {_label(tiling): round(time, 2) for tiling, time in times.items()}
        records.append(problem._asdict() | {"microseconds": microseconds})
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


def read(path: Path) -> tuple[Gpu, dict[Problem, Times]]:
    header, *records = map(json.loads, path.read_text().splitlines())
    measured = {}
    for record in records:
        times = {_tiling(label): time for label, time in record.pop("microseconds").items()}
        measured[Problem(**record)] = times
    return Gpu(header["gpu"], header["sms"]), measured

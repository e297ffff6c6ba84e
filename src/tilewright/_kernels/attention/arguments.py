"""The parameters that all schedules of floating-point attention share."""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.epilogue import Results
from tilewright._kernels.attention.paged_kv import Pages
from tilewright._kernels.attention.score_mod import Scoring
from tilewright._kernels.attention.seqlen import Sequences
from tilewright._kernels.attention.split_kv import Scratch
from tilewright._kernels.common.parameters import BOOL, Parameter, operand


class Operands(NamedTuple):
    q: T.GlobalTensor
    k: T.GlobalTensor
    v: T.GlobalTensor
    pages: Pages
    evict_first: T.Expr  # for keys and values

    @staticmethod
    def parameters(config: Config) -> "Operands":
        k, v = (operand(name, config.kv_dtype, aligned=config.loader != "elements") for name in "kv")
        pages: Parameter = None if config.loader == "tma" else Pages.parameters()
        return Operands(operand("q", config.dtype), k, v, pages, BOOL)


class Arguments(NamedTuple):
    operands: Operands
    results: Results
    sequences: Sequences
    scoring: Scoring
    scratch: Scratch

    @staticmethod
    def parameters(config: Config) -> "Arguments":
        return Arguments(
            Operands.parameters(config),
            Results.parameters(config.out_dtype, sink=config.tables == "all"),
            Sequences.parameters(config.tables),
            Scoring.parameters(config.descale, config.functions),
            Scratch.parameters(config),
        )

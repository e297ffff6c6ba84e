"""The persistent schedule: a producer warpgroup chooses tiles and loads them, and the consumers multiply."""

from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.consumer import Consumer, PingPong, Shared
from tilewright._kernels.attention.halves import Exchange
from tilewright._kernels.attention.loading import TRANSPOSERS, Operands
from tilewright._kernels.attention.masks import Scoring
from tilewright._kernels.attention.output import Output
from tilewright._kernels.attention.problem import Problem
from tilewright._kernels.attention.scheduler import Division, Scheduler
from tilewright._kernels.attention.work import WorkQueue


@T.macro
def take_tiles(
    config: Config,
    problem: Problem,
    division: Division,
    operands: Operands,
    scoring: Scoring,
    output: Output,
    streams: Any,
) -> None:
    consumers = config.consumers
    queue = WorkQueue(readers=4 * consumers + 1 + TRANSPOSERS * config.is_narrow)
    exchange = Exchange(config, output.epilogue and output.epilogue.staging) if config.halves else None
    turns = PingPong(consumers)

    with T.ws(0, auto_sync=False):
        if consumers > 1:
            T.dec_max_nreg(config.producer_registers)
        if T.thread_in_role() < 32:
            problem.tables.prefetch()
            operands.load(queue, streams)
        elif config.is_narrow and T.thread_in_role() >= 128 - 32 * TRANSPOSERS:
            operands.transpose(queue)
        elif T.thread_in_role() == 32:
            Scheduler(config, problem, division, queue).run()

    with T.replicated(*range(1, 1 + consumers), auto_sync=False) as consumer:
        if consumers > 1:
            T.inc_max_nreg(config.consumer_registers)
        Consumer(config, consumer, Shared(queue, operands, turns, scoring, output, exchange, problem.group)).run()

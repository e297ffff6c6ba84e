"""Whole programs."""

from hypothesis import strategies
from reference.dtypes import INT32

from random_programs.choices import Choices
from random_programs.pipelines import Pipelines
from random_programs.steps import Steps
from random_programs.writer import Writer

_SMALL_SIZES = [
    (2, 3),
    (1, 1),
    (3, 5),
    (4, 8),
    (7, 3),
    (1, 33),
    (5, 12),
    (17, 2),
    (8, 8),
    (2, 24),
    (33, 1),
    (2, 48),
    (6, 16),
]
_THREADS = [32, 32, 32, 64, 64, 128, 128, 1, 7, 48, 96, 160]
_OPTIONS = [{}] * 6 + [{"target": "sm_80"}, {"pass_configs": {"tl.disable_warp_specialized": True}}]


def _grid(writer):
    choices, blocks = writer.choices, writer.blocks
    if blocks > 1 and choices.chance(25):
        across = choices.pick([divisor for divisor in (1, 2, 3, 4) if blocks % divisor == 0])
        hints = ["T.use_swizzle(2)"] if choices.chance(50) else []
        return [str(across), str(blocks // across)], ["bx", "by"], [*hints, f"block = by * {across} + bx"]
    return [writer.parameter(INT32, blocks).text if choices.chance(10) else str(blocks)], ["block"], []


def write_program(random, is_repeated=False):
    """The source of a module with a `kernel` and a table of its `ARGUMENTS`. A few have no defined result."""
    choices = Choices(random)
    pipelines = {"through_registers": 3, "matmul": 3, "attention": 1}
    if is_repeated:  # on a GPU, where their timing is real and they take little longer than the others
        pipelines = {name: 3 * weight for name, weight in pipelines.items()}
    kind = choices.weighted({"tame": 26, "wild": 17} | pipelines)
    is_repeated = is_repeated or choices.chance(4)
    if kind in ("tame", "wild"):
        sizes, threads = choices.pick(_SMALL_SIZES), choices.pick(_THREADS)
        blocks = choices.pick((1, 1, 1, 2, 2, 3, 4) if sizes[0] * sizes[1] < 30 else (1, 1, 1, 2))
    elif kind == "through_registers":
        sizes = choices.pick([(8, 16), (16, 16), (4, 32), (5, 8), (8, 32), (3, 64)] + [(32, 64)] * is_repeated)
        threads, blocks = choices.pick((128, 128, 128, 256, 384, 64)), 1
    else:
        sizes = choices.pick([(64, 16), (64, 16), (128, 16), (16, 16), (32, 16), (24, 16)])
        threads, blocks = choices.pick((128, 128, 128, 256, 32) if sizes[0] < 128 else (256, 256, 128)), 1
    writer = Writer(
        choices, is_wild=kind == "wild", is_repeated=is_repeated, threads=threads, blocks=blocks, sizes=sizes
    )
    steps = Steps(writer) if kind in ("tame", "wild") else Pipelines(writer)
    with steps.scope():
        if kind in ("tame", "wild"):
            steps.steps(choices.pick((1, 1, 2, 2, 3)))
            if not steps.changed:
                steps.copy()
        else:
            getattr(steps, kind)()
    return writer.source(_grid(writer), choices.pick(_OPTIONS))


def programs(is_repeated=False):
    """The same as a Hypothesis strategy."""
    return strategies.randoms(use_true_random=False).map(lambda random: write_program(random, is_repeated))

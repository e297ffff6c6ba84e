"""What a trial is, and the draws that all kinds of trial share."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass
class Trial:
    """`call()` returns a tuple of results, and `check` takes them. Only the first `steady` must repeat to the bit."""

    label: str
    call: Callable[[], tuple]
    check: Callable[..., None]
    steady: int | None = None


def described(**arguments):
    """Tensors by their type, shape and strides."""

    def brief(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}:{list(x.stride())}" if isinstance(x, torch.Tensor) else x

    return " ".join(f"{name}={brief(x)}" for name, x in arguments.items() if x is not None)


class Dice(random.Random):
    """Draws sizes, and tensors on a device. Small sizes suit the simulator and the sanitizer."""

    def __init__(self, seed, device, is_small):
        super().__init__(seed)
        self.device, self.is_small = device, is_small

    def chance(self, probability):
        return self.random() < probability

    def between(self, low, high, small=None):
        """Evenly spread over the orders of magnitude, and at most `small` if sizes are to be small."""
        drawn = round(math.exp(self.uniform(math.log(low), math.log(high))))
        return min(drawn, small) if self.is_small and small else drawn

    def near(self, size, multiple=1):
        drawn = self.randint(-(-3 * size // 4), size)
        return drawn + -drawn % multiple

    def lengths(self, count, room):
        """Some are empty and some are full, but the first is never short."""
        return [self.near(room)] + [self.choice([0, room, *[self.randint(0, room)] * 4]) for _ in range(count - 1)]

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def starts(self, lengths):
        return self.ints(list(accumulate(lengths, initial=0)))

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device).to(dtype)

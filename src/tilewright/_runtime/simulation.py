"""The switch that sends library calls on CPU tensors to the simulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilewright._ir.target import HOPPER, Target


@dataclass
class Simulation:
    """The simulated GPU's settings, and the name of each kernel that has run on it."""

    sms: int = 4
    seed: int = 0
    launches: list[str] = field(default_factory=list)
    target: Target = HOPPER


_current: ContextVar[Simulation | None] = ContextVar("simulation", default=None)
_process_wide: Simulation | None = None


def active_simulation() -> Simulation | None:
    return _current.get() or _process_wide


def simulated_target() -> Target:
    return simulation.target if (simulation := active_simulation()) else HOPPER


def simulate_everywhere() -> None:
    """Simulate in every thread, for the rest of the process."""
    global _process_wide
    _process_wide = Simulation()


@contextmanager
def simulate(*, sms: int = 4, seed: int = 0, target: str = HOPPER.name) -> Iterator[Simulation]:
    """Run the library's Hopper kernels on CPU tensors, in the simulator, with all its checks.

    The simulated GPU has `sms` multiprocessors: few, so that small inputs make persistent loops wrap.
    `seed` picks the order in which warps take turns. On another `target`, such as "sm_80", a user's kernel runs as it
    is compiled for that GPU, and the library's functions run on plain PyTorch, as they do there.
    """
    if not isinstance(sms, int) or sms < 1:
        raise ValueError(f"sms must be a positive integer, not {sms!r}")
    simulation = Simulation(sms, seed, target=Target.named(target))
    token = _current.set(simulation)
    try:
        yield simulation
    finally:
        _current.reset(token)

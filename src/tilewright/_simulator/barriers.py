"""The state of mbarriers and of counting barriers. Each passes the clocks of those who arrive to those who wait."""

import numpy as np

from tilewright._ir.instructions.base import Array
from tilewright._ir.source import SimulationError


class Mbarrier:
    """It is the agent of the copies that land on it; their time is the phase in which they do."""

    def __init__(self, name: str, count: int, agent: int, time: int, agents: int) -> None:
        self.name, self.count, self.agent, self.time = name, count, agent, time
        self.pending, self.bytes_due, self.phases = count, 0, 0
        self.gathered = np.zeros((2, agents), np.int32)
        self.released = self.gathered.copy()

    def update(self, arrivals: int, bytes_due: int) -> None:
        self.bytes_due += bytes_due
        if arrivals > self.pending:
            problem = f"gets {arrivals} arrivals, but its phase lacks only {self.pending} of its {self.count}"
            raise SimulationError("wrong count", f"{self.name} {problem}{self._bytes()}")
        self.pending -= arrivals
        if self.pending == 0 and self.bytes_due == 0:
            self.gathered[:, self.agent] = self.time
            self.released = self.gathered.copy()
            self.pending, self.phases, self.time = self.count, self.phases + 1, self.time + 1

    def has_passed(self, parity: int) -> bool:
        return self.phases % 2 != parity % 2

    def _bytes(self) -> str:
        if self.bytes_due > 0:
            return f"; it expects {self.bytes_due} more bytes than were sent"
        return f"; it got {-self.bytes_due} more bytes than it expects" if self.bytes_due else ""

    def __str__(self) -> str:
        return f"{self.name}, whose phase {self.phases} lacks {self.pending} of {self.count} arrivals{self._bytes()}"

    @property
    def has_wrong_byte_count(self) -> bool:
        return self.pending == 0 and self.bytes_due != 0


class Round:
    """One use of a named barrier or of the cluster's barrier."""

    def __init__(self, name: str, threads: int, agents: int) -> None:
        self.name, self.threads, self.arrived = name, threads, 0
        self.gathered: Array = np.zeros((2, agents), np.int32)
        self.complete = False

    def __str__(self) -> str:
        return f"{self.name}, which {self.arrived} of its {self.threads} threads have reached"

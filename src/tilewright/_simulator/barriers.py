"""The state of mbarriers and of counting barriers. Each passes the clocks of those who arrive to those who wait."""

from tilewright._ir.instructions.base import Array
from tilewright._ir.source import SimulationError
from tilewright._simulator.clocks import Columns


class Mbarrier:
    """It is the agent of the copies that land on it; their time is the phase in which they do.

    What other blocks release at the cluster's scope is gathered apart: only a wait at that scope acquires it.
    """

    def __init__(self, name: str, count: int, agent: int, time: int, columns: Columns) -> None:
        self.name, self.count, self.agent, self.time = name, count, agent, time
        self.pending, self.bytes_due, self.phases = count, 0, 0
        self.gathered, self.released = columns.new_clock(), columns.new_clock()
        self.gathered_in_cluster: Array | None = None
        self.released_in_cluster: Array | None = None

    def update(self, arrivals: int, bytes_due: int) -> None:
        self.bytes_due += bytes_due
        if arrivals > self.pending:
            problem = f"gets {arrivals} arrivals, but its phase lacks only {self.pending} of its {self.count}"
            raise SimulationError("wrong count", f"{self.name} {problem}{self._bytes()}")
        self.pending -= arrivals
        if self.pending == 0 and self.bytes_due == 0:
            self.gathered[:, self.agent] = self.time
            self.released = self.gathered.copy()
            if self.gathered_in_cluster is not None:
                self.released_in_cluster = self.gathered_in_cluster.copy()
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

    def __init__(self, name: str, threads: int, columns: Columns) -> None:
        self.name, self.threads, self.arrived = name, threads, 0
        self.gathered = columns.new_clock()
        self.complete = False

    def __str__(self) -> str:
        return f"{self.name}, which {self.arrived} of its {self.threads} threads have reached"

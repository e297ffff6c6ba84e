"""Barriers, fences and the other instructions that order warps."""

from dataclasses import dataclass
from typing import Any

from tilewright._ir.instructions.base import RANK_SHIFT, Hardware, Instruction, modifier
from tilewright._ir.target import Feature


@dataclass(frozen=True)
class MbarrierInit(Instruction):
    """(address, count)"""

    def ptx(self) -> str:
        return "mbarrier.init.shared::cta.b64 [$0], $1;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        for _, address, count in hardware.threads(*args):
            hardware.init_mbarrier(address, count)


@dataclass(frozen=True)
class MbarrierInitFence(Instruction):
    """Shows new mbarriers to the cluster and to the copy engine."""

    feature = Feature.CLUSTER

    def ptx(self) -> str:
        return "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;"


@dataclass(frozen=True)
class MbarrierArrive(Instruction):
    """(address). With `cluster_scope` it also releases this thread's stores to other blocks."""

    remote: bool = False
    cluster_scope: bool = False
    yields = True

    def needs(self) -> Feature | None:
        return Feature.CLUSTER if self.remote or self.cluster_scope else None

    def ptx(self) -> str:
        order = modifier(".release.cluster", self.cluster_scope)
        return f"mbarrier.arrive{order}.shared::{'cluster' if self.remote else 'cta'}.b64 _, [$0];"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.arrive(args[0], cluster_scope=self.cluster_scope)


@dataclass(frozen=True)
class MbarrierExpect(Instruction):
    """(address, bytes). Adds bytes that the phase waits for, and then may arrive."""

    arrive: bool
    feature = Feature.TMA

    def ptx(self) -> str:
        if self.arrive:
            return "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
        return "mbarrier.expect_tx.shared::cta.b64 [$0], $1;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.arrive(args[0], int(self.arrive), expected_bytes=args[1])


@dataclass(frozen=True)
class MbarrierArriveAfterCopies(Instruction):
    """(address). Arrives once this thread's earlier `cp.async` copies have landed."""

    def ptx(self) -> str:
        return "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.arrive_after_copies(args[0])


@dataclass(frozen=True)
class MbarrierWait(Instruction):
    """(address, parity)"""

    cluster_scope: bool = False
    spins: bool = False  # on a target whose threads cannot sleep on it
    yields = True

    def needs(self) -> Feature | None:
        return Feature.CLUSTER if self.cluster_scope else None if self.spins else Feature.TRY_WAIT

    def ptx(self) -> str:
        wait, order = "test_wait" if self.spins else "try_wait", modifier(".acquire.cluster", self.cluster_scope)
        return f"{{.reg .pred p; again: mbarrier.{wait}.parity{order}.shared::cta.b64 p, [$0], $1; @!p bra again;}}"

    def obstacle(self, hardware: Hardware, *args: Any) -> object:
        return hardware.phase_obstacle(*args)

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.pass_phase(args[0], self.cluster_scope)


@dataclass(frozen=True)
class NamedBarrier(Instruction):
    """(number, threads)"""

    wait: bool = True
    together = 32
    yields = True

    def ptx(self) -> str:
        return f"bar.{'sync' if self.wait else 'arrive'} $0, $1;"

    def announce(self, hardware: Hardware, *args: Any) -> None:
        hardware.join_barrier(hardware.uniform(args[0]), hardware.uniform(args[1]))

    def obstacle(self, hardware: Hardware, *args: Any) -> object:
        return hardware.barrier_obstacle(hardware.uniform(args[0])) if self.wait else None

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        if self.wait:
            hardware.pass_barrier(hardware.uniform(args[0]))


@dataclass(frozen=True)
class WarpSync(Instruction):
    together = 32

    def ptx(self) -> str:
        return "bar.warp.sync 0xffffffff;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.sync_warp()


@dataclass(frozen=True)
class ClusterArrive(Instruction):
    """A `relaxed` arrival does not release this thread's accesses."""

    relaxed: bool = False
    feature = Feature.CLUSTER
    together = 32

    def ptx(self) -> str:
        return f"barrier.cluster.arrive{modifier('.relaxed', self.relaxed)};"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.join_barrier(None, 0, self.relaxed)


@dataclass(frozen=True)
class ClusterWait(Instruction):
    feature = Feature.CLUSTER
    together = 32
    yields = True

    def ptx(self) -> str:
        return "barrier.cluster.wait;"

    def obstacle(self, hardware: Hardware, *args: Any) -> object:
        return hardware.barrier_obstacle(None)

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.pass_barrier(None)


@dataclass(frozen=True)
class MapToBlock(Instruction):
    """(address, rank) -> the same place in the shared memory of another block of the cluster."""

    feature = Feature.CLUSTER
    touches_memory = False

    def ptx(self) -> str:
        return "mapa.shared::cluster.u32 $2, $0, $1;"

    def simulate(self, hardware: Hardware, *args: Any) -> Any:
        return args[0] % (1 << RANK_SHIFT) + (args[1] << RANK_SHIFT)


@dataclass(frozen=True)
class ProxyFence(Instruction):
    """Orders ordinary loads and stores before TMA and `wgmma`: in shared memory, or in global memory too."""

    everywhere: bool = False
    feature = Feature.TMA

    def ptx(self) -> str:
        return "fence.proxy.async;" if self.everywhere else "fence.proxy.async.shared::cta;"

    def simulate(self, hardware: Hardware, *args: Any) -> None:
        hardware.fence_proxy(self.everywhere)


@dataclass(frozen=True)
class SetRegisters(Instruction):
    count: int
    increase: bool
    feature = Feature.SETMAXNREG
    together = 128
    touches_memory = False

    def ptx(self) -> str:
        return f"setmaxnreg.{'inc' if self.increase else 'dec'}.sync.aligned.u32 {self.count};"


@dataclass(frozen=True)
class GridDependency(Instruction):
    """Waits for the previous kernel of the stream, or lets the next one start. The simulator runs one at a time."""

    wait: bool
    feature = Feature.PDL

    def ptx(self) -> str:
        return "griddepcontrol.wait;" if self.wait else "griddepcontrol.launch_dependents;"

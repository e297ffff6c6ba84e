"""Where a library call runs: on our kernels or on plain PyTorch."""

import warnings
from contextvars import ContextVar
from functools import cache

import torch

from tilewright._ir.target import Feature, Target
from tilewright._runtime.kernel import is_collecting
from tilewright._runtime.served import served
from tilewright._runtime.simulation import active_simulation

H100_SMS = 132  # what meta tensors stand on, while kernels are collected to fill the cache
L2_BYTES = 32 << 20  # of an H100's 50 MB, for the operands in use
STREAM_BYTES = 144_000_000  # up to here, an H100 reads a tensor faster if it is told not to keep it in L2

meta_sms: ContextVar[int] = ContextVar("meta_sms", default=H100_SMS)  # of the GPU that meta tensors stand on


def _suits_our_kernels(target: Target) -> bool:
    return target.has(Feature.WGMMA)


@cache
def gpu_has_kernels(index: int) -> bool:
    major, minor = torch.cuda.get_device_capability(index)
    return _suits_our_kernels(Target.named(f"sm_{major}{minor}"))


@cache
def _warn_of_fallback(index: int) -> None:
    name = torch.cuda.get_device_name(index)
    warnings.warn(f"Tilewright's kernels need a Hopper GPU; on {name} its functions run on plain PyTorch", stacklevel=2)


def has_kernels(device: torch.device) -> bool:
    """Whether tensors on this device are served by our kernels, on a GPU or in the simulator."""
    if device.type == "cuda":
        return gpu_has_kernels(device.index)
    if device.type == "meta":
        return is_collecting()
    simulation = active_simulation()
    return device.type == "cpu" and simulation is not None and _suits_our_kernels(simulation.target)


def note_fallback(device: torch.device) -> None:
    """Record a call that plain PyTorch serves, and warn once for each GPU."""
    served["pytorch"] += 1
    if device.type == "cuda":
        _warn_of_fallback(device.index)


def sm_count(device: torch.device) -> int:
    """The multiprocessors of a device that has kernels."""
    simulation = active_simulation()
    if device.type == "cpu" and simulation is not None:
        return simulation.sms
    return meta_sms.get() if device.type == "meta" else _gpu_sms(device.index)


def sms_in_clusters(sms: int) -> int:
    """Those that clusters can count on. A cluster lies within one GPC, and an H100's leave a few over."""
    return sms - sms // 11


@cache
def _gpu_sms(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count

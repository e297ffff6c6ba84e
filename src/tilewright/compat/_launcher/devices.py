"""`tilewright run --simulate` and `--npu`: device names that stand for another device."""

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tilewright._runtime.simulation import Simulation, simulate_everywhere

_TAKE_DEVICE_BY_POSITION = (torch.Tensor.to, torch._C._nn._parse_to)


@cache
def _gpu_count() -> int:
    return torch.cuda.device_count()  # unlike `is_available`, it does not start CUDA, so the program can still fork


class _DeviceMap(TorchFunctionMode):
    def __init__(self, simulate: bool, npu: bool) -> None:
        super().__init__()
        self._simulate, self._npu = simulate, npu

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            return self._named_device(*args, **kwargs)
        if self._simulate and func is torch.Tensor.cuda:
            return args[0].to("cpu", copy=True)
        if func is torch.Tensor.unflatten:  # under a mode, `torch.compile` cannot trace the method's `super()`
            return torch.unflatten(*args, **kwargs)
        if func in _TAKE_DEVICE_BY_POSITION:
            args = tuple(self.mapped(argument) for argument in args)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self.mapped(kwargs["device"])}
        if self._simulate and func is torch.Tensor.pin_memory:
            return args[0]
        if self._simulate and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)

    def _named_device(self, *args: Any, **kwargs: Any) -> torch.device:
        parts = [*args, *(kwargs[key] for key in ("device", "type", "index") if key in kwargs)]
        name = ":".join(str(part) for part in parts if part is not None)
        return torch.device(self.mapped(int(name) if name.isdigit() else name))

    def mapped(self, device: Any) -> Any:
        if self._simulate and type(device) is int:  # a GPU's index
            return "cpu"
        if not isinstance(device, str | torch.device):
            return device
        kind, colon, index = str(device).partition(":")
        if self._npu and kind == "npu":
            return f"cuda{colon}{index}" if _gpu_count() and not self._simulate else "cpu"
        return "cpu" if self._simulate and kind == "cuda" else device


def map_devices(simulate: bool, npu: bool) -> None:
    mode = _DeviceMap(simulate, npu)
    mode.__enter__()

    def enter_in_new_thread(*event: object) -> None:
        sys.setprofile(None)
        mode.__enter__()

    threading.setprofile(enter_in_new_thread)  # each thread has its own modes, and this is its first chance to run code
    _map_generators(mode)
    if simulate:
        simulate_everywhere()
        _pretend_hopper()
    if npu:
        _add_npu()


def _map_generators(mode: _DeviceMap) -> None:
    """`torch.Generator` takes a device too, but no mode sees its construction."""
    real = torch.Generator

    class SameClass(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return real(mode.mapped(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    vars(torch)["Generator"] = SameClass("Generator", (real,), {"__module__": "torch"})


class _OnAnyDevice(nullcontext[None]):
    """In place of `torch.cuda.device`, which refuses the CPU."""

    idx = 0

    def __init__(self, device: object) -> None:
        super().__init__()


def _pretend_hopper() -> None:
    """Answer what programs ask of the GPU. `is_available` stays False: PyTorch's own code believes it."""
    gpu = SimpleNamespace(name="Tilewright simulator", major=9, minor=0, multi_processor_count=Simulation().sms)
    vars(torch.cuda).update(
        device=_OnAnyDevice,
        synchronize=lambda device=None: None,
        set_device=lambda device: None,
        current_device=lambda: 0,
        get_device_capability=lambda device=None: (gpu.major, gpu.minor),
        get_device_name=lambda device=None: gpu.name,
        get_device_properties=lambda device=None: gpu,
    )


def _add_npu() -> None:
    npu = ModuleType("torch.npu")

    def if_started(name: str, *args: object) -> Any:
        return getattr(torch.cuda, name)(*args) if torch.cuda.is_initialized() else None

    def index_of(device: Any) -> int | None:
        return device if device is None or isinstance(device, int) else torch.device(device).index

    def set_device(device: Any) -> None:
        if (index := index_of(device)) is not None and index < _gpu_count():
            torch.cuda._lazy_call(partial(torch.cuda.set_device, index))  # waits for CUDA's start
        elif index:
            raise RuntimeError(f"there is no device npu:{index}: {max(_gpu_count(), 1)} can be used")

    vars(npu).update(
        is_available=lambda: True,
        device_count=lambda: max(_gpu_count(), 1),
        current_device=lambda: if_started("current_device") or 0,
        set_device=set_device,
        synchronize=lambda device=None: if_started("synchronize", index_of(device)),
        empty_cache=torch.cuda.empty_cache,
        manual_seed=torch.cuda.manual_seed,
        manual_seed_all=torch.cuda.manual_seed_all,
    )
    vars(torch)["npu"] = sys.modules["torch.npu"] = npu

    def to_npu(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        name = f"npu:{device}" if isinstance(device, int) else device or "npu"
        return self.to(name, non_blocking=non_blocking)

    torch.Tensor.npu = torch.nn.Module.npu = to_npu  # type: ignore[attr-defined]

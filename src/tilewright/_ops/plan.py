"""A plan: the allocations, copies and launches that serve all calls that differ only in where their tensors lie.

An operation writes its plan against *stand-ins*: meta tensors with the real ones' shapes, strides, types and alignment.
The plan knows any view of a stand-in as a place in that tensor. So it holds no caller's memory, and writing it
launches nothing.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import round_up
from tilewright._ops import counters, route
from tilewright._runtime.kernel import Kernel, prepare, resident_clusters
from tilewright._runtime.tensors import VECTOR_BYTES, padded_shape, reach

ABSENT = 0  # the slot of a tensor that a call lacks. It holds None, at address 0.
_LINE_BYTES = 128


class LaunchOptions(NamedTuple):
    """How an operation's kernels share the GPU with other work."""

    sm_limit: int = 0  # the most multiprocessors to use; 0 is all
    pdl: bool = False  # programmatic dependent launch, for kernels that call `T.wait_for_prior_grid`


class Allocation(NamedTuple):
    """A result or scratch. `empty_like` is the quickest way to a tensor, so an earlier slot may be its model."""

    like: int
    make: Callable[[], Tensor]


class Place(NamedTuple):
    """Where a view starts."""

    slot: int
    offset: int  # in bytes


_NOWHERE = Place(ABSENT, 0)


class Step(NamedTuple):
    """A kernel takes its places' addresses, and a function of PyTorch takes their slots' tensors."""

    run: Callable[..., Any]
    places: list[Place]
    is_kernel: bool


class _Launch(NamedTuple):
    kernel: Kernel
    arguments: dict[str, Any]
    places: dict[str, Place]


def _stand_in(tensor: Tensor) -> Tensor:
    misalignment = tensor.data_ptr() % VECTOR_BYTES
    if not misalignment:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    offset = max(misalignment // tensor.itemsize, 1)
    memory = torch.empty(offset + reach(tensor) // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


class Plan:
    """Its steps run in the order in which they were added. A call's tensors, results and scratch each have a slot."""

    def __init__(self, device: torch.device, options: LaunchOptions, tensors: Sequence[Tensor | None]) -> None:
        self.device, self.options = device, options
        self.stand_ins = [None, *(None if tensor is None else _stand_in(tensor) for tensor in tensors)]
        self.allocations: list[Allocation] = []
        self._slots = {x.untyped_storage(): slot for slot, x in enumerate(self.stand_ins) if x is not None}
        self._steps: list[_Launch | Step] = []

    @property
    def sms(self) -> int:
        """The multiprocessors that the launches may use."""
        present = route.sm_count(self.device)
        return min(self.options.sm_limit or present, present)

    @property
    def kernels(self) -> list[Kernel]:
        """Those that it launches. None has been traced or compiled for that."""
        return [step.kernel for step in self._steps if isinstance(step, _Launch)]

    def resident_clusters(self, kernel: Kernel) -> int | None:
        """How many of a kernel's clusters the GPU runs at once. None where there is no GPU to ask."""
        return resident_clusters(kernel, self.device)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An unwritten tensor, which each call takes anew from PyTorch's allocator."""
        stand_in = torch.empty(shape, dtype=dtype, device="meta")
        self.allocate(stand_in)
        return stand_in

    def scratches(self, shapes: Iterable[Sequence[int]], dtypes: Iterable[torch.dtype]) -> list[Tensor]:
        """Several for the host time of one. Only kernels can take them."""
        parts = [(shape, dtype, math.prod(shape) * dtype.itemsize) for shape, dtype in zip(shapes, dtypes, strict=True)]
        rooms = [round_up(size, _LINE_BYTES) for *_, size in parts]
        pieces = self.scratch((sum(rooms),), torch.uint8).split(rooms)
        return [piece[:size].view(dtype).view(shape) for piece, (shape, dtype, size) in zip(pieces, parts, strict=True)]

    def counters(self) -> Tensor:
        """`counters.COUNT` int32 zeros, which a kernel must leave zero."""
        stand_in = torch.empty(counters.COUNT, dtype=torch.int32, device="meta")
        self._add_slot(stand_in, Allocation(ABSENT, partial(counters.counters, self.device)))
        return stand_in

    def launch(self, kernel: Kernel, /, **arguments: Any) -> None:
        """Every parameter of the kernel is given by its name. None, for a tensor, is one with no elements."""
        places = {name: self._place(x) for name, x in arguments.items() if isinstance(x, Tensor)}
        self._steps.append(_Launch(kernel, arguments, places))

    def apply(self, function: Callable[..., Any], *views: Tensor) -> None:
        """Calls a function of PyTorch, for its effect, on the tensors that `views` stand for."""
        places = [self._place(view) for view in views]
        layouts = [(x.shape, x.stride(), place.offset // x.itemsize) for x, place in zip(views, places, strict=True)]
        for view, place in zip(views, places, strict=True):
            if view.dtype != self._whole(place.slot).dtype:
                raise TypeError("only a kernel can take a view of a tensor as another type")

        @torch.no_grad()
        def run(*tensors: Tensor) -> None:
            pairs = zip(tensors, layouts, strict=True)
            function(*[x.as_strided(shape, strides, x.storage_offset() + at) for x, (shape, strides, at) in pairs])

        self._steps.append(Step(run, places, is_kernel=False))

    def copy(self, source: Tensor, target: Tensor) -> Tensor:
        """Returns the target."""
        self.apply(Tensor.copy_, target, source)
        return target

    def aligned_copy(self, tensor: Tensor) -> Tensor:
        """A copy whose rows are contiguous and start on 16 bytes, so that TMA can load them."""
        padded = self.scratch(padded_shape(tensor.shape, tensor.dtype), tensor.dtype)
        return self.copy(tensor, padded[..., : tensor.shape[-1]])

    def allocate(self, stand_in: Tensor | None) -> int:
        """The slot of a meta tensor. Unless it is one of the call's own, each call allocates it."""
        if stand_in is None:
            return ABSENT
        if stand_in.untyped_storage() in self._slots:
            return self._slots[stand_in.untyped_storage()]
        shape, strides, dtype = kind = stand_in.shape, stand_in.stride(), stand_in.dtype
        kinds = [None if x is None else (x.shape, x.stride(), x.dtype) for x in self.stand_ins]
        is_dense = reach(stand_in) == stand_in.nbytes  # or `empty_like` would close its gaps
        like = kinds.index(kind) if is_dense and kind in kinds else ABSENT
        make = partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=self.device)
        return self._add_slot(stand_in, Allocation(like, make))

    def steps(self) -> list[Step]:
        """Compiles and loads the kernels, and binds their arguments."""
        return [self._bind(step) if isinstance(step, _Launch) else step for step in self._steps]

    def _add_slot(self, stand_in: Tensor, allocation: Allocation) -> int:
        slot = self._slots[stand_in.untyped_storage()] = len(self.stand_ins)
        self.stand_ins.append(stand_in)
        self.allocations.append(allocation)
        return slot

    def _whole(self, slot: int) -> Tensor:
        stand_in = self.stand_ins[slot]
        assert stand_in is not None
        return stand_in

    def _place(self, view: Tensor) -> Place:
        slot = self._slots.get(view.untyped_storage())
        if slot is None:
            raise TypeError("a plan takes only views of its call's tensors, its results and its scratch")
        whole = self._whole(slot)
        return Place(slot, int(view.storage_offset() * view.itemsize - whole.storage_offset() * whole.itemsize))

    def _bind(self, launch: _Launch) -> Step:
        run, pointers = prepare(launch.kernel, self.device, launch.arguments, pdl=self.options.pdl)
        if self.device.type != "cuda":
            run = counters.guarded(run, self.device)
        return Step(run, [launch.places.get(name, _NOWHERE) for name in pointers], is_kernel=True)

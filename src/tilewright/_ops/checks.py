"""The checks of single arguments that the operations share. Fake tensors pass all but `check_addresses`."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._ops.errors import ArgumentError
from tilewright._runtime.tensors import VECTOR_BYTES, may_overlap_itself


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentError(name, f"must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentError(name, "must be a plain strided tensor")
    if value.dtype not in dtypes:
        raise ArgumentError(name, f"must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise ArgumentError(name, f"must be on {device}, not {value.device}")
    return value


def check_shape(name: str, tensor: Tensor, shape: Sequence[int | str]) -> None:
    """A string in `shape` names an axis of any size."""
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and wanted != found for wanted, found in zip(shape, tensor.shape, strict=True)
    ):
        raise ArgumentError(name, f"must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")


def check_required(
    name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None, *shape: int | str
) -> Tensor:
    """A tensor of this shape, with any strides."""
    tensor = check_tensor(name, value, dtypes, device)
    check_shape(name, tensor, shape)
    return tensor


def check_optional(
    name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device, *shape: int | str
) -> None:
    if value is not None:
        check_required(name, value, dtypes, device, *shape)


def check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(found != 1 and found != wanted for found, wanted in pairs):
        raise ArgumentError(name, f"must broadcast to {list(shape)}, but has shape {list(tensor.shape)}")


def check_writable(name: str, tensor: Tensor) -> None:
    if may_overlap_itself(tensor):
        raise ArgumentError(name, f"is written, so its elements must not overlap; its strides are {tensor.stride()}")


def check_addresses(**tensors: Tensor | None) -> None:
    """For a plan, whose stand-ins have the real tensors' alignment."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.numel() and tensor.data_ptr() % VECTOR_BYTES:
            raise ArgumentError(name, "must start on a 16-byte boundary")


def require_no_determinism(what: str, is_demanded: bool = False) -> None:
    """For a sum whose order is not fixed. It answers `torch.use_deterministic_algorithms` as PyTorch's operators do."""
    if is_demanded or torch.are_deterministic_algorithms_enabled():
        message = f"{what} is summed in no fixed order, but deterministic algorithms were asked for"
        if is_demanded or not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)


def as_integer(name: str, value: object) -> int:
    """An int, from a number or from a tensor of one element."""
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):  # a traced size stays symbolic
        return value  # type: ignore[return-value]
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise ArgumentError(name, f"must be one integer, not a tensor of shape {tuple(value.shape)}")
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "is_floating_point", bool)():
        raise ArgumentError(name, f"must be an integer, not {type(value).__name__}")
    return int(value)


def as_real(name: str, value: object) -> float:
    """A float, from a number or from a tensor of one element."""
    if isinstance(value, float):
        return value
    if type(value) is int:
        return float(value)
    if isinstance(value, bool) or not hasattr(value, "__float__") or (isinstance(value, Tensor) and value.numel() != 1):
        raise ArgumentError(name, f"must be a number, not {type(value).__name__}")
    return float(value)

"""The CUDA driver: loading cubins and encoding tensor maps."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from tilewright._compiler.codegen.printer import entry_name
from tilewright._ir.target import Target
from tilewright._runtime import nvrtc
from tilewright._runtime.cache import Binary
from tilewright._runtime.interface import MapRecipe

_ELEMENT_TYPES = {
    "float16": "FLOAT16",
    "bfloat16": "BFLOAT16",
    "float32": "FLOAT32",
    "float64": "FLOAT64",
    "int32": "INT32",
    "uint32": "UINT32",
    "int64": "INT64",
    "uint64": "UINT64",
    "int16": "UINT16",
    "uint16": "UINT16",
}


@cache
def library() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RuntimeError("running on a GPU needs NVIDIA's bindings, on Linux: pip install cuda-bindings") from error
    try:
        checked(driver.cuInit(0))
    except RuntimeError as error:
        raise RuntimeError("the CUDA driver did not start; install NVIDIA's driver for this GPU") from error
    return driver


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != 0:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) > 1 else None


def driver_version() -> tuple[int, int]:
    number = checked(library().cuDriverGetVersion())
    return number // 1000, number % 1000 // 10


def capture_id(stream: int) -> int:
    """Of the graph that the stream is capturing. No two captures of a process have the same."""
    result = library().cuStreamGetCaptureInfo(stream)
    checked(result)
    return int(result[2])


@cache
def target(device: int) -> Target:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise RuntimeError(
            f"tile kernels need sm_80 or later, and {torch.cuda.get_device_name(device)} is sm_{major}{minor}"
        )
    return Target.named(f"sm_{major}{minor}")


@cache
def _primary_context(device: int) -> Any:
    return checked(library().cuDevicePrimaryCtxRetain(checked(library().cuDeviceGet(device))))


@contextmanager
def context(device: int) -> Iterator[None]:
    """Makes a device current, in a thread that has another or none."""
    checked(library().cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        library().cuCtxPopCurrent()


def _load_module(cubin: bytes) -> Any:
    result = library().cuModuleLoadData(cubin)
    if result[0] != 0 and (compiler := nvrtc.version()[0]) > (supported := driver_version()[0]):
        raise RuntimeError(
            f"the driver supports CUDA {supported}, and cannot load what NVRTC {compiler} compiles ({result[0].name}); "
            f"update the driver, or install PyTorch and cuda-bindings for CUDA {supported}"
        )
    return checked(result)


def load(binary: Binary, device: int) -> Any:
    cuda = library()
    with context(device):
        module = _load_module(binary.cubin)
        function = checked(cuda.cuModuleGetFunction(module, entry_name(binary.interface.name).encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(function, limit, binary.interface.shared_bytes))
    return function


def launch_settings(grid: tuple[int, int, int], threads: int, shared_bytes: int, overlap: bool = False) -> Any:
    cuda = library()
    settings = cuda.CUlaunchConfig()
    settings.gridDimX, settings.gridDimY, settings.gridDimZ = grid
    settings.blockDimX, settings.blockDimY, settings.blockDimZ = threads, 1, 1
    settings.sharedMemBytes = shared_bytes
    if overlap:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        settings.attrs, settings.numAttrs = [attribute], 1
    return settings


def resident_clusters(function: Any, binary: Binary, device: int) -> int:
    interface = binary.interface
    settings = launch_settings((interface.cluster, 1, 1), interface.threads, interface.shared_bytes)
    with context(device):
        return checked(library().cuOccupancyMaxActiveClusters(function, settings))


@cache
def _map_settings(dtype: str, box: tuple[int, ...], swizzle: int) -> tuple[Any, ...]:
    cuda = library()
    return (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENT_TYPES.get(dtype, 'UINT8')}"),
        [cuda.cuuint32_t(extent) for extent in box],
        [cuda.cuuint32_t(1)] * len(box),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # with 256, an H200 streams up to 8% slower
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def tensor_map(device: int, address: int, sizes: Sequence[int], strides: Sequence[int], recipe: MapRecipe) -> bytes:
    """The 128 bytes that describe a tensor to the copy engine."""
    cuda, (kind, *settings) = library(), _map_settings(recipe.dtype, tuple(recipe.box), recipe.swizzle)
    arguments = kind, len(sizes), address, [*map(cuda.cuuint64_t, sizes)], [*map(cuda.cuuint64_t, strides or (16,))]
    result = cuda.cuTensorMapEncodeTiled(*arguments, *settings)
    if result[0] != 0:  # perhaps this thread has no context yet
        with context(device):
            result = cuda.cuTensorMapEncodeTiled(*arguments, *settings)
    return ctypes.string_at(checked(result).getPtr(), 128)


@cache
def placeholder(device: int, written: bool) -> int:
    """The address of 16 bytes that stand in for an empty tensor, which a tensor map cannot describe.

    Unless `written`, they stay zero. They are a module's variable, since PyTorch's allocator may be handing out a CUDA
    graph's memory, and the driver's may not be called while a stream captures.
    """
    cubin = nvrtc.compile_cuda("__device__ __align__(128) unsigned char placeholder[16];", target(device).name).cubin
    with context(device):
        return int(checked(library().cuModuleGetGlobal(_load_module(cubin), b"placeholder")))

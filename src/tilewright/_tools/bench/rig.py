"""The device that workloads are built on, and the libraries that take part."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

OURS = "tilewright"
FP8, FP16, BF16, FP32 = torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32
Calls = dict[str, Callable[[], Any]]


class Interface(NamedTuple):
    """A peer and our drop-in for it, which get the very same calls."""

    peer: str
    module: str
    drop_in: str
    wheels: str

    @property
    def advice(self) -> str:
        return f"To add it: pip install --no-deps {self.wheels}"


DEEP_GEMM = Interface("deepgemm", "deep_gemm", "deep_gemm", "sgl-deep-gemm==0.1.4.post1 apache-tvm-ffi==0.1.11")
FLASH_ATTENTION = Interface("fa3", "fa3_fwd_interface", "flash_attn_interface", "fa3-fwd==0.0.3")
FLASH_MLA = Interface("flashmla", "flash_mla", "flash_mla", "sgl-flash-mla==1.0.0")

PEERS = ("torch", "cublas", "deepgemm", "cudnn", "fa2", "efficient", "fa3", "fa4", "vllm", "flashmla")


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for each shape anew, as a user with fixed shapes has it."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 1 << 20  # after 8 shapes it would run eagerly
    autograd.donated_buffer = False  # or a backward pass could not be repeated
    return torch.compile(function, dynamic=False)


def prepared(prepare: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    """The call that `prepare` returns. The first call, which is never timed, prepares it."""
    once = cache(prepare)
    return lambda: once()()


@dataclass
class Rig:
    device: torch.device
    peers: frozenset[str] = frozenset(PEERS)
    left_out: dict[str, str] = field(default_factory=dict)  # of the workload that was built last: contender -> why
    _modules: dict[str, ModuleType | str] = field(default_factory=dict)  # or why one does not import

    def admits(self, contender: str) -> bool:
        """A peer's variants, such as `cublas_loop`, go with it."""
        return contender == OURS or contender.partition("_")[0] in self.peers

    def omit(self, why: str, *peers: str) -> None:
        self.left_out |= dict.fromkeys(filter(self.admits, peers), why)

    def optional(self, module: str, contender: str, advice: str = "") -> Any:
        """A contender's module, or None if it is not wanted or does not import."""
        if not self.admits(contender):
            return None
        if module not in self._modules:
            try:
                self._modules[module] = importlib.import_module(module)
            except Exception as error:  # a wheel built for another PyTorch raises all kinds
                self._modules[module] = f"It does not import ({error}). {advice}".strip()
        if isinstance(found := self._modules[module], str):
            self.omit(found, contender)
            return None
        return found

    def real(self, interface: Interface) -> Any:
        return self.optional(interface.module, interface.peer, interface.advice)

    def ours(self, interface: Interface) -> Any:
        return self.optional(f"tilewright.compat.{interface.drop_in}", OURS)

    def each(self, interface: Interface, function: str, *args: Any, **kwargs: Any) -> Calls:
        """The same call on the peer and on our drop-in, where they have the function."""
        modules = {interface.peer: self.real(interface), OURS: self.ours(interface)}
        found = {name: getattr(module, function, None) for name, module in modules.items() if module}
        self.omit(f"It has no {function}.", *(name for name, call in found.items() if not call))
        return {name: partial(call, *args, **kwargs) for name, call in found.items() if call}

    def flash_attention_4(self, module: str = "flash_attn.cute") -> Any:
        return self.optional(module, "fa4", "It comes with flash-attn-4.")

    def cudnn(self, module: str, contender: str) -> Any:
        """A module of cuDNN's front end, which has kernels that PyTorch does not reach."""
        return self.optional(f"cudnn.{module}", contender, "It comes with nvidia-cudnn-frontend.")

    def vllm(self, module: str) -> Any:
        return self.optional(f"vllm.{module}", "vllm", "It comes with vLLM.")

    def cublaslt(self) -> Any:
        """A module whose `cublaslt_gemm_*` work: DeepGEMM, or else our drop-in through NVIDIA's bindings."""
        if self.device.type != "cuda":
            return None
        if deep_gemm := self.optional(DEEP_GEMM.module, "cublas", DEEP_GEMM.advice):
            return deep_gemm
        self.left_out.pop("cublas", None)
        bindings = self.optional("nvmath.bindings.cublasLt", "cublas", "To add it: pip install nvmath-python")
        return bindings and self.ours(DEEP_GEMM)

    def randn(self, *shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def ints(self, values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def page_table(self, counts: list[int]) -> torch.Tensor:
        """For sequences of so many pages, which are shuffled."""
        owned = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        return torch.nn.utils.rnn.pad_sequence(list(owned), batch_first=True).to(self.device)

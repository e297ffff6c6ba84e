"""The device that workloads are built on, and the libraries that take part."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

OURS = "tilewright"
Calls = dict[str, Callable[[], Any]]


class Interface(NamedTuple):
    """A peer and our drop-in for it, which get the very same calls."""

    peer: str
    module: str
    drop_in: str
    wheels: str


DEEP_GEMM = Interface("deepgemm", "deep_gemm", "deep_gemm", "sgl-deep-gemm==0.1.4.post1 apache-tvm-ffi==0.1.11")
FLASH_ATTENTION = Interface("fa3", "fa3_fwd_interface", "flash_attn_interface", "fa3-fwd==0.0.3")
FLASH_MLA = Interface("flashmla", "flash_mla", "flash_mla", "sgl-flash-mla==1.0.0")

PEERS = ("torch", "cublas", "deepgemm", "cudnn", "fa2", "efficient", "fa3", "fa4", "vllm", "flashmla")


@dataclass
class Rig:
    device: torch.device
    peers: frozenset[str] = frozenset(PEERS)
    missing: dict[str, str] = field(default_factory=dict)  # what failed to import -> why, and what to do
    _modules: dict[str, ModuleType | None] = field(default_factory=dict)

    def admits(self, contender: str) -> bool:
        """A peer's variants, such as `cublas_loop`, go with it."""
        return contender == OURS or contender.partition("_")[0] in self.peers

    def optional(self, module: str, name: str, advice: str = "") -> Any:
        """A module, or None if it does not import; then `missing` says why."""
        if module not in self._modules:
            try:
                self._modules[module] = importlib.import_module(module)
            except Exception as error:  # a wheel built for another PyTorch raises all kinds
                self._modules[module] = None
                self.missing[name] = f"{name} is left out ({error}). {advice}".strip()
        return self._modules[module]

    def real(self, interface: Interface) -> Any:
        return self.optional(interface.module, interface.peer, f"To add it: pip install --no-deps {interface.wheels}")

    def ours(self, interface: Interface) -> Any:
        return self.optional(f"tilewright.compat.{interface.drop_in}", f"Tilewright's {interface.drop_in}")

    def each(self, interface: Interface, function: str, *args: Any, **kwargs: Any) -> Calls:
        """The same call on the peer and on our drop-in, where they have the function."""
        modules = {interface.peer: self.admits(interface.peer) and self.real(interface), OURS: self.ours(interface)}
        found = {name: getattr(module, function, None) for name, module in modules.items()}
        return {name: partial(call, *args, **kwargs) for name, call in found.items() if call}

    def flash_attention_4(self) -> Any:
        return self.optional("flash_attn.cute", "fa4", "It comes with flash-attn-4.") if self.admits("fa4") else None

    def vllm(self) -> Any:
        """Its build of FlashAttention-3, which takes pages."""
        return self.optional("vllm.vllm_flash_attn", "vllm", "It comes with vLLM.") if self.admits("vllm") else None

    def cublaslt(self) -> Any:
        """A module whose `cublaslt_gemm_*` work: DeepGEMM, or else our drop-in through NVIDIA's bindings."""
        if not self.admits("cublas") or self.device.type != "cuda":
            return None
        if deep_gemm := self.real(DEEP_GEMM):
            return deep_gemm
        bindings = self.optional("nvmath.bindings.cublasLt", "cublas", "To add it: pip install nvmath-python")
        return bindings and self.ours(DEEP_GEMM)

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def ints(self, values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

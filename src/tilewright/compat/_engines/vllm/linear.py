"""16-bit linear layers. vLLM has no registry for their kernels, so each layer gets a method of ours after loading."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from tilewright.compat._engines import products
from tilewright.compat._engines.startup import Layer


class TilewrightLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return products.linear(x, layer.weight, bias)


class TilewrightHeadMethod(UnquantizedEmbeddingMethod):
    apply = TilewrightLinearMethod.apply


def attach(config: Any) -> None:
    products.overlap_launches()


def adopt(module: Any, config: Any) -> Layer | None:
    method = getattr(module, "quant_method", None)
    if isinstance(method, TilewrightLinearMethod | TilewrightHeadMethod):
        return products.linear_layer(module)
    if type(method) is UnquantizedLinearMethod:
        ours: type = TilewrightLinearMethod
    elif type(method) is UnquantizedEmbeddingMethod and _makes_logits(module, config):
        ours = TilewrightHeadMethod
    else:
        return None
    layer = products.linear_layer(module) if config.kernel_config.linear_backend == "auto" else None
    if layer:
        method.__class__ = ours
    return layer


def _makes_logits(module: nn.Module, config: Any) -> bool:
    is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    return isinstance(module, ParallelLMHead) or is_tied

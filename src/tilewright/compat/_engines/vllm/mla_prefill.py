"""MLA's prefill, on keys and values that vLLM has expanded for each head."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import tilewright as tw
from tilewright._ops.attention.heuristics import HEAD_DIMS
from tilewright.compat._engines import workloads
from tilewright.compat._engines.startup import Layer, workload


class TilewrightPrefill(MLAPrefillBackend):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options: dict[str, Any] = {"scale": self.scale, "batch_invariant": envs.VLLM_BATCH_INVARIANT}

    @staticmethod
    def get_name() -> str:
        return "TILEWRIGHT"

    @classmethod
    def supports_mla_dimensions(cls, sizes: Any) -> bool:
        return all(size in HEAD_DIMS for size in (sizes.qk_nope_head_dim + sizes.qk_rope_head_dim, sizes.v_head_dim))

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("Tilewright's attention does not quantize its output")
        starts, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        sequences = {"q_starts": starts, "k_starts": starts, "max_q_length": longest}
        return tw.attention(q, k, v, causal=True, return_lse=return_softmax_lse, out=out, **sequences, **self._options)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        starts = {"q_starts": chunk.query_start_loc, "k_starts": chunk.cu_seq_lens}
        return tw.attention(
            q, k, v, max_q_length=chunk.max_query_len, return_lse=True, out=out, **starts, **self._options
        )

    def tilewright_layer(self, layer: Any, config: Any) -> Layer:
        sizes = {"h": self.num_heads, "d": self.qk_nope_head_dim + self.qk_rope_head_dim, "d_v": self.v_head_dim}
        modes = {"dtype": layer.act_dtype, "batch_invariant": self._options["batch_invariant"]}
        return Layer("MLA prefill", [workload(workloads.packed_prompts, **sizes, **modes)])

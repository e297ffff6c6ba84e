"""Importing this lets Transformers take "tilewright" as `attn_implementation` and as `experts_implementation`."""

from transformers import AttentionInterface, AttentionMaskInterface

from tilewright.compat.transformers import _attention, _batching, _experts, _masks

__all__: list[str] = []

AttentionInterface.register("tilewright", _attention.attention)
AttentionMaskInterface.register("tilewright", _masks.make_mask)
_experts.register()
_batching.admit()

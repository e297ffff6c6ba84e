"""Importing this lets a model of Hugging Face Transformers take `attn_implementation="tilewright"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from tilewright.compat.transformers import _attention, _masks

__all__: list[str] = []

AttentionInterface.register("tilewright", _attention.attention)
AttentionMaskInterface.register("tilewright", _masks.make_mask)

"""MindIE-SD's attention function, on our kernels."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.mindiesd.layers.flash_attn.attention_forward import attention_forward

__all__ = ["attention_forward"]
__getattr__ = not_offered(__name__)

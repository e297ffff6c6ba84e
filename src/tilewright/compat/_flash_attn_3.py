"""The package that FlashAttention-3 installs beside `flash_attn_interface`. Programs import it to detect that."""

from tilewright.compat._hooks.drop_in import LIBRARIES, not_offered

__version__ = LIBRARIES["flash_attn_interface"].version
__path__: list[str] = []
__getattr__ = not_offered(__name__)

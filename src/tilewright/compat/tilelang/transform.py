"""The keys of `pass_configs`. TileLang's passes themselves are not offered."""

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)


class _AnyKey(type):
    def __getattr__(cls, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name.lower().replace("_", ".", 1)


class PassConfigKey(metaclass=_AnyKey):
    """Has every member, each equal to its key: `TL_ENABLE_FAST_MATH` is "tl.enable_fast_math"."""

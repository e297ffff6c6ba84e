"""Drop-in modules for the libraries that Tilewright replaces."""

from tilewright.compat._hooks.overlay import install

__all__ = ["install"]

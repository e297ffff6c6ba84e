"""Drop-in modules for the libraries that Tilewright replaces."""

from tilewright.compat._overlay import install

__all__ = ["install"]

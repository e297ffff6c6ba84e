"""The import hook that puts the drop-in modules behind the real libraries' names.

Every process under `tilewright run` loads this file at its start, so it imports nothing heavy until a program asks
for one of those names.
"""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilewright.compat._hooks.drop_in import LIBRARIES
from tilewright.compat._hooks.importing import (
    Intercept,
    SearchPath,
    after_import,
    after_our_imports,
    loaded_modules,
    spec_behind,
    spec_of_alias,
)

_OURS = "tilewright.compat."
SDPA = "sdpa"  # PyTorch's own attention, which is no module but is switched with the others

# Modules whose drop-in has another name: real name -> (library, drop-in).
_RENAMED = {
    "flash_attn_3": ("flash_attn_interface", "_flash_attn_3"),
    "flash_attn_3.flash_attn_interface": ("flash_attn_interface", "flash_attn_interface"),
    "vllm.vllm_flash_attn.flash_attn_interface": ("flash_attn_interface", "_vllm_flash_attn"),
    "vllm.third_party.flashmla.flash_mla_interface": ("flash_mla", "flash_mla.flash_mla_interface"),
}
_LIBRARY_OF = {top: name for name, library in LIBRARIES.items() for top in (name, *library.companions)}


class _Finder:
    def __init__(self) -> None:
        self.libraries: set[str] = set()
        self.named: set[str] = set()
        self.spared: set[str] = set()

    def find_spec(self, name: str, path: SearchPath, target: ModuleType | None = None) -> ModuleSpec | None:
        # `from library import missing` ends as a search for a submodule under the drop-in's own name.
        public = name.removeprefix(_OURS)
        if "." in public and _stands_alone(public.partition(".")[0]):
            return self._find_in_drop_in(name, public, path)
        drop_in = self.drop_in_for(name)
        if drop_in is None:
            return None
        spec = None if self._replaces_whole(name) else spec_behind(self, name, path)
        if "." in name:
            if spec and spec.loader:
                Intercept(spec, partial(self._load_submodule, name, drop_in))
            return spec
        if spec and spec.loader:  # without a loader it is a bare folder of that name
            Intercept(spec, partial(self._load_library, name, drop_in))
            return spec
        return spec_of_alias(name, partial(_stand_in, name, drop_in))

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        from tilewright.compat._hooks.metadata import stand_ins

        return stand_ins([name for name in sorted(self.libraries) if self.drop_in_for(name)], context, self)

    def drop_in_for(self, name: str) -> str | None:
        """The module of ours that answers to `name`."""
        library, drop_in = _RENAMED.get(name) or (_LIBRARY_OF.get(name.partition(".")[0]), name)
        if library not in self.libraries or ("." in name and self._stays_real(name)):
            return None
        return _OURS + drop_in if _exists(_OURS + drop_in) else None

    def _replaces_whole(self, name: str) -> bool:
        return name in self.named and LIBRARIES[name].language

    def _stays_real(self, name: str) -> bool:
        top = name.partition(".")[0]
        return top in LIBRARIES and LIBRARIES[top].language and not _stands_alone(top)

    def _find_in_drop_in(self, name: str, public: str, path: SearchPath) -> ModuleSpec | None:
        if name != public:
            spec = spec_behind(self, name, path)
        elif drop_in := self.drop_in_for(name):
            spec = spec_of_alias(name, partial(importlib.import_module, drop_in))
        else:
            spec = None
        # An import is told why. `importlib.util.find_spec`, which calls us in the same way, must get None.
        if spec is None and sys._getframe(3).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(f"{public} is not offered by Tilewright", name=public)
        return spec

    def _load_submodule(self, name: str, drop_in: str, module: ModuleType, execute: Callable[[], None]) -> None:
        execute()
        _lay_over(name, drop_in)

    def _load_library(self, name: str, drop_in: str, module: ModuleType, execute: Callable[[], None]) -> None:
        try:
            execute()
        except Exception as error:  # a checkout that was never built, or a build for another PyTorch
            from tilewright.compat._hooks.metadata import is_installed

            if is_installed(_LIBRARY_OF[name], self):
                warnings.warn(f"the installed {name} fails to import ({error}); Tilewright stands in", stacklevel=2)
            for partly_imported in loaded_modules(name).keys() - {name}:
                del sys.modules[partly_imported]
            sys.modules[name] = _stand_in(name, drop_in)
        else:
            _lay_over(name, drop_in)


def _exists(module: str) -> bool:
    if module in sys.modules:
        return True
    parent = module.rpartition(".")[0]
    is_in_package = _exists(parent) and hasattr(importlib.import_module(parent), "__path__")
    return is_in_package and importlib.util.find_spec(module) is not None


def _stands_alone(top: str) -> bool:
    """Whether the top-level name has been imported as our module, with no real library beneath."""
    return top in _LIBRARY_OF and getattr(sys.modules.get(top), "__name__", "").startswith(_OURS)


def _stand_in(name: str, drop_in: str) -> ModuleType:
    """What `name` means where no real library of that name imports."""
    vendored = LIBRARIES[name].vendored if name in LIBRARIES else None
    if vendored and vendored.partition(".")[0] in sys.modules:
        # The program would have gone on to its own copy, and needs the functions that we lack from it.
        try:
            copy = importlib.import_module(vendored)
        except ImportError:
            pass
        else:
            _lay_over(vendored, drop_in)
            return copy
    return importlib.import_module(drop_in)


def _library_of(drop_in: str) -> str:
    name = drop_in.removeprefix(_OURS)
    return next((library for library, renamed in _RENAMED.values() if renamed == name), name.partition(".")[0])


def _lay_over(name: str, drop_in: str) -> None:
    if name in LIBRARIES and LIBRARIES[name].language:
        return
    if _finder.spared & sys.modules.keys() and _library_of(drop_in) not in _finder.named:
        return
    from tilewright.compat._hooks.handover import lay_over

    top = name.partition(".")[0]
    lay_over(sys.modules[name], importlib.import_module(drop_in), top if top in _LIBRARY_OF else name)


_finder = _Finder()


def check_names(names: Iterable[str], others: Iterable[str] = ()) -> None:
    known = [*LIBRARIES, SDPA, *others]
    for name in names:
        if name not in known:
            raise ValueError(f"there is no drop-in named {name!r}; choose from {', '.join(known)}")


def spare(package: str) -> None:
    """Once a process has imported `package`, only the drop-ins that were named lie over its real libraries."""
    _finder.spared.add(package)
    after_import(package, _switch_sdpa)


def _switch_sdpa() -> None:
    if "torch" not in sys.modules:
        return
    from torch.nn import attention

    is_spared = _finder.spared & sys.modules.keys() and SDPA not in _finder.named
    is_ours = attention.current_flash_attention_impl() == "tilewright"
    if is_spared and is_ours:
        attention.restore_flash_attention_impl()
    elif SDPA in _finder.libraries and not is_spared and not is_ours:
        importlib.import_module(_OURS + SDPA)
        attention.activate_flash_attention_impl("tilewright")


def install(*names: str) -> None:
    """Put the drop-in modules behind the real libraries' names in this process: those in `names`, or else all.

    Where a real library is installed, ours lies over it: the calls that we offer become ours, and all else stays
    real. An installed TileLang is replaced only when it is named. Call this before the program takes functions
    out of these modules with `from ... import`. The name "sdpa" stands for PyTorch's `scaled_dot_product_attention`.
    """
    check_names(names)
    for name in names:
        if name != SDPA and LIBRARIES[name].language and name in sys.modules and not _stands_alone(name):
            raise RuntimeError(f"the real {name} is already imported; call install({name!r}) before importing it")
    _finder.libraries.update(names or [*LIBRARIES, SDPA])
    _finder.named.update(names)
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
    sys.meta_path.insert(0, _finder)
    for name, module in sys.modules.copy().items():
        real = isinstance(module, ModuleType) and not _stands_alone(name.partition(".")[0])
        if real and (drop_in := _finder.drop_in_for(name)):
            _lay_over(name, drop_in)
    if SDPA in _finder.libraries:
        after_our_imports("torch", _switch_sdpa)

"""Small tools for taking part in Python's import system."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

SearchPath = Sequence[str] | None


def spec_behind(finder: object, name: str, path: SearchPath) -> ModuleSpec | None:
    """What importing `name` would find, if `finder` and those before it were not there."""
    finders: list[Any] = list(sys.meta_path)
    for other in finders[finders.index(finder) + 1 :]:
        if hasattr(other, "find_spec") and (spec := other.find_spec(name, path)):
            return spec
    return None


class Intercept:
    """A loader that runs `load(module, execute)` in place of a spec's own; `execute()` runs the module's code."""

    def __init__(self, spec: ModuleSpec, load: Callable[[ModuleType, Callable[[], None]], None]) -> None:
        self._spec, self._load = spec, load
        self._loader: Any = spec.loader
        spec.loader = self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec) if self._loader else None

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._load(module, lambda: self._loader.exec_module(module))


def spec_of_alias(name: str, load: Callable[[], ModuleType]) -> ModuleSpec:
    """A spec whose import gives the module that `load` returns."""
    spec = ModuleSpec(name, None, origin="tilewright", is_package=True)
    Intercept(spec, lambda module, execute: sys.modules.update({name: load()}))
    return spec


def provide(name: str, load: Callable[[], ModuleType]) -> None:
    """Make `import name` give the module that `load` returns."""

    def find_spec(asked: str, path: SearchPath, target: ModuleType | None = None) -> ModuleSpec | None:
        return spec_of_alias(name, load) if asked == name else None

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: SearchPath, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = spec_behind(self, name, path) if name == self._name else None
        if spec:
            Intercept(spec, self._load)
        return spec

    def _load(self, module: ModuleType, execute: Callable[[], None]) -> None:
        execute()
        sys.meta_path.remove(self)
        self._action()


def after_import(name: str, action: Callable[[], None]) -> None:
    """Run `action` as soon as the module `name` has been imported."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _PatientWatcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._depth = name, action, 0

    def find_spec(self, name: str, path: SearchPath, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = spec_behind(self, name, path) if name == self._name or name.startswith("tilewright.") else None
        if spec and spec.loader:
            Intercept(spec, self._load)
        return spec

    def _load(self, module: ModuleType, execute: Callable[[], None]) -> None:
        self._depth += 1
        try:
            execute()
        finally:
            self._depth -= 1
        if not self._depth and self._name in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()


def after_our_imports(name: str, action: Callable[[], None]) -> None:
    """`after_import`, for an action that imports our modules: it also waits until none of them is half imported."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _PatientWatcher(name, action))


def loaded_modules(package: str) -> dict[str, ModuleType]:
    """A package and its submodules, as far as they have been imported."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if f"{name}.".startswith(f"{package}.") and isinstance(module, ModuleType)
    }

"""Calls a function once the program has imported TensorFlow."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

# The function imports from these, so it must wait while one of them is half imported.
_AWAITED = ("tensorflow", "keras", "tf_keras", "mx_rec")


def after_tensorflow(act: Callable[[], None]) -> None:
    if "tensorflow" in sys.modules:
        act()
    else:
        sys.meta_path.insert(0, _Watcher(act))


def found_by_others(finder: object, name: str, path: Any = None) -> ModuleSpec | None:
    """What the finders that come after `finder` make of a module."""
    finders: list[Any] = list(sys.meta_path)
    later = finders[finders.index(finder) + 1 :] if finder in finders else finders
    specs = (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))
    return next((spec for spec in specs if spec is not None), None)


class _Watcher:
    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act
        self._loading: list[ModuleType] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._loading or not name.startswith(_AWAITED):
            return None
        spec = found_by_others(self, name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.load)  # type: ignore[assignment]
        return spec

    def load(self, loader: Any, module: ModuleType) -> None:
        self._loading.append(module)
        try:
            loader.exec_module(module)
        finally:
            self._loading.remove(module)
        if not self._loading and "tensorflow" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._act()


class _Loader:
    """Another loader, until it has a module to run."""

    def __init__(self, loader: Any, load: Callable[[Any, ModuleType], None]) -> None:
        self._loader, self._load = loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._load(self._loader, module)

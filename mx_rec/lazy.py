"""A package's names that are imported on first use, so that importing it needs no TensorFlow."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any, Callable, Mapping


def getter(package: str, homes: Mapping[str, str] | None = None) -> Callable[[str], Any]:
    """The `__getattr__` of `package`. It gives any submodule, and each name that `homes` has one for."""

    def get(name: str) -> Any:
        if homes and name in homes:
            return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        is_public = name.isidentifier() and not name.startswith("_")
        if not is_public or importlib.util.find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return get

"""A package's names that are imported on first use, so that importing it needs no TensorFlow."""

from __future__ import annotations

import importlib
from typing import Any, Callable, Mapping


def getter(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """The `__getattr__` of `package`. `homes` gives the submodule that holds each name."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return get

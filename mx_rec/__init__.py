"""Recommender embedding tables for TensorFlow that outgrow the accelerator."""

import importlib
from types import ModuleType

__version__ = "0.1.0"
__all__ = ["version"]

_PACKAGES = ("constants", "core", "distributed", "graph", "monitor", "optimizers", "saver", "util")


def version() -> str:
    return __version__


def __getattr__(name: str) -> ModuleType:
    # On first use, so that the command line starts without TensorFlow.
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

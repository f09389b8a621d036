"""Huawei's TensorFlow bridge, where it is installed."""

from __future__ import annotations

import importlib
from types import ModuleType

# TensorFlow 1.15's package, then 2.6's.
_PACKAGES = ("npu_bridge", "npu_device.compat.v1")


def module(name: str) -> ModuleType | None:
    """A module of the bridge, such as "hccl.hccl_ops". A bridge that is broken raises."""
    for package in _PACKAGES:
        try:
            return importlib.import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if not f"{package}.{name}.".startswith(f"{error.name}."):
                raise
    return None

"""Finds Huawei's TensorFlow plug-in, which only a machine with an Ascend card has."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

from mx_rec import mode

# Each plug-in, and the package in it that serves graph-mode programs.
_PLUGINS = {"npu_bridge": "npu_bridge", "npu_device": "npu_device.compat.v1"}


def installed() -> str | None:
    """The plug-in's name, found without importing it."""
    for name in _PLUGINS:
        spec = importlib.util.find_spec(name)
        if spec is not None and (spec.origin != mode.STAND_IN or mode.is_emulated()):
            return name
    return None


def load(module: str = "") -> ModuleType:
    """The plug-in, which registers its graph optimizer, or a module such as "hccl.hccl_ops"."""
    name = installed()
    if name is None:
        raise ImportError(
            "The Ascend backend needs npu_bridge (TensorFlow 1.15) or npu_device (2.6.5), and "
            "neither is installed. Install the one that comes with CANN, or use backend='auto'."
        )
    try:
        return importlib.import_module(f"{_PLUGINS[name]}.{module}".rstrip("."))
    except Exception as error:
        raise ImportError(
            f"{name} is installed, but importing it failed: {error}. Source CANN's set_env.sh, or "
            "call init(backend='cpu')."
        ) from error


def hccl_ops() -> ModuleType | None:
    return None if installed() is None else load("hccl.hccl_ops")

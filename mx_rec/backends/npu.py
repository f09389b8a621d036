"""Finds Huawei's TensorFlow plug-in, which only a machine with an Ascend card has."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Callable, ContextManager

from mx_rec import mode
from mx_rec.compat import devices, tf
from mx_rec.compat.plugin import STAYS_ON_HOST
from mx_rec.compat.variables import holds_variable
from mx_rec.log import logger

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
    """The plug-in, or a module of it such as "hccl.hccl_ops"."""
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


def enable() -> None:
    """Makes sessions use the plug-in's graph passes."""
    load()
    if installed() == "npu_device":
        _enable_v1(importlib.import_module("npu_device"))


@functools.lru_cache(maxsize=None)
def _enable_v1(plugin: ModuleType) -> None:
    # Importing npu_bridge is enough, but this one loads its passes only when it is asked to.
    if not hasattr(plugin.compat, "enable_v1"):
        logger.warning(
            "This npu_device has no compat.enable_v1, so sessions may run nothing on the card. "
            "Check with `mx-rec doctor`."
        )
        return
    plugin.compat.enable_v1()


def off_card(note: Callable[[tf.Operation], None] = lambda op: None) -> ContextManager[object]:
    """The plug-in leaves the ops that are built inside on the host. `note` is told of each."""

    def is_spared(op: tf.Operation) -> bool:
        # It keeps every variable on the card, and refuses a host op that takes one.
        if holds_variable(op):
            return True
        note(op)
        return False

    return devices.flagged(STAYS_ON_HOST, unless=is_spared)


def hccl_ops() -> ModuleType | None:
    return None if installed() is None else load("hccl.hccl_ops")

"""Serves the modules of `mx_rec.runner.plugin` under the names that Huawei's have."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mx_rec import mode
from mx_rec.runner import watch

_HOME = "mx_rec.runner.plugin"
_PLUGINS = ("npu_bridge", "npu_device")
_GRAPH_MODE = {
    "npu_init": ".npu_init",
    "estimator.npu_ops": "mx_rec.backends.stock_npu_ops",
    "estimator.npu_unary_ops": ".npu_unary_ops",
    "estimator.npu.npu_config": ".npu_config",
    "estimator.npu.npu_estimator": ".npu_estimator",
    "estimator.npu.npu_hook": ".npu_hook",
    "estimator.npu.npu_loss_scale_manager": ".npu_loss_scale_manager",
    "estimator.npu.npu_loss_scale_optimizer": ".npu_optimizer",
    "estimator.npu.npu_optimizer": ".npu_optimizer",
    "estimator.npu.npu_plugin": ".npu_plugin",
    "estimator.npu.npu_saver": ".npu_saver",
    "estimator.npu.npu_scope": ".npu_scope",
    "estimator.npu.util": ".util",
    "hccl.hccl_ops": ".hccl_ops",
}
_MODULES = {
    **{f"npu_bridge.{path}": home for path, home in _GRAPH_MODE.items()},
    **{f"npu_device.compat.v1.{path}": home for path, home in _GRAPH_MODE.items()},
    "npu_device.npu_device": ".npu_device",
    "hccl.manage.api": ".hccl_api",
    "hccl.split.api": ".hccl_api",
}
# What a package has besides its modules: each name, and the module that holds it.
_BRIDGE_NAMES = {"hccl_ops": "hccl.hccl_ops", "npu_estimator": "estimator.npu.npu_estimator"}
_NAMES = {
    "npu_device": ("global_options", "is_inf_nan_enabled", "open", "set_device_sat_mode"),
    "npu_device.compat": ("enable_v1",),
    "npu_device.compat.v1": ("SessionConfigBuilder",),
}


def has_real_plugin() -> bool:
    """Whether Huawei's plug-in is in use. The emulated card hides it."""
    return not mode.is_emulated() and any(map(_is_installed, _PLUGINS))


def _is_installed(name: str) -> bool:
    # A folder of that name with no __init__.py, such as a checkout, has no origin.
    return getattr(watch.found_by_others(FINDER, name), "origin", None) is not None


def _is_package(name: str) -> bool:
    return any(module.startswith(f"{name}.") for module in _MODULES)


def _is_served(name: str) -> bool:
    root = name.partition(".")[0]
    if root != name:
        spec = getattr(sys.modules.get(root), "__spec__", None)
        return spec is not None and spec.origin == mode.STAND_IN
    if not (mode.is_rec_sdk() or mode.is_emulated()) or has_real_plugin():
        return False
    # CANN's `hccl` is hidden with its plug-in. Any other is the program's own.
    return root in _PLUGINS or not _is_installed(root) or any(map(_is_installed, _PLUGINS))


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith((*_PLUGINS, "hccl")):
            return None
        is_package = _is_package(name)
        if not (is_package or name in _MODULES) or not _is_served(name):
            return None
        loader: Any = self
        return ModuleSpec(name, loader, origin=mode.STAND_IN, is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _MODULES:
            sys.modules[name] = importlib.import_module(_MODULES[name], _HOME)
        else:
            vars(module)["__getattr__"] = lambda attribute: _attribute(name, attribute)


def _attribute(package: str, name: str) -> Any:
    path = f"{package}.{name}"
    if path in _MODULES or _is_package(path):
        return importlib.import_module(path)
    if package in ("npu_bridge", "npu_device.compat.v1") and name in _BRIDGE_NAMES:
        return importlib.import_module(f"{package}.{_BRIDGE_NAMES[name]}")
    if name in _NAMES.get(package, ()):
        return getattr(importlib.import_module(f"{_HOME}.npu_device"), name)
    raise AttributeError(
        f"mx_rec's stand-in for {package} has no {name!r}. docs/rec-sdk-mode.md lists what it has; "
        "the rest needs Huawei's plug-in and a card."
    )


FINDER = _Finder()

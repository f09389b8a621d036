"""Several ranks: who they are, and what they exchange. See docs/distributed.md."""

import importlib
from typing import Any

_MODULES = {
    "BroadcastHook": "dense",
    "DistributedOptimizer": "dense",
    "average_variables": "dense",
    "barrier": "draining",
    "broadcast_variables": "dense",
    "clip_by_global_norm": "dense",
    "run_config": "estimator",
    "traffic": "statistics",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # On first use, so that asking for the rank does not import TensorFlow.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The graph rewrite. See docs/rewrite.md."""

import importlib
from typing import Any

_HOMES = {
    "GraphModifierHook": "modifier",
    "modify_graph_and_start_emb_cache": "modifier",
    "LookupSubgraphSlicerHook": "hooks",
    "OrphanLookupKeySlicerHook": "hooks",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # On first use, so that a report can be read without TensorFlow.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

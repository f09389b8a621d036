"""The graph rewrite. See docs/rewrite.md."""

from mx_rec import lazy

_HOMES = {
    "GraphModifierHook": "modifier",
    "modify_graph_and_start_emb_cache": "modifier",
    "ConvertHook": "converting.hook",
    "do_merge_lookup": "merge_lookup",
    "LookupSubgraphSlicerHook": "hooks",
    "OrphanLookupKeySlicerHook": "hooks",
}
__all__ = list(_HOMES)
__getattr__ = lazy.getter(__name__, _HOMES)

"""Tables and lookups."""

from mx_rec import lazy

_HOMES = {
    "create_table": "embedding",
    "sparse_lookup": "embedding",
    "EvictHook": "feature_process",
}
__all__ = list(_HOMES)
__getattr__ = lazy.getter(__name__, _HOMES)

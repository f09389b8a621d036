"""Tables and lookups."""

from mx_rec import lazy

_HOMES = {
    "create_table": "creation",
    "sparse_lookup": "lookup",
    "EvictHook": "feature_process",
}
__all__ = list(_HOMES)
__getattr__ = lazy.getter(__name__, _HOMES)

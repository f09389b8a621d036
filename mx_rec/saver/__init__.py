"""Checkpoints outside a Saver: reading and writing them, warm start, and export for serving."""

from mx_rec import lazy

_HOMES = {
    "export": "sparse",
    "restore": "patch",
    "save": "patch",
}
__all__ = list(_HOMES)
__getattr__ = lazy.getter(__name__, _HOMES)

"""Constants that Rec SDK programs import."""

from mx_rec import lazy

_HOMES = {
    "ASCEND_TIMESTAMP": "constants",
}
__all__ = list(_HOMES)
__getattr__ = lazy.getter(__name__, _HOMES)

"""The manual mode of Rec SDK, in which a program builds its own input pipeline."""

from mx_rec import lazy

_HOMES = {
    "FeatureSpec": "feature_spec",
    "get_asc_insert_func": "helper",
    "start_asc_pipeline": "manager",
}
__all__ = list(_HOMES)
__getattr__ = lazy.getter(__name__, _HOMES)

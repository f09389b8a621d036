"""Deduplication in a program's own dataset."""

from mx_rec.v1.inputs.insert_func import get_asc_insert_func
from mx_rec.v1.lookups.feature_spec import FeatureSpec

__all__ = ["FeatureSpec", "get_asc_insert_func"]

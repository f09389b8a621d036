"""Deduplication in a program's own dataset."""

from mx_rec.v1.inputs.feature_spec import FeatureSpec
from mx_rec.v1.inputs.insert_func import get_asc_insert_func

__all__ = ["FeatureSpec", "get_asc_insert_func"]

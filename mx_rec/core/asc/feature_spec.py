"""Binds a feature of the batch to a table."""

from mx_rec.v1.lookups.feature_spec import FeatureSpec

__all__ = ["FeatureSpec"]

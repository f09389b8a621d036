"""Readies the tables without the rewrite."""

from mx_rec.v1.inputs.start import start_asc_pipeline

__all__ = ["start_asc_pipeline"]

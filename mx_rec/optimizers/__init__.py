"""Optimizers for tables. Each module has a `create_hash_optimizer`, as in Rec SDK."""

from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from mx_rec.optimizers.base import for_tables

__all__ = ["AccumulatingOptimizer", "for_tables"]

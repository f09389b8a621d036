"""Eviction."""

from mx_rec.v1.feature_process import EvictHook

__all__ = ["EvictHook"]

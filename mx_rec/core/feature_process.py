"""Eviction. It is the module itself, so that a test which replaces its clock reaches the hook."""

import sys

from mx_rec.v1 import feature_process
from mx_rec.v1.feature_process import EvictHook

__all__ = ["EvictHook"]
sys.modules[__name__] = feature_process

"""Several ranks: who they are, and what they exchange. See docs/distributed.md."""

from mx_rec import lazy

_MODULES = {
    "BroadcastHook": "dense",
    "DistributedOptimizer": "dense",
    "average_variables": "dense",
    "barrier": "waiting",
    "broadcast_variables": "dense",
    "clip_by_global_norm": "dense",
    "run_config": "estimator",
    "traffic": "job",
}
__all__ = list(_MODULES)
__getattr__ = lazy.getter(__name__, _MODULES)

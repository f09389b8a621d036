"""Optimizers for tables. Each module has a `create_hash_optimizer`, as in Rec SDK.

The package's own are Rec SDK's too: LazyAdam, LazyAdam by address, and gradient descent by address.
"""

from mx_rec.optimizers.accumulation import AccumulatingOptimizer
from mx_rec.optimizers.base import for_tables
from mx_rec.optimizers.gradient_descent_by_addr import create_hash_optimizer_by_addr
from mx_rec.optimizers.lazy_adam import create_hash_optimizer
from mx_rec.optimizers.lazy_adam_by_addr import create_hash_optimizer_by_address

__all__ = [
    "AccumulatingOptimizer",
    "create_hash_optimizer",
    "create_hash_optimizer_by_addr",
    "create_hash_optimizer_by_address",
    "for_tables",
]

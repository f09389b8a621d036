"""Gradient descent as Rec SDK's programs with dynamic expansion call it: it decays by default."""

from __future__ import annotations

from typing import Any

from mx_rec.optimizers.fused import FusedOptimizer
from mx_rec.optimizers.gradient_descent import GradientDescent

__all__ = ["create_hash_optimizer_by_addr"]


def create_hash_optimizer_by_addr(
    learning_rate: Any,
    weight_decay: Any = 0.0001,
    use_locking: bool = False,
    name: str = "GradientDescentByAddr",
) -> FusedOptimizer:
    """Gives the optimizer of `gradient_descent.create_hash_optimizer`, but decays by default.

    Args:
        learning_rate, weight_decay, use_locking, name: As there.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 1, "items", tf.ones_initializer()), [7])
        >>> train = create_hash_optimizer_by_addr(learning_rate=0.25).minimize(row)
    """
    return GradientDescent(learning_rate, weight_decay, use_locking, name)

"""LazyAdam with one second moment for a whole row."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import LEAST_DIVISOR, Algorithm
from mx_rec.optimizers.fused import FusedOptimizer, Slot
from mx_rec.optimizers.lazy_adam import LazyAdam

__all__ = ["create_hash_optimizer"]


class RowwiseAdam(LazyAdam):
    _algorithm = Algorithm.ROWWISE_ADAM
    _counter_name = "RowwiseAdam_steps"
    _least_epsilon = LEAST_DIVISOR

    def _slot_layout(self) -> Sequence[Slot]:
        return [Slot("m", "RowwiseAdam_momentum"), Slot("v", "RowwiseAdam_velocity", row_wise=True)]


def create_hash_optimizer(
    learning_rate: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    name: str = "RowwiseAdam",
    weight_decay: Any = None,
) -> FusedOptimizer:
    """Makes a table optimizer that does what `lazy_adam` does, with one second moment a key.

    That is `v = beta2 * v + (1 - beta2) * mean(g²)`, over a row's columns. The first moment has a value
    for each column. Only the rows that have a gradient change.

    Args:
        learning_rate: A number, tensor, variable, function or Keras schedule.
        beta1, beta2: The decay of the two moments, from 0 to below 1. The bias correction counts the
            optimizer's steps, and not a key's.
        epsilon: Added to the root of the second moment, before its bias is corrected. It is above 0.
        name: Names its ops.
        weight_decay: Each row that has a gradient first loses `learning_rate * weight_decay` of itself.

    Returns:
        A `tf.compat.v1.train.Optimizer` for tables alone. See docs/api.md#optimizers.

    Raises:
        ValueError: A number is out of range.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 2, "items", tf.ones_initializer()), [7])
        >>> train = create_hash_optimizer(0.1).minimize(row * [1.0, 7.0])  # The mean square is 25.
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     session.run(train)
        ...     [round(value, 3) for value in session.run(row)[0].tolist()]
        [0.98, 0.86]
    """
    return RowwiseAdam(learning_rate, beta1, beta2, epsilon, name, weight_decay)

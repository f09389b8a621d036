"""Adagrad with one sum of squared gradients for a whole row."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import LEAST_DIVISOR, Algorithm
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.optimizers.fused import FusedOptimizer, Slot, hyperparameter

__all__ = ["create_hash_optimizer"]


class RowwiseAdagrad(FusedOptimizer):
    _algorithm = Algorithm.ROWWISE_ADAGRAD

    def __init__(
        self, learning_rate: Any, initial_value: float, epsilon: Any, name: str, weight_decay: Any
    ) -> None:
        super().__init__(learning_rate, False, name, weight_decay)
        self._initial_value = arguments.number("initial_accumulator_value", initial_value, 0)
        # With both at 0, a new key whose gradient is zero would get 0 / 0.
        least = 0 if self._initial_value >= LEAST_DIVISOR else LEAST_DIVISOR
        self._epsilon = hyperparameter("epsilon", epsilon, least)

    def _slot_layout(self) -> Sequence[Slot]:
        return [
            Slot("accumulator", "RowwiseAdagrad_accumulator", self._initial_value, row_wise=True)
        ]

    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        return [rate, self._epsilon]


def create_hash_optimizer(
    learning_rate: Any = 0.001,
    initial_accumulator_value: float = 0.0,
    epsilon: Any = 1e-8,
    name: str = "RowwiseAdagrad",
    weight_decay: Any = None,
) -> FusedOptimizer:
    """Makes a table optimizer that does Adagrad with one float a key, in place of one for each column.

    It does `a += mean(g²)` over a row's columns, and then `w -= learning_rate * g / (√a + epsilon)`.

    Args:
        learning_rate: A number, tensor, variable, function or Keras schedule.
        initial_accumulator_value: A new key's `a`, 0 or above.
        epsilon: It may be 0 only if `initial_accumulator_value` is not.
        name: Names its ops.
        weight_decay: Each row that has a gradient first loses `learning_rate * weight_decay` of itself.

    Returns:
        A `tf.compat.v1.train.Optimizer` for tables alone. See docs/api.md#optimizers.

    Raises:
        ValueError: A number is out of range.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 2, "items", tf.ones_initializer()), [7])
        >>> train = create_hash_optimizer(0.625).minimize(row * [1.0, 7.0])  # The mean square is 25.
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [session.run([row, train])[0].tolist() for _ in range(2)]
        [[[1.0, 1.0]], [[0.875, 0.125]]]
    """
    return RowwiseAdagrad(learning_rate, initial_accumulator_value, epsilon, name, weight_decay)

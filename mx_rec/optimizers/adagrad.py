"""TensorFlow's sparse Adagrad."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.optimizers.fused import FusedOptimizer, Slot

__all__ = ["create_hash_optimizer"]


class Adagrad(FusedOptimizer):
    _algorithm = Algorithm.ADAGRAD

    def __init__(
        self,
        learning_rate: Any,
        initial_value: float,
        use_locking: bool,
        name: str,
        weight_decay: Any,
    ) -> None:
        super().__init__(learning_rate, use_locking, name, weight_decay)
        self._initial_accumulator_value = arguments.positive(
            "initial_accumulator_value", initial_value
        )

    def _slot_layout(self) -> Sequence[Slot]:
        return [Slot("accumulator", "Adagrad_accumulator", self._initial_accumulator_value)]

    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        return [rate]


def create_hash_optimizer(
    learning_rate: Any = 0.001,
    initial_accumulator_value: float = 0.9,
    use_locking: bool = False,
    name: str = "Adagrad",
    weight_decay: Any = None,
) -> FusedOptimizer:
    """Makes a table optimizer that does TensorFlow's sparse Adagrad.

    Args:
        learning_rate: A number, tensor, variable, function or Keras schedule.
        initial_accumulator_value: A new key's sum of squared gradients, above 0.
        name: Names its ops.
        weight_decay: Each row that has a gradient first loses `learning_rate * weight_decay` of itself.
        use_locking: Rec SDK's. No effect.

    Returns:
        A `tf.compat.v1.train.Optimizer` for tables alone. See docs/api.md#optimizers.

    Raises:
        ValueError: A number is out of range.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 1, "items", tf.ones_initializer()), [7])
        >>> train = create_hash_optimizer(0.5, initial_accumulator_value=3.0).minimize(row)
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [session.run([row, train])[0].item() for _ in range(2)]
        [1.0, 0.75]
    """
    return Adagrad(learning_rate, initial_accumulator_value, use_locking, name, weight_decay)

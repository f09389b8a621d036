"""`w -= lr * (g + weight_decay * w)`, on the rows that were looked up."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.optimizers.fused import FusedOptimizer, Slot, hyperparameter

__all__ = ["create_hash_optimizer"]


class GradientDescent(FusedOptimizer):
    _algorithm = Algorithm.SGD

    def __init__(self, learning_rate: Any, weight_decay: Any, use_locking: bool, name: str) -> None:
        super().__init__(learning_rate, use_locking, name)
        self._weight_decay = hyperparameter(
            "weight_decay", 0.0 if weight_decay is None else weight_decay
        )

    def _slot_layout(self) -> Sequence[Slot]:
        return []

    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        return [rate, self._weight_decay]


def create_hash_optimizer(
    learning_rate: Any,
    use_locking: bool = False,
    name: str = "GradientDescent",
    use_fusion_optim: bool = False,
    weight_decay: Any = None,
) -> FusedOptimizer:
    """Makes a table optimizer that does `w -= learning_rate * (g + weight_decay * w)`.

    Args:
        learning_rate: A number, tensor, variable, function or Keras schedule.
        name: Names its ops.
        weight_decay: Shrinks the rows that have a gradient. None is 0.
        use_locking, use_fusion_optim: Rec SDK's. No effect.

    Returns:
        A `tf.compat.v1.train.Optimizer` for tables alone. See docs/api.md#optimizers.

    Raises:
        ValueError: A number is negative or not finite.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 1, "items", tf.ones_initializer()), [7])
        >>> train = create_hash_optimizer(learning_rate=0.25).minimize(row)
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [session.run([row, train])[0].item() for _ in range(3)]
        [1.0, 0.75, 0.5]
    """
    arguments.without_meaning("create_hash_optimizer", {"use_fusion_optim": bool(use_fusion_optim)})
    return GradientDescent(learning_rate, weight_decay, use_locking, name)

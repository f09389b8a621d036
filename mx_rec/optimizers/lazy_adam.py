"""Adam on the rows that were looked up. The bias correction counts the optimizer's steps."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.optimizers.fused import FusedOptimizer, hyperparameter, scalar

__all__ = ["create_hash_optimizer"]

_BELOW_ONE = 1 - 2**-24


class LazyAdam(FusedOptimizer):
    _algorithm = Algorithm.ADAM
    _counter_name = "LazyAdam_steps"
    _counts_steps = True

    def __init__(self, learning_rate: Any, beta1: Any, beta2: Any, epsilon: Any, name: str) -> None:
        super().__init__(learning_rate, False, name)
        self._beta1 = hyperparameter("beta1", beta1, 0, _BELOW_ONE)
        self._beta2 = hyperparameter("beta2", beta2, 0, _BELOW_ONE)
        self._epsilon = hyperparameter("epsilon", epsilon, 1e-37)

    def _slot_layout(self) -> Sequence[tuple[str, str, float]]:
        return [("m", "LazyAdam_momentum", 0.0), ("v", "LazyAdam_velocity", 0.0)]

    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        # In float64, since 1 - beta2**t cancels nearly all of a float32's digits at first.
        t, beta1, beta2 = (
            tf.cast(value, tf.float64) for value in (step, scalar(self._beta1), scalar(self._beta2))
        )
        correction = tf.cast(tf.sqrt(1 - beta2**t) / (1 - beta1**t), tf.float32)
        return [rate * correction, self._beta1, self._beta2, self._epsilon]


def create_hash_optimizer(
    learning_rate: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    name: str = "LazyAdam",
    use_fusion_optim: bool = False,
) -> FusedOptimizer:
    """Makes a table optimizer that does Adam on the rows that have a gradient.

    Args:
        learning_rate: A number, tensor, variable, function or Keras schedule.
        beta1, beta2: The decay of the two moments, from 0 to below 1. The bias correction counts the
            optimizer's steps, and not a key's.
        epsilon: Added to the root of the second moment. It is above 0.
        name: Names its ops.
        use_fusion_optim: Rec SDK's. No effect.

    Returns:
        A `tf.compat.v1.train.Optimizer` for tables alone. See docs/api.md#optimizers.

    Raises:
        ValueError: A number is out of range.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 1, "items", tf.ones_initializer()), [7])
        >>> train = create_hash_optimizer(learning_rate=0.1).minimize(row)
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [round(session.run([row, train])[0].item(), 3) for _ in range(3)]
        [1.0, 0.9, 0.8]
    """
    arguments.without_meaning("create_hash_optimizer", {"use_fusion_optim": bool(use_fusion_optim)})
    return LazyAdam(learning_rate, beta1, beta2, epsilon, name)

"""Adam on the rows that were looked up. The bias correction counts the optimizer's steps."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends import formulas
from mx_rec.backends.base import BELOW_ONE, Algorithm
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.optimizers.fused import FusedOptimizer, Slot, hyperparameter, scalar

__all__ = ["create_hash_optimizer"]


class LazyAdam(FusedOptimizer):
    _algorithm = Algorithm.ADAM
    _counter_name = "LazyAdam_steps"
    _counts_steps = True
    _least_epsilon = 1e-37

    def __init__(
        self, learning_rate: Any, beta1: Any, beta2: Any, epsilon: Any, name: str, weight_decay: Any
    ) -> None:
        super().__init__(learning_rate, False, name, weight_decay)
        self._beta1 = hyperparameter("beta1", beta1, 0, BELOW_ONE)
        self._beta2 = hyperparameter("beta2", beta2, 0, BELOW_ONE)
        self._epsilon = hyperparameter("epsilon", epsilon, self._least_epsilon)

    def _slot_layout(self) -> Sequence[Slot]:
        return [Slot("m", "LazyAdam_momentum"), Slot("v", "LazyAdam_velocity")]

    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        correction = formulas.bias_correction(scalar(self._beta1), scalar(self._beta2), step)
        return [rate * correction, self._beta1, self._beta2, self._epsilon]


def create_hash_optimizer(
    learning_rate: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    name: str = "LazyAdam",
    use_fusion_optim: bool = False,
    weight_decay: Any = None,
) -> FusedOptimizer:
    """Makes a table optimizer that does Adam on the rows that have a gradient.

    Args:
        learning_rate: A number, tensor, variable, function or Keras schedule.
        beta1, beta2: The decay of the two moments, from 0 to below 1. The bias correction counts the
            optimizer's steps, and not a key's.
        epsilon: Added to the root of the second moment. It is above 0.
        name: Names its ops.
        weight_decay: Each row that has a gradient first loses `learning_rate * weight_decay` of itself.
            That makes it a lazy AdamW.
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
    return LazyAdam(learning_rate, beta1, beta2, epsilon, name, weight_decay)

"""TensorFlow's FTRL."""

from __future__ import annotations

import math
from typing import Any, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.optimizers.fused import FusedOptimizer, Slot, hyperparameter

__all__ = ["create_hash_optimizer"]


class Ftrl(FusedOptimizer):
    _algorithm = Algorithm.FTRL

    def __init__(
        self,
        learning_rate: Any,
        use_locking: bool,
        name: str,
        initial_value: float,
        rest: Sequence[Any],
        weight_decay: Any,
    ) -> None:
        super().__init__(learning_rate, use_locking, name, weight_decay)
        self._initial_accumulator_value = initial_value
        self._rest = tuple(rest)

    def _slot_layout(self) -> Sequence[Slot]:
        return [
            Slot("accum", "ftrl_accum", self._initial_accumulator_value),
            Slot("linear", "ftrl_linear"),
        ]

    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        return [rate, *self._rest]


def create_hash_optimizer(
    learning_rate: Any,
    use_locking: bool = False,
    name: str = "Ftrl",
    learning_rate_power: Any = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: Any = 0.0,
    l2_regularization_strength: Any = 0.0,
    l2_shrinkage_regularization_strength: Any = 0.0,
    accum_name: str | None = None,
    linear_name: str | None = None,
    weight_decay: Any = None,
    **unknown: Any,
) -> FusedOptimizer:
    """Makes a table optimizer that does TensorFlow's FTRL.

    Args:
        learning_rate: A number, tensor, variable, function or Keras schedule.
        name: Names its ops.
        learning_rate_power: How the rate falls with a key's squared gradients: 0 or below.
        initial_accumulator_value: A new key's sum of squared gradients.
        l1_regularization_strength, l2_regularization_strength: The penalties, 0 or above.
        l2_shrinkage_regularization_strength: A further L2 penalty, which joins the gradient.
        weight_decay: Each row that has a gradient first loses `learning_rate * weight_decay` of itself.
            That is what Keras's Ftrl does. FTRL then solves the row anew from its sums, which keeps
            little of the loss, so the L2 penalties shrink a row far more.
        use_locking, accum_name, linear_name: Rec SDK's. No effect.
        **unknown: Refused, except in Rec SDK mode.

    Returns:
        A `tf.compat.v1.train.Optimizer` for tables alone. See docs/api.md#optimizers.

    Raises:
        ValueError: A number is out of range.

    Example:
        >>> row = sparse_lookup(create_table(tf.int64, 1, "items", tf.ones_initializer()), [7])
        >>> train = create_hash_optimizer(0.5, l1_regularization_strength=10.0).minimize(row)
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [session.run([row, train])[0].item() for _ in range(2)]
        [1.0, 0.0]
    """
    arguments.unknown("create_hash_optimizer", unknown)
    arguments.without_meaning(
        "create_hash_optimizer",
        {"accum_name": accum_name is not None, "linear_name": linear_name is not None},
    )
    rest = [
        hyperparameter("learning_rate_power", learning_rate_power, -math.inf, 0),
        hyperparameter("l1_regularization_strength", l1_regularization_strength),
        hyperparameter("l2_regularization_strength", l2_regularization_strength),
        hyperparameter(
            "l2_shrinkage_regularization_strength", l2_shrinkage_regularization_strength
        ),
    ]
    initial_value = arguments.number("initial_accumulator_value", initial_accumulator_value, 0)
    return Ftrl(learning_rate, use_locking, name, initial_value, rest, weight_decay)

"""Adam on the rows that were looked up. The bias correction counts the optimizer's steps."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf
from mx_rec.compat.variables import counter_of, register_counter
from mx_rec.core import arguments
from mx_rec.core.table import Table
from mx_rec.optimizers.fused import FusedOptimizer, hyperparameter, scalar

__all__ = ["create_hash_optimizer"]

_BELOW_ONE = 1 - 2**-24
_STEPS = "LazyAdam_steps"


class LazyAdam(FusedOptimizer):
    _algorithm = Algorithm.ADAM
    _counts_steps = True

    def __init__(self, learning_rate: Any, beta1: Any, beta2: Any, epsilon: Any, name: str) -> None:
        super().__init__(learning_rate, False, name)
        self._beta1 = hyperparameter("beta1", beta1, 0, _BELOW_ONE)
        self._beta2 = hyperparameter("beta2", beta2, 0, _BELOW_ONE)
        self._epsilon = hyperparameter("epsilon", epsilon, 1e-37)

    def _slot_layout(self) -> Sequence[tuple[str, str, float]]:
        return [("m", "LazyAdam_momentum", 0.0), ("v", "LazyAdam_velocity", 0.0)]

    def _update(self, by_table: Any, slots: Any) -> tf.Operation:
        done = super()._update(by_table, slots)
        for table in by_table:
            table.variable.counters.keep_copy(_STEPS, counter_of(self, "steps", table.graph))
        return done

    def _parameters(self, table: Table) -> Sequence[Any]:
        steps = counter_of(self, "steps", table.graph)
        if steps is None:
            with table.building():
                steps = table.variable.add_counter(_STEPS)
            register_counter(self, "steps", steps)
        with table.backend.host_scope():
            t = tf.cast(steps.assign_add(1), tf.float64)
            # In float64, since 1 - beta2**t cancels nearly all of a float32's digits at first.
            beta1, beta2 = (
                tf.cast(scalar(beta), tf.float64) for beta in (self._beta1, self._beta2)
            )
            correction = tf.cast(tf.sqrt(1 - beta2**t) / (1 - beta1**t), tf.float32)
        return [scalar(self._learning_rate) * correction, self._beta1, self._beta2, self._epsilon]


def create_hash_optimizer(
    learning_rate: Any = 0.001,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    name: str = "LazyAdam",
    use_fusion_optim: bool = False,
) -> FusedOptimizer:
    arguments.without_meaning("create_hash_optimizer", {"use_fusion_optim": bool(use_fusion_optim)})
    return LazyAdam(learning_rate, beta1, beta2, epsilon, name)

"""TensorFlow's sparse Adagrad."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf
from mx_rec.config import arguments
from mx_rec.optimizers.fused import FusedOptimizer

__all__ = ["create_hash_optimizer"]


class Adagrad(FusedOptimizer):
    _algorithm = Algorithm.ADAGRAD

    def __init__(
        self, learning_rate: Any, initial_value: float, use_locking: bool, name: str
    ) -> None:
        super().__init__(learning_rate, use_locking, name)
        self._initial_accumulator_value = arguments.positive(
            "initial_accumulator_value", initial_value
        )

    def _slot_layout(self) -> Sequence[tuple[str, str, float]]:
        return [("accumulator", "Adagrad_accumulator", self._initial_accumulator_value)]

    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        return [rate]


def create_hash_optimizer(
    learning_rate: Any = 0.001,
    initial_accumulator_value: float = 0.9,
    use_locking: bool = False,
    name: str = "Adagrad",
) -> FusedOptimizer:
    return Adagrad(learning_rate, initial_accumulator_value, use_locking, name)

"""Which fused rule a Keras optimizer stands for, and with which parameters."""

from __future__ import annotations

from typing import Any

from mx_rec.backends.base import Algorithm
from mx_rec.compat import keras_optimizers, tf
from mx_rec.compat.keras import keras
from mx_rec.config.table import Field

_ALGORITHMS = {
    "SGD": Algorithm.SGD,
    "Adagrad": Algorithm.ADAGRAD,
    "Ftrl": Algorithm.FTRL,
    "Adam": Algorithm.ADAM,
    "AdamW": Algorithm.ADAM,
}
_REMEDY = (
    "The tables' rules are SGD without momentum, Adagrad, Ftrl, and Adam and AdamW without amsgrad. "
    "Name one for them: for_tables(optimizer, tables=keras.optimizers.Adagrad(0.05))."
)


def algorithm_of(optimizer: Any) -> Algorithm:
    """Refuses an optimizer whose formula no fused rule has."""
    stock = keras_optimizers.stock_class(optimizer)
    for name, algorithm in _ALGORITHMS.items():
        known = getattr(keras.optimizers, name)
        if issubclass(stock, known) and stock.update_step is known.update_step:
            for option in ("momentum", "amsgrad"):
                if getattr(optimizer, option, False):
                    raise ValueError(f"{name} with {option} cannot update a table. {_REMEDY}")
            return algorithm
    raise ValueError(f"{stock.__name__} cannot update a table. {_REMEDY}")


def is_lazy(optimizer: Any) -> bool:
    """Whether Keras's own formula also changes the rows that a step does not use."""
    moves_every_row = algorithm_of(optimizer) in (Algorithm.ADAM, Algorithm.FTRL)
    return moves_every_row or keras_optimizers.has_decay(optimizer)


def slots(optimizer: Any, dim: int = 0) -> list[Field]:
    """They have the names that `mx_rec.optimizers` gives them, so checkpoints serve both."""
    algorithm = algorithm_of(optimizer)
    if algorithm == Algorithm.ADAGRAD:
        # Keras adds epsilon under the root, which comes to the same as starting with it.
        start = optimizer.initial_accumulator_value + optimizer.epsilon
        return [Field("Adagrad_accumulator", dim, start)]
    if algorithm == Algorithm.ADAM:
        return [Field("LazyAdam_momentum", dim), Field("LazyAdam_velocity", dim)]
    if algorithm == Algorithm.FTRL:
        start = optimizer.initial_accumulator_value
        return [Field("ftrl_accum", dim, start), Field("ftrl_linear", dim)]
    return []


def parameters(optimizer: Any, rate: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
    """As `Algorithm` lists them, for the step that follows `updates` others."""
    algorithm = algorithm_of(optimizer)
    values: list[Any] = [rate]
    if algorithm == Algorithm.SGD:
        values.append(0.0)
    elif algorithm == Algorithm.ADAM:
        # In float64, since 1 - beta2**t cancels nearly all of a float32's digits at first.
        t = tf.cast(updates + 1, tf.float64)
        beta1, beta2 = (_number(beta, tf.float64) for beta in (optimizer.beta_1, optimizer.beta_2))
        correction = tf.cast(tf.sqrt(1 - beta2**t) / (1 - beta1**t), tf.float32)
        values = [rate * correction, beta1, beta2, optimizer.epsilon]
    elif algorithm == Algorithm.FTRL:
        values += [
            optimizer.learning_rate_power,
            optimizer.l1_regularization_strength,
            optimizer.l2_regularization_strength + optimizer.beta / (2 * rate),
            optimizer.l2_shrinkage_regularization_strength,
        ]
    return [_number(value, tf.float32) for value in values]


def _number(value: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)

"""Which fused rule a Keras optimizer stands for, and with which parameters."""

from __future__ import annotations

from typing import Any

from mx_rec.backends import formulas
from mx_rec.backends.base import Algorithm
from mx_rec.compat import keras_optimizers, tf
from mx_rec.compat.keras import keras
from mx_rec.config.table import Field
from mx_rec.keras.rowwise import RowwiseAdagrad, RowwiseAdam

_ALGORITHMS = {
    keras.optimizers.SGD: Algorithm.SGD,
    keras.optimizers.Adagrad: Algorithm.ADAGRAD,
    keras.optimizers.Ftrl: Algorithm.FTRL,
    keras.optimizers.Adam: Algorithm.ADAM,
    keras.optimizers.AdamW: Algorithm.ADAM,
    RowwiseAdagrad: Algorithm.ROWWISE_ADAGRAD,
    RowwiseAdam: Algorithm.ROWWISE_ADAM,
}
_ADAMS = (Algorithm.ADAM, Algorithm.ROWWISE_ADAM)
_REMEDY = (
    "The tables' rules are SGD without momentum, Adagrad, Ftrl, Adam and AdamW without amsgrad, and "
    "mx_rec.keras.RowwiseAdagrad and RowwiseAdam. "
    "Name one for them: for_tables(optimizer, tables=keras.optimizers.Adagrad(0.05))."
)


def algorithm_of(optimizer: Any) -> Algorithm:
    """Refuses an optimizer whose formula no fused rule has."""
    stock = keras_optimizers.stock_class(optimizer)
    for known, algorithm in _ALGORITHMS.items():
        if issubclass(stock, known) and stock.update_step is known.update_step:
            for option in ("momentum", "amsgrad"):
                if getattr(optimizer, option, False):
                    raise ValueError(
                        f"{known.__name__} with {option} cannot update a table. {_REMEDY}"
                    )
            return algorithm
    raise ValueError(f"{stock.__name__} cannot update a table. {_REMEDY}")


def moves_every_row(optimizer: Any) -> bool:
    """Whether on a matrix its formula also changes the rows that a step does not use."""
    return algorithm_of(optimizer) in (*_ADAMS, Algorithm.FTRL)


def is_lazy(optimizer: Any) -> bool:
    return moves_every_row(optimizer) or keras_optimizers.has_decay(optimizer)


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
    if algorithm == Algorithm.ROWWISE_ADAGRAD:
        start = optimizer.initial_accumulator_value
        return [Field("RowwiseAdagrad_accumulator", 1, start, row_wise=True)]
    if algorithm == Algorithm.ROWWISE_ADAM:
        return [Field("RowwiseAdam_momentum", dim), Field("RowwiseAdam_velocity", 1, row_wise=True)]
    return []


def parameters(optimizer: Any, rate: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
    """As `Algorithm` lists them, for the step that follows `updates` others."""
    algorithm = algorithm_of(optimizer)
    values: list[Any] = [rate]
    if algorithm == Algorithm.SGD:
        values.append(0.0)
    elif algorithm == Algorithm.ROWWISE_ADAGRAD:
        values.append(optimizer.epsilon)
    elif algorithm in _ADAMS:
        betas = optimizer.beta_1, optimizer.beta_2
        values = [rate * formulas.bias_correction(*betas, updates + 1), *betas, optimizer.epsilon]
    elif algorithm == Algorithm.FTRL:
        values += [
            optimizer.learning_rate_power,
            optimizer.l1_regularization_strength,
            optimizer.l2_regularization_strength + optimizer.beta / (2 * rate),
            optimizer.l2_shrinkage_regularization_strength,
        ]
    return [tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.float32), tf.float32) for x in values]

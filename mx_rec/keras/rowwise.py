"""Keras optimizers with one second moment a row. Here are their formulas for dense weights."""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends import formulas
from mx_rec.backends.base import BELOW_ONE, LEAST_DIVISOR
from mx_rec.compat import keras_optimizers, tf
from mx_rec.compat.keras import keras
from mx_rec.config import arguments


def _checked(weight_decay: Any) -> Any:
    if weight_decay is None or tf.is_tensor(weight_decay) or hasattr(weight_decay, "assign"):
        return weight_decay
    return arguments.number("weight_decay", weight_decay, 0)


def _one_for_each_row(variable: Any) -> list[int]:
    return [size if axis == 0 else 1 for axis, size in enumerate(variable.shape)]


def _mean_square(gradient: tf.Tensor, variable: Any) -> tf.Tensor:
    axes = tf.range(1, max(1, len(variable.shape)))
    return tf.reduce_mean(gradient * gradient, axes, keepdims=True)


@keras.utils.register_keras_serializable("mx_rec")
class RowwiseAdagrad(keras_optimizers.Portable):
    """A Keras optimizer with the formula of `mx_rec.optimizers.rowwise_adagrad`: one float a key.

    It goes through `for_tables`, like any other. In a dense weight, a row is an entry of the first axis.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: A new row's sum of mean squared gradients, 0 or above.
        epsilon: Added to the root of that sum. It may be 0 only if `initial_accumulator_value` is not.
        weight_decay: Decoupled, as in any Keras optimizer. In a table it reaches only a step's rows.
        name: Names it and its variables.
        **kwargs: What every Keras optimizer takes, such as `clipnorm`.

    Raises:
        ValueError: A number is out of range.

    Example:
        >>> items = Embedding(2, name="items", embeddings_initializer="ones")
        >>> optimizer = for_tables("adam", tables=RowwiseAdagrad(0.625))
        >>> with tf.GradientTape() as tape:
        ...     loss = tf.reduce_sum(items(tf.constant([7]), training=True) * [1.0, 7.0])
        >>> weights = items.trainable_weights
        >>> _ = optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        >>> items.table.read([7]).numpy().tolist()
        [[0.875, 0.125]]
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-8,
        weight_decay: Any = None,
        name: str = "RowwiseAdagrad",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay=_checked(weight_decay), name=name, **kwargs)
        start = arguments.number("initial_accumulator_value", initial_accumulator_value, 0)
        self.initial_accumulator_value = start
        # With both at 0, a new row whose gradient is zero would get 0 / 0.
        least = 0 if start >= LEAST_DIVISOR else LEAST_DIVISOR
        self.epsilon = arguments.number("epsilon", epsilon, least)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("initial_accumulator_value", "epsilon")}
        return {**super().get_config(), **own}

    def _build_slots(self, variables: Sequence[Any]) -> None:
        start = self.initial_accumulator_value
        self._row_accumulators = [
            self._new_slot(each, "accumulator", _one_for_each_row(each), start)
            for each in variables
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any = None) -> None:
        rate = self._rate(learning_rate, variable.dtype)
        sums = self._slot(self._row_accumulators, variable)
        if isinstance(gradient, tf.IndexedSlices):
            distinct = keras_optimizers.with_distinct_rows(gradient)
            rows, values = distinct.indices, tf.cast(distinct.values, variable.dtype)
            sums.scatter_add(tf.IndexedSlices(_mean_square(values, variable), rows))
            step = rate * values / (tf.sqrt(tf.gather(sums, rows)) + self.epsilon)
            variable.scatter_sub(tf.IndexedSlices(step, rows))
        else:
            gradient = tf.cast(gradient, variable.dtype)
            sums.assign_add(_mean_square(gradient, variable))
            variable.assign_sub(rate * gradient / (tf.sqrt(sums) + self.epsilon))


@keras.utils.register_keras_serializable("mx_rec")
class RowwiseAdam(keras_optimizers.Portable):
    """A Keras optimizer with the formula of `mx_rec.optimizers.rowwise_adam`: one second moment a key.

    It goes through `for_tables`, like any other, and is lazy on a table. In a dense weight, a row is an
    entry of the first axis, and every row moves in each step, as with Keras's Adam.

    Args:
        learning_rate: A number or a schedule.
        beta_1, beta_2: The decay of the two moments, from 0 to below 1.
        epsilon: Added to the root of the second moment, before its bias is corrected. It is above 0.
        weight_decay: Decoupled, as in any Keras optimizer. In a table it reaches only a step's rows.
        name: Names it and its variables.
        **kwargs: What every Keras optimizer takes, such as `clipnorm`.

    Raises:
        ValueError: A number is out of range.

    Example:
        >>> items = Embedding(2, name="items", embeddings_initializer="ones")
        >>> optimizer = for_tables(RowwiseAdam(0.1))
        >>> with tf.GradientTape() as tape:
        ...     loss = tf.reduce_sum(items(tf.constant([7]), training=True) * [1.0, 7.0])
        >>> weights = items.trainable_weights
        >>> _ = optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        >>> [round(value, 3) for value in items.table.read(7).numpy().tolist()]
        [0.98, 0.86]
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: Any = None,
        name: str = "RowwiseAdam",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay=_checked(weight_decay), name=name, **kwargs)
        self.beta_1 = arguments.number("beta_1", beta_1, 0, BELOW_ONE)
        self.beta_2 = arguments.number("beta_2", beta_2, 0, BELOW_ONE)
        self.epsilon = arguments.number("epsilon", epsilon, LEAST_DIVISOR)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("beta_1", "beta_2", "epsilon")}
        return {**super().get_config(), **own}

    def _build_slots(self, variables: Sequence[Any]) -> None:
        self._momentums = [self._new_slot(each, "m", list(each.shape)) for each in variables]
        self._row_velocities = [
            self._new_slot(each, "v", _one_for_each_row(each)) for each in variables
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any = None) -> None:
        m, v = self._slot(self._momentums, variable), self._slot(self._row_velocities, variable)
        gradient = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)
        step = tf.convert_to_tensor(self.iterations) + 1
        correction = formulas.bias_correction(self.beta_1, self.beta_2, step, variable.dtype)
        rate = self._rate(learning_rate, variable.dtype) * correction
        m.assign(self.beta_1 * m + (1 - self.beta_1) * gradient)
        v.assign(self.beta_2 * v + (1 - self.beta_2) * _mean_square(gradient, variable))
        variable.assign_sub(rate * m / (tf.sqrt(v) + self.epsilon))

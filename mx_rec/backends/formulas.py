"""The built-in optimizers in stock ops. ops/engine/math/optimizers.cc has the same for a CPU."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf

Tensors = Sequence[tf.Tensor]
# From the summed gradient, the rows of each field and the parameters, to the fields' new rows.
Formula = Callable[[tf.Tensor, Tensors, Tensors], Tensors]


def _may_decay(count: int) -> Callable[[Formula], Formula]:
    """For a formula of `count` parameters. One more is the decay, which comes before it."""

    def decorate(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def decayed(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
            weight, *slots = old
            if len(parameters) == count + 1:
                weight, parameters = weight - parameters[count] * weight, parameters[:count]
            return formula(g, [weight, *slots], parameters)

        return decayed

    return decorate


def bias_correction(
    beta1: Any, beta2: Any, step: tf.Tensor, dtype: tf.DType = tf.float32
) -> tf.Tensor:
    """What an Adam multiplies its learning rate by in this step, which counts from 1."""
    # In float64, since 1 - beta2**t cancels nearly all of a float32's digits at first.
    t, beta1, beta2 = (
        tf.cast(tf.convert_to_tensor(value, dtype_hint=hint), tf.float64)
        for value, hint in ((step, None), (beta1, tf.float64), (beta2, tf.float64))
    )
    return tf.cast(tf.sqrt(1 - beta2**t) / (1 - beta1**t), dtype)


def _mean_square(g: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(g * g, axis=1, keepdims=True)


def _sgd(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight,), (rate, decay) = old, parameters
    return [weight - rate * (g + decay * weight)]


@_may_decay(1)
def _adagrad(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, squares), (rate,) = old, parameters
    squares += g * g
    return [weight - rate * g / tf.sqrt(squares), squares]


@_may_decay(4)
def _adam(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, m, v), (rate, beta1, beta2, epsilon) = old, parameters
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * (g * g)
    return [weight - rate * m / (tf.sqrt(v) + epsilon), m, v]


@_may_decay(5)
def _ftrl(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, before, linear), (rate, power, l1, l2, shrinkage) = old, parameters

    def root(x: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(x) if tf.get_static_value(power) == -0.5 else tf.pow(x, -power)

    squares = before + g * g
    new_root = root(squares)
    linear += g + 2 * shrinkage * weight - (new_root - root(before)) / rate * weight
    solved = (tf.sign(linear) * l1 - linear) / (new_root / rate + 2 * l2)
    return [tf.where_v2(tf.abs(linear) <= l1, 0.0, solved), squares, linear]


@_may_decay(2)
def _rowwise_adagrad(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, squares), (rate, epsilon) = old, parameters
    squares += _mean_square(g)
    return [weight - rate * g / (tf.sqrt(squares) + epsilon), squares]


@_may_decay(4)
def _rowwise_adam(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, m, v), (rate, beta1, beta2, epsilon) = old, parameters
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * _mean_square(g)
    return [weight - rate * m / (tf.sqrt(v) + epsilon), m, v]


# By name, so that an Algorithm without its formula fails at import, and not only on an accelerator.
OF = {algorithm: globals()[f"_{algorithm.name.lower()}"] for algorithm in Algorithm}

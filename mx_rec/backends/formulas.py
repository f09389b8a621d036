"""The built-in optimizers in stock ops. ops/engine/math/optimizers.cc has the same for a CPU."""

from __future__ import annotations

from typing import Sequence

from mx_rec.backends.base import Algorithm
from mx_rec.compat import tf

Tensors = Sequence[tf.Tensor]


def _sgd(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight,), (rate, decay) = old, parameters
    return [weight - rate * (g + decay * weight)]


def _adagrad(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, squares), (rate,) = old, parameters
    squares += g * g
    return [weight - rate * g / tf.sqrt(squares), squares]


def _adam(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, m, v), (rate, beta1, beta2, epsilon) = old, parameters
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * (g * g)
    return [weight - rate * m / (tf.sqrt(v) + epsilon), m, v]


def _ftrl(g: tf.Tensor, old: Tensors, parameters: Tensors) -> Tensors:
    (weight, before, linear), (rate, power, l1, l2, shrinkage) = old, parameters

    def root(x: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(x) if tf.get_static_value(power) == -0.5 else tf.pow(x, -power)

    squares = before + g * g
    new_root = root(squares)
    linear += g + 2 * shrinkage * weight - (new_root - root(before)) / rate * weight
    solved = (tf.sign(linear) * l1 - linear) / (new_root / rate + 2 * l2)
    return [tf.where_v2(tf.abs(linear) <= l1, 0.0, solved), squares, linear]


# By name, so that an Algorithm without its formula fails at import, and not only on an accelerator.
OF = {algorithm: globals()[f"_{algorithm.name.lower()}"] for algorithm in Algorithm}

"""What `NPULossScaleOptimizer` multiplies the loss by."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.config import arguments


class FixedLossScaleManager:
    def __init__(self, loss_scale: float, enable_overflow_check: bool = True) -> None:
        self._scale = arguments.number("loss_scale", loss_scale, 1)
        self._checks = arguments.flag("enable_overflow_check", enable_overflow_check)

    def get_loss_scale(self) -> tf.Tensor:
        return tf.constant(self._scale, name="loss_scale")

    def get_enable_overflow_check(self) -> bool:
        return self._checks

    def update_loss_scale(self, finite_grads: tf.Tensor) -> tf.Operation:
        return tf.no_op()


class ExponentialUpdateLossScaleManager:
    """Raises the scale after so many finite steps in a row, and lowers it after so many others."""

    def __init__(
        self,
        init_loss_scale: float,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int = 2,
        incr_ratio: float = 2,
        decr_ratio: float = 0.8,
    ) -> None:
        self._most_good = arguments.integer("incr_every_n_steps", incr_every_n_steps, 1)
        self._most_bad = arguments.integer("decr_every_n_nan_or_inf", decr_every_n_nan_or_inf, 1)
        self._up = arguments.number("incr_ratio", incr_ratio, 1)
        self._down = arguments.number("decr_ratio", decr_ratio, 0, 1)
        first = arguments.positive("init_loss_scale", init_loss_scale)
        self._scale = tf.Variable(first, trainable=False, name="loss_scale")
        self._good = tf.Variable(0, trainable=False, name="good_steps")
        self._bad = tf.Variable(0, trainable=False, name="bad_steps")

    def get_loss_scale(self) -> tf.Variable:
        return self._scale

    def update_loss_scale(self, finite_grads: tf.Tensor) -> tf.Operation:
        good = tf.where_v2(finite_grads, self._good + 1, 0)
        bad = self._bad + tf.where_v2(finite_grads, 0, 1)
        rises, falls = good >= self._most_good, bad >= self._most_bad
        raised = self._scale * self._up
        scale = tf.where_v2(rises & tf.is_finite(raised), raised, self._scale)
        scale = tf.where_v2(falls, tf.maximum(self._scale * self._down, 1), scale)
        counts = [tf.where_v2(rises | falls, 0, count) for count in (good, bad)]
        with tf.control_dependencies([scale, *counts]):
            return tf.group(*map(tf.assign, (self._scale, self._good, self._bad), (scale, *counts)))

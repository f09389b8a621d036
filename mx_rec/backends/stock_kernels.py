"""The kernels of a step in stock TensorFlow ops, which any device can run."""

from __future__ import annotations

from typing import Sequence

from mx_rec.backends import formulas
from mx_rec.backends.base import Kernels, OptimizerSpec
from mx_rec.backends.placement import NO_ROW, padded
from mx_rec.compat import tf
from mx_rec.compat.variables import buffer_of
from mx_rec.native.ops import Bags, LookupGradient, RowGradient


class StockKernels(Kernels):
    def expand(self, values: tf.Tensor, inverse_indices: tf.Tensor) -> tf.Tensor:
        with self._on.device_scope():
            return tf.gather(tf.stop_gradient(values), inverse_indices)

    def pool(self, values: tf.Tensor, inverse_indices: tf.Tensor, bags: Bags) -> tf.Tensor:
        with self._on.host_scope():
            # A segment sum would drop the keys of a bag that is out of range, and say nothing.
            inside = tf.reduce_all(tf.logical_and(bags.of_keys >= 0, bags.of_keys < bags.number))
            message = "In a pooled lookup, the bag of a key is outside the ids' dense_shape."
            check = tf.Assert(inside, [message])
        with self._on.device_scope(), tf.control_dependencies([check]):
            rows = _weighted(self.expand(values, tf.reshape(inverse_indices, [-1])), bags.weights)
            sums = tf.unsorted_segment_sum(rows, bags.of_keys, bags.number)
        sums.set_shape([None, values.shape.as_list()[1]])
        return sums

    def sum_gradients(
        self, rows: tf.Tensor, gradients: Sequence[LookupGradient], dim: int
    ) -> RowGradient:
        with self._on.device_scope():
            # Older releases infer a constant from a Size only if another op follows it.
            count = tf.identity(tf.size(rows))
            indices = tf.concat([each.inverse_indices for each in gradients], 0)
            of_keys = tf.concat([_of_each_key(each) for each in gradients], 0)
            sums = tf.unsorted_segment_sum(of_keys, indices, count)
            uses = tf.unsorted_segment_sum(tf.ones_like(indices, tf.float32), indices, count)
            is_kept = tf.logical_and(uses > 0, rows >= 0)
            if self._on.static_shapes:
                rows = tf.where_v2(is_kept, rows, NO_ROW)
                sums = tf.where_v2(tf.expand_dims(is_kept, 1), sums, 0.0)
            else:
                kept = tf.reshape(tf.where_v2(is_kept), [-1])
                rows, sums = tf.gather(rows, kept), tf.gather(sums, kept)
        return RowGradient.shaped(rows, sums, dim)

    def merge_rows(self, rows: tf.Tensor, gradients: tf.Tensor, dim: int) -> RowGradient:
        with self._on.host_scope():
            distinct, inverse_indices = tf.unique(rows)
            if self._on.static_shapes:
                distinct = padded(distinct, tf.size(rows), NO_ROW)
        return self.sum_gradients(distinct, [LookupGradient(inverse_indices, gradients)], dim)

    def only_if(self, condition: tf.Tensor, gradient: LookupGradient) -> LookupGradient:
        # A segment sum drops negative indices.
        indices = tf.where_v2(condition, gradient.inverse_indices, NO_ROW)
        return gradient._replace(inverse_indices=indices)

    # What a swapper does to a cache on the device.

    def gather(self, fields: Sequence[tf.Tensor], rows: tf.Tensor) -> list[tf.Tensor]:
        with self._on.device_scope():
            return [tf.gather(field, rows) for field in fields]

    def scatter(
        self, fields: Sequence[tf.Variable], rows: tf.Tensor, parts: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Gives each field once it is written."""
        with self._on.device_scope():
            return [
                tf.raw_ops.ScatterUpdate(ref=buffer_of(field), indices=rows, updates=part)
                for field, part in zip(fields, parts)
            ]

    def update(
        self, spec: OptimizerSpec, gradients: tf.Tensor, old: Sequence[tf.Tensor]
    ) -> tuple[Sequence[tf.Tensor], tf.Tensor | bool]:
        """The new rows of each field, and whether the update was skipped."""
        with self._on.device_scope():
            new = formulas.OF[spec.algorithm](gradients, old, spec.parameters)
            if not spec.skip_non_finite:
                return new, False
            skipped = tf.logical_not(tf.reduce_all(tf.is_finite(gradients)))
            return [tf.where_v2(skipped, *pair) for pair in zip(old, new)], skipped


def _weighted(rows: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    return rows if weights is None else rows * tf.expand_dims(weights, 1)


def _of_each_key(gradient: LookupGradient) -> tf.Tensor:
    if gradient.bags is None:
        return gradient.values
    return _weighted(tf.gather(gradient.values, gradient.bags), gradient.weights)

"""The kernels of a step in stock TensorFlow ops, which any device can run."""

from __future__ import annotations

from typing import Sequence

from mx_rec.backends import formulas, packing
from mx_rec.backends.base import Kernels, OptimizerSpec
from mx_rec.backends.placement import NO_ROW, padded
from mx_rec.compat import tf
from mx_rec.compat.variables import buffer_of
from mx_rec.config.table import Field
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
        self,
        spec: OptimizerSpec,
        gradients: tf.Tensor,
        stored: Sequence[tf.Tensor],
        weights: Field,
        noise: tf.Tensor | None,
    ) -> tuple[Sequence[tf.Tensor], tf.Tensor | bool]:
        """What each field is to store for these rows, and whether the update was skipped.

        16-bit weights need their rows' `noise`.
        """
        with self._on.device_scope():
            old, skipped = [packing.widen(stored[0], weights), *stored[1:]], False
            new = list(formulas.OF[spec.algorithm](gradients, old, spec.parameters))
            if spec.skip_non_finite:
                skipped = tf.logical_not(tf.reduce_all(tf.is_finite(gradients)))
                new = [tf.where_v2(skipped, *pair) for pair in zip(old, new)]
            if packing.is_packed(weights):
                new[0] = packing.round_stochastically(new[0], weights, noise)
            return new, skipped


def in_place(field: tf.Variable) -> tf.Tensor:
    """A field on a card, as it is once the control dependencies have run.

    The plug-in gives the variable itself only to an op that writes it. Any other op would get a
    copy of all of it, made earlier in the run. So this writes the spare row, which is the last.
    """
    rows, width = field.shape.as_list()
    ones = tf.ones([1, width])  # Zeros would make Adagrad divide 0 by 0.
    return tf.raw_ops.ScatterUpdate(ref=buffer_of(field), indices=[rows - 1], updates=ones)


def _weighted(rows: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    return rows if weights is None else rows * tf.expand_dims(weights, 1)


def _of_each_key(gradient: LookupGradient) -> tf.Tensor:
    if gradient.bags is None:
        return gradient.values
    return _weighted(tf.gather(gradient.values, gradient.bags), gradient.weights)

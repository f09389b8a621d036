"""The cache on a device, which runs stock TensorFlow ops only."""

from __future__ import annotations

import abc
from typing import ContextManager, Sequence

from mx_rec.backends import padding
from mx_rec.backends.base import (
    Backend,
    Fetched,
    FetchRequest,
    OptimizerSpec,
    TableShard,
    UpdateRequest,
)
from mx_rec.backends.device_cache import DeviceCache
from mx_rec.backends.mirrored_cache import MirroredCache
from mx_rec.backends.padding import NO_ROW
from mx_rec.compat import devices, tf
from mx_rec.log import logger
from mx_rec.native import ops
from mx_rec.native.ops import LookupGradient

HOST = "/device:CPU:0"


class AcceleratorBackend(Backend):
    """What GPUs and Ascend cards share. A subclass says how ops reach the cache."""

    def __init__(self, device: str, static_shapes: bool, has_spare_row: bool) -> None:
        self.device = device
        self.static_shapes = static_shapes
        # It ends each plane, and takes the writes of the padding.
        self._has_spare_row = has_spare_row
        self._unsized_tables: set[str] = set()

    def host_scope(self) -> ContextManager[object]:
        return devices.placed_on(HOST)

    def device_scope(self) -> ContextManager[object]:
        return devices.placed_on(self.device)

    def blank_plane(self, rows: int, dim: int) -> tf.Tensor:
        # Unlike tf.zeros, this cannot be folded into a constant that the graph would keep.
        shape = [rows + self._has_spare_row, dim]
        return tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)

    @abc.abstractmethod
    def _on(self, cache: TableShard) -> DeviceCache | MirroredCache:
        """The ops that reach this cache."""

    def _size(self, cache: TableShard, most_keys: int | None) -> int:
        if not self.static_shapes:
            return padding.UNPADDED
        if most_keys is None and cache.name not in self._unsized_tables:
            self._unsized_tables.add(cache.name)
            logger.warning(
                "use_dynamic is False, but a lookup of table '%s' has no send_count and its ids have "
                "no static shape. Its keys are padded to a power of two, so the device may see "
                "several shapes. Give it a send_count.",
                cache.name,
            )
        return padding.POWER_OF_TWO if most_keys is None else most_keys

    def to_device(self, tensor: tf.Tensor, most_keys: int | None, fill: object = 0) -> tf.Tensor:
        if not self.static_shapes:
            return tensor
        with self.host_scope():
            count = tf.shape(tensor)[0]
            if most_keys is None:
                return padding.padded(tensor, padding.power_of_two_from(count), fill)
            message = (
                f"Static shapes have room for {most_keys} distinct keys. Raise send_count, so that "
                "the lookups of this batch add up to at least"
            )
            with tf.control_dependencies([tf.Assert(count <= most_keys, [message, count])]):
                result = padding.padded(tf.identity(tensor), most_keys, fill)
        result.set_shape(tf.TensorShape([most_keys]).concatenate(tensor.shape[1:]))
        return result

    def with_shape(self, tensor: tf.Tensor) -> tf.Tensor:
        if not self.static_shapes or not tensor.shape.is_fully_defined():
            return tensor
        with self.host_scope():
            return tf.reshape(tensor, tf.constant(tensor.shape.as_list(), tf.int32))

    # A table's cache.

    def fetch(self, requests: Sequence[FetchRequest]) -> list[Fetched]:
        fetched: dict[FetchRequest, Fetched] = {}
        for name in dict.fromkeys(request.cache.name for request in requests):
            own = [request for request in requests if request.cache.name == name]
            sizes = [self._size(request.cache, request.most_keys) for request in own]
            fetched.update(zip(own, self._on(own[0].cache).fetch(own, sizes)))
        return [fetched[request] for request in requests]

    def update(self, rule: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        done = [self._on(each.cache).update(rule, each.rows, each.gradients) for each in requests]
        with self.host_scope():
            return tf.group(done)

    def lease(self, cache: TableShard, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self._on(cache).lease(rows)

    def release(self, cache: TableShard, lease: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        return self._on(cache).release(lease, rows)

    def accumulate(
        self,
        cache: TableShard,
        rows: tf.Tensor,
        gradients: tf.Tensor,
        place: tf.Tensor,
        micro_batches: int,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if not self.static_shapes:
            return super().accumulate(cache, rows, gradients, place, micro_batches)
        with self.host_scope():
            real = tf.where_v2(tf.logical_and(rows >= 0, rows < cache.rows))[:, 0]
            summed, sums = ops.accumulate(
                cache.handle,
                tf.gather(rows, real),
                tf.gather(gradients, real),
                place,
                micro_batches,
            )
            # Earlier micro-batches were longer only if their shapes were not static after all.
            most = tf.cast(tf.size(rows), tf.int64) * min(micro_batches, cache.rows)
            length = tf.maximum(tf.cast(tf.minimum(most, cache.rows), tf.int32), tf.size(summed))
            summed, sums = padding.padded(summed, length, NO_ROW), padding.padded(sums, length, 0)
        sums.set_shape([None, cache.dim])
        return summed, sums

    # Lookups and their gradients.

    def expand(self, values: tf.Tensor, inverse_indices: tf.Tensor) -> tf.Tensor:
        with self.device_scope():
            return tf.gather(tf.stop_gradient(values), inverse_indices)

    def pool(
        self,
        values: tf.Tensor,
        inverse_indices: tf.Tensor,
        bags: tf.Tensor,
        weights: tf.Tensor | None,
        bag_count: tf.Tensor,
    ) -> tf.Tensor:
        with self.host_scope():
            # A segment sum would drop the keys of a bag that is out of range, and say nothing.
            inside = tf.reduce_all(tf.logical_and(bags >= 0, bags < bag_count))
            message = "In a pooled lookup, the bag of a key is outside the ids' dense_shape."
            check = tf.Assert(inside, [message])
        with self.device_scope(), tf.control_dependencies([check]):
            rows = _weighted(self.expand(values, tf.reshape(inverse_indices, [-1])), weights)
            sums = tf.unsorted_segment_sum(rows, bags, bag_count)
        sums.set_shape([None, values.shape.as_list()[1]])
        return sums

    def sum_gradients(
        self, rows: tf.Tensor, terms: Sequence[LookupGradient], dim: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with self.device_scope():
            # Older releases infer a constant from a Size only if another op follows it.
            count = tf.identity(tf.size(rows))
            inverse_indices = tf.concat([term.inverse_indices for term in terms], 0)
            gradients = tf.concat([_of_each_key(term) for term in terms], 0)
            sums = tf.unsorted_segment_sum(gradients, inverse_indices, count)
            uses = tf.unsorted_segment_sum(
                tf.ones_like(inverse_indices, tf.float32), inverse_indices, count
            )
            is_kept = tf.logical_and(uses > 0, rows >= 0)
            if self.static_shapes:
                rows = tf.where_v2(is_kept, rows, NO_ROW)
                sums = tf.where_v2(tf.expand_dims(is_kept, 1), sums, 0.0)
            else:
                kept = tf.reshape(tf.where_v2(is_kept), [-1])
                rows, sums = tf.gather(rows, kept), tf.gather(sums, kept)
        rows.set_shape([None])
        sums.set_shape([None, dim])
        return rows, sums

    def merge_rows(
        self, rows: tf.Tensor, gradients: tf.Tensor, dim: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with self.host_scope():
            distinct, inverse_indices = tf.unique(rows)
            if self.static_shapes:
                distinct = padding.padded(distinct, tf.size(rows), NO_ROW)
        return self.sum_gradients(distinct, [LookupGradient(inverse_indices, gradients)], dim)

    def as_indices(self, cache: TableShard, rows: tf.Tensor) -> tf.Tensor:
        if not self.static_shapes:
            return rows
        with self.device_scope():
            return tf.where_v2(tf.equal(rows, NO_ROW), cache.rows, rows)

    def only_if(self, condition: tf.Tensor, term: LookupGradient) -> LookupGradient:
        # A segment sum drops negative positions.
        inverse_indices = tf.where_v2(condition, term.inverse_indices, NO_ROW)
        return LookupGradient(inverse_indices, term.gradient, term.bags, term.weights)


def _weighted(rows: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    return rows if weights is None else rows * tf.expand_dims(weights, 1)


def _of_each_key(term: LookupGradient) -> tf.Tensor:
    if term.bags is None:
        return term.gradient
    return _weighted(tf.gather(term.gradient, term.bags), term.weights)

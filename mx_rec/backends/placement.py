"""Puts ops on the host or the device, and pads what crosses between them if shapes are static."""

from __future__ import annotations

from typing import ContextManager

from mx_rec.compat import devices, tf
from mx_rec.native.ops import Fetched

NO_ROW = -1


class Placement:
    def __init__(self, device: str = devices.HOST, static_shapes: bool = False) -> None:
        self.device = device
        self.static_shapes = static_shapes

    def host_scope(self) -> ContextManager[object]:
        """For the engine's ops, and whatever else must stay on the host."""
        return devices.placed_on(devices.HOST)

    def device_scope(self) -> ContextManager[object]:
        """For the cache and the rows taken from it."""
        return devices.placed_on(self.device)

    def joining_scope(self) -> ContextManager[object]:
        """For an op that only waits for the device's, where more of the device's may follow.

        Without mixed mode, a card leaves to the host whatever a host op cuts off from its largest
        cluster. That could be the allocation of a cache.
        """
        return devices.placed_on(devices.HOST)

    def to_device(self, tensor: tf.Tensor, most_keys: int | None, fill: object = 0) -> tf.Tensor:
        """A host tensor with an entry for each key, padded as a fetch pads its results."""
        if not self.static_shapes:
            return tensor
        with self.host_scope():
            count = tf.shape(tensor)[0]
            if most_keys is None:
                powers = tf.constant([2**i for i in range(31)])
                return padded(tensor, tf.reduce_min(tf.boolean_mask(powers, powers >= count)), fill)
            message = (
                f"Static shapes have room for {most_keys} distinct keys. Raise send_count, so that "
                "the lookups of this batch add up to at least"
            )
            with tf.control_dependencies([tf.Assert(count <= most_keys, [message, count])]):
                result = padded(tf.identity(tensor), most_keys, fill)
        result.set_shape(tf.TensorShape([most_keys]).concatenate(tensor.shape[1:]))
        return result

    def rows_to_device(self, values: tf.Tensor, found: tf.Tensor, most_keys: int | None) -> Fetched:
        return Fetched(
            self.to_device(values, most_keys, 0.0), self.to_device(found, most_keys, False)
        )

    def with_shape(self, tensor: tf.Tensor) -> tf.Tensor:
        """A host op's result. Python knows its shape, and a compiler of the graph now does too."""
        if not self.static_shapes or not tensor.shape.is_fully_defined():
            return tensor
        with self.host_scope():
            return tf.reshape(tensor, tf.constant(tensor.shape.as_list(), tf.int32))


def padded(tensor: tf.Tensor, length: tf.Tensor | int, fill: object) -> tf.Tensor:
    """`tensor`, which is no longer than `length`, filled up to it along its first axis."""
    missing = tf.concat([[length - tf.shape(tensor)[0]], tf.shape(tensor)[1:]], 0)
    result = tf.concat([tensor, tf.fill(missing, tf.cast(fill, tensor.dtype))], 0)
    return tf.reshape(result, tf.concat([[length], tf.shape(tensor)[1:]], 0))

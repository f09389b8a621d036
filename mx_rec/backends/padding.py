"""The lengths of what crosses to a device. See ops/tf/device_ops.cc."""

from __future__ import annotations

from mx_rec.compat import tf

# A size is one of these, or else the exact length.
UNPADDED = -1
POWER_OF_TWO = -2

NO_ROW = -1


def sized(tensor: tf.Tensor, size: int, *rest: int) -> tf.Tensor:
    """A host op's result with its shape, in a form that a compiler of the graph can see."""
    if size >= 0:
        return tf.reshape(tensor, [size, *rest])
    tensor.set_shape([None, *rest])
    return tensor


def padded(tensor: tf.Tensor, length: tf.Tensor | int, fill: object) -> tf.Tensor:
    """`tensor`, which is no longer than `length`, filled up to it along its first axis."""
    missing = tf.concat([[length - tf.shape(tensor)[0]], tf.shape(tensor)[1:]], 0)
    result = tf.concat([tensor, tf.fill(missing, tf.cast(fill, tensor.dtype))], 0)
    return tf.reshape(result, tf.concat([[length], tf.shape(tensor)[1:]], 0))


def power_of_two_from(count: tf.Tensor) -> tf.Tensor:
    powers = tf.constant([2**i for i in range(31)])
    return tf.reduce_min(tf.boolean_mask(powers, powers >= count))

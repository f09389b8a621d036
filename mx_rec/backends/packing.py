"""16-bit rows in stock ops, with the bits that ops/engine/math/precision.cc gives on a CPU.

A cache holds them as float32 *words*, two values to a word. A word is no number: a device may flush
one that looks tiny, or select by multiplying. So words are only copied, and cast bit for bit.

Integer arithmetic is in int64, since TensorFlow does that of int32 in the host's memory.
"""

from __future__ import annotations

import numpy as np

from mx_rec.compat import tf
from mx_rec.config.table import Field

_INFINITY = 0x7F800000
_LEAST_NORMAL_FLOAT16 = 113 << 23  # The bits of 2**-14 as a float32.


def is_packed(field: Field) -> bool:
    return field.dtype != "float32"


def widen(words: tf.Tensor, field: Field) -> tf.Tensor:
    """The float32 [n, width] that these [n, words] of a field hold."""
    if not is_packed(field):
        return words
    if field.dtype == "float16":
        pairs = tf.cast(tf.bitcast(words, tf.float16), tf.float32)
    else:
        bits = tf.bitcast(words, tf.int32)
        halves = tf.bitwise.left_shift(bits, 16), _and(bits, -(1 << 16))
        pairs = tf.stack([tf.bitcast(half, tf.float32) for half in halves], 2)
    values = tf.reshape(pairs, [-1, 2 * field.words])
    return values[:, :-1] if field.width % 2 else values


def round_stochastically(values: tf.Tensor, field: Field, row_noise: tf.Tensor) -> tf.Tensor:
    """The words for float32 [n, width]. `row_noise` is int64 [n], from the host's `RowNoise`.

    A value that the field can hold stays as it is, whatever the noise.
    """
    if field.width % 2:
        values = tf.pad(values, [[0, 0], [0, 1]])
    bits, noise = _bits_of(values), _column_noise(row_noise, 2 * field.words)
    size = _and(bits, 0x7FFFFFFF)
    if field.dtype == "float16":
        # Below the least normal value the spacing stays what it is just above it.
        tiny = _bits_of(tf.abs(values) + 2.0**-14) - _LEAST_NORMAL_FLOAT16
        scaled = tf.where_v2(size < _LEAST_NORMAL_FLOAT16, tiny, size - (112 << 23))
        number = tf.minimum(_shifted(scaled + _shifted(noise, 3), 13), 0x7C00)
        nan = _or(_and(_shifted(size, 13), 0x3FF), 0x7E00)
    else:
        number, nan = _shifted(size + noise, 16), _or(_shifted(size, 16), 0x40)
    # With its sign extended, so that a word fits an int32, and no cast needs to wrap.
    halves = _or(tf.where_v2(size > _INFINITY, nan, number), _and(_shifted(bits, 16), -0x8000))
    words = _or(_and(halves[:, 0::2], 0xFFFF), halves[:, 1::2] * (1 << 16))
    return tf.bitcast(tf.cast(words, tf.int32), tf.float32)


def _column_noise(row_noise: tf.Tensor, columns: int) -> tf.Tensor:
    """16 bits for each value, as `ToColumnNoise` gives."""
    steps = np.arange(columns, dtype=np.int64) * 0x9E3779B9
    mixed = _and(tf.expand_dims(row_noise, 1) + steps, 0xFFFFFFFF)
    return _and(
        _shifted(tf.bitwise.bitwise_xor(mixed, _shifted(mixed, 15)) * 0x2C1B3C6D, 16), 0xFFFF
    )


def _bits_of(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.bitcast(values, tf.int32), tf.int64)


def _shifted(bits: tf.Tensor, places: int) -> tf.Tensor:
    return tf.bitwise.right_shift(bits, tf.constant(places, bits.dtype))


def _and(bits: tf.Tensor, mask: int) -> tf.Tensor:
    return tf.bitwise.bitwise_and(bits, tf.constant(mask, bits.dtype))


def _or(bits: tf.Tensor, more: tf.Tensor | int) -> tf.Tensor:
    return tf.bitwise.bitwise_or(bits, tf.convert_to_tensor(more, bits.dtype))

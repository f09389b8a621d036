"""How a frozen table stores a row.

A freeze encodes with NumPy, and a server encodes its updates with stock ops. Both give the same bits.
"""

from __future__ import annotations

import numpy as np

from mx_rec.compat import tf


class Encoding:
    """Rows as they are. In every encoding, stored zeros stand for a row of zeros."""

    name = "float32"
    dtype = tf.float32
    limit = ""  # Says which values it cannot hold.
    remedy = "Freeze it as float32."  # For an update with such a value.

    def width(self, dim: int) -> int:
        return dim

    def unfit_in_array(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros(rows.shape, bool)

    def encode_array(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def decode_array(self, stored: np.ndarray) -> np.ndarray:
        return stored

    def fits(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.constant(True)

    def encode(self, rows: tf.Tensor) -> tf.Tensor:
        return rows

    def decode(self, stored: tf.Tensor) -> tf.Tensor:
        return stored


class _Float16(Encoding):
    name = "float16"
    # Some releases cannot restore a float16 tensor that was saved in slices, so its bits are stored.
    dtype = tf.int16
    limit = "float16 ends at 65504"
    _ROUNDS_TO_INFINITY = 65520.0

    def unfit_in_array(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.asarray(np.isfinite(rows) & (np.abs(rows) >= self._ROUNDS_TO_INFINITY))

    def encode_array(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return rows.astype(np.float16).view(np.int16)

    def decode_array(self, stored: np.ndarray) -> np.ndarray:
        return stored.view(np.float16).astype(np.float32)

    def fits(self, rows: tf.Tensor) -> tf.Tensor:
        return ~tf.reduce_any(tf.is_finite(rows) & (tf.abs(rows) >= self._ROUNDS_TO_INFINITY))

    def encode(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(tf.cast(rows, tf.float16), tf.int16)

    def decode(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.bitcast(stored, tf.float16), tf.float32)


class _Int8(Encoding):
    """Whole numbers from -127 to 127, and then the four bytes of the scale that multiplies them."""

    name = "int8"
    dtype = tf.int8
    limit = "int8 takes only finite values below 1e38"
    _LARGEST = 1e38
    # A factor, because TensorFlow may turn a division by a constant into a product.
    _STEP = np.float32(1 / 127)
    # TensorFlow takes subnormal numbers for zero. Beside this scale, NumPy rounds them to zero too.
    _LEAST_SCALE = np.float32(2.0**-100)

    def width(self, dim: int) -> int:
        return dim + 4

    def unfit_in_array(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.asarray(~(np.abs(rows) < np.float32(self._LARGEST)))

    def encode_array(self, rows: np.ndarray) -> np.ndarray:
        scales = np.maximum(np.abs(rows).max(1, keepdims=True) * self._STEP, self._LEAST_SCALE)
        return np.concatenate([np.rint(rows / scales).astype(np.int8), scales.view(np.int8)], 1)

    def decode_array(self, stored: np.ndarray) -> np.ndarray:
        scales = np.ascontiguousarray(stored[:, -4:]).view(np.float32)
        return np.asarray(stored[:, :-4].astype(np.float32) * scales)

    def fits(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(tf.abs(rows) < self._LARGEST)

    def encode(self, rows: tf.Tensor) -> tf.Tensor:
        scales = tf.maximum(tf.reduce_max(tf.abs(rows), 1) * self._STEP, self._LEAST_SCALE)
        steps = tf.cast(tf.rint(rows / tf.expand_dims(scales, 1)), tf.int8)
        return tf.concat([steps, tf.bitcast(scales, tf.int8)], 1)

    def decode(self, stored: tf.Tensor) -> tf.Tensor:
        scales = tf.bitcast(stored[:, -4:], tf.float32)
        return tf.cast(stored[:, :-4], tf.float32) * tf.expand_dims(scales, 1)


class _OwnFloat16(_Float16):
    """Of a float16 table. It takes no update that it would have to round."""

    limit = "its rows are float16"
    remedy = "Freeze a new export of a table whose value_dtype has changed."

    def fits(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(tf.equal(self.decode(self.encode(rows)), rows) | tf.is_nan(rows))


class _OwnBfloat16(Encoding):
    """Of a bfloat16 table, likewise. A value is the upper half of a float32."""

    name = "bfloat16"
    dtype = tf.int16
    limit = "its rows are bfloat16"
    remedy = _OwnFloat16.remedy

    def encode_array(self, rows: np.ndarray) -> np.ndarray:
        return (rows.view(np.int32) >> 16).astype(np.int16)

    def decode_array(self, stored: np.ndarray) -> np.ndarray:
        return (stored.astype(np.int32) << 16).view(np.float32)

    def fits(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(
            tf.equal(tf.bitwise.bitwise_and(tf.bitcast(rows, tf.int32), 0xFFFF), 0)
        )

    def encode(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.bitwise.right_shift(tf.bitcast(rows, tf.int32), 16), tf.int16)

    def decode(self, stored: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.bitcast(stored, tf.bfloat16), tf.float32)


FLOAT32, FLOAT16, INT8 = Encoding(), _Float16(), _Int8()
# For each value_dtype, the encoding that changes no value and takes no more room.
EXACT = {one.name: one for one in (FLOAT32, _OwnBfloat16(), _OwnFloat16())}

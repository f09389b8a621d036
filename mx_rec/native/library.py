"""Loads the op library, once."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mx_rec.compat import tf

PATH = Path(__file__).with_name("libmxrec_ops.so")

library = tf.load_op_library(str(PATH))
if not hasattr(library, "mx_rec_table"):
    raise ImportError(
        f"mx_rec's ops could not be registered with TensorFlow {tf.VERSION}, for the reason printed "
        "above. Releases 1.15, 2.6, 2.15, 2.21 and 2.22 are known to work."
    )


def as_bytes(text: str | tf.Tensor) -> tf.Tensor:
    """Text as the ops take it: string tensors differ between TensorFlow's releases."""
    if isinstance(text, str):
        return tf.constant(np.frombuffer(text.encode(), np.uint8))
    return tf.io.decode_raw(text, tf.uint8)


def shaped(tensor: tf.Tensor, shape: object) -> tf.Tensor:
    """The library has no shape inference, so Python says what each output's shape is."""
    tensor.set_shape(shape)
    return tensor

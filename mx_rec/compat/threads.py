"""Running Python off the inter-op threads, and telling cheaply whether a session may exist."""

from __future__ import annotations

from typing import Any, Callable

from tensorflow.python.client import session
from tensorflow.python.data.ops import dataset_ops

from mx_rec.compat import tf

try:
    from tensorflow.python.data.ops.map_op import _MapDataset as MapDataset
except ImportError:
    MapDataset = dataset_ops.MapDataset


def on_own_thread(function: Callable[[Any], Any], scalar: tf.Tensor) -> tf.Tensor:
    """`function(scalar)`, of the same type. While it blocks, it holds no inter-op thread."""

    def call(element: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.numpy_function(function, [element], scalar.dtype), [])

    source = dataset_ops.DatasetV2.from_tensors(scalar)
    mapped = MapDataset(source, tf.autograph.experimental.do_not_convert()(call), False)
    return tf.raw_ops.DatasetToSingleElement(
        dataset=mapped._variant_tensor, output_types=[scalar.dtype], output_shapes=[[]]
    )[0]


def sessions_created() -> int:
    """In this process, on any graph."""
    return session._python_session_create_counter.get_cell().value()

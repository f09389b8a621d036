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


def map_inline(dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    """`dataset.map(function)`, run by the thread that asks for the element."""
    return MapDataset(dataset, tf.autograph.experimental.do_not_convert()(function), False)


def on_own_thread(function: Callable[[Any], Any], tensor: tf.Tensor) -> tf.Tensor:
    """`function(tensor)`, of the same type and shape. While it blocks, it holds no inter-op thread."""

    def call(element: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.numpy_function(function, [element], tensor.dtype), tensor.shape)

    source = dataset_ops.DatasetV2.from_tensors(tensor)
    mapped = map_inline(source, call)
    return tf.raw_ops.DatasetToSingleElement(
        dataset=mapped._variant_tensor, output_types=[tensor.dtype], output_shapes=[tensor.shape]
    )[0]


def sessions_created() -> int:
    """In this process, on any graph."""
    return session._python_session_create_counter.get_cell().value()

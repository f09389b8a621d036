"""The dataset ops that differ between releases, and the structure of a batch."""

from __future__ import annotations

import gc
from typing import Any, Sequence

from tensorflow.python.data.util import structure
from tensorflow.python.framework import function

from mx_rec.compat import tf
from mx_rec.compat.functions import Function

Specs = Sequence[tf.TensorSpec]


def described(specs: Specs) -> dict[str, Any]:
    """The attributes that every dataset and iterator op takes."""
    return {
        "output_types": [spec.dtype for spec in specs],
        "output_shapes": [spec.shape for spec in specs],
    }


def specs_of(op: tf.Operation) -> list[tf.TensorSpec]:
    shapes = map(tf.TensorShape, op.get_attr("output_shapes"))
    return [tf.TensorSpec(*pair) for pair in zip(shapes, op.get_attr("output_types"))]


def ordered_map(
    dataset: tf.Tensor, mapped: Function, captures: Sequence[tf.Tensor], threads: int, specs: Specs
) -> tf.Tensor:
    """Keeps the order of the batches, whatever the dataset's options say."""
    common = {"input_dataset": dataset, "other_arguments": list(captures), "f": mapped}
    common.update(described(specs), num_parallel_calls=threads, preserve_cardinality=True)
    if hasattr(tf.raw_ops, "ParallelMapDatasetV2"):
        return tf.raw_ops.ParallelMapDatasetV2(deterministic="true", **common)
    return tf.raw_ops.ParallelMapDataset(sloppy=False, **common)


def scratch_iterator(specs: Specs) -> tf.Tensor:
    """An iterator to use within one run. Where the release allows, each run has its own."""
    if hasattr(tf.raw_ops, "AnonymousIteratorV3"):
        return tf.raw_ops.AnonymousIteratorV3(**described(specs))
    return tf.raw_ops.IteratorV2(shared_name="", container="", **described(specs))


def nested_batch(iterator: tf.Tensor, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> Any:
    """`new`, nested as the program's batch `old` is. It searches the heap, so it is for rare calls.

    A graph does not record the nesting. The program's Iterator does, or else its dict of features.
    """
    for found in gc.get_objects():
        if issubclass(type(found), tf.data.Iterator) and found._iterator_resource is iterator:
            return structure.from_compatible_tensor_list(found.element_spec, list(new))
    replaced = {id(before): after for before, after in zip(old, new)}
    holders = [
        holder
        for holder in gc.get_referrers(*old)
        if isinstance(holder, dict)
        and all(isinstance(value, (tf.Tensor, tf.SparseTensor)) for value in holder.values())
    ]
    if not holders:
        return tuple(new)
    features = max(holders, key=lambda holder: sum(id(v) in replaced for v in holder.values()))
    return {name: replaced.get(id(value), value) for name, value in features.items()}


def unoptimized(dataset: tf.Tensor, specs: Specs) -> tf.Tensor:
    """`dataset`, which an iterator then starts as it is. TensorFlow 1.15 always does."""
    if not hasattr(tf.raw_ops, "OptionsDataset"):
        return dataset
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    if hasattr(options, "autotune"):
        options.autotune.enabled = False
    else:
        options.experimental_optimization.autotune = False
    serialized = options._to_proto().SerializeToString()
    return tf.raw_ops.OptionsDataset(
        input_dataset=dataset, serialized_options=serialized, **described(specs)
    )


def start_in_function(dataset: tf.Tensor, iterator: tf.Tensor) -> tf.Operation:
    """`MakeIterator`, in a call that TensorFlow does not inline."""

    @function.Defun(tf.variant, tf.resource, noinline=True)
    def start_iterator(dataset: tf.Tensor, iterator: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)]):
            return tf.constant(True)

    return start_iterator(dataset, iterator).op

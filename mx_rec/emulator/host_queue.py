"""`enable_data_pre_proc`: an iterator's pipeline starts with its initializer, and runs far ahead."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from mx_rec.compat import tf
from mx_rec.compat.graph_defs import node_of
from mx_rec.emulator import nodes
from mx_rec.emulator.eligibility import ITERATORS

_MOST_BYTES = 2 * 2**30
_FEWEST, _MOST = 2, 128
_WITH_STRINGS, _WITH_UNKNOWN_SHAPES = 64, 3


def depth(dtypes: Sequence[int], shapes: Sequence[Any]) -> int:
    """How many elements the channel to the card holds."""
    size = 0
    for dtype, shape in zip(dtypes, shapes):
        count = tf.TensorShape(shape).num_elements()
        if dtype == nodes.STRING:
            return _WITH_STRINGS
        if count is None or dtype in nodes.NOT_NUMBERS:
            return _WITH_UNKNOWN_SHAPES
        size += count * tf.as_dtype(dtype).size
    return max(_FEWEST, min(_MOST, _MOST_BYTES // max(size, 1)))


def append_to_pipelines(graph_def: tf.GraphDef) -> None:
    """Changes each `MakeIterator` of a run."""
    by_name = {definition.name: definition for definition in graph_def.node}
    for initializer in [each for each in by_name.values() if each.op == "MakeIterator"]:
        iterator = by_name[node_of(initializer.input[1])]
        while iterator.op in ("Identity", *nodes.SWITCHES, *nodes.ENTERS):
            iterator = by_name[node_of(iterator.input[0])]
        if iterator.op in ITERATORS:
            _append(graph_def, initializer, iterator)


def _append(graph_def: tf.GraphDef, initializer: tf.NodeDef, iterator: tf.NodeDef) -> None:
    """A prefetch starts at its first read. So a blank element goes first, and is read at once."""
    dataset, handle, *after = initializer.input
    types, shapes = (iterator.attr[key].list for key in ("output_types", "output_shapes"))
    if nodes.RESOURCE in types.type:
        raise nodes.invalid(
            f"The elements of '{iterator.name}' hold a resource, which cannot be sent to the card. "
            "Take it out of the dataset, or set enable_data_pre_proc to False."
        )
    in_frame = [f"^{node_of(dataset)}"]

    def add(name: str, op: str, inputs: Sequence[str], **attributes: tf.AttrValue) -> str:
        name = f"{initializer.name}/HostQueue/{name}"
        graph_def.node.add(
            name=name, op=op, input=inputs, device=initializer.device, attr=attributes
        )
        return name

    def constant(name: str, dtype: int, value: object) -> str:
        if dtype == nodes.VARIANT:
            return add(name, "OptionalNone", in_frame)
        tensor = tf.make_tensor_proto(value, tf.as_dtype(dtype))
        attributes = {"dtype": tf.AttrValue(type=dtype), "value": tf.AttrValue(tensor=tensor)}
        return add(name, "Const", in_frame, **attributes)

    def blank_like(index: int, dtype: int) -> str:
        sizes = [max(dim.size, 0) for dim in shapes.shape[index].dim]
        zeros = np.full(sizes, b"", object) if dtype == nodes.STRING else np.zeros(sizes, np.int8)
        return constant(f"blank_{index}", dtype, zeros)

    dtypes, sizes = tf.AttrValue(list=types), tf.AttrValue(list=shapes)
    spec = {"output_types": dtypes, "output_shapes": sizes}
    blanks = [blank_like(index, dtype) for index, dtype in enumerate(types.type)]
    blank = add("blank", "TensorDataset", blanks, Toutput_types=dtypes, output_shapes=sizes)
    joined = add("joined", "ConcatenateDataset", [blank, dataset], **spec)
    size = constant("depth", tf.int64.as_datatype_enum, depth(types.type, shapes.shape))
    queue = add("queue", "PrefetchDataset", [joined, size], **spec)
    made = add("make", "MakeIterator", [queue, handle, *after])
    started = add("start", "IteratorGetNext", [handle, f"^{made}"], **spec)
    initializer.op, initializer.input[:] = "NoOp", [f"^{started}"]

"""Tells indices that are rows of a table's cache from keys, by where they come from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from mx_rec.compat import consumers, tf
from mx_rec.compat.walks import reach
from mx_rec.native.ops import LookupGradient
from mx_rec.v1.lookups import gradients

if TYPE_CHECKING:
    from mx_rec.v1.table import Table

_TAKE_FROM_FIRST_INPUT = ("Gather", "Reshape", "Slice", "StridedSlice", "Tile", "Pad")
_MEASURE = ("Shape", "Size", "Rank")


def are_named_by(table: Table, indices: tf.Tensor) -> bool:
    """Whether `indices` are computed from the table's cache rows, with no others joined to them."""

    def sources(op: tf.Operation) -> list[tf.Operation]:
        if any(gradients.is_rows_of(table, output) for output in op.outputs):
            return []
        return [tensor.op for tensor in _integers_in(op)]

    def leads_to_rows(start: tf.Tensor) -> bool:
        ops = reach([start.op], sources)
        return any(gradients.is_rows_of(table, output) for op in ops for output in op.outputs)

    joins = [op for op in reach([indices.op], sources) if op.type == "ConcatV2" and sources(op)]
    parts = [part for op in joins if leads_to_rows(op.outputs[0]) for part in op.inputs[:-1]]
    return all(leads_to_rows(part) for part in (indices, *parts) if part.shape.num_elements() != 0)


def _integers_in(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs whose values may be among those that `op` gives."""
    if op.type == "Placeholder":
        return consumers.captured_as(op.outputs[0])
    if op.type.startswith(_MEASURE):
        return []
    inputs = op.inputs[:1] if op.type.startswith(_TAKE_FROM_FIRST_INPUT) else op.inputs
    return [tensor for tensor in inputs if tensor.dtype.is_integer]


def by_rows(table: Table, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """`gradient`, with cache rows for its indices if they are the ids of a training lookup."""
    if gradients.has_distinct_rows(table, gradient):
        return gradient
    same = _same_keys(gradient.indices)
    for group in table.state.groups:
        for lookup in group.lookups if group.table is table and group.is_train else ():
            if same.intersection(_same_keys(lookup.keys)):
                group.close()
                with table.backend.device_scope():
                    inverse_indices = tf.reshape(lookup.inverse_indices, [-1])
                    values = tf.reshape(gradient.values, [-1, table.dim])
                return gradients.summed(table, [(group, [LookupGradient(inverse_indices, values)])])
    return gradient


def _same_keys(keys: tf.Tensor) -> set[tuple[tf.Operation, int]]:
    """`keys`, and the tensors before it that have the same values in the same order."""
    found = {(keys.op, keys.value_index)}
    while keys.op.type in ("Identity", "Reshape") or (
        keys.op.type == "Cast" and keys.dtype == tf.int64
    ):
        keys = keys.op.inputs[0]
        found.add((keys.op, keys.value_index))
    return found

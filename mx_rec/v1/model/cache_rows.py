"""Tells indices that are rows of a table's cache from keys, by where they come from."""

from __future__ import annotations

from typing import Sequence

from mx_rec.compat import graphs, tf
from mx_rec.compat.walks import reach
from mx_rec.native.ops import RowGradient
from mx_rec.v1.model.table import Table

_TAKE_FROM_FIRST_INPUT = ("Gather", "Reshape", "Slice", "StridedSlice", "Tile", "Pad")
_MEASURE = ("Shape", "Size", "Rank")


def distinct_slices(table: Table, gradient: RowGradient) -> tf.IndexedSlices:
    """A table's gradient, noted as naming no row twice."""
    rows = table.backend.swapper.as_indices(table.shard(), gradient.rows)
    table.distinct_rows.add((rows.op, rows.value_index))
    shape = [table.variable.shape.as_list()[0], table.dim]
    return tf.IndexedSlices(gradient.values, rows, tf.constant(shape))


def are_distinct(table: Table, gradient: tf.IndexedSlices) -> bool:
    """Whether it has the indices of a result of `distinct_slices`."""
    known, rows = table.distinct_rows, gradient.indices
    while (rows.op, rows.value_index) not in known and rows.op.type == "Identity":
        rows = rows.op.inputs[0]
    return rows.graph is table.graph and (rows.op, rows.value_index) in known


def _gives_rows(table: Table, op: tf.Operation) -> bool:
    outputs = range(len(op.outputs))
    return op in table.addresses or any((op, index) in table.distinct_rows for index in outputs)


def are_named_by(table: Table, indices: tf.Tensor) -> bool:
    """Whether `indices` are computed from the table's cache rows, with no others joined to them."""

    def sources(op: tf.Operation) -> list[tf.Operation]:
        if _gives_rows(table, op):
            return []
        return [tensor.op for tensor in _integers_in(op)]

    def leads_to_rows(start: tf.Tensor) -> bool:
        return any(_gives_rows(table, op) for op in reach([start.op], sources))

    joins = [op for op in reach([indices.op], sources) if op.type == "ConcatV2" and sources(op)]
    parts = [part for op in joins if leads_to_rows(op.outputs[0]) for part in op.inputs[:-1]]
    return all(leads_to_rows(part) for part in (indices, *parts) if part.shape.num_elements() != 0)


def _integers_in(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The inputs whose values may be among those that `op` gives."""
    if op.type == "Placeholder":
        return graphs.captured_by(op)
    if op.type.startswith(_MEASURE):
        return []
    inputs = op.inputs[:1] if op.type.startswith(_TAKE_FROM_FIRST_INPUT) else op.inputs
    return [tensor for tensor in inputs if tensor.dtype.is_integer]


def same_keys(keys: tf.Tensor) -> set[tuple[tf.Operation, int]]:
    """`keys`, and the tensors before it that have the same values in the same order."""
    found = {(keys.op, keys.value_index)}
    while keys.op.type in ("Identity", "Reshape") or (
        keys.op.type == "Cast" and keys.dtype == tf.int64
    ):
        keys = keys.op.inputs[0]
        found.add((keys.op, keys.value_index))
    return found

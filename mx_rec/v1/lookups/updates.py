"""What may write to a table's cache, and the guard around updates made of stock ops."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from mx_rec.compat import inspection, tf
from mx_rec.native import ops
from mx_rec.v1 import misuse
from mx_rec.v1.lookups import cache_rows, gradients

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


def distinct(table: Table, gradient: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """A gradient's rows and values, with each row once."""
    if not isinstance(gradient, tf.IndexedSlices):
        raise gradients.dense_gradient_error(table)
    values = gradient.values
    if values.dtype != tf.float32 or not values.shape.is_compatible_with([None, table.dim]):
        raise ValueError(
            f"The gradient for table '{table.table_name}' must be float32 [rows, {table.dim}], and "
            f"is {values.dtype.name} {values.shape}. Pair each gradient with its own variable."
        )
    gradient = cache_rows.by_rows(table, gradient)
    values = gradient.values
    values.set_shape([None, table.dim])
    table.applied_gradients.append(values)
    with table.backend.device_scope():
        values = inspection.labelled(values, inspection.GRADIENT_OF, table.table_name)
    if gradients.has_distinct_rows(table, gradient):
        return gradient.indices, values
    rows = tf.cast(gradient.indices, tf.int32)
    if not cache_rows.are_named_by(table, gradient.indices):
        rows = _refused(table, rows)
    return table.backend.merge_rows(rows, values, table.dim)


def _refused(table: Table, indices: tf.Tensor) -> tf.Tensor:
    message = (
        f"Table '{table.table_name}' got a gradient whose indices are not from tf.gradients of its "
        "variable, nor the ids of one of its lookups. They would be taken for cache rows, and move "
        "other keys. Keep the indices that tf.gradients(loss, table.variable) gives, and change "
        "only the values. These indices are {}."
    )
    with table.backend.host_scope():
        refusal = ops.fail(tf.strings.format(message, [indices]), is_bad_argument=True)
        with tf.control_dependencies([refusal]):
            return tf.identity(indices)


def outside_engine(
    table: Table, gradient: Any, update: Callable[[tf.IndexedSlices], Any]
) -> tf.Operation:
    """Builds `update` so that the rows keep their keys while it runs, or it does not run."""
    rows, values = distinct(table, gradient)
    before = _writers(table)
    with tf.get_default_graph().colocate_with(None, ignore_existing=True), by_backend([table]):
        lease, rows = table.backend.lease(table.cache(), rows)
    with misuse.updating(table):
        done = update(gradients.distinct_slices(table, rows, values))
    added = _writers(table) - before
    for op in added:
        if op.type.startswith(misuse.WRITES_ALL):
            raise ValueError(
                f"The optimizer of table '{table.table_name}' writes every cached row, with "
                f"'{op.name}' ({op.type}), so its result would depend on the cache. Scatter into "
                "grad.indices only. For Adam, use mx_rec.optimizers.lazy_adam."
            )
    table.known_writers |= added
    with tf.get_default_graph().colocate_with(None, ignore_existing=True):
        with tf.control_dependencies([done]), by_backend([table]):
            released = table.backend.release(table.cache(), lease, rows)
        table.state.note_update()
    return released


@contextlib.contextmanager
def by_backend(tables: Sequence[Table]) -> Iterator[None]:
    """For building a backend's ops, which may write to these caches as they like."""
    before = [_writers(table) for table in tables]
    with misuse.trusted(tables[0].graph):
        yield
    for table, writers in zip(tables, before):
        table.known_writers |= _writers(table) - writers


def check_writers(table: Table) -> None:
    for op in sorted(_writers(table) - table.known_writers, key=lambda op: op.name):
        if op.type == "Assign":
            continue  # Allocation, by the initializer or a restore. `misuse` stops any other.
        if op.type.startswith("Apply"):
            raise gradients.dense_gradient_error(table)
        raise ValueError(
            f"Table '{table.table_name}' is updated by '{op.name}' ({op.type}), from a plain "
            "optimizer whose state would not follow the rows in and out of the cache. Use one from "
            "mx_rec.optimizers, or wrap this one in mx_rec.optimizers.for_tables. If it is no "
            f"optimizer's: {misuse.HOW_TO_WRITE}"
        )


def _writers(table: Table) -> set[tf.Operation]:
    found = set()
    stack = [plane.op for plane in table.cache().planes]
    while stack:
        for tensor in stack.pop().outputs:
            for op in tensor.consumers():
                if op.type in ("RefSwitch", "RefEnter", "RefIdentity"):
                    stack.append(op)
                elif op.type.startswith(misuse.WRITES_ROWS + misuse.WRITES_ALL):
                    found.add(op)
    return found

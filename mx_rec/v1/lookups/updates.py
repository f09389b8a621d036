"""What may write to a table's cache, and the guard around updates made of stock ops."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Callable, ContextManager, Iterator, Sequence

from mx_rec.backends import packing
from mx_rec.backends.base import Algorithm, OptimizerSpec, UpdateRequest
from mx_rec.compat import inspection, tf
from mx_rec.compat.variables import StandIn, buffer_of
from mx_rec.compat.walks import reach
from mx_rec.distributed.gradient_kind import Kind
from mx_rec.native import ops
from mx_rec.native.library import shaped
from mx_rec.native.ops import RowGradient
from mx_rec.v1.lookups import gradients
from mx_rec.v1.model import cache_rows, graph_model, misuse
from mx_rec.v1.model.table import Table

# Builds an optimizer's own ops, from a gradient with each row once and the variable to apply it to.
StockUpdate = Callable[[tf.IndexedSlices, tf.Variable], Any]


def request(
    table: Table,
    gradient: Any,
    slots: Sequence[tf.Variable] | None = None,
    is_private: bool = False,
) -> UpdateRequest:
    """To apply `gradient` to the weights and these slots, or else to all.

    If it `is_private`, no program can feed it and only the backend's update will read it.
    """
    order = [id(field) for field in table.fields]
    written = table.fields if slots is None else [table.variable, *slots]
    indices = [order.index(id(field)) for field in written]
    rows, values = distinct(table, gradient, is_private)
    return UpdateRequest(table.shard(), table.batch_handle, rows, values, indices)


def distinct(table: Table, gradient: Any, is_private: bool = False) -> RowGradient:
    """A gradient with each row once."""
    if not isinstance(gradient, tf.IndexedSlices):
        raise gradients.dense_gradient_error(table)
    values = gradient.values
    if values.dtype != tf.float32 or not values.shape.is_compatible_with([None, table.dim]):
        raise ValueError(
            f"The gradient for table '{table.table_name}' must be float32 [rows, {table.dim}], and "
            f"is {values.dtype.name} {values.shape}. Pair each gradient with its own variable."
        )
    gradient = gradients.by_rows(table, gradient)
    values = gradient.values
    values.set_shape([None, table.dim])
    table.applied_gradients.append(values)
    rows, are_distinct = gradient.indices, cache_rows.are_distinct(table, gradient)
    # A relaxed mode's gradient may be queued, by Python.
    if is_private and are_distinct and table.sharding.gradient_kind(table.config) is not Kind.LOCAL:
        rows, values = table.backend.kernels.unsummed(RowGradient(rows, gradients.unhooked(values)))
    with table.backend.device_scope():
        values = inspection.labelled(values, inspection.GRADIENT_OF, table.table_name)
    if is_private:
        table.backend.kernels.keep_in_place(values)
    if are_distinct:
        return RowGradient(rows, values)
    rows = tf.cast(gradient.indices, tf.int32)
    if not cache_rows.are_named_by(table, gradient.indices):
        rows = _refused(table, rows)
    return table.backend.kernels.merge_rows(rows, values, table.dim)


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


def with_stock_ops(table: Table, gradient: Any, update: StockUpdate) -> tf.Operation:
    """Builds `update` so that the rows keep their keys while it runs, or it does not run."""
    model, wanted = graph_model.of(table.graph), request(table, gradient)
    with _uncolocated(), by_backend([table]):
        lease, rows = table.backend.swapper.lease(wanted)
    leased = replace(wanted, rows=rows)
    slices = cache_rows.distinct_slices(table, RowGradient(rows, wanted.gradients))
    before = _writers(table.fields)
    if table.is_packed:
        done, change = _on_stand_ins(table, slices, update)
    else:
        done, change = _guarded(table, table.fields, slices, update), None
    table.known_writers |= _writers(table.fields) - before
    with _uncolocated():
        if change is not None:
            with tf.control_dependencies([done]), by_backend([table]):
                done = _subtract(table, replace(leased, gradients=change))
        with tf.control_dependencies([done]), by_backend([table]):
            released = table.backend.swapper.release(leased, lease)
        model.after_update()
    return released


def _uncolocated() -> ContextManager[object]:
    return tf.get_default_graph().colocate_with(None, ignore_existing=True)


def _guarded(
    table: Table, fields: Sequence[tf.Variable], gradient: tf.IndexedSlices, update: StockUpdate
) -> Any:
    """What `update` gives for these weights and slots."""
    before = _writers(fields)
    with graph_model.of(table.graph).guard.updating(table):
        done = update(gradient, fields[0])
    for op in _writers(fields) - before:
        if op.type.startswith(misuse.WRITES_ALL):
            raise ValueError(
                f"The optimizer of table '{table.table_name}' writes every cached row, with "
                f"'{op.name}' ({op.type}), so its result would depend on the cache. Scatter into "
                "grad.indices only. For Adam, use mx_rec.optimizers.lazy_adam."
            )
    return done


def _on_stand_ins(
    table: Table, gradient: tf.IndexedSlices, update: StockUpdate
) -> tuple[tf.Operation, tf.Tensor]:
    """Stock ops cannot compute on 16-bit rows, so they get float32 copies of the step's records.

    Gives the op that copies the slots back, and what is yet to be subtracted from the weights.
    """
    guard, rows = graph_model.of(table.graph).guard, gradient.indices
    with _uncolocated(), table.backend.device_scope(), by_backend([table]):
        words, *slots = (tf.gather(buffer_of(field), rows) for field in table.fields)
        old = widened(table, words)
        # With no input they could land in an earlier cluster of a card, which no ref can leave.
        with tf.control_dependencies([old, *slots, gradient.values]):
            stand_ins = StandIn.for_each(table.fields, [old, *slots])
        places = RowGradient(tf.range(tf.size(rows)), gradient.values)
    table.stand_ins += stand_ins
    with guard.standing_in(table, stand_ins):
        done = _guarded(table, stand_ins, cache_rows.distinct_slices(table, places), update)
    with _uncolocated(), table.backend.device_scope(), by_backend([table]):
        with tf.control_dependencies([done]):
            new, *slots = (stand_in.take() for stand_in in stand_ins)
        written = [tf.scatter_update(f, rows, slot) for f, slot in zip(table.fields[1:], slots)]
        return tf.group(new, written), old - new


def widened(table: Table, words: tf.Tensor) -> tf.Tensor:
    """float32 [..., dim], from rows of the table's variable."""
    field = table.config.layout.fields[0]
    rows = packing.widen(tf.reshape(words, [-1, field.words]), field)
    rows = tf.reshape(rows, tf.concat([tf.shape(words)[:-1], [table.dim]], 0))
    return shaped(rows, words.shape[:-1].concatenate([table.dim]))


def subtract(table: Table, gradient: Any) -> tf.Operation:
    """As `scatter_sub`, but by the backend, which can round."""
    wanted = request(table, gradient, [])
    with _uncolocated(), by_backend([table]):
        done = _subtract(table, wanted)
        graph_model.of(table.graph).after_update()
    return done


def _subtract(table: Table, wanted: UpdateRequest) -> tf.Operation:
    with table.backend.host_scope():
        descent = OptimizerSpec(Algorithm.SGD, [tf.constant(1.0), tf.constant(0.0)])
    return table.sharding.update(descent, [replace(wanted, field_indices=[0])])


@contextlib.contextmanager
def by_backend(tables: Sequence[Table]) -> Iterator[None]:
    """For building a backend's ops, which may write to these caches as they like."""
    before = [_writers(table.fields) for table in tables]
    with graph_model.of(tables[0].graph).guard.trusted():
        yield
    for table, writers in zip(tables, before):
        table.known_writers |= _writers(table.fields) - writers


def check_writers(table: Table) -> None:
    for op in sorted(_writers(table.fields) - table.known_writers, key=lambda op: op.name):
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


def _writers(variables: Sequence[tf.Variable]) -> set[tf.Operation]:
    fields = {field.op for field in variables}

    def users(op: tf.Operation) -> list[tf.Operation]:
        is_field = op in fields or op.type in ("RefSwitch", "RefEnter", "RefIdentity")
        return [user for tensor in op.outputs for user in tensor.consumers()] if is_field else []

    writes = misuse.WRITES_ROWS + misuse.WRITES_ALL
    return {op for op in reach(fields, users) if op.type.startswith(writes)}

"""The ops that fill a table from a checkpoint, under a Saver or in its initializer."""

from __future__ import annotations

from typing import Sequence

from mx_rec.compat import graphs, savers, tf
from mx_rec.config import settings
from mx_rec.embedding import checkpoint
from mx_rec.embedding.checkpoint import Source
from mx_rec.native import checkpoint_ops
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.deferred import bind
from mx_rec.v1.model.table import Table


def restore(table: Table, prefix: tf.Tensor) -> tf.Operation:
    """A table's part of a Saver's restore. If any table cannot be read, none of them changes."""
    model, state = graph_model.of(table.graph), table.checkpoint
    saver = model.savers[prefix.op]
    entries = {checkpoint_ops.entry_name(name).encode() for name in model.tables}
    source = None if table.is_save else _constant_source(table)
    with table.on_host():
        if saver.all_staged is None:
            saver.all_staged = tf.no_op(name="all_staged")
            saver.all_read = tf.group(saver.all_staged, name="all_read")
            has_version = settings.current().restore_model_version is not None
            saver.prefix_to_restore = (
                checkpoint_ops.prefix_to_restore(prefix) if has_version else prefix
            )
        fallback = state.fallback
        if state.falls_back_in_place:
            fallback = fallback._replace(prefix=saver.prefix_to_restore)
        source = source or checkpoint.own_source(
            table.table_name, saver.prefix_to_restore, fallback, state.is_required
        )
        staged = checkpoint.stage(table.shard(), source)
        graphs.add_control_input(saver.all_staged, staged.op)
        for read in savers.reads_of(prefix):
            if saver.all_staged not in read.control_inputs and not _reads_only(read, entries):
                graphs.add_control_input(read, saver.all_staged)
                graphs.add_control_input(saver.all_read, read)
                if saver.prefix_to_restore is not prefix:
                    graphs.replace_input(read, 0, saver.prefix_to_restore)
        return _install(table, source, staged, [saver.all_read])


def _reads_only(read: tf.Operation, entries: set[bytes]) -> bool:
    names = tf.get_static_value(read.inputs[1])
    return names is not None and entries.issuperset(names)


def start_from(table: Table, prefix: str, manifest: bytes, with_slots: bool) -> None:
    """Makes the initializer load a saved table."""
    _start_from(table, _constant_source(table, prefix, manifest, with_slots))


def start_from_read(table: Table, read: tf.Operation) -> None:
    """From the table that a RestoreV2 op names, which would read it as if it were a dense variable."""
    prefix, names, _ = read.inputs
    with table.on_host():
        source = checkpoint.entry_source(prefix, names, checkpoint_ops.Contents.ROWS_AND_HISTORY)
    _start_from(table, source)


def if_missing(
    table: Table, prefix: str = "", manifest: bytes | None = None, with_slots: bool = False
) -> None:
    """Makes a restore from a checkpoint that lacks the table load this one, or else nothing."""
    source, state = _constant_source(table, prefix, manifest, with_slots), table.checkpoint
    graph_model.of(table.graph).rewire(table, "warm-start")
    with table.on_host():
        bind(state.is_required, tf.constant(False))
    for deferred, tensor in zip(state.fallback, source):
        bind(deferred, tensor)
    state.falls_back_in_place = False


def or_from_variable(table: Table, manifest: bytes) -> None:
    """Makes a restore from a checkpoint that lacks the table load the variable that it replaces."""
    if_missing(table, "", manifest, with_slots=True)
    table.checkpoint.falls_back_in_place = True


def _constant_source(
    table: Table, prefix: str = "", manifest: bytes | None = None, with_slots: bool = False
) -> Source:
    with table.on_host():
        return checkpoint.constant_source(table.config, prefix, manifest, with_slots)


def _start_from(table: Table, source: Source) -> None:
    state = table.checkpoint
    if state.is_warm_started:
        raise ValueError(f"Table '{table.table_name}' has two warm starts. Name it in only one.")
    graph_model.of(table.graph).rewire(table, "warm-start")
    with table.on_host():
        loaded = _install(table, source, checkpoint.stage(table.shard(), source), [state.emptied])
    graphs.add_control_input(table.variable.initializer, loaded)
    state.is_warm_started = True


def _install(
    table: Table, source: Source, staged: tf.Tensor, after: Sequence[tf.Operation]
) -> tf.Operation:
    """A restore fills the host's tiers, and leaves the cache allocated and empty."""
    state = table.checkpoint
    with tf.control_dependencies(after):
        installed = checkpoint_ops.install(staged)
    with tf.control_dependencies([installed]):
        parts = [_allocation(table, index) for index in range(len(table.fields))]
        parts.append(state.proxy.assign(0, read_value=False))
    with table.backend.joining_scope(), tf.control_dependencies(parts):
        allocated = tf.no_op(name="allocated")
    state.allocations.append((allocated, [installed]))
    counted = state.counters.restore_after(installed, source)
    with table.backend.joining_scope():
        return tf.group(allocated, counted, state.opened, name="restored")


def blank(table: Table, index: int) -> tf.Tensor:
    """The starting value of one field of the cache."""
    config = table.config
    return table.backend.swapper.allocate(config, config.layout.widths[index])


def allocate_with_table(table: Table, index: int) -> None:
    """Has the table's initializer, and each restore that is built already, allocate a new field."""
    state, assign = table.checkpoint, _keeping_its_input(table.fields[index].initializer)
    graphs.add_control_input(assign, state.reset)
    graphs.add_control_input(state.emptied, assign)
    for allocated, after in state.allocations:
        with tf.control_dependencies(after):
            graphs.add_control_input(allocated, _allocation(table, index))


def _allocation(table: Table, index: int) -> tf.Operation:
    with table.backend.device_scope(), graph_model.of(table.graph).guard.trusted():
        return _keeping_its_input(tf.assign(table.fields[index], blank(table, index)).op)


def _keeping_its_input(assign: tf.Operation) -> tf.Operation:
    # Otherwise Assign may copy the blank field, and so touch every page of it.
    graphs.set_flag(assign, "_grappler_relax_allocator_constraints")
    return assign

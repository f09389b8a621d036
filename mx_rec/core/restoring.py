"""The ops that fill a table from a checkpoint."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Sequence

from mx_rec.compat import graphs, savers, tf
from mx_rec.native import checkpoint_ops, engine, ops
from mx_rec.native.checkpoint_ops import Contents

if TYPE_CHECKING:
    from mx_rec.core.table import Table


class Source(NamedTuple):
    """A saved table, and what to take from it."""

    prefix: tf.Tensor
    manifest: tf.Tensor
    contents: tf.Tensor


def constant_source(table: Table, prefix: str, manifest: bytes, with_slots: bool) -> Source:
    contents = Contents.ALL_BUT_SEED if with_slots else Contents.ROWS_AND_HISTORY
    with table.building(), table.backend.host_scope():
        return Source(
            tf.constant(os.fsencode(prefix and os.path.abspath(prefix))),
            tf.io.decode_raw(tf.constant(manifest), tf.uint8),
            tf.constant(int(contents)),
        )


def empty_source(table: Table) -> Source:
    manifest = engine.unsaved_manifest(table.table_name, table.dim)
    return constant_source(table, "", manifest.encode(), False)


def source_of_read(table: Table, read: tf.Operation) -> Source:
    """The table that a RestoreV2 op names, which would read it as if it were a dense variable."""
    prefix, names, _ = read.inputs
    with table.building(), table.backend.host_scope():
        return Source(prefix, _entry(prefix, names), tf.constant(int(Contents.ROWS_AND_HISTORY)))


def _entry(prefix: tf.Tensor, names: tf.Tensor | list[str]) -> tf.Tensor:
    return tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""], dtypes=[tf.uint8]
    )[0]


class Fallback:
    """Anchors for what a restore loads if its checkpoint lacks the table. Unbound, it fails."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.is_unbound = tf.identity(True, name="must_be_saved")
        self.source = Source(
            tf.identity(""),
            tf.placeholder_with_default(ops.empty(tf.uint8), [None]),
            tf.identity(0),
        )

    def bind(self, source: Source) -> None:
        self._table.state.check_editable(f"warm-start table '{self._table.table_name}'")
        with self._table.building(), self._table.backend.host_scope():
            values = [tf.constant(False), *source]
        for anchor, value in zip([self.is_unbound, *self.source], values):
            graphs.replace_input(anchor.op, 0, value)


def _saved_or_fallback(table: Table, prefix: tf.Tensor) -> Source:
    fallback = table.variable.fallback
    is_saved = checkpoint_ops.has_saved(prefix, table.table_name, fallback.is_unbound)

    def switch(tensor: tf.Tensor) -> Sequence[tf.Tensor]:
        return tf.raw_ops.Switch(data=tensor, pred=is_saved)

    _, own_prefix = switch(prefix)
    _, everything = switch(tf.constant(int(Contents.EVERYTHING)))
    manifest = _entry(own_prefix, [checkpoint_ops.entry_name(table.table_name)])
    return Source(
        *(
            tf.raw_ops.Merge(inputs=[own, switch(other)[0]])[0]
            for own, other in zip((own_prefix, manifest, everything), fallback.source)
        )
    )


@dataclass
class _Barriers:
    """Of each Saver: all its tables are staged, and then all its dense tensors are read."""

    by_prefix: dict[tf.Operation, tuple[tf.Operation, tf.Operation]] = field(default_factory=dict)


def restore(table: Table, prefix: tf.Tensor) -> tf.Operation:
    """A table's part of a Saver's restore. If any table cannot be read, none of them changes."""
    source = None if table.traits.is_save else empty_source(table)
    barriers = table.state.attached(_Barriers).by_prefix
    with table.building(), table.backend.host_scope():
        if source is None:
            source = _saved_or_fallback(table, prefix)
        staged = checkpoint_ops.stage_restore(table.handle, *source)
        if prefix.op not in barriers:
            all_staged = tf.no_op(name="all_staged")
            barriers[prefix.op] = all_staged, tf.group(all_staged, name="all_read")
        all_staged, all_read = barriers[prefix.op]
        graphs.add_control_input(all_staged, staged.op)
        for read in savers.reads_of(prefix):
            if all_staged not in read.control_inputs and not _reads_only_tables(table, read):
                graphs.add_control_input(read, all_staged)
                graphs.add_control_input(all_read, read)
        return _install(table, source, staged, [all_read])


def _reads_only_tables(table: Table, read: tf.Operation) -> bool:
    entries = {checkpoint_ops.entry_name(name).encode() for name in table.state.tables}
    names = tf.get_static_value(read.inputs[1])
    return names is not None and entries.issuperset(names)


def load(table: Table, source: Source, after: Sequence[tf.Operation] = ()) -> tf.Operation:
    """Puts `source` in place of the table's contents."""
    with table.building(), table.backend.host_scope():
        return _install(table, source, checkpoint_ops.stage_restore(table.handle, *source), after)


def _install(
    table: Table, source: Source, staged: tf.Tensor, after: Sequence[tf.Operation]
) -> tf.Operation:
    with tf.control_dependencies(after):
        installed = checkpoint_ops.install(staged)
    variable = table.variable
    parts = [
        variable.allocate_after([installed]),
        variable.counters.restore_after(installed, source),
    ]
    return tf.group(*parts, name="restored")

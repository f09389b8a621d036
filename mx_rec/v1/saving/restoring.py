"""The ops that fill a table from a checkpoint."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

from mx_rec.compat import graphs, savers, tf
from mx_rec.config import settings
from mx_rec.native import checkpoint_ops, engine, ops
from mx_rec.native.checkpoint_ops import Contents

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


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
        self._table.rewire("warm-start")
        with self._table.building(), self._table.backend.host_scope():
            values = [tf.constant(False), *source]
        for anchor, value in zip([self.is_unbound, *self.source], values):
            graphs.replace_input(anchor.op, 0, value)


def _saved_or_fallback(table: Table, prefix: tf.Tensor) -> Source:
    name, fallback = table.table_name, table.variable.fallback
    everything = tf.constant(int(Contents.EVERYTHING))
    entry = checkpoint_ops.rec_sdk_entry(prefix, name)
    is_rec_sdk = tf.size(entry) > 0
    other = _either(
        is_rec_sdk, lambda taken: Source(taken, entry, everything), prefix, fallback.source
    )
    is_saved = checkpoint_ops.has_saved(prefix, name, fallback.is_unbound & ~is_rec_sdk)

    def own(taken: tf.Tensor) -> Source:
        return Source(taken, _entry(taken, [checkpoint_ops.entry_name(name)]), everything)

    return _either(is_saved, own, prefix, other)


def _either(
    condition: tf.Tensor, build: Callable[[tf.Tensor], Source], prefix: tf.Tensor, other: Source
) -> Source:
    """`build(prefix)`, whose ops run only if `condition` holds, or else `other`."""

    def switch(tensor: tf.Tensor) -> Sequence[tf.Tensor]:
        return tf.raw_ops.Switch(data=tensor, pred=condition)

    return Source(
        *(
            tf.raw_ops.Merge(inputs=[switch(one)[1], switch(another)[0]])[0]
            for one, another in zip(build(switch(prefix)[1]), other)
        )
    )


class _Restore:
    """One Saver's. All its tables are staged, and then all its dense tensors are read."""

    def __init__(self, given: tf.Tensor) -> None:
        self.all_staged = tf.no_op(name="all_staged")
        self.all_read = tf.group(self.all_staged, name="all_read")
        has_version = settings.current().restore_model_version is not None
        self.prefix = checkpoint_ops.prefix_to_restore(given) if has_version else given


@dataclass
class _Restores:
    by_prefix: dict[tf.Operation, _Restore] = field(default_factory=dict)


def restore(table: Table, prefix: tf.Tensor) -> tf.Operation:
    """A table's part of a Saver's restore. If any table cannot be read, none of them changes."""
    source = None if table.config.is_save else empty_source(table)
    restores = table.state.attached(_Restores).by_prefix
    with table.building(), table.backend.host_scope():
        if prefix.op not in restores:
            restores[prefix.op] = _Restore(prefix)
        whole = restores[prefix.op]
        if source is None:
            source = _saved_or_fallback(table, whole.prefix)
        staged = _stage(table, source)
        graphs.add_control_input(whole.all_staged, staged.op)
        for read in savers.reads_of(prefix):
            if whole.all_staged not in read.control_inputs and not _reads_only_tables(table, read):
                graphs.add_control_input(read, whole.all_staged)
                graphs.add_control_input(whole.all_read, read)
                if whole.prefix is not prefix:
                    graphs.replace_input(read, 0, whole.prefix)
        return _install(table, source, staged, [whole.all_read])


def _stage(table: Table, source: Source) -> tf.Tensor:
    prefix, manifest, contents = source
    typed = checkpoint_ops.with_key_type(manifest, prefix, table.table_name, table.key_dtype)
    return checkpoint_ops.stage_restore(table.handle, prefix, typed, contents)


def _reads_only_tables(table: Table, read: tf.Operation) -> bool:
    entries = {checkpoint_ops.entry_name(name).encode() for name in table.state.tables}
    names = tf.get_static_value(read.inputs[1])
    return names is not None and entries.issuperset(names)


def load(table: Table, source: Source, after: Sequence[tf.Operation] = ()) -> tf.Operation:
    """Puts `source` in place of the table's contents."""
    table.rewire("warm-start")
    with table.building(), table.backend.host_scope():
        return _install(table, source, _stage(table, source), after)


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

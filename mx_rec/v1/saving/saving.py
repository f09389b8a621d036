"""The ops through which a user's Saver writes the tables."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Sequence

from mx_rec.compat import graphs, savers, tf
from mx_rec.native import checkpoint_ops, engine
from mx_rec.native.library import as_bytes

if TYPE_CHECKING:
    from mx_rec.v1.graph_model import GraphModel
    from mx_rec.v1.table import Table


class Writer:
    """How one process saves. A route over several ranks puts its own in `of(state).writer`.

    Both methods build ops on the host, once for each Saver. A Saver's tables are written one after
    another, in the order of their names.
    """

    def shards(self, table: Table, prefix: tf.Tensor) -> tf.Tensor:
        """Has every rank write its shard, and gives their descriptions, joined."""
        return checkpoint_ops.write_shard(table.handle, prefix)

    def finish(self, prefix: tf.Tensor, manifests: Sequence[tf.Tensor]) -> tf.Operation:
        """Runs once the checkpoint is whole."""
        return checkpoint_ops.finish_save(prefix, manifests)


@dataclass
class _Save:
    """One Saver's."""

    manifests: dict[str, tf.Tensor] = field(default_factory=dict)
    is_finished: bool = False


class Saves:
    def __init__(self) -> None:
        self.writer = Writer()
        self._by_prefix: dict[tf.Operation, _Save] = {}

    def specs(self, table: Table) -> list[savers.SaveSpec]:
        """What the Saver being built writes for a table, and later, what it reads.

        It reads nothing, because an entry that is missing would fail its read of all the others.
        The table reads its own. But a read of nothing is refused too, so where tables are alone
        they keep their specs, and nothing uses that read.
        """
        prefix = savers.prefix_being_built()
        save = None if prefix is None else self._by_prefix.get(prefix.op)
        if save is not None and table.table_name in save.manifests:
            names = savers.names_saved_with(save.manifests[table.table_name]) or []
            if set(names) - set(map(checkpoint_ops.entry_name, save.manifests)):
                return []
        name = checkpoint_ops.entry_name(table.table_name)
        return [
            savers.SaveSpec(lambda: self._manifest(table), "", name, tf.uint8, table.handle.device)
        ]

    def _manifest(self, table: Table) -> tf.Tensor:
        """The table's entry for the Saver being built. Computing it writes the table's files."""
        prefix = savers.prefix_being_built()
        if prefix is None:
            raise RuntimeError(
                f"Table '{table.table_name}' can be saved only by a tf.compat.v1.train.Saver."
            )
        manifests = self._by_prefix.setdefault(prefix.op, _Save()).manifests
        if table.table_name not in manifests:
            before = [table.variable.synced, *list(manifests.values())[-1:]]
            with table.building(), table.backend.host_scope():
                manifests[table.table_name] = self._write(table, prefix, before)
        return manifests[table.table_name]

    def _write(self, table: Table, prefix: tf.Tensor, before: list[tf.Operation]) -> tf.Tensor:
        with tf.control_dependencies(before):
            if not table.config.is_save:
                return as_bytes(engine.unsaved_manifest(table.table_name, table.dim))
            shards = self.writer.shards(table, prefix)
            manifest = checkpoint_ops.commit_shards(prefix, shards, table.variable.counters.text)
            name, dtype = table.table_name, table.key_dtype
            return checkpoint_ops.with_key_type(manifest, prefix, name, dtype)

    def finish(self, table: Table, prefix: tf.Tensor) -> None:
        """Adds a last step to a Saver whose save ops are all built."""
        save, last = self._by_prefix.get(prefix.op), savers.last_save_op(prefix)
        if save is None or save.is_finished or last is None:
            return
        save.is_finished = True
        with table.building(), table.backend.host_scope():
            with tf.control_dependencies(last.control_inputs):
                finished = self.writer.finish(prefix, list(save.manifests.values()))
        graphs.add_control_input(last, finished)


def of(state: GraphModel) -> Saves:
    return state.attached(Saves)

"""The ops through which a Saver writes the tables, one after another in the order of their names."""

from __future__ import annotations

from mx_rec.compat import graphs, savers, tf
from mx_rec.embedding import checkpoint
from mx_rec.native import checkpoint_ops
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.table import Table


def specs(table: Table) -> list[savers.SaveSpec]:
    """What the Saver being built writes for a table, and later, what it reads.

    It reads nothing, because an entry that is missing would fail its read of all the others.
    The table reads its own. But a read of nothing is refused too, so where tables are alone
    they keep their specs, and nothing uses that read.
    """
    prefix = savers.prefix_being_built()
    manifests = {} if prefix is None else graph_model.of(table.graph).savers[prefix.op].manifests
    if table.table_name in manifests:
        names = savers.names_saved_with(manifests[table.table_name]) or []
        if set(names) - set(map(checkpoint_ops.entry_name, manifests)):
            return []
    name = checkpoint_ops.entry_name(table.table_name)
    return [savers.SaveSpec(lambda: _manifest(table), "", name, tf.uint8, table.handle.device)]


def _manifest(table: Table) -> tf.Tensor:
    prefix, model = savers.prefix_being_built(), graph_model.of(table.graph)
    if prefix is None:
        raise RuntimeError(
            f"Table '{table.table_name}' can be saved only by a tf.compat.v1.train.Saver."
        )

    def shards() -> tf.Tensor:
        if any(group.is_train for group in model.groups):
            return table.sharding.write_shards(table.shard(), prefix)
        return checkpoint_ops.write_shard(table.handle, prefix)  # It is whole, and needs no peer.

    manifests, state = model.savers[prefix.op].manifests, table.checkpoint
    if table.table_name not in manifests:
        with table.on_host(), tf.control_dependencies([state.synced, *[*manifests.values()][-1:]]):
            written = checkpoint.write(table.config, prefix, shards, state.counters.text)
        manifests[table.table_name] = written
    return manifests[table.table_name]


def finish(table: Table, prefix: tf.Tensor) -> None:
    """Adds a last step to a Saver whose save ops are all built."""
    saver, last = graph_model.of(table.graph).savers[prefix.op], savers.last_save_op(prefix)
    manifests = list(saver.manifests.values())
    if not manifests or saver.is_finished or last is None:
        return
    saver.is_finished = True
    saves = savers.save_ops_before(last, prefix)  # If it is sharded, one for each device.
    if tf.VERSION.startswith("1."):  # Files that are opened at once mix on S3: see `files.staging`.
        for op, previous in zip(saves, [manifests[-1].op, *saves]):
            graphs.add_control_input(op, previous)
    else:  # The first table makes the directory, and on several ranks takes the lock on saving.
        for op in saves:
            graphs.add_control_input(op, manifests[0].op)
    with table.on_host(), tf.control_dependencies(last.control_inputs):
        finished = checkpoint_ops.finish_save(prefix, manifests)
    graphs.add_control_input(last, finished)

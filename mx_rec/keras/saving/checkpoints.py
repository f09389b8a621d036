"""Tables in `tf.train.Checkpoint` and in a SavedModel's variables. Importing it tells TensorFlow."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from typing import Mapping

from mx_rec.backends.base import TableShard
from mx_rec.compat import tf, trackables
from mx_rec.embedding import checkpoint, exports
from mx_rec.keras.saving.handle import HandleVariable
from mx_rec.log import logger
from mx_rec.native import checkpoint_ops, engine, ops
from mx_rec.native.checkpoint_ops import Contents


def _save(tables: Mapping[str, HandleVariable], prefix: tf.Tensor) -> list[tf.Tensor]:
    """Writes new files beside any that the prefix has. They count once TensorFlow has merged."""
    if not trackables.is_exporting():
        trackables.after_this_save(_tidy)
        if not tf.executing_eagerly():  # Nothing can follow this save, so it tidies after the last.
            tf.numpy_function(lambda path: _tidy(os.fsdecode(path)), [prefix], [])
    uses = collections.Counter(table.config.name for table in tables.values())
    entries = {}
    for path, table in sorted(tables.items()):
        config, shards = table.config, functools.partial(_write_shards, table, prefix)
        manifest = checkpoint.write(config, prefix, shards, ops.empty(tf.uint8))
        entries[exports.entry_name(path)] = manifest
        if uses[config.name] == 1:  # Where a graph-mode model looks for it.
            entries[checkpoint_ops.entry_name(config.name)] = manifest
    part = tf.strings.join([prefix, "_temp/tables"])
    saved = tf.raw_ops.SaveV2(
        prefix=part,
        tensor_names=list(entries),
        shape_and_slices=[""] * len(entries),
        tensors=list(entries.values()),
    )
    with tf.control_dependencies([saved]):
        return [tf.identity(part)]


def _write_shards(table: HandleVariable, prefix: tf.Tensor) -> tf.Tensor:
    if table.sharding is None or trackables.is_exporting():
        table.check_exportable()
        return checkpoint_ops.write_shard(table.value(), prefix)
    shard = table.shard()
    checked = tf.numpy_function(_check_may_save, [shard.handle], tf.bool)
    with tf.control_dependencies([checked]):
        return table.sharding.write_shards(shard, tf.identity(prefix))


def _check_may_save(handle: int) -> bool:
    """A silent-fault guard may suspect the table."""
    engine.check_may_save(int(handle))
    return True


def _tidy(prefix: str) -> None:
    """Removes the files that no checkpoint lists. It goes by the disk, so any time is safe."""
    try:
        with contextlib.suppress(tf.errors.NotFoundError):
            engine.finish_save(os.fsencode(prefix), list(checkpoint.manifests(prefix).values()))
    except (engine.EngineError, tf.errors.OpError) as error:
        logger.warning("Older files of the tables are left at '%s'. %s", prefix, error)


def _restore(tables: Mapping[str, HandleVariable], prefix: tf.Tensor) -> None:
    """Every table is read before any changes."""
    staged = []
    for path, table in sorted(tables.items()):
        shard = table.shard() if not trackables.is_exporting() else _opened_by_session(table)
        source = checkpoint.entry_source(prefix, [exports.entry_name(path)], Contents.EVERYTHING)
        staged.append(checkpoint.stage(shard, source))
    for one in staged:
        checkpoint_ops.install(one)


def _opened_by_session(table: HandleVariable) -> TableShard:
    """A server has no Python object to own the table, and so its session does."""
    number = ops.table(table.exported.options_of_a_copy())
    table.assign(number)
    return TableShard(table.config, number, ())


trackables.register(HandleVariable, exports.KIND, _save, _restore)

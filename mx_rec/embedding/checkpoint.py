"""A table's entry in a TensorFlow checkpoint: the ops that write it, and those that read it."""

from __future__ import annotations

import os
from typing import Callable, NamedTuple, Sequence

from mx_rec import files
from mx_rec.backends.base import TableShard
from mx_rec.compat import tf
from mx_rec.config.table import TableConfig
from mx_rec.native import checkpoint_ops, engine
from mx_rec.native.checkpoint_ops import Contents
from mx_rec.native.library import as_bytes

_MANIFEST_START = b"format=mx_rec.table\n"


def manifests(prefix: str) -> dict[str, bytes]:
    """Those of the checkpoint's entries that are tables' manifests, in the order of their names."""
    reader = tf.train.NewCheckpointReader(prefix)
    entries = (
        (name, reader.get_tensor(name).tobytes())
        for name, dtype in sorted(reader.get_variable_to_dtype_map().items())
        if name.endswith(checkpoint_ops.entry_name("")) and dtype == tf.uint8
    )
    return {name: entry for name, entry in entries if entry.startswith(_MANIFEST_START)}


def write(
    config: TableConfig, prefix: tf.Tensor, shards: Callable[[], tf.Tensor], counters: tf.Tensor
) -> tf.Tensor:
    """The table's entry. Computing it writes the table's files, through the ops of `shards()`."""
    if not config.is_save:
        return as_bytes(engine.unsaved_manifest(config.name, config.dim))
    manifest = checkpoint_ops.commit_shards(prefix, shards(), counters)
    return checkpoint_ops.with_key_type(manifest, prefix, config.name, config.key_dtype)


class Source(NamedTuple):
    """A saved table, and what to take from it."""

    prefix: tf.Tensor
    manifest: tf.Tensor
    contents: tf.Tensor


def constant_source(
    config: TableConfig, prefix: str = "", manifest: bytes | None = None, with_slots: bool = False
) -> Source:
    """With no manifest, an empty table."""
    manifest = manifest or engine.unsaved_manifest(config.name, config.dim).encode()
    return Source(
        tf.constant(os.fsencode(prefix and files.absolute(prefix))),
        tf.io.decode_raw(tf.constant(manifest), tf.uint8),
        tf.constant(int(Contents.ALL_BUT_SEED if with_slots else Contents.ROWS_AND_HISTORY)),
    )


def entry_source(prefix: tf.Tensor, names: tf.Tensor | list[str], contents: Contents) -> Source:
    """The table that is the one entry in `names`."""
    (manifest,) = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""], dtypes=[tf.uint8]
    )
    return Source(prefix, manifest, tf.constant(int(contents)))


def own_source(name: str, prefix: tf.Tensor, fallback: Source, is_required: tf.Tensor) -> Source:
    """The checkpoint's table of this name, in our files or Rec SDK's, or else `fallback`."""
    entry = checkpoint_ops.rec_sdk_entry(prefix, name)
    is_rec_sdk, everything = tf.size(entry) > 0, tf.constant(int(Contents.EVERYTHING))
    other = _either(is_rec_sdk, lambda taken: Source(taken, entry, everything), prefix, fallback)
    is_saved = checkpoint_ops.has_saved(prefix, name, is_required & ~is_rec_sdk)
    names = [checkpoint_ops.entry_name(name)]
    return _either(
        is_saved, lambda taken: entry_source(taken, names, Contents.EVERYTHING), prefix, other
    )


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


def stage(shard: TableShard, source: Source) -> tf.Tensor:
    """Reads the files, and leaves the table alone. `checkpoint_ops.install` takes the result."""
    config, (prefix, manifest, contents) = shard.config, source
    typed = checkpoint_ops.with_key_type(manifest, prefix, config.name, config.key_dtype)
    return checkpoint_ops.stage_restore(shard.handle, prefix, typed, contents)

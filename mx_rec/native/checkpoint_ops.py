"""Typed functions for the ops that save and restore. See ops/engine/checkpoint/{save,restore}.h.

A prefix is a string scalar. Shards, manifests and counters are text, as uint8 vectors.
`contents` is an int32 scalar, one of `Contents`.
"""

from __future__ import annotations

import enum
from typing import Sequence

from mx_rec.compat import tf
from mx_rec.native.library import as_bytes, library, shaped


class Contents(enum.IntEnum):
    """What a table takes from a checkpoint. Graphs store the numbers."""

    EVERYTHING = 0
    ALL_BUT_SEED = 1
    ROWS_AND_HISTORY = 2


def entry_name(table: str) -> str:
    """The name of a table's manifest in the TensorFlow checkpoint. Warm start looks for this one."""
    return f"{table}:0"


def write_shard(handle: tf.Tensor, prefix: tf.Tensor) -> tf.Tensor:
    """Writes this rank's files, and describes them. Empty for a replica other than rank 0's."""
    return shaped(library.mx_rec_write_shard(handle, as_bytes(prefix)), [None])


def commit_shards(prefix: tf.Tensor, shards: tf.Tensor, counters: tf.Tensor) -> tf.Tensor:
    """The manifest. `shards` is what every rank's `write_shard` gave, joined in any order."""
    return shaped(library.mx_rec_commit_shards(as_bytes(prefix), shards, counters), [None])


def finish_save(prefix: tf.Tensor, manifests: Sequence[tf.Tensor]) -> tf.Operation:
    """Once TensorFlow has written its files, removes those of ours that no checkpoint needs."""
    return library.mx_rec_finish_save(as_bytes(prefix), list(manifests))


def has_saved(prefix: tf.Tensor, table: str, required: tf.Tensor | bool) -> tf.Tensor:
    """Whether the checkpoint has this table. If not, and it is `required`, it fails."""
    return shaped(library.mx_rec_has_saved(as_bytes(prefix), as_bytes(table), required), [])


def rec_sdk_entry(prefix: tf.Tensor, table: str) -> tf.Tensor:
    """Stands for a manifest if Rec SDK wrote the checkpoint, and it has this table. Else empty."""
    return shaped(library.mx_rec_rec_sdk_entry(as_bytes(prefix), as_bytes(table)), [None])


def with_key_type(manifest: tf.Tensor, prefix: tf.Tensor, table: str, dtype: str) -> tf.Tensor:
    """The manifest, saying that its keys are those of `table`. It fails if it says otherwise."""
    is_string = dtype == "string"
    typed = library.mx_rec_with_key_type(manifest, as_bytes(prefix), as_bytes(table), is_string)
    return shaped(typed, [None])


def prefix_to_restore(prefix: tf.Tensor) -> tf.Tensor:
    """The checkpoint that `init`'s restore_model_version puts in place of this one."""
    chosen = shaped(library.mx_rec_prefix_to_restore(as_bytes(prefix)), [None])
    characters = tf.constant([bytes([code]) for code in range(1, 256)])
    return tf.strings.reduce_join(tf.gather(characters, tf.cast(chosen, tf.int32) - 1))


def stage_restore(
    handle: tf.Tensor, prefix: tf.Tensor, manifest: tf.Tensor, contents: tf.Tensor
) -> tf.Tensor:
    """Reads the files and leaves the table alone. What it read lives as long as the result."""
    return shaped(library.mx_rec_stage_restore(handle, as_bytes(prefix), manifest, contents), [])


def install(staged: tf.Tensor) -> tf.Operation:
    return library.mx_rec_install(staged)


def saved_counter(manifest: tf.Tensor, contents: tf.Tensor, name: str) -> tf.Tensor:
    """Zero if the manifest has no such counter, or `contents` leaves it out."""
    return shaped(library.mx_rec_saved_counter(manifest, contents, as_bytes(name)), [])

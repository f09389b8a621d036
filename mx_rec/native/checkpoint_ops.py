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

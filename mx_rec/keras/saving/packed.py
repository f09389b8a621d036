"""A live table to and from the bytes that Keras's own files and lists of weights hold."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from typing import Any, Iterable, Iterator

import numpy as np

from mx_rec.compat import keras_weights, tf
from mx_rec.config.table import TableConfig
from mx_rec.embedding import checkpoint, packing
from mx_rec.keras.saving.handle import HandleVariable
from mx_rec.native import checkpoint_ops, engine, ops
from mx_rec.native.checkpoint_ops import Contents

_MOST_IN_RAM = 64 * 2**20  # A larger weight maps a temporary file.


class PackedTable(keras_weights.Contents):
    def __init__(self, table: HandleVariable) -> None:
        self._table, self._name = table, table.config.name

    def pieces(self) -> Iterator[bytes]:
        with self._written(self._table.config) as saved:
            yield from packing.pack(*saved)

    def load(self, pieces: Iterable[Any]) -> None:
        """Changes nothing unless the pieces are a whole table that fits this one."""
        with self._scratch() as prefix:
            try:
                manifest = packing.unpack(pieces, prefix)
                entry = tf.constant(np.frombuffer(manifest, np.uint8))
                everything = tf.constant(int(Contents.EVERYTHING))
                source = checkpoint.Source(_path(prefix), entry, everything)
                staged = checkpoint.stage(self._table.shard(), source)
            except packing.PackingError as error:
                raise self._bad_value(str(error)) from None
            except (engine.EngineError, tf.errors.OpError) as error:
                reason = str(getattr(error, "message", error)).rpartition("}} ")[2]
                reason = reason.partition(" [Op:")[0].replace(f"checkpoint '{prefix}'", "the value")
                raise self._bad_value(f"cannot be loaded ({reason})") from None
            checkpoint_ops.install(staged)

    def get(self) -> np.ndarray:
        """Even with is_save=False, or else early stopping would empty the table."""
        with self._written(dataclasses.replace(self._table.config, is_save=True)) as saved:
            size = packing.packed_size(*saved)
            if size <= _MOST_IN_RAM:
                return np.frombuffer(bytearray().join(packing.pack(*saved)), np.uint8)
            with tempfile.TemporaryFile() as file:
                file.writelines(packing.pack(*saved))
                file.flush()
                return np.asarray(np.memmap(file, np.uint8, "c", shape=(size,)))

    def set(self, value: Any) -> None:
        self._require_eager()
        array = np.asarray(value)
        if array.dtype != np.uint8 or array.ndim != 1:
            raise self._bad_value(
                f"is {array.dtype} {list(array.shape)}, and not a vector of bytes"
            )
        self.load([np.ascontiguousarray(array)])

    def refuse_graph_saver(self) -> None:
        raise ValueError(
            f"A tf.compat.v1.train.Saver would leave out the rows of table '{self._name}', which "
            "belongs to a Keras layer. Use tf.train.Checkpoint, or the model's own save_weights."
        )

    @contextlib.contextmanager
    def _written(self, config: TableConfig) -> Iterator[tuple[str, bytes]]:
        if config.ranks > 1 and config.is_save and (config.rank > 0 or not config.replicated):
            raise ValueError(
                f"Table '{self._name}' is spread over {config.ranks} ranks, and Keras's own files "
                "and get_weights would hold one rank's part. Save it with tf.train.Checkpoint."
            )
        engine.check_may_save(self._table.opened.number)
        with self._scratch() as prefix:

            def shard() -> np.ndarray:
                number = self._table.opened.number
                return np.frombuffer(
                    engine.write_shard(number, os.fsencode(prefix), True), np.uint8
                )

            entry = checkpoint.write(config, _path(prefix), shard, ops.empty(tf.uint8))
            manifest = entry.numpy().tobytes()
            engine.finish_save(os.fsencode(prefix), [manifest])
            yield prefix, manifest

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[str]:
        self._require_eager()
        with tempfile.TemporaryDirectory(prefix="mx_rec-") as folder, tf.device("CPU:0"):
            yield os.path.join(folder, self._name)

    def _require_eager(self) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f"Table '{self._name}' cannot be read or set as a weight inside a tf.function. Do "
                "that outside, or use tf.train.Checkpoint."
            )

    def _bad_value(self, problem: str) -> ValueError:
        return ValueError(
            f"The value for table '{self._name}' {problem}. Give it what get_weights or a save took "
            "from an mx_rec.keras.Embedding with the same output_dim and keys, unchanged."
        )


def _path(prefix: str) -> tf.Tensor:
    return tf.constant(os.fsencode(prefix))

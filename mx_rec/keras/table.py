"""The table under a layer. It owns its rows, which go when the last reference to it does."""

from __future__ import annotations

import dataclasses
from typing import Any

from mx_rec import sharding
from mx_rec.backends.base import TableShard
from mx_rec.compat import graphs, tf
from mx_rec.config import arguments, settings
from mx_rec.config.table import TableConfig
from mx_rec.embedding import keys as key_parsing
from mx_rec.embedding.batch import Batch
from mx_rec.keras.saving.handle import HandleVariable
from mx_rec.native import engine, keyed_ops, ops


def check_context(name: str) -> None:
    """Refuses the places where a table cannot be built or used."""
    subject = f"Table '{name}' cannot be used"
    if tf.distribute.has_strategy():
        raise RuntimeError(
            f"{subject} under {type(tf.distribute.get_strategy()).__name__}, or any tf.distribute "
            "strategy. Drop the strategy, and start the program with mpiexec to train on several "
            "processes."
        )
    if not tf.executing_eagerly_outside_functions():
        raise RuntimeError(
            f"{subject} as a Keras layer in a tf.Graph, or with eager execution disabled. Use "
            "create_table and sparse_lookup there."
        )
    if not tf.executing_eagerly() and graphs.building_for_xla():
        raise RuntimeError(
            f"{subject} in code that XLA compiles. Pass jit_compile=False, and call the dense layers "
            "in a tf.function(jit_compile=True) of their own."
        )


class KerasTable:
    """The keys and rows of an `Embedding`, as its `table`.

    Attributes:
        name: The layer's, with an underscore for each character that a table's name cannot have.
        dim: A row's width.

    Example:
        >>> table = Embedding(2, name="items", device_vocabulary_size=100).table
        >>> table.assign([7, 10**15], [[1, 2], [3, 4]])
        >>> table.read([10**15, 8]).numpy().tolist(), table.size(), table.capacity()
        ([[3.0, 4.0], [0.0, 0.0]], 2, 100)
    """

    def __init__(self, whole: TableConfig) -> None:
        self.name, self.dim = whole.name, whole.dim
        self.sharding = sharding.choose_keyed(settings.current())
        self.backend = self.sharding.backend
        trained = dataclasses.replace(whole, read_only=False, takes_saved_slots=True)
        self.config = self.sharding.trained_config(self.sharding.local_config(trained))
        self._capacity = arguments.INT64_MAX if whole.unlimited else whole.capacity
        self.resource = engine.TableResource(self.config.text())
        self.sharding.share(self.config)
        self.handle_variable = HandleVariable(self.config, self.resource.open(), self.sharding)
        with tf.init_scope(), self.backend.host_scope():
            ops.reset(self.shard().handle)

    def __repr__(self) -> str:
        return f"<mx_rec table '{self.name}', dim {self.dim}>"

    def shard(self) -> TableShard:
        """For the ops that are built or run next."""
        return TableShard(self.config, self.handle_variable.read(), ())

    def size(self) -> int:
        """The keys held by this rank."""
        return self.stats()["keys"]

    def capacity(self) -> int:
        """The most keys that it can hold, over all ranks, or 2⁶³ - 1 if there is no limit."""
        return self._capacity

    def stats(self) -> dict[str, int]:
        """This rank's figures. See docs/monitoring.md#statistics."""
        return dict(self.resource.stats())

    def read(self, keys: Any) -> tf.Tensor:
        """Gives the keys' rows, and zeros for a key that has none. It changes nothing.

        Args:
            keys: A dense tensor or array, of any shape.
        """
        with self.backend.host_scope():
            ids = key_parsing.parse(self.config, keys, None, None).values
            batch = Batch(self.shard(), [ids], None)
            batch.keys = ops.Deduplicated(tf.reshape(ids, [-1]), ops.empty(tf.int32), [])
            self.sharding.read(batch)
            return tf.reshape(batch.fetched.values, tf.concat([tf.shape(ids), [self.dim]], 0))

    def assign(self, keys: Any, rows: Any) -> None:
        """Gives keys these rows, and adds those that are new whatever their counts.

        On several ranks, each must make the same call, and keeps the keys that it holds.

        Args:
            keys: Distinct keys, as a vector.
            rows: One for each key. The optimizer's slots stay as they are.
        """
        with self.backend.host_scope():
            ids = key_parsing.parse(self.config, keys, None, None).values
            rows = tf.cast(tf.convert_to_tensor(rows), tf.float32)
            if not rows.shape.is_compatible_with(ids.shape.concatenate([self.dim])):
                raise ValueError(
                    f"Table '{self.name}' has dim {self.dim}, and was given keys of "
                    f"shape {ids.shape} with rows of shape {rows.shape}. Give each key one row."
                )
            keyed_ops.assign(self.shard().handle, *self.sharding.own_rows(self.config, ids, rows))

    def evict(self) -> tf.Tensor:
        """Drops the keys that are older than its `eviction_threshold`, and gives their number."""
        return self.sharding.evict(self.shard())

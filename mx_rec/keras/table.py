"""The table under a layer. It owns its rows, which go when the last reference to it does."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Iterator

from mx_rec import sharding
from mx_rec.backends.base import TableShard
from mx_rec.compat import graphs, tf
from mx_rec.config import arguments, settings
from mx_rec.config.table import TableConfig
from mx_rec.embedding import keys as key_parsing
from mx_rec.embedding import live
from mx_rec.embedding.batch import Batch
from mx_rec.keras.saving.handle import HandleVariable
from mx_rec.native import engine, ops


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
        value_dtype: The type that its rows are stored in.

    Example:
        >>> table = Embedding(2, name="items", device_vocabulary_size=100).table
        >>> table.assign([7, 10**15], [[1, 2], [3, 4]])
        >>> table.read([10**15, 8]).numpy().tolist(), table.size(), table.capacity()
        ([[3.0, 4.0], [0.0, 0.0]], 2, 100)
    """

    def __init__(self, whole: TableConfig) -> None:
        self.name, self.dim = whole.name, whole.dim
        self.value_dtype = tf.as_dtype(whole.value_dtype)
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

        On several ranks, each must make the same call. See docs/live-tables.md.

        Args:
            keys: Distinct keys, of any shape.
            rows: One for each key. The optimizer's slots stay as they are.
        """
        with self._live() as table:
            table.assign(*live.parse_assignment(self.config, keys, rows))

    def remove(self, keys: Any) -> tf.Tensor:
        """Drops keys, with their slots and history.

        On several ranks, each must make the same call.

        Args:
            keys: Of any shape. They may repeat, or be unknown.

        Returns:
            How many had a row.
        """
        with self._live() as table:
            return table.remove(live.parse_keys(self.config, keys))[0]

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives every key that has a row, in ascending order, and those rows.

        With `keep_strings` the keys are strings, here and in `top_k`, ordered by their fingerprints.
        """
        with self._live() as table:
            keys, rows = table.export()
        return keys, rows

    def top_k(self, queries: Any, k: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives each query's `k` largest inner products with any row, and their keys.

        The largest comes first, and of equal ones the smaller key. See docs/live-tables.md#searching.

        Args:
            queries: Of shape `[..., dim]`. Both results are `[..., k]`, and have no gradient.
            k: A number or a tensor. Beyond the table's size, scores are `-inf` and keys -1.
        """
        with self._live() as table:
            queries, k = live.parse_queries(self.config, queries), live.parse_k(self.config, k)
            scores, keys = table.top_k(queries, k)
            return tf.stop_gradient(scores), keys

    @contextlib.contextmanager
    def _live(self) -> Iterator[live.LiveTable]:
        check_context(self.name)
        with self.backend.host_scope():
            yield self.sharding.live(self.shard())

    def evict(self) -> tf.Tensor:
        """Drops the keys that are older than its `eviction_threshold`, and gives their number."""
        return self.sharding.evict(self.shard())

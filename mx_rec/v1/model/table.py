"""A table in one graph. It holds no rows: each session that runs the graph has its own."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from mx_rec.backends import packing
from mx_rec.backends.base import TableShard
from mx_rec.compat import graphs, savers, tf
from mx_rec.config import arguments
from mx_rec.config.table import TableConfig
from mx_rec.embedding.strategy import ShardingStrategy
from mx_rec.native import engine
from mx_rec.v1.model.checkpoint_state import CheckpointState

# More than any backend or strategy builds for a table, a slot or a lookup. See `graphs.counted_as`.
OPS_COUNTED = 1000


class Table(savers.NotTracked):
    """What `create_table` returns. It holds no rows: each session that runs its graph has its own.

    Attributes:
        table_name, dim, key_dtype, value_dtype, is_save, is_dp: What it was given.
        emb_size, embedding_size: `dim`, and the same as a `TensorShape`.
        variable: The cache. It is not trainable, and its gradient is an `IndexedSlices` that names each
            row once. Use it only to take and apply gradients, since it is no matrix of rows:
            other uses are refused. See docs/from-tensorflow.md.

    Example:
        >>> table, loss, train = small_model()
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     session.run(train)
        ...     table.size(), table.capacity(), table.stats()["admitted"]
        (3, 100, 3)
    """

    # `create_table` builds these.
    exported_config: tf.Tensor  # A copy of `config`, for a process that imports the graph.
    handle: tf.Tensor  # Of the table that the session has opened.
    batch_handle: tf.Tensor  # Of the step's batch, which all the table's training lookups share.
    checkpoint: CheckpointState
    gradient_token: tf.Tensor
    operations: Any  # See `lookups.operations`, which is a layer above this.

    def __init__(self, graph: tf.Graph, sharding: ShardingStrategy, whole: TableConfig) -> None:
        self.graph = graph
        self.sharding, self.backend = sharding, sharding.backend
        self.config = sharding.local_config(whole)  # Only `GraphModel.configure` replaces it.
        self.resource = engine.TableResource(self.config.text())
        self.fields: list[tf.Variable] = []  # The cache: the weights, and then the slots.
        self._capacity = arguments.INT64_MAX if whole.unlimited else whole.capacity
        self._scope = graph.unique_name(f"mx_rec/{whole.name}") + "/"

        # What its lookups have said.
        self.has_thresholds = False
        self.count_weights: dict[tf.Tensor, int] = {}  # Each faae_coefficient, by cutting point.
        self.is_lowered = False  # A swap is built, and covers the slots that there are.

        # What its gradients and updates have built.
        self.distinct_rows: set[tuple[tf.Operation, int]] = set()  # Indices that repeat no row.
        self.addresses: set[tf.Operation] = set()  # Its groups' cache rows.
        self.applied_gradients: list[tf.Tensor] = []  # Empty while nothing updates it.
        self.known_writers: set[tf.Operation] = set()
        self.stand_ins: list[tf.Variable] = []  # What stock ops update in place of `fields`.
        self.is_accumulated = False

    def __repr__(self) -> str:
        return f"<mx_rec table '{self.table_name}', dim {self.dim}>"

    @property
    def variable(self) -> tf.Variable:
        return self.fields[0]

    @property
    def options(self) -> TableConfig:
        return self.config  # Its name in the first release.

    @property
    def table_name(self) -> str:
        return self.config.name

    @property
    def dim(self) -> int:
        return self.config.dim

    @property
    def emb_size(self) -> int:
        return self.dim

    @property
    def embedding_size(self) -> tf.TensorShape:
        return tf.TensorShape([self.dim])

    @property
    def key_dtype(self) -> tf.DType:
        return tf.as_dtype(self.config.key_dtype)

    @property
    def value_dtype(self) -> tf.DType:
        return tf.as_dtype(self.config.value_dtype)

    @property
    def is_packed(self) -> bool:
        """Whether its variable holds 32-bit words of two values each, and not numbers."""
        return packing.is_packed(self.config.layout.fields[0])

    @property
    def is_save(self) -> bool:
        return self.config.is_save

    @property
    def is_dp(self) -> bool:
        return self.config.replicated

    @property
    def is_hbm(self) -> bool:
        """Whether it was given no tier but the device's."""
        return self.config.ddr_rows + self.config.ssd_rows == 0

    @property
    def slice_device_vocabulary_size(self) -> int:
        """The rows of this rank's cache."""
        return self.config.cache_rows

    def size(self) -> int:
        """The keys held by this rank, in the session that used the table last."""
        return self.stats()["keys"]

    def capacity(self) -> int:
        """The most keys that it can hold, over all ranks, or 2⁶³ - 1 if there is no limit."""
        return self._capacity

    def stats(self) -> dict[str, int]:
        """This rank's figures, in the session that used it last. See docs/monitoring.md#statistics."""
        return dict(self.resource.stats())

    def assign(self, keys: Any, rows: Any) -> tf.Operation:
        """Gives an op that sets these keys' rows, and adds those that are new whatever their counts.

        Run it between training steps, and on several ranks on all. See docs/live-tables.md.

        Args:
            keys: Distinct keys, of any shape.
            rows: One for each key. The optimizer's slots stay as they are.
        """
        return self.operations.assign(keys, rows)

    def remove(self, keys: Any) -> tf.Tensor:
        """Gives a tensor that drops keys, with their slots and history, and says how many had a row.

        Run it between training steps, and on several ranks on all.

        Args:
            keys: Of any shape. They may repeat, or be unknown.
        """
        return self.operations.remove(keys)

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives tensors of every key that has a row, in ascending order, and of those rows.

        With `keep_strings` the keys are strings, here and in `top_k`, ordered by their fingerprints.
        """
        return self.operations.export()

    def top_k(self, queries: Any, k: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives tensors of each query's `k` largest inner products with any row, and of their keys.

        The largest comes first, and of equal ones the smaller key. See docs/live-tables.md#searching.

        Args:
            queries: Of shape `[..., dim]`. Both results are `[..., k]`, and have no gradient.
            k: A number or a tensor. Beyond the table's size, scores are `-inf` and keys -1.
        """
        return self.operations.top_k(queries, k)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """For ops that belong to the table, wherever in the model the caller is."""
        graph = self.graph
        with graphs.top_level(graph), graphs.counted_as(graph, OPS_COUNTED):
            with tf.name_scope(self._scope), graph.colocate_with(None, ignore_existing=True):
                yield

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        """As `building`, for ops that stay on the host."""
        with self.building(), self.backend.host_scope():
            yield

    def shard(self) -> TableShard:
        """The table as it is now, for the layers below."""
        return TableShard(self.config, self.handle, tuple(self.fields))

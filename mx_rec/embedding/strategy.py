"""How keys reach the rank that holds them, and how rows and gradients come back."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Sequence

import numpy as np

from mx_rec.backends.base import (
    Backend,
    FetchRequest,
    OptimizerSpec,
    Stager,
    TableShard,
    UpdateRequest,
)
from mx_rec.compat import tf
from mx_rec.config.table import TableConfig
from mx_rec.distributed.gradient_kind import Kind
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.distributed.transport import AllToAllSplits
from mx_rec.embedding.batch import Batch, BatchGradient, weighted
from mx_rec.embedding.live import LiveTable
from mx_rec.native import checkpoint_ops, engine, ops, string_ops
from mx_rec.native.ops import Fetched, RowGradient


class ShardingStrategy:
    """In one process every key is already where it belongs. `mx_rec.sharding` has the others."""

    exchange_dtype = "float32"  # What gradients travel as.

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    # A table's life.

    def local_config(self, whole: TableConfig) -> TableConfig:
        """With this rank's share of the cache. Until `trained_config` it may hold any key."""
        return whole

    def trained_config(self, config: TableConfig) -> TableConfig:
        """With this rank's share of the keys, and of the other tiers."""
        return config

    def owners(self, config: TableConfig) -> int:
        """How many ranks the keys of a trained table are split over."""
        return 1

    def check(self, batches: Sequence[Batch]) -> None:
        """Refuses what it cannot serve. Called once these batches and their updates are built."""

    def publish(self, batches: Sequence[Batch]) -> None:
        """Lets other ranks ask for these batches' tables. Called before any of the batches runs."""

    def share(self, config: TableConfig) -> None:
        """As `publish`, for a table that is about to be opened outside any graph."""

    def live(self, shard: TableShard) -> LiveTable:
        """For the operations on a trained table between its steps."""
        return LiveTable(self.backend, shard)

    def evict(self, shard: TableShard) -> tf.Tensor:
        """Runs between steps. Gives how many keys this rank dropped."""
        return self.backend.swapper.evict(shard)

    def write_shards(self, shard: TableShard, prefix: tf.Tensor) -> tf.Tensor:
        """Has every rank write its shard, and gives their descriptions, joined."""
        return checkpoint_ops.write_shard(shard.handle, prefix)

    def on_end(self) -> None:
        """Called before a session closes."""

    # A step.

    def bucketize(self, batch: Batch, keys: ops.Deduplicated) -> None:
        """Sets `batch.keys`, in the order that `input_dist` needs. Its ops are pure."""
        with self.backend.host_scope():
            batch.keys = weighted(keys, batch.count_weights)
            if batch.strings:
                batch.packed_strings = string_ops.pack(
                    batch.strings, self.owners(batch.shard.config)
                )

    def fetch(self, batches: Sequence[Batch]) -> None:
        """Sets each one's `fetched`, with ops that they share. All of them run if one does."""
        self.output_dist(batches, self.backend.swapper.fetch(self.input_dist(batches)))

    def input_dist(self, batches: Sequence[Batch]) -> list[FetchRequest]:
        """Sends the keys to their owners, and gives what this rank must fetch for each batch."""
        requests, is_alone = [], get_rank_size() == 1
        for b in batches:
            keys = b.keys.unique
            if b.packed_strings is not None:
                with self.backend.host_scope():
                    keys = string_ops.offer(b.shard.handle, b.packed_strings.words, keys)
            requests.append(
                FetchRequest(b.shard, b.handle, keys, b.keys.counts, b.times, b.most_keys, is_alone)
            )
        return requests

    def output_dist(self, batches: Sequence[Batch], owned: Sequence[Fetched]) -> None:
        """Sends what this rank fetched to those that asked."""
        for batch, fetched in zip(batches, owned):
            batch.fetched = fetched

    def read(self, batch: Batch) -> None:
        """As `fetch`, and changes no table."""
        batch.fetched = self.backend.swapper.read(batch.shard, batch.keys.unique, batch.most_keys)

    # A step whose swaps are staged.

    def obstacle_to_staging(self, config: TableConfig) -> str | None:
        """Why this strategy cannot stage a trained table, to follow "it"."""
        return None

    def bucketize_staged(self, stager: Stager, batch: Batch, keys: ops.Deduplicated) -> None:
        """As `bucketize`. On several ranks the planner finds the keys' owners."""
        most = batch.most_keys
        if most is not None and batch.handle is not None and batch.has_send_count:
            most *= get_rank_size()
        with self.backend.host_scope():
            if batch.handle is None or not batch.shard.config.keeps_history:
                keys = replace(keys, counts=ops.empty(tf.int32))
            batch.keys = stager.request_keys(weighted(keys, batch.count_weights), most)

    def fetch_staged(self, stager: Stager, batches: Sequence[Batch]) -> None:
        """As `fetch`, for one batch of each table."""
        self.output_dist(batches, stager.fetch(self.input_dist(batches)))

    def read_staged(self, stager: Stager, batch: Batch) -> None:
        read = functools.partial(self.read_rows, batch.shard.config)
        batch.fetched = stager.read(batch.shard, batch.keys.unique, batch.most_keys, read)

    def read_rows(
        self, config: TableConfig, handle: int, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of unique keys, and whether each was found, outside any session."""
        return engine.read_rows(handle, keys)

    # The backward pass.

    def gradient_kind(self, config: TableConfig) -> Kind | None:
        """What `backward` gives for this table. None in one process."""
        return None

    def splits(self, batch: Batch, *tensors: tf.Tensor) -> AllToAllSplits:
        """For a strategy that exchanges gradients: a batch's splits, from their four tensors."""
        raise NotImplementedError

    def backward(self, tables: Sequence[Sequence[BatchGradient]]) -> list[RowGradient]:
        """For each table, from its batches' gradients: distinct rows of its cache, and their sums."""
        return [self._merged([self._summed(*part) for part in parts]) for parts in tables]

    def update(self, spec: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        return self.backend.swapper.update(spec, requests)

    def _summed(self, batch: Batch, gradients: Sequence[ops.LookupGradient]) -> RowGradient:
        dim = batch.shard.config.dim
        return self.backend.kernels.sum_gradients(batch.fetched.rows, gradients, dim)

    def _merged(self, sums: Sequence[RowGradient]) -> RowGradient:
        if len(sums) == 1:
            return sums[0]
        with self.backend.device_scope():
            rows, values = (tf.concat(list(column), 0) for column in zip(*sums))
        return self.backend.kernels.merge_rows(rows, values, sums[0].values.shape.as_list()[1])

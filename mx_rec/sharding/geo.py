"""The strategy of "geo": each rank trains a whole copy, and they exchange how far the rows moved."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from mx_rec.backends.base import Backend, TableShard
from mx_rec.compat import tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed.geo import Touched
from mx_rec.distributed.shards import Address
from mx_rec.distributed.waits import Work
from mx_rec.embedding.batch import Batch
from mx_rec.embedding.strategy import ShardingStrategy
from mx_rec.native import engine, ops
from mx_rec.sharding.relaxed import RelaxedSharding


class GeoSharding(RelaxedSharding):
    def __init__(self, backend: Backend, settings: Settings) -> None:
        super().__init__(backend, settings)
        self.refuse_exchange_dtype("the copies of sync_mode='geo' stay alike with differences in")

    def is_split(self, config: TableConfig) -> bool:
        return False

    def begin_step(self, run: int) -> Work:
        def flush() -> Work:
            self.job.geo.close_windows()
            yield from ()

        if (yield from self.job.clock.begin_step(run, self.settings.sync_every_steps, flush)):
            self.job.geo.apply_received()

    def fetch_relaxed(self, batches: Sequence[Batch]) -> None:
        def work(addresses: list[Address], arrays: Sequence[Sequence[np.ndarray]]) -> Work:
            for address, (times, strings, *touched) in zip(addresses, arrays):
                time = engine.time_of(times)
                self.job.geo.record(address, Touched(*touched), strings, time, self.by_mean)
            yield from ()
            return [np.bool_(True)]

        with tf.control_dependencies([self.step_begun(batches)]):
            fetched = self.backend.swapper.fetch(ShardingStrategy.input_dist(self, batches))
        inputs = []
        for batch, (values, found, _) in zip(batches, fetched):
            counts = batch.keys.counts if batch.shard.config.keeps_history else ops.empty(tf.int32)
            strings = batch.packed_strings.words if batch.packed_strings else ops.empty(tf.int64)
            inputs.append([batch.times, strings, batch.keys.unique, counts, values, found])
        recorded = self.with_input(batches, work, inputs, [tf.bool])
        for batch, own in zip(batches, fetched):
            batch.fetched = own.after(recorded)

    def evict(self, shard: TableShard) -> tf.Tensor:
        """A key that leaves and comes back must not be compared with its old row."""
        with self.backend.host_scope():
            closed = tf.numpy_function(self.job.geo.close_windows, [], [])
        with tf.control_dependencies([closed]):
            return super().evict(shard)

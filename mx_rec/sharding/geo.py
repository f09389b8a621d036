"""The route of "geo": each rank trains a whole copy, and they exchange how far the rows moved."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import numpy as np

from mx_rec.backends.base import Backend, Fetched
from mx_rec.compat import tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed.geo import Touched
from mx_rec.distributed.waits import Work
from mx_rec.embedding.route import Route
from mx_rec.native import engine, ops
from mx_rec.sharding.relaxed import RelaxedRoute
from mx_rec.v1.graph_model import GraphModel
from mx_rec.v1.lookups.group import Group

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


class GeoRoute(RelaxedRoute):
    def __init__(self, backend: Backend, state: GraphModel, settings: Settings) -> None:
        super().__init__(backend, state, settings)
        self._differences = self.job.geo

    def is_split(self, options: TableConfig) -> bool:
        return False

    def begin_step(self, run: int) -> Work:
        def flush() -> Work:
            self._differences.close_windows()
            yield from ()

        if (yield from self.job.clock.begin_step(run, self.settings.sync_every_steps, flush)):
            self._differences.apply_received()

    def fetch_relaxed(
        self,
        bundle: Sequence[Group],
        prepared: Sequence[ops.Deduplicated],
        times: Sequence[tf.Tensor],
    ) -> list[Fetched]:
        tables, by_mean = [g.table for g in bundle], self.settings.gradient_merge == "mean"

        def work(run: int, *arrays: np.ndarray) -> Work:
            for table, (handle, stamps, *touched) in zip(tables, zip(*[iter(arrays)] * 6)):
                address = self.address(table, handle)
                self._differences.record(
                    address, Touched(*touched), engine.time_of(stamps), by_mean
                )
            yield from ()
            return [np.bool_(True)]

        with tf.control_dependencies([self.step_begun(bundle)]):
            fetched = Route.fetch(self, bundle, prepared, times)
        inputs = []
        for table, keys, time, rows in zip(tables, prepared, times, fetched):
            counts = keys.counts if table.config.keeps_history else ops.empty(tf.int32)
            inputs += [table.handle, time, keys.unique, counts, rows.values, rows.found]
        with tf.control_dependencies(self.with_input(bundle, work, inputs, [tf.bool])):
            return [Fetched(*map(tf.identity, (f.values, f.found, f.rows))) for f in fetched]

    def evict(self, table: Table) -> tf.Tensor:
        """A key that leaves and comes back must not be compared with its old row."""
        with self.backend.host_scope():
            closed = tf.numpy_function(self._differences.close_windows, [], [])
        with tf.control_dependencies([closed]):
            return super().evict(table)

"""A synchronous step whose swaps are staged: the planner exchanges the keys, ahead of the step.

Rows and gradients travel as in any step. See ops/engine/staged/router.h.
"""

from __future__ import annotations

from typing import Sequence

from mx_rec.backends.base import Backend, FetchRequest, Routing, Stager
from mx_rec.compat import tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed import key_exchange
from mx_rec.distributed.planners import PlannerExchanges
from mx_rec.embedding.batch import Batch
from mx_rec.native.ops import Fetched
from mx_rec.native.staged_ops import TO_ALL
from mx_rec.sharding.sync import SyncSharding


class StagingSharding(SyncSharding):
    def __init__(self, backend: Backend, settings: Settings) -> None:
        super().__init__(backend, settings)
        self._planners: list[PlannerExchanges] = []

    def obstacle_to_staging(self, config: TableConfig) -> str | None:
        if config.replicated and config.eviction_threshold >= 0:
            return "is replicated and evicts, which its replicas agree on within a step"
        return None

    def fetch_staged(self, stager: Stager, batches: Sequence[Batch]) -> None:
        key, ranks = self._key("keys", "a training lookup", batches), self.job.size
        # An exchange over MPI learns of a run that ends early from a sentinel, so this one must too.
        # With none, the card runs the step alone, and the ranks' inputs must end together.
        listener = sentinel = None
        if self._for_shards is self._over_mpi or any(b.shard.config.replicated for b in batches):
            with self.backend.host_scope():
                listener, sentinel = key_exchange.step_sentinel(self.job, key, from_iterator=True)
        self._planners.append(PlannerExchanges(key, listener))
        self.job.planner_waits.watch(self._planners[-1])

        requests, own_keys, pad_to = [], [], []
        for batch in batches:
            batch.key_exchange, batch.needs_equal_inputs = key, listener is None
            most, keys = batch.most_keys, batch.keys
            owned = None if most is None else most * ranks
            requests.append(
                FetchRequest(
                    batch.shard, batch.handle, keys.unique, keys.counts, batch.times, owned
                )
            )
            own_keys.append(owned if batch.has_send_count else most)
            pad_to.append(TO_ALL if batch.shard.config.replicated else self._padding(batch))
        routing = Routing(key.name, ranks, own_keys, pad_to, sentinel)
        fetched = stager.fetch(requests, routing)
        for batch, route in zip(batches, routing.routes):
            batch.splits = self.splits(batch, route.sent, route.received, route.inverse, None)
        self.output_dist(batches, fetched)
        for batch, route in zip(batches, routing.routes):
            batch.fetched = self._in_own_order(batch.fetched, route.places)

    def _in_own_order(self, arrived: Fetched, places: tf.Tensor) -> Fetched:
        """From the order in which the keys were sent, to that of the batch's unique keys."""
        with self.backend.device_scope():
            indices = tf.maximum(places, 0)
            found = tf.gather(arrived.found, indices) & (places >= 0)
            values = tf.where_v2(found[:, None], tf.gather(arrived.values, indices), 0.0)
        return Fetched(values, found, places)

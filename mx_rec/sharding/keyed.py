"""The exact strategy for one table that needs no graph, and whose gradients come by key."""

from __future__ import annotations

import weakref
from typing import Callable, Sequence

import numpy as np

from mx_rec.backends.base import Backend, TableShard
from mx_rec.compat import tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed import key_exchange, turns, waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.shards import Shard
from mx_rec.distributed.waits import Work
from mx_rec.embedding.batch import Batch
from mx_rec.native import rank_ops
from mx_rec.native.library import as_bytes, shaped
from mx_rec.native.ops import Fetched
from mx_rec.sharding import shares
from mx_rec.sharding.live import KeyedLiveTable
from mx_rec.sharding.sync import SyncSharding, names_of

# By the tables' ids. One table's strategy fetches for all that are looked up with it.
_SHARDS: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


class KeyedSharding(SyncSharding):
    def __init__(self, backend: Backend, settings: Settings) -> None:
        if settings.sync_mode != "sync":
            raise ValueError(
                f"Keras layers train in sync_mode 'sync' alone, and init was given "
                f"{settings.sync_mode!r}. Leave sync_mode out, or use create_table."
            )
        super().__init__(backend, settings)

    def share(self, config: TableConfig) -> None:
        description = shares.description(self.settings, [config])
        shared = self.job.shards.publish({config.name: config.id}, self, description)
        self._shard = _SHARDS[config.id] = shared[config.name]

    def live(self, shard: TableShard) -> KeyedLiveTable:
        own = self._shard
        return KeyedLiveTable(self.backend, shard, self.is_split(shard.config), lambda: own)

    def write_shards(self, shard: TableShard, prefix: tf.Tensor) -> tf.Tensor:
        if self.job.rank != 0:
            raise ValueError(
                f"Rank {self.job.rank} tried to save table '{shard.config.name}', and rank 0 saves "
                "for all: the others write their shards when it asks. Put the save under "
                "`if get_rank_id() == 0`."
            )
        saves, own = self.job.saves, self._shard

        def work(handle: np.ndarray, path: np.ndarray) -> Work:
            written = yield from saves.write(own, int(handle), path.tobytes())
            return [np.frombuffer(written, np.uint8).copy()]

        return shaped(waiting.op(work, [shard.handle, as_bytes(prefix)], [tf.uint8])[0], [None])

    def fetch(self, batches: Sequence[Batch]) -> None:
        with turns.turn():
            super().fetch(batches)
        for batch in batches:
            # As in one process, a key that takes no gradient must not count in a norm.
            values, found, places = batch.fetched
            padding = tf.constant(list(batch.shard.config.padding_keys), tf.int64)
            is_padding = tf.reduce_any(tf.equal(batch.keys.unique[:, None], padding), 1)
            batch.fetched = Fetched(values, found, tf.where_v2(found & ~is_padding, places, -1))

    def _key(self, name: str, what: str, batches: Sequence[Batch]) -> CollectiveKey:
        configs = (batch.shard.config for batch in batches)
        tables = ", ".join(f"{c.name} (table {_SHARDS[c.id].graph})" for c in configs)
        return turns.key(f"the {name} of {tables}", f"{what} of {names_of(batches)}")

    def _send_keys(
        self,
        key: CollectiveKey,
        batches: Sequence[Batch],
        outgoing: Sequence[key_exchange.Keys],
        votes: Sequence[tf.Tensor],
    ) -> tuple[list[key_exchange.Keys], tf.Tensor]:
        listener = self.job.runs.withdrawing(key, False)
        # A rank whose input has ended must not withdraw: its next batch, or its barrier, answers.
        with tf.control_dependencies([each.keys for each in outgoing]):
            sentinel = rank_ops.sentinel(listener.id)
        return key_exchange.send(key, listener, sentinel, outgoing, votes)

    def _only_if(self, condition: tf.Tensor, build: Callable[[], tf.Tensor]) -> object:
        return tf.cond(condition, build, lambda: tf.constant(0, tf.int64))

    def read(self, batch: Batch) -> None:
        config = batch.shard.config
        if not self.is_split(config):
            return super().read(batch)
        shards, own = self.job.shards, self._shard

        def work(handle: np.ndarray, keys: np.ndarray) -> Work:
            return (yield from shards.read(own, int(handle), keys))

        inputs = [batch.shard.handle, batch.keys.unique]
        values, found = waiting.op(work, inputs, [tf.float32, tf.bool])
        batch.fetched = Fetched(shaped(values, [None, config.dim]), shaped(found, [None]))

"""The exact strategy: each step exchanges keys, then rows, then gradients."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Callable, Iterable, Sequence

import numpy as np

from mx_rec.backends.base import Backend, FetchRequest, TableShard
from mx_rec.compat import graphs, tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed import job, key_exchange, waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.gradient_kind import Kind
from mx_rec.distributed.hccl import HcclTransport
from mx_rec.distributed.shards import Shard
from mx_rec.distributed.transport import AllToAllSplits, MpiTransport, Transport
from mx_rec.distributed.waits import Work
from mx_rec.embedding.batch import Batch, BatchGradient
from mx_rec.embedding.strategy import ShardingStrategy
from mx_rec.native import engine, ops, rank_ops, string_ops
from mx_rec.native.library import as_bytes, shaped
from mx_rec.native.ops import Fetched, RowGradient
from mx_rec.sharding import shares
from mx_rec.sharding.live import SharedLiveTable
from mx_rec.sharding.save_lock import SaveLock


class SyncSharding(ShardingStrategy):
    def __init__(self, backend: Backend, settings: Settings) -> None:
        super().__init__(backend)
        self.settings, self.exchange_dtype = settings, settings.exchange_dtype
        self.job = job.current()
        self.published: dict[str, Shard] = {}  # The trained tables, which other ranks may ask for.
        self._over_mpi = MpiTransport(self.job, backend)
        self._for_shards: Transport = self._over_mpi
        collectives = backend.collectives()
        if collectives is not None:
            self.refuse_exchange_dtype("HCCL, which carries them between Ascend cards, is given")
            self._for_shards = HcclTransport(collectives, self.job.size, backend)
        self._pads = collectives is not None and not settings.use_dynamic
        self._save_locks: dict[tf.Operation, SaveLock] = {}  # By the op of a Saver's prefix.

    def refuse_exchange_dtype(self, because: str) -> None:
        if self.exchange_dtype != "float32":
            raise ValueError(
                f"init's exchange_dtype={self.exchange_dtype!r} cannot apply to these "
                f"tables' rows: {because} float32 alone. Leave exchange_dtype out."
            )

    def is_split(self, config: TableConfig) -> bool:
        """Whether each rank holds only the keys that it owns."""
        return not config.replicated

    def drain(self) -> Work:
        """What must happen before a save."""
        yield from ()

    # A table's life.

    def local_config(self, whole: TableConfig) -> TableConfig:
        if not self.is_split(whole) or whole.cache_start_rows:
            return whole
        return replace(whole, cache_rows=shares.rows_of_one_rank(whole.cache_rows, self.job.size))

    def trained_config(self, config: TableConfig) -> TableConfig:
        if config.ranks > 1 or not (config.replicated or self.is_split(config)):
            return config
        return shares.of_rank(config, self.job.rank, self.job.size)

    def owners(self, config: TableConfig) -> int:
        return self.job.size if self.is_split(config) else 1

    def publish(self, batches: Sequence[Batch]) -> None:
        trained = (batch.shard.config for batch in batches if batch.handle is not None)
        new = {config.name: config for config in trained if config.name not in self.published}
        if new:
            ids = {name: config.id for name, config in new.items()}
            description = shares.description(self.settings, list(new.values()))
            self.published.update(self.job.shards.publish(ids, self, description))

    def live(self, shard: TableShard) -> SharedLiveTable:
        published = functools.partial(self.published.__getitem__, shard.config.name)
        return SharedLiveTable(self.backend, shard, self.is_split(shard.config), published)

    def evict(self, shard: TableShard) -> tf.Tensor:
        """Replicas must evict at the same step, and the ranks' clocks differ. So they do it later."""
        if not _evicts_together(shard):
            return super().evict(shard)
        with self.backend.host_scope(), tf.control_dependencies([_eviction_vote(shard, True)]):
            return tf.identity(tf.constant(0, tf.int64))

    def write_shards(self, shard: TableShard, prefix: tf.Tensor) -> tf.Tensor:
        if prefix.op not in self._save_locks:
            self._save_locks[prefix.op] = SaveLock(self.job)
        lock, config = self._save_locks[prefix.op], shard.config
        is_shared = config.replicated or self.is_split(config)

        def work(run: int, handle: np.ndarray, path: np.ndarray) -> Work:
            if self.published and not lock.is_held:
                yield from self.drain()
                yield from lock.acquire()
            if is_shared and config.name in self.published:
                own = self.published[config.name]
                written = yield from self.job.saves.write(own, int(handle), path.tobytes())
            else:
                written = engine.write_shard(int(handle), path.tobytes(), engine.saves_in_full())
            return [np.frombuffer(written, np.uint8).copy()]

        inputs = [shard.handle, as_bytes(prefix)]
        return shaped(waiting.op(work, inputs, [tf.uint8], lock.listener, lock.sentinel)[0], [None])

    def on_end(self) -> None:
        if self.published:
            waiting.barrier()

    # Lookups.

    def bucketize(self, batch: Batch, keys: ops.Deduplicated) -> None:
        super().bucketize(batch, keys)
        if batch.handle is not None and self.is_split(batch.shard.config):
            with self.backend.host_scope():
                batch.keys = rank_ops.group_by_owner(
                    batch.keys, self.job.size, self._padding(batch)
                )

    def _padding(self, batch: Batch) -> int:
        """The length of each owner's keys, or 0 if it varies."""
        return (batch.most_keys or 0) if self._pads and not batch.shard.config.replicated else 0

    def splits(self, batch: Batch, *tensors: tf.Tensor) -> AllToAllSplits:
        most, config = batch.most_keys, batch.shard.config
        most_owned = None if most is None else most * self.job.size
        sent, received, inverse_indices, rows = tensors
        return AllToAllSplits(
            shaped(sent, [self.job.size]),
            shaped(received, [self.job.size]),
            inverse_indices,
            rows,
            dim=config.dim,
            row_dtype=shares.row_dtype(self.settings, config),
            gradient_dtype=self.exchange_dtype,
            is_replicated=config.replicated,
            most_asked=most_owned if batch.has_send_count or self._padding(batch) else most,
            most_owned=most_owned,
            padded_to=self._padding(batch),
        )

    def input_dist(self, batches: Sequence[Batch]) -> list[FetchRequest]:
        requests = []
        with self.backend.host_scope():
            incoming = self._exchange_keys(batches)
            distinct = ops.deduplicate([ops.KeysToDeduplicate([each.keys]) for each in incoming])
            for batch, arrived, keys in zip(batches, incoming, distinct):
                (inverse_indices,), counts = keys.inverse_indices, arrived.counts
                if batch.shard.config.keeps_history:
                    counts = tf.unsorted_segment_sum(counts, inverse_indices, tf.size(keys.unique))
                # A copy, since the rewrite may move the keys before `backward` takes it.
                sent = arrived.sizes if batch.keys.sizes is None else tf.identity(batch.keys.sizes)
                batch.splits = self.splits(batch, sent, arrived.sizes, inverse_indices, None)
                most = batch.splits.most_owned
                wanted = keys.unique, counts, arrived.times, most
                requests.append(FetchRequest(batch.shard, batch.handle, *wanted, in_place=True))
        return requests

    def _exchange_keys(self, batches: Sequence[Batch]) -> list[key_exchange.Keys]:
        """The keys arrive once any replica that some rank wants to evict from has been."""
        key = self._key("keys", "a training lookup", batches)
        outgoing = []
        for batch in batches:
            batch.key_exchange, keys = key, batch.keys
            counts = keys.counts if batch.shard.config.keeps_history else None
            outgoing.append(key_exchange.Keys(keys.unique, counts, batch.times, keys.sizes))
        offers = {
            i: b.packed_strings for i, b in enumerate(batches) if b.packed_strings is not None
        }
        for i, (words, sizes) in offers.items():  # Their words travel as keys do.
            is_split = self.is_split(batches[i].shard.config)
            outgoing.append(
                key_exchange.Keys(words, None, ops.empty(tf.int64), sizes if is_split else None)
            )
        replicas = {b.shard.config.name: b.shard for b in batches if _evicts_together(b.shard)}
        votes = [_eviction_vote(shard) for shard in replicas.values()]
        incoming, is_wanted = self._send_keys(key, batches, outgoing, votes)
        incoming, strings = incoming[: len(batches)], incoming[len(batches) :]
        for i, arrived in zip(offers, strings):
            offered = string_ops.offer(batches[i].shard.handle, arrived.keys, incoming[i].keys)
            incoming[i] = replace(incoming[i], keys=offered)
        evicted = [
            self._only_if(is_wanted[i], functools.partial(self._evict_now, shard))
            for i, shard in enumerate(replicas.values())
        ]
        with tf.control_dependencies(evicted):
            return [replace(each, keys=tf.identity(each.keys)) for each in incoming]

    def _key(self, name: str, what: str, batches: Sequence[Batch]) -> CollectiveKey:
        return waiting.unique_key(name, f"{what} of {names_of(batches)}")

    def _send_keys(
        self,
        key: CollectiveKey,
        batches: Sequence[Batch],
        outgoing: Sequence[key_exchange.Keys],
        votes: Sequence[tf.Tensor],
    ) -> tuple[list[key_exchange.Keys], tf.Tensor]:
        from_iterator = any(batch.from_iterator for batch in batches)
        return key_exchange.exchange(self.job, key, outgoing, from_iterator, votes)

    def _only_if(self, condition: tf.Tensor, build: Callable[[], tf.Tensor]) -> object:
        return graphs.only_if(condition, build)

    def _evict_now(self, shard: TableShard) -> tf.Tensor:
        with tf.control_dependencies([_eviction_vote(shard, False)]):
            return self.backend.swapper.evict(shard)

    def output_dist(self, batches: Sequence[Batch], owned: Sequence[Fetched]) -> None:
        """In `fetched.rows`, each key has its index among those that were sent."""
        split = {}
        for batch, fetched in zip(batches, owned):
            batch.splits = replace(batch.splits, rows=fetched.rows)
            if batch.shard.config.replicated:
                batch.fetched = self._own_part(batch.splits, fetched)
            else:
                split[batch] = fetched
        if split:
            key = self._key("rows", "the row exchange", list(split))
            arrived = self._for_shards.rows(key, [b.splits for b in split], list(split.values()))
            with self.backend.device_scope():
                for batch, (values, found, _) in zip(split, arrived):
                    places = tf.range(tf.size(found))
                    if (
                        batch.shard.config.access_threshold > 1
                    ):  # The owner would drop the gradient.
                        places = tf.where_v2(found, places, -1)
                    batch.fetched = Fetched(values, found, places)

    def _own_part(self, splits: AllToAllSplits, fetched: Fetched) -> Fetched:
        """A replica has fetched the keys of all ranks."""
        backend, rank = self.backend, self.job.rank
        with backend.host_scope():
            start = tf.reduce_sum(splits.received[:rank])
            own = splits.inverse_indices[start : start + splits.received[rank]]
            rows = tf.range(tf.size(own))
        rows = backend.to_device(rows, splits.most_asked, -1)
        own = backend.to_device(own, splits.most_asked, 0)
        with backend.device_scope():
            found = tf.gather(fetched.found, own) & (rows >= 0)
        return Fetched(backend.kernels.expand(fetched.values, own), found, rows)

    def read(self, batch: Batch) -> None:
        config = batch.shard.config
        # Lowering binds a top-level lookup again, once it is known whether the table is trained.
        may_be_trained = not config.read_only or graphs.building_control_flow()
        if not may_be_trained or not self.is_split(config):
            return super().read(batch)

        with self.backend.host_scope():
            work = functools.partial(self._reading, config)
            inputs = [batch.shard.handle, batch.keys.unique]
            values, found = waiting.op(work, inputs, [tf.float32, tf.bool])
        values, found = shaped(values, [None, config.dim]), shaped(found, [None])
        batch.fetched = self.backend.rows_to_device(values, found, batch.most_keys)

    def read_rows(
        self, config: TableConfig, handle: int, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return waiting.complete(self._reading(config, handle, keys))

    def _reading(self, config: TableConfig, handle: int | np.ndarray, keys: np.ndarray) -> Work:
        if config.name not in self.published or not self.is_split(config):
            return engine.read_rows(int(handle), keys)
        return (yield from self.job.shards.read(self.published[config.name], int(handle), keys))

    def obstacle_to_staging(self, config: TableConfig) -> str | None:
        return f"is trained with sync_mode='{self.settings.sync_mode}'"

    # Gradients.

    def gradient_kind(self, config: TableConfig) -> Kind:
        return Kind.REPLICATED if config.replicated else Kind.SHARDED

    def backward(self, tables: Sequence[Sequence[BatchGradient]]) -> list[RowGradient]:
        """One exchange for each transport. A gradient that is LOCAL takes no part in it."""
        configs = [parts[0][0].shard.config for parts in tables]
        sums = [[self._summed(*part) for part in parts] for parts in tables]
        by_transport: dict[Transport, list[tuple[int, int]]] = {}
        for i, config in enumerate(configs):
            if self.gradient_kind(config) is not Kind.LOCAL:
                transport = self._over_mpi if config.replicated else self._for_shards
                by_transport.setdefault(transport, []).extend((i, j) for j in range(len(sums[i])))
        for transport, members in by_transport.items():
            batches = [tables[i][j][0] for i, j in members]
            what = f"the gradient exchange of {names_of(batches)}"
            key = waiting.unique_key("gradients", what, batches[0].key_exchange)
            splits, own = [batch.splits for batch in batches], [sums[i][j] for i, j in members]
            for (i, j), total in zip(members, transport.gradients(key, splits, own)):
                sums[i][j] = total
        return [self._scaled(config, self._merged(own)) for config, own in zip(configs, sums)]

    def _scaled(self, config: TableConfig, gradient: RowGradient) -> RowGradient:
        if not config.averages_over_ranks:
            return gradient
        with self.backend.device_scope():
            return RowGradient(gradient.rows, gradient.values / self.job.size)


def _eviction_vote(shard: TableShard, new: bool | None = None) -> tf.Tensor:
    """Whether this rank wants its replica evicted. The engine keeps that with the table's keys."""
    vote = tf.numpy_function(
        lambda handle: np.bool_(engine.eviction_vote(int(handle), new)), [shard.handle], tf.bool
    )
    return shaped(vote, [])


def _evicts_together(shard: TableShard) -> bool:
    return shard.config.replicated and shard.config.eviction_threshold >= 0


def names_of(batches: Iterable[Batch]) -> str:
    names = list(dict.fromkeys(f"'{batch.shard.config.name}'" for batch in batches))
    return f"table {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

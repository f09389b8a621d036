"""The exact route: each step exchanges keys, then rows, then gradients."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Callable, Sequence

import numpy as np

from mx_rec.backends import npu
from mx_rec.backends.base import Backend, Fetched, FetchRequest
from mx_rec.compat import graphs, tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed import gradient_kind, job, key_exchange, waiting
from mx_rec.distributed.exchanges import CollectiveKey
from mx_rec.distributed.hccl import HcclTransport
from mx_rec.distributed.shards import Shard
from mx_rec.distributed.transport import AllToAllSplits, MpiTransport, Sums, Transport
from mx_rec.distributed.waits import Work
from mx_rec.embedding.route import GroupGradient, Route
from mx_rec.native import engine, ops, rank_ops
from mx_rec.native.library import shaped
from mx_rec.sharding import gradients, links, shares
from mx_rec.sharding.saving import ShardWriter
from mx_rec.v1.graph_model import GraphModel
from mx_rec.v1.lookups import bundling
from mx_rec.v1.lookups.group import Group, bind
from mx_rec.v1.saving import saving

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


class ShardedRoute(Route):
    def __init__(self, backend: Backend, state: GraphModel, settings: Settings) -> None:
        super().__init__(backend)
        self.state, self.settings = state, settings
        self.job = job.current()
        self.shards: dict[str, Shard] = {}
        self.calls: dict[Group, set[str]] = {}  # The `tf.gradients` calls that reached each group.
        self._over_mpi = MpiTransport(self.job, backend)
        self._for_shards: Transport = self._over_mpi
        if backend.name == "ascend":
            self._for_shards = HcclTransport(npu.hccl_ops(), self.job.size, backend)
        pads = self._for_shards is not self._over_mpi and not settings.use_dynamic
        self._links = links.Links(self.job.size, pads)
        self._key_purposes: dict[Group, CollectiveKey] = {}
        self._pending: list[gradients.Pending] = []
        self._read_whole: set[Table] = set()
        saving.of(state).writer = ShardWriter(self.job, self.shards, self.drain())

    def drain(self) -> Callable[[], Work] | None:
        """What must happen before a save."""
        return None

    def is_split(self, options: TableConfig) -> bool:
        """Whether each rank holds only the keys that it owns."""
        return not options.replicated

    def share_of(self, whole: TableConfig) -> TableConfig:
        if not self.is_split(whole):
            return whole
        cache_rows = shares.rows_of_one_rank(whole.cache_rows, self.job.size)
        return dataclasses.replace(whole, cache_rows=cache_rows)

    def bundles(self, groups: Sequence[Group]) -> list[list[Group]]:
        trained = [group for group in groups if group.is_train]
        read = super().bundles([group for group in groups if not group.is_train])
        return (bundling.of_training(trained, self.calls) if trained else []) + read

    def prepare(self, bundle: Sequence[Group]) -> list[ops.Deduplicated]:
        prepared: dict[Group, ops.Deduplicated] = {}
        # An op that took two iterators' keys could move into neither.
        for alike in bundling.joined({group: [group.sources] for group in bundle}):
            prepared.update(zip(alike, super().prepare(alike)))
        for group in bundle:
            if group.is_train and self.is_split(group.table.config):
                prepared[group] = self._group_by_owner(group, prepared[group])
        return [prepared[group] for group in bundle]

    def _group_by_owner(self, group: Group, prepared: ops.Deduplicated) -> rank_ops.ByOwner:
        with self.backend.host_scope():
            return rank_ops.group_by_owner(prepared, self.job.size, self._links.padding(group))

    def by_owner(
        self, group: Group, prepared: ops.Deduplicated
    ) -> tuple[rank_ops.ByOwner, tf.Tensor | None]:
        """For keys that were prepared by hand, it also gives each unique key's new place."""
        if isinstance(prepared, rank_ops.ByOwner):
            return prepared, None
        with self.backend.host_scope():
            own = ops.Deduplicated(
                prepared.unique, prepared.counts, [links.places_in(prepared.unique)]
            )
        grouped = self._group_by_owner(group, own)
        return grouped, grouped.inverse_indices[0]

    def fetch(
        self,
        bundle: Sequence[Group],
        prepared: Sequence[ops.Deduplicated],
        times: Sequence[tf.Tensor],
    ) -> list[Fetched]:
        outgoing, places = [], {}
        for group, keys, time in zip(bundle, prepared, times):
            options, sizes = group.table.config, None
            if not options.replicated:
                keys, places[group] = self.by_owner(group, keys)
                sizes = keys.sizes
            counts = keys.counts if options.keeps_history else None
            outgoing.append(key_exchange.Keys(keys.unique, counts, time, sizes))
        purpose = waiting.unique_key("keys", f"a training lookup of {_names(bundle)}")
        self._key_purposes.update(dict.fromkeys(bundle, purpose))
        incoming = self._exchange_keys(purpose, bundle, outgoing)
        fetched = dict(zip(bundle, self._fetch_owned(bundle, outgoing, incoming)))

        split = [group for group in bundle if not group.table.config.replicated]
        if split:
            purpose = waiting.unique_key("rows", f"the row exchange of {_names(split)}")
            linked, owned = [self._links.of(g) for g in split], [fetched[g] for g in split]
            fetched.update(zip(split, self._for_shards.rows(purpose, linked, owned)))
        for group in bundle:
            if group.table.config.replicated:
                places[group] = links.own_positions(self._links.of(group), self.job.rank)
        return [self._links.arrange(group, fetched[group], places[group]) for group in bundle]

    def _exchange_keys(
        self, purpose: CollectiveKey, bundle: Sequence[Group], outgoing: Sequence[key_exchange.Keys]
    ) -> list[key_exchange.Keys]:
        """The keys arrive once any replica that some rank wants to evict from has been."""
        tables = [t for t in dict.fromkeys(g.table for g in bundle) if _evicts_together(t)]
        with self.backend.host_scope():
            wishes = [_eviction_wish(table) for table in tables]
            incoming, wished = key_exchange.exchange(
                self.job, purpose, outgoing, bundling.is_fed_by_iterator(bundle), wishes
            )
            evicted = [
                graphs.only_if(wished[i], functools.partial(self._evict_now, table))
                for i, table in enumerate(tables)
            ]
            with tf.control_dependencies(evicted):
                return [dataclasses.replace(each, keys=tf.identity(each.keys)) for each in incoming]

    def _evict_now(self, table: Table) -> tf.Tensor:
        with tf.control_dependencies([_eviction_wish(table, False)]):
            return self.backend.evict(table.cache())

    def _fetch_owned(
        self,
        bundle: Sequence[Group],
        outgoing: Sequence[key_exchange.Keys],
        incoming: Sequence[key_exchange.Keys],
    ) -> list[Fetched]:
        with self.backend.host_scope():
            distinct = ops.prepare([ops.KeysToDeduplicate([arrived.keys]) for arrived in incoming])
            requests = []
            for group, arrived, keys in zip(bundle, incoming, distinct):
                counts = arrived.counts
                if group.table.config.keeps_history:
                    counts = tf.unsorted_segment_sum(
                        counts, keys.inverse_indices[0], tf.size(keys.unique)
                    )
                most = self._links.of(group).most_owned
                cache = group.table.cache()
                requests.append(FetchRequest(cache, keys.unique, counts, arrived.times, most))
        owned = self.backend.fetch(requests)
        for group, sent, arrived, keys, rows in zip(bundle, outgoing, incoming, distinct, owned):
            sizes = arrived.sizes if sent.sizes is None else sent.sizes
            self._links.bind(group, sizes, arrived.sizes, keys.inverse_indices[0], rows.rows)
        return owned

    def read(
        self, table: Table, prepared: ops.Deduplicated, most_keys: int | None = None
    ) -> Fetched:
        # Lowering binds a top-level lookup again, once it is known whether the table is trained.
        may_be_trained = not table.config.read_only or graphs.building_control_flow()
        if not may_be_trained or not self.is_split(table.config):
            return super().read(table, prepared, most_keys)
        shards = self.job.shards

        def work(handle: np.ndarray, keys: np.ndarray) -> Work:
            if table.table_name not in self.shards:
                return engine.read_rows(int(handle), keys)
            return (yield from shards.read(self.shards[table.table_name], int(handle), keys))

        with self.backend.host_scope():
            values, found = waiting.op(work, [table.handle, prepared.unique], [tf.float32, tf.bool])
        return Fetched(
            self.backend.to_device(shaped(values, [None, table.dim]), most_keys, 0.0),
            self.backend.to_device(shaped(found, [None]), most_keys, False),
        )

    def gradient(self, table: Table, parts: Sequence[GroupGradient]) -> tuple[tf.Tensor, tf.Tensor]:
        self.note_call(parts)
        pending = gradients.pending(table, parts)
        gradient_kind.tag(
            pending.rows,
            gradient_kind.Kind.REPLICATED
            if table.config.replicated
            else gradient_kind.Kind.SHARDED,
        )
        if graphs.building_control_flow() or all(group.is_lowered for group, _ in parts):
            self._exchange_gradients([pending])
        else:
            self._pending.append(pending)
        return pending.rows, pending.values

    def note_call(self, parts: Sequence[GroupGradient]) -> None:
        for group, _ in parts:
            self.calls.setdefault(group, set()).add(bundling.call_of(parts))

    def scaled(self, table: Table, gradients: tf.Tensor) -> tf.Tensor:
        with self.backend.device_scope():
            return gradients / self.job.size if table.config.averages_over_ranks else gradients

    def _exchange_gradients(self, together: Sequence[gradients.Pending]) -> None:
        by_transport: dict[
            Transport, list[tuple[gradients.Pending, Group, AllToAllSplits, Sums]]
        ] = {}
        for pending in together:
            table = pending.table
            transport = self._over_mpi if table.config.replicated else self._for_shards
            for group, terms in pending.parts:
                own = self.backend.sum_gradients(group.lookups[0].fetched.rows, terms, table.dim)
                entry = (pending, group, self._links.of(group), Sums(*own))
                by_transport.setdefault(transport, []).append(entry)
        totals: dict[gradients.Pending, list[tuple[tf.Tensor, tf.Tensor]]] = {}
        for transport, entries in by_transport.items():
            owners, groups, linked, sums = zip(*entries)
            what, keys = f"the gradient exchange of {_names(groups)}", self._key_purposes
            purpose = waiting.unique_key("gradients", what, keys.get(groups[0]))
            for pending, total in zip(owners, transport.gradients(purpose, linked, sums)):
                totals.setdefault(pending, []).append((total.rows, total.values))
        for pending in together:
            rows, values = self.merged(pending.table, totals[pending])
            bind(pending.rows, rows)
            bind(pending.values, self.scaled(pending.table, values))

    def evict(self, table: Table) -> tf.Tensor:
        """Replicas must evict at the same step, and the ranks' clocks differ. So they do it later."""
        if not _evicts_together(table):
            return super().evict(table)
        with self.backend.host_scope(), tf.control_dependencies([_eviction_wish(table, True)]):
            return tf.identity(tf.constant(0, tf.int64))

    def finish(self, groups: Sequence[Group]) -> None:
        self._read_whole.update(group.table for group in groups if group.table.config.read_only)
        trained = dict.fromkeys(group.table for group in groups if group.is_train)
        self._publish([table for table in trained if table.table_name not in self.shards])
        pending, self._pending = self._pending, []
        for together in gradients.together(pending):
            self._exchange_gradients(together)
        for each in pending:
            if not each.table.config.replicated:
                gradients.warn_of_stock_clipping(each.table, each.values)

    def _publish(self, tables: Sequence[Table]) -> None:
        if not tables:
            return
        for table in tables:
            if table in self._read_whole:
                raise RuntimeError(
                    f"Table '{table.table_name}' got a training lookup after the graph was rewritten "
                    "to only read it. On several ranks, build all its lookups before the rewrite."
                )
            if table.config.replicated or self.is_split(table.config):
                shares.shard(table, self.job.rank, self.job.size)
        ids = {table.table_name: table.config.id for table in tables}
        description = shares.description(self.settings, tables)
        self.shards.update(self.job.shards.publish(ids, self.state, description))

    def on_end(self, session: tf.Session) -> None:
        if self.shards:
            waiting.barrier()


def _eviction_wish(table: Table, new: bool | None = None) -> tf.Tensor:
    """Whether this rank wants its replica evicted. The engine keeps that with the table's keys."""
    wish = tf.numpy_function(
        lambda handle: np.bool_(engine.eviction_wish(int(handle), new)), [table.handle], tf.bool
    )
    return shaped(wish, [])


def _evicts_together(table: Table) -> bool:
    return table.config.replicated and table.config.eviction_threshold >= 0


def _names(groups: Sequence[Group]) -> str:
    names = list(dict.fromkeys(f"'{group.table.table_name}'" for group in groups))
    return f"table {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

"""How keys reach the rank that holds them, and how rows and gradients come back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence, Tuple

from mx_rec import backends
from mx_rec.backends.base import Fetched, FetchRequest, OptimizerSpec, UpdateRequest
from mx_rec.compat import tf
from mx_rec.config import settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed import cards
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.native import ops
from mx_rec.v1.graph_model import GraphModel
from mx_rec.v1.lookups import history
from mx_rec.v1.lookups.group import Group

if TYPE_CHECKING:
    from mx_rec.v1.table import Table

GroupGradient = Tuple[Group, Sequence[ops.LookupGradient]]


class Route:
    """In one process, every key is already where it belongs. Each graph has its own route."""

    def __init__(self, backend: backends.Backend) -> None:
        self.backend = backend

    def share_of(self, whole: TableConfig) -> TableConfig:
        """This rank's part of a table."""
        return whole

    def bundles(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Splits `groups` into those that share their ops. All of a bundle run if one does."""
        bundles: dict[object, list[Group]] = {}
        for group in groups:
            table = group.table
            slots = tuple(slot.name for slot in table.config.layout.slots)
            kind = (table.dim, slots) if table.config.enable_merge else table
            bundles.setdefault((kind, group.is_train, group.sources), []).append(group)
        return list(bundles.values())

    def prepare(self, bundle: Sequence[Group]) -> list[ops.Deduplicated]:
        """Pure ops on the keys alone, which the rewrite moves into the dataset."""
        with self.backend.host_scope():
            prepared = ops.prepare(
                [
                    ops.KeysToDeduplicate(
                        [lookup.keys for lookup in group.lookups],
                        with_counts=group.is_train and group.table.config.keeps_history,
                        read_ahead_table_id=group.table.config.id if group.is_train else 0,
                    )
                    for group in bundle
                ]
            )
            return [history.weighted(group, keys) for group, keys in zip(bundle, prepared)]

    def fetch(
        self,
        bundle: Sequence[Group],
        prepared: Sequence[ops.Deduplicated],
        times: Sequence[tf.Tensor],
    ) -> list[Fetched]:
        return self.backend.fetch(
            [
                FetchRequest(group.table.cache(), keys.unique, keys.counts, time, group.most_keys)
                for group, keys, time in zip(bundle, prepared, times)
            ]
        )

    def read(
        self, table: Table, prepared: ops.Deduplicated, most_keys: int | None = None
    ) -> Fetched:
        return self.backend.read(table.cache(), prepared.unique, most_keys)

    def gradient(self, table: Table, parts: Sequence[GroupGradient]) -> tuple[tf.Tensor, tf.Tensor]:
        """Distinct rows of this rank's cache, and their gradients."""
        sums = [
            self.backend.sum_gradients(group.lookups[0].fetched.rows, terms, table.dim)
            for group, terms in parts
        ]
        return self.merged(table, sums)

    def merged(
        self, table: Table, sums: Sequence[tuple[tf.Tensor, tf.Tensor]]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """One gradient from those of several groups."""
        if len(sums) == 1:
            return sums[0]
        with self.backend.device_scope():
            rows, gradients = (tf.concat(list(column), 0) for column in zip(*sums))
        return self.backend.merge_rows(rows, gradients, table.dim)

    def update(self, rule: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        return self.backend.update(rule, requests)

    def evict(self, table: Table) -> tf.Tensor:
        """Runs between steps. Gives how many keys this rank dropped."""
        return self.backend.evict(table.cache())

    def finish(self, groups: Sequence[Group]) -> None:
        """Called once these groups are lowered, to bind any anchors of the route's own."""

    def on_session(self, session: tf.Session) -> None:
        """Called by GraphModifierHook with each new session."""
        self.backend.on_session(session)

    def on_end(self, session: tf.Session) -> None:
        """Called by GraphModifierHook before a session closes."""


class _Chosen:
    route: Route | None = None


def of(state: GraphModel) -> Route:
    """The graph's route. The settings at its first table choose it."""
    chosen = state.attached(_Chosen)
    if chosen.route is None:
        current = settings.current()
        cards.announce(current.backend)
        backend = backends.choose(
            current.backend,
            not current.use_dynamic,
            current.device,
            preallocate=current.preallocate,
            has_peers=get_rank_size() > 1,
            get_device_id=cards.get_device_id,
        )
        if get_rank_size() == 1:
            chosen.route = Route(backend)
        else:
            from mx_rec.sharding import ROUTES  # They are subclasses of Route.

            chosen.route = ROUTES[current.sync_mode](backend, state, current)
    return chosen.route

"""The step's side of staged swaps. See docs/staged-swaps.md, and ops/engine/staged for the planner."""

from __future__ import annotations

import functools
import secrets
from typing import Callable, Sequence

from mx_rec.backends import channels
from mx_rec.backends.base import Backend, FetchRequest, Routing, StagingOptions, TableShard
from mx_rec.compat import tf
from mx_rec.native import staged_ops
from mx_rec.native.staged_ops import MIRROR, REPLY_SPECS, Lookup

# The host's errors name their cause, so it must give up before the step does.
PATIENCE = 1.5
# The job times the planner's waits for other ranks, and gives one that evaluates or saves more time.
_FOR_PEERS = 7 * 86400.0


class StagedStep:
    """The messages between one planner and the step. Call its methods in their order here."""

    def __init__(
        self,
        backend: Backend,
        options: StagingOptions,
        requests: Sequence[FetchRequest],
        size_of: Callable[[TableShard, int | None], int],
        mode: str,
        routing: Routing | None,
        writes_through: bool = False,
    ) -> None:
        self._requests, shards = requests, [request.shard for request in requests]
        self._routing, peers = routing, None
        if routing is not None:
            own_sizes = list(map(size_of, shards, routing.most_own_keys))
            peers = staged_ops.Peers(routing.name, routing.ranks, own_sizes, routing.pad_to)
        configs = [shard.config for shard in shards]
        transport = channels.choose(backend, options.shared_memory, configs)
        self._spec = staged_ops.PlannerSpec(
            new_prefix(),
            mode,
            [size_of(request.shard, request.most_keys) for request in requests],
            transport.name,
            transport.shared_memory,
            options.device_id,
            options.timeout_seconds,
            writes_through,
            peers,
        )
        with backend.host_scope():
            self.planner = staged_ops.planner([shard.handle for shard in shards], self._spec)
        opened = functools.partial(
            transport.channels, backend, self._spec.prefix, self.planner, options.device_id
        )
        self._channels = opened(PATIENCE * options.timeout_seconds)
        self._for_go = self._channels if routing is None else opened(_FOR_PEERS)

    def begin(self, batch_ids: Sequence[tf.Tensor | None]) -> list[Lookup]:
        """Sends the batch's keys, and reads their plan."""
        groups = [(i, r.keys, r.counts, r.times) for i, r in zip(batch_ids, self._requests)]
        request = staged_ops.begin(groups, self._routing and self._routing.sentinel)
        (self._go,) = self._for_go.call(request, "go", REPLY_SPECS)
        cache_rows = [request.shard.config.cache_rows for request in self._requests]
        with tf.control_dependencies([self._go]):
            message = self._channels.get("lookup", staged_ops.lookup_specs(self._spec, cache_rows))
        self._planned, plans = staged_ops.split_lookup(message, self._spec)
        if self._routing is not None:
            self._routing.routes.extend(staged_ops.split_routes(message, self._spec))
        return [plan._replace(found=plan.found > 0) for plan in plans]

    def swap(self, member: int, plan: Lookup) -> list[tf.Tensor]:
        """Gives each field of this table once the records are in it."""
        victims = None if self._spec.mode == MIRROR else plan.out_rows
        fields = self._requests[member].shard.fields
        return self._channels.swap(member, fields, plan.in_rows, victims)

    def confirm(self, after: Sequence[object]) -> tf.Tensor:
        """Nothing may use the swap's results before this, which fails if they are another batch's."""
        with tf.control_dependencies(after):
            message = staged_ops.swapped(self._go, self._planned)
            return self._channels.call(message, "ack", REPLY_SPECS)[0]

    def noise(self, member: int, rows: tf.Tensor) -> tf.Tensor:
        """On a card: what rounds an update of these rows. See `device_ops.row_noise`."""
        spec = tf.TensorSpec([rows.shape.num_elements()], tf.int64)
        request = staged_ops.noise(member, self._go, rows)
        return self._channels.call(request, f"{member}_noise", [spec])[0]

    def write_back(self, member: int, rows: tf.Tensor, skipped: tf.Tensor | bool) -> tf.Tensor:
        """Gives the host's mirror the records that an update has written."""
        sent = self._channels.swap(member, self._requests[member].shard.fields, None, rows)
        with tf.control_dependencies([field.op for field in sent]):
            message = staged_ops.updated(member, self._go, skipped, rows)
            return self._channels.call(message, "ack", REPLY_SPECS)[0]


def new_prefix() -> str:
    """For channels' names. A card has one space of them, for all graphs."""
    return f"mx_rec_{secrets.token_hex(8)}"

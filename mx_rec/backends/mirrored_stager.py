"""Staged swaps on an Ascend card, where the step must have no host op at all."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Sequence

from mx_rec.backends import packing
from mx_rec.backends.base import (
    Backend,
    FetchRequest,
    ReadRows,
    Routing,
    Stager,
    StagingOptions,
    TableShard,
)
from mx_rec.backends.mirrored_swapper import MirroredSwapper, MirroredUpdate
from mx_rec.backends.read_service import ReadService
from mx_rec.backends.staged import StagedStep
from mx_rec.compat import graphs, plugin, tf, walks
from mx_rec.native import ops
from mx_rec.native.ops import NO_KEY, Fetched
from mx_rec.native.staged_ops import MIRROR


class MirroredStager(Stager):
    """A step writes the records that it updated to a channel, for the host's mirror.

    So a save, an evaluation, an eviction or another rank's request needs no op on the card.
    """

    def __init__(self, backend: Backend, swapper: MirroredSwapper, options: StagingOptions) -> None:
        super().__init__(options)
        self._backend, self._swapper = backend, swapper
        self.built_for_host: set[tf.Operation] = set()
        self._members: dict[str, tuple[StagedStep, int]] = {}
        self._updates: dict[str, MirroredUpdate] = {}
        self._reads: ReadService | None = None
        self._ends: list[tf.Operation] = []

    @property
    def uses_channels(self) -> bool:
        return bool(self.staged or self._reads)

    def keep_in_step(self, name: str, reason: str) -> None:
        if name in self.staged:
            raise RuntimeError(
                f"The swaps of table '{name}' are staged, and now cannot be: it {reason}. Build the "
                "whole model before the rewrite, or call init(swap='in_step')."
            )
        super().keep_in_step(name, reason)

    def request_keys(self, keys: ops.Deduplicated, most_keys: int | None) -> ops.Deduplicated:
        pad, has_counts = self._backend.to_device, keys.counts.shape.num_elements() != 0
        counts = pad(keys.counts, most_keys) if has_counts else keys.counts
        return replace(keys, unique=pad(keys.unique, most_keys, NO_KEY), counts=counts)

    def fetch(
        self, requests: Sequence[FetchRequest], routing: Routing | None = None
    ) -> list[Fetched]:
        backend = self._backend
        step = StagedStep(backend, self.options, requests, self._swapper.size_of, MIRROR, routing)
        fetched = []
        with backend.device_scope():
            for member, plan in enumerate(step.begin([None] * len(requests))):
                config = requests[member].shard.config
                self._members[config.name] = step, member
                fields = step.swap(member, plan)
                with tf.control_dependencies([field.op for field in fields]):
                    cached = packing.widen(tf.gather(fields[0], plan.rows), config.layout.fields[0])
                values = tf.stop_gradient(tf.where_v2(plan.found[:, None], cached, 0.0))
                fetched.append(Fetched(values, plan.found, plan.update_rows))
            confirmed = step.confirm([each.values for each in fetched])
            return [each.after([confirmed]) for each in fetched]

    def adopt(self, name: str) -> Sequence[tf.Tensor]:
        super().adopt(name)
        if name in self._updates:
            self._take_over(self._updates[name])
        return [self._members[name][0].planner]

    def on_update(self, update: MirroredUpdate) -> None:
        name = update.request.shard.config.name
        if name in self._updates:
            self.keep_in_step(name, "has two updates, which only the host can put in order")
        self._updates[name] = update
        if name in self.staged:
            self._take_over(update)
            self.offload([])

    def _take_over(self, update: MirroredUpdate) -> None:
        """The swap has brought the batch's rows up to date, so the update needs nothing of the host."""
        request, backend = update.request, self._backend
        step, member = self._members[request.shard.config.name]
        with graphs.top_level(update.rows.graph), backend.device_scope():
            rows = self._swapper.as_indices(request.shard, request.rows)
            graphs.replace_input(update.rows.op, 0, rows)
            if update.noise is not None:
                graphs.replace_input(update.noise.op, 0, step.noise(member, update.rows))
            for field, refreshed in zip(request.fields, update.refreshed):
                graphs.move_consumers(refreshed, self._swapper.in_place(field, [update.rows]))
            with tf.control_dependencies(update.written):
                stored = step.write_back(member, update.rows, update.skipped)
        graphs.set_control_inputs(update.done, [stored.op])
        self._ends.append(update.done)

    def read(
        self, shard: TableShard, keys: tf.Tensor, most_keys: int | None, read: ReadRows
    ) -> Fetched:
        self._swapper.size_of(shard, most_keys)  # It warns if there is none.
        if self._reads is None:
            self._reads = ReadService(self._backend, self.options)
        return self._reads.add(shard.config, keys, read)

    def offload(self, ends: Sequence[tf.Operation]) -> None:
        """Keys, bags and rates are built for the host, which a step that swaps there needs them on."""
        if self.in_step:
            return
        ours = self.built_for_host
        self._ends += ends

        def later(op: tf.Operation) -> list[tf.Operation]:
            users = [user for tensor in op.outputs for user in tensor.consumers()]
            return [*users, *graphs.control_consumers(op)]

        updated = [update.done for update in self._updates.values()]
        for op in [*self._step(), *walks.reach(updated, later)]:
            if op in ours and not _needs_host(op):
                graphs.clear_flag(op, plugin.STAYS_ON_HOST)
                ours.remove(op)

    def host_ops(self) -> list[tf.Operation]:
        """Those that a staged step waits for. A hook may add some after the rewrite."""
        return [op for op in self._step() if op in self.built_for_host and _needs_host(op)]

    def _step(self) -> Iterable[tf.Operation]:
        return walks.reach(self._ends, lambda op: [] if _needs_host(op) else walks.before(op))


def _needs_host(op: tf.Operation) -> bool:
    is_on_host = plugin.STAYS_ON_HOST in op.node_def.attr
    return is_on_host and (op.type.startswith("MxRec") or "PyFunc" in op.type)

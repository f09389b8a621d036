"""The routes on which a step does not wait for the other ranks' steps. `is_dp` tables stay exact."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Callable, Sequence

import numpy as np

from mx_rec.backends.base import Backend, Fetched
from mx_rec.compat import graphs, tf
from mx_rec.compat.variables import buffer_of
from mx_rec.config.settings import Settings
from mx_rec.distributed import gradient_kind, waiting
from mx_rec.distributed.shards import Address
from mx_rec.distributed.waits import Work
from mx_rec.embedding.route import GroupGradient, Route
from mx_rec.native import ops, rank_ops
from mx_rec.sharding.sync import ShardedRoute
from mx_rec.v1.graph_model import GraphModel
from mx_rec.v1.lookups import bundling
from mx_rec.v1.lookups.group import Group

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


class RelaxedRoute(ShardedRoute, abc.ABC):
    def __init__(self, backend: Backend, state: GraphModel, settings: Settings) -> None:
        if backend.name != "cpu":
            raise ValueError(
                f"sync_mode={settings.sync_mode!r} changes rows outside the step, which needs the "
                f"cache in host memory, and the backend is {backend.name!r}. Pass backend='cpu' or "
                "sync_mode='sync' to init."
            )
        super().__init__(backend, state, settings)
        self._step_begun: tf.Tensor | None = None
        self._bound: set[Table] = set()

    @abc.abstractmethod
    def begin_step(self, run: int) -> Work:
        """Before any lookup of a step."""

    @abc.abstractmethod
    def fetch_relaxed(
        self,
        bundle: Sequence[Group],
        prepared: Sequence[ops.Deduplicated],
        times: Sequence[tf.Tensor],
    ) -> list[Fetched]:
        """As `fetch`, for tables that are not replicated."""

    def drain(self) -> Callable[[], Work]:
        return self.job.drain

    def bundles(self, groups: Sequence[Group]) -> list[list[Group]]:
        return [
            alike
            for bundle in super().bundles(groups)
            for alike in bundling.joined({g: [g.table.config.replicated] for g in bundle})
        ]

    def fetch(
        self,
        bundle: Sequence[Group],
        prepared: Sequence[ops.Deduplicated],
        times: Sequence[tf.Tensor],
    ) -> list[Fetched]:
        if bundle[0].table.config.replicated:
            return super().fetch(bundle, prepared, times)
        with self.backend.host_scope():
            return self.fetch_relaxed(bundle, prepared, times)

    def step_begun(self, bundle: Sequence[Group]) -> tf.Tensor:
        """It needs no input, so a rank that has run out of it still takes part in a barrier."""

        def work(run: int) -> Work:
            yield from self.begin_step(run)
            return [np.bool_(True)]

        if self._step_begun is None:
            listener = self.job.clock.step_listener()
            self._all_bound = tf.no_op(name="bound")
            sentinel = rank_ops.sentinel(listener.id, until_run_ends=True)
            with tf.control_dependencies([self._all_bound]):
                (self._step_begun,) = waiting.op(work, [], [tf.bool], listener, sentinel)
        for table in dict.fromkeys(group.table for group in bundle):
            if table not in self._bound:
                self._bound.add(table)
                planes = [buffer_of(plane) for plane in table.cache().planes]
                graphs.add_control_input(self._all_bound, rank_ops.bind(table.handle, planes).op)
        return self._step_begun

    def with_input(
        self,
        bundle: Sequence[Group],
        work: Callable[..., Work],
        inputs: Sequence[tf.Tensor],
        dtypes: Sequence[tf.DType],
    ) -> list[tf.Tensor]:
        """As `waiting.op`. A run that does not get to it has run out of input."""
        listener = self.job.clock.input_listener(bundling.is_fed_by_iterator(bundle))
        sentinel, runs = rank_ops.sentinel(listener.id), self.job.runs

        def noted(run: int, *arrays: np.ndarray) -> Work:
            runs.last_with_input = run
            return work(run, *arrays)

        with tf.control_dependencies([self.step_begun(bundle)]):
            return waiting.op(noted, inputs, dtypes, listener, sentinel)

    def address(self, table: Table, handle: np.ndarray) -> Address:
        return self.shards[table.table_name].address(int(handle))

    def gradient(self, table: Table, parts: Sequence[GroupGradient]) -> tuple[tf.Tensor, tf.Tensor]:
        if table.config.replicated:
            return super().gradient(table, parts)
        self.note_call(parts)
        rows, values = Route.gradient(self, table, parts)
        gradient_kind.tag(rows, gradient_kind.Kind.LOCAL)
        return rows, self.scaled(table, values)

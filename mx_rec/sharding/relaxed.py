"""Strategies in which a step does not wait for the other ranks' steps. `is_dp` tables stay exact."""

from __future__ import annotations

import abc
from typing import Callable, Sequence

import numpy as np

from mx_rec.backends.base import Backend
from mx_rec.compat import graphs, tf
from mx_rec.compat.variables import buffer_of
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed import waiting
from mx_rec.distributed.gradient_kind import Kind
from mx_rec.distributed.shards import Address
from mx_rec.distributed.waits import Work
from mx_rec.embedding.batch import Batch
from mx_rec.native import rank_ops
from mx_rec.sharding.sync import SyncSharding


class RelaxedSharding(SyncSharding, abc.ABC):
    def __init__(self, backend: Backend, settings: Settings) -> None:
        if not backend.cache_on_host:
            raise ValueError(
                f"sync_mode={settings.sync_mode!r} changes rows outside the step, which needs the "
                f"cache in host memory, and the backend is {backend.name!r}. Pass backend='cpu' or "
                "sync_mode='sync' to init."
            )
        super().__init__(backend, settings)
        self.by_mean = settings.gradient_merge == "mean"
        self._step_begun: tf.Tensor | None = None
        self._bound: set[str] = set()

    @abc.abstractmethod
    def begin_step(self, run: int) -> Work:
        """Before any lookup of a step."""

    @abc.abstractmethod
    def fetch_relaxed(self, batches: Sequence[Batch]) -> None:
        """As `fetch`, for tables that are not replicated."""

    def drain(self) -> Work:
        return self.job.drain()

    def gradient_kind(self, config: TableConfig) -> Kind:
        return Kind.REPLICATED if config.replicated else Kind.LOCAL

    def fetch(self, batches: Sequence[Batch]) -> None:
        """Either all of them are replicated, or none is."""
        if batches[0].shard.config.replicated:
            return super().fetch(batches)
        with self.backend.host_scope():
            self.fetch_relaxed(batches)

    def step_begun(self, batches: Sequence[Batch]) -> tf.Tensor:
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
        for shard in (batch.shard for batch in batches):
            if shard.config.name not in self._bound:
                self._bound.add(shard.config.name)
                bound = rank_ops.bind(shard.handle, [buffer_of(field) for field in shard.fields])
                graphs.add_control_input(self._all_bound, bound.op)
        return self._step_begun

    def with_input(
        self,
        batches: Sequence[Batch],
        work: Callable[[list[Address], Sequence[Sequence[np.ndarray]]], Work],
        inputs: Sequence[Sequence[tf.Tensor]],
        dtypes: Sequence[tf.DType],
    ) -> list[tf.Tensor]:
        """An op that gives `work` each batch's address, and the values of each one's `inputs`.

        A run that does not get to it has run out of input.
        """
        listener = self.job.clock.input_listener(any(batch.from_iterator for batch in batches))
        names, step = [batch.shard.config.name for batch in batches], 1 + len(inputs[0])

        def noted(run: int, *arrays: np.ndarray) -> Work:
            self.job.runs.last_with_input = run
            addresses = list(map(self.address, names, arrays[::step]))
            own = [arrays[start + 1 : start + step] for start in range(0, len(arrays), step)]
            return (yield from work(addresses, own))

        flat = [each for batch, own in zip(batches, inputs) for each in (batch.shard.handle, *own)]
        sentinel = rank_ops.sentinel(listener.id)
        with tf.control_dependencies([self.step_begun(batches)]):
            return waiting.op(noted, flat, dtypes, listener, sentinel)

    def address(self, name: str, handle: np.ndarray) -> Address:
        return self.published[name].address(int(handle))

"""The route of "half_async" and "async": owners serve rows as asked, and gradients are queued."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Sequence

import numpy as np

from mx_rec.backends.base import Backend, Fetched, OptimizerSpec, UpdateRequest
from mx_rec.compat import tf
from mx_rec.config.settings import Settings
from mx_rec.distributed import waiting
from mx_rec.distributed.gradient_queue import Gradient, PullRequest
from mx_rec.distributed.waits import Work
from mx_rec.native import engine, ops
from mx_rec.native.library import shaped
from mx_rec.sharding.relaxed import RelaxedRoute
from mx_rec.v1.graph_model import GraphModel
from mx_rec.v1.lookups.group import Group

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


class AsyncRoute(RelaxedRoute):
    """A gradient's rows are places among the keys that its table was asked for in this run."""

    def __init__(self, backend: Backend, state: GraphModel, settings: Settings) -> None:
        super().__init__(backend, state, settings)
        self._queue = self.job.gradient_queue
        self._queue.start()
        self._keys: dict[str, np.ndarray] = {}

    def begin_step(self, run: int) -> Work:
        self._keys = {}
        every = self.settings.sync_every_steps if self.settings.sync_mode == "half_async" else None
        yield from self.job.clock.begin_step(run, every, self._queue.flush)

    def fetch_relaxed(
        self,
        bundle: Sequence[Group],
        prepared: Sequence[ops.Deduplicated],
        times: Sequence[tf.Tensor],
    ) -> list[Fetched]:
        tables, count = [group.table for group in bundle], len(bundle)

        def work(run: int, *arrays: np.ndarray) -> Work:
            wanted = [
                PullRequest(
                    self.address(table, handle), keys, counts, sizes, engine.time_of(stamps)
                )
                for table, (handle, keys, counts, sizes, stamps) in zip(
                    tables, zip(*[iter(arrays)] * 5)
                )
            ]
            pulled = yield from self._queue.pull(wanted)
            rows = map(self._enter, tables, (each.keys for each in wanted), pulled[count:])
            return [*pulled, *rows]

        grouped = [self.by_owner(group, keys) for group, keys in zip(bundle, prepared)]
        inputs = []
        for table, (keys, _), time in zip(tables, grouped, times):
            inputs += [table.handle, keys.unique, keys.counts, keys.sizes, time]
        dtypes = [dtype for dtype in (tf.float32, tf.bool, tf.int32) for _ in bundle]
        outputs, fetched = self.with_input(bundle, work, inputs, dtypes), []
        for i, (table, (_, places)) in enumerate(zip(tables, grouped)):
            shapes = ([None, table.dim], [None], [None])
            parts = [shaped(output, shape) for output, shape in zip(outputs[i::count], shapes)]
            fetched.append(Fetched(*(p if places is None else tf.gather(p, places) for p in parts)))
        return fetched

    def _enter(self, table: Table, keys: np.ndarray, found: np.ndarray) -> np.ndarray:
        with self.job.comm.lock:
            earlier = self._keys.get(table.table_name)
            if earlier is None:
                known, places = keys, np.arange(keys.size, dtype=np.int32)
            else:
                known, places = engine.distinct(np.concatenate([earlier, keys]))
                places = places[earlier.size :]
            self._keys[table.table_name] = known
        if table.config.padding_keys:
            found = found & ~np.isin(keys, table.config.padding_keys)
        return np.where(found, places, np.int32(-1))

    def update(self, rule: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        exact = [each for each in requests if self.state.tables[each.cache.name].config.replicated]
        done = [super().update(rule, exact)] if exact else []
        with self.backend.host_scope():
            return tf.group(
                done + [self._put(rule, each) for each in requests if each not in exact]
            )

    def _put(self, rule: OptimizerSpec, request: UpdateRequest) -> tf.Tensor:
        table, settings = self.state.tables[request.cache.name], self.settings
        fields = tuple(request.cache.places)

        def work(handle: np.ndarray, *arrays: np.ndarray) -> Work:
            parameters, rows, values = arrays
            keys = self._keys.get(table.table_name, np.empty(0, np.int64))
            if rows.size and not 0 <= rows.min() <= rows.max() < keys.size:
                raise ValueError(
                    f"A gradient of table '{table.table_name}' names rows that this run did not look "
                    "up. Run the lookup and its update in the same Session.run."
                )
            by_mean, address = settings.gradient_merge == "mean", self.address(table, handle)
            sent = dataclasses.replace(rule, parameters=parameters.tolist())
            gradient = Gradient(address, sent, fields, keys[rows], values, by_mean)
            yield from self._queue.put(gradient, settings.gradient_queue_size)
            return [np.bool_(True)]

        inputs = [table.handle, tf.stack(list(rule.parameters)), request.rows, request.gradients]
        return waiting.op(work, inputs, [tf.bool])[0]

    def finish(self, groups: Sequence[Group]) -> None:
        for table in dict.fromkeys(g.table for g in groups if not g.table.config.replicated):
            if any(op.type in ("MxRecLease", "MxRecAccumulate") for op in table.handle.consumers()):
                raise ValueError(
                    f"With sync_mode={self.settings.sync_mode!r} the owners of table "
                    f"'{table.table_name}' apply its gradients outside the graph, so it needs a "
                    "built-in optimizer from mx_rec.optimizers, with no accumulation. Use one, or "
                    "the mode 'sync' or 'geo'."
                )
        super().finish(groups)

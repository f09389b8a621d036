"""The routes on which a step does not wait for the other ranks' steps. `is_dp` tables stay exact."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Callable, Sequence

import numpy as np

from mx_rec.backends.base import Backend, Fetched, Rule, UpdateRequest
from mx_rec.compat import graphs, tf
from mx_rec.compat.variables import buffer_of
from mx_rec.core.graph_state import GraphState
from mx_rec.core.group import Group
from mx_rec.core.options import TableOptions
from mx_rec.core.route import GroupGradient, Route
from mx_rec.core.settings import Settings
from mx_rec.core.sharding import bundling
from mx_rec.core.sharding.sync import ShardedRoute
from mx_rec.distributed import gradient_queue, marks, waiting
from mx_rec.distributed.draining import Drains
from mx_rec.distributed.geo import Differences, Touched
from mx_rec.distributed.gradient_queue import Gradient, GradientQueue, Wanted
from mx_rec.distributed.keys import latest
from mx_rec.distributed.pace import Pace
from mx_rec.distributed.runs import Runs
from mx_rec.distributed.shards import Address
from mx_rec.distributed.waiting import Work
from mx_rec.native import engine, ops, rank_ops
from mx_rec.native.library import shaped

if TYPE_CHECKING:
    from mx_rec.core.table import Table


class RelaxedRoute(ShardedRoute, abc.ABC):
    def __init__(self, backend: Backend, state: GraphState, settings: Settings) -> None:
        if backend.name != "cpu":
            raise ValueError(
                f"sync_mode={settings.sync_mode!r} changes rows outside the step, which needs the "
                f"cache in host memory, and the backend is {backend.name!r}. Pass backend='cpu' or "
                "sync_mode='sync' to init."
            )
        super().__init__(backend, state, settings)
        self.pace = self.job.part(Pace)
        self._step_begun: tf.Tensor | None = None
        self._bound: set[Table] = set()

    @abc.abstractmethod
    def begin_step(self, run: int) -> Work:
        """Before any lookup of a step."""

    @abc.abstractmethod
    def fetch_relaxed(
        self, bundle: Sequence[Group], prepared: Sequence[ops.Prepared], times: Sequence[tf.Tensor]
    ) -> list[Fetched]:
        """As `fetch`, for tables that are not replicated."""

    def drain(self) -> Callable[[], Work]:
        return self.job.part(Drains).drain

    def bundles(self, groups: Sequence[Group]) -> list[list[Group]]:
        return [
            alike
            for bundle in super().bundles(groups)
            for alike in bundling.joined({g: [g.table.options.replicated] for g in bundle})
        ]

    def fetch(
        self, bundle: Sequence[Group], prepared: Sequence[ops.Prepared], times: Sequence[tf.Tensor]
    ) -> list[Fetched]:
        if bundle[0].table.options.replicated:
            return super().fetch(bundle, prepared, times)
        with self.backend.host_scope():
            return self.fetch_relaxed(bundle, prepared, times)

    def step_begun(self, bundle: Sequence[Group]) -> tf.Tensor:
        """It needs no input, so a rank that has run out of it still takes part in a barrier."""

        def work(run: int) -> Work:
            yield from self.begin_step(run)
            return [np.bool_(True)]

        if self._step_begun is None:
            watcher = self.pace.step_watcher()
            self._all_bound = tf.no_op(name="bound")
            token = watcher.token(until_run_ends=True)
            with tf.control_dependencies([self._all_bound]):
                (self._step_begun,) = waiting.op(work, [], [tf.bool], watcher, token)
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
        watcher = self.pace.input_watcher(bundling.is_fed_by_iterator(bundle))
        token, runs = watcher.token(), self.job.part(Runs)

        def noted(run: int, *arrays: np.ndarray) -> Work:
            runs.last_with_input = run
            return work(run, *arrays)

        with tf.control_dependencies([self.step_begun(bundle)]):
            return waiting.op(noted, inputs, dtypes, watcher, token)

    def address(self, table: Table, handle: np.ndarray) -> Address:
        return self.shards[table.table_name].address(int(handle))

    def gradient(self, table: Table, parts: Sequence[GroupGradient]) -> tuple[tf.Tensor, tf.Tensor]:
        if table.options.replicated:
            return super().gradient(table, parts)
        self.note_call(parts)
        rows, values = Route.gradient(self, table, parts)
        marks.mark(rows, marks.Kind.OWN)
        return rows, self.scaled(table, values)


class AsyncRoute(RelaxedRoute):
    """A gradient's rows are places among the keys that its table was asked for in this run."""

    def __init__(self, backend: Backend, state: GraphState, settings: Settings) -> None:
        super().__init__(backend, state, settings)
        self._queue = self.job.part(GradientQueue)
        self._keys: dict[str, np.ndarray] = {}

    def begin_step(self, run: int) -> Work:
        self._keys = {}
        every = self.settings.sync_every_steps if self.settings.sync_mode == "half_async" else None
        yield from self.pace.begin_step(run, every, self._queue.flush)

    def fetch_relaxed(
        self, bundle: Sequence[Group], prepared: Sequence[ops.Prepared], times: Sequence[tf.Tensor]
    ) -> list[Fetched]:
        tables, count = [group.table for group in bundle], len(bundle)

        def work(run: int, *arrays: np.ndarray) -> Work:
            wanted = [
                Wanted(self.address(table, handle), keys, counts, sizes, latest(stamps))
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
        with self.job.lock:
            earlier = self._keys.get(table.table_name)
            if earlier is None:
                known, places = keys, np.arange(keys.size, dtype=np.int32)
            else:
                known, places = engine.distinct(np.concatenate([earlier, keys]))
                places = places[earlier.size :]
            self._keys[table.table_name] = known
        if table.options.padding_keys:
            found = found & ~np.isin(keys, table.options.padding_keys)
        return np.where(found, places, np.int32(-1))

    def update(self, rule: Rule, requests: Sequence[UpdateRequest]) -> tf.Operation:
        exact = [each for each in requests if self.state.tables[each.cache.name].options.replicated]
        done = [super().update(rule, exact)] if exact else []
        with self.backend.host_scope():
            return tf.group(
                done + [self._put(rule, each) for each in requests if each not in exact]
            )

    def _put(self, rule: Rule, request: UpdateRequest) -> tf.Tensor:
        table, settings = self.state.tables[request.cache.name], self.settings
        sent = gradient_queue.Rule(
            int(rule.algorithm), rule.skip_non_finite, tuple(request.cache.places)
        )

        def work(handle: np.ndarray, *arrays: np.ndarray) -> Work:
            parameters, rows, values = arrays
            keys = self._keys.get(table.table_name, np.empty(0, np.int64))
            if rows.size and not 0 <= rows.min() <= rows.max() < keys.size:
                raise ValueError(
                    f"A gradient of table '{table.table_name}' names rows that this run did not look "
                    "up. Run the lookup and its update in the same Session.run."
                )
            by_mean, address = settings.gradient_merge == "mean", self.address(table, handle)
            gradient = Gradient(address, sent, parameters, keys[rows], values, by_mean)
            yield from self._queue.put(gradient, settings.gradient_queue_size)
            return [np.bool_(True)]

        inputs = [table.handle, tf.stack(list(rule.parameters)), request.rows, request.gradients]
        return waiting.op(work, inputs, [tf.bool])[0]

    def finish(self, groups: Sequence[Group]) -> None:
        for table in dict.fromkeys(g.table for g in groups if not g.table.options.replicated):
            if any(op.type in ("MxRecLease", "MxRecAccumulate") for op in table.handle.consumers()):
                raise ValueError(
                    f"With sync_mode={self.settings.sync_mode!r} the owners of table "
                    f"'{table.table_name}' apply its gradients outside the graph, so it needs a "
                    "built-in optimizer from mx_rec.optimizers, with no accumulation. Use one, or "
                    "the mode 'sync' or 'geo'."
                )
        super().finish(groups)


class GeoRoute(RelaxedRoute):
    def __init__(self, backend: Backend, state: GraphState, settings: Settings) -> None:
        super().__init__(backend, state, settings)
        self._differences = self.job.part(Differences)

    def is_split(self, options: TableOptions) -> bool:
        return False

    def begin_step(self, run: int) -> Work:
        def flush() -> Work:
            self._differences.close_windows()
            yield from ()

        if (yield from self.pace.begin_step(run, self.settings.sync_every_steps, flush)):
            self._differences.take_in()

    def fetch_relaxed(
        self, bundle: Sequence[Group], prepared: Sequence[ops.Prepared], times: Sequence[tf.Tensor]
    ) -> list[Fetched]:
        tables, by_mean = [g.table for g in bundle], self.settings.gradient_merge == "mean"

        def work(run: int, *arrays: np.ndarray) -> Work:
            for table, (handle, stamps, *touched) in zip(tables, zip(*[iter(arrays)] * 6)):
                address = self.address(table, handle)
                self._differences.note(address, Touched(*touched), latest(stamps), by_mean)
            yield from ()
            return [np.bool_(True)]

        with tf.control_dependencies([self.step_begun(bundle)]):
            fetched = Route.fetch(self, bundle, prepared, times)
        inputs = []
        for table, keys, time, rows in zip(tables, prepared, times, fetched):
            counts = keys.counts if table.options.keeps_history else ops.empty(tf.int32)
            inputs += [table.handle, time, keys.unique, counts, rows.values, rows.found]
        with tf.control_dependencies(self.with_input(bundle, work, inputs, [tf.bool])):
            return [Fetched(*map(tf.identity, (f.values, f.found, f.rows))) for f in fetched]

    def evict(self, table: Table) -> tf.Tensor:
        """A key that leaves and comes back must not be compared with its old row."""
        with self.backend.host_scope():
            closed = tf.numpy_function(self._differences.close_windows, [], [])
        with tf.control_dependencies([closed]):
            return super().evict(table)

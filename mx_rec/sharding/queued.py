"""The strategy of "half_async" and "async": owners serve rows as asked, and gradients are queued."""

from __future__ import annotations

import dataclasses
from typing import Sequence

import numpy as np

from mx_rec.backends.base import Backend, OptimizerSpec, UpdateRequest
from mx_rec.compat import tf
from mx_rec.config.settings import Settings
from mx_rec.config.table import TableConfig
from mx_rec.distributed import waiting
from mx_rec.distributed.gradient_queue import Gradient, PullRequest
from mx_rec.distributed.shards import Address
from mx_rec.distributed.waits import Work
from mx_rec.distributed.wire import RowFormat
from mx_rec.embedding.batch import Batch
from mx_rec.native import engine, ops
from mx_rec.native.library import shaped
from mx_rec.sharding import shares
from mx_rec.sharding.relaxed import RelaxedSharding


class AsyncSharding(RelaxedSharding):
    """A gradient's rows are indices into the keys that its table was asked for in this run."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        super().__init__(backend, settings)
        self._queue = self.job.gradient_queue
        self._queue.start()
        self._keys: dict[str, np.ndarray] = {}

    def begin_step(self, run: int) -> Work:
        self._keys = {}
        every = self.settings.sync_every_steps if self.settings.sync_mode == "half_async" else None
        yield from self.job.clock.begin_step(run, every, self._queue.flush)

    def fetch_relaxed(self, batches: Sequence[Batch]) -> None:
        configs, count = [batch.shard.config for batch in batches], len(batches)
        formats = [RowFormat(shares.row_dtype(self.settings, each), each.dim) for each in configs]

        def work(addresses: list[Address], arrays: Sequence[Sequence[np.ndarray]]) -> Work:
            wanted = [
                PullRequest(address, keys, counts, sizes, engine.time_of(times), form, *strings)
                for address, form, (keys, counts, sizes, times, *strings) in zip(
                    addresses, formats, arrays
                )
            ]
            pulled = yield from self._queue.pull(wanted)
            rows = map(self._enter, configs, (each.keys for each in wanted), pulled[count:])
            return [*pulled, *rows]

        inputs = [[b.keys.unique, b.keys.counts, b.keys.sizes, b.times] for b in batches]
        if any(batch.strings for batch in batches):
            none = ops.empty(tf.int64), tf.zeros([self.job.size], tf.int32)
            inputs = [[*own, *(b.packed_strings or none)] for own, b in zip(inputs, batches)]
        dtypes = [dtype for dtype in (tf.float32, tf.bool, tf.int32) for _ in batches]
        outputs = self.with_input(batches, work, inputs, dtypes)
        for i, batch in enumerate(batches):
            shapes = [None, configs[i].dim], [None], [None]
            batch.fetched = ops.Fetched(*map(shaped, outputs[i::count], shapes))

    def _enter(self, config: TableConfig, keys: np.ndarray, found: np.ndarray) -> np.ndarray:
        with self.job.comm.lock:
            earlier = self._keys.get(config.name)
            if earlier is None:
                known, indices = keys, np.arange(keys.size, dtype=np.int32)
            else:
                known, indices = engine.distinct(np.concatenate([earlier, keys]))
                indices = indices[earlier.size :]
            self._keys[config.name] = known
        if config.padding_keys:
            found = found & ~np.isin(keys, config.padding_keys)
        return np.where(found, indices, np.int32(-1))

    def update(self, spec: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        exact = [each for each in requests if each.shard.config.replicated]
        done = [super().update(spec, exact)] if exact else []
        with self.backend.host_scope():
            return tf.group(done + [self._put(spec, r) for r in requests if r not in exact])

    def _put(self, spec: OptimizerSpec, request: UpdateRequest) -> tf.Tensor:
        name, fields = request.shard.config.name, tuple(request.field_indices)
        row_format = RowFormat(self.exchange_dtype, request.shard.config.dim)

        def work(handle: np.ndarray, *arrays: np.ndarray) -> Work:
            parameters, rows, values = arrays
            keys = self._keys.get(name, np.empty(0, np.int64))
            if rows.size and not 0 <= rows.min() <= rows.max() < keys.size:
                raise ValueError(
                    f"A gradient of table '{name}' names rows that this run did not look up. Run "
                    "the lookup and its update in the same Session.run."
                )
            sent = dataclasses.replace(spec, parameters=parameters.tolist())
            address = self.address(name, handle)
            gradient = Gradient(address, sent, fields, keys[rows], values, self.by_mean, row_format)
            yield from self._queue.put(gradient, self.settings.gradient_queue_size)
            return [np.bool_(True)]

        parameters = tf.stack(list(spec.parameters))
        inputs = [request.shard.handle, parameters, request.rows, request.gradients]
        return waiting.op(work, inputs, [tf.bool])[0]

    def check(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            config = batch.shard.config
            users = () if batch.handle is None or config.replicated else batch.handle.consumers()
            if any(op.type in ("MxRecLease", "MxRecAccumulate") for op in users):
                raise ValueError(
                    f"With sync_mode={self.settings.sync_mode!r} the owners of table "
                    f"'{config.name}' apply its gradients outside the graph, so it needs a "
                    "built-in optimizer from mx_rec.optimizers, with no accumulation. Use one, or "
                    "the mode 'sync' or 'geo'."
                )

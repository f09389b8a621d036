"""A GPU, or any device on which TensorFlow runs each op by itself. Ops take a lock on the cache.

See ops/engine/device/device_cache.h.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator, Sequence

from mx_rec.backends import packing
from mx_rec.backends.base import (
    Backend,
    FetchRequest,
    OptimizerSpec,
    Routing,
    Stager,
    StagingOptions,
    TableShard,
    UpdateRequest,
)
from mx_rec.backends.device_swapper import DeviceSwapper
from mx_rec.backends.placement import Placement
from mx_rec.backends.staged import StagedStep
from mx_rec.backends.stock_kernels import StockKernels
from mx_rec.compat import devices, graphs, tf
from mx_rec.compat.variables import buffer_of
from mx_rec.native import device_ops, ops
from mx_rec.native.device_ops import UNPADDED, sized
from mx_rec.native.ops import Fetched
from mx_rec.native.staged_ops import VICTIMS

# A save copies the cache in pieces, each of which the device has to hold beside it.
LEAST_PIECE_BYTES = 64 * 2**20
_MOST_PIECES = 16


class GpuBackend(Backend):
    name = "gpu"

    def __init__(
        self, device: str, static_shapes: bool, has_peers: bool, options: StagingOptions
    ) -> None:
        super().__init__(device, static_shapes)
        self.kernels = kernels = StockKernels(self)
        # A rank answers its peers from a thread that has no session to reach the device with.
        self.swapper: LockingSwapper = LockingSwapper(self, kernels, writes_through=has_peers)
        self.stager = LockingStager(self, options)
        self.swapper.keep_in_step = self.stager.keep_in_step


class LockingStager(Stager):
    """The victims go to the host over a channel. Reads and updates are those of `LockingSwapper`."""

    def __init__(self, backend: GpuBackend, options: StagingOptions) -> None:
        super().__init__(options)
        self._backend = backend

    def fetch(
        self, requests: Sequence[FetchRequest], routing: Routing | None = None
    ) -> list[Fetched]:
        backend, swapper = self._backend, self._backend.swapper
        step = StagedStep(
            backend,
            self.options,
            requests,
            swapper.size_of,
            VICTIMS,
            routing,
            swapper.writes_through,
        )
        inputs = [tensor for each in requests for tensor in (each.keys, each.counts, each.times)]
        with contextlib.ExitStack() as stack:
            locks = [stack.enter_context(swapper.locked(each.shard, inputs)) for each in requests]
            fetched = []
            for member, plan in enumerate(step.begin([each.batch[1:] for each in requests])):
                with tf.control_dependencies([field.op for field in step.swap(member, plan)]):
                    values = swapper.values_at(requests[member].shard, plan.rows, plan.found)
                fetched.append(Fetched(values, plan.found, plan.update_rows))
            confirmed = step.confirm([each.values for each in fetched])
        done = [swapper.unlock(lock, [confirmed]) for lock in locks]
        with backend.device_scope():
            return [each.after(done) for each in fetched]


class LockingSwapper(DeviceSwapper):
    def __init__(self, placement: Placement, kernels: StockKernels, writes_through: bool) -> None:
        super().__init__(placement, kernels, has_spare_row=placement.static_shapes)
        self.writes_through = writes_through  # Each update reaches the host's copy too.

    def _fetch_table(self, requests: Sequence[FetchRequest], sizes: Sequence[int]) -> list[Fetched]:
        shard, batch = requests[0].shard, requests[0].batch
        groups = [(each.keys, each.counts, each.times) for each in requests]
        widths = shard.config.layout.widths
        moves = min(sum(sizes), shard.config.cache_rows) if min(sizes) >= 0 else UNPADDED
        with self.locked(shard, [tensor for group in groups for tensor in group]) as lock:
            plan = device_ops.plan_swap(batch, self.writes_through, sizes, groups)
            victims = self._records_at(shard.fields, sized(plan.victim_rows, moves))
            records = sized(
                device_ops.swap_records(shard.handle, plan, victims), moves, sum(widths)
            )
            rows = sized(plan.incoming_rows, moves)
            with self._on.device_scope():
                written = self._kernels.scatter(shard.fields, rows, tf.split(records, widths, 1))
            with tf.control_dependencies(written):
                confirmed = device_ops.confirm_swap(shard.handle, plan)
                fetched = []
                for size, parts in zip(sizes, plan.groups):
                    rows, update_rows, found = (sized(part, size) for part in parts)
                    fetched.append(Fetched(self.values_at(shard, rows, found), found, update_rows))
        done = self.unlock(lock, [confirmed, *(each.values for each in fetched)])
        with self._on.device_scope():
            return [each.after([done]) for each in fetched]

    def read(self, shard: TableShard, keys: tf.Tensor, most_keys: int | None) -> Fetched:
        size = self.size_of(shard, most_keys)
        if not devices.CAPTURES_STAY_ON_DEVICE:
            _refuse_in_function(shard, "read", "compute the keys outside it")
        with self.locked(shard, [keys]) as lock:
            stored, found, rows, is_cached = device_ops.read_uncached(
                shard.handle, keys, size, shard.config.layout.widths[0]
            )
            values = self.values_at(shard, rows, is_cached, stored)
        done = self.unlock(lock, [values])
        with self._on.device_scope():
            return Fetched(values, found).after([done])

    def _update_table(self, spec: OptimizerSpec, request: UpdateRequest) -> tf.Operation:
        shard = request.shard
        _refuse_in_function(
            shard, "update", "skip bad updates with the optimizer's skip_non_finite"
        )
        # Waiting for the gradients on the host must not bring them there.
        with self._on.device_scope(), tf.control_dependencies([tf.identity(request.gradients)]):
            ready = tf.identity(request.rows)
        with self.locked(shard, [ready, *spec.parameters]) as lock:
            lease, rows = device_ops.begin_update(
                request.batch, ready, self._on.static_shapes, spec.algorithm, spec.parameters
            )
            old = self._kernels.gather([buffer_of(field) for field in request.fields], rows)
            weights, noise = shard.config.layout.fields[0], self._noise(shard, rows)
            new, skipped = self._kernels.update(spec, request.gradients, old, weights, noise)
            with tf.control_dependencies(self._kernels.scatter(request.fields, rows, new)):
                finished = self._finish(request, lease, rows, skipped)
        return self.unlock(lock, [finished])

    def lease(self, request: UpdateRequest) -> tuple[tf.Tensor, tf.Tensor]:
        with self._on.host_scope():
            return device_ops.begin_update(request.batch, request.rows, self._on.static_shapes)

    def release(self, request: UpdateRequest, lease: tf.Tensor) -> tf.Operation:
        with self._on.host_scope():
            return self._finish(request, lease, request.rows, skipped=False)

    def _finish(
        self, request: UpdateRequest, lease: tf.Tensor, rows: tf.Tensor, skipped: tf.Tensor | bool
    ) -> tf.Operation:
        written = None
        if self.writes_through:
            written = list(request.field_indices), rows, self._records_at(request.fields, rows)
        return device_ops.finish_update(request.shard.handle, lease, skipped, written)

    def flush(self, shard: TableShard) -> tf.Operation:
        with self.locked(shard, []) as lock:
            copied = self._copy_to_host(shard)
        return self.unlock(lock, copied)

    def _copy_to_host(self, shard: TableShard) -> list[tf.Operation]:
        total, is_padded = shard.config.cache_rows, self._on.static_shapes
        piece = max(
            LEAST_PIECE_BYTES // shard.config.layout.record_bytes, -(-total // _MOST_PIECES)
        )
        copied: list[tf.Operation] = []
        for begin in range(0, total, piece):
            end = min(begin + piece, total)
            with tf.control_dependencies(copied):
                rows = device_ops.rows_to_copy(shard.handle, begin, end, is_padded)
            records = self._records_at(shard.fields, rows)
            copied = [device_ops.copy_to_host(shard.handle, rows, records, end == total)]
        return copied

    def between_steps(
        self,
        shard: TableShard,
        inputs: Sequence[tf.Tensor],
        build: Callable[[], list[tf.Tensor]],
        reads_rows: bool,
    ) -> list[tf.Tensor]:
        _refuse_in_function(shard, "search or change", "build that op outside it")
        with self.locked(shard, [shard.handle, *inputs]) as lock:
            copies = reads_rows and not self.writes_through
            ready = self._copy_to_host(shard) if copies else [device_ops.settle_swap(shard.handle)]
            with tf.control_dependencies(ready):
                results = build()
        with self._on.host_scope(), tf.control_dependencies([self.unlock(lock, results)]):
            return [tf.identity(result) for result in results]

    def evict(self, shard: TableShard) -> tf.Tensor:
        with self.locked(shard, []) as lock:
            with tf.control_dependencies([device_ops.settle_swap(shard.handle)]):
                count = ops.evict(shard.handle)
        with self._on.host_scope(), tf.control_dependencies([self.unlock(lock, [count])]):
            return tf.identity(count)

    @contextlib.contextmanager
    def locked(self, shard: TableShard, inputs: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
        """Builds on the host, for ops that have the cache to themselves until `_unlock`.

        TensorFlow's mutex waits without taking one of the session's threads, and a step that fails
        lets go of it. It is taken only once `inputs` exist, since they may need it themselves.
        """
        with self._on.host_scope():
            mutex = tf.raw_ops.MutexV2(shared_name=f"mx_rec/{shard.config.name}")
            # The rewrite moves a tensor's consumers, and would leave a control edge behind.
            with tf.control_dependencies([tf.identity(tensor) for tensor in inputs]):
                lock = tf.raw_ops.MutexLock(mutex=mutex)
            with tf.control_dependencies([lock]):
                yield lock

    def unlock(self, lock: tf.Tensor, work: Sequence[object]) -> tf.Operation:
        with self._on.host_scope(), tf.control_dependencies(work):
            return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)

    def values_at(
        self,
        shard: TableShard,
        rows: tf.Tensor,
        is_cached: tf.Tensor,
        stored: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Float32 rows. Those that are not cached are from `stored`, or else zeros."""
        weights, field = shard.fields[0], shard.config.layout.fields[0]
        if tf.get_default_graph() is weights.graph:
            source = buffer_of(weights)
        else:
            # A function-style loop would give the variable that it captures a dense gradient.
            with graphs.top_level(weights.graph), self._on.device_scope():
                source = tf.stop_gradient(buffer_of(weights))
        (cached,) = self._kernels.gather([source], rows)
        with self._on.device_scope():
            cached = packing.widen(cached, field)
            otherwise = 0.0 if stored is None else packing.widen(stored, field)
            return tf.stop_gradient(tf.where_v2(tf.expand_dims(is_cached, 1), cached, otherwise))

    def _records_at(self, fields: Sequence[tf.Variable], rows: tf.Tensor) -> tf.Tensor:
        """Each row's fields side by side, for one transfer."""
        with self._on.device_scope():
            return tf.concat(self._kernels.gather([buffer_of(f) for f in fields], rows), 1)


def _refuse_in_function(shard: TableShard, action: str, other_remedy: str) -> None:
    if tf.get_default_graph() is not shard.fields[0].graph:
        raise RuntimeError(
            f"Table '{shard.config.name}' is on an accelerator, where a function-style tf.cond or "
            f"tf.while_loop cannot {action} it. Call tf.compat.v1.disable_control_flow_v2() "
            f"before building the model, or {other_remedy}."
        )

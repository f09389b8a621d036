"""The ops that reach one table's cache on a device. See ops/engine/device/device_cache.h."""

from __future__ import annotations

import contextlib
from typing import Iterator, Sequence

from mx_rec.backends import padding, rules
from mx_rec.backends.base import Backend, Fetched, FetchRequest, OptimizerSpec, TableShard
from mx_rec.compat import devices, graphs, tf
from mx_rec.compat.variables import buffer_of
from mx_rec.native import ops
from mx_rec.native.library import library, shaped

# A save copies the cache in pieces, each of which the device has to hold beside it.
LEAST_PIECE_BYTES = 64 * 2**20
_MOST_PIECES = 16

NO_ALGORITHM = -1


class DeviceCache:
    """Host ops decide and stock ops carry out. Only numbers pass between them."""

    def __init__(
        self, backend: Backend, cache: TableShard, is_padded: bool, is_mirrored: bool
    ) -> None:
        self._host, self._device = backend.host_scope, backend.device_scope
        self._cache = cache
        self._is_padded = is_padded
        self._is_mirrored = is_mirrored
        self._record_floats = len(cache.planes) * cache.dim

    def fetch(self, requests: Sequence[FetchRequest], sizes: Sequence[int]) -> list[Fetched]:
        """One swap for all these groups."""
        handle = self._cache.handle
        columns = [[r.keys for r in requests], [r.counts for r in requests]]
        columns.append([r.times for r in requests])
        moves = min(sum(sizes), self._cache.rows) if min(sizes) >= 0 else padding.UNPADDED
        with self._turn([tensor for column in columns for tensor in column]) as lock:
            plan = library.mx_rec_plan_swap(
                handle, self._is_mirrored, tf.constant(sizes, tf.int64), *columns
            )
            victims = self._records_at(padding.sized(plan.victim_rows, moves))
            incoming = library.mx_rec_swap_records(handle, plan.ticket, victims, plan.incoming_rows)
            records = padding.sized(incoming, moves, self._record_floats)
            rows = padding.sized(plan.incoming_rows, moves)
            with self._device():
                written = self._scatter(rows, tf.split(records, len(self._cache.planes), axis=1))
            with tf.control_dependencies(written):
                confirmed = library.mx_rec_confirm_swap(handle, plan.ticket)
                fetched = [self._fetched(*parts) for parts in zip(sizes, *plan[3:])]
        done = self._end_turn(lock, [confirmed, *(each.values for each in fetched)])
        return [self._after(done, each) for each in fetched]

    def _fetched(
        self, size: int, rows: tf.Tensor, update_rows: tf.Tensor, found: tf.Tensor
    ) -> Fetched:
        rows, update_rows, found = (padding.sized(t, size) for t in (rows, update_rows, found))
        with self._device():
            return Fetched(self._values_at(rows, found, 0.0), found, update_rows)

    def read(self, keys: tf.Tensor, size: int) -> Fetched:
        if not devices.CAPTURES_STAY_ON_DEVICE:
            self._refuse_in_function("read", "compute the keys outside it")
        with self._turn([keys]) as lock:
            stored, *flags = library.mx_rec_read_uncached(self._cache.handle, keys, size)
            stored = padding.sized(stored, size, self._cache.dim)
            found, rows, is_cached = (padding.sized(tensor, size) for tensor in flags)
            with self._device():
                values = self._values_at(rows, is_cached, stored)
        return self._after(self._end_turn(lock, [values]), Fetched(values, found))

    def update(self, rule: OptimizerSpec, rows: tf.Tensor, gradients: tf.Tensor) -> tf.Operation:
        self._refuse_in_function("update", "skip bad updates with the optimizer's skip_non_finite")
        with self._device():
            # Waiting for the gradients on the host must not bring them there.
            with tf.control_dependencies([tf.identity(gradients)]):
                ready = tf.identity(rows)
        with self._turn([ready, *rule.parameters]) as lock:
            lease, rows = self.lease(ready, rule)
            with self._device():
                old = [tf.gather(buffer_of(plane), rows) for plane in self._cache.planes]
                new, skipped = rules.applied(rule, gradients, old)
                written = self._scatter(rows, new)
            with tf.control_dependencies(written):
                finished = self.release(lease, rows, skipped)
        return self._end_turn(lock, [finished])

    def lease(
        self, rows: tf.Tensor, rule: OptimizerSpec | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with self._host():
            lease, leased = library.mx_rec_begin_update(
                self._cache.handle,
                rows,
                self._is_padded,
                NO_ALGORITHM if rule is None else int(rule.algorithm),
                ops.empty(tf.float32) if rule is None else tf.stack(list(rule.parameters)),
            )
            leased = tf.reshape(leased, tf.shape(rows)) if self._is_padded else leased
        return shaped(lease, []), shaped(leased, rows.shape)

    def release(
        self, lease: tf.Tensor, rows: tf.Tensor, skipped: tf.Tensor | bool = False
    ) -> tf.Operation:
        with self._host():
            if self._is_mirrored:
                written = [list(self._cache.places), rows, self._records_at(rows)]
            else:
                written = [ops.empty(tf.int32), ops.empty(tf.int32), ops.empty(tf.float32)]
            return library.mx_rec_finish_update(self._cache.handle, lease, skipped, *written)

    def copy_to_host(self) -> tf.Operation:
        cache = self._cache
        least = LEAST_PIECE_BYTES // (4 * self._record_floats)
        piece = max(least, -(-cache.rows // _MOST_PIECES))
        copied: list[tf.Operation] = []
        with self._turn([]) as lock:
            for begin in range(0, cache.rows, piece):
                end = min(begin + piece, cache.rows)
                with tf.control_dependencies(copied):
                    rows = library.mx_rec_rows_to_copy(cache.handle, begin, end, self._is_padded)
                size = end - begin if self._is_padded else padding.UNPADDED
                records = self._records_at(padding.sized(rows, size))
                copied = [
                    library.mx_rec_copy_to_host(cache.handle, rows, records, end == cache.rows)
                ]
        return self._end_turn(lock, copied)

    def evict(self) -> tf.Tensor:
        with self._turn([]) as lock:
            with tf.control_dependencies([library.mx_rec_settle_swap(self._cache.handle)]):
                count = ops.evict(self._cache.handle)
        with self._host(), tf.control_dependencies([self._end_turn(lock, [count])]):
            return tf.identity(count)

    def _refuse_in_function(self, action: str, other_remedy: str) -> None:
        if tf.get_default_graph() is not self._cache.planes[0].graph:
            raise RuntimeError(
                f"Table '{self._cache.name}' is on an accelerator, where a function-style tf.cond or "
                f"tf.while_loop cannot {action} it. Call tf.compat.v1.disable_control_flow_v2() "
                f"before building the model, or {other_remedy}."
            )

    @contextlib.contextmanager
    def _turn(self, inputs: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
        """Builds on the host, for ops that have the cache to themselves until `_end_turn`.

        TensorFlow's mutex waits without taking one of the session's threads, and a step that fails
        lets go of it. It is taken only once `inputs` exist, since they may need it themselves.
        """
        with self._host():
            mutex = tf.raw_ops.MutexV2(shared_name=f"mx_rec/{self._cache.name}")
            # The rewrite moves a tensor's consumers, and would leave a control edge behind.
            with tf.control_dependencies([tf.identity(tensor) for tensor in inputs]):
                lock = tf.raw_ops.MutexLock(mutex=mutex)
            with tf.control_dependencies([lock]):
                yield lock

    def _end_turn(self, lock: tf.Tensor, work: Sequence[object]) -> tf.Operation:
        with self._host(), tf.control_dependencies(work):
            return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)

    def _after(self, done: tf.Operation, fetched: Fetched) -> Fetched:
        with self._device(), tf.control_dependencies([done]):
            parts = (fetched.values, fetched.found, fetched.rows)
            return Fetched(*(None if part is None else tf.identity(part) for part in parts))

    def _values_at(self, rows: tf.Tensor, is_cached: tf.Tensor, otherwise: object) -> tf.Tensor:
        variable = self._cache.planes[0]
        if tf.get_default_graph() is variable.graph:
            source = buffer_of(variable)
        else:
            # A function-style loop would give the variable that it captures a dense gradient.
            with graphs.top_level(variable.graph), self._device():
                source = tf.stop_gradient(buffer_of(variable))
        values = tf.where_v2(tf.expand_dims(is_cached, 1), tf.gather(source, rows), otherwise)
        return tf.stop_gradient(values)

    def _records_at(self, rows: tf.Tensor) -> tf.Tensor:
        """Each row with its slots, packed for one transfer."""
        with self._device():
            return tf.concat([tf.gather(buffer_of(plane), rows) for plane in self._cache.planes], 1)

    def _scatter(self, rows: tf.Tensor, parts: Sequence[tf.Tensor]) -> list[tf.Operation]:
        return [
            tf.raw_ops.ScatterUpdate(ref=buffer_of(plane), indices=rows, updates=part).op
            for plane, part in zip(self._cache.planes, parts)
        ]

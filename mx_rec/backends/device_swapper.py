"""What the swappers of a cache on a device share. Host ops decide, and the kernels carry out."""

from __future__ import annotations

import abc
from typing import Callable, Sequence

from mx_rec.backends import packing
from mx_rec.backends.base import FetchRequest, OptimizerSpec, Swapper, TableShard, UpdateRequest
from mx_rec.backends.placement import NO_ROW, Placement, padded
from mx_rec.backends.stock_kernels import StockKernels
from mx_rec.compat import tf
from mx_rec.config.table import TableConfig
from mx_rec.log import logger
from mx_rec.native import device_ops, ops
from mx_rec.native.ops import Fetched


class DeviceSwapper(Swapper):
    def __init__(self, placement: Placement, kernels: StockKernels, has_spare_row: bool) -> None:
        super().__init__(placement)
        self._kernels = kernels
        self._has_spare_row = has_spare_row  # It ends each field, and takes the padding's writes.
        self._unsized_tables: set[str] = set()
        # Told of a table whose step needs the host in a way that no planner serves, and of why.
        self.keep_in_step: Callable[[str, str], None] = lambda name, reason: None

    @abc.abstractmethod
    def _fetch_table(self, requests: Sequence[FetchRequest], sizes: Sequence[int]) -> list[Fetched]:
        """One swap for all these requests, which are of one table."""

    @abc.abstractmethod
    def _update_table(self, spec: OptimizerSpec, request: UpdateRequest) -> tf.Operation:
        """As `update`."""

    def allocate(self, config: TableConfig, width: int) -> tf.Tensor:
        # Unlike tf.zeros, this cannot be folded into a constant that the graph would keep.
        shape = [config.cache_rows + self._has_spare_row, width]
        return tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)

    def fetch(self, requests: Sequence[FetchRequest]) -> list[Fetched]:
        fetched: dict[FetchRequest, Fetched] = {}
        for name in dict.fromkeys(request.shard.config.name for request in requests):
            own = [request for request in requests if request.shard.config.name == name]
            sizes = [self.size_of(request.shard, request.most_keys) for request in own]
            fetched.update(zip(own, self._fetch_table(own, sizes)))
        return [fetched[request] for request in requests]

    def update(self, spec: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        done = [self._update_table(spec, request) for request in requests]
        with self._on.host_scope():
            return tf.group(done)

    def accumulate(self, request: UpdateRequest, index: tf.Tensor, count: int) -> ops.RowGradient:
        self.keep_in_step(request.shard.config.name, "accumulates its gradients on the host")
        if not self._on.static_shapes:
            return super().accumulate(request, index, count)
        rows, cache_rows = request.rows, request.shard.config.cache_rows
        with self._on.host_scope():
            real = tf.where_v2(tf.logical_and(rows >= 0, rows < cache_rows))[:, 0]
            kept, gradients = tf.gather(rows, real), tf.gather(request.gradients, real)
            summed, sums = ops.accumulate(request.batch, kept, gradients, index, count)
            # Earlier micro-batches were longer only if their shapes were not static after all.
            most = tf.cast(tf.size(rows), tf.int64) * min(count, cache_rows)
            length = tf.maximum(tf.cast(tf.minimum(most, cache_rows), tf.int32), tf.size(summed))
            summed, sums = padded(summed, length, NO_ROW), padded(sums, length, 0)
        return ops.RowGradient.shaped(summed, sums, request.shard.config.dim)

    def as_indices(self, shard: TableShard, rows: tf.Tensor) -> tf.Tensor:
        if not self._on.static_shapes:
            return rows
        with self._on.device_scope():
            return tf.where_v2(tf.equal(rows, NO_ROW), shard.config.cache_rows, rows)

    def _noise(self, shard: TableShard, rows: tf.Tensor) -> tf.Tensor | None:
        """What rounds an update of these leased rows, if the table's weights have 16 bits."""
        if not packing.is_packed(shard.config.layout.fields[0]):
            return None
        with self._on.host_scope():
            return device_ops.row_noise(shard.handle, rows, self._on.static_shapes)

    def size_of(self, shard: TableShard, most_keys: int | None) -> int:
        """What the ops of `device_ops` pad a request's keys to."""
        if not self._on.static_shapes:
            return device_ops.UNPADDED
        if most_keys is None and shard.config.name not in self._unsized_tables:
            self._unsized_tables.add(shard.config.name)
            logger.warning(
                "use_dynamic is False, but a lookup of table '%s' has no send_count and its ids have "
                "no static shape. Its keys are padded to a power of two, so the device may see "
                "several shapes. Give it a send_count.",
                shard.config.name,
            )
        return device_ops.POWER_OF_TWO if most_keys is None else most_keys

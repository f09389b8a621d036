"""The cache in host memory, where the engine's kernels swap, gather and update it in place."""

from __future__ import annotations

from typing import ContextManager, Sequence

from mx_rec.backends import base
from mx_rec.backends.base import FetchRequest, OptimizerSpec, TableShard, UpdateRequest
from mx_rec.backends.placement import Placement
from mx_rec.compat import devices, graphs, tf
from mx_rec.compat.plugin import STAYS_ON_HOST
from mx_rec.compat.variables import buffer_of
from mx_rec.config.table import TableConfig
from mx_rec.native import ops
from mx_rec.native.ops import Fetched, LookupGradient


class CpuBackend(base.Backend):
    name = "cpu"
    cache_on_host = True

    def __init__(self, preallocate: bool) -> None:
        super().__init__()
        self.kernels, self.swapper = HostKernels(self), HostSwapper(self, preallocate)

    def host_scope(self) -> ContextManager[object]:
        return tf.device(devices.HOST)

    device_scope = host_scope


class HostKernels(base.Kernels):
    def expand(self, values: tf.Tensor, inverse_indices: tf.Tensor) -> tf.Tensor:
        with self._on.host_scope():
            return ops.expand(values, inverse_indices)

    def pool(self, values: tf.Tensor, inverse_indices: tf.Tensor, bags: ops.Bags) -> tf.Tensor:
        with self._on.host_scope():
            return ops.pool(values, inverse_indices, bags)

    def sum_gradients(
        self, rows: tf.Tensor, gradients: Sequence[LookupGradient], dim: int
    ) -> ops.RowGradient:
        with self._on.host_scope():
            return ops.sum_gradients(rows, gradients, dim)

    def written_out(self, values: tf.Tensor) -> tf.Tensor:
        with self._on.host_scope():
            return ops.written_out(values)

    def keep_in_place(self, values: tf.Tensor) -> None:
        # Huawei's plug-in takes ops for its card whatever their device is.
        op = values.op if ops.may_be_lazy(values) else None
        while op is not None and op.type == "Identity":
            graphs.set_flag(op, STAYS_ON_HOST)
            op = op.inputs[0].op

    def unsummed(self, gradient: ops.RowGradient) -> ops.RowGradient:
        with self._on.host_scope():
            return ops.unsummed(gradient)

    def merge_rows(self, rows: tf.Tensor, gradients: tf.Tensor, dim: int) -> ops.RowGradient:
        with self._on.host_scope():
            distinct, inverse_indices = ops.unique(tf.cast(rows, tf.int64))
            each = LookupGradient(inverse_indices, gradients)
            return ops.sum_gradients(tf.cast(distinct, tf.int32), [each], dim)

    def only_if(self, condition: tf.Tensor, gradient: LookupGradient) -> LookupGradient:
        count = tf.size(gradient.inverse_indices) * tf.cast(condition, tf.int32)
        indices, values, bags, weights = gradient
        if bags is None:
            return LookupGradient(indices[:count], values[:count])
        weights = None if weights is None else weights[:count]
        return LookupGradient(indices[:count], values, bags[:count], weights)


class HostSwapper(base.Swapper):
    """One op serves several tables. The engine keeps the memory that the last fetch gave it."""

    def __init__(self, placement: Placement, preallocate: bool) -> None:
        super().__init__(placement)
        self._preallocate = preallocate

    def allocate(self, config: TableConfig, width: int) -> tf.Tensor:
        return ops.allocate(config.cache_rows, width, self._preallocate, config.cache_start_rows)

    def fetch(self, requests: Sequence[FetchRequest]) -> list[Fetched]:
        with self._on.host_scope():
            return ops.fetch(
                [(each.batch, each.keys, each.counts, each.times) for each in requests],
                [buffer_of(field) for each in requests for field in each.shard.fields],
                [each.shard.config.dim for each in requests],
                in_place=all(each.in_place for each in requests),
            )

    def read(self, shard: TableShard, keys: tf.Tensor, most_keys: int | None) -> Fetched:
        with self._on.host_scope():
            return Fetched(*ops.read(shard.handle, keys, shard.config.dim))

    def update(self, spec: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        with self._on.host_scope():
            return ops.update(
                spec.algorithm,
                spec.skip_non_finite,
                spec.parameters,
                [(each.batch, each.rows, each.gradients) for each in requests],
                [buffer_of(field) for each in requests for field in each.fields],
            )

    def lease(self, request: UpdateRequest) -> tuple[tf.Tensor, tf.Tensor]:
        with self._on.host_scope():
            return ops.lease(request.batch, request.rows)

    def release(self, request: UpdateRequest, lease: tf.Tensor) -> tf.Operation:
        with self._on.host_scope():
            return ops.release(lease)

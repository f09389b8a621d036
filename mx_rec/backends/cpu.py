"""The cache in host memory, where fused kernels swap, gather and update it in place."""

from __future__ import annotations

from typing import ContextManager, Sequence

from mx_rec.backends.base import (
    Backend,
    Fetched,
    FetchRequest,
    OptimizerSpec,
    TableShard,
    UpdateRequest,
)
from mx_rec.compat import tf
from mx_rec.compat.variables import buffer_of
from mx_rec.native import ops
from mx_rec.native.library import library, shaped


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, preallocate: bool = False) -> None:
        self._preallocate = preallocate

    def host_scope(self) -> ContextManager[object]:
        return tf.device("/device:CPU:0")

    def device_scope(self) -> ContextManager[object]:
        return self.host_scope()

    def blank_plane(self, rows: int, dim: int) -> tf.Tensor:
        return ops.allocate(rows, dim, self._preallocate)

    def fetch(self, requests: Sequence[FetchRequest]) -> list[Fetched]:
        with self.host_scope():
            values, rows, found = library.mx_rec_fetch(
                [request.cache.handle for request in requests],
                [request.keys for request in requests],
                [request.counts for request in requests],
                [request.times for request in requests],
                [buffer_of(plane) for request in requests for plane in request.cache.planes],
            )
        return [
            Fetched(
                shaped(values[i], [None, request.cache.dim]),
                shaped(found[i], [None]),
                shaped(rows[i], [None]),
            )
            for i, request in enumerate(requests)
        ]

    def read(self, cache: TableShard, keys: tf.Tensor, most_keys: int | None = None) -> Fetched:
        with self.host_scope():
            return Fetched(*ops.read(cache.handle, keys, cache.dim))

    def expand(self, values: tf.Tensor, inverse_indices: tf.Tensor) -> tf.Tensor:
        with self.host_scope():
            return ops.expand(values, inverse_indices)

    def pool(
        self,
        values: tf.Tensor,
        inverse_indices: tf.Tensor,
        bags: tf.Tensor,
        weights: tf.Tensor | None,
        bag_count: tf.Tensor,
    ) -> tf.Tensor:
        with self.host_scope():
            return ops.pool(values, inverse_indices, bags, weights, bag_count)

    def sum_gradients(
        self, rows: tf.Tensor, terms: Sequence[ops.LookupGradient], dim: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with self.host_scope():
            return ops.sum_gradients(rows, terms, dim)

    def merge_rows(
        self, rows: tf.Tensor, gradients: tf.Tensor, dim: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with self.host_scope():
            (prepared,) = ops.prepare([ops.KeysToDeduplicate([tf.cast(rows, tf.int64)])])
            term = ops.LookupGradient(prepared.inverse_indices[0], gradients)
            return ops.sum_gradients(tf.cast(prepared.unique, tf.int32), [term], dim)

    def update(self, rule: OptimizerSpec, requests: Sequence[UpdateRequest]) -> tf.Operation:
        with self.host_scope():
            return library.mx_rec_update(
                [int(rule.algorithm), int(rule.skip_non_finite), len(requests)],
                tf.stack(list(rule.parameters)),
                [request.cache.handle for request in requests],
                [request.rows for request in requests],
                [request.gradients for request in requests],
                [buffer_of(plane) for request in requests for plane in request.cache.planes],
            )

    def show_to_host(self, cache: TableShard) -> tf.Operation:
        # The engine keeps the memory that the last fetch gave it.
        return tf.no_op()

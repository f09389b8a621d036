"""The ops that reach one table's cache on an Ascend card. See ops/engine/device/mirrored_cache.h."""

from __future__ import annotations

from typing import Sequence

from mx_rec.backends import padding, rules
from mx_rec.backends.base import Backend, Fetched, FetchRequest, OptimizerSpec, TableShard
from mx_rec.backends.device_cache import NO_ALGORITHM
from mx_rec.compat import graphs, tf, variables
from mx_rec.compat.variables import buffer_of
from mx_rec.native import ops
from mx_rec.native.library import library, shaped


class MirroredCache:
    """No op waits for anything but its inputs, so the plug-in may cluster them as it likes."""

    def __init__(self, backend: Backend, cache: TableShard, is_padded: bool) -> None:
        self._host, self._device = backend.host_scope, backend.device_scope
        self._cache = cache
        self._is_padded = is_padded

    def fetch(self, requests: Sequence[FetchRequest], sizes: Sequence[int]) -> list[Fetched]:
        """One swap for all these groups."""
        with self._host():
            outputs = library.mx_rec_mirror_fetch(
                self._cache.handle,
                tf.constant(sizes, tf.int64),
                [request.keys for request in requests],
                [request.counts for request in requests],
                [request.times for request in requests],
            )
        return [self._fetched(size, *parts) for size, *parts in zip(sizes, *outputs)]

    def _fetched(self, size: int, *parts: tf.Tensor) -> Fetched:
        with self._host():
            rows, update_rows, found, places = (padding.sized(part, size) for part in parts[:-1])
            stored = padding.sized(parts[-1], size + 1 if size >= 0 else size, self._cache.dim)
        with self._device():
            cached = tf.gather(self._in_place(self._cache.planes[0], [rows]), rows)
            sent = tf.gather(stored, tf.maximum(places, 0))
            values = tf.stop_gradient(tf.where_v2(tf.expand_dims(places < 0, 1), cached, sent))
        return Fetched(values, found, update_rows)

    def update(self, rule: OptimizerSpec, rows: tf.Tensor, gradients: tf.Tensor) -> tf.Operation:
        lease, rows, refreshed = self._begin(rows, rule, gradients)
        with self._device():
            old = [tf.gather(plane, rows) for plane in refreshed]
            new, skipped = rules.applied(rule, gradients, old)
            written = self._scatter(rows, new)
            records = tf.concat(new, 1)
        with self._host(), tf.control_dependencies(written):
            return library.mx_rec_mirror_finish(self._cache.handle, lease, skipped, records)

    def lease(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        lease, rows, refreshed = self._begin(rows, None, None)
        with self._device(), tf.control_dependencies([plane.op for plane in refreshed]):
            return lease, tf.identity(rows)

    def release(self, lease: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        """Whatever has read a plane since `lease` is made to read it in place."""
        planes = self._cache.planes
        with self._device():
            for plane in planes:
                for op, index in variables.readers_since(plane, lease.op):
                    others = [t for t in op.inputs if not any(_is_of(p, t) for p in planes)]
                    with graphs.top_level(op.graph):
                        source = self._in_place(plane, [rows, *others, *op.control_inputs])
                    graphs.replace_input(op, index, source)
            records = tf.concat([tf.gather(self._in_place(p, [rows]), rows) for p in planes], 1)
        with self._host():
            return library.mx_rec_mirror_finish(self._cache.handle, lease, False, records)

    def serve_gather(self, plane: tf.Variable, gather: tf.Operation) -> None:
        """Makes it take the mirror's rows. Writing them to the card could race with an update."""
        cache, indices = self._cache, gather.inputs[1]
        (place,) = [at for at, each in zip(cache.places, cache.planes) if each is plane]
        with self._host():
            rows = tf.cast(tf.reshape(indices, [-1]), tf.int32)
            values = library.mx_rec_mirror_gather(cache.handle, place, rows)
            order = tf.reshape(
                tf.range(tf.size(indices, out_type=indices.dtype)), tf.shape(indices)
            )
        graphs.replace_input(gather, 0, shaped(values, [None, cache.dim]))
        graphs.replace_input(gather, 1, order)

    def _begin(
        self, rows: tf.Tensor, rule: OptimizerSpec | None, gradients: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        """The lease, the rows to update, and each plane once it is up to date in those."""
        cache = self._cache
        if graphs.building_control_flow() or tf.get_default_graph() is not cache.planes[0].graph:
            raise RuntimeError(
                f"Table '{cache.name}' is on Ascend, where a tf.cond or tf.while_loop cannot update "
                "it: an update has host ops between the card's. Skip bad updates with the "
                "optimizer's skip_non_finite, or pass init(backend='cpu')."
            )
        with self._host():
            if rule is None:
                settings, numbers = [NO_ALGORITHM, 0], [ops.empty(tf.float32)] * 2
            else:
                settings = [int(rule.algorithm), int(rule.skip_non_finite)]
                numbers = [tf.stack(list(rule.parameters)), gradients]
            lease, leased, outdated, records = library.mx_rec_mirror_begin(
                cache.handle, list(cache.places), rows, [*settings, int(self._is_padded)], *numbers
            )
            floats = len(cache.planes) * cache.dim
            if self._is_padded:
                leased = tf.reshape(leased, tf.shape(rows))
                outdated = tf.reshape(outdated, tf.shape(rows) + 1)
                records = tf.reshape(records, tf.concat([tf.shape(rows) + 1, [floats]], 0))
        leased = shaped(leased, rows.shape)
        with self._device(), tf.control_dependencies([leased]):
            parts = tf.split(shaped(records, [None, floats]), len(cache.planes), axis=1)
            return shaped(lease, []), leased, self._scatter(shaped(outdated, [None]), parts)

    def _in_place(self, plane: tf.Variable, after: Sequence[object]) -> tf.Tensor:
        """The plane, for an op that needs `after` too.

        The plug-in gives the variable itself only to an op that writes it. Any other op would get a
        copy of all of it, made earlier in the run. So this writes the spare row.
        """
        with tf.control_dependencies(after):
            ones = tf.ones([1, self._cache.dim])  # Zeros would make Adagrad divide 0 by 0.
            return tf.raw_ops.ScatterUpdate(
                ref=buffer_of(plane), indices=[self._cache.rows], updates=ones
            )

    def _scatter(self, rows: tf.Tensor, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.raw_ops.ScatterUpdate(ref=buffer_of(plane), indices=rows, updates=part)
            for plane, part in zip(self._cache.planes, parts)
        ]


def _is_of(plane: tf.Variable, tensor: tf.Tensor) -> bool:
    return tensor is plane.value() or tensor.op is plane.op

"""The swaps of a cache on an Ascend card. See ops/engine/device/mirrored_cache.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Sequence

from mx_rec.backends import packing
from mx_rec.backends.base import FetchRequest, OptimizerSpec, TableShard, UpdateRequest
from mx_rec.backends.device_swapper import DeviceSwapper
from mx_rec.backends.placement import Placement
from mx_rec.backends.stock_kernels import StockKernels, in_place
from mx_rec.compat import graphs, tf, variables
from mx_rec.native import device_ops, ops
from mx_rec.native.ops import Fetched


@dataclass(eq=False)
class MirroredUpdate:
    """Where an update's ops on the card meet the host's, so that a planner can take their place."""

    request: UpdateRequest
    lease: tf.Tensor
    rows: tf.Tensor  # An Identity of the host's.
    refreshed: Sequence[tf.Tensor]  # Each field, once it is up to date in those rows.
    noise: tf.Tensor | None = None  # An Identity of the host's too, for 16-bit weights.
    written: Sequence[object] = ()
    skipped: tf.Tensor | bool = False
    done: tf.Operation = None  # It waits for the host.


class MirroredSwapper(DeviceSwapper):
    """No op waits for anything but its inputs, so the plug-in may cluster them as it likes."""

    def __init__(self, placement: Placement, kernels: StockKernels) -> None:
        super().__init__(placement, kernels, has_spare_row=True)
        self.updated_variables: set[tf.Operation] = set()
        self.on_update: Callable[[MirroredUpdate], None] = lambda update: None
        self.packed_tables: set[str] = set()  # Those of 16 bits that the card updates.
        self._leased: dict[tf.Operation, MirroredUpdate] = {}  # By the op of its rows.

    def _fetch_table(self, requests: Sequence[FetchRequest], sizes: Sequence[int]) -> list[Fetched]:
        shard, fetched = requests[0].shard, []
        weights = shard.config.layout.fields[0]
        groups = [(each.keys, each.counts, each.times) for each in requests]
        with self._on.host_scope():
            outputs = device_ops.mirror_fetch(requests[0].batch, sizes, groups, weights.words)
        for rows, update_rows, found, sent_at, stored in outputs:
            with self._on.device_scope():
                (cached,) = self._kernels.gather([self.in_place(shard.fields[0], [rows])], rows)
                sent = tf.gather(stored, tf.maximum(sent_at, 0))
                cached, sent = packing.widen(cached, weights), packing.widen(sent, weights)
                values = tf.where_v2(tf.expand_dims(sent_at < 0, 1), cached, sent)
                fetched.append(Fetched(tf.stop_gradient(values), found, update_rows))
        return fetched

    def read(self, shard: TableShard, keys: tf.Tensor, most_keys: int | None) -> Fetched:
        self.size_of(shard, most_keys)  # It warns if there is none.
        with self._on.host_scope():
            values, found = ops.read(shard.handle, keys, shard.config.dim)
        return self._on.rows_to_device(values, found, most_keys)

    def _update_table(self, spec: OptimizerSpec, request: UpdateRequest) -> tf.Operation:
        weights = request.shard.config.layout.fields[0]
        leased = self._leased.get(request.rows.op)
        if leased is not None:
            # It rounds a stock optimizer's result. The host would take it for the lease's rival.
            after = [request.rows, request.gradients]
            fields = [self.in_place(field, after) for field in request.fields]
            old = self._kernels.gather(fields, request.rows)
            new, _ = self._kernels.update(spec, request.gradients, old, weights, leased.noise)
            with self._on.device_scope():
                return tf.group(self._kernels.scatter(request.fields, request.rows, new))
        update = self._begin(request, spec)
        old = self._kernels.gather(update.refreshed, update.rows)
        new, update.skipped = self._kernels.update(
            spec, request.gradients, old, weights, update.noise
        )
        update.written = self._kernels.scatter(request.fields, update.rows, new)
        with self._on.device_scope():
            return self._finish(update, tf.concat(new, 1))

    def lease(self, request: UpdateRequest) -> tuple[tf.Tensor, tf.Tensor]:
        update = self._begin(request, None)
        with self._on.device_scope(), tf.control_dependencies([f.op for f in update.refreshed]):
            rows = tf.identity(update.rows)
        self._leased[rows.op] = update
        return update.lease, rows

    def release(self, request: UpdateRequest, lease: tf.Tensor) -> tf.Operation:
        """Whatever has read a field since `lease` is made to read it in place."""
        fields, rows, update = request.fields, request.rows, self._leased.pop(request.rows.op)
        with self._on.device_scope():
            update.written = [tf.no_op()]  # It waits for what the caller's ops do.
            for field in fields:
                for op, index in variables.readers_since(field, lease.op):
                    others = [t for t in op.inputs if not any(_is_of(f, t) for f in fields)]
                    with graphs.top_level(op.graph):
                        source = self.in_place(field, [rows, *others, *op.control_inputs])
                    graphs.replace_input(op, index, source)
            current = [self.in_place(field, [rows]) for field in fields]
            return self._finish(update, tf.concat(self._kernels.gather(current, rows), 1))

    def serve_gather(self, name: str, batch: tf.Tensor, field: int, gather: tf.Operation) -> None:
        """Makes it take the mirror's rows. Writing them to the card could race with an update."""
        self.keep_in_step(name, f"has its variable read by '{gather.name}', outside its update")
        source, indices = gather.inputs[:2]
        with self._on.host_scope():
            rows = tf.cast(tf.reshape(indices, [-1]), tf.int32)
            values = device_ops.mirror_gather(batch, field, rows, source.shape.as_list()[1])
            order = tf.range(tf.size(indices, out_type=indices.dtype))
            order = tf.reshape(order, tf.shape(indices))
        graphs.replace_input(gather, 0, values)
        graphs.replace_input(gather, 1, order)

    def _begin(self, request: UpdateRequest, spec: OptimizerSpec | None) -> MirroredUpdate:
        config, fields = request.shard.config, request.fields
        if graphs.building_control_flow() or tf.get_default_graph() is not fields[0].graph:
            raise RuntimeError(
                f"Table '{config.name}' is on Ascend, where a tf.cond or tf.while_loop cannot update "
                "it: an update has host ops between the card's. Skip bad updates with the "
                "optimizer's skip_non_finite, or pass init(backend='cpu')."
            )
        self.updated_variables.update(field.op for field in fields)
        if packing.is_packed(config.layout.fields[0]):
            self.packed_tables.add(config.name)
        widths = {index: config.layout.widths[index] for index in request.field_indices}
        fused = None
        if spec is not None:
            fused = spec.algorithm, spec.skip_non_finite, spec.parameters, request.gradients
        with self._on.host_scope():
            lease, rows, outdated, records = device_ops.mirror_begin(
                request.batch, widths, request.rows, self._on.static_shapes, fused
            )
        with self._on.device_scope(), tf.control_dependencies([rows]):
            parts = tf.split(records, list(widths.values()), 1)
            refreshed = self._kernels.scatter(fields, outdated, parts)
        noise = self._noise(request.shard, rows)
        with self._on.device_scope():
            noise = None if noise is None else tf.identity(noise)
            return MirroredUpdate(request, lease, tf.identity(rows), refreshed, noise)

    def _finish(self, update: MirroredUpdate, records: tf.Tensor) -> tf.Operation:
        handle = update.request.shard.handle
        with self._on.host_scope(), tf.control_dependencies(update.written):
            finished = device_ops.mirror_finish(handle, update.lease, update.skipped, records)
        with self._on.host_scope():
            update.done = tf.group(finished)
        self.on_update(update)
        return update.done

    def in_place(self, field: tf.Variable, after: Sequence[object]) -> tf.Tensor:
        """The field, for an op that needs `after` too."""
        with self._on.device_scope(), tf.control_dependencies(after):
            return in_place(field)


def _is_of(field: tf.Variable, tensor: tf.Tensor) -> bool:
    return tensor is field.value() or tensor.op is field.op

"""Builds the guard's ops into a graph.

Nothing fetches them. Each is a control input of the update that it watches, so it runs in just the
runs that train, and costs Python nothing. It takes a largest magnitude, and leaves the checking to
the guard's own thread.
"""

from __future__ import annotations

from typing import Any, Sequence

from mx_rec.backends.base import Backend
from mx_rec.compat import graphs, inspection, tf
from mx_rec.log import logger
from mx_rec.monitor import gradients
from mx_rec.native import monitor_ops
from mx_rec.v1.model import graph_model


class Watcher:
    """One guard's ops in one graph."""

    def __init__(self, graph: tf.Graph, guard: Any) -> None:
        self.graph = graph
        self.guard = guard
        self.backend: Backend = graph_model.of(graph).backend
        self.channels: list[tuple[str, str]] = []  # Each one's kind, and its tensor's name.
        self._scope = graph.unique_name("mx_rec/guard") + "/"

    def name_scope(self) -> tf.name_scope:
        return tf.name_scope(self._scope)

    def new_channel(self, kind: str, name: str) -> tf.Tensor:
        self.channels.append((kind, name))
        return tf.constant([self.guard.id, self.guard.add_channel(kind, name)], tf.int64)

    def watch_gradients(self, sample_interval: int, loss_scale: Any, skipping: Any) -> None:
        of_tables, of_variables = gradients.find(self.graph)
        chosen = [*of_tables, *(g for found in of_variables[::sample_interval] for g in found)]
        self._warn_of_gaps(chosen, has_dense=bool(of_variables))
        with graphs.top_level(self.graph), self.name_scope():
            scale = self._scalar("loss_scale", loss_scale, tf.float32)
            is_applied = tf.logical_not(self._scalar("skipping", skipping, tf.bool))
        # All are built before any is attached, or a cond's watchers would wait for each other.
        visible = [gradient for gradient in chosen if gradient.values is not None]
        watches = [(g.user, self._watch(g, scale, is_applied)) for g in visible]
        for user, watch in watches:
            graphs.add_control_input(user, watch)

    def gate_saves(self) -> None:
        """A Saver that is built later is held up by the tables that it saves."""
        with graphs.top_level(self.graph), self.name_scope(), self.backend.host_scope():
            gate = monitor_ops.check_may_save(self.guard.id)
        for table in graph_model.of(self.graph).tables.values():
            graphs.add_control_input(table.checkpoint.synced, gate)
            self.guard.protect(table.config.id)
        for op in self.graph.get_operations():
            if op.type == "SaveV2":
                graphs.add_control_input(op, gate)

    def _scalar(self, name: str, value: Any, dtype: tf.DType) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value() if callable(value) else value)
        if tensor.graph is not self.graph:
            raise ValueError(
                f"SilentFaultHook's {name} is a tensor of another graph. Pass a function that gives "
                "the tensor, or make the hook where the model is built."
            )
        is_of_kind = (tensor.dtype == tf.bool) == (dtype == tf.bool)
        if not tensor.shape.is_compatible_with([]) or not is_of_kind:
            raise ValueError(f"SilentFaultHook's {name} must be one {dtype.name}, not {tensor!r}.")
        return tf.cast(tensor, dtype)

    def _watch(
        self, gradient: gradients.Gradient, scale: tf.Tensor, is_applied: tf.Tensor
    ) -> tf.Operation:
        with inspection.beside(gradient.user), self.name_scope():
            for condition, wanted in gradient.conditions:
                is_met = tf.equal(tf.reshape(tf.cast(condition, tf.bool), []), wanted)
                is_applied = tf.logical_and(is_applied, is_met)
            with self.backend.device_scope():
                values = tf.cast(gradient.values, tf.float32)
                if gradient.kind == gradients.Kind.TABLE:
                    values = self.backend.kernels.written_out(values)
                if not self.backend.cache_on_host:
                    values = monitor_ops.largest_magnitude(values)
            with self.backend.host_scope():
                channel = self.new_channel("gradient", gradient.owner)
                return monitor_ops.watch_gradient(channel, values, scale, is_applied)

    @staticmethod
    def _warn_of_gaps(chosen: Sequence[gradients.Gradient], has_dense: bool) -> None:
        hidden = sorted({gradient.owner for gradient in chosen if gradient.values is None})
        if hidden:
            logger.warning(
                "SilentFaultHook cannot watch the gradients of %s: they are computed inside a "
                "function-style cond. Compute them outside, and only apply them inside.",
                ", ".join(hidden),
            )
        if not chosen:
            logger.warning("SilentFaultHook has nothing to watch: no optimizer is in this graph.")
        elif not has_dense and tf.trainable_variables():
            logger.warning("SilentFaultHook found no dense optimizer, and watches only the tables.")

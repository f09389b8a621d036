"""A table in one graph. It holds no rows: each session that runs the graph has its own."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from typing import Any, Iterator, Sequence

from mx_rec.backends.base import TableShard
from mx_rec.compat import graphs, savers, tf
from mx_rec.config import arguments, names, settings
from mx_rec.config.table import TableConfig
from mx_rec.embedding import route
from mx_rec.native import engine, ops
from mx_rec.v1 import graph_model, node_tags
from mx_rec.v1.lookups import gradients
from mx_rec.v1.variable import CacheVariable, SlotVariable

# More than any backend or route builds for a table, a slot or a lookup. See `graphs.counted_as`.
OPS_COUNTED = 1000


class Table(savers.NotTracked):
    """What `create_table` returns. It holds no rows: each session that runs its graph has its own.

    Attributes:
        table_name, dim, key_dtype, is_save, is_dp: What it was given.
        emb_size, embedding_size: `dim`, and the same as a `TensorShape`.
        variable: The cache. It is not trainable, and its gradient is an `IndexedSlices` that names each
            row once. Use it only to take and apply gradients, since it is no matrix of rows:
            other uses are refused. See docs/from-tensorflow.md.

    Example:
        >>> table, loss, train = small_model()
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     session.run(train)
        ...     table.size(), table.capacity(), table.stats()["admitted"]
        (3, 100, 3)
    """

    def __init__(self, graph: tf.Graph, whole: TableConfig) -> None:
        self.graph = graph
        self.state = graph_model.of(graph)
        self.route = route.of(self.state)
        self.backend = self.route.backend
        self.whole_options = whole
        self.config = self.route.share_of(whole)
        self.applied_gradients: list[tf.Tensor] = []  # Empty while nothing updates it.
        self.is_lowered = False  # A swap is built, and covers the slots that there are.
        self.known_writers: set[tf.Operation] = set()

        self._scope = graph.unique_name(f"mx_rec/{whole.name}") + "/"
        with self.building():
            with self.backend.host_scope():
                self._options_text = tf.constant(self.config.text(), name="options")
                self.handle = self._counting_together(ops.table(self._options_text))
            self.variable = CacheVariable(self, settings.assigned.table_collection)
            node_tags.plane(self.variable)
            self.gradient_tap = gradients.tap_table(self)
        self.state.tables[whole.name] = self
        engine.watch_table(whole.id)
        engine.revise_options(whole.id, self.config.text())
        weakref.finalize(self, engine.forget_table, whole.id)

    def _counting_together(self, handle: tf.Tensor) -> tf.Tensor:
        if not self.config.combines_counts:
            return handle
        earlier = (t.handle for t in self.state.tables.values() if t.config.combines_counts)
        return ops.count_with(handle, next(earlier, handle))

    def __repr__(self) -> str:
        return f"<mx_rec table '{self.table_name}', dim {self.dim}>"

    @property
    def table_name(self) -> str:
        return self.config.name

    @property
    def dim(self) -> int:
        return self.config.dim

    @property
    def emb_size(self) -> int:
        return self.dim

    @property
    def embedding_size(self) -> tf.TensorShape:
        return tf.TensorShape([self.dim])

    @property
    def key_dtype(self) -> tf.DType:
        return tf.as_dtype(self.config.key_dtype)

    @property
    def is_save(self) -> bool:
        return self.config.is_save

    @property
    def is_dp(self) -> bool:
        return self.whole_options.replicated

    @property
    def is_hbm(self) -> bool:
        """Whether it was given no tier but the device's."""
        return self.whole_options.ddr_rows + self.whole_options.ssd_rows == 0

    @property
    def slice_device_vocabulary_size(self) -> int:
        """The rows of this rank's cache."""
        return self.config.cache_rows

    def size(self) -> int:
        """The keys held by this rank, in the session that used the table last."""
        return self.stats()["keys"]

    def capacity(self) -> int:
        """The most keys that it can hold, over all ranks, or 2⁶³ - 1 if there is no limit."""
        whole = self.whole_options
        if whole.unlimited:
            return arguments.INT64_MAX
        return whole.ddr_rows + whole.ssd_rows or whole.cache_rows

    def stats(self) -> dict[str, int]:
        """This rank's figures, in the session that used it last. See docs/monitoring.md#statistics."""
        return dict(engine.stats_of(self.config.id) or [("keys", 0)])

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """For ops that belong to the table, wherever in the model the caller is."""
        graph = self.graph
        with graphs.top_level(graph), graphs.counted_as(graph, OPS_COUNTED):
            with tf.name_scope(self._scope), graph.colocate_with(None, ignore_existing=True):
                yield

    def cache(self, slots: Sequence[tf.Variable] | None = None) -> TableShard:
        """The table for its backend, with these slots or else all."""
        planes = [self.variable, *(self.variable.slots if slots is None else slots)]
        record = [id(plane) for plane in (self.variable, *self.variable.slots)]
        places = [record.index(id(plane)) for plane in planes]
        rows = self.config.cache_rows
        return TableShard(self.table_name, rows, self.dim, self.handle, planes, places)

    def change_options(self, action: str, **changes: Any) -> None:
        """It holds even for a session that has run the graph, unless that has used the table."""
        changed = dataclasses.replace(self.config, **changes)
        if changed != self.config:
            self.state.check_editable(f"{action} table '{self.table_name}'")
            text = changed.text()
            graphs.replace_constant(self._options_text.op, text.encode())
            engine.revise_options(changed.id, text)
            self.config = changed

    def rewire(self, action: str, **changes: Any) -> None:
        """Before an edit to the table's ops. A session that has the old ones then refuses to run."""
        self.change_options(action, revision=self.config.revision + 1, **changes)

    def add_slot(self, name: str, initial_value: float) -> SlotVariable:
        """A variable whose rows follow the table's through every tier and checkpoint."""
        if self.is_lowered:
            raise RuntimeError(
                f"Table '{self.table_name}' got an optimizer's slot after its swap was built. Call "
                "apply_gradients before modify_graph_and_start_emb_cache or start_asc_pipeline."
            )
        name = names.unused(name, [slot.name for slot in self.config.layout.slots])
        self.rewire(
            "add an optimizer to", layout=self.config.layout.with_slot(name, float(initial_value))
        )
        with self.building():
            slot = self.variable.add_slot(name)
        node_tags.plane(slot)
        return slot


def table_of(variable: object) -> Table | None:
    return variable.table if isinstance(variable, CacheVariable) else None

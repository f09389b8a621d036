"""A table's device cache and its slots, as TensorFlow variables."""

from __future__ import annotations

from typing import Any, NoReturn, Sequence

from mx_rec.compat import consumers, graphs, savers, tf
from mx_rec.compat.variables import set_initializer
from mx_rec.config import names
from mx_rec.log import logger
from mx_rec.native import ops
from mx_rec.v1.lookups import updates
from mx_rec.v1.model import graph_model, misuse, node_tags
from mx_rec.v1.model.table import Table
from mx_rec.v1.saving import restoring, saving


class FieldVariable(consumers.WatchedVariable):
    """[cache rows, words]: the table's next field. It means something only with the host's state.

    `misuse` stops the ops that would take it for a matrix of rows.
    """

    def __init__(self, table: Table, name: str, collections: Sequence[str]) -> None:
        self.table, index = table, len(table.fields)
        self._guard = graph_model.of(table.graph).guard
        with table.backend.device_scope():
            super().__init__(
                initial_value=lambda: restoring.blank(table, index),
                trainable=False,
                collections=list(collections),
                name=name,
            )
        table.fields.append(self)
        restoring.allocate_with_table(table, index)
        self._has_warned = False
        self._trusted_value: tf.Tensor | None = None
        self._guard.watch(table, self)
        node_tags.field(self)

    def value(self) -> tf.Tensor:
        if tf.get_default_graph() is self.graph or not self._guard.is_trusted:
            return super().value()
        # The op that calls the function is built later, when nothing tells that this use is ours.
        if self._trusted_value is None:
            with self.table.building(), self.table.backend.device_scope():
                self._trusted_value = self.read_value()
        return self._trusted_value

    def load(self, value: Any, session: tf.Session | None = None) -> NoReturn:
        raise TypeError(misuse.writing_message(self.table, "load()"))

    def on_fetch(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s", misuse.fetching_message(self.table, self))

    def feed_error(self) -> Exception:
        return TypeError(misuse.writing_message(self.table, "A feed"))

    def keras_or_tape_message(self) -> str:
        return (
            f"Table '{self.table.table_name}' cannot be used with a GradientTape, a loss that is a "
            "function or a Keras optimizer, which need a resource variable. Take the gradient of a "
            "loss tensor with tf.gradients, and apply it with an optimizer from mx_rec.optimizers."
        )


class CacheVariable(FieldVariable, savers.SaverOnly):
    """The weights. Its initializer allocates the slots as well, and empties the table.

    To a Saver it stands for the whole table, and the cache itself is never saved.
    """

    def __init__(self, table: Table, collection: str) -> None:
        with tf.name_scope(None):
            name = names.of_variable(table.table_name)
            super().__init__(table, name, [tf.GraphKeys.GLOBAL_VARIABLES, collection])
        with table.backend.joining_scope(), tf.control_dependencies([table.checkpoint.emptied]):
            set_initializer(self, tf.no_op(name="initializer"))

    @property
    def specs(self) -> list[savers.SaveSpec]:
        return saving.specs(self.table)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> tf.Operation:
        """A Saver calls this, and so does `init_from_checkpoint`, for the new initializer."""
        prefix = savers.prefix_being_built()
        if prefix is None:
            restoring.start_from_read(self.table, restored_tensors[0].op)
            return self.initializer
        saving.finish(self.table, prefix)
        return restoring.restore(self.table, prefix)

    def get_shape(self) -> tf.TensorShape:
        return savers.WarmStartableShape(self.shape)

    def to_proto(self, export_scope: str | None = None) -> Any:
        state = self.table.checkpoint
        return savers.proxy_proto(state.proxy, state.proxy_read, self.initializer, export_scope)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """What `tf.gather` calls."""
        if not self.table.is_packed:
            return super().sparse_read(indices, name)
        with self._guard.unpacking():
            words = super().sparse_read(indices, name)
        with self._guard.trusted():
            return updates.widened(self.table, words)

    def scatter_sub(
        self, sparse_delta: tf.IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> tf.Tensor:
        """What the stock GradientDescentOptimizer calls. It has no slots, so it can train a table."""
        if self.table.is_packed:
            with tf.control_dependencies([updates.subtract(self.table, sparse_delta)]):
                return tf.identity(self)
        if self._guard.updated is self.table:  # Under `for_tables`, which has leased the rows.
            delta = sparse_delta
            return tf.scatter_sub(self, delta.indices, delta.values, use_locking, name)
        results = []

        def subtract(delta: tf.IndexedSlices, weights: tf.Variable) -> tf.Tensor:
            results.append(tf.scatter_sub(weights, delta.indices, delta.values, use_locking, name))
            return results[0]

        with tf.control_dependencies([updates.with_stock_ops(self.table, sparse_delta, subtract)]):
            return tf.identity(results[0])


def table_of(variable: object) -> Table | None:
    return variable.table if isinstance(variable, CacheVariable) else None


def add_slot(table: Table, name: str, initial_value: float, row_wise: bool = False) -> tf.Variable:
    """A variable whose rows follow the table's through every tier and checkpoint.

    It is in no collection: the table's variable initializes, saves and restores it.
    """
    if table.is_lowered:
        raise RuntimeError(
            f"Table '{table.table_name}' got an optimizer's slot after its swap was built. Call "
            "apply_gradients before modify_graph_and_start_emb_cache or start_asc_pipeline."
        )
    name = names.unused(name, [slot.name for slot in table.config.layout.slots])
    layout = table.config.layout.with_slot(name, float(initial_value), row_wise)
    graph_model.of(table.graph).rewire(table, "add an optimizer to", layout=layout)
    message = (
        f"The slots of table '{table.table_name}' cannot be initialized apart from it. Leave them "
        "out: global_variables_initializer() or a restore covers them. For trained rows with "
        "fresh slots, use a warm start."
    )
    with table.building():
        slot = FieldVariable(table, name, collections=[])
        with table.backend.host_scope():
            set_initializer(slot, ops.fail(message))
    return slot


def add_counter(table: Table, name: str) -> tf.Variable:
    """An int64 of an optimizer's, which starts at zero and is kept in the table's manifest."""
    with table.on_host():
        counter = table.checkpoint.counters.add(name)
    graphs.add_control_input(table.checkpoint.emptied, counter.initializer)
    return counter

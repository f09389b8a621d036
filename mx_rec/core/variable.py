"""A table's device cache and its slots, as TensorFlow variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from mx_rec.compat import graphs, tf
from mx_rec.compat.variables import RefVariable, set_initializer
from mx_rec.core import updates
from mx_rec.native import ops

if TYPE_CHECKING:
    from mx_rec.core.table import Table


class Plane(RefVariable):
    """[cache rows, dim]. Its contents mean something only together with the host state."""

    def __init__(self, table: Table, name: str, collections: Sequence[str]) -> None:
        self.table = table
        with table.backend.device_scope():
            super().__init__(
                initial_value=self._blank, trainable=False, collections=list(collections), name=name
            )
        self.first_allocation = _keeping_its_input(self.initializer)

    def _blank(self) -> tf.Tensor:
        return self.table.backend.blank_plane(self.table.options.cache_rows, self.table.dim)

    def new_allocation(self) -> tf.Operation:
        with self.table.backend.device_scope():
            return _keeping_its_input(tf.assign(self, self._blank()).op)


def _keeping_its_input(assign: tf.Operation) -> tf.Operation:
    # Otherwise Assign may copy the blank plane, and so touch every page of it.
    graphs.set_flag(assign, "_grappler_relax_allocator_constraints")
    return assign


class SlotVariable(Plane):
    """It is in no collection: its table's variable initializes, saves and restores it."""

    def __init__(self, table: Table, name: str) -> None:
        super().__init__(table, name, collections=[])
        set_initializer(self, tf.no_op())


class CacheVariable(Plane):
    """Its initializer allocates the slots as well, and empties the table."""

    def __init__(self, table: Table, collection: str) -> None:
        with tf.name_scope(None):
            super().__init__(table, table.table_name, [tf.GraphKeys.GLOBAL_VARIABLES, collection])
        self.slots: list[SlotVariable] = []
        self._allocations: list[tuple[tf.Operation, Sequence[tf.Operation]]] = []
        with table.backend.host_scope():
            emptied = ops.reset(table.handle)
            # Lowering makes this wait for whatever a save needs first.
            self.synced = tf.no_op(name="synced")
            with tf.control_dependencies([self.first_allocation, emptied]):
                set_initializer(self, tf.no_op(name="initializer"))
        self._table_initializer = self.initializer

    def add_slot(self, name: str) -> SlotVariable:
        slot = SlotVariable(self.table, name)
        self.slots.append(slot)
        graphs.add_control_input(self._table_initializer, slot.first_allocation)
        for done, after in self._allocations:
            with tf.control_dependencies(after):
                graphs.add_control_input(done, slot.new_allocation())
        return slot

    def add_counter(self, name: str) -> tf.Variable:
        """An int64 of an optimizer's, which starts at zero and is kept in the dense checkpoint."""
        with self.table.backend.host_scope():
            return tf.Variable(0, False, name=name, dtype=tf.int64, use_resource=True)

    def allocate_after(self, after: Sequence[tf.Operation]) -> tf.Operation:
        """An op that allocates the cache and its slots, those added later too."""
        with tf.control_dependencies(after):
            planes = [plane.new_allocation() for plane in (self, *self.slots)]
        with tf.control_dependencies(planes):
            done = tf.no_op(name="allocated")
        self._allocations.append((done, after))
        return done

    def scatter_sub(
        self, sparse_delta: tf.IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> tf.Tensor:
        """What the stock GradientDescentOptimizer calls. It has no slots, so it can train a table."""
        results = []

        def subtract(delta: tf.IndexedSlices) -> tf.Tensor:
            results.append(tf.scatter_sub(self, delta.indices, delta.values, use_locking, name))
            return results[0]

        with tf.control_dependencies([updates.outside_engine(self.table, sparse_delta, subtract)]):
            return tf.identity(results[0])

"""A table's device cache and its slots, as TensorFlow variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, Sequence

from mx_rec.compat import consumers, graphs, savers, tf
from mx_rec.compat.variables import set_initializer
from mx_rec.config import names
from mx_rec.log import logger
from mx_rec.native import ops
from mx_rec.v1 import misuse
from mx_rec.v1.lookups import updates
from mx_rec.v1.saving import restoring, saving
from mx_rec.v1.saving.counters import Counters

if TYPE_CHECKING:
    from mx_rec.v1.table import Table


class Plane(consumers.WatchedVariable):
    """[cache rows, dim]. Its contents mean something only together with the host state.

    `misuse` stops the ops that would take it for a matrix of rows.
    """

    def __init__(self, table: Table, name: str, collections: Sequence[str]) -> None:
        self.table = table
        with table.backend.device_scope():
            super().__init__(
                initial_value=self._blank, trainable=False, collections=list(collections), name=name
            )
        self.first_allocation = _keeping_its_input(self.initializer)
        self._has_warned = False
        self._trusted_value: tf.Tensor | None = None
        misuse.watch(self)

    def _blank(self) -> tf.Tensor:
        return self.table.backend.blank_plane(self.table.config.cache_rows, self.table.dim)

    def serve_gather(self, gather: tf.Operation) -> None:
        """For a program's own gather at a gradient's rows, outside any update."""
        with updates.by_backend([self.table]):
            self.table.backend.serve_gather(self.table.cache(), self, gather)

    def new_allocation(self) -> tf.Operation:
        with self.table.backend.device_scope(), misuse.trusted(self.graph):
            return _keeping_its_input(tf.assign(self, self._blank()).op)

    def value(self) -> tf.Tensor:
        if tf.get_default_graph() is self.graph or not misuse.is_trusted(self.graph):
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
            logger.warning("%s", misuse.fetching_message(self))

    def feed_error(self) -> Exception:
        return TypeError(misuse.writing_message(self.table, "A feed"))

    def keras_or_tape_message(self) -> str:
        return (
            f"Table '{self.table.table_name}' cannot be used with a GradientTape, a loss that is a "
            "function or a Keras optimizer, which need a resource variable. Take the gradient of a "
            "loss tensor with tf.gradients, and apply it with an optimizer from mx_rec.optimizers."
        )


def _keeping_its_input(assign: tf.Operation) -> tf.Operation:
    # Otherwise Assign may copy the blank plane, and so touch every page of it.
    graphs.set_flag(assign, "_grappler_relax_allocator_constraints")
    return assign


class SlotVariable(Plane):
    """It is in no collection: its table's variable initializes, saves and restores it."""

    def __init__(self, table: Table, name: str) -> None:
        super().__init__(table, name, collections=[])
        message = (
            f"The slots of table '{table.table_name}' cannot be initialized apart from it. Leave them "
            "out: global_variables_initializer() or a restore covers them. For trained rows with "
            "fresh slots, use a warm start."
        )
        with table.backend.host_scope():
            set_initializer(self, ops.fail(message))


class CacheVariable(Plane, savers.SaverOnly):
    """Its initializer allocates the slots as well, and empties the table.

    To a Saver it stands for the whole table, and the cache itself is never saved.
    """

    def __init__(self, table: Table, collection: str) -> None:
        with tf.name_scope(None):
            name = names.of_variable(table.table_name)
            super().__init__(table, name, [tf.GraphKeys.GLOBAL_VARIABLES, collection])
        self.slots: list[SlotVariable] = []
        self.is_warm_started = False
        self._allocations: list[tuple[tf.Operation, Sequence[tf.Operation]]] = []
        with table.backend.host_scope():
            self.counters = Counters(table)
            self.fallback = restoring.Fallback(table)
            self._stand_in, self._stand_in_read = _stand_in(table.table_name)
            # Lowering makes this wait for whatever a save needs first.
            self.synced = tf.no_op(name="synced")
            fresh = [ops.reset(table.handle), self.first_allocation, self._stand_in.initializer]
            with tf.control_dependencies(fresh):
                self.emptied = tf.no_op(name="emptied")
            with tf.control_dependencies([self.emptied]):
                set_initializer(self, tf.no_op(name="initializer"))

    def add_slot(self, name: str) -> SlotVariable:
        slot = SlotVariable(self.table, name)
        self.slots.append(slot)
        graphs.add_control_input(self.emptied, slot.first_allocation)
        for done, after in self._allocations:
            with tf.control_dependencies(after):
                graphs.add_control_input(done, slot.new_allocation())
        return slot

    def add_counter(self, name: str) -> tf.Variable:
        """An int64 of an optimizer's, which starts at zero and is kept in the table's entry."""
        counter = self.counters.add(name)
        graphs.add_control_input(self.emptied, counter.initializer)
        return counter

    def allocate_after(self, after: Sequence[tf.Operation]) -> tf.Operation:
        """An op that allocates the cache and its slots, those added later too."""
        with tf.control_dependencies(after):
            planes = [plane.new_allocation() for plane in (self, *self.slots)]
            with self.table.backend.host_scope():
                planes.append(self._stand_in.assign(0, read_value=False))
        with tf.control_dependencies(planes):
            done = tf.no_op(name="allocated")
        self._allocations.append((done, after))
        return done

    def start_from(self, prefix: str, manifest: bytes, with_slots: bool = False) -> None:
        """Makes the initializer load a saved table."""
        self._start_from(restoring.constant_source(self.table, prefix, manifest, with_slots))

    def _start_from(self, source: restoring.Source) -> None:
        if self.is_warm_started:
            raise ValueError(
                f"Table '{self.table.table_name}' has two warm starts. Name it in only one."
            )
        loaded = restoring.load(self.table, source, after=[self.emptied])
        graphs.add_control_input(self.initializer, loaded)
        self.is_warm_started = True

    def if_missing(
        self, prefix: str = "", manifest: bytes | None = None, with_slots: bool = False
    ) -> None:
        """Makes a restore from a checkpoint that lacks the table load this one, or else nothing."""
        if manifest is None:
            self.fallback.bind(restoring.empty_source(self.table))
        else:
            self.fallback.bind(restoring.constant_source(self.table, prefix, manifest, with_slots))

    @property
    def specs(self) -> list[savers.SaveSpec]:
        return saving.of(self.table.state).specs(self.table)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> tf.Operation:
        """A Saver calls this, and so does `init_from_checkpoint`, for the new initializer."""
        prefix = savers.prefix_being_built()
        if prefix is None:
            self._start_from(restoring.source_of_read(self.table, restored_tensors[0].op))
            return self.initializer
        saving.of(self.table.state).finish(self.table, prefix)
        return restoring.restore(self.table, prefix)

    def get_shape(self) -> tf.TensorShape:
        return savers.WarmStartableShape(self.shape)

    def to_proto(self, export_scope: str | None = None) -> Any:
        return savers.stand_in_proto(
            self._stand_in, self._stand_in_read, self.initializer, export_scope
        )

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


def _stand_in(table_name: str) -> tuple[tf.Variable, tf.Tensor]:
    """What an imported MetaGraph has for a table among its variables, and the read of it, which
    fails. The cache would come back as a plain variable, and be saved without the table.

    It is an integer, or `add_check_numerics_ops` would run that read.
    """
    variable = tf.Variable(
        0, False, collections=[], name="needs_the_imported_saver", dtype=tf.int64, use_resource=True
    )
    refusal = ops.fail(
        f"Table '{table_name}' was imported from a MetaGraph, and a new Saver cannot save it. Use "
        "the Saver that import_meta_graph returned, or build the model from its code."
    )
    with tf.control_dependencies([refusal]):
        return variable, tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=tf.int64)

"""Gradient accumulation over micro-batches."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple

from mx_rec.compat import graphs, tf
from mx_rec.compat.optimizers import WrappingOptimizer
from mx_rec.config import arguments
from mx_rec.native.ops import RowGradient
from mx_rec.optimizers import pairs
from mx_rec.v1.lookups import updates
from mx_rec.v1.model import cache_rows, graph_model
from mx_rec.v1.model.table import Table


class _Sum(NamedTuple):
    variable: tf.Variable
    added: tf.Tensor | tf.Operation  # Adds this micro-batch's gradient.
    total: Callable[[], Any]  # Builds the round's gradient, for its last micro-batch.


class AccumulatingOptimizer(WrappingOptimizer):
    """Sums the gradients of several runs, and lets another optimizer apply them on the last.

    A table takes one such wrapper. Its rows stay in the cache until their update, so the cache must hold
    the distinct keys of all the micro-batches, and an eviction waits. A plain variable's sparse gradient
    stays sparse. The global step counts updates. Checkpoints do not hold a round that is under way:
    `local_variables_initializer()`, which hooked sessions run themselves, begins a new one.

    Args:
        optimizer: A table's optimizer, or a dense one.
        micro_batches: How many runs make one update.
        average: Applies their mean, in place of their sum.

    Raises:
        ValueError: `micro_batches` is below 1, or a table comes to a second `apply_gradients`.

    Example:
        >>> from mx_rec.optimizers.gradient_descent import create_hash_optimizer
        >>> row = sparse_lookup(create_table(tf.int64, 1, "items", tf.ones_initializer()), [7])
        >>> train = AccumulatingOptimizer(create_hash_optimizer(0.25), micro_batches=2).minimize(row)
        >>> with tf.train.MonitoredSession(hooks=[GraphModifierHook()]) as session:
        ...     [session.run([row, train])[0].item() for _ in range(4)]
        [1.0, 1.0, 0.5, 0.5]
    """

    def __init__(
        self, optimizer: tf.train.Optimizer, micro_batches: int, average: bool = False
    ) -> None:
        super().__init__(optimizer, "Accumulate")
        self._micro_batches = arguments.integer("micro_batches", micro_batches, 1)
        self._scale = 1 / micro_batches if arguments.flag("average", average) else 1.0

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        by_table, dense = pairs.split(grads_and_vars)
        ready = [*(gradient.values for gradient in by_table.values()), *(g for g, _ in dense)]
        with pairs.in_graph_of(ready[0].graph), tf.name_scope(name, self.get_name()):
            seen = _local_variable("micro_batches", tf.zeros([], tf.int64))
            with tf.control_dependencies(ready):
                before = seen.assign_add(1) - 1
            index, round_ = before % self._micro_batches, before // self._micro_batches + 1
            sums = [self._of_table(table, g, index) for table, g in by_table.items()]
            for gradient, variable in dense:
                if isinstance(gradient, tf.IndexedSlices):
                    sums.append(self._of_slices(variable, gradient, round_))
                else:
                    sums.append(self._of_dense(variable, gradient, tf.equal(index, 0)))
            tables = graph_model.of(ready[0].graph).tables.values()
            only_if = next((table.backend.conditionally for table in tables), graphs.only_if)
            with tf.control_dependencies([each.added for each in sums]):
                return only_if(
                    tf.equal(index, self._micro_batches - 1),
                    lambda: self._optimizer.apply_gradients(
                        [(each.total(), each.variable) for each in sums], global_step
                    ),
                )

    def _of_table(self, table: Table, gradient: tf.IndexedSlices, index: tf.Tensor) -> _Sum:
        if table.is_accumulated:
            raise ValueError(
                f"Table '{table.table_name}' can accumulate for one apply_gradients only. Add the "
                "losses, or pass all the table's gradients in one call."
            )
        table.is_accumulated = True
        request = updates.request(table, gradient)
        rows, sums = table.backend.swapper.accumulate(request, index, self._micro_batches)
        total = cache_rows.distinct_slices(table, RowGradient(rows, sums * self._scale))
        return _Sum(table.variable, total.values, lambda: total)

    def _of_dense(self, variable: tf.Variable, gradient: Any, is_first: tf.Tensor) -> _Sum:
        gradient = tf.convert_to_tensor(gradient)
        with graphs.top_level(variable.graph):
            total = _local_variable("sum", tf.zeros(variable.shape, gradient.dtype))
        with tf.control_dependencies([is_first]):
            fresh = tf.where_v2(is_first, gradient, total.read_value() + gradient)
        scaled = total.assign(fresh) * self._scale
        return _Sum(variable, scaled, lambda: scaled)

    def _of_slices(
        self, variable: tf.Variable, gradient: tf.IndexedSlices, round_: tf.Tensor
    ) -> _Sum:
        """The sum stays sparse, since an optimizer moves every row that its gradient names."""
        with graphs.top_level(variable.graph):
            total = _local_variable("sum", tf.zeros(variable.shape, gradient.dtype))
            # The last round that reached each row. What an earlier one left in `total` is stale.
            rounds = _local_variable("rounds", tf.zeros(variable.shape[:1], tf.int64))
        rows, inverse_indices = tf.unique(gradient.indices)
        with tf.control_dependencies([round_]):
            stale = tf.boolean_mask(rows, rounds.sparse_read(rows) < round_)
        zeros = tf.zeros(tf.concat([tf.shape(stale), tf.shape(total)[1:]], 0), gradient.dtype)
        with tf.control_dependencies([tf.scatter_update(total, stale, zeros)]):
            values = tf.unsorted_segment_sum(gradient.values, inverse_indices, tf.size(rows))
            added = tf.group(
                tf.scatter_add(total, rows, values),
                tf.scatter_update(rounds, rows, tf.fill(tf.shape(rows), round_)),
            )

        def summed() -> tf.IndexedSlices:
            reached = tf.cast(tf.where_v2(tf.equal(rounds.read_value(), round_))[:, 0], rows.dtype)
            values = total.sparse_read(reached) * self._scale
            return tf.IndexedSlices(values, reached, gradient.dense_shape)

        return _Sum(variable, added, summed)


def _local_variable(name: str, value: tf.Tensor) -> tf.Variable:
    return tf.Variable(
        value, False, collections=[tf.GraphKeys.LOCAL_VARIABLES], name=name, use_resource=True
    )

"""Gradient accumulation over micro-batches."""

from __future__ import annotations

from typing import Any, Iterable

from mx_rec.compat import graphs, tf
from mx_rec.compat.optimizers import WrappingOptimizer
from mx_rec.core import arguments, gradients, updates
from mx_rec.core.table import Table
from mx_rec.optimizers import pairs


class _Accumulated:
    def __init__(self) -> None:
        self.tables: set[Table] = set()


class AccumulatingOptimizer(WrappingOptimizer):
    """Sums the gradients of `micro_batches` runs, and lets `optimizer` apply them on the last.

    It serves tables and dense variables alike. A table's rows stay in its cache until their update,
    so the cache must hold the distinct keys of all the micro-batches. The global step counts updates.
    What has accumulated is in local variables, whose initializer begins a new round.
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
                place = (seen.assign_add(1) - 1) % self._micro_batches
            is_last = tf.equal(place, self._micro_batches - 1)
            summed = [self._of_table(table, g, place) for table, g in by_table.items()]
            summed += [self._of_dense(variable, g, tf.equal(place, 0)) for g, variable in dense]
            with tf.control_dependencies([getattr(g, "values", g) for g, _ in summed]):
                return graphs.only_if(
                    tf.identity(is_last),
                    lambda: self._optimizer.apply_gradients(summed, global_step),
                )

    def _of_table(
        self, table: Table, gradient: tf.IndexedSlices, place: tf.Tensor
    ) -> tuple[Any, Any]:
        accumulated = table.state.attached(_Accumulated).tables
        if table in accumulated:
            raise ValueError(
                f"Table '{table.table_name}' can accumulate for one apply_gradients only. Add the "
                "losses, or pass all the table's gradients in one call."
            )
        accumulated.add(table)
        rows, values = updates.distinct(table, gradient)
        rows, sums = table.backend.accumulate(
            table.cache(), rows, values, place, self._micro_batches
        )
        return gradients.distinct_slices(table, rows, sums * self._scale), table.variable

    def _of_dense(
        self, variable: tf.Variable, gradient: Any, is_first: tf.Tensor
    ) -> tuple[Any, Any]:
        gradient = tf.convert_to_tensor(gradient)
        with graphs.top_level(variable.graph):
            total = _local_variable("sum", tf.zeros(variable.shape, gradient.dtype))
        with tf.control_dependencies([is_first]):
            fresh = tf.where_v2(is_first, gradient, total.read_value() + gradient)
        return total.assign(fresh) * self._scale, variable


def _local_variable(name: str, value: tf.Tensor) -> tf.Variable:
    return tf.Variable(
        value, False, collections=[tf.GraphKeys.LOCAL_VARIABLES], name=name, use_resource=True
    )

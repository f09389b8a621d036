"""What the built-in optimizers share: each is one rule that the backend applies to distinct rows."""

from __future__ import annotations

import abc
from typing import Any, Iterable, Sequence

from mx_rec.backends.base import Algorithm, Rule, UpdateRequest
from mx_rec.compat import graphs, tf
from mx_rec.core import arguments, graph_state, updates
from mx_rec.core.table import OPS_COUNTED, Table
from mx_rec.optimizers import pairs


def hyperparameter(what: str, value: Any, least: float = 0.0, most: float = float("inf")) -> Any:
    """A number is checked now. A tensor, a variable or a function that gives one is taken as it is."""
    if tf.is_tensor(value) or callable(value):
        return value
    return arguments.number(what, value, least, most)


def scalar(value: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
    value = value() if callable(value) else value
    return tf.reshape(tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype), [])


class FusedOptimizer(tf.train.Optimizer, metaclass=abc.ABCMeta):
    """Set `skip_non_finite` before `apply_gradients` to skip, and count, such updates of a table."""

    _algorithm: Algorithm
    _counts_steps = False
    skip_non_finite = False

    def __init__(self, learning_rate: Any, use_locking: bool, name: str) -> None:
        arguments.without_meaning("create_hash_optimizer", {"use_locking": bool(use_locking)})
        super().__init__(use_locking=False, name=name)
        self._learning_rate = hyperparameter("learning_rate", learning_rate)

    # Loss-scale wrappers overwrite one name or the other.
    @property
    def _lr(self) -> Any:
        return self._learning_rate

    @_lr.setter
    def _lr(self, value: Any) -> None:
        self._learning_rate = value

    @abc.abstractmethod
    def _slot_layout(self) -> Sequence[tuple[str, str, float]]:
        """For each slot: its name in `get_slot`, its name in checkpoints, and its first value."""

    @abc.abstractmethod
    def _parameters(self, table: Table) -> Sequence[Any]:
        """The rule's parameters for one step. `table` is one of those that it updates."""

    def compute_gradients(self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in TensorFlow, except that `var_list` defaults to the graph's tables."""
        if var_list is None:
            tables = graph_state.of(getattr(loss, "graph", None)).tables.values()
            var_list = [table.variable for table in tables]
        return super().compute_gradients(loss, var_list, *args, **kwargs)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        by_table, others = pairs.split(grads_and_vars)
        if others:
            raise TypeError(
                f"{self.get_name()} from mx_rec.optimizers trains tables, and {others[0][1]!r} is "
                "not one. Give the dense variables to a TensorFlow optimizer."
            )
        first = next(iter(by_table))
        with pairs.in_graph_of(first.graph), graphs.counted_as(
            first.graph, 10 * OPS_COUNTED * len(by_table)
        ):
            slots = {table: self._slots_of(table) for table in by_table}
            with tf.name_scope(name, self.get_name()):
                done = self._update(by_table, slots)
                if global_step is not None:
                    with tf.control_dependencies([done]):
                        done = tf.group(tf.assign_add(global_step, 1))
        first.state.note_update()
        if done.graph is first.graph:
            first.graph.add_to_collection(tf.GraphKeys.TRAIN_OP, done)
        return done

    def _slots_of(self, table: Table) -> list[tf.Variable]:
        return [
            pairs.slot(self, table, name, stored_name, value)
            for name, stored_name, value in self._slot_layout()
        ]

    def _update(
        self, by_table: dict[Table, tf.IndexedSlices], slots: dict[Table, list[tf.Variable]]
    ) -> tf.Operation:
        # A counter is restored with the table that holds it.
        first = max(by_table, key=lambda table: table.traits.is_save)
        bundles: dict[object, list[UpdateRequest]] = {}
        for table, gradient in by_table.items():
            request = UpdateRequest(table.cache(slots[table]), *updates.distinct(table, gradient))
            bundles.setdefault(table.dim if table.traits.enable_merge else table, []).append(
                request
            )
        # A counter among the parameters moves only in a step whose gradients exist.
        ready = [request.gradients for bundle in bundles.values() for request in bundle]
        with tf.control_dependencies(ready if self._counts_steps else []):
            parameters = [scalar(value) for value in self._parameters(first)]
        rule = Rule(
            self._algorithm, parameters, arguments.flag("skip_non_finite", self.skip_non_finite)
        )
        with updates.by_backend(list(by_table)):
            done = [first.route.update(rule, bundle) for bundle in bundles.values()]
        return tf.group(done)

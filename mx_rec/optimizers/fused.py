"""What the built-in optimizers share: each is one formula that the backend applies to distinct rows."""

from __future__ import annotations

import abc
import inspect
from typing import Any, Iterable, NamedTuple, Sequence

from mx_rec.backends.base import Algorithm, OptimizerSpec, UpdateRequest
from mx_rec.compat import graphs, tf
from mx_rec.compat.variables import counter_of, register_counter
from mx_rec.config import arguments
from mx_rec.optimizers import pairs
from mx_rec.v1 import variable
from mx_rec.v1.lookups import updates
from mx_rec.v1.model import graph_model
from mx_rec.v1.model.table import OPS_COUNTED, Table


def hyperparameter(what: str, value: Any, least: float = 0.0, most: float = float("inf")) -> Any:
    """A number is checked now. A tensor, a variable or a function that gives one is taken as it is."""
    if takes_a_step(value):
        raise TypeError(
            f"{what} is {value!r}, which needs an argument. Only the learning rate may be a schedule. "
            "Pass a tensor, such as schedule(tf.compat.v1.train.get_or_create_global_step())."
        )
    if tf.is_tensor(value) or callable(value):
        return value
    return arguments.number(what, value, least, most)


def takes_a_step(value: Any) -> bool:
    """Whether it is a Keras schedule, or a function like one."""
    if not callable(value):
        return False
    try:
        inspect.signature(value).bind()
    except TypeError:
        return True
    return False


def scalar(value: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
    value = value() if callable(value) else value
    return tf.reshape(tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype), [])


class Slot(NamedTuple):
    name: str  # In `get_slot`.
    stored_name: str  # In checkpoints.
    initial_value: float = 0.0
    row_wise: bool = False  # It has one value for a key, and not one for each column.


class FusedOptimizer(tf.train.Optimizer, metaclass=abc.ABCMeta):
    """Set `skip_non_finite` before `apply_gradients` to skip, and count, such updates of a table."""

    _algorithm: Algorithm
    # As checkpoints know the count of its updates. It is kept if the formula or a schedule reads it.
    _counter_name = "Schedule_steps"
    _counts_steps = False
    _is_minimizing = False
    skip_non_finite = False

    def __init__(
        self, learning_rate: Any, use_locking: bool, name: str, weight_decay: Any = None
    ) -> None:
        arguments.without_meaning("create_hash_optimizer", {"use_locking": bool(use_locking)})
        super().__init__(use_locking=False, name=name)
        self._learning_rate = (
            learning_rate
            if takes_a_step(learning_rate)
            else hyperparameter("learning_rate", learning_rate)
        )
        decay = hyperparameter("weight_decay", 0.0 if weight_decay is None else weight_decay)
        self._decoupled_decay = None if isinstance(decay, float) and decay == 0 else decay

    # Loss-scale wrappers overwrite one name or the other.
    @property
    def _lr(self) -> Any:
        return self._learning_rate

    @_lr.setter
    def _lr(self, value: Any) -> None:
        self._learning_rate = value

    @abc.abstractmethod
    def _slot_layout(self) -> Sequence[Slot]:
        """In the order that the formula takes them."""

    @abc.abstractmethod
    def _parameters(self, rate: tf.Tensor, step: tf.Tensor | None) -> Sequence[Any]:
        """`rate`, then what `Algorithm` lists. With `_counts_steps`, `step` counts updates from 1."""

    def minimize(self, *args: Any, **kwargs: Any) -> tf.Operation:
        """As in TensorFlow. Its gradients reach no program, so an update may sum them as it goes."""
        self._is_minimizing = True
        try:
            return super().minimize(*args, **kwargs)
        finally:
            self._is_minimizing = False

    def compute_gradients(self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in TensorFlow, except that `var_list` defaults to the graph's tables."""
        var_list = pairs.table_variables(loss) if var_list is None else pairs.variables_in(var_list)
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
        graph_model.of(first.graph).after_update()
        if done.graph is first.graph:
            first.graph.add_to_collection(tf.GraphKeys.TRAIN_OP, done)
        return done

    def _slots_of(self, table: Table) -> list[tf.Variable]:
        return [pairs.slot(self, table, *slot) for slot in self._slot_layout()]

    def _update(
        self, by_table: dict[Table, tf.IndexedSlices], slots: dict[Table, list[tf.Variable]]
    ) -> tf.Operation:
        skips = arguments.flag("skip_non_finite", self.skip_non_finite)
        requests = {
            table: updates.request(table, gradient, slots[table], self._is_minimizing and not skips)
            for table, gradient in by_table.items()
        }
        counts = self._counts_steps or takes_a_step(self._learning_rate)
        # A table skips its updates by itself, and must then count them by itself.
        shares = (
            [{table: requests[table]} for table in requests] if skips and counts else [requests]
        )
        done = []
        for share in shares:
            step = self._count_update(share, skips) if counts else None
            rate = self._learning_rate
            rate = scalar(rate(step - 1) if step is not None and takes_a_step(rate) else rate)
            with next(iter(share)).backend.host_scope():
                parameters = [scalar(value) for value in self._parameters(rate, step)]
                if self._decoupled_decay is not None:
                    parameters.append(rate * scalar(self._decoupled_decay))
            spec = OptimizerSpec(self._algorithm, parameters, skips)
            fused: dict[object, list[UpdateRequest]] = {}
            for table, request in share.items():
                kind = table.dim if table.config.enable_merge else table
                fused.setdefault(kind, []).append(request)
            with updates.by_backend(list(share)):
                done += [table.sharding.update(spec, together) for together in fused.values()]
        return tf.group(done)

    def _count_update(self, requests: dict[Table, UpdateRequest], skips: bool) -> tf.Tensor:
        """The number of this update, from 1. One that is skipped leaves the count as it was."""
        # A counter is restored with the table that holds it.
        holder = max(requests, key=lambda table: table.config.is_save)
        name = f"steps/{holder.table_name}" if skips else "steps"
        counter = counter_of(self, name, holder.graph)
        if counter is None:
            counter = variable.add_counter(holder, self._counter_name)
            register_counter(self, name, counter)
        for table in requests:
            # The others save it too, so that it survives the holder's leaving the model.
            if not table.checkpoint.counters.saves(counter):
                with table.on_host():
                    table.checkpoint.counters.save(self._counter_name, counter)
        ready = [request.gradients for request in requests.values()]
        with holder.backend.device_scope(), tf.control_dependencies(ready):
            counted = tf.reduce_all(tf.is_finite(ready[0])) if skips else tf.constant(True)
        with holder.backend.host_scope():
            return tf.maximum(counter.assign_add(tf.cast(counted, tf.int64)), 1)

"""The tables' part of an optimizer's step: from gradients by key to one fused update."""

from __future__ import annotations

import contextlib
import secrets
import threading
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from mx_rec.compat import keras_optimizers, tf
from mx_rec.keras import rules
from mx_rec.keras.table import KerasTable
from mx_rec.native import keyed_ops


class TableGradient(NamedTuple):
    token: Any
    keys: tf.Tensor  # Distinct.
    values: tf.Tensor

    @property
    def table(self) -> KerasTable:
        return self.token.mx_rec_table


def _summed(token: Any, keys: tf.Tensor, values: tf.Tensor) -> TableGradient:
    table = token.mx_rec_table
    with table.backend.host_scope():
        return TableGradient(token, *keyed_ops.summed_by_key(keys, values, table.config.dim))


class Accumulator:
    """One table's gradient, summed by key over the micro-batches of one update."""

    def __init__(self, table: KerasTable) -> None:
        dim = table.config.dim
        with tf.init_scope(), table.backend.host_scope():
            self.keys = _variable(tf.zeros([0], tf.int64), [None])
            self.values = _variable(tf.zeros([0, dim]), [None, dim])

    def add(self, gradient: TableGradient, place: tf.Tensor, steps: int) -> TableGradient:
        """The mean over `steps` micro-batches, of which this is number `place`."""
        with gradient.table.backend.host_scope():
            earlier = tf.size(self.keys) * tf.cast(place > 0, tf.int32)
            keys = tf.concat([self.keys[:earlier], gradient.keys], 0)
            values = tf.concat([self.values[:earlier], gradient.values], 0)
            total = _summed(gradient.token, keys, values)
            kept = tf.size(total.keys) * tf.cast(place < steps - 1, tf.int32)
            self.keys.assign(total.keys[:kept])
            self.values.assign(total.values[:kept])
            return total._replace(values=total.values / steps)


def _variable(value: tf.Tensor, shape: list[int | None]) -> tf.Variable:
    return tf.compat.v2.Variable(value, trainable=False, shape=shape)


class _PerThread:
    """An attribute that holds something during a step. Threads may share an optimizer."""

    def __init__(self, empty: Any) -> None:
        self._empty, self._local = empty, threading.local()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return getattr(self._local, "value", self._empty)

    def __set__(self, instance: Any, value: Any) -> None:
        self._local.value = value


class TableUpdater(keras_optimizers.Delegate):
    _step = _PerThread(())  # Each table's TableGradient.
    _keys = _PerThread({})  # By table, for gradients that a loss scaler has as tensors.

    def __init__(self, rule: Any | None) -> None:
        self.rule = rule  # The optimizer whose formula the tables follow, if it is another one.
        self._number = 1 + secrets.randbits(62)
        self._accumulators: dict[KerasTable, Accumulator] = {}
        # Is shown each step's gradients and weights, as this process computed them.
        self.watch: Callable[[Any, Sequence[tuple[Any, Any]]], None] | None = None

    @contextlib.contextmanager
    def joined(self, optimizer: Any, pairs: list[tuple[Any, Any]]) -> Iterator[list[Any]]:
        if self.watch is not None:
            self.watch(optimizer, pairs)
        yield pairs

    def takes(self, weight: Any) -> bool:
        return hasattr(weight, "mx_rec_table")

    def build(self, optimizer: Any, weights: Sequence[Any]) -> dict[str, tf.Variable]:
        variables = {}
        for index, weight in enumerate(weights if optimizer.gradient_accumulation_steps else ()):
            if self.takes(weight):
                table = weight.mx_rec_table
                sums = self._accumulators[table] = self._accumulators.get(table) or Accumulator(
                    table
                )
                variables[f"accumulated_keys_{index}"] = sums.keys
                variables[f"accumulated_rows_{index}"] = sums.values
        return variables

    def _by_key(self, gradient: Any, token: Any) -> TableGradient:
        table = token.mx_rec_table
        if table in self._keys:
            return TableGradient(token, self._keys[table], gradient)
        if not isinstance(gradient, tf.IndexedSlices):
            raise TypeError(
                f"The gradient of table '{table.config.name}' has become a dense tensor, and has lost "
                "its keys. Pass training=True in a tf.function that is called under a tape. Look "
                "keys up outside tf.while_loop, tf.map_fn, tf.recompute_grad and TimeDistributed: "
                "ids may have any shape. Leave the layer's token out of a penalty on all weights, "
                "and change only the values of its IndexedSlices."
            )
        return _summed(token, gradient.indices, gradient.values)

    @contextlib.contextmanager
    def as_tensors(self, pairs: Sequence[tuple[Any, Any]]) -> Iterator[list[tf.Tensor]]:
        tensors, keys = [], {}
        for gradient, weight in pairs:
            if gradient is not None and self.takes(weight):
                _, keys[weight.mx_rec_table], gradient = self._by_key(gradient, weight)
            tensors.append(gradient)
        self._keys = keys
        try:
            yield tensors
        finally:
            self._keys = {}

    @contextlib.contextmanager
    def step(self, optimizer: Any, pairs: Sequence[tuple[Any, Any]]) -> Iterator[None]:
        gradients = [self._by_key(*pair) for pair in pairs]
        scale = getattr(optimizer, "loss_scale_factor", None)
        if scale is not None:
            gradients = [each._replace(values=each.values / scale) for each in gradients]
        steps = getattr(optimizer, "gradient_accumulation_steps", None)
        if steps:
            place = keras_optimizers.steps_applied(optimizer) % steps
            gradients = [self._accumulators[g.table].add(g, place, steps) for g in gradients]
        self._step = gradients
        try:
            yield
        finally:
            self._step = []

    def to_clip(self) -> list[tf.Tensor]:
        return [gradient.values for gradient in self._step]

    def update(self, optimizer: Any, clipped: Sequence[tf.Tensor]) -> None:
        if not self._step:
            return
        rule = optimizer if self.rule is None else self.rule
        rate = keras_optimizers.learning_rate(rule, optimizer)
        updates = tf.convert_to_tensor(optimizer.iterations)
        with self._step[0].table.backend.host_scope():
            tables = [
                keyed_ops.KeyedUpdate(
                    each.table.shard().handle,
                    each.keys,
                    values,
                    rate * rule.weight_decay if keras_optimizers.decays(rule, each.token) else 0.0,
                )
                for each, values in zip(self._step, clipped)
            ]
            claim = keyed_ops.SlotClaim(self._number, tf.equal(updates, 0), rules.slots(rule))
            parameters = rules.parameters(rule, rate, updates)
            keyed_ops.update(rules.algorithm_of(rule), parameters, claim, tables)

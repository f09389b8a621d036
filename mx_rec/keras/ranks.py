"""An optimizer's step on several ranks: equal weights, and the gradients of the joined batch."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Iterator, Sequence

from mx_rec.compat import keras_optimizers, keras_weights, tf
from mx_rec.distributed import turns
from mx_rec.distributed.ranks import get_rank_size
from mx_rec.keras import ranks_exchanges
from mx_rec.keras.ranks_drift import StockOptimizers
from mx_rec.keras.table import KerasTable
from mx_rec.keras.updates import TableGradient, TableUpdater
from mx_rec.log import logger


def updater(rule: Any | None) -> TableUpdater:
    return RankUpdater(rule) if get_rank_size() > 1 else TableUpdater(rule)


def dense(weights: Sequence[Any]) -> list[Any]:
    """Those that hold numbers of their own, unlike a table's or a vocabulary's."""
    return [
        weight
        for weight in weights
        if not hasattr(weight, "mx_rec_table") and keras_weights.holds_numbers(weight)
    ]


class RankUpdater(TableUpdater):
    has_peers = True

    def __init__(self, rule: Any | None) -> None:
        super().__init__(rule)
        self._equal: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._norms: dict[KerasTable, tf.Tensor] = {}  # Over all ranks, while they are clipped.
        self._clips_by_norm = False
        self._stock = StockOptimizers()

    def all_finite(self, is_finite: tf.Tensor) -> tf.Tensor:
        return ranks_exchanges.all_true(is_finite)

    @contextlib.contextmanager
    def joined(self, optimizer: Any, pairs: list[tuple[Any, Any]]) -> Iterator[list[Any]]:
        with super().joined(optimizer, pairs):
            self._start_equal(dense([weight for _, weight in pairs]))
            given = [
                self._by_key(gradient, weight)
                if gradient is not None and self.takes(weight)
                else gradient
                for gradient, weight in pairs
            ]
            rate = keras_optimizers.learning_rate(optimizer, optimizer)
            steps = keras_optimizers.steps_applied(optimizer)
            weights = [weight for _, weight in pairs]
            means, done = ranks_exchanges.joined(given, weights, rate, steps, self._stock.note_step)
            # The count's increment follows this read. So a step that ends early is not counted.
            with tf.control_dependencies([done]):
                keras_optimizers.steps_applied(optimizer)
            self._clips_by_norm = bool(optimizer.clipnorm or optimizer.global_clipnorm)
            before = self._keys
            self._keys = {g.table: g.keys for g in means if isinstance(g, TableGradient)}
            try:
                tensors = [g.values if isinstance(g, TableGradient) else g for g in means]
                yield list(zip(tensors, weights))
            finally:
                self._keys = before
            turns.end_update(keras_optimizers.steps_applied(optimizer))

    def _start_equal(self, weights: Sequence[Any]) -> None:
        """While a step is traced, which is before it runs. A new variable makes it be traced again."""
        is_late = tf.executing_eagerly()
        with tf.init_scope():
            new = [w for w in weights if id(w) not in self._equal and keras_weights.has_value(w)]
            if new and ranks_exchanges.broadcast(new) and is_late:
                logger.warning(
                    "This rank's first gradients come from other dense weights than rank 0's, which "
                    "it has now taken. For an exact first step, call keras.utils.set_random_seed "
                    "with one seed on every rank before building the model."
                )
        self._equal.update((id(weight), weight) for weight in new)

    def to_clip(self) -> list[tf.Tensor]:
        """A shard's gradient stands in by the whole table's norm, so all ranks clip to the same bit."""
        shards = [g for g in self._step if self._clips_by_norm and not g.table.config.replicated]
        norms = ranks_exchanges.norms([g.values for g in shards]) if shards else []
        self._norms = {gradient.table: norm for gradient, norm in zip(shards, norms)}
        return [self._norms.get(gradient.table, gradient.values) for gradient in self._step]

    def update(self, optimizer: Any, clipped: Sequence[tf.Tensor]) -> None:
        norms, self._norms = self._norms, {}
        values = [
            whole.values * tf.div_no_nan(after, norms[whole.table])
            if whole.table in norms
            else after
            for whole, after in zip(self._step, clipped)
        ]
        super().update(optimizer, values)

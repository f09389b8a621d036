"""Runs lookups, of one table or several, with the ops that they can share."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Sequence

from mx_rec.compat import tf, trackables
from mx_rec.compat.keras import recorded_value, value_of
from mx_rec.config.table import OFF
from mx_rec.embedding import keys as key_parsing
from mx_rec.embedding import pooling
from mx_rec.embedding.batch import Batch, deduplicate
from mx_rec.embedding.keys import NO_KEY, Keys
from mx_rec.keras.table import KerasTable, check_context
from mx_rec.log import warn_once
from mx_rec.native import keyed_ops, ops


@dataclass(frozen=True, eq=False)
class Lookup:
    table: KerasTable
    token: Any  # The weight that takes the table's gradient. None if the layer is frozen.
    ids: Any
    weights: Any
    timestamps: Any
    combiner: str | None
    mask_zero: bool
    default: Any  # What a key with no row gives, if not zeros.


@dataclass(frozen=True, eq=False)
class _Parsed:
    lookup: Lookup
    keys: Keys
    restore: Callable[[tf.Tensor], Any]  # Gives the rows the ragged form that the ids had.


class _Group:
    """The lookups of one table."""

    def __init__(self, lookups: Sequence[Lookup], training: bool | None) -> None:
        first = lookups[0]
        self.table, self.default = first.table, first.default
        self.parsed = [_parse(lookup) for lookup in lookups]
        if trackables.is_exporting():
            self.table.handle_variable.check_exportable()
        self.is_training, self.token, self.guard = _role(self.table, first.token, training)
        shard = self.table.shard()
        ids = [each.keys.values for each in self.parsed]
        self.batch = Batch(shard, ids, shard.handle if self.is_training else None)
        if self.is_training:
            self.batch.strings = [each.keys.strings for each in self.parsed if each.keys.strings]
            self.batch.times = _times(self.table, [lookup.timestamps for lookup in lookups])

    def gather(self) -> list[tf.Tensor]:
        kernels, keys = self.table.backend.kernels, self.batch.keys
        values, found, targets = self.batch.fetched
        parts = [
            (pooling.gather(kernels, values, indices, each.keys.bags), indices, each.keys.bags)
            for each, indices in zip(self.parsed, keys.inverse_indices)
        ]
        if self.guard is not None:
            return [result + self.guard for result, _, _ in parts]
        if self.token is None:
            return [result for result, _, _ in parts]
        if targets is None:
            targets = tf.where_v2(found, tf.range(tf.size(found)), -1)
        return keyed_ops.hook_gradient(self.token, keys.unique, targets, parts)

    def results(self) -> list[Any]:
        kernels, found = self.table.backend.kernels, self.batch.fetched.found
        default = None if self.default is None else tf.constant(self.default, tf.float32)
        parts = zip(self.parsed, self.gather(), self.batch.keys.inverse_indices)
        return [
            each.restore(
                pooling.finish(
                    kernels, rows, each.keys, found, indices, each.lookup.combiner, default
                )
            )
            for each, rows, indices in parts
        ]


@tf.autograph.experimental.do_not_convert
def look_up(lookups: Sequence[Lookup], training: bool | None) -> list[Any]:
    """float32 results. With `training` None, a table trains if a tape is watching its token."""
    by_table: dict[KerasTable, list[Lookup]] = {}
    for lookup in lookups:
        by_table.setdefault(lookup.table, []).append(lookup)
    first = lookups[0].table
    check_context(first.config.name)
    training = _known(first, training)
    with first.backend.host_scope():
        groups = [_Group(each, training) for each in by_table.values()]
        for group, keys in zip(groups, deduplicate([group.batch for group in groups])):
            group.table.sharding.bucketize(group.batch, keys)
        trained = [group.batch for group in groups if group.is_training]
        if trained:
            first.sharding.fetch(trained)
        for group in groups:
            if not group.is_training:
                group.table.sharding.read(group.batch)
        results = {group.table: iter(group.results()) for group in groups}
    return [next(results[lookup.table]) for lookup in lookups]


def _known(table: KerasTable, training: Any) -> bool | None:
    known = tf.get_static_value(training) if tf.is_tensor(training) else training
    if known is None and training is not None:
        raise TypeError(
            f"Table '{table.name}' must know whether it trains when a function is traced, and "
            "`training` is a tensor. Pass a Python bool, or call the layer in each branch of a tf.cond."
        )
    return None if known is None else bool(known)


class _Role(NamedTuple):
    is_training: bool = False  # The lookup adds and counts keys.
    token: tf.Tensor | None = None  # Takes the gradient by key.
    # A zero, for a lookup that cannot train. Its gradient is refused, where None would go unnoticed.
    guard: tf.Tensor | None = None


def _role(table: KerasTable, token: Any, training: bool | None) -> _Role:
    if token is None:
        return _Role()
    if trackables.is_exporting():
        return _Role(guard=_without_gradient(table, token) if training else None)
    value = value_of(token) if training else recorded_value(token)
    if value is not None:
        if training is False:
            warn_once(
                "Table '%s' is looked up with training=False under a GradientTape, so it adds no "
                "key, and only keys that have rows can learn. To train it, pass training=True.",
                table.name,
            )
        return _Role(training is not False, value)
    if tf.executing_eagerly():
        return _Role()
    # This function may yet be called under a tape. `for_tables` refuses the guard's dense gradient.
    value = value_of(token)
    return _Role(token=value) if training is False else _Role(guard=tf.reduce_sum(value))


def _without_gradient(table: KerasTable, token: Any) -> tf.Tensor:
    message = (
        f"Table '{table.config.name}' is in an export, which only reads it. Call that with "
        "training=False, or train a model that was built from its code or its config."
    )
    return tf.reduce_sum(tf.raw_ops.PreventGradient(input=value_of(token), message=message))


def _parse(lookup: Lookup) -> _Parsed:
    config, ids, weights = lookup.table.config, lookup.ids, lookup.weights
    if lookup.combiner is None and weights is not None:
        raise ValueError(
            f"The weights of a lookup of table '{config.name}' need a combiner. Give the layer one "
            f"of {key_parsing.COMBINERS}."
        )
    outer = []
    ragged_rank_left = 0 if lookup.combiner is None else 1
    while isinstance(ids, tf.RaggedTensor) and ids.ragged_rank > ragged_rank_left:
        outer.append(ids)
        ids, weights = ids.values, _values_of(config.name, weights)
    if isinstance(ids, tf.RaggedTensor) and ids.shape.ndims > 2:  # Its bags have one length.
        outer.append(ids)
        ids, weights = ids.values, _values_of(config.name, weights)
    if isinstance(ids, tf.SparseTensor) and lookup.combiner is None:
        keys = key_parsing.parse(config, ids.values, None, None)
        dense = tf.sparse.to_dense(ids.with_values(keys.values), NO_KEY, validate_indices=False)
        dense.set_shape(ids.shape)
        keys = dataclasses.replace(keys, values=dense)
    else:
        keys = key_parsing.parse(config, ids, lookup.combiner, weights)
    if lookup.mask_zero and lookup.combiner is not None and config.key_dtype != "string":
        zeros = tf.cast(tf.equal(keys.values, 0), tf.int64)
        keys = dataclasses.replace(keys, values=keys.values + NO_KEY * zeros)

    def restore(rows: Any) -> Any:
        for level in reversed(outer):
            rows = level.with_values(rows)
        return rows

    return _Parsed(lookup, keys, restore)


def _values_of(table: str, weights: Any) -> Any:
    if weights is not None and not isinstance(weights, tf.RaggedTensor):
        raise TypeError(
            f"The weights of a lookup of table '{table}' must be a RaggedTensor, as its ids are."
        )
    return None if weights is None else weights.values


def _times(table: KerasTable, timestamps: Sequence[Any]) -> tf.Tensor:
    config, given = table.config, [each for each in timestamps if each is not None]
    if config.eviction_threshold == OFF:
        if given:
            raise ValueError(
                f"Table '{config.name}' was given timestamps, and has no eviction_threshold. Give "
                "the layer one, or leave them out."
            )
        return ops.empty(tf.int64)
    if not given:
        raise ValueError(
            f"Table '{config.name}' has an eviction_threshold, so training needs the batch's time. "
            "Call the layer as layer(ids, timestamps=...)."
        )
    flat = [tf.reshape(tf.cast(tf.convert_to_tensor(each), tf.int64), [-1]) for each in given]
    return tf.concat(flat, 0)

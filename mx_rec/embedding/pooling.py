"""Combines each bag's rows without ever building them one for each key."""

from __future__ import annotations

from typing import Any

from mx_rec.compat import tf
from mx_rec.embedding.keys import NO_KEY, Keys
from mx_rec.v1.lookups.group import Lookup
from mx_rec.v1.table import Table


def sums(table: Table, lookup: Lookup, keys: Keys, values: tf.Tensor, weights: Any) -> tf.Tensor:
    """[bags, width]: each bag's weighted sum of `values`, which has a row for each unique key."""
    bag_count = tf.reduce_prod(keys.bag_shape)
    return table.backend.pool(values, lookup.inverse_indices, keys.bags, weights, bag_count)


def finish(
    table: Table, lookup: Lookup, keys: Keys, pooled: tf.Tensor, combiner: str, default: Any
) -> tf.Tensor:
    """From the sums to the result. Key -1 is not in its bag; a key with no row counts as `default`."""
    if default is not None or combiner != "sum":
        is_key = tf.cast(tf.not_equal(tf.reshape(lookup.keys, [-1]), NO_KEY), tf.float32)
        weights = is_key if keys.weights is None else is_key * keys.weights
    if default is not None:
        missing = tf.cast(tf.logical_not(lookup.fetched.found), tf.float32)[:, None]
        pooled += sums(table, lookup, keys, missing, weights) * default
    if combiner != "sum":
        parts = weights if combiner == "mean" else tf.square(weights)
        totals = tf.unsorted_segment_sum(parts, keys.bags, tf.shape(pooled)[0])[:, None]
        # An empty bag's sum is zero already, and a total of one keeps its gradient finite.
        is_empty = tf.cast(tf.equal(totals, 0), tf.float32)
        totals += is_empty
        pooled *= (1 - is_empty) / (totals if combiner == "mean" else tf.sqrt(totals))
    result = tf.reshape(pooled, tf.concat([keys.bag_shape, [table.dim]], 0))
    result.set_shape(tf.TensorShape(keys.static_bag_shape).concatenate([table.dim]))
    return result

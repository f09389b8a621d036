"""From a batch's unique rows to a lookup's result. Bags are summed without a row for each key."""

from __future__ import annotations

from mx_rec.backends.base import Kernels
from mx_rec.compat import tf
from mx_rec.embedding.keys import NO_KEY, Keys
from mx_rec.native.ops import Bags


def gather(
    kernels: Kernels, values: tf.Tensor, inverse_indices: tf.Tensor, bags: Bags | None
) -> tf.Tensor:
    """Each key's row, or each bag's sum. It has no gradient for `values`."""
    if bags is None:
        return kernels.expand(values, inverse_indices)
    return kernels.pool(values, inverse_indices, bags)


def finish(
    kernels: Kernels,
    gathered: tf.Tensor,
    keys: Keys,
    found: tf.Tensor,
    inverse_indices: tf.Tensor,
    combiner: str | None,
    default: tf.Tensor | None,
) -> tf.Tensor:
    """From what `gather` gave. Key -1 is not in its bag, and a key with no row counts as `default`."""
    if keys.bags is None:
        if default is None:
            return gathered
        result = tf.where_v2(tf.gather(found, inverse_indices)[..., None], gathered, default)
        result.set_shape(gathered.shape)
        return result
    pooled, dim = gathered, gathered.shape.as_list()[1]
    if default is not None or combiner != "sum":
        is_key = tf.cast(tf.not_equal(tf.reshape(keys.values, [-1]), NO_KEY), tf.float32)
        weights = is_key if keys.bags.weights is None else is_key * keys.bags.weights
    if default is not None:
        missing = tf.cast(tf.logical_not(found), tf.float32)[:, None]
        bags = keys.bags._replace(weights=weights)
        pooled += kernels.pool(missing, inverse_indices, bags) * default
    if combiner != "sum":
        parts = weights if combiner == "mean" else tf.square(weights)
        totals = tf.unsorted_segment_sum(parts, keys.bags.of_keys, tf.shape(pooled)[0])[:, None]
        # An empty bag's sum is zero already, and a total of one keeps its gradient finite.
        is_empty = tf.cast(tf.equal(totals, 0), tf.float32)
        totals += is_empty
        pooled *= (1 - is_empty) / (totals if combiner == "mean" else tf.sqrt(totals))
    result = tf.reshape(pooled, tf.concat([keys.bag_shape, [dim]], 0))
    result.set_shape(tf.TensorShape(keys.static_bag_shape).concatenate([dim]))
    return result

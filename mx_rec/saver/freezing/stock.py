"""What a lookup computes, in ops that every TensorFlow has.

A frozen table is three variables. `keys` are sorted, and end with the largest int64, so that a search
always lands on an entry. `places` gives each entry's index in `rows`. Row 0 is zeros: it is the row of
that last entry, and of every key that is not held.
"""

from __future__ import annotations

from typing import Callable, Sequence

from mx_rec.compat import tf
from mx_rec.embedding.keys import NO_KEY

PARTS = ("keys", "places", "rows")


def stored_dtypes(is_half: bool) -> tuple[tf.DType, ...]:
    # Some releases cannot restore a float16 tensor that was saved in slices, so its bits are stored.
    return tf.int64, tf.int32, tf.int16 if is_half else tf.float32


def _take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.GatherV2(params=values, indices=indices, axis=0)


def read(
    handles: Sequence[tf.Tensor],
    lookups: Sequence[tf.Tensor],
    is_half: bool,
    initial_rows: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> list[tf.Tensor]:
    """The unique keys' rows, whether each was found, and then each lookup's inverse indices."""
    keys, row_indices, rows = (
        tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        for handle, dtype in zip(handles, stored_dtypes(is_half))
    )
    flat = [tf.reshape(lookup, [-1]) for lookup in lookups]
    unique, inverse = tf.unique(tf.concat(flat, 0))
    entries = tf.raw_ops.LowerBound(
        sorted_inputs=tf.reshape(keys, [1, -1]), values=tf.expand_dims(unique, 0)
    )
    entries = tf.squeeze(entries, [0])
    wanted = _take(row_indices, entries) * tf.cast(tf.equal(_take(keys, entries), unique), tf.int32)
    values = _take(rows, wanted)
    if is_half:
        values = tf.cast(tf.bitcast(values, tf.float16), tf.float32)
    if initial_rows is not None:
        unseen = tf.where(tf.equal(wanted, 0) & tf.not_equal(unique, NO_KEY))
        fresh = initial_rows(tf.gather_nd(unique, unseen))
        values += tf.scatter_nd(unseen, fresh, tf.shape(values, out_type=tf.int64))
    parts = tf.split(inverse, tf.stack([tf.size(part) for part in flat]), num=len(flat))
    shaped = [tf.reshape(part, tf.shape(lookup)) for part, lookup in zip(parts, lookups)]
    return [values, wanted > 0, *shaped]


def expand(values: tf.Tensor, inverse: tf.Tensor) -> list[tf.Tensor]:
    return [_take(values, inverse)]


def pool(
    values: tf.Tensor,
    inverse: tf.Tensor,
    bags: tf.Tensor,
    weights: tf.Tensor,
    bag_count: tf.Tensor,
) -> list[tf.Tensor]:
    """As in `MxRecPool`, empty `weights` are all ones."""
    inverse, weights = tf.reshape(inverse, [-1]), tf.reshape(weights, [-1])
    weights = tf.concat([weights, tf.fill([tf.size(inverse) - tf.size(weights)], 1.0)], 0)
    terms = _take(values, inverse) * tf.expand_dims(weights, 1)
    return [tf.unsorted_segment_sum(terms, tf.reshape(bags, [-1]), bag_count)]

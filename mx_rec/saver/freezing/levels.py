"""A frozen table as levels of sorted keys, in ops that every TensorFlow has.

A plain frozen table is one level. An updatable one has newer levels over that, which hide its keys.
No op here changes a level, so a request can go on reading one that an update has replaced.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from mx_rec.compat import tf

LAST_KEY = 2**63 - 1
REMOVED = -1  # The place of a key that a newer level takes out of the table.


class Level(NamedTuple):
    """`keys` are sorted, and end with an extra `LAST_KEY`, so that a search always lands on an entry.

    `places` gives each entry's index in `rows`. Row 0 is zeros: it is the row of that last entry, and
    of every key that is not held.
    """

    keys: tf.Tensor
    places: tf.Tensor
    rows: tf.Tensor


def take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.GatherV2(params=values, indices=indices, axis=0)


def _put(values: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
    """`indices` is [n, 1]."""
    if values.dtype == tf.string:  # Not every release can scatter those.
        every = tf.range(tf.shape(values)[0])
        return tf.dynamic_stitch([every, tf.cast(indices[:, 0], tf.int32)], [values, updates])
    return tf.raw_ops.TensorScatterUpdate(tensor=values, indices=indices, updates=updates)


def _search(sorted_keys: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    entries = tf.raw_ops.LowerBound(
        sorted_inputs=tf.expand_dims(sorted_keys, 0), values=tf.expand_dims(keys, 0)
    )
    return tf.squeeze(entries, [0])


def _places_of(level: Level, keys: tf.Tensor) -> tf.Tensor:
    entries = _search(level.keys, keys)
    is_there = tf.equal(take(level.keys, entries), keys)
    return take(level.places, entries) * tf.cast(is_there, tf.int32)


def find(levels: Sequence[Level], keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The keys' stored rows, and whether each is held. `levels` begin with the oldest."""
    places = _places_of(levels[0], keys)
    rows = take(levels[0].rows, places)
    for level in levels[1:]:
        newer = _places_of(level, keys)
        hits = tf.where(newer)
        newer = tf.gather_nd(newer, hits)
        rows = _put(rows, hits, take(level.rows, tf.maximum(newer, 0)))
        places = _put(places, hits, newer)
    return rows, places > 0


def entries_of(levels: Sequence[Level]) -> tuple[tf.Tensor, tf.Tensor]:
    """The keys and places of one level that equals these, if their rows were laid end to end."""
    keys, places, start = levels[0].keys, levels[0].places, 0
    for older, newer in zip(levels, levels[1:]):
        start += tf.shape(older.rows)[0]
        moved = newer.places + start * tf.cast(newer.places > 0, tf.int32)
        keys, places = _overlaid(keys, places, newer.keys[:-1], moved[:-1])
    return keys, places


def _overlaid(
    keys: tf.Tensor, places: tf.Tensor, new_keys: tf.Tensor, new_places: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Merges two sorted lists, in time linear in the first."""
    entries = _search(keys, new_keys)
    is_held = tf.equal(take(keys, entries), new_keys) & (entries < tf.size(keys) - 1)
    added = tf.cast(~is_held, tf.int32)
    targets = tf.expand_dims(entries + tf.cumsum(added, exclusive=True), 1)
    total = tf.size(keys) + tf.reduce_sum(added)
    sources = tf.cumsum(1 - tf.scatter_nd(targets, added, tf.stack([total])), exclusive=True)
    return (
        _put(take(keys, sources), targets, new_keys),
        _put(take(places, sources), targets, new_places),
    )


def without_removed(keys: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    kept = tf.squeeze(tf.where(tf.not_equal(places, REMOVED)), [1])
    return take(keys, kept), take(places, kept)


def rows_at(levels: Sequence[Level], places: tf.Tensor) -> tf.Tensor:
    """For places as `entries_of` gives them, none of which is `REMOVED`."""
    if len(levels) == 1:
        return take(levels[0].rows, places)
    start = tf.shape(levels[0].rows)[0]
    rows = take(levels[0].rows, places * tf.cast(places < start, tf.int32))
    for level in levels[1:]:
        stop = start + tf.shape(level.rows)[0]
        hits = tf.where((places >= start) & (places < stop))
        rows = _put(rows, hits, take(level.rows, tf.gather_nd(places, hits) - start))
        start = stop
    return rows


def merged(older: Level, newer: Level, is_oldest: bool) -> Level:
    """Removals are kept while there is an older level for them to hide."""
    keys, places = entries_of([older, newer])
    if is_oldest:
        keys, places = without_removed(keys, places)
    rows = rows_at([older, newer], tf.concat([[0], tf.maximum(places, 0)], 0))
    return Level(keys, tf.where_v2(places > 0, tf.range(1, tf.size(places) + 1), places), rows)


def of_changes(keys: tf.Tensor, rows: tf.Tensor, removed: tf.Tensor) -> Level:
    places = tf.concat([tf.range(1, tf.size(keys) + 1), tf.fill(tf.shape(removed), REMOVED)], 0)
    both = tf.concat([keys, removed], 0)
    order = tf.reverse(tf.nn.top_k(both, tf.size(both)).indices, [0])
    return Level(
        tf.concat([take(both, order), tf.constant([LAST_KEY], tf.int64)], 0),
        tf.concat([take(places, order), [0]], 0),
        tf.pad(rows, [[1, 0], [0, 0]], constant_values="" if rows.dtype == tf.string else 0),
    )


def empty(dtype: tf.DType, width: int) -> Level:
    return Level(tf.constant([LAST_KEY], tf.int64), tf.constant([0]), tf.zeros([1, width], dtype))

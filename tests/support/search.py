"""`top_k` in NumPy."""

import numpy as np


def scores_of(queries, rows):
    """float32 [..., rows], summed from the first column to the last, as a live table does."""
    queries, rows = np.asarray(queries, np.float32), np.asarray(rows, np.float32)
    total = np.zeros((*queries.shape[:-1], len(rows)), np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for column in range(rows.shape[1]):
            total += queries[..., column, None] * rows[:, column]
    return total


def top_k(keys, rows, queries, k):
    scores = scores_of(queries, rows)
    keys = np.broadcast_to(np.asarray(keys, np.int64), scores.shape)
    order = np.lexsort((keys, np.where(np.isnan(scores), np.inf, -scores)))[..., :k]
    padding = [(0, 0)] * (order.ndim - 1) + [(0, k - order.shape[-1])]
    return [
        np.pad(np.take_along_axis(each, order, -1), padding, "constant", constant_values=filler)
        for each, filler in ((scores, -np.inf), (keys, -1))
    ]


def small_numbers(*shape, seed=0):
    """Their products add up exactly in any order, and often to the same score."""
    return np.random.RandomState(seed).randint(-2, 3, shape).astype(np.float32)


def assert_same(results, expected):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        assert np.shape(result) == np.shape(wanted)
        np.testing.assert_array_equal(result, wanted)

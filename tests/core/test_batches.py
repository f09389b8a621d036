"""The op library with no front end: a table that Python opens, and batches that span runs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.native import engine
from mx_rec.native.library import library

CONFIG = "version=1\nname=t\nid=13\ndim=2\ncenter=1\ncache_rows=4\n"
NO_COUNTS, NO_TIMES = np.empty(0, np.int32), np.empty(0, np.int64)


def test_a_batch_is_updated_in_a_later_run_until_the_next_begins():
    resource = engine.TableResource(CONFIG)
    handle = resource.open()
    cache = tf.Variable(tf.zeros([4, 2]), use_resource=False)
    batch, keys = tf.placeholder(tf.int64), tf.placeholder(tf.int64)
    _, (rows,), _ = library.mx_rec_fetch([batch], [keys], [NO_COUNTS], [NO_TIMES], [cache])
    halve = library.mx_rec_update([0, 0, 1], [0.5, 0], [batch], [rows], [tf.ones([1, 2])], [cache])
    new_batch = library.mx_rec_batch(handle.number)
    values, _ = library.mx_rec_read(batch, np.array([7, 8]))
    with tf.Session() as session:
        session.run([cache.initializer, library.mx_rec_reset(handle.number)])
        first, second = session.run(new_batch), session.run(new_batch)
        fetched = session.run(rows, {batch: first, keys: [7]})
        session.run(halve, {batch: first, rows: fetched})
        session.run(rows, {batch: second, keys: [8]})
        with pytest.raises(tf.errors.FailedPreconditionError, match="refused a step"):
            session.run(halve, {batch: first, rows: fetched})
        assert_array_equal(session.run(values, {batch: first}), [[0.5, 0.5], [1, 1]])

        assert resource.is_open
        del handle
        assert not resource.is_open and dict(resource.stats())["keys"] == 2
        with pytest.raises(tf.errors.FailedPreconditionError, match="No live table"):
            session.run(values, {batch: second})

"""The initial rows of a frozen model, against the engine's."""

import dataclasses

import numpy as np
import pytest

from mx_rec.compat import tf
from mx_rec.config.table import Sampling
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.saver.freeze import freeze
from mx_rec.v1.model import graph_model
from tests.convert.support import served

SAMPLE = np.random.RandomState(0).randn(37, 3)


@pytest.mark.parametrize(
    ("initializer", "sampling", "dtype"),
    [
        pytest.param(
            tf.truncated_normal_initializer(1, 2),
            Sampling.ROWS,
            tf.float32,
            marks=pytest.mark.releases,
        ),
        (tf.random_normal_initializer(), Sampling.ROWS, tf.float32),
        (tf.random_uniform_initializer(-1, 2), Sampling.ROWS, tf.float32),
        ([1, 2, 3.3], Sampling.ROWS, tf.float16),
        *zip([SAMPLE] * 3, Sampling, [tf.float32, tf.bfloat16, tf.float32]),
    ],
)
def test_freezing_computes_each_kind_of_row(initializer, sampling, dtype):
    table = create_table(tf.int64, 3, "t", initializer, value_dtype=dtype)
    start = dataclasses.replace(table.config.initializer, sampling=sampling)
    graph_model.of().configure(table, "test", initializer=start, reads_initial_rows=True)
    ids = tf.placeholder(tf.int64, [None])
    rows = sparse_lookup(table, ids, is_train=False)
    keys = [*range(-500, 500), *np.random.RandomState(0).randint(-(2**63), 2**63 - 1, 2000)]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        expected = session.run(rows, {ids: keys})
        tf.saved_model.simple_save(session, "export", {"ids": ids}, {"rows": rows})
    assert np.flatnonzero(~expected.any(1)).tolist() == [keys.index(-1)]
    freeze("export", "frozen")
    found = served("frozen", "serving_default", "rows", ids=keys)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

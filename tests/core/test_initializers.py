"""New rows have the distribution of the initializer that they come from."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from tests.support.models import make_table, started_session
from tests.support.reference import initial_rows

keras = tf.keras.initializers
INITIALIZERS = {
    "zeros class": lambda: tf.zeros_initializer,
    "ones": tf.ones_initializer,
    "constant": lambda: tf.constant_initializer(0.25),
    "uniform": lambda: tf.random_uniform_initializer(-1, 3, seed=1),
    "default uniform": lambda: tf.random_uniform_initializer(seed=1),
    "normal": lambda: tf.random_normal_initializer(2, 0.5, seed=1),
    "truncated": lambda: tf.truncated_normal_initializer(1, 2, seed=1),
    "glorot": lambda: tf.glorot_uniform_initializer(seed=1),
    "scaling": lambda: tf.variance_scaling_initializer(3, seed=1),
    "untruncated": lambda: tf.variance_scaling_initializer(3, "fan_avg", "untruncated_normal", 1),
    "keras constant": lambda: keras.Constant(-2),
    "keras uniform": lambda: keras.RandomUniform(seed=1),
    "keras normal": lambda: keras.RandomNormal(seed=1),
    "keras truncated": lambda: keras.TruncatedNormal(seed=1),
    "keras he": lambda: keras.he_normal(seed=1),
}


def test_rows_follow_each_initializer():
    pairs = {}
    for i, (name, make) in enumerate(INITIALIZERS.items()):
        table = make_table(f"t{i}", 200, emb_initializer=make(), init_param=2.0)
        stock = make()() if name == "zeros class" else make()
        pairs[name] = sparse_lookup(table, np.arange(200), is_grad=False), 2 * stock([200, 200])
    levels = np.linspace(0.01, 0.99, 15)
    with started_session() as session:
        for name, (ours, stock) in session.run(pairs).items():
            gap = np.abs(np.quantile(ours, levels) - np.quantile(stock, levels)).max()
            assert gap <= 0.08 * stock.std(), name


def test_a_constant_may_be_a_row():
    table = make_table(emb_initializer=tf.constant_initializer([1, 2, 3, 4]))
    assert_array_equal(initial_rows(table, [5, 6]), [[1, 2, 3, 4]] * 2)


@pytest.mark.parametrize(
    ("name", "seed", "is_same"), [("a", 1, True), ("b", 1, False), ("a", 2, False)]
)
def test_a_row_depends_on_the_seed_and_the_name(name, seed, is_same):
    expected = initial_rows(make_table("a"), range(9))
    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        other = make_table(name, tier="ddr", emb_initializer=tf.random_normal_initializer())
    assert (initial_rows(other, range(9)) == expected).all() == is_same


def test_rows_and_columns_are_not_correlated():
    rows = initial_rows(make_table(dim=32), range(4000))
    assert np.abs(np.corrcoef(np.c_[rows[:-1], rows[1:]].T) - np.eye(64)).max() < 0.08

"""A table trains as a plain variable does, wherever its rows are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import adagrad, for_tables, ftrl, gradient_descent
from mx_rec.util.initialize import init
from tests.support.models import (
    Model,
    ids_placeholder,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable, each_optimizer_with, initial_rows

ALL_KEYS = np.arange(300)


@pytest.mark.gpu_path
@pytest.mark.card
@pytest.mark.parametrize(
    ("optimizer", "dim"), each_optimizer_with([37]) + each_optimizer_with([7, 1])
)
def test_training_follows_the_formula(optimizer, dim):
    model = Model(make_table(dim=dim, tier="ddr"), optimizer)
    reference, batches = ReferenceTable(model.table, optimizer), zipf_batches()
    with started_session() as session:
        losses = model.train(session, batches)
        assert_allclose(losses, [reference.train(keys) for keys in batches], rtol=1e-4)
        assert_allclose(model.read(session), reference.read(ALL_KEYS), atol=1e-4)
    assert model.table.size() == len(reference.rows)
    assert model.table.stats()["ddr_hits"] > 0


def _ftrl(make):
    return make(0.1, learning_rate_power=-0.4, l1_regularization_strength=0.2)


STOCK = {
    "sgd": (
        lambda: gradient_descent.create_hash_optimizer(0.01),
        lambda: tf.train.GradientDescentOptimizer(0.01),
    ),
    "plain sgd": (None, lambda: tf.train.GradientDescentOptimizer(0.01)),
    "adagrad": (
        lambda: adagrad.create_hash_optimizer(0.1),
        lambda: tf.train.AdagradOptimizer(0.1, 0.9),
    ),
    "ftrl": (lambda: _ftrl(ftrl.create_hash_optimizer), lambda: _ftrl(tf.train.FtrlOptimizer)),
    "wrapped momentum": (for_tables, lambda: tf.train.MomentumOptimizer(0.01, 0.9)),
    "wrapped rmsprop": (
        for_tables,
        lambda: tf.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True),
    ),
    "wrapped adadelta": (for_tables, lambda: tf.train.AdadeltaOptimizer(1.0, epsilon=1e-3)),
    "wrapped ftrl": (for_tables, lambda: _ftrl(tf.train.FtrlOptimizer)),
}


@pytest.mark.parametrize("name", STOCK)
def test_same_numbers_as_a_dense_variable(name):
    ours, stock = STOCK[name]
    optimizer = stock() if ours is None else for_tables(stock()) if ours is for_tables else ours()
    model = Model(make_table(tier="ddr"), optimizer)
    dense = tf.Variable(initial_rows(model.table, ALL_KEYS))
    dense_step = stock().minimize(loss_of(tf.gather(dense, model.ids)), var_list=[dense])
    batches = zipf_batches()
    with started_session() as session:
        for keys in batches:
            session.run([model.train_op, dense_step], {model.ids: keys})
        seen = np.unique(batches)
        assert_allclose(model.read(session, seen), session.run(dense)[seen], atol=1e-4)


def _trained_bits(optimizer, batches, settings, **table):
    init(**settings)
    with tf.Graph().as_default():
        tf.set_random_seed(3)
        rows_table = make_table(dim=20, **table)
        ids = ids_placeholder()
        rows = sparse_lookup(rows_table, ids)
        weights = tf.Variable(tf.random_normal([20]))
        step = OPTIMIZERS[optimizer][0]().minimize(loss_of(rows * weights))
        read = sparse_lookup(rows_table, np.unique(batches), is_train=False)
        with started_session() as session:
            for keys in batches:
                session.run(step, {ids: keys})
            return session.run(read)


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_placement_and_threads_change_no_bit(optimizer):
    batches = zipf_batches(steps=4, shape=(40_000,), keys=100_000)
    expected = _trained_bits(
        optimizer, batches, {"engine_threads": 1}, device_vocabulary_size=100_000
    )
    for settings, cache, host in [
        ({"engine_threads": 4}, 100_000, 0),
        ({"engine_threads": 3}, 20_000, 100_000),
        ({"use_dynamic_expansion": True}, 1, 0),
    ]:
        sizes = {"device_vocabulary_size": cache, "host_vocabulary_size": host}
        assert_array_equal(_trained_bits(optimizer, batches, settings, **sizes), expected)

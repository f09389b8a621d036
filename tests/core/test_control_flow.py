"""Lookups and updates inside cond and while, in both of TensorFlow's styles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from tests.support.models import (
    Model,
    ids_placeholder,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("control_flow")]
ALL_KEYS = np.arange(300)


@pytest.mark.card
def test_only_the_branch_taken_moves_rows():
    table, ids, is_even = (
        make_table(tier="ddr"),
        tf.placeholder(tf.int64, [2, 8]),
        tf.placeholder(tf.bool, []),
    )
    left, right = ids[0], ids[1]
    loss = tf.cond(
        is_even,
        lambda: loss_of(sparse_lookup(table, left)),
        lambda: loss_of(sparse_lookup(table, right)),
    )
    step = OPTIMIZERS["adam"][0]().minimize(loss)
    reference, rows = ReferenceTable(table, "adam"), sparse_lookup(table, ALL_KEYS, is_train=False)
    with started_session() as session:
        for i, keys in enumerate(zipf_batches(20, (2, 8))):
            reference.lookup(keys)
            got, _ = session.run([loss, step], {ids: keys, is_even: i % 2 == 0})
            assert_allclose(got, reference.train(keys[i % 2]), rtol=1e-5)
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-5)


@pytest.mark.parametrize("combiner", [None, "sum"])
def test_a_loop_sums_its_gradients(combiner):
    table, ids, turns = (
        make_table(tier="ddr"),
        tf.placeholder(tf.int64, [8, 1]),
        tf.placeholder(tf.int32, []),
    )

    def body(i, total):
        return i + 1, total + loss_of(sparse_lookup(table, ids, combiner=combiner))

    _, loss = tf.while_loop(lambda i, _: i < turns, body, [0, 0.0])
    step = OPTIMIZERS["ftrl"][0]().minimize(loss)
    reference, rows = ReferenceTable(table, "ftrl"), sparse_lookup(table, ALL_KEYS, is_train=False)
    with started_session() as session:
        for i, keys in enumerate(zipf_batches(12, (8, 1))):
            session.run(step, {ids: keys, turns: i % 3})
            reference.lookup(keys)
            reference.train(np.repeat(keys, i % 3))
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-5)


def test_a_gradient_inside_a_function_is_refused_with_the_remedy():
    table = make_table()
    loss = tf.reduce_sum(sparse_lookup(table, [1]))
    with pytest.raises(ValueError, match="only apply_gradients inside"):
        tf.function(lambda: tf.gradients(loss, [table.variable]), autograph=False)()


def test_keys_from_inside_a_body_can_be_read_but_not_trained():
    model = Model()

    def loop(is_train):
        def body(i, total):
            return i + 1, total + sparse_lookup(model.table, i, is_train=is_train)

        return tf.while_loop(lambda i, _: i < 3, body, [0, tf.zeros([4])])[1]

    total = loop(is_train=False)
    with tf.Graph().as_default():
        table = make_table()
        with pytest.raises(ValueError, match=r"'items'.*inside.*index the result"):
            tf.while_loop(lambda i: i < 3, lambda i: i + tf.size(sparse_lookup(table, i)), [0])
    with started_session() as session:
        model.train(session, [[0, 1, 2]])
        assert_allclose(session.run(total), model.read(session, [0, 1, 2]).sum(0), rtol=1e-6)


def test_a_loss_scaler_can_skip_the_update(accelerator, control_flow):
    table, ids, is_finite = make_table(tier="ddr"), ids_placeholder(), tf.placeholder(tf.bool, [])
    optimizer = OPTIMIZERS["adam"][0]()
    pairs = optimizer.compute_gradients(loss_of(sparse_lookup(table, ids)))
    is_on_card = table.backend.name == "ascend"
    if is_on_card or (accelerator and control_flow == "function"):
        remedy = "skip_non_finite" if is_on_card else "disable_control_flow_v2"
        with pytest.raises(RuntimeError, match=remedy):
            tf.cond(is_finite, lambda: optimizer.apply_gradients(pairs), tf.no_op)
        return
    step = tf.cond(is_finite, lambda: optimizer.apply_gradients(pairs), tf.no_op)
    reference, rows = ReferenceTable(table, "adam"), sparse_lookup(table, ALL_KEYS, is_train=False)
    with started_session() as session:
        for i, keys in enumerate(zipf_batches(12)):
            session.run([step, pairs[0][0]], {ids: keys, is_finite: i % 3 != 0})
            (reference.train if i % 3 else reference.lookup)(keys)
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-5)

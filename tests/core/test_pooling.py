"""Pooled lookups, against tf.nn.embedding_lookup_sparse on a dense variable."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import adagrad
from tests.support.models import initialized_session, loss_of, make_table, started_session
from tests.support.reference import initial_rows

BAGS = [[3, 1, 3], [], [0], [2, -1, 4, 1], [-1], [5]]
PADDED = np.array([bag + [-1] * (4 - len(bag)) for bag in BAGS], np.int64)


def as_form(form, padded):
    ragged = tf.RaggedTensor.from_tensor(padded, lengths=[len(bag) for bag in BAGS])
    return {"dense": padded, "ragged": ragged, "sparse": ragged.to_sparse()}[form]


@pytest.mark.parametrize(
    ("form", "is_weighted"),
    [("sparse", False), ("sparse", True), ("ragged", True), ("dense", True)],
)
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_values_and_gradients_match_stock_pooling(combiner, form, is_weighted):
    table = make_table()
    dense = tf.Variable(initial_rows(table, range(6)))
    weights = tf.constant(np.random.RandomState(0).uniform(0.5, 2, PADDED.shape), tf.float32)
    ids = as_form(form, tf.constant(PADDED))
    ours = sparse_lookup(
        table, ids, combiner=combiner, weights=as_form(form, weights) if is_weighted else None
    )
    places = np.argwhere(PADDED >= 0)
    stock = tf.nn.embedding_lookup_sparse(
        dense,
        tf.SparseTensor(places, PADDED[PADDED >= 0], PADDED.shape),
        tf.SparseTensor(places, tf.gather_nd(weights, places), PADDED.shape)
        if is_weighted
        else None,
        combiner=combiner,
    )
    filled = [0, 2, 3, 5]
    losses = [loss_of(tf.gather(result, filled)) for result in (ours, stock)]
    step = [
        adagrad.create_hash_optimizer(0.1).minimize(losses[0]),
        tf.train.AdagradOptimizer(0.1, 0.9).minimize(losses[1], var_list=[dense]),
    ]
    by_weight = [tf.gradients(loss, weights)[0] for loss in losses] if is_weighted else []
    with started_session() as session:
        for _ in range(3):
            session.run(step)
        got, expected = session.run([ours, stock])
        assert_allclose(got[filled], expected[filled], atol=1e-5)
        assert got.shape == (6, 4) and not got[[1, 4]].any()
        if is_weighted:
            assert_allclose(*session.run(by_weight), atol=1e-5)


@pytest.mark.card
def test_an_unknown_key_counts_as_the_default_value():
    table = make_table()
    known = sparse_lookup(table, [3], is_grad=False)
    ids = tf.sparse.reshape(as_form("sparse", PADDED), [2, 3, 4])
    pooled = sparse_lookup(table, ids, is_train=False, combiner="mean", serving_default_value=9.0)
    with started_session() as session:
        (row,) = session.run(known)
        expected = [(2 * row + 9) / 3, 0 * row, *(np.full(4, value) for value in (9, 9, 0, 9))]
        assert_allclose(session.run(pooled), np.reshape(expected, [2, 3, 4]), rtol=1e-6)


def test_a_batch_may_have_no_keys_and_a_bad_bag_is_an_error():
    ids = tf.sparse_placeholder(tf.int64, [None, None])
    pooled = sparse_lookup(make_table(), ids, is_train=False, combiner="sqrtn")
    with initialized_session() as session:
        values = session.run(pooled, {ids: (np.zeros([0, 2]), [], [3, 1])})
        assert_allclose(values, np.zeros([3, 4]))
        with pytest.raises(tf.errors.InvalidArgumentError, match="7"):
            session.run(pooled, {ids: ([[7, 0]], [1], [3, 1])})


@pytest.mark.releases
def test_sparse_ids_with_no_static_rank_pool_as_a_matrix_and_must_be_one():
    table, ids = make_table(), tf.sparse_placeholder(tf.int64)
    pooled = sparse_lookup(table, ids, combiner="sum", is_grad=False)
    assert pooled.shape.as_list() == [None, 4]
    with started_session() as session:
        result = session.run(pooled, {ids: ([[1, 0], [1, 1]], [5, 7], [2, 2])})
        assert_allclose(result, [np.zeros(4), initial_rows(table, [5, 7]).sum(0)], atol=1e-6)
        with pytest.raises(tf.errors.InvalidArgumentError, match="must have rank 2"):
            session.run(pooled, {ids: ([[1, 0, 0]], [5], [2, 2, 2])})


def test_ids_may_be_what_a_session_gave_and_other_things_are_refused_by_name():
    table = make_table()
    given = [
        tf.SparseTensorValue(np.int64([[0, 0], [0, 1]]), np.int64([5, 7]), np.int64([1, 2])),
        tf.ragged.constant_value([[5, 7]]),
    ]
    pooled = [sparse_lookup(table, ids, combiner="sum", is_grad=False) for ids in given]
    with started_session() as session:
        assert_allclose(session.run(pooled), [[initial_rows(table, [5, 7]).sum(0)]] * 2, atol=1e-6)
    for ids, weights in [
        (None, None),
        ({"item": tf.constant([1])}, None),
        ([[1], [2, 3]], None),
        ([[5, 7]], given[0]),
        ([[1]], [["1"]]),
    ]:
        with pytest.raises((TypeError, ValueError), match="of a lookup of table 'items'"):
            sparse_lookup(table, ids, is_train=False, combiner="sum", weights=weights)

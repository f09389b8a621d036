"""Groups, special keys, default values, and the gradients that programs see."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.constants import constants
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import (
    adagrad_by_addr,
    gradient_descent,
    gradient_descent_by_addr,
    lazy_adam_by_addr,
)
from mx_rec.util.initialize import init
from mx_rec.util.variable import get_dense_and_sparse_variable
from tests.support.models import (
    Model,
    ids_placeholder,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable, initial_rows

ALL_KEYS = np.arange(300)


def reader(table, keys=ALL_KEYS):
    return sparse_lookup(table, keys, is_train=False)


@pytest.mark.card
def test_lookups_of_one_table_share_one_row_and_one_step(accelerator):
    table, ids = make_table(tier="ddr"), tf.placeholder(tf.int32, [8, 4])
    parts = [ids[0, 0], ids[1], ids[2:]]
    results = [sparse_lookup(table, part) for part in parts]
    assert [result.shape.as_list() for result in results] == [[4], [4, 4], [6, 4, 4]]
    (gradient,) = tf.gradients(sum(map(loss_of, results)), get_dense_and_sparse_variable()[1])
    step = OPTIMIZERS["adam"][0]().apply_gradients([(gradient, table.variable)])
    reference, rows = ReferenceTable(table, "adam"), reader(table)
    with started_session() as session:
        for keys in zipf_batches():
            used = np.r_[keys[0, 0], keys[1:].ravel()]
            indices, _ = session.run([gradient.indices, step], {ids: keys})
            if accelerator == "static":
                indices = indices[indices != table.config.cache_rows]  # Padding names a spare row.
            assert len(indices) == len(set(indices)) == len(set(used))
            reference.train(used)
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-4)


@pytest.mark.card
def test_lookups_fed_apart_run_apart_and_clip_as_one():
    table, left, right = make_table(), ids_placeholder(), ids_placeholder()
    left_rows, right_rows = sparse_lookup(table, left), sparse_lookup(table, right)
    gradients = tf.gradients(tf.reduce_sum(left_rows) + tf.reduce_sum(right_rows), [table.variable])
    clipped, norm = tf.clip_by_global_norm(gradients, 1.0)
    step = gradient_descent.create_hash_optimizer(1.0).apply_gradients(
        zip(clipped, [table.variable])
    )
    with started_session() as session:
        session.run(left_rows, {left: [1]})
        assert table.size() == 1
        value, _ = session.run([norm, step], {left: [1, 2], right: [1, 1]})
        assert_allclose(value, np.sqrt(4 * (3**2 + 1)), rtol=1e-6)
        expected = initial_rows(table, [1, 2]) - np.array([[3], [1]]) / value
        assert_allclose(session.run(left_rows, {left: [1, 2]}), expected, atol=1e-6)


@pytest.mark.card
def test_keys_may_depend_on_an_earlier_lookup():
    table, ids = make_table(device_vocabulary_size=40, host_vocabulary_size=999), ids_placeholder()
    first = sparse_lookup(table, ids)
    derived = tf.argmax(first, axis=-1)
    step = OPTIMIZERS["adagrad"][0]().minimize(
        loss_of(first) + loss_of(sparse_lookup(table, derived))
    )
    reference, rows = ReferenceTable(table), reader(table)
    with started_session() as session:
        for keys in zipf_batches():
            reference.train(np.stack([keys, session.run([derived, step], {ids: keys})[0]]))
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-4)


def test_a_lookup_with_no_gradient_moves_no_row():
    table, ids = make_table(), ids_placeholder()
    used, unused = sparse_lookup(table, ids), sparse_lookup(table, ids + 10)
    frozen = sparse_lookup(table, ids + 20, is_grad=False)
    step = OPTIMIZERS["ftrl"][0]().minimize(loss_of(used * frozen * tf.stop_gradient(unused)))
    rows = reader(table, [1, 11, 21])
    with started_session() as session:
        session.run(step, {ids: [1]})
        moved = (session.run(rows) != initial_rows(table, [1, 11, 21])).any(axis=1)
    assert moved.tolist() == [True, False, False]


def test_two_losses_may_each_take_a_gradient():
    table, ids = make_table(), ids_placeholder()
    first = tf.gradients(loss_of(sparse_lookup(table, ids)), [table.variable])
    second = tf.gradients(loss_of(sparse_lookup(table, ids + 1)), [table.variable])
    step = OPTIMIZERS["adagrad"][0]().apply_gradients(zip(first + second, [table.variable] * 2))
    reference, rows = ReferenceTable(table), reader(table)
    with started_session() as session:
        for keys in zipf_batches(5):
            session.run(step, {ids: keys})
            reference.train(np.stack([keys, keys + 1]))
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-5)


@pytest.mark.card
def test_every_int64_but_minus_one_is_a_key():
    keys = [-(2**63), 2**63 - 1, 0, -2, -1]
    model = Model(serving_default_value=[1.0, 2, 3, 4])
    reference = ReferenceTable(model.table)
    with started_session() as session:
        model.train(session, [keys, []])
        reference.train(keys)
        assert_allclose(model.read(session, keys), reference.read(keys), atol=1e-6)
        assert_array_equal(session.run(model.rows, {model.ids: -1}), [1, 2, 3, 4])
    assert model.table.size() == 4


@pytest.mark.card
def test_padding_keys_keep_their_first_row():
    model = Model(make_table(padding_keys=[0, 7], padding_keys_mask=True), "ftrl")
    with started_session() as session:
        model.train(session, [[0, 7, 1]] * 3)
        same = (model.read(session, [0, 7, 1]) == initial_rows(model.table, [0, 7, 1])).all(axis=1)
    assert same.tolist() == [True, True, False]


def test_string_keys_are_their_farmhash_fingerprints():
    table, texts = make_table(key_dtype=tf.string), tf.placeholder(tf.string, [None])
    rows = sparse_lookup(table, texts, is_grad=False)
    words = ["apple", "", "ä b", "apple"]
    with started_session() as session:
        values = session.run(rows, {texts: words})
        assert session.run(rows, {texts: []}).shape == (0, 4)
        # The same fingerprint, less its sign bit.
        low = session.run(tf.strings.to_hash_bucket_fast(words, 2**62))
    candidates = low[:, None] + np.array([0, 1, -2, -1]) * 2**62
    assert (initial_rows(table, candidates) == values[:, None]).all(-1).any(-1).tolist() == [
        1,
        0,
        1,
        1,
    ]
    assert not values[1].any() and table.size() == 2


BY_ADDRESS = {
    "sgd": lambda: gradient_descent_by_addr.create_hash_optimizer_by_addr(0.1, 0.01),
    "adagrad": lambda: adagrad_by_addr.create_hash_optimizer_by_address(0.1, 0.5),
    "adam": lambda: lazy_adam_by_addr.create_hash_optimizer_by_address(0.01, epsilon=1e-3),
}


@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("name", BY_ADDRESS)
def test_programs_with_dynamic_expansion_train_by_address(name, limit):
    init(use_dynamic_expansion=True)
    table, ids = make_table(device_vocabulary_size=0), ids_placeholder()
    loss = loss_of(sparse_lookup(table, ids))
    sparse_lookup(table, ids + 150)
    gradients = tf.gradients(loss, tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_LOCAL_EMB))
    if limit:
        gradients = [tf.clip_by_value(gradient, -limit, limit) for gradient in gradients]
    addresses = tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_ID_OFFSET)
    step = BY_ADDRESS[name]().apply_gradients(zip(gradients, addresses))
    reference, rows = ReferenceTable(table, name), reader(table)
    with started_session() as session:
        for keys in zipf_batches(10):
            session.run(step, {ids: keys})
            reference.lookup(keys + 150)
            unique, counts = np.unique(keys, return_counts=True)
            sums = (reference.lookup(unique) - 1) * counts[:, None]
            reference.update(unique, np.clip(sums, -limit, limit) if limit else sums)
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-4)


@pytest.mark.card
@pytest.mark.parametrize("enable_merge", [False, True])
def test_merged_tables_share_ops_and_keep_their_own_keys(enable_merge, graph):
    tables = [
        make_table(name, dim, "ddr", enable_merge=enable_merge)
        for name, dim in zip("abc", [4, 4, 2])
    ]
    ids = ids_placeholder()
    loss = sum(loss_of(sparse_lookup(table, ids // (i + 1))) for i, table in enumerate(tables))
    step = OPTIMIZERS["adam"][0]().minimize(loss)
    references, rows = (
        [ReferenceTable(table, "adam") for table in tables],
        list(map(reader, tables)),
    )
    with started_session() as session:
        for keys in zipf_batches():
            session.run(step, {ids: keys})
            for i, reference in enumerate(references):
                reference.train(keys // (i + 1))
        for values, reference in zip(session.run(rows), references):
            assert_allclose(values, reference.read(ALL_KEYS), atol=1e-4)
    if tables[0].backend.name == "cpu":
        types = [op.type for op in graph.get_operations()]
        assert (
            types.count("MxRecFetchInPlace")
            == types.count("MxRecUpdate")
            == (2 if enable_merge else 3)
        )


def test_gradients_by_address_add_up_and_leave_out_no_key():
    table = make_table(emb_initializer=tf.zeros_initializer())
    losses = [tf.reduce_sum(sparse_lookup(table, keys)) for keys in ([1, -1, -1], [2])]
    rows = tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_LOCAL_EMB)
    gradient = sum(tf.gradients(loss, rows)[0] for loss in losses)
    (address,) = tf.get_collection(constants.ASCEND_SPARSE_LOOKUP_ID_OFFSET)
    step = gradient_descent.create_hash_optimizer(1.0).apply_gradients([(gradient, address)])
    total, result = tf.reduce_sum(gradient), reader(table, [1, 2])
    with started_session() as session:
        assert session.run([total, step])[0] == 8
        assert_array_equal(session.run(result), -np.ones([2, 4]))

"""Gradients and optimizers beside stock TensorFlow's, on a plain variable with the same rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import AccumulatingOptimizer, for_tables, gradient_descent, lazy_adam
from tests.support.models import Model, ids_placeholder, loss_of, make_table, started_session
from tests.support.reference import OPTIMIZERS, ReferenceTable, initial_rows

KEYS = np.arange(8)
IDS = np.array([[5, 1, 5], [2, 1, 7]])


def of_table(loss, inputs):
    return tf.gradients(loss, inputs["table"])[0]


def summed_by_row(gradient):
    rows, places = tf.unique(gradient.indices)
    return tf.unsorted_segment_sum(gradient.values, places, tf.size(rows))


PENALTIES = {
    "table": lambda loss, inputs: summed_by_row(of_table(loss, inputs)),
    "weights": lambda loss, inputs: tf.gradients(loss, inputs["weights"])[0],
    "dense": lambda loss, inputs: tf.gradients(loss, inputs["dense"])[0],
}


@pytest.mark.parametrize("combiner", [None, "sum", "mean"])
@pytest.mark.parametrize("penalized", PENALTIES)
def test_second_order_gradients(penalized, combiner):
    table = make_table()
    matrix, weights = tf.Variable(initial_rows(table, KEYS)), tf.Variable(np.float32(IDS + 1) / 8)
    dense = tf.Variable([0.5, -1.0, 0.25, 2.0])

    def stock():
        rows = tf.gather(matrix, IDS) * weights[..., None]
        if combiner is None:
            return rows
        total = tf.reduce_sum(rows, 1)
        return total / tf.reduce_sum(weights, 1, keepdims=True) if combiner == "mean" else total

    def ours():
        if combiner is None:
            return sparse_lookup(table, IDS) * weights[..., None]
        pooled = {"combiner": combiner, "weights": weights, "serving_default_value": 1.0}
        return sparse_lookup(table, IDS, **pooled)

    def gradients(pooled, other, variable):
        loss = tf.reduce_sum(tf.tanh(pooled * dense)) + tf.reduce_sum(other**3)
        inputs = {"table": variable, "weights": weights, "dense": dense}
        total = loss + tf.nn.l2_loss(PENALTIES[penalized](loss, inputs))
        return tf.gradients(total, [variable, weights, dense])

    wanted = gradients(stock(), tf.gather(matrix, [1, 3]), matrix)
    found = gradients(ours(), sparse_lookup(table, [1, 3]), table.variable)
    step = gradient_descent.create_hash_optimizer(1.0).apply_gradients([(found[0], table.variable)])
    read, used = sparse_lookup(table, KEYS, is_train=False), [1, 2, 3, 5, 7]
    with started_session() as session:
        moved = session.run(matrix - tf.convert_to_tensor(wanted[0]))
        for own, other in zip(session.run([found[1:], step])[0], session.run(wanted[1:])):
            assert_allclose(own, other, rtol=1e-4, atol=1e-5)
        assert_allclose(session.run(read)[used], moved[used], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: tf.train.FtrlOptimizer(0.1), lambda: tf.train.RMSPropOptimizer(0.1)]
)
def test_accumulation_keeps_a_plain_embeddings_gradient_sparse(make, use_resource):
    ids, start = tf.placeholder(tf.int32, [None]), np.float32(np.arange(12).reshape(6, 2) + 2)
    matrices = [tf.Variable(start, use_resource=use_resource) for _ in range(2)]
    steps = [
        optimizer.minimize(loss_of(tf.gather(matrix, ids)), var_list=[matrix])
        for optimizer, matrix in zip([AccumulatingOptimizer(make(), 2), make()], matrices)
    ]
    with started_session() as session:
        for micro_batches in [[0, 1, 1], [1, 2]], [[3], []], [[2], [0, 2]]:
            for batch in micro_batches:
                session.run(steps[0], {ids: batch})
            session.run(steps[1], {ids: np.concatenate(micro_batches)})
            assert_allclose(*session.run(matrices), rtol=1e-5)
        assert_array_equal(session.run(matrices[0])[4:], start[4:])


def test_a_skipped_update_is_no_step_of_its_table():
    tables, scales = [make_table("first"), make_table("second")], tf.placeholder(tf.float32, [2])
    losses = [loss_of(sparse_lookup(table, [1, 2])) for table in tables]
    optimizer = OPTIMIZERS["adam"][0]()
    optimizer.skip_non_finite = True
    step, saver = optimizer.minimize(tf.reduce_sum(losses * scales)), tf.train.Saver()
    reads = [sparse_lookup(table, [1, 2], is_train=False) for table in tables]
    references = [ReferenceTable(table, "adam") for table in tables]
    with started_session() as session:
        for fed in [np.nan, np.inf], [1, np.nan], [1, 1], [np.nan, 1], [np.nan, 1], [1, 1]:
            session.run(step, {scales: fed})
            saver.restore(session, saver.save(session, "./model"))
            for reference, scale, read in zip(references, fed, reads):
                if scale == 1:
                    reference.train([1, 2])
                assert_allclose(session.run(read), reference.lookup([1, 2]), rtol=1e-5)


@pytest.mark.releases
def test_a_keras_schedule_counts_the_updates_across_a_restore():
    schedule = tf.keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    table = make_table()
    rows = sparse_lookup(table, [3])
    step = gradient_descent.create_hash_optimizer(schedule).minimize(tf.reduce_sum(rows))
    saver = tf.train.Saver()
    with started_session() as session:
        for _ in range(3):
            session.run(step)
            path = saver.save(session, "./model")
            session.run(tf.global_variables_initializer())
            saver.restore(session, path)
        assert_allclose(session.run(rows), initial_rows(table, [3]) - 0.875, atol=1e-6)
    with pytest.raises(TypeError, match="Only the learning rate may be a schedule"):
        lazy_adam.create_hash_optimizer(beta1=schedule)


@pytest.mark.releases
@pytest.mark.parametrize("wrap", [for_tables, lambda inner: AccumulatingOptimizer(inner, 2)])
def test_wrappers_refuse_a_keras_optimizer_by_name(wrap):
    with pytest.raises(TypeError, match=r"Keras optimizer.*mx_rec\.optimizers"):
        wrap(tf.keras.optimizers.SGD())


def test_an_adapted_optimizer_with_only_tables_to_train_needs_no_var_list():
    table, ids = make_table(), ids_placeholder()
    loss, reference = loss_of(sparse_lookup(table, ids)), ReferenceTable(table)
    step = for_tables(tf.train.AdagradOptimizer(0.1, 0.5)).minimize(loss)
    with started_session() as session:
        for _ in range(3):
            assert_allclose(session.run([loss, step], {ids: IDS})[0], reference.train(IDS), 1e-5)


def test_beside_dense_variables_it_is_told_what_it_lacks():
    loss = loss_of(sparse_lookup(make_table(), [1]) * tf.Variable(1.0))
    for_tables(tf.train.AdagradOptimizer(0.1)).minimize(loss)
    with pytest.raises(ValueError, match=r"'items'.*table\.variable.*var_list"):
        start_asc_pipeline()


def test_two_optimizers_that_share_a_loss_count_apart():
    first = Model(optimizer="adam")
    second = OPTIMIZERS["adam"][0]().minimize(first.loss)
    reference = ReferenceTable(first.table, "adam")
    with started_session() as session:
        first.train(session, [[4]] * 3)
        for _ in range(3):
            reference.train([4])
        session.run(second, {first.ids: [4]})
        reference.slots, reference.updates = {}, 0
        reference.train([4])
        assert_allclose(first.read(session, [4]), reference.read([4]), rtol=1e-5)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_table_stands_for_its_variable_in_a_var_list(adapted):
    table = make_table()
    loss, reference = loss_of(sparse_lookup(table, IDS)), ReferenceTable(table)
    stock = for_tables(tf.train.AdagradOptimizer(0.1, 0.5))
    step = (stock if adapted else OPTIMIZERS["adagrad"][0]()).minimize(loss, var_list=[table])
    with started_session() as session:
        for _ in range(2):
            assert_allclose(session.run([loss, step])[0], reference.train(IDS), 1e-5)

"""Users' own optimizers, accumulation, and what the built-in ones let programs change."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import AccumulatingOptimizer, for_tables, gradient_descent, lazy_adam
from mx_rec.optimizers.base import CustomizedOptimizer
from tests.support.models import (
    Model,
    ids_placeholder,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable, initial_rows

pytestmark = pytest.mark.releases

ALL_KEYS = np.arange(300)


class OwnAdagrad(tf.train.AdagradOptimizer, CustomizedOptimizer):
    def __init__(self):
        self.optimizer_type = "Own"
        super()._get_name(name="Own")
        super().__init__(0.1, name=self.unique_name)
        self._slot_num, self._derivative = 1, 2

    def get_slot_init_values(self):
        return [0.5]

    def _create_slots(self, var_list):
        for var in var_list:
            self._zeros_slot(var, "sum", self._name)

    def _apply_sparse_duplicate_indices(self, grad, var):
        slot = self.get_slot(var, "sum")
        total = tf.gather(slot, grad.indices) + tf.square(grad.values)
        return tf.group(
            tf.scatter_update(slot, grad.indices, total),
            tf.scatter_nd_add(var, grad.indices[:, None], -0.1 * grad.values / tf.sqrt(total)),
        )


@pytest.mark.card
@pytest.mark.smoke
def test_the_slots_of_a_users_optimizer_follow_the_rows():
    model = Model(make_table(tier="ddr"), OwnAdagrad())
    reference, batches = ReferenceTable(model.table), zipf_batches()
    with started_session() as session:
        assert_allclose(
            model.train(session, batches), list(map(reference.train, batches)), rtol=1e-5
        )
        with pytest.raises(tf.errors.FailedPreconditionError, match="slots of table 'items'"):
            session.run(tf.variables_initializer(model.optimizer.variables()))
        assert_allclose(
            model.train(session, batches), list(map(reference.train, batches)), rtol=1e-5
        )


@pytest.mark.smoke
@pytest.mark.parametrize("attribute", ["_lr", "_learning_rate"])
def test_a_wrapper_can_replace_the_learning_rate_with_a_tensor(attribute):
    optimizer, rate = (
        lazy_adam.create_hash_optimizer(5.0, epsilon=1e-3),
        tf.placeholder_with_default(0.01, []),
    )
    setattr(optimizer, attribute, rate)
    model = Model(optimizer=optimizer)
    reference, batches = ReferenceTable(model.table, "adam"), zipf_batches(5)
    with started_session() as session:
        assert_allclose(
            model.train(session, batches), list(map(reference.train, batches)), rtol=1e-5
        )


@pytest.mark.card
@pytest.mark.parametrize("name", ["rowwise_adam", "own"])
def test_accumulated_micro_batches_equal_one_batch(name):
    table, ids = make_table(device_vocabulary_size=24, host_vocabulary_size=999), ids_placeholder()
    dense, global_step = tf.Variable(0.0), tf.train.get_or_create_global_step()
    rows = sparse_lookup(table, ids)
    inner = OwnAdagrad() if name == "own" else OPTIMIZERS[name][0]()
    step = tf.group(
        AccumulatingOptimizer(inner, 3).minimize(loss_of(rows), global_step, [table.variable]),
        AccumulatingOptimizer(tf.train.GradientDescentOptimizer(1.0), 3, average=True).minimize(
            dense * tf.cast(tf.reduce_sum(ids), tf.float32)
        ),
    )
    reference = ReferenceTable(table, "adagrad" if name == "own" else name)
    read, batches = sparse_lookup(table, ALL_KEYS, is_train=False), zipf_batches(10, (3, 8))
    with started_session() as session:
        for batch in batches:
            for keys in batch:
                session.run(step, {ids: keys})
            reference.train(batch)
        assert_allclose(session.run(read), reference.read(ALL_KEYS), atol=1e-5)
        assert_allclose(session.run([global_step, dense]), [10, -batches.sum() / 3], rtol=1e-5)
    assert table.stats()["swapped_out"] > 0


@pytest.mark.card
def test_an_update_that_is_not_finite_can_be_skipped():
    table, scale = make_table(), tf.placeholder(tf.float32, [])
    optimizer = gradient_descent.create_hash_optimizer(1.0)
    optimizer.skip_non_finite = True
    rows = sparse_lookup(table, [1, 2])
    step = optimizer.minimize(tf.reduce_sum(rows * [[1.0], [0.0]]) * scale)
    with started_session() as session:
        for value in (np.nan, 1, np.inf):
            session.run(step, {scale: value})
        assert_array_equal(session.run(rows), initial_rows(table, [1, 2]) - np.float32([[1], [0]]))
    assert table.stats()["skipped_updates"] == 2


def test_stock_adam_is_refused_because_it_moves_every_cached_row():
    with pytest.raises(ValueError, match=r"'items' writes every cached row.*lazy_adam"):
        Model(optimizer=for_tables(tf.train.AdamOptimizer()))


@pytest.mark.parametrize("use_resource", [False, True])
def test_the_learning_rate_and_the_ids_may_be_variables(use_resource):
    rate, ids = (tf.Variable(value, False, use_resource=use_resource) for value in (0.5, [3]))
    table = make_table()
    rows = sparse_lookup(table, ids)
    step = gradient_descent.create_hash_optimizer(rate).minimize(tf.reduce_sum(rows))
    with started_session() as session:
        session.run(step)
        assert_allclose(session.run(rows), initial_rows(table, [3]) - 0.5)


def test_a_restore_in_mid_round_begins_a_new_round():
    table = make_table()
    loss = tf.reduce_sum(sparse_lookup(table, [1]))
    optimizer = AccumulatingOptimizer(gradient_descent.create_hash_optimizer(0.5), 3)
    step, saver = optimizer.minimize(loss), tf.train.Saver()
    with pytest.raises(ValueError, match="one apply_gradients only"):
        optimizer.minimize(loss)
    with started_session() as session:
        first = session.run([loss, step])[0]
        saver.restore(session, saver.save(session, "./model"))
        with pytest.raises(tf.errors.FailedPreconditionError, match="local_variables_initializer"):
            session.run(step)
        session.run(tf.local_variables_initializer())
        losses = [session.run([loss, step])[0] for _ in range(4)]
    assert_allclose(losses, [first, first, first, first - 4 * 3 * 0.5], atol=1e-5)


def test_adams_step_count_is_restored_beside_a_table_that_is_not_saved():
    tables = [make_table("scratch", is_save=False), make_table("kept")]
    losses = [loss_of(sparse_lookup(table, [1])) for table in tables]
    step, saver = OPTIMIZERS["adam"][0]().minimize(sum(losses)), tf.train.Saver()
    reference = ReferenceTable(tables[1], "adam")
    with started_session() as session:
        for _ in range(4):
            assert_allclose(session.run([losses[1], step])[0], reference.train([1]), rtol=1e-5)
            saver.restore(session, saver.save(session, "./model"))

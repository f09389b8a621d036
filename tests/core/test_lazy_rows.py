"""On a CPU, lookups read the cache in place. No program can tell."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import graphs, tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import GraphModifierHook
from mx_rec.monitor import DumpHook, SilentFaultHook
from mx_rec.optimizers import adagrad, for_tables
from tests.support.models import Model, loss_of, make_table, started_session, zipf_batches

WIDE = 33  # The sums of narrower rows are not lazy.
UPDATES = {
    "built-in": lambda: adagrad.create_hash_optimizer(0.5),
    "stock": lambda: for_tables(tf.train.AdagradOptimizer(0.5)),
}


@pytest.mark.parametrize(
    "update, dtype", [("built-in", tf.float32), ("built-in", tf.bfloat16), ("stock", tf.float32)]
)
def test_lookups_give_the_rows_from_before_the_update(update, dtype):
    table, ids = (
        make_table(dim=WIDE, tier="ddr", value_dtype=dtype),
        tf.placeholder(tf.int64, [8, 4]),
    )
    weights = tf.cast(ids >= 0, tf.float32)
    # The gradient of a sum does not need its terms, and the loss does not use the other lookups.
    summed, unused = sparse_lookup(table, ids), sparse_lookup(table, ids[::-1])
    late = sparse_lookup(table, ids, combiner="sum", weights=weights)
    step = UPDATES[update]().minimize(tf.reduce_sum(summed), var_list=[table.variable])
    # This lookup always loses the race, since its weights wait for the update.
    graphs.add_control_input(weights.op, step)
    lookups = [summed, unused, late]
    with started_session() as session:
        for keys in zipf_batches(5):
            before = session.run([summed, unused], {ids: keys})
            during, _ = session.run([lookups, step], {ids: keys})
            assert_array_equal(during[:2], before)
            assert_allclose(during[2], before[0].sum(1), atol=1e-5)
            assert (session.run(summed, {ids: keys}) < before[0]).all()


def test_sums_inside_the_update_give_the_same_bits_and_can_be_watched():
    ids, steps, reads = tf.placeholder(tf.int64, [None, 4]), [], []
    for name in ("minimized", "applied"):
        initializer = tf.constant_initializer(0.5)
        table = make_table(name, WIDE, emb_initializer=initializer, padding_keys=[2])
        weights = tf.cast(ids, tf.float32) / 300
        pooled = sparse_lookup(table, ids, combiner="sum", weights=weights)
        loss = loss_of(pooled) + loss_of(sparse_lookup(table, ids[::2]))
        optimizer, variables = UPDATES["built-in"](), [table.variable]
        if name == "minimized":
            steps.append(optimizer.minimize(loss, var_list=variables))
        else:
            steps.append(optimizer.apply_gradients(optimizer.compute_gradients(loss, variables)))
        reads.append(sparse_lookup(table, np.arange(300), is_train=False))
    with tf.train.MonitoredSession(hooks=[SilentFaultHook(), GraphModifierHook()]) as session:
        for keys in [*zipf_batches(5), np.empty((0, 4)), np.full((2, 4), -1)]:
            session.run(steps, {ids: keys})
        minimized, applied = session.run(reads)
    assert (minimized[1] != 0.5).all()
    assert_array_equal(minimized, applied)


def test_a_dump_of_the_unique_rows_has_rows(tmp_path):
    model = Model()
    tf.train.get_or_create_global_step()
    step = [model.train_op, tf.assign_add(tf.train.get_global_step(), 1)]
    hook = DumpHook(tmp_path, [1], {"unique": "items_lookup/unique_rows"})
    with tf.train.MonitoredSession(hooks=[hook, GraphModifierHook()]) as session:
        rows, _ = session.run([model.rows, step], {model.ids: [3, 5, 3]})
    assert_array_equal(np.load(tmp_path / "step-1.rank-0.npz")["values_0"], rows[:2])

"""Collectives, and the dense side of a model."""

import queue
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import distributed
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.distributed import pubsub
from mx_rec.log import logger
from mx_rec.optimizers import AccumulatingOptimizer
from mx_rec.util.tf_version_adapter import hccl_ops
from tests.distributed.scenarios import RANK, RANKS, mine, one_thread, scenario
from tests.distributed.scenarios.tables import CLOSE, KEYS, exchanges, reader
from tests.support.card import emulated_card, offload_every_session
from tests.support.models import ids_placeholder, loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS, ReferenceTable


def values_of(rank, size):
    return np.random.RandomState(rank).uniform(1, 2, size).astype(np.float32)


@scenario(ranks=(2, 3), marks=["releases"])
def collectives_give_numpys_results():
    cases = [(name, size) for name in ("sum", "prod", "min", "max") for size in (0, 5)]
    cases.append(("sum", 300_001))
    reduced = [hccl_ops.allreduce(values_of(RANK, size), name) for name, size in cases]
    anything = tf.placeholder(tf.int64)
    others = [
        hccl_ops.allreduce(anything, "sum"),
        hccl_ops.allgather(np.full((RANK, 2), RANK), RANKS),
        hccl_ops.broadcast([tf.constant(RANK), values_of(RANK, (40, 50))], 1),
    ]
    with tf.Session() as session:
        for (name, size), result in zip(cases, session.run(reduced)):
            everyone = np.stack([values_of(rank, size) for rank in range(RANKS)])
            assert_array_equal(result, getattr(np, name)(everyone, axis=0))
        total, gathered, (root, matrix) = session.run(others, {anything: [[2**60]]})
    assert total.tolist() == [[2**60 * RANKS]]
    assert gathered.tolist() == [[rank] * 2 for rank in range(RANKS) for _ in range(rank)]
    assert root == 1 and (matrix == values_of(1, (40, 50))).all()


@scenario()
def small_tensors_share_an_exchange_only_if_they_need_the_same():
    x, y = tf.placeholder(tf.float32, [2]), tf.placeholder(tf.float32, [])
    counter = tf.Variable(0.0)
    of_x = [hccl_ops.allreduce(x * i, "sum") for i in range(70)]
    of_y, constant = hccl_ops.allreduce(y, "sum"), hccl_ops.allreduce(1.0, "sum")
    hccl_ops.allreduce(counter.assign_add(1), "sum")
    with tf.Session() as session:
        session.run(counter.initializer)
        before = exchanges()
        assert_array_equal(session.run(of_x, {x: [1, RANK]}), [[2 * i, i] for i in range(70)])
        assert exchanges() - before == 2
        assert session.run([of_y, constant, counter], {y: 3}) == [6, 2, 0]
        assert session.run(hccl_ops.allreduce(y + 1, "sum"), {y: 3}) == 8


@scenario(ranks=(3,))
def ranks_that_start_collectives_in_opposite_orders_finish_on_one_thread():
    # On each rank, the other collective has a long chain of ops before it.
    inputs = [tf.placeholder(tf.float32, [300, 300]) for _ in range(2)]
    delayed = list(inputs)
    for _ in range(8):
        delayed[RANK % 2] = tf.matmul(delayed[RANK % 2], tf.eye(300))
    totals = [hccl_ops.allreduce(tf.reduce_mean(each), "sum") for each in delayed]
    with tf.Session(config=one_thread()) as session:
        for _ in range(5):
            feed = {each: np.full((300, 300), i + 1) for i, each in enumerate(inputs)}
            order = 1 if RANK % 2 else -1
            assert session.run(totals[::order], feed) == [3, 6][::order]


@scenario(marks=["releases"])
def collectives_have_gradients_and_refuse_unequal_shapes():
    x = tf.constant([1.0, 2.0]) + RANK
    loss = tf.reduce_sum(hccl_ops.allreduce(x, "sum") ** 2) + hccl_ops.allgather(x, RANKS)[1]
    uneven = hccl_ops.allreduce(tf.zeros(2 + RANK), "sum", 0)
    (gradient,) = tf.gradients(loss, x)
    with tf.Session() as session:
        with pytest.raises(
            tf.errors.UnknownError, match=r"the sum of 2 values.*the sum of 3 values"
        ):
            session.run(uneven)
        assert session.run(gradient).tolist() == [12, 20 if RANK else 22]


@scenario(ranks=(3,), marks=["gpu_path"])
def a_clipped_model_with_dense_weights_equals_one_process():
    table, ids, batches = make_table(), ids_placeholder(), zipf_batches(8)
    weights = tf.Variable(values_of(RANK, 4))
    loss = loss_of(sparse_lookup(table, ids) * weights)
    dense = distributed.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.01))
    gradients, variables = zip(*dense.compute_gradients(loss, [weights, table.variable]))
    clipped, norm = distributed.clip_by_global_norm(gradients, 2.0)
    sparse = OPTIMIZERS["adagrad"][0]().apply_gradients([(clipped[1], variables[1])])
    step = [dense.apply_gradients([(clipped[0], weights)]), sparse]
    read, broadcast = reader(table), distributed.broadcast_variables()
    reference, expected = ReferenceTable(table), values_of(0, 4).astype(np.float64)
    with mock.patch.object(logger, "warning") as warning, started_session(one_thread()) as session:
        session.run(broadcast)
        for batch, own in zip(batches, mine(batches)):
            rows = reference.lookup(batch)
            of_rows, of_weights = (rows * expected - 1) * expected, (rows * expected - 1) * rows
            by_key = [of_rows[batch == key].sum(0) for key in np.unique(batch)]
            total = np.sqrt(np.sum(np.square(by_key)) + np.sum(of_weights.sum((0, 1)) ** 2))
            assert session.run([norm, step], {ids: own})[0] == pytest.approx(total, rel=1e-4)
            reference.update(batch, of_rows * 2 / total)
            expected -= 0.01 * of_weights.sum((0, 1)) * 2 / total
        assert_allclose(session.run(read), reference.read(KEYS), **CLOSE)
        assert_allclose(session.run(weights), expected, **CLOSE)
    assert "clip_by_global_norm" not in str(warning.call_args_list)


@scenario()
def the_stock_clip_gets_a_warning_and_reducing_a_table_an_error():
    table = make_table()
    gradients = tf.gradients(loss_of(sparse_lookup(table, ids_placeholder())), [table.variable])
    with pytest.raises(ValueError, match="already counts every rank"):
        hccl_ops.allreduce(gradients[0], "sum")
    with pytest.raises(ValueError, match="whose rows differ by rank"):
        hccl_ops.broadcast([table.variable], 0)
    clipped, _ = tf.clip_by_global_norm(gradients, 1.0)
    OPTIMIZERS["sgd"][0]().apply_gradients([(clipped[0], table.variable)])
    with mock.patch.object(logger, "warning") as warning:
        started_session().close()
    assert "mx_rec.distributed.clip_by_global_norm" in warning.call_args[0][0]


@scenario(marks=["releases"])
def sparse_dense_gradients_and_periodic_averaging():
    gathered, averaged = tf.Variable(np.zeros(3, np.float32)), tf.Variable([0.0], use_resource=True)
    sgd = tf.train.GradientDescentOptimizer(1.0)
    pairs = zip(tf.gradients(tf.gather(gathered, [RANK, 2]), gathered), [gathered])
    first = distributed.DistributedOptimizer(sgd, "mean").apply_gradients(pairs)
    second = distributed.DistributedOptimizer(sgd, "mean", 3).minimize(averaged * (1 + 2 * RANK))
    final = distributed.average_variables([averaged])
    with started_session() as session:
        session.run(first)
        assert session.run(gathered).tolist() == [-0.5, -0.5, -1]
        before, seen = exchanges(), []
        for _ in range(5):
            session.run(second)
            seen.append(-session.run(averaged)[0])
        assert seen == [[2, 3, 4, 8, 9], [2, 5, 8, 8, 11]][RANK] and exchanges() - before == 2
        session.run(final)
        assert session.run(averaged) == [-10]


@scenario(marks=["smoke"])
def dense_variables_are_broadcast_and_averaged_on_two_cards():
    with emulated_card(), pytest.MonkeyPatch.context() as patch:
        offload_every_session(patch)
        sparse_dense_gradients_and_periodic_averaging()
        with tf.Graph().as_default():
            own = tf.Variable(1.0 + RANK, use_resource=False)
            broadcast = distributed.broadcast_variables()
            sgd = distributed.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), "mean", 2)
            step, seen = sgd.minimize(own * (1 + 2 * RANK)), []
            with started_session() as session:
                for op in (broadcast, step, step, step):
                    session.run(op)
                    seen.append(session.run(own))
    assert seen == [1, -1, [-2, -4][RANK], -5]


@scenario(marks=["releases", "gpu_path"])
def each_dense_gradient_is_reduced_once_however_it_came():
    weight, scale = tf.Variable([0.0, 0.0]), RANK + 1.0
    loss = tf.reduce_sum(weight) * scale
    optimizer = distributed.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
    ((reduced, _),), (own,) = (
        optimizer.compute_gradients(loss),
        tf.gradients(loss, weight, name="g"),
    )
    kept = [tf.Variable([0.0, 0.0], False) for _ in range(2)]
    keep = [kept[0].assign_add(reduced), kept[1].assign_add(own)]
    fed, (ahead,) = (
        tf.placeholder(tf.float32, [2]),
        tf.gradients((weight - reduced) * scale, weight),
    )
    gradients = [
        reduced,
        own,
        tf.clip_by_global_norm([reduced], 100.0)[0][0] + 0 * weight,
        tf.clip_by_global_norm([own], 100.0, use_norm=tf.global_norm([reduced]))[0][0],
        tf.cond(tf.constant(True), lambda: reduced * 1, lambda: reduced * 0),
        *kept,
        fed,
        ahead,
    ]
    steps = [optimizer.apply_gradients([(gradient, weight)]) for gradient in gradients]
    steps.append(distributed.DistributedOptimizer(optimizer).minimize(loss))
    steps.append(AccumulatingOptimizer(optimizer, 1).minimize(loss))
    with pytest.raises(ValueError, match="mixes one that DistributedOptimizer has reduced"):
        optimizer.apply_gradients([(reduced + own, weight)])
    with started_session() as session:
        session.run(keep)
        for count, step in enumerate(steps, 1):
            session.run(step, {fed: [3, 3]})
            assert session.run(weight).tolist() == [-3 * count] * 2, count


@scenario()
def a_penalty_on_a_tables_gradient_is_refused():
    table, weight = make_table(), tf.Variable(1.0)
    (gradient,) = tf.gradients(loss_of(sparse_lookup(table, [1]) * weight), table.variable)
    for variable in (table.variable, weight):
        with pytest.raises(ValueError, match="gradient of table 'items', which on several ranks"):
            tf.gradients(tf.nn.l2_loss(gradient.values), variable)


@scenario(ranks=(3,))
def notices_reach_every_other_rank():
    heard = queue.Queue()
    unsubscribe = pubsub.subscribe("topic", lambda *notice: heard.put(notice))
    distributed.barrier()
    pubsub.publish("other", b"")
    pubsub.publish("topic", bytes([RANK]))
    others = {(rank, bytes([rank])) for rank in range(RANKS) if rank != RANK}
    assert {heard.get(timeout=60) for _ in others} == others
    unsubscribe()

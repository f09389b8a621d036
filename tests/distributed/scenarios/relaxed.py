"""The sync modes. With a constant gradient and SGD, a row counts the gradients applied to it."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec import distributed
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.distributed import collectives
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers import for_tables, gradient_descent
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util.initialize import init
from tests.distributed.scenarios import RANK, RANKS, from_list, one_thread, scenario, until_end
from tests.distributed.scenarios.tables import CLOSE, KEYS, reader, trained
from tests.emulator.support import config as card_config
from tests.support.card import emulated_card
from tests.support.models import (
    Model,
    ids_placeholder,
    initialized_session,
    make_table,
    started_session,
    zipf_batches,
)

RELAXED = [("half_async",), ("async",), ("geo",)]


def counting(keys, tier="cache", name="items", lookup=None, **arguments):
    """A table whose rows rise by one for each gradient, its lookup, and a training op."""
    table = make_table(name, 2, tier, emb_initializer=tf.zeros_initializer(), **arguments)
    rows = sparse_lookup(table, keys, **(lookup or {}))
    sgd = gradient_descent.create_hash_optimizer(1.0)
    return table, rows, sgd.minimize(-tf.reduce_sum(rows), var_list=[table.variable])


def occurrences(steps_by_rank):
    keys = [zipf_batches(40, seed=rank)[:steps].ravel() for rank, steps in enumerate(steps_by_rank)]
    return np.bincount(np.concatenate(keys), minlength=KEYS.size)


@scenario(ranks=(3,), cases=[("sync",), *RELAXED])
def every_gradient_is_applied_exactly_once(mode):
    init(sync_mode=mode, sync_every_steps=4, gradient_queue_size=3, backend="cpu")
    own = []
    iterator = tf.data.make_initializable_iterator(from_list(own))
    keys = iterator.get_next()
    tables, _, steps = zip(
        counting(keys, "ssd", device_vocabulary_size=96),
        counting(keys, name="b"),
        counting(keys, name="c", is_dp=True),
    )
    dense = tf.Variable(0.0)
    sgd = distributed.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0), "mean", 5)
    averaging = sgd.minimize(dense * tf.cast(tf.size(keys), tf.float32))
    reads, made = [reader(table) for table in tables], tf.placeholder(tf.int32, [1])
    gathered = collectives.allgather(made)
    modify_graph_and_start_emb_cache()
    with initialized_session(one_thread()) as session:
        counts = []
        for lengths in [(30, 21, 40), (10, 7, 0), (6, 6, 6)]:
            own[:] = zipf_batches(40, seed=RANK)[: lengths[RANK]]
            session.run(iterator.initializer)
            counts.append(len(until_end(session, [steps[:2]])))
            assert min(lengths) <= counts[-1] <= lengths[RANK]
            assert mode == "async" or counts[-1] <= min(lengths) + (0 if mode == "sync" else 4)
        distributed.barrier()
        expected = sum(occurrences(session.run(gathered, {made: [count]})) for count in counts)
        for rows in session.run(reads[:2]):
            assert_array_equal(rows[:, 0], expected)
        for _ in range(2):
            own[:] = zipf_batches(40, seed=RANK)[: 7 + RANK]
            session.run(iterator.initializer)
            assert len(until_end(session, [steps[2], averaging])) == 7
        assert_array_equal(session.run(reads[2])[:, 0], 2 * occurrences([7] * RANKS))


@scenario(cases=[("sync",), *RELAXED])
def steps_too_small_for_16_bit_rows_add_up(mode):
    init(sync_mode=mode, sync_every_steps=4, backend="cpu")
    more = {"dim": 17, "emb_initializer": tf.ones_initializer(), "value_dtype": tf.bfloat16}
    tables = [make_table("split", **more), make_table("copied", is_dp=True, **more)]
    loss = -(1 + RANK) * sum(tf.reduce_sum(sparse_lookup(table, KEYS)) for table in tables)
    unit, steps = 2**-7, 20
    step = gradient_descent.create_hash_optimizer(unit / 30).minimize(loss)
    reads = [reader(table) for table in tables]
    copies = collectives.allgather(reads[1][None])
    with started_session() as session:
        for _ in range(steps):
            session.run(step)
        distributed.barrier()
        for rows in session.run(reads):
            assert_array_equal(rows % unit, 0)
            assert (rows.mean() - 1) / unit == pytest.approx(3 * steps / 30, abs=0.15)
        assert_array_equal(*session.run(copies))


@scenario(cases=RELAXED, marks=["releases"])
def a_save_by_one_rank_has_the_gradients_of_a_slower_one(mode):
    init(sync_mode=mode, sync_every_steps=100, backend="cpu")
    ids = ids_placeholder()
    _, _, step = counting(ids, "ddr")
    saver = tf.train.Saver()
    with started_session() as session:
        for batch in zipf_batches(40, seed=RANK)[:9]:
            time.sleep(0.03 * RANK)
            session.run(step, {ids: batch})
        if RANK == 0:
            prefix = saver.save(session, f"{mode}/model", write_meta_graph=False)
            saved, _ = open_checkpoint(prefix).table("items").index().lookup(KEYS)
            assert_array_equal(saved.rows[:, 0], occurrences([9, 9]))


@scenario(cases=RELAXED)
def staleness_is_bounded(mode):
    """Each rank counts its steps in a row of its own, which both read."""
    init(sync_mode=mode, sync_every_steps=3, gradient_queue_size=2, backend="cpu")
    table = make_table(dim=1, emb_initializer=tf.zeros_initializer())
    rows = sparse_lookup(table, np.arange(2))
    step = gradient_descent.create_hash_optimizer(1.0).minimize(-rows[RANK, 0])
    with started_session() as session:
        for made in range(12):
            time.sleep(0.02 * RANK)
            seen = session.run([rows, step])[0][:, 0]
            assert made - (0 if mode == "geo" else 2) <= seen[RANK] <= made
            if mode != "async":
                assert made // 3 * 3 <= seen[1 - RANK] <= made // 3 * 3 + 3


@scenario()
def async_does_not_wait_for_a_rank_that_is_not_training():
    init(sync_mode="async", backend="cpu")
    ids = ids_placeholder()
    table, _, step = counting(ids)
    read, meeting = reader(table), collectives.allreduce(0)
    with started_session() as session:
        batches = zipf_batches(40, seed=RANK)[: (30, 1)[RANK]]
        for batch in batches:
            session.run(step, {ids: batch})
        session.run(meeting)
        distributed.barrier()
        assert_array_equal(session.run(read)[:, 0], occurrences([30, 1]))


@scenario(cases=[("async",), ("geo",)])
def merging_by_the_mean(mode):
    init(sync_mode=mode, gradient_merge="mean", gradient_queue_size=50, backend="cpu")
    table, _, step = counting(tf.constant(KEYS))
    read = reader(table)
    with started_session() as session:
        for _ in range(20):
            session.run(step)
        distributed.barrier()
        (count,) = np.unique(session.run(read))
    # Each merge of a rank's queue counts as one gradient.
    assert count == 20 if mode == "geo" else count in range(2, 41)


@scenario(cases=RELAXED)
def admission_counts_over_the_ranks(mode):
    init(sync_mode=mode, sync_every_steps=1, backend="cpu")
    ids = ids_placeholder()
    table, _, step = counting(ids, lookup={"access_and_evict_config": {"access_threshold": 3}})
    read = reader(table)
    with started_session() as session:
        for keys in ([[1, 2], [1]], [[], [1, 2]], [[1], []]):
            session.run(step, {ids: np.int64(keys[RANK])})
            distributed.barrier()
        rows = session.run(read)
    assert rows[1, 0] >= 1 and not rows[2].any()


@scenario(
    cases=[("half_async", "rowwise_adam"), ("half_async", "ftrl"), ("geo", "rowwise_adagrad")]
)
def with_a_barrier_at_every_step_one_training_rank_is_exact(mode, optimizer):
    init(sync_mode=mode, sync_every_steps=1, backend="cpu")
    model, batches = Model(make_table(tier="ddr"), optimizer), zipf_batches(8)
    with started_session() as session:
        model.train(session, batches if RANK == 0 else batches[:, :0])
        distributed.barrier()
        assert_allclose(model.read(session), trained(model.table, batches, optimizer), **CLOSE)


@scenario()
def what_a_mode_cannot_do_is_refused():
    init(sync_mode="async", backend="cpu")
    Model(optimizer=for_tables(tf.train.MomentumOptimizer(0.1, 0.9)))
    with pytest.raises(ValueError, match="needs a built-in optimizer"):
        started_session()
    init(sync_mode="geo", device="CPU:0")
    with tf.Graph().as_default(), pytest.raises(ValueError, match="cache in host memory"):
        make_table()


@scenario(cases=[("sync",), *RELAXED])
def beside_a_card_a_cpu_cache_must_stay_on_the_host(mode):
    with emulated_card():
        init(sync_mode=mode, sync_every_steps=1, backend="cpu")
        model, batches = Model(), zipf_batches(2)
        with started_session(card_config(variable_placement=b"Host")) as session:
            for batch in batches:
                model.train(session, [batch if RANK == 0 else batch[:0]])
                distributed.barrier()
            assert_allclose(model.read(session), trained(model.table, batches), **CLOSE)
        with started_session(card_config()) as session:
            with pytest.raises(tf.errors.OpError, match="variable_placement"):
                model.train(session, batches)

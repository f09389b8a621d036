"""Ranks whose inputs end at different steps."""

import gc
import os
import sys
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec import distributed
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.distributed import collectives
from mx_rec.graph.modifier import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.log import logger
from mx_rec.native import engine
from tests.distributed.scenarios import RANK, from_list, mine, one_thread, scenario, until_end
from tests.distributed.scenarios.tables import CLOSE, reader, trained
from tests.support.models import (
    Model,
    initialized_session,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS


@scenario(ranks=(3,), marks=["gpu_path"])
def training_ends_where_the_first_rank_runs_out_and_can_start_again():
    batches, own, table = zipf_batches(10), [], make_table()
    iterator = tf.data.make_initializable_iterator(from_list(own))
    loss = loss_of(sparse_lookup(table, iterator.get_next()))
    step = [OPTIMIZERS["adagrad"][0]().minimize(loss), collectives.allreduce(loss)]
    read, start = reader(table), iterator.initializer
    modify_graph_and_start_emb_cache()
    done = []
    with initialized_session(one_thread()) as session:
        for lengths in [(10, 7, 0), (10, 7, 9), (2, 2, 2), (1, 10, 7)]:
            own[:] = mine(batches[: lengths[RANK]])
            session.run(start)
            with mock.patch.object(logger, "info") as info:
                assert len(until_end(session, step)) == min(lengths)
            if lengths[RANK] > min(lengths):
                assert f"rank {np.argmin(lengths)} has no more input" in str(info.call_args)
            done += list(batches[: min(lengths)])
        assert_allclose(session.run(read), trained(table, done), **CLOSE)


@scenario(ranks=(3,))
def a_python_loop_that_ends_early_ends_the_others():
    model, batches, steps = Model(), zipf_batches(10), 0
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()]) as session:
        for batch in mine(batches[: (10, 7, 8)[RANK]]):
            session.run(model.train_op, {model.ids: batch})
            steps += 1
    assert steps == 7


@scenario(ranks=(3,))
def each_rank_evaluates_its_own_input_while_the_others_have_closed_their_sessions():
    model, batches = Model(make_table(tier="ddr")), zipf_batches(10)
    own = batches[: (10, 7, 0)[RANK]]
    keys = tf.data.make_one_shot_iterator(from_list(own)).get_next()
    rows = sparse_lookup(model.table, keys, is_train=False)
    with started_session(one_thread()) as session:
        model.train(session, mine(batches))
        size = model.table.size()
        if RANK == 0:
            distributed.barrier()
        results = until_end(session, rows)
        assert model.table.size() == size
    if RANK != 0:
        distributed.barrier()
    assert len(results) == len(own)
    assert_allclose(
        np.reshape(results, (*own.shape, 4)), trained(model.table, batches)[own], **CLOSE
    )


@scenario(marks=["gpu_path"])
def a_read_waits_for_the_owners_update():
    table, batches, ids = make_table(), zipf_batches(3), tf.placeholder(tf.int64, None)
    (gradient,) = tf.gradients(loss_of(sparse_lookup(table, ids)), [table.variable])
    slow = tf.numpy_function(lambda x: time.sleep(0.1 * RANK) or x, [gradient.values], tf.float32)
    pairs = [(tf.IndexedSlices(slow, gradient.indices), table.variable)]
    step, read = OPTIMIZERS["adagrad"][0]().apply_gradients(pairs), reader(table)
    with started_session() as session:
        for done, batch in enumerate(mine(batches), 1):
            session.run(step, {ids: batch})
            assert_allclose(session.run(read), trained(table, batches[:done]), **CLOSE)


@scenario()
def a_read_of_a_table_that_its_owner_has_emptied_is_refused():
    model = Model()
    initialize = tf.global_variables_initializer()
    with started_session() as session:
        if RANK == 1:
            session.run(initialize)
        distributed.barrier()
        if RANK == 0:
            with pytest.raises(tf.errors.UnknownError, match=r"again.*distributed\.barrier"):
                model.read(session)


@scenario()
def graphs_shards_and_threads_are_freed():
    def cycle():
        with tf.Graph().as_default() as graph:
            model = Model()
            with started_session() as session:
                model.train(session, mine(zipf_batches(2)))
                model.read(session)
        return weakref.ref(graph), model.table.config.id

    cycle()
    threads = threading.active_count()
    graphs, ids = zip(*[cycle() for _ in range(3)])
    deadline = time.monotonic() + 60
    while any(map(engine.TableResource.find, ids)) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.2)
    assert not any(map(engine.TableResource.find, ids)) and not any(graph() for graph in graphs)
    assert threading.active_count() <= threads


@scenario()
def a_forked_child_that_crashes_leaves_the_job_alone():
    total = collectives.allreduce(1)
    child = os.fork()
    if child == 0:
        try:
            with mock.patch.object(engine, "send_message") as send:
                sys.excepthook(KeyError, KeyError("in the child"), None)
            os._exit(send.call_count)
        finally:
            os._exit(1)  # Or it would go on to the next scenario, as a second rank of that number.
    assert os.waitpid(child, 0)[1] == 0
    with tf.Session() as session:
        assert session.run(total) == 2

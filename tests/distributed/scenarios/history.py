"""Admission, the clock and eviction on several ranks."""

import os
from unittest import mock

import numpy as np

from mx_rec import distributed, mode
from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.embedding import sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.util.initialize import init
from mx_rec.util.ops import import_host_pipeline_ops
from tests.core.test_admission import counted, descend, ones_table, steps_of
from tests.distributed.scenarios import RANK, one_thread, scenario
from tests.support.models import Model, ids_placeholder, make_table, started_session

NOW = 1_700_000_000
KEYS = list(range(10))


def held(model, session):
    distributed.barrier()
    keys = np.flatnonzero(model.read(session, range(40)).any(1)).tolist()
    distributed.barrier()
    return keys


def timed_model(**arguments):
    time = tf.placeholder(tf.int64, [])
    tf.add_to_collection(ASCEND_TIMESTAMP, time)
    model = Model(make_table(**arguments), access_and_evict_config={"eviction_threshold": 100})
    return model, lambda session, keys, now: session.run(
        model.train_op, {model.ids: keys, time: now}
    )


@scenario(cases=[(False,), (True,)], marks=["gpu_path"])
def counts_add_up_over_ranks_lookups_and_tables_in_order(is_dp):
    with mock.patch.dict(os.environ, {"USE_COMBINE_FAAE": "1", mode.REC_SDK_VARIABLE: "1"}):
        a, b = (ones_table(name, is_dp=is_dp) for name in "ab")
        change = import_host_pipeline_ops().set_threshold(20)
    ids = [ids_placeholder() for _ in range(2)]
    rows = [counted(a, ids[0], 8), counted(b, ids[0], 3), counted(a, ids[1], 8, faae_coefficient=2)]
    step, read = descend(*rows), sparse_lookup(a, KEYS, is_train=False)
    with started_session(one_thread()) as session:

        def run():
            found = session.run([rows, step], dict.fromkeys(ids, KEYS))[0]
            return [set(steps_of(each)) for each in found]

        assert run() == [{None}, {0}, {0}]  # The counts reach 2, 4 and 8.
        session.run(change)
        distributed.barrier()
        assert set(steps_of(session.run(read))) == {None}
        distributed.barrier()
        assert run() == [{None}, {None}, {None}]
        assert run() == [{None}, {2}, {2}]
        distributed.barrier()


@scenario(cases=[("sync",), ("async",)])
def one_ranks_milliseconds_do_not_move_the_clock(sync_mode):
    init(sync_mode=sync_mode)
    model, train = timed_model()
    with tf.train.MonitoredSession(hooks=[GraphModifierHook(), EvictHook(True, 1e-9)]) as session:
        train(session, KEYS, NOW)
        distributed.barrier()
        train(session, range(10, 20), (NOW + 50) * (1000 if RANK else 1))
        assert held(model, session) == list(range(20))
        train(session, range(20, 40), NOW + 200)
        assert held(model, session) == list(range(20, 40))


def saved_in_turn(saver, session, path, change):
    """Every rank makes the change and then saves. Rank 1 has done both before rank 0 begins."""
    for rank in (1, 0):
        if rank == RANK:
            change()
            prefix = saver.save(session, path, write_meta_graph=False)
        distributed.barrier()
    return prefix


@scenario()
def the_last_save_has_a_late_ranks_threshold():
    with mock.patch.dict(os.environ, {mode.REC_SDK_VARIABLE: "1"}):
        model = Model(make_table(is_dp=True), access_and_evict_config={"access_threshold": 1})
        change = import_host_pipeline_ops().set_threshold(3)
    saver = tf.train.Saver()
    with started_session() as session:
        model.train(session, [[1, 2, 2]])
        assert held(model, session) == [1, 2]
        saver.restore(session, saved_in_turn(saver, session, "./late", lambda: session.run(change)))
        assert held(model, session) == [2]


@scenario(marks=["gpu_path"])
def a_replicas_waiting_eviction_follows_a_restore():
    model, train = timed_model(is_dp=True)
    saver, hooks = tf.train.Saver(), [GraphModifierHook(), EvictHook(True, 1e-9)]
    with tf.train.SingularMonitoredSession(hooks) as hooked:
        session = hooked.raw_session()
        train(session, [1, 2], 0)
        train(session, [3], 200)
        before = saver.save(session, "./waiting/before")
        hooked.run([])
        distributed.barrier()
        saver.restore(session, before)
        train(session, [3], 200)
        assert held(model, session) == [1, 2, 3]
        after = saved_in_turn(saver, session, "./waiting/after", lambda: hooked.run([]))
        saver.restore(session, after)
        train(session, [3], 200)
        assert held(model, session) == [3]


@scenario(cases=[(False,), (True,)])
def max_ram_bytes_is_each_ranks(is_dp):
    model = Model(make_table(is_dp=is_dp, max_ram_bytes=64e6))
    started_session().close()
    assert model.table.options.max_ram_bytes == 64_000_000

"""Admission, the clock and eviction on several ranks."""

import itertools
import os
from pathlib import Path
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
from tests.support.waiting import wait_until

NOW = 1_700_000_000
KEYS = list(range(10))
TURNS = list(itertools.product([0, 1], [True, False]))
_DIRECTORIES = itertools.count()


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
    init(sync_mode=sync_mode, **({} if sync_mode == "sync" else {"backend": "cpu"}))
    model, train = timed_model()
    with tf.train.MonitoredSession(hooks=[GraphModifierHook(), EvictHook(True, 1e-9)]) as session:
        train(session, KEYS, NOW)
        distributed.barrier()
        train(session, range(10, 20), (NOW + 50) * (1000 if RANK else 1))
        assert held(model, session) == list(range(20))
        train(session, range(20, 40), NOW + 200)
        assert held(model, session) == list(range(20, 40))


def saved_in_turn(saver, session, first, change, changes_first):
    """Each rank makes a change and saves. With no barrier, one does both before the other begins."""
    directory = Path(f"turns-{next(_DIRECTORIES)}").absolute()
    directory.mkdir(exist_ok=True)
    distributed.barrier()
    if first != RANK:
        wait_until((directory / "done").exists)
    if changes_first:
        change()
    prefix = saver.save(session, str(directory / "model"), write_meta_graph=False)
    if not changes_first:
        change()
    (directory / "done").touch()
    distributed.barrier()
    return prefix


@scenario(cases=TURNS)
def a_save_has_the_threshold_of_each_ranks_call(first, changes_first):
    with mock.patch.dict(os.environ, {mode.REC_SDK_VARIABLE: "1"}):
        model = Model(make_table(is_dp=True), access_and_evict_config={"access_threshold": 1})
        change = import_host_pipeline_ops().set_threshold(3)
    saver = tf.train.Saver()

    def raise_threshold():
        session.run(change)

    with started_session() as session:
        model.train(session, [[1, 2, 2]])
        assert held(model, session) == [1, 2]
        saver.restore(session, saved_in_turn(saver, session, first, raise_threshold, changes_first))
        assert held(model, session) == ([2] if changes_first else [1, 2])


@scenario(cases=[(is_dp, *turn) for is_dp in (False, True) for turn in TURNS], marks=["gpu_path"])
def a_save_has_the_eviction_of_each_ranks_call(is_dp, first, changes_first):
    """A shard evicts at once. Replicas vote, and evict in their next step."""
    model, train = timed_model(is_dp=is_dp)
    saver, hooks = tf.train.Saver(), [GraphModifierHook(), EvictHook(True, 1e-9)]

    def evict():
        hooked.run([])

    with tf.train.SingularMonitoredSession(hooks) as hooked:
        session = hooked.raw_session()
        train(session, KEYS, 0)
        train(session, [10], 200)
        saver.restore(session, saved_in_turn(saver, session, first, evict, changes_first))
        train(session, [10], 200)
        assert held(model, session) == ([10] if changes_first else [*KEYS, 10])


@scenario(cases=[(False,), (True,)])
def max_ram_bytes_is_each_ranks(is_dp):
    model = Model(make_table(is_dp=is_dp, max_ram_bytes=64e6))
    started_session().close()
    assert model.table.options.max_ram_bytes == 64_000_000

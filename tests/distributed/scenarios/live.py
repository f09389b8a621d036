"""`assign`, `remove`, `export` and `top_k` on several ranks."""

import numpy as np
import pytest

from mx_rec import distributed
from mx_rec.compat import tf
from mx_rec.util.initialize import init
from tests.core.test_live import Live, follow_a_reference
from tests.distributed.scenarios import RANK, RANKS, one_thread, scenario
from tests.distributed.scenarios.relaxed import counting
from tests.serving.support import contents
from tests.support import search
from tests.support.models import Model, ids_placeholder, make_table, started_session
from tests.support.search import assert_same, small_numbers


@scenario(cases=[("ssd", False), ("ddr", True)], marks=["gpu_path"])
def live_operations_follow_one_process(tier, is_dp):
    table = make_table(tier=tier, is_dp=is_dp, device_vocabulary_size=40)
    live, model = Live(table), Model(table)
    with started_session(one_thread()) as session:
        follow_a_reference(
            session, model, live, lambda keys: keys[RANK::RANKS], distributed.barrier
        )


@scenario()
def live_changes_are_made_on_all_ranks_or_none():
    model = Model(make_table(device_vocabulary_size=100))
    live, saver = Live(model.table), tf.train.Saver()
    keys, rows = np.arange(50), small_numbers(50, 4)
    with started_session() as session:
        live.assign(session, keys, rows)
        with pytest.raises(tf.errors.OpError, match="different arguments for remove of table"):
            live.remove(session, [RANK])
        with pytest.raises(tf.errors.OpError, match=r"On rank \d: Table 'items' is full"):
            live.assign(session, np.arange(160), np.ones([160, 4]))
        with pytest.raises(tf.errors.OpError, match=r"failed on rank 0|feed a value"):
            session.run(live.removed, {live.keys: [1]} if RANK else {})
        if RANK == 1:  # Alone, with ties between the shards.
            assert_same(session.run(live.exported), [keys, rows])
            assert_same(live.top_k(session, rows, 9), search.top_k(keys, rows, rows, 9))
            saver.save(session, "./live/model")
        live.assign(session, keys, rows + 1)
        if RANK == 0:
            saved = contents(saver.save(session, "./live/model"), "items")
            assert [saved[key] for key in keys] == [row.tobytes() for row in rows + 1]
        distributed.barrier()


@scenario(cases=[("async",), ("half_async",), ("geo",)])
def live_changes_come_after_the_gradients_that_wait(mode):
    init(sync_mode=mode, sync_every_steps=8, backend="cpu")
    ids = ids_placeholder()
    table, _, step = counting(ids)
    live = Live(table)
    with started_session() as session:
        for _ in range(3):
            session.run(step, {ids: range(6)})
        assert live.remove(session, [0, 1]) == 2
        session.run(step, {ids: [2, 3]})
        live.assign(session, [2], [[-1, -1]])
        distributed.barrier()
        keys, rows = session.run(live.exported)
        assert keys.tolist() == [2, 3, 4, 5]
        assert rows[:, 0].tolist() == [-1, 4 * RANKS, 3 * RANKS, 3 * RANKS]
        distributed.barrier()

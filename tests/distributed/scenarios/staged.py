"""Staged swaps on several ranks: over MPI from a second CPU device, and over HCCL from a card."""

import contextlib
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec import distributed, emulator
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.native import engine
from mx_rec.util.initialize import init
from tests.distributed.scenarios import RANK, RANKS, mine, scenario, until_end
from tests.distributed.scenarios.saving import assert_saved
from tests.distributed.scenarios.tables import CLOSE, KEYS, trained
from tests.support.models import loss_of, make_table, zipf_batches
from tests.support.reference import OPTIMIZERS
from tests.support.transports import TRANSPORTS

ON_BOTH = [("process",), ("acltdt",)]


class Job:
    """Tables that are trained from one iterator, and read through another."""

    def __init__(self, tables, batches, rule=None):
        self.tables, self._batches = tables, np.array(mine(batches))
        self._given = tf.placeholder(tf.int64, [None, *self._batches.shape[1:]])
        self._inputs = [
            tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(keys))
            for keys in (self._given, KEYS[None])
        ]
        ids, evaluated = (each.get_next() for each in self._inputs)
        rows = [sparse_lookup(table, ids, access_and_evict_config=rule) for table in tables]
        loss, variables = tf.add_n(list(map(loss_of, rows))), [t.variable for t in tables]
        self.step = [loss, OPTIMIZERS["adagrad"][0]().minimize(loss, var_list=variables)]
        self._rows = [sparse_lookup(table, evaluated, is_train=False) for table in tables]
        self.saver = tf.train.Saver()
        self.report = modify_graph_and_start_emb_cache()

    def open(self, config):
        self.session = tf.Session(config=config)
        self.session.run(tf.global_variables_initializer())
        self.start()
        return self.session

    def start(self, length=None):
        self.session.run(self._inputs[0].initializer, {self._given: self._batches[:length]})

    def read(self):
        self.session.run(self._inputs[1].initializer)
        return self.session.run(self._rows)


@contextlib.contextmanager
def opened(name, make, batches, rule=None, is_whole=True, **settings):
    transport = TRANSPORTS[name]
    with transport.machine(), tf.Graph().as_default():
        init(**transport.settings(**{"swap": "staged", **settings}))
        job = Job(make(), batches, rule)
        with job.open(transport.config(is_whole=is_whole)):
            yield job
            distributed.barrier()


def one_table(**arguments):
    return lambda: [make_table(**{"tier": "ddr", "device_vocabulary_size": 64, **arguments})]


def assert_one_launch_with_no_host_op(job):
    job.start()
    with emulator.recording() as runs:
        job.session.run(job.step[1])
    assert [(run.launches, run.bytes_to_card) for run in runs] == [(1, 0)]
    assert not [kind for kind in runs[0].host_ops.values() if "MxRec" in kind or "Py" in kind]


@scenario(cases=[("process", True, True), ("card_shm", False, False)])
def staged_and_in_step_swaps_give_the_same_bits(name, is_dynamic, has_replica):
    def make():
        other = {"is_dp": True} if has_replica else {"host_vocabulary_size": 8}
        sizes = {"device_vocabulary_size": 32}
        return [make_table("a", tier="ddr", **sizes), make_table("b", 2, "ssd", **sizes, **other)]

    batches, results = np.random.RandomState(0).randint(0, 120, (12, 8, 4)), []
    batches[3, :, 1:], batches[5, ::2], batches[6, -2:, -1] = -1, -1, -1
    for swap in ("staged", "in_step"):
        settings = {"swap": swap, "use_dynamic": is_dynamic}
        is_whole = swap == "staged" and not has_replica
        with opened(name, make, batches, {"access_threshold": 2}, is_whole, **settings) as job:
            # A planner may start with the first step, and miss what was prefetched before it.
            losses = [job.session.run(job.step)[0]]
            job.start()
            for _ in batches:
                losses.append(job.session.run(job.step)[0])
                time.sleep(0.02 * (swap == "staged"))  # For the planners.
            stats = job.tables[0].stats()
            assert stats["swapped_out"] > 0
            assert (stats["planned_ahead"] > 0) == (swap == "staged"), (swap, stats)
            results.append([losses, [rows.tobytes() for rows in job.read()]])
            if is_whole and TRANSPORTS[name].is_card:
                assert_one_launch_with_no_host_op(job)
    assert results[0] == results[1]


@scenario(ranks=(3,), cases=ON_BOTH)
def staged_training_ends_where_the_first_rank_runs_out_and_can_start_again(name):
    batches, done = zipf_batches(6, (9, 2)), []
    with opened(name, one_table(), batches) as job:
        for lengths in [(6, 4, 0), (6, 4, 5), (2, 2, 2), (1, 6, 4)]:
            job.start(lengths[RANK])
            assert len(until_end(job.session, job.step)) == min(lengths)
            done += list(batches[: min(lengths)])
        assert_allclose(job.read()[0], trained(job.tables[0], done), **CLOSE)


@scenario(cases=[("acltdt",)])
def a_staged_step_ends_if_another_rank_has_stopped(name):
    batches = zipf_batches(6)
    with opened(name, one_table(), batches) as job:
        if RANK == 0:
            assert len(until_end(job.session, job.step)) == 3
        else:
            for _ in range(3):
                job.session.run(job.step)
        distributed.barrier()
        job.start()
        job.session.run(job.step)
        assert_allclose(job.read()[0], trained(job.tables[0], [*batches[:3], batches[0]]), **CLOSE)


@scenario(cases=[("acltdt",)])
def one_rank_reads_and_saves_after_any_staged_step(name):
    batches = zipf_batches(5)
    with opened(name, one_table(), batches) as job:
        for done in range(1, len(batches) + 1):
            job.session.run(job.step)
            if done % RANKS == RANK:
                assert_allclose(job.read()[0], trained(job.tables[0], batches[:done]), **CLOSE)
            if RANK == 0 and done == 3:
                prefix = job.saver.save(job.session, f"./staged-{name}", write_meta_graph=False)
        if RANK == 0:
            assert_saved(prefix, job.tables[0], batches[:3])


@scenario(cases=[("process",)])
def a_cache_that_is_too_small_on_one_rank_fails_the_staged_step_on_all(name):
    places, sizes = engine.order_by_owner(KEYS, RANKS)
    batches = zipf_batches(3, keys=12)
    batches[1] = KEYS[places >= sizes[0]][:32].reshape(8, 4)
    with opened(name, one_table(device_vocabulary_size=24), batches) as job:
        job.session.run(job.step)
        with pytest.raises(tf.errors.OpError) as caught:
            job.session.run(job.step)
        text = f"{caught.value.message} {engine.take_planner_error()}"
        assert "this step needs 32" in text and ("failed on rank 1" in text) == (RANK == 0), text
        job.session.run(job.step)
        assert_allclose(job.read()[0], trained(job.tables[0], batches[::2]), **CLOSE)

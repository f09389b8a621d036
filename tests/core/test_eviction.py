"""Admission by count, and eviction by age."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core import feature_process
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.util.ops import import_host_pipeline_ops
from tests.support.models import TIERS, Model, loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS, ReferenceTable

ALL_KEYS = np.arange(300)


def test_every_occurrence_counts():
    model = Model(access_and_evict_config={"access_threshold": 10, "faae_coefficient": 2})
    with started_session() as session:
        model.train(session, [[1] * 5 + [2] * 4 + [-1] * 9])
        assert model.read(session, [1, 2]).any(axis=1).tolist() == [True, False]
        model.train(session, [[2]])
    assert model.table.size() == 2


def test_set_threshold_replaces_the_threshold_and_zero_stops_the_counting():
    model, value = Model(access_and_evict_config={"access_threshold": 9}), tf.placeholder(tf.int32)
    change = import_host_pipeline_ops().set_threshold(value, emb_name="items")
    sizes = []
    with started_session() as session:
        for threshold, keys in [(2, [1, 2, 2]), (0, [3, 3, 3]), (2, [1, 4])]:
            session.run(change, {value: threshold})
            model.train(session, [keys])
            sizes.append(model.table.size())
        with pytest.raises(tf.errors.InvalidArgumentError, match="'items' cannot be -3"):
            session.run(change, {value: -3})
    assert sizes == [1, 2, 3]


@pytest.mark.card
@pytest.mark.parametrize("tier", TIERS)
def test_admission_and_eviction_through_the_rewrite(tier):
    batches, random = zipf_batches(60), np.random.RandomState(0)
    times = np.arange(60)[:, None] + random.randint(-3, 3, (60, 8))
    dataset = tf.data.Dataset.from_tensor_slices({"ids": batches, "time": times})
    batch = tf.data.make_one_shot_iterator(dataset).get_next()
    tf.add_to_collection(ASCEND_TIMESTAMP, batch["time"])
    table, config = make_table(tier=tier), {"access_threshold": 2, "eviction_threshold": 12}
    loss = sum(
        loss_of(sparse_lookup(table, half, access_and_evict_config=config))
        for half in tf.split(batch["ids"], 2)
    )
    step = OPTIMIZERS["adagrad"][0]().minimize(loss, tf.train.get_or_create_global_step())
    rows, reference = sparse_lookup(table, ALL_KEYS, is_train=False), ReferenceTable(table)
    counts, stamps, clock = {}, {}, times.min()
    hooks = [GraphModifierHook(), EvictHook(True, evict_step_interval=7)]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        for number, (keys, time) in enumerate(zip(batches, times), 1):
            clock = max(clock, time.max())
            for key in keys.ravel():
                counts[key], stamps[key] = counts.get(key, 0) + 1, clock
            expected = reference.train([key if counts[key] >= 2 else -1 for key in keys.ravel()])
            assert_allclose(session.run([loss, step])[0], expected, rtol=1e-5)
            for key in [key for key in stamps if number % 7 == 0 and clock - stamps[key] >= 12]:
                for state in (counts, stamps, reference.rows, reference.slots):
                    state.pop(key, None)
        assert_allclose(session.run(rows), reference.read(ALL_KEYS), atol=1e-5)
    assert table.stats()["evicted"] > 0 and table.stats()["counted_keys"] == len(counts)


def test_the_hook_fires_by_the_wall_clock(monkeypatch):
    now, time = [0.0], tf.placeholder(tf.int64, [])
    monkeypatch.setattr(feature_process, "monotonic", lambda: now[0])
    tf.add_to_collection(ASCEND_TIMESTAMP, time)
    model, sizes = Model(access_and_evict_config={"eviction_threshold": 1}), []
    hooks = [GraphModifierHook(), EvictHook(True, evict_time_interval=60)]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        for key, now[0] in enumerate([0, 59, 60, 119, 120]):
            session.run(model.train_op, {model.ids: key, time: key})
            sizes.append(model.table.size())
    assert_array_equal(sizes, [1, 2, 1, 2, 1])


def test_eviction_needs_a_timestamp():
    model = Model(access_and_evict_config={"eviction_threshold": 5})
    with pytest.raises(ValueError, match=r"'items' has an eviction_threshold.*ASCEND_TIMESTAMP"):
        start_asc_pipeline()
    now = import_host_pipeline_ops().return_timestamp(model.ids)
    tf.add_to_collection(ASCEND_TIMESTAMP, now)
    with started_session() as session:
        assert session.run([now, model.train_op], {model.ids: 1})[0][0] > 1.6e9


NOW, DAY = 1_700_000_000, 86400


class Stream:
    """A table whose keys expire after 30 days, with fed timestamps."""

    def __init__(self):
        self.time = tf.placeholder(tf.int64)
        tf.add_to_collection(ASCEND_TIMESTAMP, self.time)
        self.model = Model(access_and_evict_config={"eviction_threshold": 30 * DAY})
        with tf.control_dependencies([self.model.train_op]):
            self.step = tf.train.get_or_create_global_step().assign_add(1)
        self.saver = tf.train.Saver(max_to_keep=None)

    def session(self, *hooks, restored=None):
        scaffold = tf.train.Scaffold(saver=self.saver)
        creator = tf.train.ChiefSessionCreator(scaffold, checkpoint_filename_with_path=restored)
        return tf.train.MonitoredSession(creator, [GraphModifierHook(), *hooks])

    def size_after(self, session, keys, time):
        session.run(self.step, {self.model.ids: keys, self.time: time})
        return self.model.table.size()


@pytest.mark.parametrize(
    ("times", "sizes"),
    [
        ([NOW, NOW * 1000, NOW + DAY, NOW + 30 * DAY], [1, 2, 3, 2]),
        ([NOW * 1000, NOW, NOW + DAY, NOW + 30 * DAY], [1, 2, 3, 2]),
        ([NOW, [NOW + 20 * DAY, 2**63 - 1], NOW, NOW + 30 * DAY], [1, 2, 3, 3]),
    ],
)
def test_an_implausible_timestamp_is_reported_and_eviction_goes_on(times, sizes, capfd):
    stream = Stream()
    with stream.session(EvictHook(True, evict_step_interval=1)) as session:
        assert [stream.size_after(session, *step) for step in enumerate(times)] == sizes
        assert stream.size_after(session, 9, NOW + 400 * DAY) == 1
    # The warning about a batch is given ever more rarely in a process.
    assert "one unit" in capfd.readouterr().err or isinstance(times[1], list)


@pytest.mark.parametrize(("start", "is_reported"), [(20231114, True), (NOW - 300 * DAY, False)])
def test_a_pause_that_may_be_a_change_of_unit_is_reported(start, is_reported, capfd):
    stream = Stream()
    with stream.session(EvictHook(True, evict_step_interval=1)) as session:
        assert [stream.size_after(session, *step) for step in enumerate([start, NOW])] == [1, 1]
    assert ("for a long pause" in capfd.readouterr().err) == is_reported


def test_a_wrong_clock_in_a_checkpoint_gives_way_and_takes_no_key_with_it():
    stream = Stream()
    with stream.session() as session:
        stream.size_after(session, [1, 2], NOW * 1000)
        stream.saver.save(session._tf_sess(), "./model")
    with stream.session(EvictHook(True, evict_step_interval=1), restored="./model") as session:
        assert stream.size_after(session, 3, NOW) == 3
        assert stream.size_after(session, 4, NOW + 30 * DAY) == 1


@pytest.mark.parametrize("saves_first", [False, True])
@pytest.mark.parametrize("interval", [{"evict_step_interval": 4}, {"evict_time_interval": 4}])
def test_a_run_resumed_at_any_step_equals_the_unbroken_one(saves_first, interval, monkeypatch):
    now, stream = [0], Stream()
    monkeypatch.setattr(feature_process, "monotonic", lambda: now[0])

    def sizes_from(session, first):
        return [
            stream.size_after(session, now[0], NOW + now[0] * 20 * DAY)
            for now[0] in range(first, 10)
        ]

    hooks = [EvictHook(True, **interval), tf.train.CheckpointSaverHook(".", None, 1, stream.saver)]
    with stream.session(*hooks[:: -1 if saves_first else 1]) as session:
        expected = sizes_from(session, 1)
    assert expected == [1, 2, 3, 2, 3, 4, 5, 2, 3]
    for now[0] in (3, 4, 5):
        first = now[0]
        with stream.session(
            EvictHook(True, **interval), restored=f"./model.ckpt-{first}"
        ) as session:
            assert sizes_from(session, first + 1) == expected[first:]


def test_a_daily_job_evicts_and_a_rollback_catches_up(monkeypatch):
    now, stream, path, sizes = [0], Stream(), None, []
    monkeypatch.setattr(feature_process, "monotonic", lambda: now[0])
    for run, now[0] in enumerate([0, 0.6 * DAY, 1.2 * DAY, 1.8 * DAY]):
        with stream.session(EvictHook(True), restored=path) as session:
            sizes.append(stream.size_after(session, run, NOW + run * 40 * DAY))
            path = stream.saver.save(session._tf_sess(), "./daily")
    assert sizes == [1, 2, 1, 2]
    saving = tf.train.CheckpointSaverHook(".", None, 2, stream.saver)
    with stream.session(saving, EvictHook(True, evict_step_interval=2)) as session:
        assert [stream.size_after(session, i, NOW + i * 40 * DAY) for i in range(3)] == [1, 1, 2]
        stream.saver.restore(session._tf_sess(), "./model.ckpt-2")
        assert stream.size_after(session, 7, NOW) == 2

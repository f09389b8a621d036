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

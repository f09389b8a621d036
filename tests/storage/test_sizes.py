"""Sizes that need no guessing: the cache of size "auto", the peak of a step, and when_full."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.optimizers import lazy_adam
from mx_rec.util.initialize import init
from tests.backends.test_staged import Job as StagedJob
from tests.checkpoint.helpers import Job, contents
from tests.support.models import (
    TIERS,
    Model,
    ids_placeholder,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.transports import TRANSPORTS
from tests.support.words import words_of

CAPACITY = 64
PLACEMENTS = {
    "cache": {"device_vocabulary_size": CAPACITY},
    "ddr": {"device_vocabulary_size": 32, "host_vocabulary_size": CAPACITY},
    "ssd": {"device_vocabulary_size": 33, "host_vocabulary_size": 9, "ssd_vocabulary_size": 55},
}
BATCHES = zipf_batches(30)


def evicting(placement="ddr", **arguments):
    return Job(when_full="evict", **{**PLACEMENTS[placement], **arguments})


def held(job):
    return np.flatnonzero(job.rows().any(1)).tolist()


@pytest.mark.parametrize(
    "sizes",
    [{}, {"host_vocabulary_size": 9000}, {"host_vocabulary_size": 50, "ssd_vocabulary_size": 9000}],
    ids=["unlimited", "ddr", "ssd"],
)
def test_an_automatic_cache_fits_every_step(sizes):
    init(backend="cpu", preallocate="ssd_vocabulary_size" in sizes)
    batches = [np.arange(900), np.arange(500, 1500), np.arange(3000), np.arange(2000, 7000, 2)]
    job = Job(device_vocabulary_size="auto", **sizes).train(batches)
    plain = Job(device_vocabulary_size=9000).train(batches)
    assert_array_equal(job.rows(np.arange(7000)), plain.rows(np.arange(7000)))
    assert job.table.capacity() == (sum(sizes.values()) or 2**63 - 1)
    stats = job.table.stats()
    assert stats["peak_step_keys"] == 3000
    if "ssd_vocabulary_size" in sizes:
        assert stats["cache_rows"] == 6000 and stats["swapped_out"] > 0


def test_the_automatic_caches_of_many_tables_fit_tensorflows_allocator():
    init(backend="cpu")
    ids = ids_placeholder()
    tables = [make_table(f"t{i}", 16, device_vocabulary_size="auto") for i in range(26)]
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert sum(4 * table.variable.shape.num_elements() for table in tables) < ram / 8
    loss = tf.add_n([tf.reduce_sum(sparse_lookup(table, ids)) for table in tables])
    train = lazy_adam.create_hash_optimizer(0.1).minimize(loss)
    with started_session() as session:
        session.run(train, {ids: np.arange(2000)})
        assert [table.size() for table in tables] == [2000] * 26


def test_sizes_that_cannot_work_are_refused():
    init(backend="cpu")
    with pytest.raises(TypeError, match="must be an integer or 'auto', not 'Auto'"):
        make_table(device_vocabulary_size="Auto")
    with pytest.raises(ValueError, match="when_full of table 'items'"):
        make_table(when_full="drop")
    with pytest.raises(ValueError, match="has no capacity"):
        make_table(device_vocabulary_size="auto", when_full="evict")


@pytest.mark.card
@pytest.mark.parametrize("tier", ["cache", "ddr"])
def test_the_peak_counts_each_key_of_a_step_once(tier):
    table, ids = make_table(tier=tier), [ids_placeholder() for _ in range(2)]
    rows = [sparse_lookup(table, each, is_grad=False) for each in ids]
    with started_session() as session:
        for first, second, peak in [
            ([1, 2, 2, -1], [2, 3], 3),
            ([1, 2], [1, 2], 3),
            ([1, 4], [3, 5], 4),
        ]:
            session.run(rows, dict(zip(ids, [first, second])))
            assert table.stats()["peak_step_keys"] == peak
        if tier == "ddr":
            with pytest.raises(tf.errors.ResourceExhaustedError, match=r'needs 40 .*"auto"'):
                session.run(rows[0], {ids[0]: np.arange(40)})
            assert table.stats()["peak_step_keys"] == 40


def test_staged_tables_have_a_peak_and_those_that_need_the_host_swap_in_the_step():
    transport = TRANSPORTS["process"]
    init(**transport.settings(swap="staged"))
    with pytest.raises(ValueError, match="is 'auto', which needs the cache in host memory"):
        make_table(device_vocabulary_size="auto")
    job = StagedJob(BATCHES)
    with job.open(transport.config()) as session:
        for _ in BATCHES:
            session.run(job.train_op)
        assert job.table.stats()["peak_step_keys"] == max(len(np.unique(b)) for b in BATCHES)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="has when_full='evict'"):
        StagedJob(when_full="evict")
    with tf.Graph().as_default(), pytest.raises(ValueError, match="has keep_strings"):
        StagedJob(words_of(BATCHES), key_dtype=tf.string, keep_strings=True)


def mixed(key):
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        key = (key ^ key >> shift) * factor % 2**64
    return key ^ key >> 31


def survivors(batches):
    """The documented rule, on a dict: each key's step and count, and how many keys have left."""
    history, evicted = {}, 0
    for step, batch in enumerate(batches, 1):
        for key in batch.ravel().tolist():
            history[key] = step, history.get(key, (0, 0))[1] + 1
        new = [key for key in np.unique(batch) if history[key][1] == np.sum(batch == key)]
        if len(history) > CAPACITY:
            leaving = len(history) - len(new) - (CAPACITY - max(len(new), CAPACITY // 32))
            for key in sorted(history, key=lambda key: (*history[key], mixed(key)))[:leaving]:
                del history[key]
            evicted += leaving
    return history, evicted


@pytest.mark.card
@pytest.mark.gpu_path
def test_a_full_table_drops_the_same_keys_in_every_placement():
    history, evicted = survivors(BATCHES)
    jobs = [evicting(placement).train(BATCHES) for placement in PLACEMENTS]
    for job in jobs:
        assert held(job) == sorted(history)
        assert_array_equal(job.rows(), jobs[0].rows())
        stats = job.table.stats()
        assert stats["evicted_when_full"] == stats["evicted"] == evicted > CAPACITY


def test_evictions_reach_increments_and_a_resume_goes_on_alike():
    init(incremental_saves=5)
    job = evicting().train(BATCHES[:10])
    job.save("run/model", 1)
    prefix = job.train(BATCHES[10:13]).save("run/model", 2)
    assert sorted(contents(prefix)[0]) == held(job) == sorted(survivors(BATCHES[:13])[0])
    resumed = evicting("ssd").restore(prefix).train(BATCHES[13:])
    assert contents(resumed.save("a/model")) == contents(job.train(BATCHES[13:]).save("b/model"))


def test_the_expired_go_first_and_then_the_oldest_and_rarest():
    job = evicting("cache", device_vocabulary_size=5, history={"eviction_threshold": 100})
    job.train([[1, 2]], time=0).train([[3, 3, 3]], time=150).train([[4, 5, 5]], time=160)
    assert held(job.train([[6]], time=170)) == [3, 4, 5, 6]
    assert held(job.train([[7, 8, 9]], time=180)) == [5, 6, 7, 8, 9]
    assert held(job.train([[5, 6, 7, 8, 10]], time=180)) == [5, 6, 7, 8, 10]
    with pytest.raises(tf.errors.ResourceExhaustedError, match="capacity of 5, and needs 6 keys"):
        job.train([[5, 20, 21, 22, 23, 24]], time=190)
    assert held(job) == [5, 6, 7, 8, 10]


def test_an_assignment_makes_room_and_spares_only_its_own_keys():
    model = Model(make_table(device_vocabulary_size=4, when_full="evict"))
    keys = ids_placeholder()
    assign = model.table.assign(keys, tf.ones([tf.size(keys), 4]))
    with started_session() as session:
        model.train(session, [[1, 2, 3, 3, 4]])
        with pytest.raises(tf.errors.ResourceExhaustedError, match="needs 5 keys at once"):
            session.run(assign, {keys: [5, 6, 7, 8, 9]})
        session.run(assign, {keys: [1, 8, 9]})
        assert np.flatnonzero(model.read(session).any(1)).tolist() == [1, 3, 8, 9]


def test_keys_below_the_access_threshold_push_none_out():
    job = evicting("cache", device_vocabulary_size=2, history={"access_threshold": 2})
    assert held(job.train([[1, 1], [2, 2], [3, 4, 5]])) == [1, 2]
    assert held(job.train([[3]])) == [2, 3]


def test_a_restore_into_less_room_keeps_the_warmest():
    init(incremental_saves=5)
    prefix = evicting().train([[key] for key in range(20)]).save("run/model", 1)
    small = evicting("cache", device_vocabulary_size=8).restore(prefix)
    assert held(small) == sorted(contents(small.save("run/model", 2))[0]) == list(range(12, 20))
    assert held(small.train([[0, 12]])) == [0, 12, *range(14, 20)]


def test_stamps_that_count_steps_are_not_taken_for_times():
    prefix = evicting().train([[key] for key in range(20)]).save("run/model")
    job = Job(history={"eviction_threshold": 3}, **TIERS["cache"]).restore(prefix)
    for time, expected in [(1, range(20)), (4, [0])]:
        job.train([[0]], time=time).session.run(job.evict)
        assert held(job) == list(expected)

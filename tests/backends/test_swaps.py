"""A swap is several ops, and a step can end between any two of them."""

import concurrent.futures
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.backends import gpu
from mx_rec.compat import graphs, tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.native import ops
from mx_rec.optimizers import for_tables, ftrl
from tests.backends.programs import ancestors, two_device_session
from tests.support.accelerator import with_second_cpu
from tests.support.models import (
    Model,
    ids_placeholder,
    initialized_session,
    loss_of,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import OPTIMIZERS, ReferenceTable

KEYS = np.arange(100)


def _random_batches(size=24):
    """Nearly every key of a batch misses a cache of 32 rows."""
    random = np.random.RandomState(0)
    return (random.choice(KEYS, size, replace=False) for _ in itertools.count())


def _ops_of_swap(model):
    """Running one of these alone is a step that ends right after it."""
    needed = ancestors(model.rows.op)
    (lock,) = [op for op in needed if op.type == "MutexLock"]
    (unlock,) = [op for op in needed if op.type == "ConsumeMutexLock"]
    return [op for op in ancestors(unlock) if op.type != "Const" and lock in ancestors(op)]


def _warmed_up(session, model, reference):
    for keys in np.split(KEYS, 5):
        model.train(session, [keys])
        reference.train(keys)


def _saved_and_restored(session, saver):
    saver.restore(session, saver.save(session, "./model", write_meta_graph=False))


@pytest.mark.parametrize("tier", ["cache", "ddr", "ssd"])
def test_a_step_that_ends_after_any_op_of_its_swap_loses_nothing(shapes, tier):
    model = Model(make_table(tier=tier), "adam", send_count=24)
    reference, batches = ReferenceTable(model.table, "adam"), _random_batches()
    start_asc_pipeline()
    saver, stops = tf.train.Saver(), _ops_of_swap(model)
    assert [op.type for op in stops].count("ScatterUpdate") == 3
    config = with_second_cpu()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with initialized_session(config) as session:
        _warmed_up(session, model, reference)
        for stop, then in itertools.product(stops, ["train", "read", "save", "stop again"]):
            if tier == "cache" and then == "train":
                _saved_and_restored(session, saver)  # Empties the cache, so that keys miss it.
            session.run(stop, {model.ids: next(batches)})
            if then == "read":
                assert_allclose(model.read(session, KEYS), reference.read(KEYS), atol=1e-4)
            elif then == "save":
                _saved_and_restored(session, saver)
            elif then == "stop again":
                session.run(stop, {model.ids: next(batches)})
            keys = next(batches)
            assert_allclose(
                model.train(session, [keys]), reference.train(keys), 1e-4, 0, True, stop.name
            )
        assert_allclose(model.read(session, KEYS), reference.read(KEYS), atol=1e-4)
    assert model.table.size() == len(KEYS)


@pytest.mark.parametrize("stop_at", ["MxRecPlanSwap", "MxRecSwapRecords"])
def test_eviction_during_a_pending_swap(shapes, stop_at):
    time = tf.placeholder_with_default(np.int64(0), [])
    tf.add_to_collection(ASCEND_TIMESTAMP, time)
    model = Model(make_table(tier="ddr"), access_and_evict_config={"eviction_threshold": 5})
    reference, evict = ReferenceTable(model.table), model.table.sharding.evict(model.table.shard())
    with two_device_session() as session:
        _warmed_up(session, model, reference)
        (stop,) = [op for op in _ops_of_swap(model) if op.type == stop_at]
        session.run(stop, {model.ids: KEYS[:24], time: 10})
        assert session.run(evict) == 76
        for key in KEYS[24:]:
            del reference.rows[key], reference.slots[key]
        assert_allclose(model.read(session, KEYS), reference.read(KEYS), atol=1e-5)
        _warmed_up(session, model, reference)
        assert_allclose(model.read(session, KEYS), reference.read(KEYS), atol=1e-5)


def test_a_step_that_fails_inside_its_swap_lets_the_next_one_in(shapes):
    model = Model(make_table(tier="ddr"), "adagrad")
    reference, batches = ReferenceTable(model.table), _random_batches()
    start_asc_pipeline()
    scatter = next(op for op in _ops_of_swap(model) if op.type == "ScatterUpdate")
    is_healthy = tf.placeholder_with_default(True, [])
    with tf.control_dependencies(scatter.inputs[1:]):
        graphs.add_control_input(
            scatter, tf.Assert(tf.identity(is_healthy), ["the device fell off"])
        )
    with initialized_session(with_second_cpu()) as session:
        _warmed_up(session, model, reference)
        for keys in itertools.islice(batches, 20):
            feeds = {model.ids: keys, model.read_ids: keys, is_healthy: False}
            with pytest.raises(tf.errors.InvalidArgumentError, match="fell off"):
                session.run([model.train_op, model.read_rows], feeds)
            assert_allclose(model.train(session, [keys]), reference.train(keys), 1e-4)


@pytest.mark.parametrize("threads", [1, 4])
def test_groups_of_one_table_swap_in_one_step(shapes, threads):
    table, inputs = make_table(tier="ddr"), [ids_placeholder() for _ in range(3)]
    loss = tf.add_n([loss_of(sparse_lookup(table, ids)) for ids in inputs])
    step = OPTIMIZERS["adagrad"][0]().minimize(loss)
    read, reference = sparse_lookup(table, KEYS, is_train=False), ReferenceTable(table)
    config = with_second_cpu(tf.ConfigProto(inter_op_parallelism_threads=threads))
    config.use_per_session_threads = True
    with started_session(config) as session:
        for keys in zipf_batches(60, (3, 10), keys=100):
            assert_allclose(
                session.run([loss, step], dict(zip(inputs, keys)))[0], reference.train(keys), 1e-4
            )
        assert_allclose(session.run(read), reference.read(KEYS), atol=1e-4)


def test_reads_from_another_thread_never_see_another_key_s_row(shapes):
    model = Model(make_table(tier="ddr"), is_grad=True)
    with two_device_session() as session, concurrent.futures.ThreadPoolExecutor(1) as pool:
        _warmed_up(session, model, ReferenceTable(model.table))
        expected = model.read(session, KEYS)
        batches = itertools.islice(_random_batches(), 200)
        swaps = pool.submit(lambda: [session.run(model.rows, {model.ids: k}) for k in batches])
        for _ in range(200):
            assert_array_equal(model.read(session, KEYS), expected)
        swaps.result()


def test_a_large_cache_is_saved_in_pieces(shapes, monkeypatch):
    monkeypatch.setattr(gpu, "LEAST_PIECE_BYTES", 1)
    model = Model(make_table(device_vocabulary_size=205), "adam")
    reference, saver = ReferenceTable(model.table, "adam"), tf.train.Saver()
    with two_device_session() as session:
        for _ in range(2):
            _warmed_up(session, model, reference)
            _saved_and_restored(session, saver)
        assert_allclose(model.read(session, KEYS), reference.read(KEYS), atol=1e-5)
    pieces = [op for op in ancestors(model.table.checkpoint.synced) if op.type == "MxRecCopyToHost"]
    assert len(pieces) == 16


def test_the_host_refuses_to_read_an_old_copy(shapes):
    model = Model()
    on_host, _ = ops.read(model.table.handle, tf.constant(KEYS), model.table.dim)
    with two_device_session() as session:
        model.train(session, [KEYS])
        session.run(model.table.checkpoint.synced)
        assert_array_equal(session.run(on_host), model.read(session, KEYS))
        model.train(session, [KEYS])
        with pytest.raises(tf.errors.FailedPreconditionError, match="no copy on the host"):
            session.run(on_host)


@pytest.mark.parametrize("optimizer", ["adam", "stock"])
def test_a_mirror_lets_the_host_read_at_any_time(shapes, optimizer):
    """As a rank does for its peers."""
    table = make_table(tier="ddr")
    table.backend.swapper.writes_through = True
    stock = for_tables(tf.train.AdagradOptimizer(0.1))
    model = Model(table, stock if optimizer == "stock" else optimizer)
    on_host, _ = ops.read(table.handle, tf.constant(KEYS), table.dim)
    with two_device_session() as session:
        stops = [op for op in _ops_of_swap(model) if op.type.startswith("MxRec")]
        for keys, last in zip(_random_batches(), [model.train_op, *stops, model.train_op] * 4):
            session.run(last, {model.ids: keys})
            rows = session.run(on_host)
            assert rows.any()
            assert_array_equal(rows, model.read(session, KEYS))


def test_an_update_that_is_not_finite_is_skipped_and_counted(shapes):
    table, scale = make_table(), tf.placeholder(tf.float32, [])
    optimizer = OPTIMIZERS["adagrad"][0]()
    optimizer.skip_non_finite = True
    rows = sparse_lookup(table, KEYS)
    step, reference = optimizer.minimize(loss_of(rows) * scale), ReferenceTable(table)
    with two_device_session() as session:
        for value in (1, np.nan, np.inf, 1):
            session.run(step, {scale: value})
        reference.train(KEYS), reference.train(KEYS)
        assert_allclose(session.run(rows), reference.read(KEYS), atol=1e-5)
    assert table.stats()["skipped_updates"] == 2


def test_a_bad_update_is_refused_on_the_host(shapes):
    table, rate = make_table(), tf.placeholder_with_default(0.1, [])
    rows = sparse_lookup(table, KEYS)
    (gradient,) = tf.gradients(loss_of(rows), table.variable)
    shift = tf.placeholder_with_default(0, [])
    moved = tf.IndexedSlices(gradient.values, gradient.indices + shift)
    step = ftrl.create_hash_optimizer(rate).apply_gradients([(moved, table.variable)])
    with two_device_session() as session:
        before = session.run(rows)
        for feeds, message in [({rate: 0}, "FTRL divides"), ({shift: 950}, "cache row")]:
            with pytest.raises(tf.errors.InvalidArgumentError, match=message):
                session.run(step, feeds)
        assert_array_equal(session.run(rows), before)

"""Host state follows the session, and nothing is left when the graph is gone."""

import gc
import subprocess
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.native import engine
from mx_rec.optimizers import adagrad, gradient_descent
from mx_rec.util.initialize import init
from tests.support import forks
from tests.support.models import (
    Model,
    ids_placeholder,
    initialized_session,
    make_table,
    started_session,
    zipf_batches,
)
from tests.support.reference import initial_rows
from tools.usage import resident_bytes


@pytest.mark.card
def test_reading_never_writes():
    model, batches = (
        Model(make_table(tier="ddr"), access_and_evict_config={"access_threshold": 2}),
        zipf_batches(),
    )
    with started_session() as plain, initialized_session() as read_often:
        expected, losses = model.train(plain, batches), []
        for keys in batches:
            losses += model.train(read_often, [keys])
            before = model.table.stats()
            model.read(read_often, range(500))
            assert model.table.stats() == before
    assert_array_equal(losses, expected)


def test_the_initializer_empties_only_its_own_sessions_table():
    model, batches = Model(make_table(tier="ddr"), "adam"), zipf_batches()
    with started_session() as first, initialized_session() as second:
        losses = model.train(first, batches)
        rows = model.read(first)
        assert_array_equal(model.train(second, batches), losses)
        second.run(tf.global_variables_initializer())
        assert model.table.size() == 0
        assert_array_equal(model.read(first), rows)
        assert_array_equal(model.train(second, batches), losses)


@pytest.mark.parametrize(
    "make", [gradient_descent.create_hash_optimizer, tf.train.GradientDescentOptimizer]
)
def test_steps_at_once_are_whole_or_refused(make):
    table, ids = make_table(tier="ddr", emb_initializer=tf.zeros_initializer()), ids_placeholder()
    step = make(1.0).minimize(-tf.reduce_sum(sparse_lookup(table, ids)), var_list=[table.variable])
    rows, applied = sparse_lookup(table, np.arange(300), is_train=False), []

    def train(seed):
        for keys in zipf_batches(100, seed=seed):
            try:
                session.run(step, {ids: keys})
                applied.append(keys)
            except tf.errors.FailedPreconditionError as error:
                assert "one training step at a time" in error.message

    with started_session() as session:
        threads = [threading.Thread(target=train, args=[seed]) for seed in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        train(3)
        assert_array_equal(session.run(rows)[:, 0], np.bincount(np.ravel(applied), minlength=300))


@pytest.mark.card
@pytest.mark.releases
def test_a_step_that_fails_after_its_swap_loses_nothing():
    table, ids = make_table(tier="ddr"), ids_placeholder()
    scale = tf.placeholder(tf.float32, [])
    loss = (
        tf.reduce_sum(
            tf.square(tf.debugging.check_numerics(sparse_lookup(table, ids) * scale, "rows"))
        )
        / 2
    )
    step = gradient_descent.create_hash_optimizer(0.01).minimize(loss)
    rows, factors = sparse_lookup(table, np.arange(300), is_train=False), np.zeros(300)
    with started_session() as session:
        for i, keys in enumerate(zipf_batches()):
            factors[keys[factors[keys] == 0]] = 1
            if i % 2:
                with pytest.raises(tf.errors.InvalidArgumentError):
                    session.run(step, {ids: keys, scale: np.nan})
            else:
                session.run(step, {ids: keys, scale: 1})
                factors *= 1 - 0.01 * np.bincount(keys.ravel(), minlength=300)
        assert_allclose(
            session.run(rows), initial_rows(table, range(300)) * factors[:, None], atol=1e-5
        )


@pytest.mark.releases
def test_a_table_is_freed_with_its_graph():
    def train():
        with tf.Graph().as_default() as graph:
            model = Model()
            with started_session() as session:
                model.train(session, [[1]])
                assert model.table.resource.is_open
        return weakref.ref(graph), model.table.config.id

    graph, table_id = train()
    gc.collect()
    assert graph() is None and engine.TableResource.find(table_id) is None


IMPORT_EVERYTHING = """
import importlib, pkgutil, sys, threading, types
import tensorflow.compat.v1 as tf

def behaviour():
    # Each function, class and descriptor, by the module or class of TensorFlow's that holds it.
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(("tensorflow", "keras"))]
    classes = [c for m in modules for c in list(vars(m).values()) if issubclass(type(c), type)]
    return {
        (id(owner), name): value
        for owner in {id(each): each for each in modules + classes}.values()
        for name, value in list(vars(owner).items())
        if callable(value) or hasattr(type(value), "__get__")
    }

def is_ours(value):
    return type(value) is types.FunctionType and value.__code__.co_filename.startswith(home)

if hasattr(tf, "estimator"):
    tf.estimator.Estimator  # The stand-ins for NPUEstimator load it, and it wraps TensorFlow's hooks.
has_keras = tuple(map(int, tf.VERSION.split(".")[:2])) >= (2, 15)
if has_keras:
    importlib.import_module("tensorflow").keras.layers  # Keras loads late, and wraps TensorFlow's calls.
before, state = behaviour(), (tf.executing_eagerly(), threading.active_count())
import mx_rec
home = mx_rec.__path__[0]
for module in pkgutil.walk_packages(mx_rec.__path__, "mx_rec."):
    if not module.name.endswith("__main__") and ".libmxrec" not in module.name:
        try:
            importlib.import_module(module.name)
        except ImportError:
            if has_keras or not ("keras" in module.name or module.name.endswith("trackables")):
                raise
mx_rec.util.initialize.init()
after = behaviour()
changed = [place[1] for place, value in before.items() if after.get(place) is not value]
changed += [place[1] for place, value in after.items() if is_ours(value)]
assert not changed, changed
assert state == (tf.executing_eagerly(), threading.active_count())
assert tf.get_default_graph().get_operations() == [] and "mpi4py.MPI" not in sys.modules
"""


@pytest.mark.releases
@pytest.mark.not_on_card("the emulator patches sessions")
def test_importing_changes_nothing(pytestconfig):
    subprocess.run(
        [*forks.python(), "-c", IMPORT_EVERYTHING], check=True, cwd=str(pytestconfig.rootpath)
    )


@pytest.mark.releases
@pytest.mark.cpu_backend
@pytest.mark.parametrize("preallocate", [False, True])
def test_a_cache_takes_its_ram_at_the_start_only_if_asked(preallocate):
    init(preallocate=preallocate)
    table = create_table(tf.int64, 16, "items", tf.ones_initializer(), 2**21)
    rows = sparse_lookup(table, tf.constant([3, 3, 8], tf.int64))
    step = adagrad.create_hash_optimizer(0.5, 0.0625).minimize(tf.reduce_sum(rows) / 4)
    read = sparse_lookup(table, tf.constant([3, 8], tf.int64), is_train=False)
    before = resident_bytes()
    with started_session() as session:
        session.run(step)
        whole_planes = round((resident_bytes() - before) / 2**27)
        expected = [1 - 0.5 * g / (0.0625 + g * g) ** 0.5 for g in (0.5, 0.25)]
        assert session.run(read)[:, 5] == pytest.approx(expected)
    # TensorFlow 1.15 copies a blank plane into its variable, which touches every page.
    assert whole_planes == (2 if preallocate or tf.VERSION.startswith("1.") else 0)


@pytest.mark.releases
def test_options_that_are_set_after_an_unrelated_run_hold():
    table = make_table()
    with tf.Session() as session:
        session.run(tf.constant(0))
        rows = sparse_lookup(table, [7, 8, 8], access_and_evict_config={"access_threshold": 2})
        step = gradient_descent.create_hash_optimizer(1.0).minimize(rows)
        start_asc_pipeline()
        session.run(tf.global_variables_initializer())
        session.run(step)
        assert table.size() == 1


@pytest.mark.releases
def test_a_session_that_missed_a_tables_slots_says_so():
    table = make_table()
    with tf.Session() as session:
        session.run(tf.constant(0))
        step = adagrad.create_hash_optimizer().minimize(sparse_lookup(table, [7]))
        start_asc_pipeline()
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*new session"):
            session.run(tf.global_variables_initializer())
    with initialized_session() as session:
        session.run(step)
    assert table.size() == 1

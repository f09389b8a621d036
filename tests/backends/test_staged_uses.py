"""Staged swaps beside hooks, exports, failures, stalls and other threads."""

import contextlib
import os
import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mx_rec import mode
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.files import remote
from mx_rec.graph import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.monitor import ProfilerHook, SilentFaultHook
from mx_rec.native import engine
from mx_rec.util.initialize import init
from tests.backends.test_staged import BATCHES, KEYS, Job, on, reader_of
from tests.support import forks
from tests.support.models import loss_of, make_table
from tests.support.reference import OPTIMIZERS, ReferenceTable

PATIENCE = 60

LOAD_EXPORT = """
import numpy as np, tensorflow.compat.v1 as tf, mx_rec.core.embedding
tf.disable_eager_execution()
session = tf.Session()
served = tf.saved_model.loader.load(session, ["serve"], "export").signature_def["serving_default"]
np.save("got", session.run(served.outputs["rows"].name, {served.inputs["ids"].name: np.arange(300)}))
"""
TRAIN_IMPORTED = """
import sys, numpy as np, tensorflow.compat.v1 as tf, mx_rec.core.embedding
from mx_rec.backends import ascend
tf.disable_eager_execution()
saver, (start, *step) = tf.train.import_meta_graph("model.meta"), sys.argv[1:]
with tf.Session(config=ascend.session_config()) as session:
    saver.restore(session, "./model")
    session.run(start)
    np.save("got", [session.run(step)[0] for _ in range(3)])
"""


class PausingJob(Job):
    """Its model calls `self.midway` on the host, between the lookup and the update."""

    def __init__(self, batches, **table):
        self.table, self.midway = make_table(tier="ddr", **table), lambda: None
        self.inputs = [reader_of(batches), reader_of(KEYS[None])]
        ids, evaluated = (each.get_next()["ids"] for each in self.inputs)
        self.loss = loss_of(sparse_lookup(self.table, ids))
        one = tf.py_func(self._one, [tf.stop_gradient(self.loss)], tf.float32)
        self.train_op = OPTIMIZERS["adagrad"][0]().minimize(self.loss * tf.reshape(one, []))
        self.rows = sparse_lookup(self.table, evaluated, is_train=False)
        modify_graph_and_start_emb_cache()

    def _one(self, _):
        self.midway()
        return np.float32(1)


@contextlib.contextmanager
def paused(work, install):
    """Runs `work` on a thread, until it first calls what `install` is given. Gives its future."""
    has_come, may_go = threading.Event(), threading.Event()

    def wait():
        if not has_come.is_set():
            has_come.set()
            assert may_go.wait(PATIENCE)

    install(wait)
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(work)
            assert has_come.wait(PATIENCE)
            yield future
        finally:
            may_go.set()


def ten_steps():
    table = make_table(tier="ddr")
    loss = loss_of(sparse_lookup(table, reader_of(BATCHES).get_next()["ids"]))
    return table, loss, tf.group(OPTIMIZERS["adagrad"][0]().minimize(loss), name="IterationOp")


@on("acltdt")
def test_the_profiler_times_the_planner_of_a_whole_step(transport):
    init(**transport.settings())
    (table, loss, train), profiler = ten_steps(), ProfilerHook(skip_steps=0)
    hooks, config = [profiler, GraphModifierHook()], transport.config(steps=10)
    with tf.train.MonitoredTrainingSession(hooks=hooks, config=config) as session:
        losses = [session.run([loss, train])[0] for _ in range(2)]
    wanted = list(map(ReferenceTable(table).train, BATCHES))
    np.testing.assert_allclose(losses, wanted[9::10], rtol=1e-4)
    assert profiler.profile().in_step["planner"] > 0 and profiler.profile().ahead["cut"] > 0


@on("acltdt")
@pytest.mark.parametrize("order", [1, -1])
def test_the_guards_host_op_is_refused_in_a_whole_step(transport, order):
    init(**transport.settings())
    ten_steps()
    hooks = [SilentFaultHook(), GraphModifierHook()][::order]
    with pytest.raises(ValueError, match="The step needs 'mx_rec/guard/"):
        tf.train.MonitoredTrainingSession(hooks=hooks, config=transport.config(steps=10))


@on("acltdt")
def test_a_cards_training_graph_serves_with_no_card_and_trains_on_when_imported(transport):
    init(**transport.settings())
    job, ids = Job(), tf.placeholder(tf.int64, [None])
    rows = sparse_lookup(job.table, ids, is_train=False)
    with job.open(transport.config()) as session:
        job.train(5)
        tf.saved_model.simple_save(session, "export", {"ids": ids}, {"rows": rows})
        job.saver.save(session, "./model")
        trained = job.read()
        session.run(job.inputs[0].initializer)
        losses = job.train(3)

    plain = {name: value for name, value in os.environ.items() if name != mode.EMULATE_VARIABLE}
    subprocess.run([*forks.python(), "-c", LOAD_EXPORT], check=True, env=plain)
    np.testing.assert_array_equal(np.load("got.npy"), trained)
    names = [each.name for each in (job.inputs[0].initializer, job.loss, job.train_op)]
    subprocess.run([*forks.python(), "-c", TRAIN_IMPORTED, *names], check=True)
    assert np.load("got.npy").tolist() == losses


@on("process", "acltdt")
def test_a_step_that_fails_midway_has_not_updated(transport):
    init(**transport.settings(swap="staged"))
    job = PausingJob(BATCHES)
    reference = ReferenceTable(job.table)
    with job.open(transport.config(is_whole=False)):
        for step, keys in enumerate(BATCHES[:9]):
            job.midway = lambda step=step: 1 / (step % 3)
            if step % 3:
                assert job.train(1) == pytest.approx([reference.train(keys)], rel=1e-4)
                continue
            with pytest.raises(tf.errors.OpError, match="ZeroDivisionError"):
                job.train(1)
            reference.lookup(keys)
        np.testing.assert_allclose(job.read(), reference.read(KEYS), atol=1e-5)


@on("process", "acltdt", "card_shm")
def test_an_update_that_is_overtaken_is_refused_and_spoils_no_row(transport):
    """The second batch takes the first's rows, and the third is planned from what it leaves."""
    init(**transport.settings(swap="staged"))
    batches = np.int64([[0, 1], [2, 3], [2, 3], [0, 1]])
    job = PausingJob(batches, device_vocabulary_size=2)
    reference = ReferenceTable(job.table)
    with job.open(transport.config(tf.ConfigProto(inter_op_parallelism_threads=4), False)):
        with paused(lambda: job.train(1), lambda wait: setattr(job, "midway", wait)) as first:
            losses = job.train(1)
        assert isinstance(first.exception(), tf.errors.OpError)
        losses += job.train(2)
        np.testing.assert_allclose(losses, list(map(reference.train, batches[1:])), rtol=1e-4)
        np.testing.assert_allclose(job.read(), reference.read(KEYS), atol=1e-5)


@on("process", "acltdt")
@pytest.mark.skipif(tf.VERSION.startswith("1."), reason="this TensorFlow has no ram://")
def test_a_planner_that_waits_for_a_slow_save_is_a_timed_error(transport, monkeypatch):
    monkeypatch.setenv("MXREC_EMULATE_TIMEOUT", "1.5")
    init(**transport.settings(swap="staged", peer_timeout_seconds=1))
    job, gfile = Job(), remote._gfile
    reference = ReferenceTable(job.table)

    def slow_down(wait):
        def slow(action, path):
            if action == "write" and ".sparse/" in path:
                wait()
            return gfile(action, path)

        monkeypatch.setattr(remote, "_gfile", slow)

    def save():
        with job.session.graph.as_default():
            prefix = f"ram://{secrets.token_hex(4)}/model"
            job.saver.save(job.session, prefix, write_meta_graph=False)

    with job.open(transport.config(tf.ConfigProto(inter_op_parallelism_threads=4), False)):
        job.train(2)
        with paused(save, slow_down) as saving:
            with pytest.raises(tf.errors.DeadlineExceededError, match=r"channel 'mx_rec_.*_go'"):
                job.train(1)
        saving.result()
        trained = [0, 1, 4, 5]
        try:
            job.train(1)
            trained.insert(2, 3)
        except tf.errors.OpError:  # It has taken the answer that came too late.
            assert transport.is_card and "an earlier run" in engine.take_planner_error()[1]
        job.train(2)
        for keys in BATCHES[trained]:
            reference.train(keys)
        np.testing.assert_allclose(job.read(), reference.read(KEYS), atol=1e-5)

"""Swaps that are planned ahead of the step, on each transport."""

import numpy as np
import pytest

from mx_rec import emulator
from mx_rec.compat import tf
from mx_rec.core.asc.helper import FeatureSpec, get_asc_insert_func
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import GraphModifierHook
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers import AccumulatingOptimizer, for_tables
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util.initialize import init
from tests.support.models import loss_of, make_table, zipf_batches
from tests.support.reference import OPTIMIZERS, ReferenceTable
from tests.support.transports import TRANSPORTS

BATCHES = zipf_batches(20)
KEYS = np.arange(300)


def on(*names):
    return pytest.mark.parametrize("transport", names or list(TRANSPORTS), indirect=True)


def reader_of(batches, prepare=None):
    dataset = tf.data.Dataset.from_tensor_slices({"ids": batches})
    return tf.data.make_initializable_iterator(dataset.map(prepare) if prepare else dataset)


class Job:
    """A table that is trained from one iterator, and read through another."""

    def __init__(self, batches=BATCHES, optimizer="adagrad", by_hand=False, rule=None, **table):
        self.table = make_table(**{"tier": "ddr", **table})
        spec = FeatureSpec("ids", table_name="items")
        prepare = [by_hand and get_asc_insert_func([spec], is_training=t) for t in (True, False)]
        read = batches[:1] if self.table.key_dtype == tf.string else KEYS[None]
        self.inputs = list(map(reader_of, [batches, read], prepare))
        batch, evaluated = (each.get_next() for each in self.inputs)
        rows = sparse_lookup(self.table, batch["ids"], batch=batch, access_and_evict_config=rule)
        self.loss = loss_of(rows)
        made = OPTIMIZERS[optimizer][0]() if isinstance(optimizer, str) else optimizer
        self.train_op = made.minimize(self.loss, var_list=[self.table.variable])
        self.rows = sparse_lookup(self.table, evaluated["ids"], batch=evaluated, is_train=False)
        self.saver = tf.train.Saver()
        self.report = (start_asc_pipeline if by_hand else modify_graph_and_start_emb_cache)()

    def open(self, config):
        self.session = tf.Session(config=config)
        self.session.run(tf.global_variables_initializer())
        self.session.run(self.inputs[0].initializer)
        return self.session

    def train(self, steps):
        return [self.session.run([self.loss, self.train_op])[0] for _ in range(steps)]

    def read(self):
        self.session.run(self.inputs[1].initializer)
        return self.session.run(self.rows)


def trained(transport, swap, is_dynamic=True, **arguments):
    init(**transport.settings(swap=swap, use_dynamic=is_dynamic))
    with tf.Graph().as_default():
        job = Job(**arguments)
        with job.open(transport.config(is_whole=swap == "staged")):
            return job, job.train(len(BATCHES)), job.read(), job.table.stats()


@on()
@pytest.mark.parametrize(
    "is_dynamic, optimizer",
    [pytest.param(True, "adam", marks=pytest.mark.releases), (False, "ftrl")],
)
def test_staged_and_in_step_swaps_give_the_same_bits(transport, is_dynamic, optimizer):
    job, losses, rows, stats = trained(transport, "staged", is_dynamic, optimizer=optimizer)
    _, in_step_losses, in_step_rows, _ = trained(
        transport, "in_step", is_dynamic, optimizer=optimizer
    )
    assert losses == in_step_losses and rows.tobytes() == in_step_rows.tobytes()
    reference = ReferenceTable(job.table, optimizer)
    np.testing.assert_allclose(losses, [reference.train(keys) for keys in BATCHES], rtol=1e-4)
    np.testing.assert_allclose(rows, reference.read(KEYS), atol=1e-5)
    assert stats["planned_ahead"] + stats["planned_late"] == len(BATCHES)
    assert stats["swapped_out"] > 0 and "swaps of 1 table(s) are staged" in str(job.report)


@on("process", "acltdt")
def test_feature_specs_are_staged_and_planned_ahead(transport):
    job, losses, _, stats = trained(transport, "staged", by_hand=True)
    reference = ReferenceTable(job.table)
    np.testing.assert_allclose(losses, [reference.train(keys) for keys in BATCHES], rtol=1e-4)
    assert stats["planned_ahead"] + stats["planned_late"] == len(BATCHES)


@on("acltdt")
@pytest.mark.parametrize("optimizer", ["adam", "momentum"])
def test_a_step_and_an_evaluation_are_each_one_launch_with_no_host_op(transport, optimizer):
    init(**transport.settings())
    stock = for_tables(tf.train.MomentumOptimizer(0.1, 0.5))
    job = Job(optimizer=stock if optimizer == "momentum" else optimizer)
    with job.open(transport.config()) as session:
        session.run(job.inputs[1].initializer)
        with emulator.recording() as runs:
            session.run(job.train_op)
            session.run(job.rows)
    assert [(run.launches, run.bytes_to_card) for run in runs] == [(1, 0), (1, 0)]
    assert not any(kind.startswith("MxRec") for run in runs for kind in run.host_ops.values())


@on("process", "acltdt")
def test_batches_that_were_only_planned_leave_no_trace(transport):
    init(**transport.settings(swap="staged"))
    job = Job(np.arange(80).reshape(20, 4), rule={"access_threshold": 1})
    with job.open(transport.config()) as session:
        job.train(3)
        saved = open_checkpoint(job.saver.save(session, "./model")).table("items")
        assert sorted(key for chunk in saved.chunks() for key in chunk.keys) == list(range(12))
        assert [job.table.stats()[name] for name in ("keys", "counted_keys")] == [12, 12]
        session.run(job.inputs[0].initializer)
        job.train(3)
        assert job.table.size() == 12


@on()
def test_a_victim_comes_back_in_the_next_step_to_a_cache_of_one_batch(transport):
    init(**transport.settings(swap="staged"))
    batches = np.tile(np.arange(8).reshape(2, 4), [6, 1])
    job = Job(batches, device_vocabulary_size=4)
    reference = ReferenceTable(job.table)
    with job.open(transport.config()):
        np.testing.assert_allclose(job.train(12), list(map(reference.train, batches)), rtol=1e-4)
        with pytest.raises(tf.errors.OutOfRangeError):
            job.train(1)
        np.testing.assert_allclose(job.read(), reference.read(KEYS), atol=1e-5)


@on("process", "acltdt")
def test_a_full_table_fails_its_step_with_the_cause_and_loses_nothing(transport, capfd):
    init(**transport.settings(swap="staged"))
    batches = np.int64([[0, 1], [2, 3], [4, 5], [1, 2]])
    job = Job(batches, device_vocabulary_size=2, host_vocabulary_size=4)
    reference = ReferenceTable(job.table)
    with job.open(transport.config()):
        job.train(2)
        with pytest.raises(tf.errors.OpError) as failed:
            job.train(1)
        told = capfd.readouterr().err if transport.is_card else failed.value.message
        assert "Table 'items' is full" in told
        job.train(1)
        for keys in batches[[0, 1, 3]]:
            reference.train(keys)
        np.testing.assert_allclose(job.read(), reference.read(KEYS), atol=1e-5)


def fed(table, ids):
    return loss_of(sparse_lookup(table, tf.placeholder_with_default(ids, None, name="fed"))), None


def shifted(table, ids):
    return loss_of(sparse_lookup(table, ids + tf.Variable(np.int64(0), False, name="shift"))), None


def twice(table, ids):
    other = reader_of(BATCHES).get_next()["ids"]
    return loss_of(sparse_lookup(table, ids)) + loss_of(sparse_lookup(table, other)), None


def accumulated(table, ids):
    return loss_of(sparse_lookup(table, ids)), AccumulatingOptimizer(OPTIMIZERS["sgd"][0](), 2)


@on("acltdt")
@pytest.mark.parametrize(
    "model, reason",
    [
        (fed, "come from 'fed'"),
        (shifted, "need 'shift"),
        (twice, "several inputs"),
        (accumulated, "accumulates its gradients"),
    ],
)
def test_a_table_that_cannot_be_staged_is_named_with_the_reason(transport, model, reason):
    def build(**settings):
        init(**transport.settings(**settings))
        loss, optimizer = model(make_table(), reader_of(BATCHES).get_next()["ids"])
        (optimizer or OPTIMIZERS["sgd"][0]()).minimize(loss)
        return modify_graph_and_start_emb_cache()

    (lookup, *_) = build().lookups
    assert not lookup.is_staged and reason in lookup.in_step_because
    with pytest.raises(ValueError, match=f"Table 'items' swaps in the step, .*{reason}"):
        tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=transport.config())
    with tf.Graph().as_default():
        with pytest.raises(ValueError, match=f"'staged', and table 'items' cannot be: .*{reason}"):
            build(swap="staged")


@on("acltdt")
def test_one_table_is_staged_beside_one_that_is_not(transport):
    init(**transport.settings())
    ids, tables = reader_of(BATCHES).get_next()["ids"], [make_table(n, tier="ddr") for n in "ab"]
    loss = loss_of(sparse_lookup(tables[0], ids)) + fed(tables[1], ids)[0]
    train, hook = OPTIMIZERS["adagrad"][0]().minimize(loss), GraphModifierHook()
    references = list(map(ReferenceTable, tables))
    config = transport.config(is_whole=False)
    with tf.train.MonitoredTrainingSession(hooks=[hook], config=config) as session:
        for keys in BATCHES[:8]:
            wanted = sum(reference.train(keys) for reference in references)
            assert session.run([loss, train])[0] == pytest.approx(wanted, rel=1e-4)
    assert [lookup.is_staged for lookup in hook.report.lookups] == [True, False]


@on("process")
def test_two_sessions_of_one_graph_have_a_planner_each(transport):
    init(**transport.settings(swap="staged"))
    job = Job()
    with job.open(transport.config()) as first:
        losses = job.train(3)
        with job.open(transport.config()):
            assert job.train(3) == losses
            later = job.train(3)
        job.session = first
        assert job.train(3) == later


@on("acltdt")
def test_a_card_refuses_a_second_session_and_takes_one_that_comes_after(transport):
    init(**transport.settings(swap="staged"))
    job = Job()
    with job.open(transport.config()):
        losses = job.train(3)
        with pytest.raises(tf.errors.OpError, match="session"):
            job.open(transport.config())
        job.session.close()
    with job.open(transport.config()):
        assert job.train(3) == losses


@on("acltdt")
def test_a_read_on_the_host_is_refused_where_batches_go_to_the_card(transport):
    init(**transport.settings())
    ids = reader_of(BATCHES).get_next()["ids"] + tf.Variable(np.int64(0))
    sparse_lookup(make_table(), ids, is_train=False, name="scored")
    with pytest.raises(ValueError, match="Lookup 'scored' reads table 'items' on the host"):
        tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()], config=transport.config())


@on("process")
def test_a_lookup_that_is_added_after_the_rewrite_shares_the_staged_tables_step(transport):
    init(**transport.settings())
    batches = np.arange(40).reshape(10, 4)
    job, ids = Job(batches, "sgd", device_vocabulary_size=8), tf.placeholder(tf.int64, [4])
    rows = sparse_lookup(job.table, ids, is_grad=False)
    (added,) = modify_graph_and_start_emb_cache().lookups
    reference = ReferenceTable(job.table, "sgd")
    with job.open(transport.config()) as session:
        for keys in batches:
            found, loss, _ = session.run([rows, job.loss, job.train_op], {ids: keys + 100})
            np.testing.assert_allclose(found, reference.lookup(keys + 100), atol=1e-6)
            assert loss == pytest.approx(reference.train(keys), rel=1e-4)
        np.testing.assert_allclose(job.read(), reference.read(KEYS), atol=1e-5)
    assert not added.is_staged

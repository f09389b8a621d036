"""Estimator, MonitoredTrainingSession, SavedModel, MetaGraphs and TensorFlow's warm start."""

import glob
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util.initialize import init
from tests.checkpoint.helpers import KEYS, Job, contents
from tests.support.models import Model, loss_of, make_table, started_session, zipf_batches
from tests.support.reference import OPTIMIZERS

pytestmark = pytest.mark.releases

BATCHES = zipf_batches()


class Start(tf.train.SessionRunHook):
    def begin(self):
        start_asc_pipeline()


def model_fn(features, mode):
    table = make_table(tier="ddr")
    is_train = mode == tf.estimator.ModeKeys.TRAIN
    rows = sparse_lookup(table, features["ids"], is_train=is_train)
    loss, train_op = loss_of(rows), None
    if is_train:
        step = tf.train.get_global_step()
        train_op = OPTIMIZERS["adam"][0]().minimize(loss, step, [table.variable])
    return tf.estimator.EstimatorSpec(mode, {"rows": rows}, loss, train_op)


def input_of(batches):
    return lambda: tf.data.Dataset.from_tensor_slices({"ids": batches})


def served_rows(export):
    with tf.Graph().as_default(), tf.Session() as session:
        loaded = tf.saved_model.loader.load(session, ["serve"], export)
        signature = loaded.signature_def["serving_default"]
        return session.run(signature.outputs["rows"].name, {signature.inputs["ids"].name: KEYS})


@pytest.mark.smoke
@pytest.mark.estimator
def test_estimator_resumes_evaluates_and_exports(capfd):
    init(incremental_saves=2)
    expected = Job("adam").train(BATCHES).rows()
    config = tf.estimator.RunConfig(save_checkpoints_steps=4, keep_checkpoint_max=2)
    estimator = tf.estimator.Estimator(model_fn, "model", config)
    for part in (BATCHES[:13], BATCHES[13:]):
        estimator.train(input_of(part), hooks=[Start()])
    assert len(glob.glob("model/*.sparse")) == 3

    loss = estimator.evaluate(input_of(KEYS[None]))["loss"]
    assert loss == pytest.approx(((expected - 1) ** 2).sum() / 2, rel=1e-5)
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn(
        {"ids": tf.placeholder(tf.int64, [None])}
    )
    export = estimator.export_saved_model("exports", receiver).decode()
    os.rename("model", "elsewhere")
    assert_array_equal(served_rows(export), expected)
    assert open_checkpoint(export).table("items").slots == ()
    assert "mx_rec WARNING" not in capfd.readouterr().err


@pytest.mark.card
@pytest.mark.smoke
def test_a_monitored_session_resumes_from_its_directory():
    def run(batches):
        with tf.Graph().as_default():
            step, model = tf.train.get_or_create_global_step(), Model(optimizer="adam")
            model.train_op = tf.group(model.train_op, step.assign_add(1))
            with tf.train.MonitoredTrainingSession(
                checkpoint_dir="dir", hooks=[Start()]
            ) as session:
                model.train(session, batches)

    run(BATCHES[:10])
    run(BATCHES[10:])
    assert contents("dir") == contents(Job("adam").train(BATCHES).save())


def test_an_unknown_scheme_is_refused_by_the_first_save_before_any_step():
    job = Job()
    with pytest.raises(tf.errors.InternalError, match=r"'mock://dir/.*Check the scheme"):
        job.save("mock://dir/model")
    assert os.listdir() == []
    prefix = job.train(BATCHES).save(f"file://{os.getcwd()}/model")
    assert_array_equal(Job().restore(prefix).rows(), job.rows())
    assert os.path.isdir("model.sparse")


@pytest.mark.smoke
def test_a_saved_model_of_a_training_graph_loads_in_a_fresh_graph():
    model = Model(make_table(tier="ddr"), "adam")
    with started_session() as session:
        model.train(session, BATCHES)
        inputs, outputs = {"ids": model.read_ids}, {"rows": model.read_rows}
        tf.saved_model.simple_save(session, "export", inputs, outputs)
        assert_array_equal(served_rows("export"), model.read(session))


def test_an_imported_graph_saves_tables_with_its_own_saver_and_refuses_a_new_one():
    job = Job("adam", tier="ddr").train(BATCHES[:10])
    job.saver.save(job.session, "./model")
    with tf.Graph().as_default(), tf.Session() as session:
        imported = tf.train.import_meta_graph("model.meta")
        fresh = tf.train.Saver()
        imported.restore(session, "./model")
        assert not len(session.run(tf.report_uninitialized_variables()))
        for keys in BATCHES[10:]:
            session.run(job.train_op.name, {job.model.ids.name: keys})
        imported.save(session, "./again")
        with pytest.raises(tf.errors.FailedPreconditionError, match="'items' was imported"):
            fresh.save(session, "./wrong")
        session.run(tf.global_variables_initializer())
        assert not session.run(job.model.read_rows.name, {job.model.read_ids.name: KEYS}).any()
    assert contents("again") == contents(job.train(BATCHES[10:]).save())


@pytest.mark.parametrize("renamed", [False, True])
def test_tensorflows_warm_start_takes_the_rows_of_a_table_that_it_names(renamed):
    source = Job("adagrad").train(BATCHES)
    prefix = source.save()
    table = make_table("renamed" if renamed else "items", tier="ddr")
    if renamed:
        tf.train.init_from_checkpoint(prefix, {"items:0": table.variable})
    else:
        tf.train.warm_start(prefix, [".*"])
    model = Model(table, "adagrad")
    with started_session() as session:
        before, key = model.read(session), BATCHES[0, 0, 0]
        assert_array_equal(before, source.rows())
        model.train(session, [[key]])
        expected = OPTIMIZERS["adagrad"][1](before[key], before[key] - 1, {}, 1)
        np.testing.assert_allclose(model.read(session)[key], expected, rtol=1e-5)

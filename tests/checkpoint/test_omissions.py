"""Ways to save, restore or warm-start that would lose or hide rows. Each is right, or says so."""

import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow
from numpy.testing import assert_array_equal

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph import GraphModifierHook
from mx_rec.saver.checkpoint import TableWriter, open_checkpoint, write_checkpoint
from mx_rec.saver.warm_start import WarmStartHook
from tests.checkpoint import rec_sdk_files
from tests.checkpoint.helpers import Job, Reader
from tests.serving.support import KEYS, make_checkpoint, refusal, rows_for, run_json
from tests.support.models import Model, initialized_session, make_table, started_session

ROWS = rows_for(KEYS)


def warnings_in(caplog):
    found = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    # The second comes with --accelerator=static.
    return [one for one in found if "mx-rec run" not in one and "send_count" not in one]


@pytest.mark.releases
@pytest.mark.parametrize(
    ("lists", "is_reported"),
    [
        (lambda table, a, b: [tf.trainable_variables()], True),
        (lambda table, a, b: [None, tf.trainable_variables()], True),
        (lambda table, a, b: [{"renamed": a}], True),
        (lambda table, a, b: [None, [a]], False),
        (lambda table, a, b: [[a, b, table.variable], {"items": table.variable}], False),
    ],
)
def test_a_saver_that_leaves_a_table_out_says_so(lists, is_reported, caplog):
    table, _ = make_table(), make_table("scratch", is_save=False)
    for var_list in lists(table, tf.Variable(0.0), tf.Variable(1.0)):
        tf.train.Saver(var_list)
    assert ["leaves out table 'items'," in one for one in warnings_in(caplog)] == [
        True
    ] * is_reported


@pytest.mark.releases
def test_a_saver_says_that_it_does_not_rename_a_table(caplog):
    tf.train.Saver({"goods": make_table().variable})
    assert "table 'items' under that name, and not as 'goods'" in caplog.text


@pytest.mark.releases
def test_a_saver_that_is_older_than_a_table_says_so(caplog):
    tf.train.Saver([tf.Variable(0.0)])
    make_table()
    assert "A Saver was built before table 'items'" in caplog.text


@pytest.mark.smoke
@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs Keras 2")
@pytest.mark.parametrize("holds_it", [False, True])
def test_keras_refuses_to_save_a_model_without_its_table(holds_it):
    keras, table = tensorflow.keras, make_table()

    class Rows(keras.layers.Layer):
        def call(self, ids):
            return sparse_lookup(table, ids, is_train=False)

    ids = keras.Input((), dtype="int64")
    layer = Rows() if holds_it else keras.layers.Lambda(lambda x: Rows.call(None, x))
    model = keras.Model(ids, keras.layers.Dense(1)(layer(ids)))
    with initialized_session() as session:
        assert model.predict(np.int64([1, 2])).shape == (2, 1)
        ways = [
            model.get_weights,
            lambda: model.save_weights("weights"),
            lambda: model.save_weights("weights.h5"),
            lambda: tensorflow.train.Checkpoint(model=model).save("object"),
        ]
        for way in ways:
            with pytest.raises(TypeError, match=r"'items' is an mx_rec table.*Saver"):
                way()
        assert "items" in open_checkpoint(tf.train.Saver(model.weights).save(session, "./s")).tables


@pytest.mark.smoke
@pytest.mark.parametrize("way", ["attribute", "lookup"])
def test_an_object_checkpoint_refuses_a_module_with_a_table(way):
    table = make_table()

    class Tower(tf.Module):
        def rows(self):
            return sparse_lookup(table, [1], is_train=False)

    tower = Tower()
    tower.part = [table] if way == "attribute" else tower.rows()
    with initialized_session(), pytest.raises(TypeError, match="'items' is an mx_rec table"):
        tensorflow.train.Checkpoint(tower=tower).save("object")


def lookup_of(key_dtype, prefix, is_warm):
    with tf.Graph().as_default():
        keys = ["7"] if key_dtype == tf.string else [7]
        rows = sparse_lookup(make_table(key_dtype=key_dtype), keys, is_train=False)
        if is_warm:
            WarmStartHook(prefix).begin()
        with initialized_session() as session:
            if not is_warm:
                tf.train.Saver().restore(session, prefix)
            return session.run(rows)


def test_keys_of_one_type_never_fill_a_table_of_the_other(capsys):
    table = make_table(key_dtype=tf.string)
    rows = sparse_lookup(table, ["7"], is_grad=False)
    with started_session() as session:
        texts_row = session.run(rows)
        texts = tf.train.Saver().save(session, "texts/model")
    job = Job().train([[7]])
    numbers = job.save("numbers/model")
    run_json(capsys, "checkpoint", "export", texts, "arrays")
    again = run_json(capsys, "checkpoint", "import", "arrays", "again")["prefix"]
    untyped = make_checkpoint("untyped/model", items=(np.int64([7]), job.rows([7])))
    rec_sdk_files.write_table("theirs/sparse-model-1/items", {7: job.rows([7])})
    theirs = rec_sdk_files.write_dense("theirs/model", 1)
    for is_warm in (False, True):
        for prefix in (texts, again):
            assert_array_equal(lookup_of(tf.string, prefix, is_warm), texts_row)
            with pytest.raises(
                tf.errors.OpError, match=r"'items' has integer keys.*has string keys"
            ):
                lookup_of(tf.int64, prefix, is_warm)
        for prefix in (numbers, untyped, theirs):
            assert_array_equal(lookup_of(tf.int32, prefix, is_warm), job.rows([7]))
            with pytest.raises(
                tf.errors.OpError, match=r"'items' has string keys.*has integer keys"
            ):
                lookup_of(tf.string, prefix, is_warm)
    words = ["checkpoint", "export", texts, "changes", "--since", numbers]
    assert "had integer keys" in refusal(capsys, *words)
    found = run_json(capsys, "checkpoint", "diff", numbers, texts, code=1)
    assert "key type: integer -> string" in found["tables"]["items"]["other"]


def test_a_written_checkpoint_becomes_the_latest_and_the_others_stay_listed():
    older = Job().save("rün/model", 5)
    make_checkpoint("rün/edited", items=(KEYS, ROWS))
    os.rename("rün", "möved")
    assert_array_equal(Reader().restore(tf.train.latest_checkpoint("möved")).rows(KEYS), ROWS)
    listed = tf.train.get_checkpoint_state("möved").all_model_checkpoint_paths
    assert list(map(os.path.basename, listed)) == [os.path.basename(older), "edited"]


def test_a_tilde_is_the_home_directory(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with TableWriter("~/run/model", "items", 4) as writer:
        writer.add(KEYS, ROWS)
        write_checkpoint(Path("~/run/model"), [writer.close()], {"weight": 1.0})
    run_json(capsys, "checkpoint", "export", "~/run", "~/arrays")
    run_json(capsys, "checkpoint", "import", "~/arrays", "~/back", "--dense=~/run")
    assert run_json(capsys, "checkpoint", "diff", "~/run", "~/back")["same"]
    assert run_json(capsys, "checkpoint", "verify", "~/back")["ok"]
    model = Model()
    WarmStartHook("~/back").begin()
    with started_session() as session:
        assert_array_equal(model.read(session, KEYS), ROWS)
    assert os.listdir() == ["home"]


@pytest.mark.parametrize(
    ("chosen", "renames"),
    [
        ("goods", None),
        (["goods$"], None),
        (["goods"], {"goods": "items"}),
        (["goods"], {"goods:0": "items"}),
        (None, {"goods": "items:0"}),
    ],
)
def test_a_direct_warm_start_takes_a_table_by_its_plain_name(chosen, renames, caplog):
    source = make_checkpoint("source/model", **{"items" if renames else "goods": (KEYS, ROWS)})
    table = make_table("goods")
    model = Model(table)
    tf.train.warm_start(source, chosen or [table.variable], None, renames)
    with started_session() as session:
        assert_array_equal(model.read(session, KEYS), ROWS)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: tf.train.warm_start("source"), "table 'items' was not asked for"),
        (lambda: tf.train.warm_start("source", "itmes"), "takes nothing for 'itmes'"),
        (lambda: tf.train.warm_start("source", ["items", "usr"]), "takes nothing for 'usr'"),
        (lambda: tf.train.warm_start("empty", ["items"]), "where it has no rows"),
        (lambda: tf.train.warm_start("other", "items"), "no table 'items'. So"),
        (lambda: WarmStartHook("empty").begin(), "where it has no rows"),
        (lambda: WarmStartHook("source"), "made and never run"),
    ],
)
def test_a_warm_start_that_does_nothing_says_so(ask, message, caplog):
    make_checkpoint("source/model", items=(KEYS, ROWS))
    make_checkpoint("empty/model", items=(KEYS[:0], ROWS[:0]))
    make_checkpoint("other/model", users=(KEYS, ROWS))
    gc.collect()
    caplog.clear()
    Model()
    ask()
    started_session().close()
    assert [message in one for one in warnings_in(caplog)] == [True]


@pytest.mark.releases
def test_a_hook_says_when_a_restore_wins_over_it(caplog):
    make_checkpoint("source/model", items=(KEYS, ROWS))
    for is_resumed in (False, True):
        with tf.Graph().as_default():
            Model(), tf.train.get_or_create_global_step()
            hooks = [WarmStartHook("source"), GraphModifierHook()]
            tf.train.MonitoredTrainingSession(checkpoint_dir="run", hooks=hooks).close()
        assert ("since it is restored from 'run/model.ckpt-0'" in caplog.text) == is_resumed


def test_a_warm_start_that_comes_too_late_is_refused():
    source, _ = make_checkpoint("source/model", items=(KEYS, ROWS)), Model()
    with started_session(), pytest.raises(RuntimeError, match="warm-start table 'items'"):
        tf.train.warm_start(source, ["items"])


def test_a_session_that_missed_a_warm_start_refuses_to_go_on():
    source, table = make_checkpoint("source/model", items=(KEYS, ROWS)), make_table()
    with tf.Session() as session:
        session.run(tf.constant(0))
        WarmStartHook(source).begin()
        with pytest.raises(tf.errors.OpError, match="'items'"):
            session.run(table.variable.initializer)


def test_the_manuals_way_to_keep_the_best_checkpoint():
    manual = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    names = {}
    exec(manual.split("### Keeping the best")[1].split("```python")[1].split("```")[0], names)
    job = Job(saver={"max_to_keep": 1})
    for step in range(4):
        prefix = job.train([[step]]).save("run/model", step)
        if step < 2:
            names["keep"](prefix, "best")
            best = job.rows()
    shutil.rmtree("run")
    assert_array_equal(Job().restore(tf.train.latest_checkpoint("best")).rows(), best)
    assert len(list(Path("best").glob("*.sparse"))) == 1

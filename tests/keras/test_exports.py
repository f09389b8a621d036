"""Exports of Keras models: loaded with mx_rec, and frozen for a process without it."""

import gc
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from mx_rec.keras import Embedding
from mx_rec.saver.checkpoint import CheckpointError
from mx_rec.saver.freeze import freeze
from tests.keras.saved import KEYS, filled, rows_from, saved_rows, table_of
from tests.serving.support import gather, refusal, run_json, serve, serve_without_mx_rec
from tests.support import forks

pytestmark = pytest.mark.releases
IDS = np.array([[3, 59], [3, 1000], [-1, 0]])
FORMS = {"export": lambda model, path: model.export(path), "save": tf.saved_model.save}


def expected(rows):
    return gather(KEYS, rows, IDS).sum((1, 2))[:, None]


def only(outputs):
    (output,) = outputs.values()
    return output


def signature_of(path):
    return tf.saved_model.load(path).signatures["serving_default"]


def input_of(path):
    return only({name: name for name in signature_of(path).structured_input_signature[1]})


LOADER = """
import sys, numpy as np, tensorflow as tf
import mx_rec.keras

for path in sys.argv[1:]:
    serve = tf.saved_model.load(path).signatures["serving_default"]
    np.save(path, *serve(tf.constant(np.load("ids.npy"))).values())
"""


def test_an_export_is_served_by_a_new_process_by_a_session_and_frozen(capsys):
    model, wanted = filled(), expected(rows_from(0))
    for name, save in FORMS.items():
        save(model, name)
        assert_array_equal(saved_rows(name), rows_from(0))
        run_json(capsys, "freeze", name, f"frozen_{name}")
        assert "a frozen model" in refusal(capsys, "checkpoint", "info", f"frozen_{name}")
        assert "nothing to freeze" in refusal(capsys, "freeze", f"frozen_{name}", "again")
    np.save("ids", IDS)
    subprocess.run([*forks.python(), "-c", LOADER, *FORMS], check=True)
    for name in FORMS:
        assert_allclose(np.load(f"{name}.npy"), wanted, 1e-6)
    inputs = {input_of("export"): IDS}
    with tf.Graph().as_default():
        assert_allclose(only(serve("export", inputs)), wanted, 1e-6)
    ((by_session, eagerly),) = serve_without_mx_rec(
        [("frozen_export", ["serve"], "serving_default", inputs)]
    )
    assert_allclose([only(by_session), only(eagerly)], [wanted] * 2, 1e-6)
    assert_allclose(only(signature_of("frozen_save")(tf.constant(IDS))), wanted, 1e-6)
    frozen = tf.saved_model.load("frozen_export")
    assert_allclose(frozen.serve(IDS), wanted, 1e-6)


def open_row_files():
    paths = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    return sum(path.startswith(os.getcwd()) and ".rows" in path for path in paths)


def test_two_loads_share_nothing_and_are_freed():
    """A table that outgrows its cache holds its file open while it lives."""
    model = filled()
    model.export("old")
    table_of(model).assign(KEYS, rows_from(1))
    model.export("new")
    first, second = tf.saved_model.load("old"), tf.saved_model.load("old")
    assert open_row_files() == 2
    tf.train.Checkpoint(second).read("new/variables/variables").expect_partial()
    assert_allclose(first.serve(IDS), expected(rows_from(0)), 1e-6)
    assert_allclose(second.serve(IDS), expected(rows_from(1)), 1e-6)
    del second, model
    gc.collect()
    assert open_row_files() == 1
    assert_allclose(first.serve(IDS), expected(rows_from(0)), 1e-6)
    del first
    gc.collect()
    assert open_row_files() == 0


def test_an_export_can_be_overwritten_and_saved_again_once_loaded():
    model = filled(rows_from(1))
    model.export("export")
    table_of(model).assign(KEYS, rows_from(0))
    model.export("export")
    assert len(os.listdir("export/variables/variables.sparse")) == 1
    loaded = tf.saved_model.load("export")
    tf.saved_model.save(loaded, "again", loaded.signatures)
    shutil.rmtree("export")
    freeze("again", "frozen")
    for path in ("again", "frozen"):
        assert_allclose(only(signature_of(path)(tf.constant(IDS))), expected(rows_from(0)), 1e-6)


def test_an_export_that_lost_its_rows_does_not_load():
    filled().export("export")
    shutil.rmtree("export/variables/variables.sparse")
    with pytest.raises(tf.errors.DataLossError, match="is missing"):
        tf.saved_model.load("export")
    with pytest.raises(CheckpointError, match="is missing"):
        freeze("export", "frozen")


def test_an_exported_training_call_adds_no_key_and_refuses_a_gradient():
    module = tf.Module()
    module.model = filled()
    spec = tf.TensorSpec([None, 2], tf.int64)
    module.learn = tf.function(lambda ids: module.model(ids, training=True), input_signature=[spec])
    tf.saved_model.save(module, "export")
    loaded = tf.saved_model.load("export")
    assert_allclose(loaded.learn(IDS), expected(rows_from(0)), 1e-6)
    with pytest.raises(LookupError, match="Table 'items' is in an export"):
        with tf.GradientTape() as tape:
            result = loaded.learn(IDS)
        tape.gradient(result, tape.watched_variables())


class Mixed(tf.Module):
    def __init__(self):
        self.words = Embedding(2, name="items", key_dtype="string", combiner="mean")
        self.ids = Embedding(2, name="items", serving_default_value=[7, 8])
        self.fresh = Embedding(2, name="fresh", serving_default_value="initializer")
        self.unsaved = Embedding(2, name="unsaved", is_save=False)
        self.words.table.assign(["a", "b"], [[1, 2], [3, 8]])
        self.ids.table.assign(KEYS, rows_from(0))

    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64)]
    )
    def serve(self, texts, ids):
        total = tf.zeros([2])
        for key in ids:
            if key > 0:
                total += self.ids(key[None])[0]
        words = self.words(tf.strings.split(texts))
        return {"words": words, "total": total, "fresh": self.fresh(ids), "none": self.unsaved(ids)}


def test_freezing_keeps_strings_pooling_defaults_and_control_flow():
    module, inputs = Mixed(), (tf.constant(["a b", "", "c b"]), tf.constant([5, 0, 99], tf.int64))
    learn = tf.function(lambda ids: module.ids(ids, training=True))
    module.learn = learn.get_concrete_function(tf.TensorSpec([None], tf.int64))
    tf.saved_model.save(module, "export", module.serve)
    tables = freeze("export", "frozen", float16=True)
    assert sorted(table.keys for table in tables) == [0, 0, 2, len(KEYS)]
    frozen = tf.saved_model.load("frozen")
    got = frozen.serve(*inputs)
    assert_array_equal(got["words"], [[2, 5], [0, 0], [1.5, 4]])
    assert_allclose(got["total"], rows_from(0)[5] + [7, 8], 1e-3)
    assert_allclose(got["fresh"], module.fresh(inputs[1], training=True), 1e-5)
    assert_array_equal(got["none"], np.zeros([3, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="has since been frozen"):
        frozen.learn(inputs[1])
    functions = tf.compat.v1.saved_model.load(
        tf.compat.v1.Session(graph=tf.Graph()), ["serve"], "frozen"
    ).graph_def.library.function
    assert not [n.op for f in functions for n in f.node_def if n.op.startswith("MxRec")]

    tf.saved_model.save(module, "training", module.learn)
    with pytest.raises(ValueError, match="needs the MxRecLookUp op"):
        freeze("training", "refused")

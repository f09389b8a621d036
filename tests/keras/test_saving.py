"""Each way of saving a Keras model keeps its tables whole, or is refused."""

import glob
import os
import pickle
import subprocess
import tracemalloc
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.keras import Embedding, EmbeddingCollection, RowwiseAdagrad
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.freeze import freeze
from mx_rec.saver.warm_start import Source, WarmStartHook
from tests.keras.saved import (
    IS_KERAS_2,
    KEYS,
    filled,
    make_model,
    rows_from,
    rows_of,
    saved_rows,
    table_of,
    train,
)
from tests.serving.support import run, run_json
from tests.support import forks

pytestmark = pytest.mark.releases
keras_2_only = pytest.mark.skipif(not IS_KERAS_2, reason="Keras 3 has no such form")
keras_3_only = pytest.mark.skipif(IS_KERAS_2, reason="Keras 2 has no such form")


def adam_model():
    return make_model(keras.optimizers.Adam(0.1), access_threshold=2)


def built(model):
    """Keras loads an optimizer's state only into one that has its variables."""
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    """A folder with each form of a run that has made one epoch, and that run after its second."""
    folder, model = tmp_path_factory.mktemp("forms"), adam_model()
    train(model, 1)
    model.save(folder / "model.keras")
    model.save_weights(str(folder / "model.weights.h5"))
    model.save(folder / "model.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "model"))
    if IS_KERAS_2:
        model.save(folder / "directory")
    else:
        model.save(folder / "directory", zipped=False)
    rows = rows_of(model)
    train(model, 2)
    return folder, rows, model


def load_weights(path):
    model = built(adam_model())
    model.load_weights(path)
    return model


def restore(path):
    model = adam_model()
    tf.train.Checkpoint(model=built(model)).read(path).assert_existing_objects_matched()
    return model


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("model.keras", keras.models.load_model),
        ("model.weights.h5", load_weights),
        ("model", restore),
        pytest.param("directory", keras.models.load_model, marks=keras_3_only),
        pytest.param("model.h5", keras.models.load_model, marks=keras_2_only),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(halfway, name, load):
    folder, _, unbroken = halfway
    resumed = load(str(folder / name))
    train(resumed, 2)
    assert 0 < table_of(resumed).size() == table_of(unbroken).size() < len(KEYS)
    assert_array_equal(rows_of(resumed), rows_of(unbroken))
    assert_array_equal(resumed.layers[-1].kernel, unbroken.layers[-1].kernel)


def test_the_form_whose_optimizer_keras_drops_has_the_rows(halfway):
    folder, rows, _ = halfway
    model = keras.models.load_model(
        folder / ("directory" if IS_KERAS_2 else "model.h5"), compile=False
    )
    assert_array_equal(rows_of(model), rows)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "model.h5", "directory"])
def test_the_command_line_reads_keras_files(halfway, capsys, name):
    folder, rows, _ = halfway
    assert_array_equal(saved_rows(folder / name), rows)
    info = run_json(capsys, "checkpoint", "info", folder / name)
    assert info["prefix"].startswith(str(folder / name))
    assert any("kernel" in name or "dense" in name for name in info["dense_variables"])
    assert len(info["tables"]["items"]["slots"]) == 2 and info["tables"]["items"]["has_history"]
    assert run_json(capsys, "checkpoint", "verify", folder / name)["whole_tables"] == ["items"]
    compared = ["checkpoint", "diff", folder / "model", folder / name, "--table", "items"]
    assert run_json(capsys, *compared)["same"]


def test_an_h5_file_holds_two_tables_of_one_nested_model():
    ids = keras.Input([], dtype="int64")
    layers = [Embedding(2, name=name) for name in ("first", "second")]
    inner = keras.Model(ids, keras.layers.Subtract()([layer(ids) for layer in layers]))
    for seed, layer in enumerate(layers):
        layer.table.assign(KEYS, rows_from(seed))
    outer = keras.Input([], dtype="int64")
    keras.Model(outer, inner(outer)).save("model.h5")
    assert_array_equal(keras.models.load_model("model.h5")(KEYS), rows_from(0) - rows_from(1))
    assert_array_equal(saved_rows("model.h5", "second"), rows_from(1))


@pytest.mark.parametrize("name", ["model.keras", pytest.param("model.h5", marks=keras_2_only)])
def test_a_collection_comes_back_with_its_tables(name):
    ids, items = keras.Input([], dtype="int64"), Embedding(2, name="items")
    items.table.assign(KEYS, rows_from(0))
    rows = EmbeddingCollection({"one": items, "other": items})({"one": ids, "other": ids})
    keras.Model(ids, keras.layers.Add()([rows["one"] + rows["other"], items(ids)])).save(name)
    assert_array_equal(keras.models.load_model(name)(KEYS), 3 * rows_from(0))


def test_what_was_unpacked_lasts_as_long_as_its_tables(halfway):
    table = open_checkpoint(halfway[0] / "model.keras").table("items")
    folder = Path(table.prefix).parent
    table.verify()
    del table
    assert not folder.exists()


@pytest.mark.parametrize(("piece", "place"), [(0, 0), (0, 50), (1, 100)])
def test_a_damaged_file_is_refused_and_changes_nothing(capsys, piece, place):
    filled().save_weights("model.weights.h5")
    with h5py.File("model.weights.h5", "r+") as file:
        file[f"layers/embedding/vars/table_00000{piece}"][place] ^= 1
    model = filled(rows_from(1))
    with pytest.raises(ValueError, match="The value for table 'items'"):
        model.load_weights("model.weights.h5")
    assert_array_equal(rows_of(model), rows_from(1))
    code, out, _ = run(capsys, "checkpoint", "verify", "model.weights.h5")
    assert (code, out.splitlines()[-1]) == (1, "model.weights.h5 is damaged.")


def test_a_file_of_a_dense_embedding_is_refused():
    def around(layer):
        return keras.Sequential([keras.Input([1], dtype="int64"), layer])

    around(keras.layers.Embedding(5, 2)).save_weights("dense.weights.h5")
    with pytest.raises(ValueError, match="no table for layer 'items'"):
        around(Embedding(2, name="items")).load_weights("dense.weights.h5")


def test_a_large_table_is_never_in_memory_twice():
    layer = Embedding(64, name="items", device_vocabulary_size=300_000)
    model = keras.Sequential([keras.Input([1], dtype="int64"), layer])
    keys = np.arange(270_000)
    rows = np.broadcast_to(keys[:, None].astype(np.float32), (len(keys), 64))
    layer.table.assign(keys, rows)
    tracemalloc.start()
    try:
        model.save_weights("large.weights.h5")
        weights = model.get_weights()
        layer.table.assign([7], np.zeros([1, 64]))
        model.load_weights("large.weights.h5")
        model.set_weights(weights)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights[-1].nbytes / 3
    assert_array_equal(layer.table.read(keys[::7]), rows[::7])


@keras_3_only
def test_sharded_weights_a_state_tree_and_a_pickle_are_whole():
    model = built(filled(optimizer=keras.optimizers.SGD()))
    model.save_weights("model.weights.json", max_shard_size=1100 / 2**30)
    assert len(glob.glob("model_*.weights.h5")) > 1
    assert_array_equal(saved_rows("model.weights.json"), rows_from(0))
    first, second = (built(make_model(keras.optimizers.SGD())) for _ in range(2))
    first.load_weights("model.weights.json")
    second.set_state_tree(model.get_state_tree())
    for copy in (first, second, pickle.loads(pickle.dumps(model))):
        assert_array_equal(rows_of(copy), rows_from(0))


def test_weights_are_a_snapshot_that_another_model_can_take():
    model, other = filled(is_save=False), make_model()
    weights = pickle.loads(pickle.dumps(model.get_weights()))
    table_of(model).assign([3, 1000], np.ones([2, 2]))
    for each in (model, other):
        each.set_weights(weights)
        assert_array_equal(rows_of(each), rows_from(0))
        assert table_of(each).size() == len(KEYS)


def test_weights_that_are_not_a_fitting_table_are_refused():
    model, wider = filled(), Embedding(3, name="wider")
    token, packed = model.get_layer("items").get_weights()
    strings = Embedding(2, name="strings", key_dtype="string").get_weights()[-1]
    for bad in (packed[:-1], packed[:0], packed / 2, wider.get_weights()[-1], strings):
        with pytest.raises(ValueError, match="The value for table 'items'"):
            model.get_layer("items").set_weights([token, bad])
    assert_array_equal(rows_of(model), rows_from(0))


def test_early_stopping_goes_back_to_the_best_rows():
    model, seen = make_model(keras.optimizers.SGD(0.1)), []

    def score(epoch, logs):
        seen.append(rows_of(model))
        logs["score_loss"] = [3, 1, 2, 4][epoch]

    stopping = keras.callbacks.EarlyStopping(
        "score_loss", mode="min", patience=2, restore_best_weights=True
    )
    train(
        model, 1, epochs=4, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=score), stopping]
    )
    assert not np.array_equal(seen[1], seen[3])
    assert_array_equal(rows_of(model), seen[1])


def test_backup_and_restore_resumes_an_interrupted_fit(halfway):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    first, resumed = adam_model(), adam_model()
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(InterruptedError):
        train(first, 1, epochs=2, callbacks=[keras.callbacks.BackupAndRestore("backup"), stop])
    history = train(resumed, 2, epochs=2, callbacks=[keras.callbacks.BackupAndRestore("backup")])
    assert history.epoch == [1]
    assert_array_equal(rows_of(resumed), rows_of(halfway[2]))
    assert not glob.glob("backup/**/*.rows", recursive=True)


def test_a_manager_keeps_only_the_files_of_its_checkpoints():
    model, options = filled(), tf.train.CheckpointOptions()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "run", max_to_keep=2)
    for step in range(1, 5):
        table_of(model).assign(KEYS, rows_from(step))
        manager.save(options=options if step % 2 else None)
        kept = {path.split("ckpt-")[1][0] for path in glob.glob("run/*ckpt-*")}
        assert kept == {str(max(step - 1, 1)), str(step)}
    assert_array_equal(saved_rows("run/ckpt-3"), rows_from(3))
    assert_array_equal(saved_rows("run"), rows_from(4))


@pytest.mark.parametrize(("wrap", "files"), [(lambda write: write, 1), (tf.function, 2)])
def test_an_overwritten_prefix_does_not_grow(wrap, files):
    model, options = filled(), tf.train.CheckpointOptions()
    checkpoint = tf.train.Checkpoint(model=model)
    write = wrap(lambda: checkpoint.write("run/model", options))
    for step in range(4):
        table_of(model).assign(KEYS, rows_from(step))
        write()
    assert len(os.listdir("run/model.sparse")) == files
    assert options.experimental_write_callbacks is None
    assert_array_equal(saved_rows("run/model"), rows_from(3))


KILLED = """
import os, signal, tensorflow as tf
from tests.keras.saved import *

model = filled(rows_from(1))
def kill(*arguments, **others):
    os.kill(os.getpid(), signal.SIGKILL)
from tensorflow.python.ops import gen_io_ops
gen_io_ops.merge_v2_checkpoints = kill
tf.train.Checkpoint(model=model).write("run/model")
"""


def test_a_kill_before_tensorflow_commits_leaves_the_old_checkpoint_whole():
    model = filled()
    checkpoint = tf.train.Checkpoint(model=model)
    checkpoint.write("run/model")
    root = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run([*forks.python(), "-c", KILLED], env=root).returncode != 0
    assert len(os.listdir("run/model.sparse")) == 2
    table_of(model).assign(KEYS, rows_from(2))
    checkpoint.read("run/model")
    assert_array_equal(rows_of(model), rows_from(0))
    checkpoint.write("run/model")
    assert len(os.listdir("run/model.sparse")) == 1


class Towers(keras.Model):
    """It makes its layers late, and gives both one name."""

    def build(self, shape):
        self.left, self.right = Embedding(2, name="items"), Embedding(2, name="items")

    def call(self, ids):
        return self.left(ids) - self.right(ids)


def towers():
    model = Towers()
    model(KEYS)
    model.left.table.assign(KEYS, rows_from(1))
    model.right.table.assign(KEYS, rows_from(2))
    return model


def test_a_restore_waits_for_its_layers_and_tells_namesakes_apart():
    tf.train.Checkpoint(model=towers()).write("model")
    late = Towers()
    status = tf.train.Checkpoint(model=late).read("model")
    assert_array_equal(tf.function(late)(KEYS), rows_from(1) - rows_from(2))
    status.assert_consumed()
    assert_array_equal(saved_rows("model", "items"), rows_from(1))
    assert_array_equal(saved_rows("model", "items_1"), rows_from(2))


def test_a_restore_that_fails_changes_no_table():
    model = towers()
    checkpoint = tf.train.Checkpoint(model=model)
    checkpoint.write("model")
    os.remove(*open_checkpoint("model").table("items_1").files)
    model.left.table.assign(KEYS, rows_from(3))
    with pytest.raises(tf.errors.DataLossError, match="is missing"):
        checkpoint.read("model").expect_partial()
    assert_array_equal(model.left.table.read(KEYS), rows_from(3))


@pytest.mark.parametrize("listed", ["trainable_weights", "non_trainable_weights"])
def test_a_checkpoint_of_a_list_of_weights_has_the_table(listed):
    source, target = filled(), make_model()
    tf.train.Checkpoint(weights=list(getattr(source, listed))).write("model")
    tf.train.Checkpoint(weights=list(getattr(target, listed))).read("model").assert_consumed()
    assert_array_equal(rows_of(target), rows_from(0))


def test_a_graph_mode_model_starts_from_a_keras_file():
    filled().save("model.keras")
    with tf.Graph().as_default():
        rows = sparse_lookup(
            create_table(tf.int64, 2, "items", tf.zeros_initializer(), 100), KEYS, is_train=False
        )
        hooks = [WarmStartHook(Source("model.keras"))]
        with tf.compat.v1.train.MonitoredSession(hooks=hooks) as session:
            assert_array_equal(session.run(rows), rows_from(0))


def test_an_asynchronous_checkpoint_is_refused():
    options = tf.train.CheckpointOptions(enable_async=True)
    with pytest.raises(ValueError, match="Table 'items' cannot be saved while training goes on"):
        tf.train.Checkpoint(model=filled()).write("model", options)
    assert not glob.glob("model*")


@keras_2_only
def test_a_graph_mode_saver_is_refused():
    model = filled()
    with pytest.raises(ValueError, match="would leave out the rows of table 'items'"):
        tf.compat.v1.train.Saver(model.weights).save(None, "./model")


def test_small_records_resume_with_the_same_bits_and_load_in_another_precision():
    def model_of(dtype):
        return make_model(RowwiseAdagrad(0.1, initial_accumulator_value=0.5), value_dtype=dtype)

    unbroken = model_of("bfloat16")
    train(unbroken, 1)
    unbroken.save("model.keras")
    table, halfway = open_checkpoint("model.keras").table("items"), rows_of(unbroken)
    assert (table.value_dtype, table.row_wise_slots) == ("bfloat16", table.slots)
    resumed, wider = keras.models.load_model("model.keras"), built(model_of("float32"))
    wider.set_weights(unbroken.get_weights())
    assert_array_equal(rows_of(wider), halfway)
    for model in (unbroken, resumed, wider):
        train(model, 2)
    assert_array_equal(rows_of(resumed), rows_of(unbroken))
    np.testing.assert_allclose(rows_of(wider), rows_of(unbroken), atol=0.005)

    unbroken.export("export")
    freeze("export", "frozen")
    ids = tf.constant(KEYS.reshape(-1, 2))
    for path in ("export", "frozen"):
        loaded = tf.saved_model.load(path)
        np.testing.assert_allclose(loaded.serve(ids), unbroken(ids), atol=1e-6)

"""`mx-rec checkpoint edit`, on each form that a Keras model is saved in."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from mx_rec.saver.editing import edit_checkpoint
from tests.editing.support import STAYS, files_with, snapshot
from tests.keras.saved import (
    IS_KERAS_2,
    filled,
    make_model,
    rows_from,
    rows_of,
    saved_rows,
    table_of,
    train,
)

pytestmark = pytest.mark.releases

EDIT = {"remove": {"items": [3, STAYS]}, "assign": {"items": ([5, 1000], [[5, 6], [7, 8]])}}
keras_3_only = pytest.mark.skipif(IS_KERAS_2, reason="Keras 2 has no such form")


def with_a_person(optimizer=None):
    model = filled(optimizer=optimizer)
    table_of(model).assign([STAYS], [[1, 1]])
    return model


def assert_edited(model, rows):
    rows[3], rows[5] = 0, [5, 6]
    assert_array_equal(rows_of(model), rows)
    assert table_of(model).read([1000, STAYS]).numpy().tolist() == [[7, 8], [0, 0]]
    assert not files_with(STAYS)


def test_training_goes_on_from_edited_checkpoints_as_from_an_edited_model():
    model, resumed = (with_a_person(keras.optimizers.Adagrad(0.5)) for _ in range(2))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "run", 2)
    for seed in range(2):
        train(model, seed)
        manager.save()
    edit_checkpoint("run", **EDIT, all_checkpoints=True)
    tf.train.Checkpoint(model=resumed).restore(manager.latest_checkpoint).expect_partial()
    assert_edited(resumed, rows_of(model))

    table_of(model).assign(*EDIT["assign"]["items"])
    for each in (model, resumed):
        each.fit(np.array([[5, 1000]]), np.zeros([1, 1]), verbose=0)
    assert_array_equal(*(table_of(each).read([5, 1000]) for each in (model, resumed)))


def test_all_edits_each_file_of_keras_s_in_a_directory():
    model = with_a_person()
    tf.io.gfile.makedirs("run")
    model.save("run/a.keras"), model.save("run/b.h5"), model.save_weights("run/c.weights.h5")
    before = snapshot()
    with pytest.raises(ValueError, match="would no longer load"):
        edit_checkpoint("run", resize={"items": 3}, all_checkpoints=True)
    assert snapshot() == before

    edit_checkpoint("run", **EDIT, all_checkpoints=True)
    assert snapshot().keys() == before.keys()
    loaded = [keras.models.load_model(f"run/{name}") for name in ("a.keras", "b.h5")]
    loaded.append(make_model())
    loaded[-1].load_weights("run/c.weights.h5")
    for each in loaded:
        assert_edited(each, rows_from(0))
        assert_array_equal(each(np.array([[1, 2]])), model(np.array([[1, 2]])))


def test_a_file_of_weights_is_resized():
    filled().save_weights("narrow.weights.h5")
    edit_checkpoint("narrow.weights.h5", resize={"items": 3})
    assert_array_equal(saved_rows("narrow.weights.h5"), np.pad(rows_from(0), [(0, 0), (0, 1)]))


@keras_3_only
def test_sharded_weights_and_an_unzipped_model():
    model = with_a_person()
    tf.io.gfile.makedirs("run")
    model.save_weights("run/model.weights.json", max_shard_size=1100 / 2**30)
    model.save("run/unzipped", zipped=False)
    assert len(tf.io.gfile.glob("run/model_*.weights.h5")) > 1
    done = edit_checkpoint("run", **EDIT, all_checkpoints=True)
    assert list(done.checkpoints) == ["run/model.weights.json"] and "run/unzipped" in done.notes[-1]
    edit_checkpoint("run/unzipped", **EDIT)
    sharded = make_model()
    sharded.load_weights("run/model.weights.json")
    for each in (sharded, keras.models.load_model("run/unzipped")):
        assert_edited(each, rows_from(0))

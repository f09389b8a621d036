"""Exports of Keras models, frozen so that they take changes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from mx_rec.keras import Embedding
from mx_rec.saver.freeze import freeze
from mx_rec.saver.updates import apply_changes
from mx_rec.util.initialize import init
from tests.keras.saved import make_model, train
from tests.serving.test_updates import Server, changes

IDS = np.arange(64).reshape(32, 2)


@pytest.mark.parametrize("form", [pytest.param("checkpoint", marks=pytest.mark.releases), "keras"])
def test_an_export_follows_the_models_own_saves(form):
    def save(day):
        if form == "checkpoint":
            return checkpoint.save("run/model")
        model.save(f"{day}.keras")
        return f"{day}.keras"

    init(incremental_saves=3 if form == "checkpoint" else 0)
    model = make_model(keras.optimizers.Adagrad(0.1))
    checkpoint = tf.train.Checkpoint(model=model)
    train(model, 0)
    old = save(0)
    model.export("export")
    freeze("export", "served", updatable=True, int8=True)
    loaded, in_session = tf.saved_model.load("served"), Server("served")
    before = loaded.serve(IDS)
    for day in (1, 2):
        train(model, day)
        new = save(day)
        old, directory = new, changes(new, old)
        assert apply_changes(loaded, directory) and in_session.apply(directory)
        assert not apply_changes(loaded, directory)
    with pytest.raises(ValueError, match="do not fit the model"):
        apply_changes(loaded, "changes-0")

    model.export("last")
    freeze("last", "fresh", int8=True)
    fresh = tf.saved_model.load("fresh")
    wanted = fresh.serve(IDS)
    assert (wanted != before).numpy().all()
    assert_array_equal(loaded.serve(IDS), wanted)
    assert_array_equal(*loaded.signatures["serving_default"](tf.constant(IDS)).values(), wanted)
    (name,) = in_session.graph.signature_def["serving_default"].inputs
    assert_array_equal(*in_session(**{name: IDS}).values(), wanted)


class Tower(tf.Module):
    def __init__(self):
        self.items = Embedding(2, name="items", serving_default_value="initializer")
        self.scale, self.shift = tf.Variable([1.0, 1.0], name="scale"), tf.Variable([1.0, 1.0])
        self.calls = tf.Variable(0)

    @tf.function(jit_compile=True)
    def scaled(self, rows):
        return rows * self.scale

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def serve(self, ids):
        total = tf.zeros([2])
        for key in ids:
            if key > 0:
                total += self.scaled(self.items(key[None])[0]) + tf.gather(self.shift, key % 2)
        return total

    @tf.function(input_signature=[])
    def offset(self):
        return self.shift + 0

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def counted(self, ids):
        self.calls.assign_add(1)
        return self.serve(ids)


def test_every_function_follows_and_the_result_can_be_saved_again():
    module, ids = Tower(), tf.constant([5, 0, 6, 7], tf.int64)
    checkpoint = tf.train.Checkpoint(module)
    module.items.table.assign([5, 6], [[1, 2], [3, 4]])
    tf.saved_model.save(module, "export", module.serve)
    old = checkpoint.save("run/model")
    freeze("export", "served", updatable=True)
    loaded = tf.saved_model.load("served")
    module.items.table.assign([5], [[7, 8]])
    module.scale.assign([2, 3])
    module.shift.assign([10, 20])
    assert apply_changes(loaded, changes(checkpoint.save("run/model"), old))
    wanted = module.serve(ids)
    np.testing.assert_allclose([loaded.serve(ids), loaded.counted(ids)], [wanted] * 2, 1e-6)
    assert_array_equal(loaded.offset(), [10, 20])

    tf.saved_model.save(loaded, "again")
    again = tf.saved_model.load("again")
    assert_array_equal(again.serve(ids), loaded.serve(ids))

    tf.saved_model.save(module, "writes", module.counted)
    with pytest.raises(ValueError, match="to the AssignAddVariableOp op"):
        freeze("writes", "refused", updatable=True)

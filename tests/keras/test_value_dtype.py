"""Layers whose rows are stored in 16 bits."""

import copy
import json

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import mx_rec
from mx_rec.keras import Embedding, for_tables
from tests.keras.reference import keras
from tests.support import rounding


def layer_of(dtype, **more):
    start = keras.initializers.RandomNormal(seed=3)
    return Embedding(5, name="items", embeddings_initializer=start, value_dtype=dtype, **more)


def apply(optimizer, layer, keys, gradient):
    optimizer.apply_gradients(
        [(tf.IndexedSlices(tf.constant(gradient), tf.constant(keys)), layer.token)]
    )


@pytest.mark.parametrize(
    "dtype", [pytest.param(tf.bfloat16, marks=pytest.mark.releases), "float16"]
)
def test_an_update_of_several_cachefuls_rounds_as_the_model_does(dtype):
    layer = layer_of(dtype, device_vocabulary_size=8, host_vocabulary_size=100)
    name, random, keys = tf.as_dtype(dtype).name, np.random.RandomState(0), np.arange(30)
    expected = np.concatenate([layer(part, training=True) for part in np.split(keys, 5)])
    optimizer = for_tables(keras.optimizers.SGD(1.0))
    for update in range(4):
        change = np.float32(random.normal(size=[30, 5]) / 100)
        apply(optimizer, layer, keys, change)
        chances = np.array([rounding.noise(3, key, update, 5) for key in keys])
        expected = rounding.stochastic(expected - change, name, chances)
    assert_array_equal(layer(keys), expected)
    assert json.loads(json.dumps(layer.get_config()))["value_dtype"] == name
    twin = copy.deepcopy(layer)
    assert twin.table.value_dtype == tf.as_dtype(dtype)
    for each in (layer, twin):
        apply(for_tables(keras.optimizers.SGD(1.0)), each, keys, change)
    assert_array_equal(twin.table.export()[1], layer.table.export()[1])


@pytest.mark.parametrize("kind", ["SGD", "Adagrad"])
def test_a_weight_decay_below_the_spacing_adds_up(kind):
    layer = Embedding(64, embeddings_initializer="ones", value_dtype="bfloat16")
    optimizer = for_tables(getattr(keras.optimizers, kind)(0.1, weight_decay=0.005))
    keys = np.arange(200)
    layer(keys, training=True)
    step = tf.function(lambda: apply(optimizer, layer, keys, np.zeros([200, 64], np.float32)))
    for _ in range(20):
        step()
    assert np.mean(layer(keys)) == pytest.approx(0.9995**20, abs=3e-4)


def test_an_unseen_key_reads_as_the_row_that_it_would_start_with():
    layer, keys = layer_of("float16", serving_default_value="initializer"), np.arange(9)
    unseen = layer(keys)
    assert_array_equal(
        unseen, rounding.nearest(layer_of("float32")(keys, training=True), "float16")
    )
    assert_array_equal(unseen, layer(keys, training=True))


def test_convert_stores_trained_rows_in_16_bits():
    model = keras.Sequential([keras.Input([2], dtype="int64"), keras.layers.Embedding(50, 3)])
    model.compile(keras.optimizers.Adagrad(0.1), "mse")
    ids, labels = np.arange(40).reshape(20, 2), np.ones([20, 2, 3])
    model.train_on_batch(ids, labels)
    converted = mx_rec.convert(model, min_rows=10, value_dtype=tf.float16)
    assert_array_equal(converted(ids), rounding.nearest(model(ids), "float16"))
    for each in (model, converted):
        each.train_on_batch(ids, labels)
    assert_allclose(converted(ids), model(ids), atol=2e-4)

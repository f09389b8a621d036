"""The row-wise Keras optimizers on tables and on dense weights, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from mx_rec.keras import RowwiseAdagrad, RowwiseAdam, for_tables
from tests.keras import reference
from tests.keras.reference import Reference, data, fit, keras, layer_in, model_of

pytestmark = pytest.mark.releases
IDS, LABELS = data()


def adagrad(w, g, slots, t, rate):
    slots["sum"] = slots.get("sum", 0.5) + np.mean(g * g, -1, keepdims=True)
    return w * (1 - rate * 0.3) - rate * g / (np.sqrt(slots["sum"]) + 0.25)


def adam(w, g, slots, t, rate):
    slots["m"] = 0.8 * slots.get("m", 0) + 0.2 * g
    slots["v"] = 0.9 * slots.get("v", 0) + 0.1 * np.mean(g * g, -1, keepdims=True)
    size = rate * np.sqrt(1 - 0.9**t) / (1 - 0.8**t)
    return w * (1 - rate * 0.3) - size * slots["m"] / (np.sqrt(slots["v"]) + 0.01)


KINDS = {
    adagrad: lambda rate, **more: RowwiseAdagrad(rate, 0.5, 0.25, weight_decay=0.3, **more),
    adam: lambda rate, **more: RowwiseAdam(rate, 0.8, 0.9, 0.01, weight_decay=0.3, **more),
}


@pytest.mark.parametrize(("rule", "is_alone"), [(adagrad, False), (adam, True)])
def test_fit_follows_the_formula_through_a_save_and_a_load(rule, is_alone):
    layer, schedule = layer_in("ssd"), keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.8)
    model, ours = model_of(layer), KINDS[rule](schedule)
    model.compile(for_tables(ours) if is_alone else for_tables("sgd", tables=ours), "mse")
    fit(model, IDS[:4], LABELS[:4])
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    fit(loaded, IDS[4:], LABELS[4:])
    of_tables = rule, lambda step: 0.2 * 0.8**step
    expected = Reference(layer, *(of_tables if is_alone else (reference.sgd, 0.01)), *of_tables)
    expected.fit(IDS, LABELS).check(loaded, loaded.get_layer("items").table, tolerance=1e-4)


@pytest.mark.parametrize("rule", KINDS)
def test_a_dense_weights_rows_are_the_entries_of_its_first_axis(rule):
    random, ids = np.random.RandomState(0), [4, 1, 4]
    values = [random.randn(*shape) for shape in ([], [3], [3, 2, 2], [5, 3])]
    weights = [tf.Variable(value, dtype=tf.float32) for value in values]
    optimizer = KINDS[rule](0.1)
    optimizer, slots = type(optimizer).from_config(optimizer.get_config()), [{} for _ in values]
    values = [np.reshape(value, [*np.shape(value)[:1], -1]) for value in values]
    for step in (1, 2):
        with tf.GradientTape() as tape:
            loss = sum(map(tf.nn.l2_loss, [*weights[:3], tf.gather(weights[3], ids)]))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        gradients = [*values[:3], values[3] * np.bincount(ids)[:, None]]
        values = [rule(*each, step, 0.1) for each in zip(values, gradients, slots)]
    for weight, value in zip(weights, values):
        assert_allclose(weight.numpy().ravel(), value.ravel(), atol=1e-5)


def test_bad_numbers_are_refused_and_so_is_an_optimizer_that_was_not_adapted():
    with pytest.raises(ValueError, match="epsilon must be"):
        RowwiseAdagrad(epsilon=0)
    with pytest.raises(ValueError, match="beta_2 must be"):
        RowwiseAdam(beta_2=1)
    with pytest.raises(ValueError, match="weight_decay must be"):
        RowwiseAdam(weight_decay=-0.1)
    with pytest.raises(TypeError, match="no argument 'lr'"):
        RowwiseAdagrad(lr=0.1)
    layer = layer_in()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(IDS[0], training=True))
    with pytest.raises(TypeError, match=r"for_tables\(mx_rec.keras.RowwiseAdam\(\)\)"):
        RowwiseAdam().apply_gradients([(tape.gradient(loss, layer.token), layer.token)])

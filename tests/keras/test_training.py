"""Each form of training against NumPy. As a rule the cache holds one batch, so every step swaps."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from mx_rec.keras import EmbeddingCollection, for_tables
from tests.keras import reference
from tests.keras.reference import IS_KERAS_3, Reference, data, fit, head, keras, layer_in, model_of

pytestmark = pytest.mark.releases
keras_3_only = pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 has no such option")
optimizers = keras.optimizers
IDS, LABELS = data()

FTRL = {
    "l1_regularization_strength": 0.01,
    "l2_regularization_strength": 0.02,
    "l2_shrinkage_regularization_strength": 0.03,
    "beta": 0.04,
}
RULES = {
    "SGD": ({}, reference.sgd),
    "Adagrad": (
        {"initial_accumulator_value": 0.5, "epsilon": 0.25},
        functools.partial(reference.adagrad, start=0.5, epsilon=0.25),
    ),
    "Adam": ({}, reference.adam),
    "AdamW": ({"weight_decay": 0.3}, functools.partial(reference.adam, decay=0.3)),
    "Ftrl": (FTRL, functools.partial(reference.ftrl, l1=0.01, l2=0.02, shrinkage=0.03, beta=0.04)),
}


def compiled(layer, optimizer=None, **arguments):
    model = model_of(layer)
    model.compile(for_tables(optimizer or optimizers.Adagrad(0.1)), "mse", **arguments)
    return model


def loss_of(outputs, labels):
    return tf.reduce_mean((outputs - labels) ** 2)


def train_by_hand(model, forward, optimizer=None, traced=True, steps=None):
    optimizer = for_tables(optimizer or optimizers.Adagrad(0.1))

    def step(ids, labels):
        with tf.GradientTape() as tape:
            loss = loss_of(forward(ids), labels)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    step = tf.function(step, autograph=False) if traced else step
    for ids, labels in zip(IDS[:steps], LABELS):
        step(tf.constant(ids), tf.constant(labels))


@pytest.mark.parametrize(
    ("name", "tier"),
    [("SGD", "cache"), ("Adagrad", "ddr"), ("Adam", "ssd"), ("AdamW", "ddr"), ("Ftrl", "ssd")],
)
def test_fit_follows_each_rule(name, tier):
    (arguments, rule), layer = RULES[name], layer_in(tier)
    model = compiled(layer, getattr(optimizers, name)(0.1, **arguments))
    fit(model, IDS, LABELS)
    Reference(layer, rule).fit(IDS, LABELS).check(model, tolerance=1e-4)
    stats = layer.table.stats()
    assert stats["steps"] == len(IDS)
    assert tier == "cache" or stats[f"{tier}_keys"] > 0


def test_only_training_adds_keys():
    layer, (other_ids, other_labels) = layer_in(), data(1, seed=5)
    model = compiled(layer, steps_per_execution=3)
    fit(model, IDS, LABELS)
    expected = Reference(layer).fit(IDS, LABELS)
    ids, labels = other_ids[0], other_labels[0]
    assert set(ids.ravel()) - set(expected.rows)
    wanted = expected.predict(ids)
    np.testing.assert_allclose(model.predict(ids, verbose=0), wanted, atol=1e-5)
    np.testing.assert_allclose(model(ids), wanted, atol=1e-5)
    loss = model.evaluate(ids, labels, verbose=0)
    assert loss == pytest.approx(np.mean((wanted - labels) ** 2), rel=1e-5)
    expected.check(model)


@pytest.mark.parametrize("traced", [False, True])
def test_a_tape_trains_a_layer_that_is_not_told_so(traced):
    layer = layer_in("ssd")
    model = model_of(layer)
    train_by_hand(model, model, traced=traced)
    Reference(layer).fit(IDS, LABELS).check(model)


def test_with_training_false_a_tape_trains_only_the_keys_that_have_rows():
    layer = layer_in()
    layer.table.assign([1], np.ones([1, 4]))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant([1, 2, 1]), training=False))
    gradient = tape.gradient(loss, layer.trainable_weights)[0]
    assert (gradient.indices.numpy().tolist(), gradient.values.numpy().tolist()) == ([1], [[2] * 4])
    assert layer.table.size() == 1


def test_a_subclassed_model_may_make_its_layer_late():
    class Late(keras.Model):
        def build(self, shape):
            self.items, self.top = layer_in(), head()

        def call(self, ids):
            return self.top(self.items(ids))

    model = Late()
    model.compile(for_tables(optimizers.Adagrad(0.1)), "mse")
    fit(model, IDS, LABELS)
    Reference(model.items).fit(IDS, LABELS).check(model)


def test_a_function_inside_a_tape():
    layer = layer_in()
    model = model_of(layer)
    train_by_hand(model, tf.function(lambda ids: model(ids, training=True)), traced=False)
    Reference(layer).fit(IDS, LABELS).check(model)


def test_a_branch_that_is_not_taken_moves_no_row():
    layer, top = layer_in(), head()
    model = keras.Sequential([keras.Input([3], dtype="int64"), layer, top])
    layer.table.assign([0], np.ones([1, 4]))
    skipped = tf.constant(IDS[3])

    def forward(ids):
        is_skipped = tf.reduce_all(ids == skipped)
        return top(tf.cond(is_skipped, lambda: tf.zeros([8, 3, 4]), lambda: layer(ids + 1)))

    train_by_hand(model, forward, optimizers.AdamW(0.1, weight_decay=0.3))
    expected = Reference(layer, RULES["AdamW"][1])
    expected.rows[0] = np.ones(4)
    ids = IDS + 1
    ids[3] = -1
    expected.fit(ids, LABELS).check(model, tolerance=1e-4)


@pytest.mark.parametrize("traced", [False, True])
def test_a_shared_layer_is_updated_once_with_more_keys_than_its_cache_holds(traced):
    layer, top = layer_in("ssd", device_vocabulary_size=8), head()
    ids = keras.Input([3], dtype="int64")
    model = keras.Model(ids, top(keras.layers.Concatenate()([layer(ids[:, i]) for i in range(3)])))
    train_by_hand(model, lambda x: model(x, training=True), optimizers.Adam(0.1), traced)
    Reference(layer, reference.adam).fit(IDS, LABELS).check(model, tolerance=1e-4)
    assert layer.table.stats()["steps"] == 3 * len(IDS)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_collection_shares_its_ops():
    layer, other, top = layer_in(), layer_in("cache", "unused_in_loss"), head()
    features = EmbeddingCollection({"a": layer, "other": other, "b": layer})
    ids = keras.Input([3], dtype="int64")
    rows = features({"a": ids[:, :1], "b": ids[:, 1:], "other": ids})
    model = keras.Model(ids, top(keras.layers.Concatenate(1)([rows["a"], rows["b"]])))
    model.compile(for_tables(optimizers.Adagrad(0.1)), "mse")
    fit(model, IDS, LABELS)
    expected = Reference(layer).fit(IDS, LABELS)
    expected.check(model)
    assert other.table.size() == len(expected.rows)
    graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(IDS[0]).graph
    types = [op.type for op in graph.get_operations()]
    assert types.count("MxRecLookUp") == types.count("MxRecPrepare") == 1


def test_the_keys_of_one_lookup_are_deduplicated_once():
    model = compiled(layer_in())
    graph = tf.function(model.train_step).get_concrete_function((IDS[0], LABELS[0])).graph
    types = [op.type for op in graph.get_operations()]
    assert types.count("MxRecPrepare") == types.count("MxRecSumGradients") == 1


def test_a_gradient_may_be_taken_twice_and_applied_late():
    layer = layer_in(access_threshold=1)
    model, optimizer = model_of(layer), for_tables(optimizers.Adagrad(0.1))
    expected, weights, gradients = Reference(layer), model.trainable_weights, []
    for ids, labels in zip(IDS[:3], LABELS):
        with tf.GradientTape(persistent=True) as tape:
            loss = loss_of(model(ids, training=True), labels)
        tape.gradient(loss, weights)
        gradients.append((tape.gradient(loss, weights), expected.gradients(ids, labels)))
    before = layer.table.stats()
    for own, wanted in gradients:
        optimizer.apply_gradients(zip(own, weights))
        expected.apply(wanted)
    expected.check(model)
    for name in ("steps", "cache_hits", "ddr_hits", "admitted", "counted_keys"):
        assert layer.table.stats()[name] == before[name]


def test_a_frozen_layer_adds_and_changes_nothing():
    layer = layer_in(trainable=False)
    layer.table.assign([1, 2], np.ones([2, 4]))
    model = compiled(layer)
    fit(model, IDS, LABELS)
    assert layer.table.size() == 2
    assert (layer.table.read([1, 2]).numpy() == 1).all()
    assert not np.allclose(model.trainable_weights[0].numpy(), reference.KERNEL)


def _shrunk(most, *parts):
    norm = np.sqrt(sum(np.sum(part**2) for part in parts))
    return [part * min(1, most / norm) for part in parts]


CLIPS = {
    "clipnorm": lambda kernel, rows: _shrunk(0.3, kernel) + _shrunk(0.3, rows),
    "global_clipnorm": lambda kernel, rows: _shrunk(0.3, kernel, rows),
    "clipvalue": lambda kernel, rows: (kernel.clip(-0.3, 0.3), rows.clip(-0.3, 0.3)),
}


@pytest.mark.parametrize("option", CLIPS)
def test_clipping_and_a_schedule(option):
    layer, schedule = layer_in(), optimizers.schedules.ExponentialDecay(0.2, 1, 0.8)
    model = model_of(layer)
    train_by_hand(model, model, optimizers.SGD(schedule, **{option: 0.3}), traced=False, steps=4)
    expected = Reference(layer, reference.sgd, lambda step: 0.2 * 0.8**step, clip=CLIPS[option])
    expected.fit(IDS[:4], LABELS).check(model)


def test_the_tables_may_follow_another_rule():
    layer, schedule = layer_in(), optimizers.schedules.ExponentialDecay(0.2, 1, 0.8)
    optimizer = optimizers.SGD(0.05, momentum=0.5, global_clipnorm=0.3)
    model = compiled(layer, for_tables(optimizer, tables=optimizers.Adam(schedule)))
    fit(model, IDS, LABELS)

    def momentum(w, g, slots, t, rate):
        slots["m"] = 0.5 * slots.get("m", 0) - rate * g
        return w + slots["m"]

    expected = Reference(
        layer, momentum, 0.05, reference.adam, lambda t: 0.2 * 0.8**t, CLIPS["global_clipnorm"]
    )
    expected.fit(IDS, LABELS).check(model, tolerance=1e-4)


def test_loss_scaling_skips_a_step_that_overflows():
    layer, labels = layer_in(), LABELS.copy()
    labels[2, 0] = np.inf
    model = compiled(layer, keras.mixed_precision.LossScaleOptimizer(optimizers.Adagrad(0.1)))
    fit(model, IDS[:4], labels[:4])
    model.save("model.keras")
    model = keras.models.load_model("model.keras")
    fit(model, IDS[4:], labels[4:])
    expected = Reference(layer).fit(IDS[:2], labels)
    expected.gradients(IDS[2], LABELS[2])
    expected.fit(IDS[3:], labels[3:]).check(model, model.get_layer("items").table)


def test_compile_adds_loss_scaling_under_mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        layer = layer_in()
        model = compiled(layer)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert isinstance(model.optimizer, keras.mixed_precision.LossScaleOptimizer)
    assert layer(IDS[0]).dtype == tf.float16
    fit(model, IDS[:3], LABELS[:3])
    Reference(layer).fit(IDS[:3], LABELS).check(model, tolerance=2e-3)


@keras_3_only
def test_accumulation_resumes_from_the_middle_of_a_round():
    def optimizer():
        return optimizers.Adam(
            0.1, gradient_accumulation_steps=4, loss_scale_factor=8.0, global_clipnorm=0.3
        )

    layer = layer_in("ssd")
    model = compiled(layer, optimizer())
    fit(model, IDS[:6], LABELS[:6])
    model.save("model.keras")
    prefix = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save("checkpoint")
    loaded, restored = keras.models.load_model("model.keras"), compiled(layer_in(), optimizer())
    tf.train.Checkpoint(model=restored, optimizer=restored.optimizer).restore(prefix)
    expected = Reference(layer, reference.adam, clip=CLIPS["global_clipnorm"]).fit(IDS, LABELS, 4)
    for each in (model, loaded, restored):
        fit(each, IDS[6:], LABELS[6:])
        expected.check(each, each.get_layer("items").table, tolerance=1e-4)


def test_the_dense_part_may_be_compiled_by_xla():
    layer, top = layer_in(), head()
    model = keras.Sequential([keras.Input([3], dtype="int64"), layer, top])
    dense = tf.function(top, jit_compile=True, autograph=False)
    train_by_hand(model, lambda ids: dense(layer(ids, training=True)))
    Reference(layer).fit(IDS, LABELS).check(model)


def test_a_new_optimizer_starts_its_slots_afresh():
    layer = layer_in("ssd", access_threshold=1)
    model, expected = model_of(layer), Reference(layer)
    for kind, rule in [("Adagrad", reference.adagrad)] * 2 + [("Adam", reference.adam)]:
        train_by_hand(model, model, getattr(optimizers, kind)(0.1), traced=False, steps=4)
        expected.rule = expected.table_rule = rule
        expected.restart()
        expected.fit(IDS[:4], LABELS).check(model, tolerance=1e-4)
    assert layer.table.stats()["counted_keys"] == layer.table.size()


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("path", ["model.keras", "model.h5"][: 1 if IS_KERAS_3 else 2])
def test_the_optimizer_and_its_slots_survive_load_model(path):
    arguments, rule = RULES["Adagrad"]
    layer, tables = layer_in(), optimizers.Adagrad(0.2, **arguments)
    model = compiled(layer, for_tables(optimizers.Adam(0.1), tables))
    fit(model, IDS[:4], LABELS[:4])
    model.save(path)
    loaded = keras.models.load_model(path)
    assert isinstance(loaded.optimizer, optimizers.Adam)
    fit(loaded, IDS[4:], LABELS[4:])
    expected = Reference(layer, reference.adam, 0.1, rule, 0.2).fit(IDS, LABELS)
    expected.check(loaded, loaded.get_layer("items").table, tolerance=1e-4)

"""A converted model against the unconverted one. No id repeats in a batch, for Keras 3's sake."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import mx_rec
from mx_rec.keras import Embedding, RowwiseAdagrad, RowwiseAdam, for_tables
from tests.keras.reference import IS_KERAS_3, keras

pytestmark = pytest.mark.releases
layers, optimizers = keras.layers, keras.optimizers
ROWS, DIM = 60, 4
RANDOM = np.random.default_rng(0)
BATCHES = [
    (RANDOM.permutation(40)[:12].reshape(4, 3), RANDOM.normal(size=[4, 1]).astype("float32"))
    for _ in range(4)
]
EVERY_ID = np.arange(ROWS).reshape(-1, 3)


def convert(model, **options):
    return mx_rec.convert(model, min_rows=ROWS, **options)


def embedding(rows=ROWS, name="items", **arguments):
    return layers.Embedding(rows, DIM, name=name, **arguments)


def ids_input():
    return keras.Input([3], dtype="int64")


def sequential(layer=None):
    pooled = [layer or embedding(mask_zero=True), layers.GlobalAveragePooling1D()]
    return keras.Sequential([ids_input(), *pooled, layers.Dense(1)])


def functional():
    ids, items = ids_input(), embedding(activity_regularizer=keras.regularizers.L2(0.1))
    both = layers.Multiply()([items(ids[:, 0]), items(ids[:, 1])])
    small = embedding(ROWS - 1, "small")(ids[:, 2] % (ROWS - 1))
    return keras.Model(ids, layers.Dense(1)(layers.BatchNormalization()(both + small)))


def nested():
    ids = ids_input()
    return keras.Model(ids, layers.Dense(1)(sequential()(ids)))


class Subclassed(keras.Model):
    """It has no `get_config` that could make it again."""

    def __init__(self, items):
        super().__init__()
        self.parts = {"towers": [items]}
        self.head = layers.Dense(1)
        self.pool = lambda ids: tf.reduce_sum(self.parts["towers"][0](ids, training=False), 1)

    def call(self, ids):
        return self.head(self.pool(ids))


def subclassed(layer=None):
    model = Subclassed(layer or embedding())
    model(EVERY_ID)
    return model


def compiled(model, optimizer=None, **arguments):
    model.compile(optimizer or optimizers.Adagrad(0.1), "mse", **arguments)
    return model


def losses(model, batches=BATCHES):
    def step(ids, labels):
        model.reset_metrics()
        return model.train_on_batch(ids, labels)

    return [step(*batch) for batch in batches]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6)


def only(model):
    (variable,) = model.conversion_report.variables
    return variable


def table_of(model):
    (layer,) = [each for each in model._flatten_layers() if isinstance(each, Embedding)]
    return layer.table


@pytest.mark.parametrize("make", [sequential, functional, nested, subclassed])
def test_goes_on_as_the_original_would(make):
    original = compiled(make(), metrics=["mae"])
    losses(original, BATCHES[:2])
    before = original(EVERY_ID)
    model = convert(original, device_vocabulary_size=12)
    assert type(model) is type(original) and only(model).table == "items"
    assert not any(
        tuple(v.shape) == (ROWS, DIM) for v in [*model.weights, *model.optimizer.variables]
    )
    close(model(EVERY_ID), before)
    trained = losses(model)
    np.testing.assert_array_equal(original(EVERY_ID), before)
    close(trained, losses(original))
    close(model(EVERY_ID), original(EVERY_ID))


def test_keeps_nothing_of_the_original():
    original = compiled(functional())
    losses(original, BATCHES[:1])
    model, gone = convert(original), [weakref.ref(layer) for layer in original.layers[1:]]
    held = set(map(id, (each() for each in gone)))
    seen, waiting = set(), [model]
    for each in waiting:
        for other in gc.get_referents(each):
            is_global = isinstance(other, (type, type(gc))) or (
                type(other) is dict and "__builtins__" in other
            )
            if id(other) not in seen and not is_global:
                seen.add(id(other))
                waiting.append(other)
    assert not held & seen


def test_an_uncompiled_model_says_how_to_train_it():
    original = sequential()
    model = convert(original)
    assert "for_tables" in str(model.conversion_report)
    compiled(model, for_tables(optimizers.SGD(0.1)))
    close(losses(model), losses(compiled(original, optimizers.SGD(0.1))))


class Traced(Subclassed):
    @tf.function
    def call(self, ids):
        return self.head(self.pool(ids))


def test_a_call_that_was_traced_for_inference_still_trains():
    original = Traced(embedding())
    original(EVERY_ID)
    model = convert(compiled(original))
    model(BATCHES[0][0])
    close(losses(model), losses(original))


def test_a_frozen_layer_needs_no_rule():
    original = compiled(sequential(embedding(trainable=False)), optimizers.RMSprop())
    model = convert(original)
    assert only(model).table
    close(losses(model), losses(original))


def test_takes_ids_as_keras_does():
    original = keras.Sequential([embedding()])
    original(EVERY_ID)
    old, new = original.layers[0], convert(original).layers[0]
    sparse = tf.sparse.from_dense([[0, 5], [7, 0]])
    for ids in (tf.constant([1.9, 7.0]), sparse, tf.constant([-1]) if IS_KERAS_3 else EVERY_ID):
        close(new(ids), old(ids))
    close(new(tf.ragged.constant([[1, 2], []])).values, old(tf.constant([1, 2])))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 60\)"):
        new(tf.constant([ROWS]))


@pytest.mark.parametrize("kind", [optimizers.Adam, RowwiseAdam])
def test_lazy_adam_takes_over_the_moments(kind):
    original = compiled(sequential(), kind(0.05))
    same_rows = [(BATCHES[0][0], labels) for _, labels in BATCHES]  # Lazy or not, it is the same.
    losses(original, same_rows)
    assert "lazy_adam=True" in only(convert(original)).stays_because
    model = convert(original, lazy_adam=True)
    assert "only the rows of each batch" in str(model.conversion_report)
    close(losses(model, same_rows), losses(original, same_rows))


def test_a_matrix_that_is_excluded_from_decay_stays_so():
    original, optimizer = sequential(), optimizers.SGD(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([original.get_layer("items").embeddings])
    model = convert(compiled(original, optimizer, jit_compile=True))
    assert "XLA" in str(model.conversion_report)
    original.jit_compile = False
    close(losses(model), losses(original))


def test_loss_scaling_goes_on():
    scaler = keras.mixed_precision.LossScaleOptimizer(optimizers.Adagrad(0.1))
    original = compiled(sequential(), scaler)
    losses(original, BATCHES[:1])
    model = convert(original)
    assert only(model).table
    close(losses(model), losses(original))


class Scaled(layers.Embedding):
    def call(self, ids):
        return 2 * super().call(ids)


class Softmax(Subclassed):
    def call(self, ids):
        return tf.matmul(self.pool(ids), self.parts["towers"][0].embeddings, transpose_b=True)


class Holder(layers.Layer):
    def __init__(self, matrix):
        super().__init__(name="holder")
        self.matrix = matrix

    def call(self, x):
        return x + tf.reduce_sum(self.matrix)


def tied():
    model = sequential()
    return keras.Sequential([ids_input(), model, Holder(model.get_layer("items").embeddings)])


def read_by_a_lambda():
    ids, items = ids_input(), embedding(trainable=False)
    return keras.Model(ids, Closure(items)(items(ids)))


class Closure(layers.Layer):
    def __init__(self, items):
        super().__init__()
        self.read = lambda: items.embeddings[0]

    def call(self, x):
        return x + self.read()


STAYS = {
    "regularizer": lambda: sequential(embedding(embeddings_regularizer="l2")),
    "constraint": lambda: sequential(embedding(embeddings_constraint="unit_norm")),
    "its own call": lambda: sequential(Scaled(ROWS, DIM)),
    "float64": lambda: sequential(embedding(dtype="float64")),
    "Softmax.call reads": lambda: Softmax(embedding()),
    "<lambda> reads": read_by_a_lambda,
    "with 'holder'": tied,
    "RMSprop": lambda: compiled(sequential(), "rmsprop"),
    "momentum": lambda: compiled(sequential(), optimizers.SGD(momentum=0.9)),
    "Ftrl": lambda: compiled(sequential(), "ftrl"),
    "weight_decay": lambda: compiled(sequential(), optimizers.SGD(weight_decay=0.1)),
    "clipnorm": lambda: compiled(sequential(), optimizers.SGD(clipnorm=1.0)),
    "row by row": lambda: Subclassed(embedding(embeddings_initializer="orthogonal")),
    "excluded": lambda: sequential(embedding(name="kept")),
}


@pytest.mark.parametrize("reason", STAYS)
def test_what_cannot_be_exact_stays(reason):
    original = STAYS[reason]()
    was_built = original.built
    model = convert(original, exclude=["kept"])
    assert reason in only(model).stays_because
    if was_built:
        expected = original(EVERY_ID)
        original.set_weights([0 * each for each in original.get_weights()])
        np.testing.assert_array_equal(model(EVERY_ID), expected)


class TwoTowers(keras.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = embedding(name="users"), embedding()

    def build(self, shape):
        self.items.build(None)
        self.candidates = self.items.embeddings


def test_only_the_matrix_that_is_read_stays():
    report = convert(TwoTowers()).conversion_report
    assert {each.name: each.table for each in report.variables} == {"users": "users", "items": None}


def test_a_regularizer_of_zero_is_none():
    layer = embedding(embeddings_regularizer=keras.regularizers.L2(0))
    original = compiled(sequential(layer))
    model = convert(original)
    assert only(model).table
    close(losses(model), losses(original))


def test_an_unbuilt_matrix_is_never_allocated():
    rows = 10**10
    original = Subclassed(embedding(rows, embeddings_initializer="glorot_uniform"))
    model = convert(original, host_vocabulary_size=1000, ssd_vocabulary_size=0)
    layer, ids = model.parts["towers"][0], rows - 1 - EVERY_ID
    unseen = layer(ids).numpy()
    assert 0.9 < np.abs(unseen).max() / np.sqrt(6 / (rows + DIM)) <= 1
    compiled(model, for_tables(optimizers.SGD(0.0))).train_on_batch(ids, np.zeros([len(ids), 1]))
    assert layer.table.size() == ROWS and not original.parts["towers"][0].built
    np.testing.assert_array_equal(layer.table.read(ids), unseen)


def test_pretrained_rows_come_along_before_it_is_built():
    matrix = RANDOM.normal(size=[ROWS, DIM]).astype("float32")
    for given in (
        {"weights": [matrix]},
        {"embeddings_initializer": keras.initializers.Constant(matrix)},
    ):
        model = convert(Subclassed(embedding(**given)))
        np.testing.assert_array_equal(table_of(model).read(np.arange(ROWS)), matrix)


def test_takes_its_rows_from_an_old_weights_file():
    original = subclassed()
    original.save_weights("old.weights.h5")
    model = convert(Subclassed(embedding()))
    model(EVERY_ID)
    model.load_weights("old.weights.h5")
    close(model(EVERY_ID), original(EVERY_ID))


def test_an_accumulator_of_zero_in_an_old_checkpoint_gets_epsilon():
    def make():
        model = compiled(nested(), optimizers.Adagrad(0.1, initial_accumulator_value=0.0))
        model.optimizer.build(model.trainable_variables)
        return model

    original, model = make(), convert(make())
    losses(original, BATCHES[:1])
    tf.train.Checkpoint(model).restore(tf.train.Checkpoint(original).save("old")).expect_partial()
    items, unused = model.layers[1].get_layer("items"), tf.constant([ROWS - 1])
    with tf.GradientTape() as tape:
        loss = 0 * items(unused)
    model.optimizer.apply_gradients([(tape.gradient(loss, items.token), items.token)])
    close(items(unused), original.layers[1].get_layer("items")(unused))


@pytest.mark.parametrize("kind", [optimizers.Adagrad, RowwiseAdagrad])
def test_takes_rows_and_slots_from_an_old_checkpoint(kind):
    original = compiled(subclassed(), kind(0.1))
    losses(original, BATCHES[:2])
    path = tf.train.Checkpoint(model=original).save("old")
    model = convert(compiled(Subclassed(embedding()), kind(0.1)))
    if IS_KERAS_3:  # It restores only the variables that exist.
        model(EVERY_ID)
        model.optimizer.build(model.trainable_variables)
    tf.train.Checkpoint(model=model).restore(path).expect_partial()
    close(losses(model), losses(original))


def test_an_old_checkpoint_that_cannot_be_taken_is_refused():
    path = tf.train.Checkpoint(model=sequential()).save("old")
    other = convert(sequential(embedding(ROWS + 1)))
    with pytest.raises(ValueError, match=r"stands for a matrix \[61, 4\]"):
        tf.train.Checkpoint(model=other).restore(path).expect_partial()
    path = tf.train.Checkpoint(model=subclassed()).save("old")
    waiting = Subclassed(embedding())
    tf.train.Checkpoint(model=waiting).restore(path).expect_partial()
    with pytest.raises(ValueError, match="Convert it first"):
        convert(waiting)


@pytest.mark.skipif(IS_KERAS_3, reason="Keras 3 loads no SavedModel")
def test_a_saved_model_converts_once_saved_and_once_loaded():
    original = sequential()
    original.save("saved")
    for model in map(convert, (original, keras.models.load_model("saved"))):
        assert only(model).table
        close(model(EVERY_ID), original(EVERY_ID))


def test_is_saved_and_loaded_whole():
    model = convert(compiled(nested()))
    losses(model, BATCHES[:1])
    model.save("new.keras")
    loaded, restored = keras.models.load_model("new.keras"), convert(nested())
    path = tf.train.Checkpoint(model=model).save("new")
    tf.train.Checkpoint(model=restored).restore(path).expect_partial()
    close(restored(EVERY_ID), model(EVERY_ID))
    close(losses(loaded), losses(model))


def hashed(gives_ids=False):
    words = keras.Input([1], dtype="string")
    ids = layers.Hashing(ROWS, mask_value="")(words)
    rows = layers.GlobalAveragePooling1D()(embedding(mask_zero=True)(ids))
    return keras.Model(words, [rows, ids] if gives_ids else rows)


def test_collision_free_gives_each_value_a_row():
    words, original = tf.constant([[str(n)] for n in range(200)]), compiled(hashed())
    model = convert(original, collision_free=True)
    model.train_on_batch(words, np.ones([200, DIM]))
    assert table_of(model).size() == 200 and len(np.unique(model(words), axis=0)) == 200
    assert len(np.unique(original(words), axis=0)) < ROWS

    original = hashed(gives_ids=True)
    model = convert(original, collision_free=True)
    assert "keeps any hash buckets" in str(model.conversion_report)
    close(model(words)[0], original(words)[0])


class Retrieval(keras.Model):
    def __init__(self, after=lambda dataset: dataset.prefetch(1)):
        super().__init__()
        self.tower = keras.Sequential([embedding()])
        self.candidates = after(tf.data.Dataset.range(ROWS).batch(ROWS).map(self.tower))


def test_a_dataset_that_maps_a_tower_maps_its_copy():
    original = Retrieval()
    model = convert(original)
    table_of(model).assign([3], np.ones([1, DIM]))
    (expected,) = original.candidates.as_numpy_iterator()
    (rows,) = model.candidates.as_numpy_iterator()
    close(rows, np.where(np.arange(ROWS)[:, None] == 3, 1, expected))
    with pytest.raises(ValueError, match="CacheDataset that reads its weights"):
        convert(Retrieval(lambda dataset: dataset.cache()))


def test_refusals():
    items = embedding()

    class Outside(Subclassed):
        def call(self, ids):
            return items(ids)

    with pytest.raises(ValueError, match="uses 'items' from outside its class"):
        convert(Outside(items))
    with pytest.raises(ValueError, match="has tables already"):
        convert(convert(sequential()))
    with pytest.raises(TypeError, match="for an Estimator"):
        convert(sequential(), model_dir="here")


def test_exclude_takes_a_variables_name_and_warns_of_one_that_is_not_there(caplog):
    assert only(convert(sequential(), exclude="items/embeddings")).stays_because == "is excluded"
    assert "exclude has" not in caplog.text
    assert only(convert(sequential(), exclude="itmes")).table
    assert "exclude has 'itmes'" in caplog.text


def test_a_penalty_over_all_weights_gets_a_warning(caplog):
    class Penalized(Subclassed):
        def call(self, ids):
            self.add_loss(tf.add_n([tf.nn.l2_loss(each) for each in self.trainable_weights]))
            return super().call(ids)

    convert(Subclassed(embedding()))
    assert "WARNING" not in caplog.text
    convert(Penalized(embedding()))
    assert "WARNING" in caplog.text and "Penalized.call seems to penalize" in caplog.text


def test_a_layers_weights_are_still_its_matrix():
    original = sequential(embedding(dtype="mixed_float16"))
    layer, (matrix,) = convert(original).get_layer("items"), original.layers[0].get_weights()
    close(layer.get_weights(), [matrix])
    layer.set_weights([matrix[::-1]])
    close(layer.get_weights(), [matrix[::-1]])
    unbuilt = convert(Subclassed(embedding(embeddings_initializer="ones"))).parts["towers"][0]
    close(unbuilt.get_weights(), np.ones([1, ROWS, DIM]))
    huge = convert(Subclassed(embedding(2**45)), host_vocabulary_size=9, ssd_vocabulary_size=0)
    with pytest.raises(ValueError, match="would not fit in RAM"):
        huge.parts["towers"][0].get_weights()

"""The layer's inputs and options, and what it and `for_tables` refuse."""

import copy
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from mx_rec.keras import Embedding, EmbeddingCollection, for_tables
from mx_rec.native import engine
from mx_rec.util.initialize import init
from tests.keras.reference import IS_KERAS_3, data, fit, initial_rows, keras, layer_in, model_of

pytestmark = pytest.mark.releases
optimizers = keras.optimizers
ROWS = np.arange(20.0).reshape(5, 4)


def filled(**arguments):
    """Keys 0 to 4 have `ROWS`."""
    layer = layer_in(**arguments)
    layer.table.assign(range(5), ROWS)
    return layer


def step(layer, optimizer, *args, **kwargs):
    """Every row that is used has a gradient of ones."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(*args, **kwargs, training=True))
    optimizer.apply_gradients([(tape.gradient(loss, layer.token), layer.token)])


def sgd():
    return for_tables(optimizers.SGD(1.0))


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("form", ["dense", "sparse", "ragged"])
def test_pooling_and_its_gradients(form, combiner):
    layer = filled(combiner=combiner, mask_zero=True)
    ids, weights = np.array([[1, 2, 1], [0, 0, 0], [3, 0, 0]]), np.arange(1.0, 10).reshape(3, 3)
    matrix, flat = tf.constant(ROWS, tf.float32), tf.constant(weights, tf.float32)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([matrix, flat])
        used = flat * (ids != 0)
        totals = {"sum": used * 0 + 1 / 3, "mean": used, "sqrtn": used**2}[combiner]
        totals = tf.maximum(tf.reduce_sum(totals, 1, keepdims=True), 1e-6)
        wanted = tf.reduce_sum(tf.gather(matrix, ids) * used[..., None], 1)
        wanted /= tf.sqrt(totals) if combiner == "sqrtn" else totals
        given = tf.constant(ids), flat
        if form != "dense":
            given = [tf.RaggedTensor.from_tensor(each, lengths=[3, 0, 2]) for each in given]
        if form == "sparse":
            given = [each.to_sparse() for each in given]
        rows = layer(given[0], weights=given[1], training=True)
        loss, wanted_loss = tf.reduce_sum(rows**2), tf.reduce_sum(wanted**2)
    np.testing.assert_allclose(rows, wanted, rtol=1e-5)
    slices, of_weights = tape.gradient(loss, [layer.token, flat])
    of_matrix, wanted_of_weights = map(
        tf.convert_to_tensor, tape.gradient(wanted_loss, [matrix, flat])
    )
    assert sorted(slices.indices.numpy()) == [1, 2, 3]
    np.testing.assert_allclose(slices.values, of_matrix.numpy()[slices.indices], rtol=1e-4)
    np.testing.assert_allclose(tf.convert_to_tensor(of_weights), wanted_of_weights, 1e-4, 1e-3)


def test_sparse_and_ragged_ids_keep_their_form_unpooled():
    layer, ids = filled(), tf.ragged.constant([[[1, 2], []], [[4]]])
    assert layer(ids).to_list() == [[ROWS[1:3].tolist(), []], [ROWS[4:].tolist()]]
    wanted = [[ROWS[1], ROWS[2]], [ROWS[0] * 0] * 2, [ROWS[4], ROWS[0] * 0]]
    np.testing.assert_array_equal(layer(ids.values.to_sparse()), wanted)
    pooled = filled(combiner="sum")(ids).to_list()
    assert pooled == [[(ROWS[1] + ROWS[2]).tolist(), [0] * 4], [ROWS[4].tolist()]]


@pytest.mark.parametrize("form", ["sparse", "ragged"])
def test_fit_takes_bags_of_strings(form):
    layer = Embedding(1, key_dtype="string", combiner="sum", embeddings_initializer="ones")
    ids = keras.Input([None], dtype="string", **{form: True})
    model = keras.Model(ids, layer(ids))
    model.compile(for_tables(optimizers.SGD(0.125)), "mse")
    bags = tf.ragged.constant([["a", "b", ""], ["a"]])
    batch = bags.to_sparse() if form == "sparse" else bags, tf.zeros([2, 1])
    model.fit(tf.data.Dataset.from_tensors(batch), shuffle=False, verbose=0)
    assert layer.table.read(["a", "b", "c", ""]).numpy().ravel().tolist() == [0.625, 0.75, 0, 0]


@pytest.mark.parametrize(("dtype", "ids"), [("int64", [[3, 0]]), ("string", [["a", ""]])])
def test_mask_zero_reaches_later_layers(dtype, ids):
    layer = Embedding(1, key_dtype=dtype, mask_zero=True, serving_default_value=5)
    layer.table.assign(ids[0][:1], [[1]])
    inputs = keras.Input([2], dtype=dtype)
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(layer(inputs)))
    model.save("model.keras")
    for each in (model, keras.models.load_model("model.keras")):
        assert each(tf.constant(ids, dtype)).numpy().tolist() == [[1]]


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_a_collection_masks_and_is_saved_with_a_layer_that_it_shares():
    masked, pooled = filled(mask_zero=True), filled(name="user-tags", combiner="sum")
    ids, weights = keras.Input([2], dtype="int64"), keras.Input([2])
    features = EmbeddingCollection({"masked": masked, "pooled": pooled})
    rows = features({"masked": ids, "pooled": ids}, weights={"pooled": weights})
    mean = keras.layers.GlobalAveragePooling1D()(rows["masked"])
    model = keras.Model([ids, weights], [mean, rows["pooled"], pooled(ids)])
    paths = ["model.keras", "model.h5"][: 1 if IS_KERAS_3 else 2]
    for path in paths:
        model.save(path)
    wanted = [[ROWS[3]], [2 * ROWS[3] + 5 * ROWS[0]], [ROWS[3] + ROWS[0]]]
    for each in (model, *map(keras.models.load_model, paths)):
        np.testing.assert_array_equal(each([np.array([[3, 0]]), np.array([[2.0, 5]])]), wanted)
        assert len(each.trainable_weights) == 2


def test_what_a_key_with_no_row_gives():
    ids = tf.constant([1, 9])
    assert filled(serving_default_value=[1, 2, 3, 4])(ids).numpy()[1].tolist() == [1, 2, 3, 4]
    layer = filled(serving_default_value="initializer")
    np.testing.assert_array_equal(layer(ids), [ROWS[1], initial_rows(layer.table, [9])[0]])
    assert layer.table.size() == 5


def test_admission_counts_lookups_and_not_updates():
    layer, optimizer = Embedding(1, embeddings_initializer="zeros", access_threshold=3), sgd()
    sizes = []
    for ids in ([1, 1, 2], [2], [1, 2, 3]):
        step(layer, optimizer, tf.constant(ids))
        sizes.append(layer.table.size())
    assert sizes == [0, 0, 2]
    assert layer.table.read([1, 2, 3]).numpy().ravel().tolist() == [-1, -1, 0]


def test_an_update_brings_back_no_evicted_key_and_moves_no_padding_key():
    layer = Embedding(1, embeddings_initializer="ones", eviction_threshold=10, padding_keys=3)
    with tf.GradientTape() as tape:
        early = layer(tf.constant([1, 2, 3]), timestamps=tf.constant([100]), training=True)
    layer(tf.constant([2, 3]), timestamps=tf.constant([115]), training=True)
    assert layer.table.evict() == 1
    gradient = tape.gradient(early, layer.token)
    assert gradient.indices.numpy().tolist() == [1, 2]
    by_hand = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([3]))
    for each in (gradient, by_hand):
        sgd().apply_gradients([(each, layer.token)])
    assert layer.table.size() == 2
    assert layer.table.read([1, 2, 3]).numpy().ravel().tolist() == [0, 0, 1]


def test_assign_reaches_every_tier():
    layer, keys = layer_in("ssd"), np.arange(200) * 10**12
    rows = np.random.RandomState(0).rand(200, 4).astype(np.float32)
    layer.table.assign(keys[:150], rows[:150] + 1)
    step(layer, for_tables(optimizers.Adam()), keys[:20])
    layer.table.assign(keys, rows)
    assert layer.table.stats()["ssd_keys"] > 0
    np.testing.assert_array_equal(layer.table.read(keys), rows)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'items'.*each key once"):
        layer.table.assign([1, 1], rows[:2])
    with pytest.raises(ValueError, match="'items' has dim 4"):
        layer.table.assign([1, 2], rows[:2].T)


@pytest.mark.parametrize("start", [ROWS, lambda shape, dtype=None: np.tile(ROWS[1], [shape[0], 1])])
def test_new_rows_come_from_an_array_or_a_function(start):
    layer = Embedding(4, embeddings_initializer=start)
    layers = [layer] if callable(start) else [layer, Embedding.from_config(layer.get_config())]
    for each in layers:
        assert each([1], training=True).numpy().tolist() == [ROWS[1].tolist()]


def test_a_table_may_be_excluded_from_weight_decay():
    layer, optimizer = filled(), for_tables(optimizers.SGD(1.0, weight_decay=0.5))
    optimizer.exclude_from_weight_decay(var_names=["embeddings"])
    step(layer, optimizer, [1])
    np.testing.assert_array_equal(layer.table.read(1), ROWS[1] - 1)


def test_a_config_rebuilds_the_layers():
    layer = layer_in("ssd", padding_keys=np.array([7]), access_threshold=2, ssd_data_path=Path("."))
    features = EmbeddingCollection({"a": layer, "b": layer})
    (twin,) = EmbeddingCollection.from_config(features.get_config()).embeddings
    assert twin.table.config.text().split("\n")[3:] == layer.table.config.text().split("\n")[3:]
    assert Embedding(4).table.capacity() == 2**63 - 1
    assert Embedding(4, host_vocabulary_size=50).table.config.cache_rows == 50


@pytest.mark.parametrize("eagerly", [False, True])
def test_an_optimizer_that_was_not_adapted_is_refused_by_name(eagerly):
    model, (ids, labels) = model_of(layer_in()), data(1)
    model.compile("rmsprop", "mse", run_eagerly=eagerly)
    before = model.trainable_weights[1].numpy()
    with pytest.raises(TypeError, match=r"RMSprop cannot update table 'items'.*for_tables"):
        fit(model, ids, labels)
    np.testing.assert_array_equal(model.trainable_weights[1].numpy(), before)


class Doubled(optimizers.SGD):
    def update_step(self, gradient, *args):
        super().update_step(2 * gradient, *args)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: for_tables("rmsprop"), "RMSprop cannot update a table.*tables="),
        (lambda: for_tables(Doubled()), "Doubled cannot update a table"),
        (lambda: for_tables(optimizers.SGD(momentum=0.9)), "SGD with momentum"),
        (lambda: for_tables(optimizers.Adam(amsgrad=True)), "Adam with amsgrad"),
        (lambda: for_tables(optimizers.Adam(use_ema=True)), "use_ema"),
        (lambda: for_tables("adam", optimizers.SGD(clipnorm=1.0)), "clipnorm.*to the Adam"),
        (lambda: for_tables(tf.compat.v1.train.AdamOptimizer()), "one of keras.optimizers"),
        (lambda: Embedding(4, input_dim=10), "input_dim"),
        (lambda: Embedding(4, embeddings_regularizer="l2"), "activity_regularizer"),
        (lambda: Embedding(4, combiner="max"), "combiner of table"),
        (lambda: Embedding(4, serving_default_value=[1, 2]), "a row of 4"),
        (lambda: tf.function(layer_in())([1], training=tf.constant(True)), "'items'.*Python bool"),
        (lambda: layer_in()([1], weights=[1.0]), "'items' need a combiner"),
        (lambda: layer_in()([1], timestamps=[1], training=True), "no eviction_threshold"),
        (lambda: layer_in(eviction_threshold=5)([1], training=True), "timestamps="),
        (lambda: layer_in()(tf.constant([2.0**24])), "'items'.*whole number"),
        (lambda: EmbeddingCollection({"a": layer_in()})({"b": [1]}), r"features \['a'\]"),
        (lambda: sgd().apply_gradients([(tf.zeros([0, 4]), layer_in().token)]), "lost its keys"),
    ],
)
def test_what_cannot_be_exact_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_places_where_a_table_cannot_be_used():
    layer = layer_in()
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        for use in (layer_in, lambda: layer(tf.constant([1]))):
            with pytest.raises(RuntimeError, match=r"'items'.*OneDeviceStrategy.*mpiexec"):
                use()
    with pytest.raises(RuntimeError, match="jit_compile=False"):
        tf.function(layer, jit_compile=True)(tf.constant([1]))
    with tf.Graph().as_default(), pytest.raises(RuntimeError, match="create_table"):
        layer_in()


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 refuses it")
def test_jit_compile_falls_back():
    model = model_of(layer_in())
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(sgd(), "mse", jit_compile=True)
    assert not model.jit_compile


def test_two_optimizers_cannot_take_turns_with_slots():
    layer, ids = layer_in(), tf.constant([1])
    first, second = for_tables("adam"), for_tables("adagrad")
    for optimizer in (first, sgd(), first, second):
        step(layer, optimizer, ids)
    with pytest.raises(tf.errors.FailedPreconditionError, match="'items' holds the slots of one"):
        step(layer, first, ids)


def test_a_function_that_was_traced_before_the_tape():
    layer, ids = filled(), tf.constant([1, 9])

    def gradient(training):
        function = tf.function(lambda ids: layer(ids, training=training), autograph=False)
        np.testing.assert_array_equal(function(ids), [ROWS[1], [0] * 4])
        with tf.GradientTape() as tape:
            rows = function(ids)
        return [(tape.gradient(rows, layer.token), layer.token)]

    with pytest.raises(TypeError, match=r"'items'.*training=True in a tf\.function"):
        sgd().apply_gradients(gradient(None))
    sgd().apply_gradients(gradient(False))
    np.testing.assert_array_equal(layer.table.read(ids), [ROWS[1] - 1, [0] * 4])


def test_training_false_under_a_tape_is_reported(caplog):
    layer = layer_in(name="never_trained")
    layer([1], training=False)
    assert "never_trained" not in caplog.text
    with tf.GradientTape():
        layer([1], training=False)
    assert "'never_trained' is looked up with training=False" in caplog.text


def test_threads_that_share_an_optimizer_lose_no_update():
    layer, optimizer, both = filled(), sgd(), threading.Barrier(2, timeout=60)
    optimizer.build(layer.trainable_weights)
    clip = optimizer._clip_gradients

    def clip_once_both_are_applying(gradients):
        both.wait()
        return clip(gradients)

    optimizer._clip_gradients = clip_once_both_are_applying
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda key: step(layer, optimizer, [key]), [1, 2]))
    np.testing.assert_array_equal(layer.table.read([1, 2]), ROWS[1:3] - 1)


def test_a_deep_copy_has_rows_of_its_own_and_shares_what_was_shared():
    layer = filled()
    twin, features = copy.deepcopy([layer, EmbeddingCollection({"a": layer})])
    step(twin, sgd(), [1])
    np.testing.assert_array_equal(layer([1]), ROWS[1:2])
    np.testing.assert_array_equal(features({"a": [1]})["a"], ROWS[1:2] - 1)


def _usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array([len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]), resident


@pytest.mark.parametrize("preallocate", [False, True])
def test_a_cache_takes_its_ram_at_the_start_only_if_asked(preallocate):
    init(preallocate=preallocate)
    layer, optimizer = Embedding(16, device_vocabulary_size=2**20), for_tables("adagrad")
    layer.table.assign([1], np.ones([1, 16]))
    _, before = _usage()
    for _ in range(2):
        step(layer, optimizer, [1])
    assert round((_usage()[1] - before) / 2**26) == 2 * preallocate
    np.testing.assert_allclose(layer.table.read(1), 1 - 0.001 * (1.1**-0.5 + 2.1**-0.5), 1e-6)


def _graphs():
    return sum(issubclass(type(each), tf.Graph) for each in gc.get_objects())


def test_fifty_dropped_models_leave_nothing():
    """Each table has megabytes of RAM, a file and threads. A few also go through `fit`."""
    (ids, labels), keys, left = data(1), np.arange(100_000), []
    rows = np.ones([len(keys), 4], np.float32)
    for number in range(52):
        if number == 2:
            (counts, resident), graphs = _usage(), _graphs()
        layer = layer_in("ssd", host_vocabulary_size=99_000, ssd_vocabulary_size=10**6)
        layer.table.assign(keys, rows)
        if number % 17:
            step(layer, for_tables("adam"), ids[0])
        else:
            model = model_of(layer)
            model.compile(for_tables("adam"), "mse")
            fit(model, ids, labels)
            del model
        left.append((weakref.ref(layer.table), layer.table.config.id))
        del layer
        gc.collect()
    now, resident_now = _usage()
    assert not any(table() or engine.TableResource.find(number) for table, number in left)
    assert (now <= counts).all() and _graphs() <= graphs
    assert resident_now - resident < 40 * 2**20

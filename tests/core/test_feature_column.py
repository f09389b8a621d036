"""Columns over tables train as stock embedding columns do."""

import copy
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.compat import tf
from mx_rec.core.feature_column import embedding_column
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.optimizers import adagrad, for_tables
from mx_rec.saver.freeze import freeze
from mx_rec.v1.model import graph_model
from tests.support.models import loss_of, started_session
from tests.support.reference import initial_rows

columns = tf.feature_column
SIZES = {"device_vocabulary_size": 16, "host_vocabulary_size": 100}


def dense_features(features, listed):
    if not hasattr(tf, "estimator"):
        pytest.skip("this TensorFlow has no DenseFeatures")
    return tf.keras.layers.DenseFeatures(listed)(features)


@pytest.mark.smoke
@pytest.mark.parametrize("layer", [columns.input_layer, dense_features])
def test_same_losses_as_stock_columns(layer):
    random = np.random.RandomState(0)
    features = {
        "word": random.choice(["", *"abcdefghijklmnopqrstuvwxyz"], (20, 4, 3)),
        "weight": random.uniform(1, 2, (20, 4, 3)).astype(np.float32),
    }
    features["weight"][features["word"] == ""] = 0
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(features)).get_next()
    words = columns.weighted_categorical_column(
        columns.categorical_column_with_hash_bucket("word", 50), "weight"
    )
    start = tf.constant_initializer(0.5)
    ours = loss_of(layer(batch, [embedding_column(words, 3, "sqrtn", start, **SIZES)]))
    stock = loss_of(layer(batch, [columns.embedding_column(words, 3, "sqrtn", start)]))
    steps = [
        adagrad.create_hash_optimizer(0.1).minimize(ours),
        tf.train.AdagradOptimizer(0.1, 0.9).minimize(stock),
    ]
    with tf.train.MonitoredTrainingSession(hooks=[GraphModifierHook()]) as session:
        losses = np.array([session.run([ours, stock, steps])[:2] for _ in range(20)])
    assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-4)


@pytest.mark.releases
def test_features_can_be_keys_and_share_a_table():
    shared = [embedding_column(name, 2, "sum", table_name="ids", **SIZES) for name in "ab"]
    features = {"a": tf.constant([2**60, 5]), "b": tf.constant([[5, -1], [-1, -1]])}
    result = columns.input_layer(features, shared, trainable=False)
    big, five = initial_rows(graph_model.of().tables["ids"], [2**60, 5])
    with started_session() as session:
        assert_allclose(session.run(result), [[*big, *five], [*five, 0, 0]])
    assert set(columns.make_parse_example_spec(shared)) == {"a", "b"}
    with pytest.raises(ValueError, match="share table 'ids'"):
        columns.input_layer(features, [embedding_column("a", 3, table_name="ids", **SIZES)])


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="device_size"):
        embedding_column("a", 2, device_size=3)
    with pytest.raises(TypeError, match="categorical column"):
        embedding_column(columns.numeric_column("a"), 2)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.releases
def test_ids_and_weights_are_dropped_as_a_stock_column_drops_them(combiner):
    features = {"word": [["a", "b", "?"], ["c", "a", "b"]], "weight": [[2, -1.5, 4], [-1, -1, -2]]}
    words = columns.weighted_categorical_column(
        columns.categorical_column_with_vocabulary_list("word", list("abc"), default_value=-2),
        "weight",
    )
    column = embedding_column(words, 2, combiner, table_name="words", **SIZES)
    ours = columns.input_layer(features, [column], trainable=False)
    table = graph_model.of().tables["words"]
    start = tf.constant_initializer(initial_rows(table, [0, 1, 2]))
    stock = columns.input_layer(features, [columns.embedding_column(words, 2, combiner, start)])
    with started_session() as session:
        session.run(tf.tables_initializer())
        assert_allclose(*session.run([ours, stock]), atol=1e-6)
        assert table.size() == (3 if combiner == "sum" else 1)


@pytest.mark.releases
def test_it_is_a_stock_column_to_libraries_and_survives_a_copy():
    words = columns.categorical_column_with_identity("word", 50)
    column, stock = (
        copy.deepcopy(embedding_column(words, 3, **SIZES)),
        columns.embedding_column(words, 3),
    )
    assert isinstance(column, type(stock))
    for field in ("name", "categorical_column", "dimension", "combiner", "parse_example_spec"):
        assert getattr(column, field) == getattr(stock, field)
    assert columns.input_layer({"word": [[1]]}, [column]).shape.as_list()[1] == 3
    assert not tf.trainable_variables()


class WithTables(tf.train.AdagradOptimizer):
    """As in docs/from-tensorflow.md."""

    def minimize(self, loss, *args, **kwargs):
        tables = adagrad.create_hash_optimizer(0.1, 0.1).minimize(loss)
        return tf.group(tables, super().minimize(loss, *args, **kwargs))


def words_input(first=0):
    words = first + np.random.RandomState(0).randint(0, 20, (6, 8, 1))
    labels = (words % 2).astype(np.float32)
    return lambda: tf.data.Dataset.from_tensor_slices(({"word": words}, labels))


@pytest.mark.estimator
@pytest.mark.parametrize(
    "make", [WithTables, lambda rate: for_tables(tf.train.AdagradOptimizer(rate))]
)
def test_a_canned_estimator_trains_as_with_a_stock_column_and_then_needs_no_hook(make):
    words, start = columns.categorical_column_with_identity("word", 50), tf.ones_initializer()
    ours = tf.estimator.LinearRegressor(
        [embedding_column(words, 2, initializer=start, **SIZES)], "ours", optimizer=make(0.1)
    ).train(words_input(), hooks=[GraphModifierHook()])
    stock = tf.estimator.LinearRegressor(
        [columns.embedding_column(words, 2, initializer=start)],
        "stock",
        optimizer=tf.train.AdagradOptimizer(0.1),
    ).train(words_input())
    assert_allclose(*(each.evaluate(words_input())["loss"] for each in (ours, stock)), rtol=1e-5)
    bias = ours.get_variable_value("linear/linear_model/bias_weights")
    assert_allclose([each["predictions"] for each in ours.predict(words_input(30))], [bias] * 48)

    fed = tf.estimator.export.build_raw_serving_input_receiver_fn(
        {"word": tf.placeholder(tf.int64, [None, 1], "word")}
    )
    freeze(os.fsdecode(ours.export_saved_model("export", fed)), "frozen")
    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.load(session, ["serve"], "frozen").signature_def["predict"]
        features = np.random.RandomState(0).randint(0, 20, (48, 1))
        served = session.run(signature.outputs["predictions"].name, {"word:0": features})
    assert_allclose(served, [each["predictions"] for each in stock.predict(words_input())], 1e-4)


@pytest.mark.estimator
@pytest.mark.releases
def test_a_model_fn_may_build_its_train_op_in_every_mode_and_is_train_overrides_the_mode():
    def model_fn(features, labels, mode, params):
        loss = tf.reduce_sum(columns.input_layer(features, [params["column"]]))
        step = adagrad.create_hash_optimizer().minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    def estimator(**more):
        column = embedding_column("word", 2, initializer=tf.ones_initializer(), **SIZES, **more)
        return tf.estimator.Estimator(model_fn, "model", params={"column": column})

    estimator().train(words_input(), hooks=[GraphModifierHook()])
    unseen = words_input(30)
    assert estimator().evaluate(unseen)["loss"] == 0
    assert estimator().evaluate(unseen, hooks=[GraphModifierHook()])["loss"] == 0
    assert estimator(is_train=True).evaluate(unseen, hooks=[GraphModifierHook()])["loss"] == 16

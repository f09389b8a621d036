"""Columns over tables train as stock embedding columns do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mx_rec.compat import tf
from mx_rec.core import graph_state
from mx_rec.core.feature_column import embedding_column
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.optimizers import adagrad
from tests.support.models import loss_of, started_session
from tests.support.reference import initial_rows

columns = tf.feature_column
SIZES = {"device_vocabulary_size": 16, "host_vocabulary_size": 100}


def dense_features(features, listed):
    if not hasattr(tf, "estimator"):
        pytest.skip("this TensorFlow has no DenseFeatures")
    return tf.keras.layers.DenseFeatures(listed)(features)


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


def test_features_can_be_keys_and_share_a_table():
    shared = [embedding_column(name, 2, "sum", table_name="ids", **SIZES) for name in "ab"]
    features = {"a": tf.constant([2**60, 5]), "b": tf.constant([[5, -1], [-1, -1]])}
    result = columns.input_layer(features, shared, trainable=False)
    big, five = initial_rows(graph_state.of().tables["ids"], [2**60, 5])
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

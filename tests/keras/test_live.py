"""`assign`, `remove`, `export` and `top_k` of a layer's table."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from mx_rec.keras import Embedding, for_tables
from mx_rec.saver.freeze import freeze
from tests.examples.processes import REAL_RATINGS, run
from tests.keras.reference import keras, layer_in
from tests.support import search
from tests.support.search import assert_same, small_numbers


@pytest.mark.parametrize("tier", ["cache", pytest.param("ssd", marks=pytest.mark.releases)])
def test_changes_between_a_gradient_and_its_update(tier):
    layer, keys, rows = layer_in(tier), np.arange(100), small_numbers(100, 4)
    table, optimizer = layer.table, for_tables(keras.optimizers.SGD(1.0))
    table.assign(keys, rows)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant([1, 2, 3]), training=True))
    gradient = tape.gradient(loss, layer.token)
    assert table.remove([2, 50, 50, 777]) == 2
    table.assign([3], [[9, 9, 9, 9]])
    optimizer.apply_gradients([(gradient, layer.token)])
    rows[1], rows[3] = rows[1] - 1, 8
    keys = np.setdiff1d(keys, [2, 50])
    assert_same(table.export(), [keys, rows[keys]])
    assert_same(table.top_k(rows[:5], 10), search.top_k(keys, rows[keys], rows[:5], 10))


def test_a_function_runs_them_in_order():
    table = Embedding(1, name="items").table

    @tf.function
    def replace(old, new):
        table.assign(new, tf.ones([tf.size(new), 1]))
        return table.remove(old), table.export()[0], table.top_k([1.0], 2)[1]

    assert_same(replace(tf.constant([5]), tf.constant([7, 5, 6])), [1, [6, 7], [6, 7]])


class Retrieval(tf.Module):
    def __init__(self):
        self.users, self.items = Embedding(4, name="users"), Embedding(4, name="items")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64), tf.TensorSpec([], tf.int32)])
    def serve(self, users, k):
        return dict(zip(["scores", "keys"], self.items.table.top_k(self.users(users), k)))


@pytest.mark.releases
def test_a_search_survives_an_export_and_freezing():
    module, rows = Retrieval(), small_numbers(200, 4)
    module.users.table.assign([0, 1], rows[:2])
    module.items.table.assign(range(200), rows)
    tf.saved_model.save(module, "export", module.serve)
    freeze("export", "frozen")
    freeze("export", "rounded", int8=True, updatable=True)
    expected = search.top_k(range(200), rows, rows[[1, 0]], 20)
    *exact, rounded = map(tf.saved_model.load, ("export", "frozen", "rounded"))
    for loaded in exact:
        got = loaded.serve([1, 0], 20)
        assert_same([got["scores"], got["keys"]], expected)
    assert_allclose(rounded.serve([1, 0], 20)["scores"], expected[0], 0.02)


@pytest.mark.skipif(not REAL_RATINGS.is_dir(), reason=f"MovieTweetings is not in {REAL_RATINGS}")
def test_the_retrieval_example_beats_the_most_rated_movies():
    done = run("movie_ratings/retrieval.py", "--data", REAL_RATINGS, "--freeze", "frozen")
    figures = dict(line.split("=") for line in done.stdout.splitlines() if "=" in line)
    recall = float(figures["recall@100"])
    assert recall > float(figures["most rated: recall@100"])
    assert float(figures["recall@10"]) > 1.5 * float(figures["most rated: recall@10"])
    assert float(figures["frozen: recall@100"]) == pytest.approx(recall, abs=2e-4)

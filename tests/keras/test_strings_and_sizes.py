"""keep_strings, when_full and the cache of size "auto", in layers."""

import numpy as np
import tensorflow as tf
from numpy.testing import assert_array_equal

from mx_rec.compat.keras import keras
from mx_rec.keras import Embedding, for_tables
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.saver.exporting import export_tables
from mx_rec.saver.freeze import freeze
from mx_rec.saver.importing import LAYOUTS
from mx_rec.saver.updates import apply_changes
from tests.support.models import zipf_batches
from tests.support.words import saved_words, words_of

BATCHES = zipf_batches(12)


def fitted(layer, batches, dtype):
    model = keras.Sequential([keras.Input([4], dtype=dtype), layer])
    model.compile(for_tables(keras.optimizers.Adam(0.1)), "mse")
    inputs = tf.constant(np.concatenate(batches))
    model.fit(inputs, np.ones([len(inputs), 2]), batch_size=8, shuffle=False, verbose=0)
    return model


def test_a_layer_keeps_its_strings_through_its_files():
    layer = Embedding(2, name="items", key_dtype="string", keep_strings=True, combiner="sum")
    model = fitted(layer, words_of(BATCHES), "string")
    model(tf.constant([["only", "read", "", ""]]))
    layer(tf.ragged.constant([["ragged"], []]), training=True)
    model.save("model.keras")
    saved = saved_words("model.keras")
    assert set(saved) == {b"ragged", *words_of(BATCHES).ravel()}
    keras.models.load_model("model.keras").save_weights("again.weights.h5")
    assert saved_words("again.weights.h5") == saved


def test_sparse_ids_with_no_combiner_keep_their_strings():
    layer = Embedding(2, name="items", key_dtype="string", keep_strings=True)
    layer(tf.SparseTensor([[0, 1], [1, 0]], ["a", "b"], [2, 3]), training=True)
    assert set(saved_words(tf.train.Checkpoint(layer=layer).save("run/model"))) == {b"a", b"b"}


def test_a_full_layer_drops_the_same_keys_in_every_placement():
    rows = []
    for cache, host, ssd in [("auto", 40, 0), (32, 10, 30)]:
        layer = Embedding(
            2,
            name="items",
            embeddings_initializer=keras.initializers.RandomNormal(seed=1),
            combiner="sum",
            device_vocabulary_size=cache,
            host_vocabulary_size=host,
            ssd_vocabulary_size=ssd,
            when_full="evict",
        )
        fitted(layer, BATCHES, "int64")
        layer.table.assign([298, 299], np.ones([2, 2]))
        rows.append(layer.table.read(np.arange(300)).numpy())
        stats = layer.table.stats()
        assert stats["keys"] == 40 and stats["evicted_when_full"] > 40
        assert stats["peak_step_keys"] == max(len(np.unique(batch)) for batch in BATCHES)
    assert rows[0][[298, 299, *BATCHES[-1].ravel()]].all()
    assert_array_equal(*rows)


def test_a_layers_search_gives_strings_live_frozen_and_updated():
    module = tf.Module()
    module.layer = Embedding(2, name="items", key_dtype="string", keep_strings=True)
    table = module.layer.table
    table.assign(["left", "up", "gone"], [[1, 0], [0, 1], [9, 9]])
    assert sorted(table.export()[0].numpy()) == [b"gone", b"left", b"up"]
    search = tf.function(lambda queries: {"best": table.top_k(queries, 2)[1]})
    signature = search.get_concrete_function(tf.TensorSpec([None, 2]))
    tf.saved_model.save(module, "old", signature)
    table.remove(["gone"])
    table.assign(["new"], [[2, -1]])
    tf.saved_model.save(module, "new", signature)
    freeze("old", "served", updatable=True)
    freeze("new", "frozen")
    export_tables(open_checkpoint("new"), "changes", LAYOUTS["numpy"], since=open_checkpoint("old"))
    served, *others = map(tf.saved_model.load, ["served", "frozen", "new"])
    assert apply_changes(served, "changes")
    for call in (search, *(model.signatures["serving_default"] for model in (served, *others))):
        best = call(queries=tf.eye(2))["best"].numpy().tolist()
        assert best == [[b"new", b"left"], [b"up", b"left"]]

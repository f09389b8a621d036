"""A model to save, and what its tables hold."""

import keras
import numpy as np

from mx_rec.keras import Embedding, for_tables
from mx_rec.saver.checkpoint import open_checkpoint

IS_KERAS_2 = keras.__version__.startswith("2.")
KEYS = np.arange(60)


def make_model(optimizer=None, **arguments):
    """Its cache is so small that each step swaps."""
    sizes = {"device_vocabulary_size": 16, "host_vocabulary_size": 1000}
    start = keras.initializers.RandomNormal(seed=1)
    items = Embedding(2, name="items", embeddings_initializer=start, **{**sizes, **arguments})
    ids = keras.Input([2], dtype="int64", name="ids")
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Model(ids, dense(keras.layers.Flatten()(items(ids))))
    if optimizer is not None:
        model.compile(for_tables(optimizer), "mse")
    return model


def table_of(model):
    return model.get_layer("items").table


def filled(rows=None, **arguments):
    model = make_model(**arguments)
    table_of(model).assign(KEYS, rows_from(0) if rows is None else rows)
    return model


def rows_from(seed):
    return np.random.RandomState(seed).normal(size=(len(KEYS), 2)).astype(np.float32)


def rows_of(model):
    return table_of(model).read(KEYS).numpy()


def batches(seed):
    random = np.random.RandomState(seed)
    return random.randint(0, len(KEYS), (24, 2)), random.normal(size=(24, 1)).astype(np.float32)


def train(model, seed, **arguments):
    return model.fit(*batches(seed), batch_size=8, shuffle=False, verbose=0, **arguments)


def saved_rows(path, name="items"):
    return open_checkpoint(path).table(name).index().lookup(KEYS)[0].rows

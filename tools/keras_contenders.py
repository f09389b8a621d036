"""The standard step as a Keras model under `fit`, with each embedding layer that is compared."""

from __future__ import annotations

import time
from typing import Any, Callable

import numpy as np

from mx_rec.compat import tf
from mx_rec.compat.keras import keras
from mx_rec.keras import Embedding, for_tables
from tools.contenders import ACCUMULATOR, DENSE_ROWS, LEARNING_RATE, low_bits, without_autotune


class Fitter(keras.callbacks.Callback):
    """It has `Trainer`'s methods. An epoch is timed from inside `fit`, with no call for each step."""

    def __init__(self, embed: Callable[[Any], Any], optimizer: Any, direction: np.ndarray) -> None:
        super().__init__()
        keys = keras.Input([None], dtype="int64")
        # A Keras 2 layer of TFRA's loses its result's rank.
        rows = tf.ensure_shape(embed(keys), [None, None, direction.size])
        self._fitted = keras.Model(keys, tf.reduce_sum(rows * direction))
        self._fitted.add_loss(self._fitted.output)
        self._optimizer = optimizer

    def compile(self, steps_per_execution: int) -> Fitter:
        self._fitted.compile(self._optimizer, steps_per_execution=steps_per_execution)
        return self

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._seconds = time.perf_counter() - self._start

    def warm_up(self, keys: np.ndarray) -> None:
        self.run(np.zeros_like(keys[:1]))

    def run(self, keys: np.ndarray) -> np.ndarray:
        """The mean step's seconds, in an array of one."""
        dataset = without_autotune(tf.data.Dataset.from_tensor_slices(keys).prefetch(10))
        self._fitted.fit(dataset, verbose=0, callbacks=[self])
        return np.array([self._seconds / len(keys)])

    def close(self) -> None:
        """Its memory is freed with the model."""


def _initializer() -> Any:
    return keras.initializers.RandomNormal(stddev=0.01, seed=1)


def ours(cached: int, direction: np.ndarray) -> tuple[Fitter, Embedding]:
    layer = Embedding(
        direction.size, embeddings_initializer=_initializer(), device_vocabulary_size=cached
    )
    return Fitter(
        layer, for_tables(keras.optimizers.Adagrad(LEARNING_RATE, ACCUMULATOR)), direction
    ), layer


def dense(direction: np.ndarray, is_legacy: bool) -> Fitter:
    """Indexed by the key's low bits. Keras 2 has two Adagrads, and either may be the faster."""
    layer = keras.layers.Embedding(DENSE_ROWS, direction.size, _initializer())
    adagrad = (keras.optimizers.legacy if is_legacy else keras.optimizers).Adagrad
    optimizer = adagrad(LEARNING_RATE, ACCUMULATOR)
    return Fitter(lambda keys: layer(low_bits(keys)), optimizer, direction)


def tfra(keys: int, direction: np.ndarray) -> Fitter:
    from tensorflow_recommenders_addons import dynamic_embedding

    layer = dynamic_embedding.keras.layers.Embedding(
        direction.size,
        initializer=_initializer(),
        devices=["/CPU:0"],
        name=f"peer_tfra_{time.monotonic_ns()}",  # It shares a table among layers of one name.
        init_capacity=keys,
    )
    stock = keras.optimizers.legacy.Adagrad(LEARNING_RATE, ACCUMULATOR)
    return Fitter(layer, dynamic_embedding.DynamicEmbeddingOptimizer(stock), direction)

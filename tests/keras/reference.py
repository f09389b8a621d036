"""A small Keras model, and the same in NumPy with Keras's formulas, in float64."""

import numpy as np
import tensorflow as tf

from mx_rec.keras import Embedding
from mx_rec.native import engine
from tests.support.models import zipf_batches

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")
DIM, WIDTH, BATCH = 4, 3, 8
KERNEL = np.linspace(-1, 1, WIDTH * DIM).reshape(-1, 1)
TIERS = {
    "cache": {"device_vocabulary_size": 300},
    "ddr": {"device_vocabulary_size": 24, "host_vocabulary_size": 300},
    "ssd": {"device_vocabulary_size": 24, "host_vocabulary_size": 30, "ssd_vocabulary_size": 300},
}


def layer_in(tier="ddr", name="items", **arguments):
    start = keras.initializers.RandomUniform(-1, 1, seed=1)
    return Embedding(DIM, name=name, embeddings_initializer=start, **{**TIERS[tier], **arguments})


def head():
    start = keras.initializers.Constant(KERNEL.tolist())
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer=start, dtype="float32")
    return keras.Sequential([keras.layers.Flatten(dtype="float32"), dense])


def model_of(layer):
    ids = keras.Input([WIDTH], dtype="int64")
    return keras.Model(ids, head()(layer(ids)))


def data(steps=8, seed=0):
    ids = zipf_batches(steps, (BATCH, WIDTH), seed=seed)
    return ids, np.random.RandomState(seed).randn(steps, BATCH, 1).astype(np.float32)


def fit(model, ids, labels):
    ids, labels = ids.reshape(-1, WIDTH), labels.reshape(-1, 1)
    return model.fit(ids, labels, batch_size=BATCH, shuffle=False, verbose=0)


def initial_rows(table, keys):
    return engine.initial_rows(table.config.text(), np.array(keys, np.int64)).astype(np.float64)


def sgd(w, g, slots, t, rate):
    return w - rate * g


def adagrad(w, g, slots, t, rate, start=0.1, epsilon=1e-7):
    slots["sum"] = slots.get("sum", start) + g * g
    return w - rate * g / np.sqrt(slots["sum"] + epsilon)


def adam(w, g, slots, t, rate, decay=0.0):
    slots["m"] = 0.9 * slots.get("m", 0) + 0.1 * g
    slots["v"] = 0.999 * slots.get("v", 0) + 0.001 * g * g
    size = rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return w * (1 - rate * decay) - size * slots["m"] / (np.sqrt(slots["v"]) + 1e-7)


def ftrl(w, g, slots, t, rate, l1=0.0, l2=0.0, shrinkage=0.0, beta=0.0):
    old = slots.get("sum", 0.1)
    new = slots["sum"] = old + g * g
    z = slots["z"] = slots.get("z", 0) + g + 2 * shrinkage * w - (new**0.5 - old**0.5) / rate * w
    return (np.clip(z, -l1, l1) - z) / ((new**0.5 + beta) / rate + 2 * l2)


class Reference:
    """`model_of(layer)` under the mean squared error. A step changes only the rows that it uses."""

    def __init__(self, layer, rule=adagrad, rate=0.1, table_rule=None, table_rate=None, clip=None):
        self.table, self.rows, self.kernel = layer.table, {}, KERNEL
        self.rule, self.rate, self.clip = rule, rate, clip
        self.table_rule, self.table_rate = table_rule or rule, table_rate or rate
        self.restart()

    def restart(self):
        """As with a new optimizer."""
        self.slots, self.updates = {}, 0

    def predict(self, ids):
        return self.read(ids) @ self.kernel

    def read(self, ids):
        rows = [self.rows.get(key, np.zeros(DIM)) for key in ids.ravel().tolist()]
        return np.reshape(rows, (len(ids), -1))

    def gradients(self, ids, labels):
        """By key, and for "kernel"."""
        new = sorted(set(ids.ravel().tolist()) - set(self.rows) - {-1})
        self.rows.update(zip(new, initial_rows(self.table, new)))
        errors = 2 * (self.predict(ids) - labels) / len(ids)
        sums = {"kernel": self.read(ids).T @ errors}
        for key, row in zip(ids.ravel().tolist(), (errors @ self.kernel.T).reshape(-1, DIM)):
            if key in self.rows:
                sums[key] = sums.get(key, 0) + row
        return sums

    def apply(self, *micro_batches):
        names = list({name: None for sums in micro_batches for name in sums if name != "kernel"})
        kernel, *rows = (
            np.mean([sums.get(name, np.zeros(DIM)) for sums in micro_batches], 0)
            for name in ["kernel", *names]
        )
        if self.clip:
            kernel, rows = self.clip(kernel, np.array(rows))
        self.kernel = self._moved("kernel", self.kernel, kernel, self.rule, self.rate)
        for key, row in zip(names, rows):
            self.rows[key] = self._moved(key, self.rows[key], row, self.table_rule, self.table_rate)
        self.updates += 1

    def _moved(self, name, value, gradient, rule, rate):
        rate = rate(self.updates) if callable(rate) else rate
        return rule(value, gradient, self.slots.setdefault(name, {}), self.updates + 1, rate)

    def fit(self, ids, labels, accumulated=1):
        for start in range(0, len(ids), accumulated):
            batches = zip(ids[start : start + accumulated], labels[start : start + accumulated])
            self.apply(*(self.gradients(*batch) for batch in batches))
        return self

    def check(self, model, table=None, tolerance=2e-5):
        table, keys = table or self.table, list(self.rows)
        assert table.size() == len(keys)
        wanted = [self.rows[key] for key in keys]
        np.testing.assert_allclose(table.read(keys), wanted, atol=tolerance)
        (kernel,) = (w for w in model.trainable_weights if tuple(w.shape) == KERNEL.shape)
        np.testing.assert_allclose(kernel.numpy(), self.kernel, atol=tolerance)

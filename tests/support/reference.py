"""Tables and optimizers in NumPy, written from the formulas, in float64."""

import functools

import numpy as np

from mx_rec.backends.base import Algorithm
from mx_rec.native import engine
from mx_rec.optimizers import (
    adagrad,
    ftrl,
    gradient_descent,
    lazy_adam,
    rowwise_adagrad,
    rowwise_adam,
)


def sgd_step(w, g, slots, t):
    return w - 0.1 * (g + 0.01 * w)


def adagrad_step(w, g, slots, t):
    slots["sum"] = slots.get("sum", 0.5) + g * g
    return w - 0.1 * g / np.sqrt(slots["sum"])


def rowwise_adagrad_step(w, g, slots, t):
    slots["sum"] = slots.get("sum", 0) + np.mean(g * g)
    return w - 0.1 * g / (np.sqrt(slots["sum"]) + 0.1)


def adam_step(w, g, slots, t, square=np.square):
    slots["m"] = 0.9 * slots.get("m", 0) + 0.1 * g
    slots["v"] = 0.999 * slots.get("v", 0) + 0.001 * square(g)
    rate = 0.01 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return w - rate * slots["m"] / (np.sqrt(slots["v"]) + 1e-3)


def rowwise_adam_step(w, g, slots, t):
    return adam_step(w * (1 - 0.01 * 0.2), g, slots, t, lambda g: np.mean(g * g))


def ftrl_step(w, g, slots, t):
    old = slots.get("sum", 0.1)
    new = slots["sum"] = old + g * g
    z = slots["z"] = slots.get("z", 0) + g + 2 * 0.03 * w - (new**0.5 - old**0.5) / 0.1 * w
    return (np.clip(z, -0.01, 0.01) - z) / (new**0.5 / 0.1 + 2 * 0.02)


def _made(module, *arguments, **keywords):
    return functools.partial(module.create_hash_optimizer, *arguments, **keywords)


# Each optimizer's factory, and its formula with the same settings. A factory's keywords go to
# `create_hash_optimizer`.
OPTIMIZERS = {
    "sgd": (_made(gradient_descent, 0.1, weight_decay=0.01), sgd_step),
    "adagrad": (_made(adagrad, 0.1, 0.5), adagrad_step),
    "adam": (_made(lazy_adam, 0.01, epsilon=1e-3), adam_step),
    "ftrl": (
        _made(
            ftrl,
            0.1,
            l1_regularization_strength=0.01,
            l2_regularization_strength=0.02,
            l2_shrinkage_regularization_strength=0.03,
        ),
        ftrl_step,
    ),
    "rowwise_adagrad": (_made(rowwise_adagrad, 0.1, epsilon=0.1), rowwise_adagrad_step),
    "rowwise_adam": (_made(rowwise_adam, 0.01, epsilon=1e-3, weight_decay=0.2), rowwise_adam_step),
}
assert set(OPTIMIZERS) == {each.name.lower() for each in Algorithm}, "One entry for each Algorithm."


def each_optimizer_with(cases):
    """Pairs in which every optimizer and every case comes up, where all pairs would take too long."""
    cases = list(cases)
    names = list(OPTIMIZERS)
    count = max(len(names), len(cases))
    return [(names[i % len(names)], cases[i % len(cases)]) for i in range(count)]


def initial_rows(table, keys):
    """The rows that these keys start with."""
    keys = np.asarray(keys, np.int64)
    return engine.initial_rows(table.config.text(), keys.ravel()).reshape(*keys.shape, table.dim)


class ReferenceTable:
    """A dict of rows, which start as those of `table` do."""

    def __init__(self, table, optimizer="adagrad"):
        self.table, self.step = table, OPTIMIZERS[optimizer][1]
        self.rows, self.slots, self.updates = {}, {}, 0

    def read(self, keys):
        keys = np.asarray(keys)
        rows = [self.rows.get(key, np.zeros(self.table.dim)) for key in keys.ravel().tolist()]
        return np.reshape(rows, (*keys.shape, self.table.dim))

    def lookup(self, keys):
        new = sorted(set(np.ravel(keys).tolist()) - set(self.rows) - {-1})
        self.rows.update(zip(new, initial_rows(self.table, new).astype(np.float64)))
        return self.read(keys)

    def update(self, keys, gradients):
        self.updates += 1
        sums = {}
        for key, gradient in zip(
            np.ravel(keys).tolist(), np.reshape(gradients, (-1, self.table.dim))
        ):
            sums[key] = sums.get(key, 0) + gradient
        for key in set(sums) & set(self.rows):
            slots = self.slots.setdefault(key, {})
            self.rows[key] = self.step(self.rows[key], sums[key], slots, self.updates)

    def train(self, keys):
        """One step of `models.loss_of`. Returns the loss."""
        rows = self.lookup(keys)
        self.update(keys, rows - 1)
        return 0.5 * np.sum((rows - 1) ** 2)

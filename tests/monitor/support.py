"""Models whose gradients a test chooses or corrupts, and sessions with hooks."""

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.optimizers import gradient_descent
from tests.support import models


def hooked_session(*hooks, **arguments):
    return tf.train.SingularMonitoredSession([*hooks, GraphModifierHook()], **arguments)


class Clock:
    def __init__(self):
        self.minutes = 0.0

    def __call__(self):
        return 60 * self.minutes


def flipped(values, index, bit):
    """A float32 copy with one bit of one element inverted."""
    result = np.array(values, np.float32)
    result.reshape(-1).view(np.uint32)[index] ^= np.uint32(1 << bit)
    return result


class FedGradients:
    """A table and a dense variable whose gradients are exactly what is fed."""

    SHAPE = (5, 8)

    def __init__(self, loss_scale=1.0):
        self.table = models.make_table(dim=8)
        self.weights = tf.get_variable("weights", self.SHAPE, use_resource=True)
        self.fed = {name: tf.placeholder(tf.float32, self.SHAPE) for name in ("items", "weights")}
        rows = sparse_lookup(self.table, tf.range(5, dtype=tf.int64))
        loss = tf.reduce_sum(rows * self.fed["items"] + self.weights * self.fed["weights"])
        self.variables = [self.table.variable, self.weights]
        self.gradients = tf.gradients(loss * loss_scale, self.variables)

    def apply(self, sparse=None, dense=None, global_step=None):
        sparse = sparse or gradient_descent.create_hash_optimizer(1e-3)
        dense = dense or tf.train.GradientDescentOptimizer(1e-3)
        of_table, of_weights = zip(self.gradients, self.variables)
        return tf.group(
            sparse.apply_gradients([of_table]), dense.apply_gradients([of_weights], global_step)
        )

    def feed(self, items=1.0, weights=1.0):
        given = {"items": items, "weights": weights}
        return {self.fed[name]: np.broadcast_to(given[name], self.SHAPE) for name in given}


def found(hook):
    return [(event.step, event.tensor) for event in hook.events]


def summaries(folder):
    """{tag: {step: value}}"""
    values = {}
    for path in folder.glob("events.out.tfevents.*"):
        for event in tf.train.summary_iterator(str(path)):
            for value in event.summary.value:
                values.setdefault(value.tag, {})[event.step] = value.simple_value
    return values

"""A small model, and inputs for it."""

import numpy as np

from mx_rec.compat import tf
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import create_table, sparse_lookup
from tests.support.reference import OPTIMIZERS

# Sizes for `zipf_batches`. With the last two, every step swaps.
TIERS = {
    "cache": {"device_vocabulary_size": 1000},
    "ddr": {"device_vocabulary_size": 32, "host_vocabulary_size": 1000},
    "ssd": {"device_vocabulary_size": 32, "host_vocabulary_size": 40, "ssd_vocabulary_size": 1000},
}


def make_table(name="items", dim=4, tier="cache", **arguments):
    arguments = {
        "emb_initializer": tf.random_normal_initializer(seed=1),
        **TIERS[tier],
        **arguments,
    }
    return create_table(arguments.pop("key_dtype", tf.int64), dim, name, **arguments)


def zipf_batches(steps=30, shape=(8, 4), keys=300, seed=0):
    """int64 [steps, *shape], with some keys frequent and many rare."""
    return (np.random.RandomState(seed).zipf(1.15, (steps, *shape)) % keys).astype(np.int64)


def loss_of(rows):
    return tf.nn.l2_loss(rows - 1)


def ids_placeholder():
    return tf.placeholder(tf.int64, None)


def initialized_session(config=None):
    session = tf.Session(config=config)
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    return session


def started_session(config=None):
    """Readies the default graph's tables, and gives an initialized session."""
    start_asc_pipeline()
    return initialized_session(config)


class Model:
    """One table in the default graph, trained and read through placeholders. It is not lowered."""

    def __init__(self, table=None, optimizer="adagrad", **lookup_arguments):
        self.table = make_table() if table is None else table
        self.ids, self.read_ids = ids_placeholder(), ids_placeholder()
        self.rows = sparse_lookup(self.table, self.ids, **lookup_arguments)
        self.loss = loss_of(self.rows)
        self.optimizer = OPTIMIZERS[optimizer][0]() if isinstance(optimizer, str) else optimizer
        self.train_op = self.optimizer.minimize(self.loss, var_list=[self.table.variable])
        self.read_rows = sparse_lookup(self.table, self.read_ids, is_train=False)

    def train(self, session, batches):
        """The loss of each step."""
        return [session.run([self.loss, self.train_op], {self.ids: keys})[0] for keys in batches]

    def read(self, session, keys=range(300)):
        return session.run(self.read_rows, {self.read_ids: np.asarray(keys, np.int64)})

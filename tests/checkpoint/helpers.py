"""A model with its Saver and session, each in a graph of its own."""

import numpy as np

from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.checkpoint import open_checkpoint
from tests.support.models import (
    Model,
    ids_placeholder,
    initialized_session,
    make_table,
    started_session,
)

KEYS = np.arange(300)


class Job:
    """Trains the table 'items', beside one dense variable."""

    def __init__(self, optimizer="adagrad", history=None, saver=None, **table_arguments):
        with tf.Graph().as_default() as self.graph:
            self.step = tf.train.get_or_create_global_step()
            self.time = tf.placeholder_with_default(tf.constant(0, tf.int64), [])
            tf.add_to_collection(ASCEND_TIMESTAMP, self.time)
            self.table = make_table(**table_arguments)
            self.model = Model(self.table, optimizer, access_and_evict_config=history)
            self.train_op = tf.group(self.model.train_op, self.step.assign_add(1))
            self.evict = self.table.sharding.evict(self.table.shard())
            start_asc_pipeline()
            self.saver = tf.train.Saver(**(saver or {}))
            self.session = started_session()

    def train(self, batches, time=0):
        for keys in batches:
            self.session.run(self.train_op, {self.model.ids: keys, self.time: time})
        return self

    def rows(self, keys=KEYS):
        return self.model.read(self.session, keys)

    def save(self, prefix="model", step=None):
        return self.saver.save(self.session, str(prefix), step, write_meta_graph=False)

    def restore(self, prefix):
        self.saver.restore(self.session, str(prefix))
        return self


class Reader:
    """Has the table 'items' with no training lookup."""

    def __init__(self, **table_arguments):
        with tf.Graph().as_default() as self.graph:
            self.table, self.ids = make_table(**table_arguments), ids_placeholder()
            self.values = sparse_lookup(self.table, self.ids, is_train=False)
            self.saver = tf.train.Saver()
            self.session = initialized_session()

    save, restore = Job.save, Job.restore

    def rows(self, keys=KEYS):
        return self.session.run(self.values, {self.ids: keys})


def contents(prefix, name="items"):
    """Each key's row and slots as bytes, and each key's count and stamp."""
    table = open_checkpoint(prefix).table(name)
    records = [
        (key, b"".join(plane[i].tobytes() for plane in (chunk.rows, *chunk.slots.values())))
        for chunk in table.chunks()
        for i, key in enumerate(chunk.keys.tolist())
    ]
    history = [
        (key, (count, stamp))
        for part in table.history()
        for key, count, stamp in zip(part.keys.tolist(), part.counts.tolist(), part.stamps.tolist())
    ]
    assert len(dict(records)) == len(records) == table.size and len(dict(history)) == len(history)
    return dict(records), dict(history)


def files_of(prefix, name="items"):
    return list(open_checkpoint(prefix).table(name).files)

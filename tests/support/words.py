"""A model with string keys, and what its checkpoints hold."""

import numpy as np

import mx_rec
from mx_rec.compat import tf
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.checkpoint import open_checkpoint
from tests.support.models import initialized_session, loss_of, make_table
from tests.support.reference import OPTIMIZERS

# The last is longer than a block of a row file.
ODD = [b"a", b"a\0", b"\0", b"\xff\xfe", "名前\n".encode(), b"12345678", b"x" * 1_100_000]


def words_of(numbers):
    """A word of its own for each, of 2 to 22 bytes."""
    words = [b"w" * (1 + number % 20) + b"%d" % number for number in np.ravel(numbers)]
    return np.array(words, object).reshape(np.shape(numbers))


def saved_words(prefix, name="items"):
    """Each string's row. Every key must have its own string."""
    table, words = open_checkpoint(prefix).table(name), {}
    for chunk in table.chunks():
        assert mx_rec.fingerprint(chunk.strings).tolist() == chunk.keys.tolist()
        words.update(zip(chunk.strings, chunk.rows.tolist()))
    assert len(words) == table.size
    return words


class WordJob:
    """The table 'items', in a graph and a session of its own."""

    def __init__(self, history=None, is_train=True, keep_strings=True, more=None, **arguments):
        with tf.Graph().as_default() as self.graph:
            self.time = tf.placeholder_with_default(tf.constant(0, tf.int64), [])
            tf.add_to_collection(ASCEND_TIMESTAMP, self.time)
            self.table = make_table(key_dtype=tf.string, keep_strings=keep_strings, **arguments)
            self.ids = tf.placeholder(tf.string, None)
            if is_train:
                rows = sparse_lookup(self.table, self.ids, access_and_evict_config=history)
                optimizer = OPTIMIZERS["adagrad"][0]()
                self.train_op = optimizer.minimize(loss_of(rows), var_list=[self.table.variable])
                self.evict = self.table.sharding.evict(self.table.shard())
            self.read = sparse_lookup(self.table, self.ids, is_train=False)
            self.more = more and more(self)
            start_asc_pipeline()
            self.saver = tf.train.Saver()
            self.session = initialized_session()

    def run(self, fetches, words, time=0):
        return self.session.run(fetches, {self.ids: np.array(words, object), self.time: time})

    def train(self, batches, time=0):
        for words in batches:
            self.run(self.train_op, words, time)
        return self

    def rows(self, words):
        return self.run(self.read, words)

    def save(self, prefix="./model", step=None):
        return self.saver.save(self.session, prefix, step, write_meta_graph=False)

    def restore(self, prefix):
        self.saver.restore(self.session, prefix)
        return self

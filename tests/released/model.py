"""The program that wrote the fixtures, and its results in NumPy. It uses only released calls."""

import numpy as np
import tensorflow.compat.v1 as tf

from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.graph import GraphModifierHook
from mx_rec.optimizers import adagrad, lazy_adam
from mx_rec.util import get_rank_id, get_rank_size
from tests.support.reference import adagrad_step, adam_step

START, ADMIT, EXPIRE, EVICT_EVERY = [0.5, -0.25], 2, 3, 6
# Step i has these keys, at time i. The string table has them as text.
BATCHES = np.array(
    [
        [1, 1, 2, -(2**63)],
        [2, 3, 3, -(2**63)],
        [4, 1, 5, 5],
        [4, 6, 6, 7],
        [6, 1, 8, 8],
        [9, 9, 4, 1],
        [2, 7, 3, 3],
        [2, 1, 6, 9],
        [5, 5, 8, 4],
    ]
)
KEYS = np.unique([*BATCHES.ravel(), 77])


def tables():
    start, sizes = tf.constant_initializer(START), (64, 100)
    return [
        create_table(tf.int64, 2, "items", start, *sizes),
        create_table(tf.string, 2, "words", start, *sizes),
    ]


def reads(both, ids):
    pairs = zip(both, [ids, tf.as_string(ids)])
    return {table.table_name: sparse_lookup(table, keys, is_train=False) for table, keys in pairs}


class Trainer:
    """The model in the default graph. Its input begins at step `first`."""

    def __init__(self, first=0):
        own = BATCHES[first:, get_rank_id() :: get_rank_size()]
        dataset = tf.data.Dataset.from_tensor_slices((own, np.arange(first, len(BATCHES))))
        ids, time = tf.data.make_initializable_iterator(dataset).get_next()
        tf.add_to_collection(ASCEND_TIMESTAMP, time)
        self.tables = items, words = tables()
        rule = {"access_threshold": ADMIT, "eviction_threshold": EXPIRE}
        self.loss = tf.nn.l2_loss(sparse_lookup(items, ids, access_and_evict_config=rule) - 1)
        self.loss += tf.nn.l2_loss(sparse_lookup(words, tf.as_string(ids)) - 1)
        self.step = tf.group(
            lazy_adam.create_hash_optimizer(0.01, epsilon=1e-3).minimize(
                self.loss, tf.train.create_global_step(), [items.variable]
            ),
            adagrad.create_hash_optimizer(0.1, 0.5).minimize(self.loss, None, [words.variable]),
        )
        self.reads = reads(self.tables, tf.constant(KEYS))
        self.saver = tf.train.Saver(save_relative_paths=True)

    def session(self, checkpoint=None, hooks=(), dump_graph=False):
        evict = EvictHook(True, evict_step_interval=EVICT_EVERY)
        return tf.train.SingularMonitoredSession(
            [GraphModifierHook(dump_graph), evict, *hooks],
            tf.train.Scaffold(saver=self.saver),
            checkpoint_filename_with_path=checkpoint,
        )


class Expected:
    """The tables after `steps` steps."""

    def __init__(self, steps):
        self.rows, self.slots = {"items": {}, "words": {}}, {"items": {}, "words": {}}
        self.counts, self.stamps = {}, {}
        for step, batch in enumerate(BATCHES[:steps].tolist()):
            for key in set(batch):
                self.counts[key] = self.counts.get(key, 0) + batch.count(key)
                self.stamps[key] = step
                self._update("words", adagrad_step, key, batch.count(key), step)
                if self.counts[key] >= ADMIT:
                    self._update("items", adam_step, key, batch.count(key), step)
            if (step + 1) % EVICT_EVERY == 0:
                for key in [key for key, stamp in self.stamps.items() if step - stamp >= EXPIRE]:
                    for kept in (self.rows["items"], self.slots["items"], self.counts, self.stamps):
                        kept.pop(key, None)

    def _update(self, name, rule, key, occurrences, step):
        row, slots = self.rows[name].get(key, np.array(START)), self.slots[name].setdefault(key, {})
        self.rows[name][key] = rule(row, occurrences * (row - 1), slots, step + 1)

    def read(self, name):
        return np.array([self.rows[name].get(key, [0, 0]) for key in KEYS.tolist()])

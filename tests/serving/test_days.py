"""Days of training, edits and updates in a random order, where the features meet.

One job lives in its cache and never stops. Another swaps, saves increments, has some of its edits made
in its checkpoints, and restarts. A server follows the second. All three must hold the same.
"""

from pathlib import Path

import numpy as np
import pytest

import mx_rec
from mx_rec.compat import tf
from mx_rec.core.embedding import sparse_lookup
from mx_rec.saver.editing import edit_checkpoint
from mx_rec.saver.freeze import freeze
from mx_rec.util.initialize import init
from tests.serving.support import export
from tests.serving.test_updates import Server, changes
from tests.support.models import make_table
from tests.support.words import WordJob, saved_words, words_of

WORDS = words_of(np.arange(60) * 20 + 19)
CAPACITY, QUERY = 24, [1.0, 0, 0, 0]
HISTORIES = {
    "steps": None,
    "admission": {"access_threshold": 2, "eviction_threshold": 4},
    "eviction": {"eviction_threshold": 3},
}
TIERS = {
    "ddr": {"device_vocabulary_size": 8, "host_vocabulary_size": CAPACITY},
    "auto": {"device_vocabulary_size": "auto", "host_vocabulary_size": CAPACITY},
    "ssd": {"device_vocabulary_size": 8, "host_vocabulary_size": 10, "ssd_vocabulary_size": 14},
}


class Job(WordJob):
    def __init__(self, history, **sizes):
        super().__init__(history, more=Job._build, when_full="evict", **sizes)

    def _build(self):
        self.given = tf.placeholder(tf.float32, [None, 4])
        self.assign = self.table.assign(self.ids, self.given)
        self.remove, self.export = self.table.remove(self.ids), self.table.export()

    def save(self, prefix, step):
        """An edit takes the first values of new keys' slots from the meta graph."""
        with self.graph.as_default():
            return self.saver.save(self.session, prefix, step)

    def change(self, removed, assigned, rows):
        self.run(self.remove, removed)
        self.session.run(self.assign, {self.ids: assigned, self.given: rows})

    def contents(self):
        words, rows = self.session.run(self.export)
        return dict(zip(words, rows.tolist()))


def server_of(prefix):
    with tf.Graph().as_default(), tf.Session() as session:
        table = make_table(key_dtype=tf.string, keep_strings=True)
        ids = tf.placeholder(tf.string, [None])
        outputs = {"rows": sparse_lookup(table, ids, is_train=False)}
        outputs["best"] = table.top_k(QUERY, CAPACITY)[1]
        tf.train.Saver().restore(session, prefix)
        freeze(export(session, {"ids": ids}, outputs), "served", updatable=True)
    return Server("served")


@pytest.mark.parametrize(
    "history, tier",
    [
        pytest.param("steps", "auto", marks=pytest.mark.cpu_backend),
        ("admission", "ssd"),
        ("eviction", "ddr"),
    ],
)
def test_a_job_that_restarts_and_its_server_hold_what_a_steady_job_does(history, tier):
    random = np.random.RandomState(len(history))
    init(incremental_saves=4)
    steady = Job(HISTORIES[history], device_vocabulary_size=CAPACITY)
    job = Job(HISTORIES[history], **TIERS[tier])
    old = job.save("run/model", 0)
    server = server_of(old)
    for day in range(1, 16):
        batches = WORDS[random.randint(len(WORDS), size=(random.randint(4), 8))]
        removed, assigned = np.split(random.permutation(WORDS)[: random.randint(8)], [3])
        rows = random.randn(len(assigned), 4).astype(np.float32)
        evicts, restarts, edits_files = random.rand(3) < 0.4
        for each in (steady, job):
            each.train(batches, time=day)
            if evicts:
                each.session.run(each.evict)
        edits_files &= len(steady.contents()) + len(assigned) <= CAPACITY
        steady.change(removed, assigned, rows)
        if not edits_files:
            job.change(removed, assigned, rows)
        new = job.save("run/model", day)
        if edits_files:
            edit_checkpoint(new, remove={"items": removed}, assign={"items": (assigned, rows)})

        server.apply(changes(new, old))
        wanted, served = steady.contents(), server(ids=WORDS)
        assert saved_words(new) == wanted, day
        assert served["rows"].tolist() == [wanted.get(word, [0] * 4) for word in WORDS], day
        ranked = sorted(wanted, key=lambda word: -wanted[word][0])
        assert served["best"].tolist() == ranked + [b""] * (CAPACITY - len(ranked)), day

        if edits_files or random.rand() < 0.3:
            edit_checkpoint("run", remove={"items": removed}, all_checkpoints=True)
            stored = b"".join(path.read_bytes() for path in Path("run").rglob("*.*-*"))
            for word, key in zip(removed, mx_rec.fingerprint(removed)):
                assert word not in stored and key.tobytes() not in stored, day
        if restarts or edits_files:
            job.restore(new)
        assert job.contents() == wanted, day
        old = new

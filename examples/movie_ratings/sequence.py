"""Predicts whether a user will like a movie from the movies that they rated before it.

The history and the target are two lookups of one table, under a MonitoredTrainingSession.
"""

from __future__ import annotations

import argparse
import collections
import math
import os
from typing import Iterator

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import flags as shared_flags
import numpy as np
import ratings
import tensorflow.compat.v1 as tf
from tqdm import trange

from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.core.table import Table
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.optimizers.adagrad import create_hash_optimizer
from mx_rec.util.variable import get_dense_and_sparse_variable

DIM, LENGTH = 8, 16
NO_MOVIE = -1  # Every table reads this key as zeros, and never stores it.
COLUMNS = {"movie": tf.string, "history": tf.int64, "verdicts": tf.float32, "liked": tf.float32}


def add_histories(*logs: ratings.Log) -> None:
    """Gives each rating its user's earlier movies, with +1 for each that was liked and else -1."""
    earlier: dict = collections.defaultdict(lambda: collections.deque(maxlen=LENGTH))
    for log in logs:
        log["history"] = np.full((len(log["user"]), LENGTH), NO_MOVIE, np.int64)
        log["verdicts"] = np.zeros(log["history"].shape, np.float32)
        for row, (user, movie, liked) in enumerate(zip(log["user"], log["movie"], log["liked"])):
            past = earlier[int(user)]
            if past:
                log["history"][row, : len(past)], log["verdicts"][row, : len(past)] = zip(*past)
            past.append((int(movie), 2 * liked - 1))


def next_batch(log: ratings.Log, batch_size: int) -> dict[str, tf.Tensor]:
    def batches() -> Iterator[dict]:
        for start in range(0, len(log["liked"]), batch_size):
            yield {name: log[name][start : start + batch_size] for name in COLUMNS}

    shapes = {name: [None, *log[name].shape[1:]] for name in COLUMNS}
    dataset = tf.data.Dataset.from_generator(batches, COLUMNS, shapes).repeat()
    return tf.data.make_one_shot_iterator(dataset).get_next()


def logits_of(batch: dict[str, tf.Tensor], movies: Table, is_train: bool) -> tf.Tensor:
    # A movie has one row and gets one update a step, whether it is a target, in a history, or both.
    target_ids = tf.strings.to_number(batch["movie"], tf.int64)
    target = sparse_lookup(movies, target_ids, is_train=is_train, name="target")
    history = sparse_lookup(movies, batch["history"], is_train=is_train, name="history")
    with tf.name_scope("attention"):
        likeness = tf.reduce_sum(history[:, :, 1:] * target[:, None, 1:], axis=2)
        scores = tf.where_v2(tf.equal(batch["history"], NO_MOVIE), -1e9, likeness)
        # One more place, which holds nothing, keeps a short history from counting for much.
        weights = tf.nn.softmax(tf.pad(scores, [[0, 0], [0, 1]], constant_values=1))[:, :-1]
        # How far the user's verdicts were from everybody's, on movies like this one.
        surprise = batch["verdicts"] - tf.tanh(history[:, :, 0] / 2)
        taste = tf.reduce_sum(weights * surprise, axis=1)
    with tf.variable_scope("score", reuse=tf.AUTO_REUSE):
        return target[:, 0] + taste * tf.get_variable("taste_weight", initializer=1.0)


def run(flags: argparse.Namespace) -> float:
    train, test = ratings.load(flags.data, flags.rows, flags.liked_from)
    add_histories(train, test)
    tf.set_random_seed(0)
    movies = create_table(
        tf.int64,
        1 + DIM,
        "movies",
        tf.random_normal_initializer(stddev=0.05),
        device_vocabulary_size=flags.cache_rows,
        host_vocabulary_size=max(flags.cache_rows, 10_000_000),
    )
    with tf.name_scope("train"):
        batch = next_batch(train, flags.batch_size)
        logits = logits_of(batch, movies, is_train=True)
        loss = tf.losses.sigmoid_cross_entropy(batch["liked"], logits)
    dense, sparse = get_dense_and_sparse_variable()
    gradients = tf.gradients(loss * flags.batch_size, dense + sparse)
    train_op = tf.group(
        tf.train.AdagradOptimizer(0.1).apply_gradients(zip(gradients, dense)),
        create_hash_optimizer(0.3).apply_gradients(zip(gradients[len(dense) :], sparse)),
    )
    with tf.name_scope("eval"):
        batch = next_batch(test, flags.batch_size)
        probability = tf.sigmoid(logits_of(batch, movies, is_train=False))
        auc, update_auc = tf.metrics.auc(batch["liked"], probability, num_thresholds=1000)

    hook = GraphModifierHook(dump_graph=flags.dump_graph)
    with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
        count = flags.epochs * math.ceil(len(train["liked"]) / flags.batch_size)
        with trange(count, desc="training", unit="step") as steps:
            for _ in steps:
                steps.set_postfix(loss=f"{session.run([loss, train_op])[0]:.3f}", refresh=False)
        for _ in range(math.ceil(len(test["liked"]) / flags.batch_size)):
            session.run(update_auc)
        print(f"movies: {movies.size()} keys, {movies.stats()['swapped_out']} swapped out")
        return session.run(auc)


def main() -> None:
    flags = shared_flags.parser(__doc__, cache_rows=4096).parse_args()
    tf.logging.set_verbosity(tf.logging.ERROR)
    try:
        with tf.Graph().as_default():
            print(f"auc={run(flags):.4f}")
    except (ValueError, OSError, tf.errors.OpError) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


if __name__ == "__main__":
    main()

"""Trains DLRM on click logs in Criteo's format, with a plain Session."""

from __future__ import annotations

import argparse
import itertools
import math
import os
from pathlib import Path
from typing import Callable, Iterator

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import criteo
import numpy as np
import tensorflow.compat.v1 as tf
from model import dlrm
from tqdm import trange

from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.graph.modifier import modify_graph_and_start_emb_cache
from mx_rec.optimizers.adagrad import create_hash_optimizer
from mx_rec.util.variable import get_dense_and_sparse_variable

Rows = Callable[[], Iterator[criteo.Row]]
HELD_OUT = 0.1


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", metavar="FILE", help="default: synthetic rows")
    add("--rows", type=count, help="use only the first rows (default: all, or 50000 synthetic)")
    add("--epochs", type=count, default=1, help="default: %(default)s")
    add("--batch-size", type=count, default=256, help="default: %(default)s")
    add("--dim", type=count, default=16, help="default: %(default)s")
    add("--cache-rows", type=count, default=20_000, help="on the device (default: %(default)s)")
    add("--dump-graph", action="store_true", help="write ./export_graph, for `mx-rec graph`")
    return parser.parse_args()


def iterator_over(rows: Rows, start: int, stop: int, batch_size: int) -> tf.data.Iterator:
    def batches() -> Iterator[tuple]:
        remaining = itertools.islice(rows(), start, stop)
        while True:
            batch = list(itertools.islice(remaining, batch_size))
            if not batch:
                return
            labels, numbers, categories = zip(*batch)
            yield np.array(labels), np.array(numbers), np.array(categories, object)

    shapes = ([None], [None, criteo.NUMBERS], [None, criteo.CATEGORIES])
    dataset = tf.data.Dataset.from_generator(batches, (tf.float32, tf.float32, tf.string), shapes)
    return tf.data.make_initializable_iterator(dataset)


def labels_and_logits(iterator: tf.data.Iterator, lookup: Callable) -> tuple[tf.Tensor, tf.Tensor]:
    labels, numbers, categories = iterator.get_next()
    # All columns share one table, so a key is a hash of the column and its text. The rewrite finds
    # these ops, and moves them into the dataset.
    with tf.name_scope("hashing"):
        columns = tf.constant([f"{name}=" for name in criteo.COLUMNS[-criteo.CATEGORIES :]])
        hashes = tf.strings.to_hash_bucket_fast(columns + categories, 2**63 - 1)
        keys = tf.where_v2(tf.equal(categories, ""), tf.constant(-1, tf.int64), hashes)
    with tf.name_scope("scaling"):
        scaled = tf.math.log1p(tf.maximum(numbers, 0)) / 4
    return labels, dlrm(scaled, keys, lookup)


def train(flags: argparse.Namespace, rows: Rows, total: int) -> float:
    split = total - math.ceil(total * HELD_OUT)
    tf.set_random_seed(0)
    table = create_table(
        tf.int64,
        flags.dim,
        "categories",
        tf.random_normal_initializer(stddev=0.05),
        device_vocabulary_size=flags.cache_rows,
        # A limit: host memory is taken only as keys arrive.
        host_vocabulary_size=max(flags.cache_rows, min(total * criteo.CATEGORIES, 10**9)),
    )

    with tf.name_scope("train"):
        train_input = iterator_over(rows, 0, split, flags.batch_size)
        labels, logits = labels_and_logits(train_input, lambda keys: sparse_lookup(table, keys))
        loss = tf.losses.sigmoid_cross_entropy(labels, logits)
    dense, sparse = get_dense_and_sparse_variable()
    gradients = tf.gradients(loss, dense + sparse)
    train_op = tf.group(
        tf.train.AdamOptimizer(0.003).apply_gradients(zip(gradients, dense)),
        create_hash_optimizer(0.05, 1e-6).apply_gradients(zip(gradients[len(dense) :], sparse)),
    )

    with tf.name_scope("eval"):
        eval_input = iterator_over(rows, split, total, flags.batch_size)
        labels, logits = labels_and_logits(
            eval_input, lambda keys: sparse_lookup(table, keys, is_train=False)
        )
        auc, update_auc = tf.metrics.auc(labels, tf.sigmoid(logits), num_thresholds=1000)

    modify_graph_and_start_emb_cache(dump_graph=flags.dump_graph)

    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        for epoch in range(flags.epochs):
            session.run(train_input.initializer)
            with trange(math.ceil(split / flags.batch_size), desc=f"epoch {epoch + 1}") as steps:
                for _ in steps:
                    steps.set_postfix(loss=f"{session.run([loss, train_op])[0]:.3f}", refresh=False)
        session.run(eval_input.initializer)
        for _ in range(math.ceil((total - split) / flags.batch_size)):
            session.run(update_auc)
        print(f"{table.size()} keys, {table.stats()['swapped_out']} rows swapped out")
        return session.run(auc)


def main() -> None:
    flags = parse_flags()
    tf.logging.set_verbosity(tf.logging.ERROR)

    def rows() -> Iterator[criteo.Row]:
        if flags.data:
            return itertools.islice(criteo.read(flags.data), flags.rows)
        return criteo.synthetic(flags.rows or 50_000)

    if not flags.data:
        print("No --data was given, so these rows are synthetic.")
    try:
        # A first pass finds a bad line before any time is spent on training.
        total = sum(1 for _ in rows())
        if total < 2:
            raise ValueError(f"training and testing need 2 rows or more, and there are {total}")
        print(f"{total} rows, of which the last {HELD_OUT:.0%} are held out")
        with tf.Graph().as_default():
            print(f"auc={train(flags, rows, total):.4f}")
    except (ValueError, OSError, tf.errors.OpError) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


if __name__ == "__main__":
    main()

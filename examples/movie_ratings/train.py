"""Predicts whether a user will like a movie, with a factorization machine under tf.estimator."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import tempfile
from typing import Iterator

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import flags as shared_flags
import ratings
import tensorflow.compat.v1 as tf
from tqdm import tqdm

from mx_rec import distributed
from mx_rec.backends import ascend
from mx_rec.constants.constants import ASCEND_TIMESTAMP
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.graph.modifier import GraphModifierHook
from mx_rec.optimizers import adagrad, rowwise_adagrad
from mx_rec.util.communication.hccl_ops import get_rank_id, get_rank_size
from mx_rec.util.initialize import init
from mx_rec.util.variable import get_dense_and_sparse_variable

FACTORS = 8
FEATURES = {"user": tf.string, "movie": tf.string, "genres": tf.string, "time": tf.int64}
DAY = 86400
OPTIMIZERS = {
    "adagrad": lambda: adagrad.create_hash_optimizer(learning_rate=0.3),
    "rowwise_adagrad": lambda: rowwise_adagrad.create_hash_optimizer(0.15, 0.1),
}


def parse_flags() -> argparse.Namespace:
    parser = shared_flags.parser(__doc__, cache_rows=1024)
    add, count = parser.add_argument, shared_flags.count
    add("--admit-after", type=count, metavar="N", help="a key gets a row when seen N times")
    add("--evict-after-days", type=count, metavar="N", help="drop keys not seen for N days")
    add("--model-dir", metavar="DIR", help="keep checkpoints here, and resume from them")
    add("--export", metavar="DIR", help="write a SavedModel here")
    modes = ("sync", "half_async", "async", "geo")
    add("--sync-mode", choices=modes, default="sync", help="under mpiexec (default: %(default)s)")
    dtypes = ("float32", "bfloat16", "float16")
    add("--value-dtype", choices=dtypes, default="float32", help="of rows (default: %(default)s)")
    add("--optimizer", choices=OPTIMIZERS, default="adagrad", help="default: %(default)s")
    flags = parser.parse_args()
    if get_rank_size() > 1 and not flags.model_dir:
        parser.error("under mpiexec, give a --model-dir that every rank can reach")
    return flags


def dataset_of(log: ratings.Log, batch_size: int, rank: int = 0, ranks: int = 1) -> tf.data.Dataset:
    """This rank's share of each batch."""

    def batches() -> Iterator[tuple]:
        for start in range(0, len(log["liked"]), batch_size):
            batch = ratings.take(log, slice(start + rank, start + batch_size, ranks))
            yield {name: batch[name] for name in FEATURES}, batch["liked"]

    shapes = ({name: [None] for name in FEATURES}, [None])
    return tf.data.Dataset.from_generator(batches, (FEATURES, tf.float32), shapes)


def model_fn(features: dict, labels: tf.Tensor, mode: str, params: dict) -> object:
    flags = params["flags"]
    is_train = mode == tf.estimator.ModeKeys.TRAIN
    rule = {"access_threshold": flags.admit_after}
    if is_train and flags.evict_after_days:
        rule["eviction_threshold"] = flags.evict_after_days * DAY
        tf.add_to_collection(ASCEND_TIMESTAMP, features["time"])

    # A row is a bias and then the factors. Few of the users and movies fit on the device.
    start = tf.random_normal_initializer(stddev=0.01)
    storage = {
        "value_dtype": flags.value_dtype,
        "device_vocabulary_size": flags.cache_rows,
        "host_vocabulary_size": max(flags.cache_rows, 10_000_000),
    }
    users = create_table(tf.int64, 1 + FACTORS, "users", start, **storage)
    movies = create_table(tf.int64, 1 + FACTORS, "movies", start, **storage)
    genres = create_table(tf.string, 1 + FACTORS, "genres", start, **storage)

    # The rewrite finds these ops, and moves them into the dataset.
    with tf.name_scope("parsing"):
        user_ids = tf.strings.to_number(features["user"], tf.int64, name="user")
        movie_ids = tf.strings.to_number(features["movie"], tf.int64, name="movie")
        genre_names = tf.strings.split(features["genres"], "|")

    user = sparse_lookup(users, user_ids, is_train=is_train, access_and_evict_config=rule)
    movie = sparse_lookup(movies, movie_ids, is_train=is_train, access_and_evict_config=rule)
    genre = sparse_lookup(genres, genre_names, is_train=is_train, combiner="mean")
    with tf.name_scope("score"):
        item = movie + genre
        logits = user[:, 0] + item[:, 0] + tf.reduce_sum(user[:, 1:] * item[:, 1:], axis=1) / 4
        probability = tf.sigmoid(logits)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"probability": probability})

    with tf.name_scope("loss"):
        losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)
        total = tf.reduce_sum(losses)
        # A rank's share of the last batch may be empty.
        mean = tf.div_no_nan(total, tf.cast(tf.size(losses), tf.float32))
    if not is_train:
        auc = tf.metrics.auc(labels, probability, num_thresholds=1000)
        return tf.estimator.EstimatorSpec(mode, loss=mean, eval_metric_ops={"auc": auc})

    _, variables = get_dense_and_sparse_variable()
    optimizer = OPTIMIZERS[flags.optimizer]()
    train_op = optimizer.minimize(total, tf.train.get_global_step(), variables)
    progress = Progress(params["steps"], mean, [users, movies, genres])
    return tf.estimator.EstimatorSpec(mode, loss=mean, train_op=train_op, training_hooks=[progress])


class Progress(tf.train.SessionRunHook):
    """Shows a progress bar, and at the end what the tables did."""

    def __init__(self, steps: int, loss: tf.Tensor, tables: list) -> None:
        self._steps, self._loss, self._tables = steps, loss, tables

    def after_create_session(self, session: tf.Session, coord: object) -> None:
        self._bar = tqdm(total=self._steps, desc="training", unit="step", disable=get_rank_id() > 0)

    def before_run(self, run_context: object) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs(self._loss)

    def after_run(self, run_context: object, run_values: tf.train.SessionRunValues) -> None:
        self._bar.set_postfix(loss=f"{run_values.results:.3f}", refresh=False)
        self._bar.update()

    def end(self, session: tf.Session) -> None:
        self._bar.close()
        for table in self._tables:
            figures = (
                "{keys} keys, {swapped_out} swapped out, {rejected} turned away, {evicted} evicted"
            )
            share = f" on rank {get_rank_id()}" if get_rank_size() > 1 else ""
            print(f"{table.table_name}{share}: {figures.format(**table.stats())}", flush=True)


def serving_input() -> object:
    texts = {name: tf.placeholder(tf.string, [None], name) for name in ("user", "movie", "genres")}
    return tf.estimator.export.ServingInputReceiver(texts, texts)


def run(flags: argparse.Namespace, model_dir: str) -> None:
    rank, ranks = get_rank_id(), get_rank_size()
    init(sync_mode=flags.sync_mode)
    train, test = ratings.load(flags.data, flags.rows, flags.liked_from, is_quiet=rank > 0)
    steps = flags.epochs * math.ceil(len(train["liked"]) / flags.batch_size)
    config = distributed.run_config(
        model_dir=model_dir,
        tf_random_seed=0,
        save_summary_steps=0,
        session_config=ascend.session_config() if ascend.is_available() else None,
    )
    estimator = tf.estimator.Estimator(
        model_fn, config=config, params={"flags": flags, "steps": steps}
    )
    hooks = [GraphModifierHook(flags.dump_graph and rank == 0), distributed.BroadcastHook()]
    if flags.evict_after_days:
        hooks.append(EvictHook(evict_enable=True, evict_step_interval=50))
    estimator.train(
        lambda: dataset_of(train, flags.batch_size, rank, ranks).repeat(flags.epochs), hooks
    )
    if rank > 0:
        return
    if flags.export:
        print("exported to", estimator.export_saved_model(flags.export, serving_input).decode())
    # Reading a table needs no hook.
    print(f"auc={estimator.evaluate(lambda: dataset_of(test, 4096))['auc']:.4f}")


def main() -> None:
    flags = parse_flags()
    if not hasattr(tf, "estimator"):
        raise SystemExit("error: this example needs tf.estimator, so TensorFlow 2.15 or older")
    tf.logging.set_verbosity(tf.logging.ERROR)
    with contextlib.ExitStack() as cleanup:
        model_dir = flags.model_dir or cleanup.enter_context(tempfile.TemporaryDirectory())
        try:
            run(flags, model_dir)
        except (ValueError, OSError, tf.errors.OpError) as error:
            raise SystemExit(f"error: {getattr(error, 'message', error)}") from None


if __name__ == "__main__":
    main()
